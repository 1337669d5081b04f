"""A plan's choices, and the layouts that it has built for them."""

import dataclasses
import time
from typing import NamedTuple

from fusedmm._backends.cpu.written import Written
from fusedmm._core.aliases import Array, Limit
from fusedmm._core.dtypes import FLOAT32, FLOAT64
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse
from fusedmm._kernels import driver

from . import layouts, model
from .features import Features
from .layouts import Part
from .strategies import PLAIN, Choice, Mapping, Record, Strategy, Work

Records = dict[tuple[str, Work], Record]  # by hardware and work


_NONE_WRITTEN = Written({})


class Layout(NamedTuple):
    strategy: Strategy
    parts: list[Part]


@dataclasses.dataclass(slots=True, eq=False)
class Structure:
    """What plans share that differ only in their values, schedules or tuning."""

    features: Features
    edge_ids: Array | None
    built: dict[object, list[Part]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, A: Sparse) -> "Structure":
        return cls(Features(A.shape, A.indptr, A.indices), A.edge_ids)

    def apart(self) -> "Structure":
        """The same, for layouts that may be thrown away."""
        return Structure(self.features, self.edge_ids)

    def layout(self, strategy: Strategy, work: Work, limit: Limit) -> Layout:
        key = layouts.layout_key(strategy, work.itemsize)
        if key not in self.built:
            parts = layouts.build(self.features, self.edge_ids, strategy, work.itemsize, limit)
            self.built.setdefault(key, parts)
        return Layout(strategy, self.built[key])


class Planner:
    """Threads that race to fill a table compute the same entry, so nothing is locked."""

    def __init__(
        self, structure: Structure, schedule: Schedule | None = None,
        records: Records | None = None, forced: Choice | None = None,
    ) -> None:  # fmt: skip
        """`forced` is used wherever it applies, and the plain kernel elsewhere."""
        self.structure, self.schedule, self.forced = structure, schedule, forced
        self.records = records or {}
        self.layouts: dict[tuple[Work, Schedule | None], Layout | None] = {}
        self.mappings: dict[tuple[str, Work], Mapping] = {}  # by GPU
        self.written = _NONE_WRITTEN  # only tune sets it, and no derived plan gets it
        self.seconds: dict[Work, float] = {}  # that choosing and building took
        self.repeats = driver.Repeats()
        self._values: dict[tuple[Part, object], tuple[Part, Array]] = {}

    def for_other_values(self) -> "Planner":
        return Planner(self.structure, self.schedule, self.records, self.forced)

    def for_derived(self, structure: Structure, is_alike: bool) -> "Planner":
        """Tuning carries over to a matrix that is much the same."""
        return Planner(structure, self.schedule, self.records if is_alike else {}, self.forced)

    def record_for(self, work: Work) -> Record | None:
        return self.records.get((model.hardware(), work)) if self.records else None

    def strategy_for(self, work: Work, schedule: Schedule | None) -> Strategy:
        F, record = self.structure.features, self.record_for(work)
        given = self.forced or (record and record.choice)
        if not isinstance(given, Strategy):
            return model.choose(work, F, schedule)
        return model.overridden(
            given if model.applies(given, work, F) else PLAIN, work, F, schedule
        )

    def mapping_for(self, gpu: str, work: Work) -> Mapping:
        record = self.records.get((gpu, work))
        given = self.forced or (record and record.choice)
        return self.mappings.setdefault((gpu, work), given if type(given) is Mapping else Mapping())

    def layout_for(
        self, work: Work, limit: Limit, schedule: Schedule | None = None
    ) -> Layout | None:
        """None for the plain kernel. A call's schedule stands in for the plan's."""
        key = work, schedule
        try:
            return self.layouts[key]
        except KeyError:
            start = time.perf_counter()
            strategy = self.strategy_for(work, schedule or self.schedule)
            layout = None if strategy == PLAIN else self.structure.layout(strategy, work, limit)
            self.seconds[work] = time.perf_counter() - start
            return self.layouts.setdefault(key, layout)

    def with_values(self, part: Part, A: Sparse, work: Work, limit: Limit) -> tuple[Part, Array]:
        """The plan's own values in the order that the part is walked, and the part to read them."""
        key = part, work.dtype
        if key not in self._values:
            start = time.perf_counter()
            values = part.values_from(A, FLOAT64 if work.itemsize == 8 else FLOAT32, limit)
            self.seconds[work] += time.perf_counter() - start
            self._values[key] = dataclasses.replace(part, edge_ids=None), values
        return self._values[key]
