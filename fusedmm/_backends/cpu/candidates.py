"""The ways in which the CPU can do a work, for planning to choose from."""

import math

from fusedmm._core.schedule import Schedule
from fusedmm._planning import model
from fusedmm._planning.choosing import applies, overridden
from fusedmm._planning.features import CACHE_LINE, Features
from fusedmm._planning.strategies import PLAIN, Choice, Strategy, Work

from .written import converted

_FEWEST_EDGES = 2048  # with fewer, choosing takes longer than a format could ever save
_SMALL_WORK = 2**17  # gathered bytes; the same for all but vectors
_PREFETCH_DISTANCES = (0, 12, 48)


def _proposals(work: Work, F: Features, is_thorough: bool) -> list[Strategy]:
    """Unless thorough, leave out those whose weighing would take longer than dozens of calls."""
    own, shared = model.caches()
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


class _Cpu:
    gpu = None
    written = staticmethod(converted)

    @property
    def hardware(self) -> str:
        return model.hardware()

    def candidates(
        self, work: Work, F: Features, schedule: Schedule | None = None, is_thorough: bool = True
    ) -> list[Strategy]:
        """The first is plain, but for what the schedule asks."""
        least = _FEWEST_EDGES if work.family == "vector" else _SMALL_WORK / work.row_bytes
        is_large = F.allow_formats and F.edges >= least
        found = [PLAIN, *(_proposals(work, F, is_thorough) if is_large else ())]
        fitting = (each for each in found if applies(each, work, F))
        return list(dict.fromkeys(overridden(each, work, F, schedule) for each in fitting))

    def variants(self, work: Work, F: Features, best: Choice) -> list[Strategy]:
        if not isinstance(best, Strategy) or F.columns * work.row_bytes < model.caches()[0] // 4:
            return []
        variants = (best._replace(prefetch=distance) for distance in _PREFETCH_DISTANCES)
        return [each for each in variants if applies(each, work, F)]


CPU = _Cpu()
