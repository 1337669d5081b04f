"""The plan of an ``edge_index`` that lies on a GPU, made there.

It reaches the host only if something asks for the host's arrays.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedmm._core.aliases import DType, Limit
from fusedmm._core.devices import DeviceArray
from fusedmm._core.sparse import from_coordinates
from fusedmm._core.threads import default_threads
from fusedmm._planning.choosing import Choices
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import PLAIN, Choice, Mapping
from fusedmm._planning.structure import Structure, frozen

from .device import Caller, cupy, wait
from .matrices import GpuMatrix, check_size, extremes, grouped

_ON_HOST = ("data", "edge_ids", "indices", "indptr", "structure")


class DevicePlan(PlanState):
    is_on_device = True

    def __init__(self, caller: Caller, build: Callable[[], GpuMatrix]) -> None:
        with caller.working():
            self.matrix = dataclasses.replace(build(), format="coo")
            wait()  # so that another stream may use it
        self.caller, self.source = caller, None
        self.shape, self.nnz = self.matrix.shape, self.matrix.nnz  # type: ignore[misc]
        self._start(Choices(forced=PLAIN), {caller.number: self.matrix})

    def __getattr__(self, name: str) -> Any:
        if name not in _ON_HOST:
            raise AttributeError(name)
        with self.caller.working():
            rows, columns, data = (
                a.get() for a in (*self.matrix.coordinates(), self.matrix.data.array)
            )
        structure = Structure(from_coordinates(self.shape, rows, columns, data), is_ours=True)
        found = frozen(data), structure.edge_ids, structure.indices, structure.indptr, structure
        for each, value in zip(_ON_HOST, found, strict=True):
            setattr(self, each, value)
        return getattr(self, name)

    def choice_for(self, device: Any, *work: Any) -> Choice:
        return super().choice_for(device, *work) if device.gpu is None else Mapping()

    def transposed(self, limit: Limit = default_threads) -> "DevicePlan":
        return self.kept("transposed", lambda: DevicePlan(self.caller, self.matrix.transposed))

    def with_device_values(self, values: Callable[[], Any]) -> "DevicePlan":
        def build() -> GpuMatrix:
            data = DeviceArray(self.caller.view(values()).array.copy())
            return dataclasses.replace(self.matrix, data=data, _kept={})

        return DevicePlan(self.caller, build)

    def over_row_lengths(self, is_weighted: bool, dtype: DType) -> "DevicePlan":
        def values() -> Any:
            lengths = self.matrix.lengths[self.matrix.coordinates()[0]].astype(dtype)
            return (self.matrix.data.array.astype(dtype) if is_weighted else 1) / lengths

        return self.with_device_values(values)

    def with_loops_replaced(self) -> "DevicePlan":
        """Return this plan of ones with exactly one loop on each node."""

        def build() -> GpuMatrix:
            rows, columns = self.matrix.coordinates()
            kept, nodes = (
                cupy.flatnonzero(rows - columns),
                cupy.arange(min(self.shape), dtype=np.int32),
            )
            return _of_ones(
                self.shape, *(cupy.concatenate([a[kept], nodes]) for a in (rows, columns))
            )

        return DevicePlan(self.caller, build)


def _of_ones(shape: tuple[int, int], rows: Any, columns: Any) -> GpuMatrix:
    return grouped(shape, rows, columns, DeviceArray(cupy.full(len(rows), 1, np.float32)))


def plan_edges(
    edge_index: Any, shape: tuple[int, int], check_range: Callable[[Any], None]
) -> DevicePlan:
    """Plan an ``edge_index`` on its GPU.

    `check_range` gets the lowest and the highest of the sources, and of the targets.
    """
    caller = Caller([edge_index])

    def build() -> GpuMatrix:
        ends = caller.view(edge_index).array
        check_size(shape, ends.shape[1], "edge_index")
        check_range(extremes(ends[0], ends[1]))
        return _of_ones(shape, ends[1].astype(np.int32), ends[0].astype(np.int32))

    return DevicePlan(caller, build)
