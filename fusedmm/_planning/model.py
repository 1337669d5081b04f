"""Ranks strategies by a cost model: counts of what a call does, times fitted nanoseconds.

It reads the matrix and the caches' sizes, and never the threads, so the choice is repeatable.
benchmarks/fit_model.py fits costs.py.
"""

import functools
import math

from fusedmm import _kernels
from fusedmm._core import system
from fusedmm._core.schedule import Schedule

from .costs import NANOSECONDS
from .features import CACHE_LINE, Features
from .strategies import FORMATS, MOST_BLOCKS, MOST_PREFETCH, PLAIN, Strategy, Work

MARGIN = 1.1  # a layout costs memory, and the model errs
_FEWEST_EDGES = 2048  # with fewer, choosing takes longer than a layout could ever save
_SMALL_WORK = 2**17  # gathered bytes; the same for all but vectors
_USUAL_CACHES = 2**20, 2**25
_MOST_SHARED_CACHE = 2**25  # a larger one is divided among more cores, and no faster


@functools.cache
def caches() -> tuple[int, int]:
    """Bytes of a core's own cache, and of the shared one."""
    sizes = system.cache_bytes()
    own = sizes.get(2, _USUAL_CACHES[0])
    return own, min(sizes.get(3, own if sizes else _USUAL_CACHES[1]), _MOST_SHARED_CACHE)


def hardware() -> str:
    """What a measurement is good for."""
    return f"{system.cpu_name()}, {_kernels.instruction_set}, caches {caches()}"


def applies(strategy: Strategy, work: Work, F: Features) -> bool:
    """Would it give the right result? Stored strategies are held to this too."""
    block, tile, reorders, layout, prefetch = strategy
    if layout not in FORMATS or min(block, tile) < 0 or not 0 <= (prefetch or 0) <= MOST_PREFETCH:
        return False
    if work.is_function and strategy != Strategy(block):
        return False
    if prefetch is not None and work.family == "vector":
        return False
    if tile and not (tile < work.width and work.family in ("sum", "extreme")):
        return False
    if not (block or reorders or layout != "csr"):
        return F.allow_layouts or strategy == PLAIN
    if not F.allow_layouts or work.itemsize < 4:  # parts would each round to 16 bits
        return False
    if layout != "csr":
        is_alone = strategy == Strategy(format=layout)
        fits = layout != "diagonals" or F.longest <= _kernels.slices.LONGEST_SLICED
        family = "sum" if layout == "panels" else "vector"
        return is_alone and fits and work.is_product and work.family == family
    if reorders:
        return not block and F.rows == F.columns
    keeps_ties = not work.family.endswith("extreme") or F.is_sorted
    return block < F.columns <= block * MOST_BLOCKS and keeps_ties


def _proposals(work: Work, F: Features, is_thorough: bool) -> list[Strategy]:
    """Unless thorough, leave out those whose weighing would take longer than dozens of calls."""
    own, shared = caches()
    found = []
    if work.is_product and work.family == "vector":
        found.append(Strategy(format="slices"))
        if F.diagonal_padding < 2:
            found.append(Strategy(format="diagonals"))
        if not is_thorough:
            return found
    elif work.is_product and F.repeated_share > 0.2:
        found.append(Strategy(format="panels"))
    if F.columns * work.row_bytes < 2 * own:
        return found
    cached = [Strategy(reorders=True)] * (is_thorough or work.row_bytes >= 2 * CACHE_LINE)
    for tile in (0, 4 * CACHE_LINE // work.itemsize, 2 * CACHE_LINE // work.itemsize):
        cached += [Strategy(feature_tile=tile)] * (0 < tile < work.width)
        gathered = F.columns * (tile or work.width) * work.itemsize
        for size in (shared // 2, shared // 4, shared // 8, own // 2):
            blocks = math.ceil(gathered / size)
            if blocks > 1 and F.edges > 3 * blocks * F.rows:
                cached.append(Strategy(math.ceil(F.columns / blocks), tile))
    cached = [each for each in cached if applies(each, work, F)]
    return found + cached if cached and F.miss_ratio(work.row_bytes, own) >= 0.15 else found


def overridden(strategy: Strategy, work: Work, F: Features, schedule: Schedule | None) -> Strategy:
    """With as much of the schedule as applies. Blocks are widened to keep within MOST_BLOCKS."""
    if schedule is None:
        return strategy
    block, tile = schedule.column_block, schedule.feature_tile
    if block is not None:
        block = block and max(block, math.ceil(F.columns / MOST_BLOCKS))
        if block and applies(Strategy(block), work, F):
            strategy = Strategy(block, strategy.feature_tile, prefetch=strategy.prefetch)
        else:
            strategy = strategy._replace(column_block=0)
    if tile is not None:
        tile = tile if applies(Strategy(feature_tile=tile), work, F) else 0
        strategy = strategy._replace(feature_tile=tile, format="csr" if tile else strategy.format)
    return strategy


def candidates(
    work: Work, F: Features, schedule: Schedule | None = None, is_thorough: bool = True
) -> list[Strategy]:
    """The first is plain, but for what the schedule asks."""
    least = _FEWEST_EDGES if work.family == "vector" else _SMALL_WORK / work.row_bytes
    is_large = F.allow_layouts and F.edges >= least
    found = [PLAIN, *(_proposals(work, F, is_thorough) if is_large else ())]
    fitting = (each for each in found if applies(each, work, F))
    return list(dict.fromkeys(overridden(each, work, F, schedule) for each in fitting))


def counts(
    strategy: Strategy, work: Work, F: Features, with_misses: bool = True
) -> dict[str, float]:
    """How often a call does each thing that has a cost."""
    own, shared = caches()
    blocks = math.ceil(F.columns / strategy.column_block) if strategy.column_block else 1
    tiles = math.ceil(work.width / strategy.feature_tile) if strategy.feature_tile else 1
    row_bytes = math.ceil(work.row_bytes / tiles)
    lines, all_lines = math.ceil(row_bytes / CACHE_LINE), work.row_bytes / CACHE_LINE
    loads = F.edges * tiles * (1 - F.repeated_share if strategy.format == "panels" else 1)
    placed = F.rows * (blocks - 1 + strategy.reorders)
    found = {
        "launches": blocks * tiles,
        "loads": loads,
        "loaded lines": loads * lines,
        "rows": F.rows * blocks * tiles,
        "uneven rows": F.rows * blocks * tiles * (1 if blocks > 1 else F.length_changes),
        "row lines": F.rows * all_lines,
        "placed rows": placed * tiles,
        "placed lines": placed * all_lines,
        "far placed lines": placed * all_lines * (F.rows * work.row_bytes > shared // 2),
        "scattered lines": F.rows * max(all_lines, 1) * strategy.reorders,
        "tiled lines": (F.rows * blocks + F.columns) * all_lines * (tiles > 1),
        "panel lines": F.edges * all_lines * (strategy.format == "panels"),
    }
    if strategy.format in ("slices", "diagonals"):
        is_sliced = strategy.format == "slices"
        padding = F.slice_padding if is_sliced else F.diagonal_padding
        found = {
            "launches": 1,
            f"slots of {strategy.format}": F.edges * (1 + padding),
            f"rows of {strategy.format}": F.rows,
        }
    levels = ("near", own), ("middle", shared // 4), ("far", shared)
    for name, size in levels if with_misses else ():
        # Within a block of columns, each is met again that much sooner.
        misses = F.edges * tiles * F.miss_ratio(row_bytes, size * blocks, strategy.reorders)
        misses = max(misses, F.columns * tiles * (blocks > 1) * min(row_bytes / CACHE_LINE, 1))
        found[f"{name} misses"], found[f"{name} missed lines"] = misses, misses * lines
    return found


def cost_group(work: Work) -> str:
    return {"extreme": "sum", "fused extreme": "fused"}.get(work.family, work.family)


def predicted_seconds(
    strategy: Strategy, work: Work, F: Features, with_misses: bool = True
) -> float:
    """On the machine that the costs were fitted on."""
    costs, found = NANOSECONDS[cost_group(work)], counts(strategy, work, F, with_misses)
    return 1e-9 * sum(costs.get(name, 0) * n for name, n in found.items())


def choose(work: Work, F: Features, schedule: Schedule | None) -> Strategy:
    first, *others = candidates(work, F, schedule, is_thorough=False)
    if not others:
        return first
    misses_differ = any(each.format == "csr" for each in others)  # they take a pass to count
    seconds = {each: MARGIN * predicted_seconds(each, work, F, misses_differ) for each in others}
    best = min(others, key=seconds.__getitem__)
    return best if seconds[best] < predicted_seconds(first, work, F, misses_differ) else first
