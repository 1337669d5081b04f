"""Gives rows to teams of threads, by a mapping that tuning found or else by the mean row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusedmm._planning.strategies import Mapping

from .device import cupy
from .edge_loops import WARP
from .matrices import GpuMatrix, lines_of
from .sources import BLOCK

_EDGES_PER_GROUP = 128  # a row that would give each more is split
_SHORT_ROW = 4  # edges for each group
_WAVES = 4  # of pieces that fill the device, so that none outlasts the rest by much


class Tasks(NamedTuple):
    """The pieces of the rows over `longest`, then `rows`, which is None for all of them."""

    team: int
    size: int
    longest: int
    rows: Any = None
    pieces: Any = None  # each one's row, first edge and end
    splits: Any = None  # each split row, its first piece and its end


def _pieces(A: GpuMatrix, longest: int) -> tuple[Any, Any]:
    """Split each row over `longest` into equal pieces, and return the pieces and the splits."""
    rows = cupy.flatnonzero(A.lengths > longest)
    begins, lengths = A.indptr[rows].astype(np.int64), A.lengths[rows].astype(np.int64)
    counts = (lengths + (longest - 1)) // longest
    ends = cupy.cumsum(counts)
    firsts = ends - counts
    own = lines_of(firsts, int(ends[-1]))
    number = cupy.arange(len(own)) - firsts[own]
    bounds = [begins[own] + lengths[own] * (number + k) // counts[own] for k in (0, 1)]
    pieces, splits = cupy.stack([rows[own], *bounds], 1), cupy.stack([rows, firsts, ends], 1)
    return cupy.ascontiguousarray(pieces, np.int32), cupy.ascontiguousarray(splits, np.int32)


def _tasks(A: GpuMatrix, team: int, longest: int, rows: Any = None) -> Tasks:
    count = A.shape[0] if rows is None else len(rows)
    if A.longest <= longest:
        return Tasks(team, count, longest, rows)
    pieces, splits = _pieces(A, longest)
    return Tasks(team, count + len(pieces), longest, rows, pieces, splits)


def _binned(A: GpuMatrix, lanes: int, per_group: int) -> list[Tasks]:
    found, lengths, shorter = [], A.lengths, -1
    for team in dict.fromkeys((lanes, WARP, BLOCK)):
        longest = team // lanes * (2 * _SHORT_ROW if team < WARP else per_group)
        rows = cupy.flatnonzero((lengths > shorter) & (lengths <= longest)).astype(np.int32)
        found.append(
            _tasks(A, team, longest, rows)
            if team == BLOCK
            else Tasks(team, len(rows), longest, rows)
        )
        shorter = longest
    return [tasks for tasks in found if tasks.size]


def _usual_team(A: GpuMatrix, lanes: int) -> int:
    groups = max(A.nnz // (_SHORT_ROW * A.shape[0]), 1)
    return min(lanes << (groups.bit_length() - 1), WARP)


def tasks_for(
    A: GpuMatrix, mapping: Mapping, lanes: int, threads_at_once: Callable[[int], int]
) -> list[Tasks]:
    """Share out the rows as the mapping says, and return the tasks of each launch.

    `threads_at_once` tells how many threads the device holds of the kernel for a size of team.
    """
    per_group = mapping.edges_per_group or _EDGES_PER_GROUP
    team = max(mapping.team or _usual_team(A, lanes), lanes)
    if mapping.scales_pieces:
        share = A.nnz * lanes // (_WAVES * threads_at_once(team))
        per_group = min(1 << max(share, _SHORT_ROW).bit_length(), 1024)
    if mapping.is_binned:
        return A.kept(("bins", lanes, per_group), lambda: _binned(A, lanes, per_group))
    longest = team // lanes * per_group
    if A.longest <= longest:
        return [Tasks(team, A.shape[0], longest)]
    return [A.kept(("tasks", team, longest), lambda: _tasks(A, team, longest))]


def with_hubs(A: GpuMatrix, most: int) -> tuple[Any, Any]:
    """Return the most used columns, and the indices with the k-th of them written as ~k."""

    def build() -> tuple[Any, Any]:
        uses = cupy.bincount(A.indices, minlength=A.shape[1])
        hubs = cupy.argsort(-uses, kind="stable")[:most].astype(np.int32)
        codes = cupy.arange(A.shape[1], dtype=np.int32)
        codes[hubs] = ~cupy.arange(len(hubs), dtype=np.int32)
        return hubs, codes[A.indices]

    return A.kept(("hubs", most), build)
