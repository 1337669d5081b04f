"""The one place that picks how a call runs: a device lists the candidates, and `choose` picks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from fusedmm import _kernels
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse

from . import model
from .features import Features
from .outcomes import Outcomes, Problem
from .strategies import (
    FORMATS,
    MOST_BLOCKS,
    MOST_PREFETCH,
    PLAIN,
    Choice,
    Mapping,
    Record,
    Records,
    Strategy,
    Work,
)

_NO_RECORDS: Records = {}
_NO_OUTCOMES: Outcomes = {}


class Device(Protocol):
    """A device tells planning and tuning what its back end can do."""

    @property
    def gpu(self) -> int | None:
        """Return the GPU's number, or None for the CPU."""

    @property
    def hardware(self) -> str:
        """Return a name for the hardware, on which alone a measurement holds."""

    def candidates(
        self, work: Work, F: Features, schedule: Schedule | None, is_thorough: bool = True
    ) -> Sequence[Choice]:
        """Return the ways of doing this work, with the plain kernel first."""

    def variants(self, work: Work, F: Features, best: Choice) -> Sequence[Choice]:
        """Return the choices that share the best one's format, which only a timing tells apart."""

    def written(self, source: str, problem: Problem, A: Sparse, B: Sparse | None) -> Any:
        """Return a written kernel that is ready to run, or None if it cannot be built here."""


class Choices(NamedTuple):
    """These are a plan's instructions, from its user or from `tune`. Nothing changes the dicts."""

    schedule: Schedule | None = None
    records: Records = _NO_RECORDS
    outcomes: Outcomes = _NO_OUTCOMES  # no derived plan gets them
    forced: Choice | None = None  # is used wherever it applies, and the plain kernel elsewhere
    is_dry_run: bool = False  # the plan lists the problems that a written kernel could solve

    def record_for(self, device: Device, work: Work) -> Record | None:
        return self.records.get((device.hardware, work)) if self.records else None

    def inherited(self, is_alike: bool = True) -> "Choices":
        """Return the choices for a derived plan, which keeps the tuning only if it is alike."""
        return Choices(self.schedule, self.records if is_alike else {}, forced=self.forced)


def choose(
    choices: Choices, device: Device, work: Work, F: Features, schedule: Schedule | None = None
) -> Choice:
    """Return the forced choice, or else the tuned one, or else the cost model's best.

    A call's schedule replaces the plan's. There is no model of a GPU.
    """
    record, schedule = choices.record_for(device, work), schedule or choices.schedule
    preset = choices.forced or (record and record.choice)
    if device.gpu is None and isinstance(preset, Strategy):
        return overridden(preset if applies(preset, work, F) else PLAIN, work, F, schedule)
    if device.gpu is not None and isinstance(preset, Mapping):
        return preset
    candidates = device.candidates(work, F, schedule, is_thorough=False)
    strategies = [choice for choice in candidates if isinstance(choice, Strategy)]
    return model.cheapest(strategies, work, F) if len(strategies) > 1 else candidates[0]


def applies(strategy: Strategy, work: Work, F: Features) -> bool:
    """Return whether the strategy gives the right result. Stored strategies must pass too."""
    block, tile, reorders, format_name, prefetch = strategy
    if (
        format_name not in FORMATS
        or min(block, tile) < 0
        or not 0 <= (prefetch or 0) <= MOST_PREFETCH
    ):
        return False
    if work.is_function and strategy != Strategy(block):
        return False
    if prefetch is not None and work.family == "vector":
        return False
    if tile and not (tile < work.width and work.family in ("sum", "extreme")):
        return False
    if not (block or reorders or format_name != "csr"):
        return F.allow_formats or strategy == PLAIN
    if not F.allow_formats or work.itemsize < 4:  # parts would each round to 16 bits
        return False
    if format_name != "csr":
        is_alone = strategy == Strategy(format=format_name)
        fits = format_name != "diagonals" or F.longest <= _kernels.slices.LONGEST_SLICED
        family = "sum" if format_name == "panels" else "vector"
        return is_alone and fits and work.is_product and work.family == family
    if reorders:
        return not block and F.rows == F.columns
    keeps_ties = not work.family.endswith("extreme") or F.is_sorted
    return block < F.columns <= block * MOST_BLOCKS and keeps_ties


def overridden(strategy: Strategy, work: Work, F: Features, schedule: Schedule | None) -> Strategy:
    """Apply as much of the schedule as can be, with blocks widened to keep within MOST_BLOCKS."""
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
