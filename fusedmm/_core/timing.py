"""Contenders take turns, so that a machine's drift falls on all of them alike."""

import math
import operator
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

Timed = Callable[[], object]

_TURN_S = 0.03


def wait_for_quiet() -> None:
    """Wait until the last contender's threads stop spinning, or for half a second."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


class Timer(Protocol):
    seconds: list[float]

    def take_turn(self) -> None: ...
    @property
    def median(self) -> float: ...


class Contender:
    """A call, warmed up, and repeated within a turn if it is too short to time alone."""

    def __init__(self, call: Timed) -> None:
        self._call = call
        self.calls_per_turn = 1
        self.seconds: list[float] = []
        self.take_turn()
        if self.seconds[-1] < 10 * _TURN_S:  # the first call may have included setting up
            self.take_turn()
        self.calls_per_turn = math.ceil(_TURN_S / self.seconds[-1])
        self.seconds.clear()

    def take_turn(self) -> None:
        start = time.perf_counter()
        for _ in range(self.calls_per_turn):
            self._call()
        self.seconds.append((time.perf_counter() - start) / self.calls_per_turn)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Gain(NamedTuple):
    """The quartiles of one call's speed over another's, turn by turn."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} times as fast ({self.low:.2f} to {self.high:.2f})"


def gains_over(challenger: Timer, holders: Sequence[Timer], turns: int) -> list[Gain]:
    """Time the challenger in turns with the holders, and return its speed-up over each.

    The order alternates, since a call may find the caches as the last one left them.
    """
    timers = [challenger, *holders]
    for timer in timers:
        timer.seconds.clear()
    for turn in range(turns):
        for timer in timers[:: (-1) ** turn]:
            timer.take_turn()
    ratios = (map(operator.truediv, holder.seconds, challenger.seconds) for holder in holders)
    return [Gain(*statistics.quantiles(per_turn, method="inclusive")) for per_turn in ratios]


def take_turns(contenders: Mapping[str, Contender]) -> None:
    for contender in contenders.values():
        wait_for_quiet()
        contender.take_turn()


def race(calls: Mapping[str, Timed], turns: int = 5) -> dict[str, float]:
    """Time the calls in turns, and return each one's median seconds."""
    contenders = {name: Contender(call) for name, call in calls.items()}
    for _ in range(turns):
        take_turns(contenders)
    return {name: contender.median for name, contender in contenders.items()}


def fastest(calls: Mapping[str, Timed], turns: int = 3) -> Timed:
    """Time the calls in turns, and return the fastest."""
    if len(calls) == 1:
        return next(iter(calls.values()))
    seconds = race(calls, turns)
    return calls[min(seconds, key=seconds.__getitem__)]
