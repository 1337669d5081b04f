"""A matrix written out cell by cell, perhaps with the nodes' names above and beside it."""

import contextlib
import io
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array

from . import vocabulary
from .commas import Commas
from .dialect import SAMPLE_LINES, is_number, records
from .heading import Table
from .matrices import Matrix
from .options import Account, Options, setting
from .text import Piece

_WIDEST_EDGE = 4  # fields


class Margins(NamedTuple):
    column_names: list[str]
    has_row_names: bool


def _are_cells(table: Table) -> bool:
    return all(is_number(cell) for fields in table for cell in fields if cell)


def margins_of(table: Table) -> Margins:
    """Find the names above a table's columns, and whether its rows have names."""
    first, body = table[0], table[1:]
    has_corner = not first[0] and all(first[1:]) and any(len(f) == len(first) for f in body)
    is_short = bool(body) and max(map(len, body)) == len(first) + 1
    has_row_names = is_short or has_corner or not _are_cells([fields[:1] for fields in body])
    has_header = is_short or has_corner or not _are_cells([first[has_row_names:]])
    return Margins(first[has_row_names and not is_short :] if has_header else [], has_row_names)


def is_dense_table(table: Table, is_whole: bool, account: Account) -> bool:
    """Return whether the table is a matrix of cells, and not a list of edges.

    A matrix is square, or has names on both sides. A narrow one must also have a matrix's values.
    """
    names, has_row_names = margins_of(table)
    body = table[bool(names) :]
    cells = [fields[has_row_names:] for fields in body]
    width, sides = len(names) or max(map(len, cells)), [fields[0] for fields in body]
    if width < 2 or not body or vocabulary.named_ends(names):
        return False
    if not _are_cells(cells):  # a table with a bad cell is known by its margins
        return has_row_names and len(set(names) & set(sides)) > max(width / 2, 2)
    if names and has_row_names and not _are_cells([sides]):
        has_gaps = any(len(row) < width or not {"", "0", "0.0"}.isdisjoint(row) for row in cells)
        is_wide = width > _WIDEST_EDGE or (has_gaps and names[0] != "V1")
        return not set(names).isdisjoint(sides) or (not table[0][0] and is_wide)
    if width > _WIDEST_EDGE:
        return len(cells) == width or (
            len(cells) < width and not (is_whole and len(table) < SAMPLE_LINES)
        )
    if len(cells) != width or width < 3 or any(len(row) != width or "" in row for row in cells):
        return False
    numbers = np.array([[float(cell.replace(",", ".")) for cell in row] for row in cells])
    is_symmetric, has_no_loops = (numbers == numbers.T).all(), not numbers.diagonal().any()
    if is_symmetric and (has_no_loops or (numbers[:, :2] % 1).any()):
        return True
    if is_table := has_no_loops or bool(np.isin(numbers, (0, 1)).all()):
        account.doubt(
            "it was read as a matrix, but could be edges", "format", "to table or edgelist"
        )
    return is_table


def _cells(words: list[str], line: int, commas: Commas) -> Array:
    if commas.decimal != ",":  # or else a point could mark thousands
        with contextlib.suppress(ValueError):
            return np.array(words, np.float64)
    numbers = commas.numbers(words, lambda _: line)
    if np.isnan(numbers).any():
        word = words[np.isnan(numbers).argmax()]
        raise ValueError(f"line {line} of the matrix has {word!r:.60}; expected a number")
    return numbers


def read_dense_table(
    pieces: Iterable[Piece], delimiter: str, margins: Margins, options: Options
) -> Matrix:
    """Read a matrix that is written out cell by cell."""
    rows = (row for p in pieces for row in records(io.StringIO(p.text), delimiter, p.line))
    names, has_row_names = margins
    if names:
        next(rows)
    sides, indices, data, width = [], [], [], len(names)
    commas = Commas(options.decimal)
    for line, fields in rows:
        sides.append(fields[0])
        cells = _cells([cell or "0" for cell in fields[has_row_names:]], line, commas)
        if not (np.abs(cells) <= np.finfo(np.float32).max).all() or len(cells) > (
            len(names) or len(cells)
        ):
            raise ValueError(f"line {line} of the matrix has too many cells, or one beyond float32")
        indices.append(cells.nonzero()[0])
        data.append(cells[indices[-1]].astype(np.float32))
        width = max(width, len(cells))
    commas.check()
    if (
        not (names and has_row_names)
        and len(sides) != width
        and not (options.format or options.bipartite)
    ):
        raise ValueError(
            f"it has {len(sides):,} lines of {width:,} numbers; {setting('columns')} if they are "
            "edges, or bipartite (--bipartite) if they are a matrix"
        )
    starts = np.cumsum([0, *map(len, indices)])
    A = scipy.sparse.csr_array((np.hstack(data), np.hstack(indices), starts), (len(sides), width))
    if has_row_names and len(sides) == width and all(re.fullmatch(r"[VX]\d+", n) for n in names):
        names = []  # R made them up
    return Matrix(A, 0, sides if has_row_names else None, names or None)
