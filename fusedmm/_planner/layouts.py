"""A matrix rearranged for a strategy, as parts that the kernels walk one after another."""

import dataclasses

import numpy as np

from .._kernels import driver, reordered, structure
from .._typing import Array, DType
from .features import CACHE_LINE, LONGEST_SLICED, Features
from .strategies import Strategy

_SHORT_COLUMNS = 2**16


@dataclasses.dataclass(slots=True, eq=False)
class Part:
    """The driver reads it as it does a Sparse. job.pxd says what the other arrays mean."""

    shape: tuple[int, int]
    nnz: int
    indptr: Array
    indices: Array
    edge_ids: Array | None  # each edge's place in the caller's order; -1 is padding
    whole_rows: int
    first_column: int = 0
    kernel: str | None = None  # if only one can read it
    row_ids: Array | None = None
    earlier_edges: Array | None = None
    first_columns: Array | None = None
    repeats: Array | None = None

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.shape[1])

    @property
    def is_placed(self) -> bool:
        """Must its rows be moved, or merged with those of earlier parts?"""
        return self.kernel is None and not (self.row_ids is self.earlier_edges is None)

    def values_from(self, data: Array, dtype: DType) -> Array:
        """The caller's values in this part's order."""
        if self.edge_ids is None:
            return data.astype(dtype, copy=False)
        values = driver.empty(self.edge_ids.shape, dtype)
        values[:] = reordered(data, self.edge_ids, lambda: 1)
        if self.kernel in ("SLICES", "DIAGONALS"):
            values[values == 0] = 0
            values[self.edge_ids < 0] = -0.0  # see slices.pxi
        return values


def layout_key(strategy: Strategy, itemsize: int) -> tuple[object, ...]:
    """Strategies with equal keys share their parts."""
    size = itemsize if strategy.format in ("slices", "diagonals") else 0
    return strategy.column_block, strategy.reorders, strategy.format, size


def build(F: Features, edge_ids: Array | None, strategy: Strategy, itemsize: int) -> list[Part]:
    height = CACHE_LINE // itemsize
    if strategy.format == "slices":
        parts = _slices(F, height)
    elif strategy.format == "diagonals":
        parts = [_diagonals(F, height)]
    elif strategy.column_block:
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
            part.edge_ids = np.where(part.edge_ids < 0, part.edge_ids, edge_ids[part.edge_ids])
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
            own, shape = slice(start, start + edges), (F.rows, min(block, F.columns - first))
            part = Part(shape, edges, indptr, columns[own], positions[own], F.rows, first)
            part.earlier_edges = earlier if parts else None
            parts.append(part)
            earlier, start = earlier + np.diff(indptr), start + edges
    return parts


def _slices(F: Features, height: int) -> list[Part]:
    long_rows = np.flatnonzero(F.lengths > LONGEST_SLICED).astype(np.int32)
    parts = [_chosen_rows(F, long_rows)] if len(long_rows) else []
    if len(long_rows) == F.rows:
        return parts
    rows, lengths = F.slices(height)
    steps = np.zeros(len(rows) + 1, np.int32)
    np.cumsum(lengths, out=steps[1:])
    columns, positions, lowest, highest = structure.fill_slices(F.indptr, F.indices, rows, steps)
    if (highest - lowest).max() < _SHORT_COLUMNS:
        columns = (columns - np.repeat(lowest, lengths)[:, None]).astype(np.uint16)
    shape = len(rows), F.columns
    part = Part(shape, len(columns), steps, columns, positions.ravel(), F.rows, kernel="SLICES")
    part.row_ids, part.first_columns = rows, lowest
    return [part, *parts]


def _diagonals(F: Features, height: int) -> Part:
    steps, firsts, slots = structure.find_diagonals(F.indptr, F.indices, F.columns, height, 1)
    positions = np.full(len(firsts) * height, -1, np.int32)
    positions[slots] = np.arange(F.edges, dtype=np.int32)
    shape = len(steps) - 1, F.columns
    return Part(shape, len(firsts), steps, firsts, positions, F.rows, kernel="DIAGONALS")
