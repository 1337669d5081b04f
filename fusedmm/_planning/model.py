"""Ranks strategies by a cost model: counts of what a call does, times fitted nanoseconds.

It reads the matrix and the caches' sizes, and never the threads, so the choice is repeatable.
benchmarks/fit_model.py fits costs.py.
"""

import functools
import math
from collections.abc import Sequence

from fusedmm import _kernels
from fusedmm._core import system

from .costs import NANOSECONDS
from .features import CACHE_LINE, Features
from .strategies import Strategy, Work

MARGIN = 1.1  # a format costs memory, and the model errs
_USUAL_CACHES = 2**20, 2**25
_MOST_SHARED_CACHE = 2**25  # a larger one is divided among more cores, and no faster


@functools.cache
def caches() -> tuple[int, int]:
    """Return the bytes of a core's private cache, and of the shared one."""
    sizes = system.cache_bytes()
    private = sizes.get(2, _USUAL_CACHES[0])
    return private, min(sizes.get(3, private if sizes else _USUAL_CACHES[1]), _MOST_SHARED_CACHE)


def hardware() -> str:
    """Return a name for this hardware, on which alone a measurement holds."""
    return f"{system.cpu_name()}, {_kernels.instruction_set}, caches {caches()}"


def counts(
    strategy: Strategy, work: Work, F: Features, with_misses: bool = True
) -> dict[str, float]:
    """Count how often a call does each thing that has a cost."""
    private, shared = caches()
    blocks = math.ceil(F.columns / strategy.column_block) if strategy.column_block else 1
    tiles = math.ceil(work.width / strategy.feature_tile) if strategy.feature_tile else 1
    row_bytes = math.ceil(work.row_bytes / tiles)
    lines, all_lines = math.ceil(row_bytes / CACHE_LINE), work.row_bytes / CACHE_LINE
    loads = F.edges * tiles * (1 - F.repeated_share if strategy.format == "panels" else 1)
    placed = F.rows * (blocks if strategy.reorders else blocks - 1)
    is_far = F.rows * work.row_bytes > shared // 2
    events = {
        "launches": blocks * tiles,
        "loads": loads,
        "loaded lines": loads * lines,
        "rows": F.rows * blocks * tiles,
        "uneven rows": F.rows * blocks * tiles * (1 if blocks > 1 else F.length_changes),
        "row lines": F.rows * all_lines,
        "placed rows": placed * tiles,
        "placed lines": placed * all_lines,
        "far placed lines": placed * all_lines if is_far else 0,
        "scattered lines": F.rows * max(all_lines, 1) if strategy.reorders else 0,
        "tiled lines": (F.rows * blocks + F.columns) * all_lines if tiles > 1 else 0,
        "panel lines": F.edges * all_lines if strategy.format == "panels" else 0,
    }
    if strategy.format in ("slices", "diagonals"):
        is_sliced = strategy.format == "slices"
        padding = F.slice_padding if is_sliced else F.diagonal_padding
        events = {
            "launches": 1,
            f"slots of {strategy.format}": F.edges * (1 + padding),
            f"rows of {strategy.format}": F.rows,
        }
    levels = ("near", private), ("middle", shared // 4), ("far", shared)
    for name, size in levels if with_misses else ():
        # Within a block of columns, each is met again that much sooner.
        misses = F.edges * tiles * F.miss_ratio(row_bytes, size * blocks, strategy.reorders)
        if blocks > 1:
            misses = max(misses, F.columns * tiles * min(row_bytes / CACHE_LINE, 1))
        events[f"{name} misses"], events[f"{name} missed lines"] = misses, misses * lines
    return events


def cost_group(work: Work) -> str:
    return {"extreme": "sum", "fused extreme": "fused"}.get(work.family, work.family)


def predicted_seconds(
    strategy: Strategy, work: Work, F: Features, with_misses: bool = True
) -> float:
    """Predict a call's seconds on the machine that the costs were fitted on."""
    costs, events = NANOSECONDS[cost_group(work)], counts(strategy, work, F, with_misses)
    return 1e-9 * sum(costs.get(name, 0) * n for name, n in events.items())


def cheapest(candidates: Sequence[Strategy], work: Work, F: Features) -> Strategy:
    """Return the first candidate, unless another is clearly faster."""
    first, *others = candidates
    misses_differ = any(other.format == "csr" for other in others)  # they take a pass to count
    seconds = {other: MARGIN * predicted_seconds(other, work, F, misses_differ) for other in others}
    best = min(others, key=seconds.__getitem__)
    return best if seconds[best] < predicted_seconds(first, work, F, misses_differ) else first
