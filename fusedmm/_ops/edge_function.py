"""A user's own edge function on NumPy's or CuPy's arrays. It is traced at each call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from fusedmm._core.schedule import Schedule
from fusedmm._ir.call import TracedCall, element_dtype

from .operation import Job, Operation, Reader


@dataclasses.dataclass
class EdgeFunction(Operation):
    name = "aggregate or edgewise"

    fn: Callable[..., Any]
    sides: Sequence[int]
    how: str  # a row reduction, or "edges"
    schedule: Schedule | None

    def bind(self, reader: Reader, given: Any, operands: Sequence[Any]) -> Job:
        A = reader.matrix(given)
        marked = list(zip(self.sides, operands, strict=True))
        call = TracedCall(A, self.fn, marked, self.how, reader.dense)
        element = element_dtype(call.roots, tuple(call.trace.arrays))
        return Job(self, A, list(call.trace.arrays.values()), element, call.shape, (given,), call)
