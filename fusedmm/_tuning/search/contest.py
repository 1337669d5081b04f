"""One search, from the tuned plan to an outcome. A winner must win on the user's call too."""

import math
import tempfile
from pathlib import Path

import numpy as np

from fusedmm._api.plan import Plan, plan_on
from fusedmm._api.report import explanation, milliseconds
from fusedmm._backends.backend import Backend
from fusedmm._backends.cpu.codegen import compiler
from fusedmm._backends.cpu.written import product_pattern
from fusedmm._core.sparse import Sparse
from fusedmm._core.timing import gains_over
from fusedmm._planning.outcomes import Outcome, Problem
from fusedmm._planning.state import PlanState
from fusedmm._tuning.agents import Agent
from fusedmm._tuning.tuner import Bind, same_results

from .briefing import first_messages
from .contract import Case
from .loop import Loop, Submission
from .verifier import Verifier

MARGIN = 1.05
_TURNS = 21
_KEEPS = "so the built-in kernel stays"


def _obstacle(case: Case) -> str:
    """Return why no kernel can be written for this case, or an empty string."""
    if not all(M.structure.features.allow_formats for M in (case.A, case.B) if M is not None):
        return (
            "the contract takes 32-bit indices, and matrices whose columns are not nearly all empty"
        )
    try:
        compiler.command()
    except compiler.CompilerError as error:
        return str(error)
    return ""


def _case_for(
    plan: Plan, problem: Problem, B: Sparse | None, backend: Backend, offset: int = 0
) -> Case:
    """Describe the problem with made-up values, so that the user's never reach a candidate."""
    drawn = (
        np.random.default_rng().standard_normal(plan.nnz)
        if problem.is_weighted
        else np.ones(plan.nnz)
    )
    other = None if B is None else Plan(B.csr_like(np.ones(B.nnz, problem.dtype), B.indices))
    values, device = drawn.astype(problem.dtype), backend.device
    return Case(plan.with_values(values), problem, other, device.hardware, device.gpu, offset)


class Contest:
    def __init__(
        self,
        state: PlanState,
        problem: Problem,
        B: Sparse | None,
        backend: Backend,
        bind: Bind,
        scale: float,
        offset: int,
    ) -> None:
        """Prepare a search. `scale` is the size of the terms in the call's sums."""
        self.state, self.backend, self.bind, self.scale = state, backend, bind, scale
        self.case = _case_for(plan_on(state), problem, B, backend, offset)

    def _second_timing(self, best: Submission) -> tuple[str, str]:
        """Time the best kernel on the user's call.

        Return its source if it wins, and the figures.
        """
        case, source = self.case, self.case.source_around(best.code)
        trial = case.with_kernel(self.state, source)
        try:
            if not same_results(
                self.backend, self.bind, trial, self.state, case.problem, self.scale
            ):
                return "", f"the best gave another result on the call's own operands, {_KEEPS}"
        except (ValueError, MemoryError) as error:
            return "", f"the best failed on the call's own operands, {_KEEPS}: {error}"
        ours, theirs = (self.backend.timer(self.bind(state)) for state in (trial, self.state))
        (gain,) = gains_over(ours, [theirs], _TURNS)
        times = f"{milliseconds(ours.median)} against {milliseconds(theirs.median)}"
        figures = f"{gain} in a second timing beside the tuned built-in kernel, {times}"
        if gain.median < MARGIN or gain.low <= 1:
            return "", f"the best was {figures}; it needs a steady {MARGIN}, {_KEEPS}"
        calls = math.ceil(best.verdict.converting / (ours.median * (gain.median - 1)))
        return source, f"the winner is {figures}; converting pays after {calls:,} calls"

    def run(self, agent: Agent, deadline: float) -> Outcome:
        """Let the agent write kernels until the deadline, and return the outcome."""
        case = self.case
        if obstacle := _obstacle(case):
            return Outcome(f"the agent was not asked, {_KEEPS}: {obstacle}")
        rows, width = case.plan.shape[0], case.problem.width
        results = rows * width if case.B is None else product_pattern(case.A, case.B).nnz
        if case.B is not None and results >= 2**31:
            return Outcome(f"the agent was not asked, {_KEEPS}: the product has 2**31 entries")
        features = case.plan.shape[1] * width if case.B is None else case.B.nnz
        moved = features + results
        if case.problem.is_weighted:
            moved += case.plan.nnz
        limit = self.backend.reading_seconds(moved * case.dtype.itemsize)
        self.bind(self.state)()  # builds its format
        built_in = self.backend.timer(self.bind(self.state))
        built_in.take_turn()
        opening = first_messages(case, explanation(self.state), built_in.median, limit, results)
        with tempfile.TemporaryDirectory(prefix="fusedmm-") as folder:
            loop = Loop(agent, opening, Verifier(case, Path(folder), deadline), limit, deadline)
            ending = loop.run()
        source, result = "", f"none was correct, {_KEEPS}"
        if loop.best is not None and loop.best.verdict.gains[0].high > 1:
            source, result = self._second_timing(loop.best)
        elif loop.best is not None:
            result = f"the best was {loop.best.verdict.gains[0]}, {_KEEPS}"
        counts = f"rounds: {loop.rounds}, kernels: {loop.tried}, correct: {loop.correct}"
        return Outcome(f"{ending} ({counts})\n{result}", source, tuple(loop.transcript))
