"""Work that a fork must wait for, since a child would inherit it half done.

Python locks a module while it imports it. A child that is forked meanwhile by another thread waits
for ever when it needs that module, so a call that imports on first use does so in `between_forks`.
"""

# These two take their locks at a fork, and an import may need them. The handlers that were
# registered last run first, so with these loaded a fork does its waiting before it takes them.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import threading
from collections.abc import Iterator

from .system import at_fork

_busy_threads: list[int] = []  # once for each block that a thread is in
_changed = threading.Condition()


@contextlib.contextmanager
def between_forks() -> Iterator[None]:
    """Make other threads' forks wait for this block. Several threads may be in such blocks."""
    thread = threading.get_ident()
    with _changed:
        _busy_threads.append(thread)
    try:
        yield
    finally:
        with _changed:
            _busy_threads.remove(thread)
            _changed.notify_all()


def _wait_for_other_threads() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_busy_threads) <= {threading.get_ident()})


at_fork(
    before=_wait_for_other_threads,
    after_in_parent=_changed.release,
    after_in_child=_changed.release,
)
