"""What a back end fills in, which is enough to run any operation by its reference definition."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from fusedmm._core.aliases import Array, DType
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.timing import Timer
from fusedmm._ir.expression import Node
from fusedmm._ir.request import Arrays, Request
from fusedmm._ops.operation import Gradients, Job, Policy
from fusedmm._ops.walk import Walk
from fusedmm._planning.choosing import Device

Results = TypeVar("Results")


class Backend(abc.ABC):
    """One call's device. Its arrays are its own kind, until they are `handed` to the caller."""

    device: Device  # lists the candidates
    policy: Policy

    @abc.abstractmethod
    def working(self) -> contextlib.AbstractContextManager[None]:
        """All else happens within this."""

    @abc.abstractmethod
    def matrix(self, given: Any, name: str = "A", is_checked: bool = False) -> Any: ...
    @abc.abstractmethod
    def dense(self, given: Any, name: str) -> Any: ...
    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any: ...
    @abc.abstractmethod
    def handed(self, array: Any) -> Any: ...

    def as_stored(self, given: Any) -> Any:
        """Read a matrix that need not become CSR."""
        return self.matrix(given)

    @abc.abstractmethod
    def result(self, job: Job, out: Any) -> Any:
        """Run `forward` into the caller's `out`, or into a new array, and hand that over."""

    @abc.abstractmethod
    def prepare(
        self, job: Job, operands: tuple[Any, ...], work: Callable[[], Results]
    ) -> tuple[Results, object]:
        """Do the work, and return its results and an executable that repeats it, or else None.

        The executable is good for any operands that have the signature of these.
        """

    @abc.abstractmethod
    def fill_empty_rows(self, job: Job, result: Any, filler: Array) -> None: ...
    @abc.abstractmethod
    def sparse_result(self, job: Job) -> Any: ...

    @abc.abstractmethod
    def run_forward(
        self, job: Job, request: Request, arrays: Arrays, out: Any, residual: Any = None
    ) -> Arrays:
        """Fill `out`, and `residual` if given. Return what `run_backward` needs to be kept."""

    @abc.abstractmethod
    def run_backward(
        self,
        job: Job,
        request: Request,
        arrays: Arrays,
        kept: Arrays,
        G: Any,
        wanted: frozenset[Node],
    ) -> Arrays:
        """The gradient of each wanted leaf that has one."""

    @abc.abstractmethod
    def timer(self, call: Callable[[], object]) -> Timer: ...

    @abc.abstractmethod
    def reading_seconds(self, size: int) -> float:
        """That the device takes to load so many bytes."""

    @abc.abstractmethod
    def numbers(self, result: Any) -> Array:
        """Those of any call's result, on the host."""

    def kept_numbers(self, result: Any) -> Any:
        """A copy of them, on the device."""
        return self.numbers(result).copy()

    def forward(self, job: Job, out: Any, residual: Any = None) -> None:
        """A back end with a kernel for the operation runs that instead."""
        if job.call is not None:
            self.run_forward(job, job.call.request(job.element), job.call.arrays, out)
        else:
            self._walk(job, job.op.definition(*job.operands), job.element, out, residual, {})

    def _walk(
        self, job: Job, walk: Walk, element: DType, out: Any, residual: Any, done: dict[int, Any]
    ) -> Any:
        operands = list(walk.operands)
        for k, (side, inner) in enumerate(operands):
            if isinstance(inner, Walk):
                if id(inner) not in done:
                    done[id(inner)] = self._walk(job, inner, real_dtype(element), None, None, done)
                operands[k] = side, done[id(inner)]
        whole = Walk(walk.fn, walk.how, operands, walk.options)
        request, _, arrays = whole.traced(job.A, element, residual is not None)
        if out is None:
            out = self.empty((job.A.shape[0], *request.roots[-1].shape), element)
        self.run_forward(job, request, arrays, out, residual)
        return out

    def backward(
        self, job: Job, G: Any, result: Any, residual: Any, wanted: list[bool]
    ) -> Gradients:
        """They have been handed over. One that is zero may be None."""
        request, places, arrays = job.op.definition(*job.operands).traced(job.A, job.element, True)
        if (kept := request.kept_from(result, residual)) is None:
            kept = self.run_forward(job, request, arrays, self.empty(job.shape, job.element))
        leaves = frozenset(leaf for leaf, k in places.items() if k < len(wanted) and wanted[k])
        found = self.run_backward(job, request, arrays, kept, G, leaves)
        by_place = {places[leaf]: self.handed(gradient) for leaf, gradient in found.items()}
        return [by_place.get(k) for k in range(len(wanted))]
