"""Chooses which steps are stored, and which of the stretches between them are fused.

A step is stored if anything but a fused stretch reads it, and the steps after it then read the
stored tensor. So whatever a program can see has its place in autograd's graph, as in eager PyTorch.
Each choice can only store more, so the choices are repeated until nothing changes.
"""

import collections
import functools
from collections.abc import Callable, Iterable

import sympy

from fusedmm._ir.unsupported import Unsupported

from . import costs
from .analysis import Analysis, read_for_shape
from .calls import Call, Size
from .expressions import Stretch, region_of
from .steps import Index, Step

_MOST_STEPS = 200  # in one stretch
_THIRD_TABLE = Unsupported(
    "its stretch already gathers by two other indices, from tables at least as long"
)


class Selection:
    """The calls that must run, and the stretches that stand in for some of them."""

    def __init__(
        self,
        analysis: Analysis,
        estimate: Callable[[Size], int],
        force: bool,
        obstacle: Unsupported | None,
    ) -> None:
        """`estimate` gives about a length's value, and an `obstacle` declines every stretch."""
        self._obstacle = obstacle or analysis.obstacle
        self.analysis, self._estimate, self._force = analysis, estimate, force
        self.stored: set[Step] = set()
        self.needed: set[Call] = set()
        self.stretches: dict[Call, Stretch] = {}  # by their last call
        self.norms: dict[Call, Stretch] = {}  # the passes for batch norms' statistics
        self.declined: list[tuple[Stretch, Unsupported]] = []
        self._eager: set[Step] = set()  # which run as they were written
        self._roots = {call for call in analysis.calls if self._must_run(call)}
        choices = (
            self._store_what_is_read,
            self._store_misfits,
            self._store_forks,
            self._decline_slow_stretches,
            self._run_unread_gathers,
        )
        self._trace_needs()
        while any(choose() for choose in choices):
            self._trace_needs()

    def _must_run(self, call: Call) -> bool:
        step = self.analysis.steps.get(call)
        return call not in self.analysis.optional and (step is None or step.scatter is not None)

    def _trace_needs(self) -> None:
        """Find, from the last call to the first, what must be computed and by which stretch."""
        self.needed, self.stretches, self.norms = set(self._roots), {}, {}
        self.stored |= {
            step
            for step in self.analysis.steps.values()
            if step.part is not None and step.deferred[0] in self.stored
        }
        for call in reversed(self.analysis.calls):
            step = self.analysis.steps.get(call)
            if step is not None and step.norm is not None:
                self._trace_norm(step)
            if call not in self.needed:
                continue
            if step is not None and (stretch := self._stretch(step)) is not None:
                self.stretches[call] = stretch
                self.needed.update(self._reads(stretch))
            else:
                self.needed.update(self._inputs(call))

    def _trace_norm(self, step: Step) -> None:
        """Have a batch norm's statistics found, whatever reads its result."""
        stretch = None if step.deferred[0] in self.stored else self._stretch(step)
        if stretch is None:
            self._eager.add(step)
            self.needed.add(step.call)
        else:
            self.norms[step.call] = stretch
            self.needed.update(self._reads(stretch))

    def _passes(self) -> list[Stretch]:
        return [*self.stretches.values(), *self.norms.values()]

    def _inputs(self, call: Call) -> Iterable[Call]:
        """Yield the calls that must have run before this one runs as it was written."""
        shaped = read_for_shape(call)
        for given in call.inputs.values():
            if given is shaped and all(
                self.analysis.is_known(n, call.position) for n in given.shape
            ):
                yield from self._sources_of(given.shape)
            else:
                yield given

    def _sources_of(self, lengths: Iterable[Size]) -> list[Call]:
        return [self.analysis.lengths[n][0] for n in lengths if isinstance(n, sympy.Expr)]

    def _reads(self, stretch: Stretch) -> Iterable[Call]:
        for step in stretch.steps:
            yield from step.stored
            yield from (each.call for each in step.deferred if each in self.stored)
            yield from self._sources_of([step.edges, *step.symbols])
            yield from self._sources_of([step.index.length] if step.index else [])
        if stretch.last.scatter is not None and not stretch.last.starts_blank:
            yield stretch.last.scatter.table

    def _stretch(self, last: Step) -> Stretch | None:
        """Return the stretch that ends in this step, if it has a gather or a scatter."""
        is_new_tensor = last.is_real and not last.is_view and last.call.example.is_contiguous
        if last in self._eager or not is_new_tensor:
            return None
        steps = region_of(last, self.stored)
        gathers = [step.index for step in steps if step.index and step.gather]
        reductions = [step.index for step in steps if step.index and not step.gather]
        gathers.sort(key=lambda index: -self._estimate(index.length))
        ends = list(dict.fromkeys([*reductions[-1:], *gathers]))
        return Stretch(steps, ends[0], ends[1] if ends[1:] else None) if ends else None

    # Each of the choices returns whether it has changed anything.

    def _store(self, steps: Iterable[Step]) -> bool:
        count = len(self.stored)
        self.stored.update(steps)
        return len(self.stored) > count

    def _store_what_is_read(self) -> bool:
        return self._store(
            step for call, step in self.analysis.steps.items() if call in self.needed
        )

    def _decline(self, stretch: Stretch, why: Unsupported) -> None:
        self.declined.append((stretch, why))
        self._eager.update(stretch.steps)
        self.stored.update(stretch.steps)

    def _store_misfits(self) -> bool:
        """Store the steps that cannot run on their stretch's plan."""
        count = len(self.stored) + len(self._eager)
        for stretch in self._passes():
            self.stored.update(stretch.steps[-1 - _MOST_STEPS :: -_MOST_STEPS])
            for step in stretch.steps:
                if step.index is None or step in self._eager:
                    continue
                if step.gather is None:
                    self.stored.update([step] if step.index != stretch.rows else [])
                elif not self._force and self._is_sparse_use(step.index, step):
                    self._decline(Stretch([step], step.index, None), costs.FEW_ROWS)
                elif step.index not in stretch.sides and not costs.is_small_table(step):
                    self.analysis.obstacles.setdefault(step, (stretch.last.call, _THIRD_TABLE))
                    self.stored.add(step)
        return len(self.stored) + len(self._eager) > count

    def _is_sparse_use(self, index: Index, step: Step) -> bool:
        return costs.reads_few_rows(self._estimate(step.edges), self._estimate(index.length))

    def _store_forks(self) -> bool:
        """Store each value that several stretches read, if that beats computing it in each."""
        shares: dict[Step, list[frozenset[Step]]] = collections.defaultdict(list)
        ends: dict[Step, frozenset[Step]] = {}  # of the stretches that compute a step
        for call, step in reversed(self.analysis.steps.items()):
            if call in self.stretches:
                ends[step] = frozenset([step])
            elif step in self.stored or not shares[step]:
                continue
            elif call.is_tensor:
                ends[step] = frozenset().union(*shares[step])
            else:  # each stretch computes only its own part of a split
                ends[step] = max(shares[step], key=len)
            for read in step.deferred:
                shares[read].append(ends[step])
        count = len(self.stored)
        for step in reversed(ends):
            is_fork = step not in self.stored and len(ends[step]) > max(map(len, shares[step]))
            if is_fork and costs.is_worth_storing(region_of(step, self.stored), len(ends[step])):
                self.stored.add(step)
        return len(self.stored) > count

    def _decline_slow_stretches(self) -> bool:
        if self._obstacle is not None:
            for stretch in self._passes():
                self._decline(stretch, self._obstacle)
            return bool(self._passes())
        if self._force:
            return False
        gain = functools.partial(costs.gain, estimate=self._estimate)
        by_plan = collections.defaultdict(list)
        for stretch in self._passes():
            by_plan[frozenset(stretch.sides.keys() | {self.partner(stretch)} - {None})].append(
                stretch
            )
        slow = []
        for stretches in by_plan.values():
            total = sum(max(0, gain(stretch)) for stretch in stretches)
            pays = total > costs.planning(stretches[0], self._estimate)
            slow += [stretch for stretch in stretches if not pays or gain(stretch) <= 0]
        for stretch in slow:
            self._decline(stretch, costs.TOO_SMALL)
        return bool(slow)

    def _run_unread_gathers(self) -> bool:
        """Keep a gather whose result nothing reads, since it would refuse a bad index."""
        covered = {step for stretch in self._passes() for step in stretch.steps}
        unread = {
            step
            for call, step in self.analysis.steps.items()
            if step.gather and step not in covered
            if call not in self.needed and call not in self.analysis.optional
        }
        self._roots.update(step.call for step in unread)
        self._eager |= unread
        return bool(unread)

    def partner(self, stretch: Stretch) -> Index | None:
        """Return the columns of a stretch's plan. One with no index for them shares another's."""
        if stretch.columns is not None:
            return stretch.columns
        position = stretch.last.call.position
        for other in reversed(self.stretches.values()):
            if other.columns is not None and stretch.rows in other.sides:
                index = other.columns if other.rows == stretch.rows else other.rows
                is_ready = index.call.position < position and self.analysis.is_known(
                    index.length, position
                )
                is_fixed = index.call.storages.isdisjoint(self.analysis.last_writes)
                if (
                    is_ready
                    and is_fixed
                    and all(c in self.needed for c in self._sources_of([index.length]))
                ):
                    return index
        return None
