"""What the tuner needs to know of a GPU: its candidates, and how to time a call there."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.devices import DeviceArray, is_cupy_sparse
from fusedmm._core.dtypes import FLOAT32
from fusedmm._core.tensors import is_sparse_tensor, stored_values
from fusedmm._tuning.tuner import Arena

from .candidates import Gpu
from .device import Caller, cupy, is_sparse, launch, widened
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


class OnGpu(Arena):
    def __init__(self, operands: list[Any]) -> None:
        self.caller = Caller(operands)
        self.device = Gpu(self.caller.number)

    def timer(self, call: Callable[[], object]) -> EventTimer:
        return EventTimer(self.caller, call)

    def reading_seconds(self, size: int) -> float:
        with self.caller.working():
            timer = self.timer(cupy.zeros(size // 4 + 1, np.float32).sum)
            timer.take_turn()
        return timer.median

    def numbers(self, result: Any) -> Array:
        if is_cupy_sparse(result) and result.format == "csr":  # spgemm's rows are in any order
            with self.caller.working():
                by_column: Array = result.get().sorted_indices().data
            return by_column
        if is_sparse(result):
            result = stored_values(result) if is_sparse_tensor(result) else result.data
        with self.caller.working():
            found: DeviceArray = self.caller.view(result)
            array: Array = found.array.get()
        return widened(array) if found.dtype.kind == "V" else array
