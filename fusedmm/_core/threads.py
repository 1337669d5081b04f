"""How many threads a call may use."""

import functools
import operator
import os
import time

from fusedmm._kernels import driver

from . import system
from .aliases import Limit

_MACHINE_CORES = os.cpu_count() or 1
_QUOTA_LIFETIME_S = 5.0  # a quota can change, but reading it costs more than a small call

system.at_fork(after_in_child=driver.note_main_thread)


@functools.lru_cache(maxsize=1)
def _quota_during(period: int) -> int:
    return system.cpu_quota() or _MACHINE_CORES


def usable_cores() -> int:
    """Count the cores that the CPU affinity and the cgroup quota leave to the calling thread."""
    return min(driver.processors(), _quota_during(int(time.monotonic() / _QUOTA_LIFETIME_S)))


def _where_teams_work(threads: int) -> int:
    """Return `threads`, or 1 where OpenMP is missing or a fork has made it unsafe."""
    return threads if driver.HAS_OPENMP and not system.is_forked_child else 1


def default_threads() -> int:
    """Return the most threads that a call uses when it is given no `workers`."""
    return _where_teams_work(min(driver.openmp_limit(), usable_cores()))


def thread_limit(workers: int | None) -> Limit:
    """Check `workers`. The limit comes as a function, so that small calls need not work it out."""
    if workers is None:
        return default_threads
    try:
        count = operator.index(workers)
    except TypeError:
        raise TypeError(f"workers is {workers!r}; expected an integer or None") from None
    if count == 0 or count < -_MACHINE_CORES:
        raise ValueError(
            f"workers is {count}; expected a positive number, or -1 to {-_MACHINE_CORES} "
            "to count back from all cores"
        )
    if count < 0:
        return lambda: _where_teams_work(max(1, usable_cores() + 1 + count))
    return lambda: _where_teams_work(min(count, _MACHINE_CORES))
