"""Takes an operation and its operands to a kernel.

Every call first looks for a prepared executable, by the operation's ``cache_key`` and the operands'
signature. Each plan has a table of them, and so has each of SciPy's formats. A call that finds none
takes the general path: it finds the back end, binds and checks the operands, and runs. The back end
records what it did as an executable, if it can, and that goes into the table.

This file holds both steps, for NumPy's rules (`execute`) and PyTorch's (`forward`, `backward`).
row_blocks.py makes a task for each block of a Dask array, and scipy_products.py decides which of an
accelerated matrix's products are ours. edge_programs.py runs a traced function on tensors.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fusedmm._backends.backend import Backend, Results
from fusedmm._backends.cpu import any_layout
from fusedmm._backends.lookup import backend_for
from fusedmm._core.aliases import FORMATS_BY_CLASS, Array, DType, Limit
from fusedmm._core.conversion import Snapshot
from fusedmm._core.dense import as_number
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.forks import between_forks
from fusedmm._core.memory import blame
from fusedmm._core.sparse import Sparse
from fusedmm._core.stored import STORAGES, Stored
from fusedmm._ir.interpreter import narrowed
from fusedmm._kernels import driver
from fusedmm._ops.edge_program import EdgeProgram
from fusedmm._ops.operation import Gradients, Job, Operation, Policy
from fusedmm._planning.state import PlanState, state_in

from . import edge_programs

# A SciPy matrix may change between calls, so these hold nothing of one, and read it at each call.
_BY_FORMAT = {layout: driver.Executables(storage) for layout, storage in STORAGES.items()}
SCIPY_EXECUTABLES = {kind: _BY_FORMAT[layout] for kind, layout in FORMATS_BY_CLASS.items()}


def executables_for(A: object) -> driver.Executables | None:
    """Return the table of prepared executables for a matrix, or None if its kind has none."""
    if table := SCIPY_EXECUTABLES.get(type(A)):
        return table
    # This is `state_in` written out, as its two calls would add a tenth to a small product.
    state = A._state if isinstance(A, Snapshot) else A  # noqa: SLF001
    return state.executables if isinstance(state, PlanState) else None


def _run_and_prepare(
    table: driver.Executables | None,
    key: Hashable,
    backend: Backend,
    job: Job,
    operands: tuple[Any, ...],
    work: Callable[[], Results],
) -> Results:
    """Do the work, and add the back end's executable for it to the table."""
    if table is None or key is None:
        return work()
    results, executable = backend.prepare(job, operands, work)
    if executable is not None:
        table.add(key, job.given[0], operands, executable)
    return results


def is_row_blocks(A: object) -> bool:
    """Return whether this is a Dask array, or the plan of one."""
    return hasattr(A, "__dask_graph__") or hasattr(A, "_row_blocks")


def execute(
    op: Operation,
    A: Any,
    operands: Sequence[Any],
    limit: Limit,
    out: Any = None,
    empty: object = 0.0,
) -> Any:
    """Run an operation by NumPy's rules. A row with no edges gives `empty`."""
    number = empty if type(empty) is float else as_number(empty, "empty")
    table, key, operands = None if number else executables_for(A), op.cache_key(), tuple(operands)
    try:
        if table is not None and (result := table.run(key, A, operands, limit, out)) is not None:
            if op.is_sparse and (state := state_in(A)):  # the executable gives only the values
                return state.csr_like(result, state.indices.copy())
            return result
        if table is None and is_row_blocks(A):
            with between_forks():
                from . import row_blocks  # here, as it needs Dask

            return row_blocks.lazily(execute, op, A, operands, limit, out, number)
        backend = backend_for((A, *operands, out), limit)
        with backend.working():
            job = op.bind(backend, A, operands)
            if op.is_sparse:
                work = functools.partial(backend.sparse_result, job)
            else:
                work = functools.partial(backend.result, job, out)
            if not number:
                return _run_and_prepare(table, key, backend, job, operands, work)
            filler, result = _filler(number, job.element), work()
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


def dense_product(A: Sparse | Stored, X: Array, dtype: DType, limit: Limit) -> Array:
    """Return ``A @ X`` on the CPU, without a large copy of `X`: see cpu/any_layout.py."""
    try:
        return any_layout.product(A, X, dtype, limit)
    except MemoryError as error:
        blame(error, {"A": A, "X": X})
        raise


def _key_in_torch(op: Operation, *what: Hashable) -> Hashable:
    """Return the key for what PyTorch asks of an operation, whose dtypes differ from NumPy's."""
    key = op.cache_key()
    return None if key is None else (key, *what)


def forward(
    op: Operation, A: PlanState, tensors: Sequence[Any], limit: Limit, keeps_residual: bool
) -> tuple[Any, Any]:
    """Run an operation by PyTorch's rules, and return the result and the residual or None."""
    if isinstance(op, EdgeProgram):
        return edge_programs.forward(op, A, tensors, limit, keeps_residual)
    table, key = A.executables, _key_in_torch(op, "forward", keeps_residual)
    operands = tuple(tensors)
    if results := table.run(key, A, operands, limit):
        return results[0], results[1]
    backend = backend_for(tensors, limit, Policy.TORCH)
    if backend.device.gpu is None and not keeps_residual:  # the CPU's executables take arrays
        operands = tuple([t if t is None else backend.dense(t, "an operand") for t in tensors])
        if (array := table.run(key, A, operands, limit, None, backend.empty)) is not None:
            return backend.handed(array), None

    def work() -> list[Any]:
        out, residual = backend.empty(job.shape, job.element), None
        if keeps_residual and (shape := op.residual_shape(*job.operands)) is not None:
            residual = backend.empty((A.shape[0], *shape), real_dtype(job.element))
        backend.forward(job, out, residual)
        return [backend.handed(out), None if residual is None else backend.handed(residual)]

    with backend.working():
        job = op.bind(backend, A, operands)
        result, residual = _run_and_prepare(table, key, backend, job, operands, work)
    return result, residual


def backward(
    op: Operation,
    A: PlanState,
    tensors: Sequence[Any],
    limit: Limit,
    G: Any,
    result: Any,
    residual: Any,
    wanted: list[bool],
) -> Gradients:
    """Return the gradients of an operation that has no derivative rule."""
    if isinstance(op, EdgeProgram):
        return edge_programs.backward(op, A, tensors, limit, G, residual, wanted)
    if residual is None and op.residual_shape(*tensors) is not None:  # as in a traced module
        result, residual = forward(op, A, tensors, limit, True)
    key, operands = _key_in_torch(op, "backward", *wanted), (*tensors, G, result, residual)
    gradients: Gradients | None = A.executables.run(key, A, operands, limit)
    if gradients is not None:
        return gradients
    backend = backend_for(tensors, limit, Policy.TORCH)
    with backend.working():
        G, result, residual = (t if t is None else backend.dense(t, "G") for t in operands[-3:])
        job = op.bind(backend, A, tensors)
        work = functools.partial(backend.backward, job, G, result, residual, wanted)
        return _run_and_prepare(A.executables, key, backend, job, operands, work)
