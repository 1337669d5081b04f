"""A GPU's side of the back ends' contract. Most operations run by their definitions."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedmm._backends.backend import Backend, Results
from fusedmm._core.aliases import Array, DType
from fusedmm._core.dense import overlaps_itself
from fusedmm._core.devices import DeviceArray, is_cupy_sparse
from fusedmm._core.dtypes import has_kernel, name_of, real_dtype
from fusedmm._core.tensors import is_sparse_tensor, stored_values
from fusedmm._ir.expression import Node
from fusedmm._ir.request import Arrays, Request
from fusedmm._ops.operation import Gradients, Job, Policy
from fusedmm._ops.products import Aggregation, SpMM
from fusedmm._ops.spgemm import SpGEMM
from fusedmm._planning.outcomes import Problem
from fusedmm._planning.state import state_in

from . import products
from .candidates import Gpu
from .device import Caller, check_dtype, cupy, in_rows, is_sparse, uploaded, widened
from .execution import Run
from .matrices import GpuMatrix, as_matrix, lines_of, sparse_result
from .replay import Replay, replay_of
from .tape import taping
from .timing import EventTimer


def _needs_no_ids(job: Job) -> bool:
    values = job.operands[-1] if job.operands else None
    return isinstance(job.op, Aggregation) and (values is None or values is job.A.data)


def _by_row(job: Job) -> Job:
    """A matrix's own values are read in CSR's order."""
    if not _needs_no_ids(job):
        return job
    A, (*features, values) = job.A.by_row(), job.operands
    return dataclasses.replace(job, A=A, operands=(*features, values and A.data))


def _check_dtypes(job: Job) -> None:
    for name, array in zip(job.op.names[: job.op.features], job.operands, strict=False):
        if array is not None and not has_kernel(array.dtype):
            raise TypeError(f"{name} has dtype {array.dtype}; expected a floating dtype on a GPU")
    check_dtype(job.element, "A")


class Cuda(Backend):
    def __init__(self, operands: Sequence[Any], policy: Policy = Policy.NUMPY) -> None:
        self.caller, self.policy = Caller(operands), policy
        self.device = Gpu(self.caller.number)

    def working(self) -> contextlib.AbstractContextManager[None]:
        return self.caller.working()

    def matrix(self, given: Any, name: str = "A", is_checked: bool = False) -> GpuMatrix:
        return as_matrix(self.caller, given, name)

    def dense(self, given: Any, name: str) -> Any:
        read = self.caller.any_dense if self.policy is Policy.TORCH else self.caller.dense
        return read(given, name)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.caller.empty(shape, dtype)

    def handed(self, array: DeviceArray) -> Any:
        return array.owner

    def _checked_out(self, job: Job, out: Any) -> DeviceArray:
        target, A = self.caller.dense(out, "out"), job.A
        if target.shape != job.shape or not isinstance(target, DeviceArray):
            raise ValueError(f"out has shape {target.shape}; expected {job.shape}, on the GPU")
        if name_of(target.dtype) != name_of(job.element):
            raise TypeError(f"out has dtype {target.dtype}; expected {job.element}, the result's")
        if overlaps_itself(target.array):
            raise ValueError("out has elements that share memory; expected a place for each")
        read = [a.array for a in (*job.operands, A.data) if isinstance(a, DeviceArray)]
        for array in (*read, A.indices, A.indptr):
            if cupy.may_share_memory(target.array, array) and cupy.shares_memory(
                target.array, array
            ):
                raise ValueError("out overlaps an operand; expected memory of its own")
        return target

    def result(self, job: Job, out: Any) -> Any:
        _check_dtypes(job)
        target = None if out is None else self._checked_out(job, out)
        is_plain = target and target.array.flags.c_contiguous and in_rows(target, pack=16) is target
        written = target if target and is_plain else self.empty(job.shape, job.element)
        self.forward(job, written)
        if target and written is not target:
            target.array[...] = written.array
        return (target or written).owner

    def prepare(
        self, job: Job, operands: tuple[Any, ...], work: Callable[[], Results]
    ) -> tuple[Results, Replay | None]:
        state = state_in(job.given[0])
        if state is None or state.may_be_written or job.op.is_sparse:  # their steps are not taped
            return work(), None
        with taping() as tape:
            results = work()
        return results, replay_of(tape, operands, results, job.A.held_values())

    def fill_empty_rows(self, job: Job, result: Any, filler: Array) -> None:
        rows = cupy.flatnonzero(job.A.lengths == 0)
        self.caller.view(result).array[rows] = uploaded(filler).array

    def sparse_result(self, job: Job) -> Any:
        if isinstance(job.op, SpGEMM):
            return products.spgemm(self.caller, job, job.op)
        A = job.A
        data = self.empty(job.shape, real_dtype(job.element))
        _check_dtypes(job)
        self.forward(dataclasses.replace(job, element=data.dtype), data)
        if A.format == "coo":
            return sparse_result(self.caller, "coo", A.shape, data.array, *A.coordinates())
        lines = A if A.format == "csr" else A.transposed()
        indices = lines.indices.copy() if lines is A else A.coordinates()[0]
        return sparse_result(
            self.caller, A.format, A.shape, data.array, lines.indptr.copy(), indices
        )

    def _run_written(self, job: Job, out: DeviceArray) -> bool:
        state = state_in(job.given[0])
        if not (
            state
            and state.may_be_written
            and isinstance(job.op, Aggregation)
            and _needs_no_ids(job)
        ):
            return False
        *features, values = job.operands
        x, y = features[0] or features[-1], features[-1]
        if y is None or not (
            job.A.nnz and y.size and x.dtype == y.dtype == real_dtype(job.element)
        ):
            return False
        problem = Problem(job.op.stages, y.size // y.shape[0], y.dtype.name, values is not None)
        if kernel := state.written_for(self.device, problem):
            kernel.fill(x.array, y.array, out.array)
        return kernel is not None

    def forward(self, job: Job, out: DeviceArray, residual: DeviceArray | None = None) -> None:
        if residual is not None:  # whose winners are ids in the caller's order
            super().forward(job, out, residual)
        elif not self._run_written(job, out):
            super().forward(_by_row(job), out)

    def backward(
        self, job: Job, G: Any, result: Any, residual: Any, wanted: list[bool]
    ) -> Gradients:
        return super().backward(
            _by_row(job) if residual is None else job, G, result, residual, wanted
        )

    def _run(self, job: Job, request: Request) -> Run:
        op = job.op
        is_product = isinstance(op, SpMM) and op.reduce == "sum" and job.operands[1] is job.A.data
        return Run(self.caller, job.A, state_in(job.given[0]), request.element, is_product)

    def run_forward(
        self, job: Job, request: Request, arrays: Arrays, out: Any, residual: Any = None
    ) -> Arrays:
        return self._run(job, request).forward(request, arrays, out, residual)

    def run_backward(
        self,
        job: Job,
        request: Request,
        arrays: Arrays,
        kept: Arrays,
        G: Any,
        wanted: frozenset[Node],
    ) -> Arrays:
        return self._run(job, request).backward(request, arrays, kept, G, wanted)

    def timer(self, call: Callable[[], object]) -> EventTimer:
        return EventTimer(self.caller, call)

    def reading_seconds(self, size: int) -> float:
        with self.caller.working():
            timer = self.timer(cupy.zeros(size // 4 + 1, np.float32).sum)
            timer.take_turn()
        return timer.median

    def numbers(self, result: Any) -> Array:
        with self.caller.working():
            array: Array = self.kept_numbers(result).get()
        return array

    def kept_numbers(self, result: Any) -> Any:
        with self.caller.working():
            if is_cupy_sparse(result) and result.format == "csr":  # spgemm's rows are in any order
                rows = lines_of(result.indptr, len(result.indices)).astype(np.int64)
                order = cupy.argsort(rows * result.shape[1] + result.indices, kind="stable")
                return result.data[order]
            if is_sparse(result):
                result = stored_values(result) if is_sparse_tensor(result) else result.data
            found: DeviceArray = self.caller.view(result)
            return widened(found.array) if found.dtype.kind == "V" else found.array.copy()
