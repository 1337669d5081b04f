"""Times a call on a GPU."""

import statistics
from collections.abc import Callable

from fusedmm._core.dtypes import FLOAT32

from .device import Caller, cupy, launch
from .sources import with_prelude

_CALLS_PER_TURN = 4
_HEAD_START = with_prelude(
    FLOAT32,
    'extern "C" __global__ void idle() { for (int64 t = clock64(); clock64() - t < 4000000;); }',
)


class EventTimer:
    """The device's time for a call. It idles first, so that every launch is queued by then."""

    def __init__(self, caller: Caller, call: Callable[[], object]) -> None:
        self._caller, self._call, self.seconds = caller, call, list[float]()
        call()

    def take_turn(self) -> None:
        with self._caller.working():
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            launch(_HEAD_START, "idle", (1,), 1)
            start.record()
            for _ in range(_CALLS_PER_TURN):
                self._call()
            end.record()
            end.synchronize()
            self.seconds.append(1e-3 * cupy.cuda.get_elapsed_time(start, end) / _CALLS_PER_TURN)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)
