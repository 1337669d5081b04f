"""A matrix rearranged for a strategy, as parts that the kernels walk one after another."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.sparse import Sparse
from fusedmm._kernels import Kernel, reordered, slices, structure

from .features import CACHE_LINE, Features
from .strategies import Strategy

_SHORT_COLUMNS = 2**16


@dataclasses.dataclass(slots=True, eq=False)
class Part:
    """The driver reads a part as it does a Sparse. job.pxd says what the other arrays mean."""

    shape: tuple[int, int]
    nnz: int
    indptr: Array
    indices: Array
    edge_ids: Array | None  # each edge's place in the caller's order
    whole_rows: int
    first_column: int = 0
    kernel: Kernel | None = None  # if only one can read it
    row_ids: Array | None = None
    earlier_edges: Array | None = None
    first_columns: Array | None = None
    repeats: Array | None = None
    arrange: Callable[[Array, Limit], Array] | None = None  # values from CSR's order

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.shape[1])

    @property
    def is_placed(self) -> bool:
        """Return whether its rows must be moved, or merged with those of earlier parts."""
        return self.kernel is None and not (self.row_ids is self.earlier_edges is None)

    def values_from(self, A: Sparse, dtype: DType, limit: Limit) -> Array:
        """Return the plan's values in this part's order."""
        if self.arrange is not None:
            return self.arrange(A.data_by_row().astype(dtype, copy=False), limit)
        values = A.data if self.edge_ids is None else reordered(A.data, self.edge_ids, limit)
        return values.astype(dtype, copy=False)


def format_key(strategy: Strategy, itemsize: int) -> tuple[object, ...]:
    """Return a key that is equal for strategies that can share their parts."""
    size = itemsize if strategy.format in ("slices", "diagonals") else 0
    return strategy.column_block, strategy.reorders, strategy.format, size


def build(
    F: Features, edge_ids: Array | None, strategy: Strategy, itemsize: int, limit: Limit
) -> list[Part]:
    height = CACHE_LINE // itemsize
    if strategy.format == "slices":
        return [_slices(F, height, limit)]
    if strategy.format == "diagonals":
        return [_part_of(slices.Diagonals(F.indptr, F.indices, height, limit), F, "DIAGONALS")]
    if strategy.column_block:
        parts = _column_blocks(F, strategy.column_block)
    elif strategy.reorders:
        parts = [_chosen_rows(F, F.order)]
    else:
        whole = Part((F.rows, F.columns), F.edges, F.indptr, F.indices, edge_ids, F.rows)
        if strategy.format == "panels":
            whole.kernel, whole.repeats = "PANELS", F.repeats
        return [whole]
    for part in parts:
        if edge_ids is not None and part.edge_ids is not None:
            part.edge_ids = reordered(edge_ids, part.edge_ids, limit)
    return parts


def _narrowed(columns: Array, count: int) -> Array:
    return columns.astype(np.uint16) if count <= _SHORT_COLUMNS else columns


def _chosen_rows(F: Features, rows: Array) -> Part:
    (indptr,), columns, positions = structure.split_columns(F.indptr, F.indices, rows, F.columns, 1)
    shape, indices = (len(rows), F.columns), _narrowed(columns, F.columns)
    return Part(shape, len(columns), indptr, indices, positions, F.rows, row_ids=rows)


def _column_blocks(F: Features, block: int) -> list[Part]:
    rows, count = np.arange(F.rows, dtype=np.int32), -(-F.columns // block)
    indptrs, columns, positions = structure.split_columns(F.indptr, F.indices, rows, block, count)
    columns, earlier, start = _narrowed(columns, block), np.zeros(F.rows, np.int32), 0
    parts: list[Part] = []
    for first, indptr in zip(range(0, F.columns, block), indptrs, strict=True):
        edges = int(indptr[-1])
        if edges:
            span, shape = slice(start, start + edges), (F.rows, min(block, F.columns - first))
            part = Part(shape, edges, indptr, columns[span], positions[span], F.rows, first)
            part.earlier_edges = earlier if parts else None
            parts.append(part)
            earlier, start = earlier + np.diff(indptr), start + edges
    return parts


def _slices(F: Features, height: int, limit: Limit) -> Part:
    built = slices.Slices(F.indptr, F.indices, height, limit)
    part = _part_of(built, F, "SLICES")
    part.row_ids, part.first_columns = built.row_ids, built.first_columns
    return part


def _part_of(built: slices.Slices | slices.Diagonals, F: Features, kernel: Kernel) -> Part:
    shape, steps = (len(built.steps) - 1, F.columns), len(built.columns)
    return Part(
        shape, steps, built.steps, built.columns, None, F.rows, kernel=kernel, arrange=built.arrange
    )
