"""Records what a call does on the device, so that replay.py can do it again.

Whatever writes to an array that the call has made must be a launch, or go through `perform`.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fusedmm._core.devices import DeviceArray


class Step(NamedTuple):
    function: Callable[..., object]
    arguments: dict[str, Any]
    is_launch: bool  # whose function takes one tuple, and pointers as well as arrays


@dataclasses.dataclass
class Tape:
    made: list[DeviceArray] = dataclasses.field(default_factory=list)
    steps: list[Step] = dataclasses.field(default_factory=list)


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


@contextlib.contextmanager
def taping() -> Iterator[Tape]:
    outer, current.tape = current.tape, Tape()
    try:
        yield current.tape
    finally:
        current.tape = outer


def perform(function: Callable[..., object], *arrays: Any) -> None:
    """Call a function of CuPy arrays, and put it on the tape if one is being recorded."""
    function(*arrays)
    if current.tape is not None:
        named = {f"out{place}": array for place, array in enumerate(arrays)}
        current.tape.steps.append(Step(function, named, False))
