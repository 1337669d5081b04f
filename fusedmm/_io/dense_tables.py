"""A matrix written out cell by cell, perhaps with the nodes' names above and beside it."""

import re
from typing import NamedTuple

import numpy as np
import scipy.sparse

from fusedmm._kernels.graph.fields import Flag

from . import vocabulary
from .matrices import Matrix
from .numbers import Numbers, is_number
from .options import Account, Options, setting
from .tables import SAMPLE_LINES, Rows, Table

_WIDEST_EDGE = 4  # fields


class Margins(NamedTuple):
    column_names: list[str]
    has_row_names: bool


def _are_cells(table: Rows) -> bool:
    return all(is_number(cell) for fields in table for cell in fields if cell)


def _margins_of(table: Rows) -> Margins:
    """Find the names above a table's columns, and whether its rows have names."""
    first, body = table[0], table[1:]
    has_corner = not first[0] and all(first[1:]) and any(len(f) == len(first) for f in body)
    is_short = bool(body) and max(map(len, body)) == len(first) + 1
    has_row_names = is_short or has_corner or not _are_cells([fields[:1] for fields in body])
    has_header = is_short or has_corner or not _are_cells([first[has_row_names:]])
    return Margins(first[has_row_names and not is_short :] if has_header else [], has_row_names)


def is_dense_table(text: Table, account: Account) -> bool:
    """Return whether the table is a matrix of cells, and not a list of edges.

    A matrix is square, or has names on both sides. A narrow one must also have a matrix's values.
    """
    table, is_whole = [record.fields for record in text.sample], len(text.head.text) < 2**16
    names, has_row_names = _margins_of(table)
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
    numbers = np.array(
        [[float(re.sub(r"[.,](?=.*[.,])", "", c).replace(",", ".")) for c in row] for row in cells]
    )
    is_symmetric, has_no_loops = (numbers == numbers.T).all(), not numbers.diagonal().any()
    if is_symmetric and (has_no_loops or (numbers[:, :2] % 1).any()):
        return True
    if is_table := has_no_loops or bool(np.isin(numbers, (0, 1)).all()):
        account.doubt(
            "it was read as a matrix, but could be edges", "format", "to table or edgelist"
        )
    return is_table


def read_cells(table: Table, numbers: Numbers, options: Options) -> Matrix:
    """Read a matrix that is written out cell by cell."""
    names, has_row_names = _margins_of([record.fields for record in table.sample])
    sides, indices, data, width = [], [], [], len(names)
    header_line = table.sample[0].line if names else 0
    for block in table.blocks():
        for row, line in enumerate(block.lines.tolist()):
            bounds = block.bounds[block.firsts[row] : block.firsts[row + 1]]
            side = block.text[bounds[0, 0] : bounds[0, 1]].decode()
            if line <= header_line or (block.flags[row] & Flag.MARKED and side not in names):
                continue
            bounds = bounds[has_row_names:]
            cells = numbers.parse(block.text, bounds, lambda _: line)  # noqa: B023
            cells[bounds[:, 0] == bounds[:, 1]] = 0
            if (is_bad := ~(np.abs(cells) <= np.finfo(np.float32).max)).any():
                word = block.record(row).fields[has_row_names + int(is_bad.argmax())]
                raise ValueError(
                    f"line {line} of the matrix has {word!r:.60}; expected a number that "
                    "float32 holds"
                )
            if names and len(cells) > len(names):
                raise ValueError(
                    f"line {line} of the matrix has more cells than the header has names"
                )
            sides.append(side)
            indices.append(cells.nonzero()[0])
            data.append(cells[indices[-1]].astype(np.float32))
            width = max(width, len(cells))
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
