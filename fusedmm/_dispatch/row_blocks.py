"""The kernels on a Dask array of sparse row blocks: one task for each block.

A block keeps only the columns that it stores, so its task gets only those rows of an operand.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.conversion import as_sparse, checked_sparse
from fusedmm._core.dense import as_dense
from fusedmm._core.forks import between_forks
from fusedmm._core.threads import default_threads, thread_limit, usable_cores
from fusedmm._ops.operation import Operation
from fusedmm._ops.products import Aggregation
from fusedmm._ops.spgemm import SpGEMM
from fusedmm._planning.state import PlanState

Execute = Callable[..., Any]


class Block:
    def __init__(self, compact: scipy.sparse.csr_array, columns: Array) -> None:
        self.state, self.columns = PlanState.copy_of(as_sparse(compact)), columns

    def __reduce__(self) -> Any:
        return Block, (self.state.tocsr(self.state.data.dtype), self.columns)

    def __sizeof__(self) -> int:
        """Return the arrays' bytes, by which Dask knows to move the tasks and not the block."""
        arrays = self.state.data, self.state.indices, self.state.indptr, self.columns
        return sum(array.nbytes for array in arrays)


@dataclasses.dataclass
class RowBlocks:
    blocks: list[Any]  # each a Delayed of a Block
    starts: list[int]  # of their rows, and then the end
    shape: tuple[int, int]
    dtype: DType

    @property
    def ranges(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.starts)))


def _joined(chunks: list[Any], shape: tuple[int, int], name: str) -> scipy.sparse.csr_array:
    for chunk in chunks:
        if not scipy.sparse.issparse(chunk):
            raise TypeError(
                f"{name} has a chunk of type {type(chunk).__name__}; expected SciPy sparse"
            )
    parts = [(A := checked_sparse(chunk, name, lambda: 1)).tocsr(A.data.dtype) for chunk in chunks]
    whole = parts[0] if len(parts) == 1 else scipy.sparse.hstack(parts, format="csr")
    if whole.shape != shape:
        raise ValueError(f"{name} has a block of shape {whole.shape}; expected its chunks' {shape}")
    return scipy.sparse.csr_array(whole)


def _block(A: scipy.sparse.csr_array) -> Block:
    is_read = np.zeros(A.shape[1], bool)
    is_read[A.indices] = True
    places, columns = np.cumsum(is_read, dtype=A.indices.dtype), np.flatnonzero(is_read)
    arrays = A.data, places[A.indices] - 1, A.indptr
    return Block(scipy.sparse.csr_array(arrays, (A.shape[0], len(columns))), columns)


def _starts(array: Any, name: str) -> list[int]:
    if np.isnan(array.shape).any():
        raise ValueError(
            f"{name} has chunks of unknown sizes; expected compute_chunk_sizes() first"
        )
    return [0, *itertools.accumulate(array.chunks[0])]


def _sparse_rows(array: Any, name: str) -> list[Any]:
    if not isinstance(array, da.Array) or array.ndim != 2:
        raise TypeError(f"{name} is {array!r}; expected a Dask array of two dimensions")
    _starts(array, name)
    return [
        dask.delayed(_joined, pure=True)(list(chunks), (height, array.shape[1]), name)
        for chunks, height in zip(array.to_delayed(), array.chunks[0], strict=True)
    ]


def row_blocks_of(A: Any) -> RowBlocks:
    if hasattr(A, "_row_blocks"):
        return A._row_blocks  # type: ignore[no-any-return]  # noqa: SLF001
    blocks = [dask.delayed(_block, pure=True)(rows) for rows in _sparse_rows(A, "A")]
    return RowBlocks(blocks, _starts(A, "A"), A.shape, A.dtype)


def task_threads(most: int | None, blocks: int) -> Limit:
    """Return this task's share of its worker's threads, which other tasks may be using too."""
    try:
        with between_forks():
            from distributed import get_worker

        state = get_worker().state
        share = min(state.nthreads, usable_cores()) // max(state.executing_count, 1)
    except (ImportError, ValueError):  # one of Dask's local schedulers
        share = default_threads() // blocks
    return thread_limit(max(min(share, most or share), 1))


def _stacked(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    is_sparse = scipy.sparse.issparse(parts[0])
    return scipy.sparse.vstack(parts, format="csr") if is_sparse else np.concatenate(parts)


def _taken(chunk: Any, rows: Array, start: int) -> Any:
    """Return those of the sorted rows that lie in this chunk."""
    first, end = np.searchsorted(rows, [start, start + chunk.shape[0]])
    return chunk if end - first == chunk.shape[0] else chunk[rows[first:end] - start]


class _Operand:
    """An operand is chunks of whole rows, which stay in place until a block asks for some."""

    def __init__(self, given: Any, name: str, is_sparse: bool, rows: int, usual: int) -> None:
        if hasattr(given, "_row_blocks"):
            raise TypeError(f"{name} is the plan of a Dask array; expected the array itself")
        if not isinstance(given, da.Array):
            given = (
                (B := as_sparse(given)).tocsr(B.data.dtype) if is_sparse else as_dense(given, name)
            )
        if given.ndim == 0 or given.shape[0] != rows:
            raise ValueError(f"{name} has shape {given.shape}; expected {rows} rows")
        self.shape, self.dtype = given.shape, given.dtype
        if not isinstance(given, da.Array):
            self.starts = [*range(0, max(rows, 1), usual), rows]
            # Copies, since the caller may change the array before the tasks run.
            parts = (given[first:end].copy() for first, end in itertools.pairwise(self.starts))
            self.chunks = [dask.delayed(part, pure=False, traverse=False) for part in parts]
        elif is_sparse:
            self.chunks, self.starts = _sparse_rows(given, name), _starts(given, name)
        else:
            whole_rows = given.rechunk(dict.fromkeys(range(1, given.ndim), -1))
            self.chunks, self.starts = list(whole_rows.to_delayed().ravel()), _starts(given, name)

    def at(self, rows: Any) -> Any:
        take = dask.delayed(_taken, pure=True)
        return [
            take(chunk, rows, start) for chunk, start in zip(self.chunks, self.starts, strict=False)
        ]

    def within(self, rows: slice) -> Any:
        cut = dask.delayed(operator.getitem, pure=True)
        parts = [
            cut(chunk, slice(max(rows.start - first, 0), rows.stop - first))
            for chunk, (first, end) in zip(
                self.chunks, itertools.pairwise(self.starts), strict=True
            )
            if first < rows.stop and rows.start < end
        ]
        return parts or [cut(self.chunks[0], slice(0))]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    execute: Execute
    op: Operation
    empty: float
    most_threads: int | None
    blocks: int

    def __call__(self, block: Block, *operands: Any) -> Any:
        given = [None if parts is None else _stacked(parts) for parts in operands]
        limit = task_threads(self.most_threads, self.blocks)
        return self.execute(self.op, block.state, given, limit, None, self.empty)


def lazily(
    execute: Execute,
    op: Operation,
    A: Any,
    operands: Sequence[Any],
    limit: Limit,
    out: Any,
    empty: float,
) -> Any:
    if not isinstance(op, Aggregation | SpGEMM):
        raise TypeError("A is a Dask array; only spmm, spmv, fusedmm, spgemm and plan take one")
    named = dict(zip(op.names, operands, strict=False))
    if out is not None or named.get("values") is not None:
        name = "values" if out is None else "out"
        raise ValueError(f"{name} is given, but A is a Dask array; expected no {name}")
    matrix, is_sparse = row_blocks_of(A), op.is_sparse
    count = len(matrix.blocks)
    chunked: dict[str, _Operand] = {}
    for name, given in named.items():
        if given is not None:
            length = matrix.shape[name in op.column_names]
            chunked[name] = _Operand(given, name, is_sparse, length, length // count + 1)

    # A call on no rows checks the rest, and tells the result's dtype and row shape.
    def without_rows(shape: tuple[int, ...], dtype: DType, is_matrix: bool) -> Any:
        shape = 0, *shape[1:]
        return scipy.sparse.csr_array(shape, dtype=dtype) if is_matrix else np.empty(shape, dtype)

    samples = [
        without_rows(o.shape, o.dtype, is_sparse) if (o := chunked.get(n)) else None for n in named
    ]
    meta = execute(op, without_rows((0, 0), matrix.dtype, True), samples, limit, None, empty)
    most = None if limit is default_threads else limit()
    kernel, results = (
        dask.delayed(_Kernel(execute, op, empty, most, count), name=None, pure=False),
        [],
    )
    for block, rows in zip(matrix.blocks, matrix.ranges, strict=True):
        columns = dask.delayed(getattr, pure=True)(block, "columns")
        parts = [
            None
            if name not in chunked
            else chunked[name].at(columns)
            if name in op.column_names
            else chunked[name].within(rows)
            for name in named
        ]
        shape = rows.stop - rows.start, *meta.shape[1:]
        results.append(da.from_delayed(kernel(block, *parts), shape, meta.dtype, meta))
    return da.concatenate(results)
