"""The public functions for operands on a GPU. Each has its namesake's arguments, after a Caller."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from fusedmm._api.edge_functions import as_reduction, with_sides
from fusedmm._backends.cpu.codegen.requests import Request
from fusedmm._backends.cpu.launch import Score
from fusedmm._core.dense import as_number, overlaps_itself
from fusedmm._core.devices import DeviceArray
from fusedmm._core.dtypes import name_of, real_dtype
from fusedmm._core.pattern import SPMM_PATTERNS, as_pattern, spmm_pattern
from fusedmm._core.schedule import as_schedule
from fusedmm._core.threads import thread_limit
from fusedmm._ir.call import TracedCall
from fusedmm._ir.expression import COLUMN, EDGE, ROW
from fusedmm._planning.outcomes import Problem

from . import builtins, products
from .builtins import Job
from .candidates import Gpu
from .device import Caller, cupy, in_rows
from .execution import Known, Run
from .matrices import as_matrix, sparse_result


def call(name: str, on_gpu: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    thread_limit(kwargs.pop("workers", None))
    caller = Caller(on_gpu)
    with caller.working():
        return getattr(Functions(caller), name)(*args, **kwargs)


class Functions:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller

    def _matrix(self, A: Any) -> Any:
        matrix, self.state = as_matrix(self.caller, A)
        self.given = A
        self.stored = [matrix.data.array, matrix.indices, matrix.indptr]
        return matrix

    def _dense(self, **named: Any) -> list[Any]:
        return [self.caller.dense(given, name) for name, given in named.items()]

    def _checked_out(
        self, out: Any, shape: tuple[int, ...], run: Run, arrays: Known
    ) -> DeviceArray:
        target = self.caller.dense(out, "out")
        if target.shape != shape or not isinstance(target, DeviceArray):
            raise ValueError(f"out has shape {target.shape}; expected {shape}, on the GPU")
        if name_of(target.dtype) != name_of(run.element):
            raise TypeError(f"out has dtype {target.dtype}; expected {run.element}, the result's")
        if overlaps_itself(target.array):
            raise ValueError("out has elements that share memory; expected a place for each")
        read = [a.array for a in arrays.values() if isinstance(a, DeviceArray)] + self.stored
        for array in (each for each in read if cupy.may_share_memory(target.array, each)):
            if cupy.shares_memory(target.array, array):
                raise ValueError("out overlaps an operand; expected memory of its own")
        return target

    def _fill(
        self, run: Run, request: Request, arrays: Known, out: Any,
        by_written: Callable[[Any], None] | None = None,
    ) -> DeviceArray:  # fmt: skip
        shape = request.shape_on(run.A)
        target = None if out is None else self._checked_out(out, shape, run, arrays)
        is_plain = target and target.array.flags.c_contiguous and in_rows(target, pack=16) is target
        written = target if target and is_plain else self.caller.empty(shape, run.element)
        if by_written is None:
            run.forward(request, arrays, written)
        else:
            by_written(written.array)
        if target and written is not target:
            target.array[...] = written.array
        return target or written

    def _run(self, job: Job, out: Any = None) -> DeviceArray:
        run = Run(self.caller, job.A, self.state, job.element, job.is_product)
        return self._fill(run, *job.traced(), out, self._written_for(job))

    def _written_for(self, job: Job) -> Callable[[Any], None] | None:
        if not (self.state and self.state.may_be_written and job.pattern and job.A.nnz):
            return None
        by_side = dict(job.operands)
        y = by_side[COLUMN]
        x = by_side.get(ROW, y)
        if not x.dtype == y.dtype == real_dtype(job.element) or y.size == 0:
            return None
        problem = Problem(job.pattern, y.size // y.shape[0], y.dtype.name, EDGE in by_side)
        kernel = self.state.written_for(Gpu(self.caller.number), problem)
        return functools.partial(kernel.fill, x.array, y.array) if kernel else None

    def spmm(
        self, A: Any, X: Any, *, reduce: Any = "sum", weighted: bool = True, values: Any = None,
        out: Any = None,
    ) -> Any:  # fmt: skip
        x, weights = self._dense(X=X, values=values)
        job = builtins.spmm(self._matrix(A), x, spmm_pattern(reduce), weighted, weights)
        return self._run(job, out).owner

    def spmv(self, A: Any, x: Any, *, out: Any = None) -> Any:
        (vector,), pattern = self._dense(x=x), SPMM_PATTERNS["sum"]
        return self._run(
            builtins.spmm(self._matrix(A), vector, pattern, True, None, "x"), out
        ).owner

    def edge_dot(self, A: Any, X: Any, Y: Any, *, out: Any = None) -> Any:
        x, y = self._dense(X=X, Y=Y)
        return self._run(builtins.edge_dot(self._matrix(A), x, y), out).owner

    def sddmm(self, A: Any, X: Any, Y: Any, *, weighted: bool = True) -> Any:
        matrix, (x, y) = self._matrix(A), self._dense(X=X, Y=Y)
        job = builtins.edge_dot(matrix, x, y, weighted, (2,))
        data = self._run(dataclasses.replace(job, element=real_dtype(job.element))).array
        if matrix.format == "coo":
            return sparse_result(self.caller, "coo", matrix.shape, data, *matrix.coordinates())
        lines = matrix if matrix.format == "csr" else matrix.transposed()
        indices = lines.indices.copy() if lines is matrix else matrix.coordinates()[0]
        return sparse_result(
            self.caller, matrix.format, matrix.shape, data, lines.indptr.copy(), indices
        )

    def fusedmm(
        self, A: Any, X: Any, Y: Any, pattern: Any, *, weighted: bool = True, values: Any = None,
        out: Any = None,
    ) -> Any:  # fmt: skip
        x, y, weights = self._dense(X=X, Y=Y, values=values)
        job = builtins.fusedmm(self._matrix(A), x, y, as_pattern(pattern), weighted, weights)
        return self._run(job, out).owner

    def edge_softmax(self, A: Any, scores: Any, *, out: Any = None) -> Any:
        (given,) = self._dense(scores=scores)
        job = builtins.edge_softmax(self._matrix(A), given, lambda job, _: self._run(job))
        return self._run(job, out).owner

    def _attend(self, A: Any, score: Score, constant: float | None, out: Any, **named: Any) -> Any:
        q, k, v, att, bias = self._dense(**named)
        job = builtins.attention(self._matrix(A), score, q, k, v, att, bias, constant)
        return self._run(job, out).owner

    def attention(
        self,
        A: Any,
        Q: Any,
        K: Any,
        V: Any,
        *,
        scale: Any = None,
        bias: Any = None,
        out: Any = None,
    ) -> Any:
        factor = None if scale is None else as_number(scale, "scale")
        return self._attend(A, Score.SCALED_DOT, factor, out, Q=Q, K=K, V=V, att=None, bias=bias)

    def additive_attention(
        self, A: Any, Q: Any, K: Any, V: Any, *, att: Any = None, negative_slope: float = 0.2,
        bias: Any = None, out: Any = None,
    ) -> Any:  # fmt: skip
        score = Score.LEAKY_SUM if att is None else Score.LEAKY_DOT
        slope = as_number(negative_slope, "negative_slope")
        return self._attend(A, score, slope, out, Q=Q, K=K, V=V, att=att, bias=bias)

    def _edge_function(
        self, A: Any, fn: Callable[..., Any], operands: Any, how: str, schedule: Any, out: Any
    ) -> Any:
        as_schedule(schedule)
        matrix = self._matrix(A)
        traced = TracedCall(matrix, fn, with_sides(operands), how, self.caller.dense)
        run = Run(self.caller, matrix, self.state, traced.dtype())
        return self._fill(run, traced.request(run.element), traced.arrays, out).owner

    def aggregate(
        self, A: Any, fn: Callable[..., Any], *operands: Any, reduce: Any = "sum",
        schedule: Any = None, out: Any = None,
    ) -> Any:  # fmt: skip
        return self._edge_function(A, fn, operands, as_reduction(reduce), schedule, out)

    def edgewise(
        self, A: Any, fn: Callable[..., Any], *operands: Any, schedule: Any = None, out: Any = None
    ) -> Any:
        return self._edge_function(A, fn, operands, "edges", schedule, out)

    def spgemm(
        self, A: Any, B: Any, *, mask: Any = None, exclude: Any = None, top_k: Any = None,
        sort_indices: bool = False,
    ) -> Any:  # fmt: skip
        return products.spgemm(self.caller, A, B, mask, exclude, top_k, sort_indices)
