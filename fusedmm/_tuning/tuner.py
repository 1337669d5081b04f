"""Measures the strategies that the model ranks highest, on the user's own call."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedmm._backends.backend import Backend
from fusedmm._core.aliases import Array
from fusedmm._core.schedule import Schedule
from fusedmm._core.timing import Timer, gains_over
from fusedmm._planning import model, records
from fusedmm._planning.choosing import Choices
from fusedmm._planning.features import Features
from fusedmm._planning.outcomes import Problem
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import PLAIN, Choice, Record, Strategy, Trial, Work

Bind = Callable[[PlanState], Callable[[], Any]]  # makes the user's call on a plan with this state

_MOST_CANDIDATES = 6
_CLEAR_GAIN = 1.03
_SLOW_CALL_S = 0.1  # such a call averages out much noise by itself
_TURNS = 3, 7  # for a challenge, and for the second timing
_FEWER_TURNS = 2, 3  # where the usual ones would leave no time for a second candidate


def agrees(actual: Array, expected: Array, scale: float, is_half: bool = False) -> bool:
    """Compare results to within rounding, at their own scale or that of terms that cancelled.

    `is_half` says that the results were in half precision, although these may be wider.
    """
    if actual.shape != expected.shape:  # a sparse product, whose sums cancel in another order
        return False
    if expected.dtype.kind in "biu":
        return bool((actual == expected).all())
    precision = 1e-2 if is_half else {8: 1e-10, 4: 1e-4}.get(expected.itemsize, 1e-2)
    with np.errstate(all="ignore"):  # only operators, so that a GPU's arrays stay there
        finite = abs(expected[expected - expected == 0])
        scale = max(scale, float(finite.max()) if finite.size else 0)
        is_close = (abs(actual - expected) <= precision * scale) | (actual == expected)
        return bool((is_close | ~((actual == actual) | (expected == expected))).all())


def same_results(
    backend: Backend, bind: Bind, one: PlanState, other: PlanState, problem: Problem, scale: float
) -> bool:
    """Return whether two states give the same result on the user's own operands."""

    def numbers_from(state: PlanState) -> Array:
        numbers = backend.numbers(bind(state)())
        if problem.pattern is not None:
            return numbers.copy()
        # Sparse products differ in their order, and in which entries cancel exactly.
        with np.errstate(all="ignore"):
            return np.array(
                [numbers.sum(dtype=float), abs(numbers).sum(dtype=float)], numbers.dtype
            )

    return agrees(numbers_from(one), numbers_from(other), scale)


@dataclasses.dataclass
class _Entrant:
    strategy: Choice
    state: PlanState
    timer: Timer


def _predicted_seconds(choice: Choice, work: Work, F: Features) -> float:
    return model.predicted_seconds(choice, work, F) if isinstance(choice, Strategy) else 0.0


class _Search:
    def __init__(
        self,
        backend: Backend,
        state: PlanState,
        bind: Bind,
        work: Work,
        schedule: Schedule | None,
        scale: float,
    ) -> None:
        self.backend, self.state, self.bind = backend, state, bind
        self.work, self.scale = work, scale
        start = time.perf_counter()
        F = state.structure.features
        first, *others = backend.device.candidates(work, F, schedule)
        self.waiting = sorted(others, key=lambda choice: _predicted_seconds(choice, work, F))
        if backend.device.gpu is None:  # a GPU has no model to thin them out
            del self.waiting[_MOST_CANDIDATES:]
        self.ranking_seconds = time.perf_counter() - start
        plain_state = self._state_for(first)
        self.expected = backend.kept_numbers(bind(plain_state)())
        self.plain = self.best = _Entrant(first, plain_state, backend.timer(bind(plain_state)))
        self.plain.timer.take_turn()
        self.trials = {first: Trial(first, self.plain.timer.median, 0.0)}

    def _state_for(self, strategy: Choice) -> PlanState:
        tried = {(self.backend.device.hardware, self.work): Record(strategy, (), None)}
        choices = self.state.choices
        return self.state.with_choices(Choices(choices.schedule, choices.records | tried), True)

    def _note(self, entrant: _Entrant, building: float) -> None:
        self.trials[entrant.strategy] = Trial(entrant.strategy, entrant.timer.median, building)

    def _challenge(self, strategy: Choice, is_variant: bool) -> None:
        """Check a strategy's result, time it beside the best so far, and keep the faster."""
        state = self._state_for(strategy)
        if is_variant:
            state.structure.share_formats(self.best.state.structure)
        call = self.bind(state)
        actual = self.backend.kept_numbers(call())
        if strategy in state.refused:
            return
        with self.backend.working():
            is_right = agrees(actual, self.expected, self.scale, self.work.dtype == "bfloat16")
        if not is_right:
            self.trials[strategy] = Trial(strategy, None, 0.0)
            return
        entrant = _Entrant(strategy, state, self.backend.timer(call))
        (gain,) = gains_over(entrant.timer, [self.best.timer], self.turns[0])
        building = self.ranking_seconds + state.seconds.get(self.work, 0)
        self._note(entrant, self.trials[self.best.strategy].building if is_variant else building)
        if gain.median > (_CLEAR_GAIN if is_variant else 1):
            self.best = entrant

    def _try_each(self, strategies: Sequence[Choice], deadline: float, are_variants: bool) -> bool:
        """Try the strategies, and return whether there was time for all.

        A search's first strategy is tried regardless.
        """
        for strategy in strategies:
            turn = self.best.timer.median + self.plain.timer.median
            needed = turn * sum(self.turns)
            if len(self.trials) > 1 and time.perf_counter() + needed > deadline:
                return False
            self._challenge(strategy, are_variants)
        return True

    def run(self, deadline: float, budget: float) -> Record:
        """Try the candidates and then the winner's variants, and return the record of it."""
        is_slow = 4 * sum(_TURNS) * self.plain.timer.median > budget
        self.turns = _FEWER_TURNS if is_slow and self.plain.timer.median > _SLOW_CALL_S else _TURNS
        is_complete = self._try_each(self.waiting, deadline, False)
        variants = self.backend.device.variants(
            self.work, self.state.structure.features, self.best.strategy
        )
        is_complete = is_complete and self._try_each(variants, deadline, True)
        if self.best is not self.plain:  # the best of several noisy timings flatters it
            (gain,) = gains_over(self.best.timer, [self.plain.timer], self.turns[1])
            for entrant in (self.plain, self.best):
                self._note(entrant, self.trials[entrant.strategy].building)
            self.best = self.best if gain.median > _CLEAR_GAIN else self.plain
        self.state.structure.share_formats(self.best.state.structure)
        trials = tuple(self.trials.values())
        return Record(self.best.strategy, trials, None if is_complete else budget)


def dry_run(original: PlanState, bind: Bind) -> PlanState:
    """Run the call once, and return a state that lists its works and its kernel problems."""
    dry_run_state = original.with_choices(
        Choices(original.choices.schedule, forced=PLAIN, is_dry_run=True), True
    )
    bind(dry_run_state)()
    return dry_run_state


def tuned(
    backend: Backend,
    original: PlanState,
    dry_run_state: PlanState,
    bind: Bind,
    budget: float,
    scale: float,
) -> PlanState:
    """Return a state that also knows the best strategy for each work that the call does."""
    deadline, hardware = time.perf_counter() + budget, backend.device.hardware
    state = original.with_choices(Choices(original.choices.schedule, original.choices.records))
    works = [
        (work, schedule)
        for gpu, work, schedule in dry_run_state.chosen
        if gpu == backend.device.gpu
    ]
    for done, (work, call_schedule) in enumerate(works):
        schedule, name = call_schedule or original.choices.schedule, (hardware, work)
        key = records.key_for(original.structure.features, work, schedule, hardware)
        record = records.find(key).get(name)
        if record is None or (record.budget is not None and record.budget < budget):
            now = time.perf_counter()
            search = _Search(backend, state, bind, work, schedule, scale if work.is_product else 0)
            record = search.run(now + (deadline - now) / (len(works) - done), budget)
            records.keep(key, {name: record})
        known = state.choices.records | {name: record}
        state = state.with_choices(state.choices._replace(records=known))
    return state
