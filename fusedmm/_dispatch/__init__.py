"""The one way from an operation to a kernel: find the back end, bind the operands, and run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedmm._backends.cpu import any_layout
from fusedmm._backends.lookup import backend_for
from fusedmm._core.aliases import CSR_TYPES, Allocator, Array, DType, Limit
from fusedmm._core.dense import as_number
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.forks import between_forks
from fusedmm._core.memory import blame
from fusedmm._core.pattern import DOT
from fusedmm._core.sparse import Sparse
from fusedmm._ir.interpreter import narrowed
from fusedmm._kernels import driver, kernels_for
from fusedmm._ops.operation import Gradients, Operation, Policy
from fusedmm._ops.products import Aggregation, EdgeDot, SpMV
from fusedmm._planning.state import PlanState, state_in


def _short_way(
    op: Operation,
    A: Any,
    operands: Sequence[Any],
    limit: Limit,
    out: Any,
    empty: Allocator | None = None,
) -> Any:
    """The result, if the driver can take the operands as they are: see shortcuts.pxi."""
    if (key := op.repeat_key()) is None:
        return None
    y, x = operands[op.features - 1], operands[0] if op.features > 1 else None
    values = operands[-1] if len(operands) > op.features else None
    if type(A) not in CSR_TYPES:
        if (state := state_in(A)) is None:
            return None
        found = state.repeats(key, values is not None)(y, limit, x, values, out, empty)
        if found is None or not op.is_sparse:
            return found
        return state.csr_like(found, state.indices.copy())
    if isinstance(op, Aggregation) and op.weighted:
        pattern = op.stages
        if pattern.reads_y and pattern.reads_x == (x is not None) and type(op) is not SpMV:
            return driver.csr_product(A, y, kernels_for, limit, pattern.codes, x, values, out)
    if type(op) is EdgeDot and x is not None:
        return driver.csr_product(A, y, kernels_for, limit, DOT.codes, x, None, out, True)
    return None


def is_row_blocks(A: object) -> bool:
    """A Dask array, or the plan of one."""
    return hasattr(A, "__dask_graph__") or hasattr(A, "_row_blocks")


def execute(
    op: Operation, A: Any, operands: Sequence[Any], limit: Limit, out: Any = None,
    empty: object = 0.0,
) -> Any:  # fmt: skip
    """A row with no edges gives `empty`."""
    number = empty if type(empty) is float else as_number(empty, "empty")
    try:
        if not number and (found := _short_way(op, A, operands, limit, out)) is not None:
            return found
        is_plain = out is None and not number
        replays = state.replays if is_plain and (state := state_in(A)) else None
        if replays and (found := replays((op.replay_key(), "result"), operands)):
            return found[0]
        if is_row_blocks(A):
            with between_forks():
                from . import row_blocks  # here, as it needs Dask

            return row_blocks.lazily(execute, op, A, operands, limit, out, number)
        backend = backend_for((A, *operands, out), limit)
        with backend.working():
            job = op.bind(backend, A, operands)
            if op.is_sparse:
                return backend.sparse_result(job)
            if is_plain:
                results = backend.repeatable(
                    job, "result", operands, lambda: [backend.result(job, None)]
                )
                return results[0]
            filler = _filler(number, job.element) if number else None
            result = backend.result(job, out)
            if filler is not None:
                backend.fill_empty_rows(job, result, filler)
            return result
    except MemoryError as error:
        blame(error, _by_name(op, A, operands))
        raise


def _by_name(op: Operation, A: Any, operands: Sequence[Any]) -> dict[str, Any]:
    names = op.names or [f"operand {k}" for k in range(len(operands))]
    return {"A": A} | dict(zip(names, operands, strict=False))


def _filler(number: float, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        filler = narrowed(np.array([number]), dtype)
    if dtype.kind in "biu" and filler[0] != number:
        raise ValueError(f"empty is {number}; expected a number that the result's {dtype} can hold")
    return filler


def by_shortcut(A: object, X: object, limit: Limit) -> Array | None:
    """``A @ X`` if the driver can take the operands as they are: see shortcuts.pxi."""
    try:
        if type(A) in CSR_TYPES:
            return driver.csr_product(A, X, kernels_for, limit)
        state = state_in(A)
        return None if state is None else state.products(X, limit)
    except MemoryError as error:
        blame(error, {"A": A, "X": X})
        raise


def dense_product(A: Sparse, X: Array, dtype: DType, limit: Limit, transposes: bool) -> Array:
    """``A @ X`` or ``A.T @ X`` on the CPU, with no copy of `X`: see cpu/any_layout.py."""
    try:
        return (any_layout.scattered if transposes else any_layout.gathered)(A, X, dtype, limit)
    except MemoryError as error:
        blame(error, {"A": A, "X": X})
        raise


def forward(
    op: Operation, A: PlanState, tensors: Sequence[Any], limit: Limit, keeps_residual: bool
) -> tuple[Any, Any]:
    """`execute` by PyTorch's rules. It returns the result, and the residual or None."""
    kind = "result and residual" if keeps_residual else "result alone"
    if A.replays and (found := A.replays((op.replay_key(), kind), tensors)):
        return found[0], found[1]
    backend = backend_for(tensors, limit, Policy.TORCH)
    if backend.device.gpu is None and not keeps_residual:
        tensors = [t if t is None else backend.dense(t, "an operand") for t in tensors]
        if (found := _short_way(op, A, tensors, limit, None, backend.empty)) is not None:
            return backend.handed(found), None

    def work() -> list[Any]:
        out, residual = backend.empty(job.shape, job.element), None
        if keeps_residual and (shape := op.residual_shape(*job.operands)) is not None:
            residual = backend.empty((A.shape[0], *shape), real_dtype(job.element))
        backend.forward(job, out, residual)
        return [backend.handed(out), None if residual is None else backend.handed(residual)]

    with backend.working():
        job = op.bind(backend, A, tensors)
        result, residual = backend.repeatable(job, kind, tensors, work)
    return result, residual


def backward(
    op: Operation, A: PlanState, tensors: Sequence[Any], limit: Limit, G: Any, result: Any,
    residual: Any, wanted: list[bool],
) -> Gradients:  # fmt: skip
    """The gradients of an operation that has no derivative rule."""
    if residual is None and op.residual_shape(*tensors) is not None:  # as in a traced module
        result, residual = forward(op, A, tensors, limit, True)
    kind, given = ("gradients", *wanted), (*tensors, G, result, residual)
    if A.replays and (found := A.replays((op.replay_key(), kind), given)):
        return found  # type: ignore[no-any-return]
    backend = backend_for(tensors, limit, Policy.TORCH)
    with backend.working():
        G, result, residual = (t if t is None else backend.dense(t, "G") for t in given[-3:])
        job = op.bind(backend, A, tensors)
        return backend.repeatable(
            job, kind, given, lambda: backend.backward(job, G, result, residual, wanted)
        )
