"""A user's own edge function. It is traced at each call, and is its own meaning."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from fusedmm._core.devices import library_of
from fusedmm._core.dtypes import result_dtype
from fusedmm._core.schedule import Schedule
from fusedmm._ir.call import TracedCall, floating_dtypes
from fusedmm._ir.tracing import StandIn

from .operation import Job, Operation, Policy, Reader


@dataclasses.dataclass
class EdgeFunction(Operation):
    name = "aggregate or edgewise"

    fn: Callable[..., Any]
    sides: Sequence[int]
    how: str  # a row reduction, or "edges"
    schedule: Schedule | None
    stand_in: type[StandIn] = StandIn

    def bind(self, reader: Reader, given: Any, operands: Sequence[Any]) -> Job:
        A = reader.matrix(given)
        marked = list(zip(self.sides, operands, strict=True))
        call = TracedCall(A, self.fn, marked, self.how, reader.dense, self.stand_in)
        element = call.dtype()
        if reader.policy is Policy.TORCH:
            tensors = [
                leaf for leaf in call.arrays if library_of(call.trace.given[leaf]) == "torch"
            ]
            features, values = floating_dtypes(tensors)
            element = result_dtype(features or values) if features or values else element
        return Job(self, A, list(call.trace.arrays.values()), element, call.shape, (given,), call)
