"""The CPU's side of the back ends' contract."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from fusedmm._backends.backend import Backend, Results
from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.conversion import as_sparse, checked_sparse
from fusedmm._core.dense import as_dense, check_out
from fusedmm._core.devices import library_of
from fusedmm._core.sparse import Sparse
from fusedmm._core.stored import Stored, as_stored
from fusedmm._core.tensors import empty_in_torch, shared_array, shared_tensor
from fusedmm._core.timing import Contender, race
from fusedmm._ir.expression import Node
from fusedmm._ir.request import Arrays, Request
from fusedmm._kernels import driver, kernels_for
from fusedmm._ops.edge_function import EdgeFunction
from fusedmm._ops.edge_program import EdgeProgram
from fusedmm._ops.operation import Gradients, Job, Policy
from fusedmm._ops.spgemm import SpGEMM
from fusedmm._planning.state import PlanState

from .arrays import deliver, writable
from .candidates import CPU
from .codegen import requests
from .forward import KERNELS, ONE_LAUNCH, sddmm
from .gradients import GRADIENTS, Backward
from .spgemm import spgemm

_AS_IT_IS = contextlib.nullcontext()


class Cpu(Backend):
    device = CPU
    _executable: driver.Executable | None = None  # that is to record the call's launch

    def __init__(self, limit: Limit, policy: Policy = Policy.NUMPY) -> None:
        self.limit, self.policy = limit, policy

    def working(self) -> contextlib.AbstractContextManager[None]:
        return _AS_IT_IS

    def matrix(self, given: Any, name: str = "A", is_checked: bool = False) -> Sparse:
        return (
            checked_sparse(given, name, self.limit) if is_checked else as_sparse(given, self.limit)
        )

    def as_stored(self, given: Any) -> Sparse | Stored:
        return as_stored(given) or as_sparse(given, self.limit)

    def dense(self, given: Any, name: str) -> Array:
        if type(given) is np.ndarray and given.dtype.char in "fd":
            return given
        if self.policy is Policy.TORCH and library_of(given) == "torch":
            return shared_array(given, name)
        return as_dense(given, name)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return (empty_in_torch if self.policy is Policy.TORCH else driver.empty)(shape, dtype)

    def handed(self, array: Array) -> Any:
        return shared_tensor(array) if self.policy is Policy.TORCH else array

    def result(self, job: Job, out: Any) -> Any:
        if out is None:
            out = driver.empty(job.shape, job.element)
            self.forward(job, out)
            return out
        check_out(out, job.shape, job.element, job.A, job.named())
        self.forward(job, target := writable(out))
        deliver(target, out)
        return out

    def prepare(
        self, job: Job, operands: tuple[Any, ...], work: Callable[[], Results]
    ) -> tuple[Results, driver.Executable | None]:
        op, is_plan = job.op, isinstance(job.A, PlanState)
        is_converted = type(job.A) is Sparse and job.given[0].format != "csr"
        if type(op) not in ONE_LAUNCH or is_converted or (op.is_sparse and not is_plan):
            return work(), None
        executable = driver.Executable(operands, op.features, op.is_per_edge, job.A, is_plan)
        self._executable = executable
        results = work()
        return results, None if executable.kernel is None else executable

    def fill_empty_rows(self, job: Job, result: Any, filler: Array) -> None:
        indptr = (self.matrix(job.A.source) if isinstance(job.A, Stored) else job.A).indptr
        result[indptr[1:] == indptr[:-1]] = filler[0]

    def sparse_result(self, job: Job) -> Any:
        if type(job.op) is SpGEMM:
            return spgemm(job, self.limit)
        return sddmm(job, self.limit, self._executable)

    def forward(self, job: Job, out: Array, residual: Array | None = None) -> None:
        if kernel := KERNELS.get(type(job.op)):
            kernel(job, out, residual, self.limit, self._executable)
        else:
            super().forward(job, out, residual)

    def backward(
        self, job: Job, G: Any, result: Any, residual: Any, wanted: list[bool]
    ) -> Gradients:
        kernel = GRADIENTS.get(type(job.op))
        found = kernel and kernel(
            Backward(job, G, result, residual, wanted, self.limit, self.empty, self.handed)
        )
        return found or super().backward(job, G, result, residual, wanted)

    def run_forward(
        self, job: Job, request: Request, arrays: Arrays, out: Any, residual: Any = None
    ) -> Arrays:
        schedule = job.op.schedule if isinstance(job.op, EdgeFunction | EdgeProgram) else None
        return requests.forward(
            request, job.A, arrays, out, self.limit, schedule, residual, self.empty
        )

    def run_backward(
        self,
        job: Job,
        request: Request,
        arrays: Arrays,
        kept: Arrays,
        G: Any,
        wanted: frozenset[Node],
    ) -> Arrays:
        return requests.backward(request, job.A, arrays, kept, G, wanted, self.limit, self.empty)

    def timer(self, call: Callable[[], object]) -> Contender:
        return Contender(call)

    def reading_seconds(self, size: int) -> float:
        rows = np.ones((size // 1024 + 1, 256), np.float32)
        A = as_sparse(scipy.sparse.eye_array(len(rows), format="csr"))
        loop = kernels_for(rows.dtype).LIMIT
        return race({"": lambda: driver.run_limit(loop, A, rows, self.limit, 0)}, 3)[""]

    def numbers(self, result: Any) -> Array:
        result = result.detach() if library_of(result) == "torch" else result
        is_sparse: bool = scipy.sparse.issparse(result)
        return as_dense(result.data if is_sparse else result, "the result of fn")
