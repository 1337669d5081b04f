"""A matrix that a file held, and the graph that it stands for."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fusedmm._core import system
from fusedmm._core.conversion import as_sparse

from .edges import Graph, told_apart
from .options import Account, Options

FREE_NODES, NODES_PER_ENTRY = 20_000_000, 20
_BYTES_PER_NODE = 100  # mostly its label, as a str
_BYTES_PER_ENTRY = 32


class Matrix(NamedTuple):
    entries: Any  # SciPy's sparse, or NumPy's
    first: int  # the number that labels the first row
    row_names: list[str] | None = None
    column_names: list[str] | None = None


def check_size(nodes: int, entries: int) -> None:
    """Refuse the sizes that a header claims, if they exceed the memory or the limit on nodes."""
    needed, available = nodes * _BYTES_PER_NODE + entries * _BYTES_PER_ENTRY, system.memory_bytes()
    claim = f"it claims {nodes:,} nodes and {entries:,} entries"
    if needed > available:
        raise ValueError(
            f"{claim}, needing {needed / 1e9:,.1f} GB; the memory is {available / 1e9:,.1f} GB"
        )
    if nodes > FREE_NODES + NODES_PER_ENTRY * entries:
        raise ValueError(
            f"{claim}; the limit is {FREE_NODES:,} nodes, and {NODES_PER_ENTRY} more for each entry"
        )


def matrix_graph(matrix: Matrix, is_graph: bool, options: Options, account: Account) -> Graph:
    """Return the graph that a stored matrix stands for, and its nodes' labels.

    Unless `is_graph`, a rectangular matrix stays as it is.
    """
    A = _as_csr(matrix.entries, options, account)
    rows, columns = _labels(matrix)
    if matrix.row_names and matrix.column_names and rows != columns and not options.bipartite:
        lone = sorted(set(rows) ^ set(columns))
        if 0 < len(lone) < len(rows + columns) and options.bipartite is None:
            guess = f"{lone[0]!r:.60} was read as a node, but stands on only one side of the matrix"
            account.doubt(guess, "bipartite")
        A, rows = _on_all_names(A, rows, columns)
        if set(matrix.row_names).isdisjoint(columns) and not options.directed:
            A = _with_mirrors(A)
    elif options.bipartite or (
        A.shape[0] != A.shape[1] and (is_graph or options.directed is False)
    ):
        if options.bipartite is False:
            raise ValueError(f"the matrix is {len(rows)} x {len(columns)}; expected a square one")
        empty = scipy.sparse.csr_array((len(columns), len(rows)), dtype=A.dtype)
        blocks: Any = [[None, A], [empty if options.directed else A.T, None]]
        account.note(f"bipartite, with {len(rows):,} rows and {len(columns):,} columns")
        return scipy.sparse.block_array(blocks, format="csr"), told_apart(
            rows, columns, ("row", "column")
        )
    account.note(
        "absent mirror entries filled in" if options.directed is False else "entries as stored"
    )
    return _with_mirrors(A) if options.directed is False else A, rows


def _labels(matrix: Matrix) -> tuple[list[str], list[str]]:
    (height, width), first = matrix.entries.shape, matrix.first
    for names in filter(None, (matrix.row_names, matrix.column_names)):
        if len(set(names)) < len(names):
            raise ValueError("two rows or two columns of the matrix have the same name")
    if height == width and not (matrix.row_names and matrix.column_names):
        names = (
            matrix.row_names or matrix.column_names or list(map(str, range(first, first + height)))
        )
        return names, names
    rows = matrix.row_names or list(map(str, range(first, first + height)))
    return rows, matrix.column_names or list(map(str, range(first, first + width)))


def _as_csr(entries: Any, options: Options, account: Account) -> scipy.sparse.csr_array:
    if entries.ndim != 2:
        raise ValueError(f"its array has shape {entries.shape}; expected a matrix")
    if isinstance(entries, np.ndarray):
        return scipy.sparse.csr_array(entries)
    check_size(max(entries.shape), entries.nnz)
    as_sparse(entries).check()  # SciPy's conversions trust the indices
    A = scipy.sparse.csr_array(entries)
    repeats = entries.nnz - A.nnz if entries.format == "coo" else 0
    is_added = options.duplicates in (None, "sum")
    account.count(repeats, "repeated edge", "added up" if is_added else "merged")
    if repeats and not is_added:
        ranks = entries.data if options.duplicates == "max" else np.arange(entries.nnz)
        order = np.lexsort((ranks, entries.col, entries.row))
        steps = np.diff(entries.row[order]) | np.diff(entries.col[order])
        is_last = np.append(steps != 0, True)
        A.data = entries.data[order[is_last]]
    return A


def _on_all_names(A: scipy.sparse.csr_array, rows: list[str], columns: list[str]) -> Graph:
    """Return the square matrix whose nodes are all the names of the rows and the columns."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(rows + columns))}
    entries, places = A.tocoo(), np.array([numbers[name] for name in columns])
    shape = len(numbers), len(numbers)
    return scipy.sparse.csr_array((entries.data, (entries.row, places[entries.col])), shape), list(
        numbers
    )


def _with_mirrors(A: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Add the mirror of each entry that lacks one."""
    entries = A.tocoo()
    rows, columns = entries.row.astype(np.int64), entries.col.astype(np.int64)
    absent = ~np.isin(columns * A.shape[0] + rows, rows * A.shape[0] + columns)
    places = (
        np.append(entries.row, entries.col[absent]),
        np.append(entries.col, entries.row[absent]),
    )
    return scipy.sparse.coo_array(
        (np.append(entries.data, entries.data[absent]), places), A.shape
    ).tocsr()
