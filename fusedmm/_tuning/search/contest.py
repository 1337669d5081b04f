"""One search, from the tuned plan to an outcome. A winner must win on the user's call too."""

import functools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fusedmm._api.plan import Plan
from fusedmm._api.report import milliseconds
from fusedmm._backends.cpu.codegen import compiler
from fusedmm._backends.cpu.written import Outcome, Problem, product_pattern
from fusedmm._core.aliases import Array
from fusedmm._core.sparse import Sparse
from fusedmm._tuning.agents import Agent
from fusedmm._tuning.tuner import Arena, agrees, gain_of

from .briefing import first_messages
from .contract import Case
from .loop import Candidate, Loop
from .verifier import Verifier

MARGIN = 1.05
_TURNS = 11
_KEEPS = "so the built-in kernel stays"


def _obstacle(case: Case) -> str:
    plans = [each for each in (case.plan, case.other) if each is not None]
    if not all(each._planner.structure.features.allow_layouts for each in plans):
        return (
            "the contract takes 32-bit indices, and matrices whose columns are not nearly all empty"
        )
    try:
        compiler.command()
    except compiler.CompilerError as error:
        return str(error)
    return ""


def _moved_bytes(case: Case) -> int:
    (rows, columns), problem = case.plan.shape, case.problem
    if case.other is not None:
        entries = product_pattern(case.plan._sparse, case.other._sparse).nnz
        if entries >= 2**31:
            raise OverflowError("the product has 2**31 entries or more")
        return (case.plan.nnz + case.other.nnz + entries) * case.dtype.itemsize
    reals = case.plan.nnz * problem.is_weighted + (rows + columns) * problem.width
    return reals * case.dtype.itemsize


def _case_for(plan: Plan, problem: Problem, B: Sparse | None, arena: Arena) -> Case:
    drawn = (
        np.random.default_rng().standard_normal(plan.nnz)
        if problem.is_weighted
        else np.ones(plan.nnz)
    )
    other = None if B is None else Plan(B.csr_like(np.ones(B.nnz, problem.dtype), B.indices))
    return Case(
        plan.with_values(drawn.astype(problem.dtype)), problem, other, arena.hardware, arena.gpu
    )


class Contest:
    def __init__(
        self, plan: Plan, problem: Problem, B: Sparse | None, arena: Arena,
        call: Callable[[Plan], Any], scale: float,
    ) -> None:  # fmt: skip
        """`scale` is the size of the terms in the call's sums."""
        self.plan, self.arena, self.call, self.scale = plan, arena, call, scale
        self.case = _case_for(plan, problem, B, arena)

    def _numbers_from(self, plan: Plan) -> Array:
        numbers = self.arena.numbers(self.call(plan))
        if self.case.other is None:
            return numbers.copy()
        # Sparse products differ in their order, and in which entries cancel exactly.
        with np.errstate(all="ignore"):
            return np.array(
                [numbers.sum(dtype=float), abs(numbers).sum(dtype=float)], numbers.dtype
            )

    def _second_timing(self, best: Candidate) -> tuple[str, str]:
        """The source if it wins, and the figures in words."""
        case, source = self.case, self.case.source_around(best.code)
        plan = self.plan._with_written({(case.hardware, case.problem): Outcome("", source)})
        try:
            if not agrees(self._numbers_from(plan), self._numbers_from(self.plan), self.scale):
                return "", f"the best gave another result on the call's own operands, {_KEEPS}"
        except (ValueError, MemoryError) as error:
            return "", f"the best failed on the call's own operands, {_KEEPS}: {error}"
        ours, theirs = (
            self.arena.timer(functools.partial(self.call, P)) for P in (plan, self.plan)
        )
        gain = gain_of(ours, theirs, _TURNS)
        times = f"{milliseconds(ours.median)} against {milliseconds(theirs.median)}"
        figures = (
            f"{gain:.2f} times as fast as the tuned built-in kernel in a second timing, {times}"
        )
        if gain < MARGIN:
            return "", f"the best was {figures}; it needs {MARGIN}, {_KEEPS}"
        calls = math.ceil(best.verdict.converting / (ours.median * (gain - 1)))
        return source, f"the winner is {figures}; converting pays after {calls:,} calls"

    def run(self, agent: Agent, deadline: float) -> Outcome:
        case = self.case
        if obstacle := _obstacle(case):
            return Outcome(f"the agent was not asked, {_KEEPS}: {obstacle}")
        try:
            limit = self.arena.reading_seconds(_moved_bytes(case))
        except OverflowError as error:
            return Outcome(f"the agent was not asked, {_KEEPS}: {error}")
        self.call(self.plan)  # builds its layout
        built_in = self.arena.timer(functools.partial(self.call, self.plan))
        built_in.take_turn()
        opening = first_messages(case, self.plan.explain(), built_in.median, limit)
        with tempfile.TemporaryDirectory(prefix="fusedmm-") as folder:
            loop = Loop(agent, opening, Verifier(case, Path(folder), deadline), limit, deadline)
            ending = loop.run()
        source, result = "", f"none was correct, {_KEEPS}"
        if loop.best is not None and loop.best.verdict.gain > 1:
            source, result = self._second_timing(loop.best)
        elif loop.best is not None:
            result = f"the best was {loop.best.verdict.gain:.2f} times as fast as ours, {_KEEPS}"
        counts = f"rounds: {loop.rounds}, kernels: {loop.tried}, correct: {len(loop.correct)}"
        return Outcome(f"{ending} ({counts})\n{result}", source, tuple(loop.transcript))
