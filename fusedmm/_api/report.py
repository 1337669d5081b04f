"""The text of Plan.explain()."""

import math
import textwrap
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from fusedmm import _kernels
from fusedmm._backends.cpu.candidates import CPU
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse
from fusedmm._planning import model, records
from fusedmm._planning.choosing import choose
from fusedmm._planning.features import Features
from fusedmm._planning.outcomes import FIRST_LINE, Outcome, Problem
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import PLAIN, Mapping, Record, Strategy, Work


class Candidate(NamedTuple):
    """A candidate is one row of the report. Its times are the seconds of one call."""

    strategy: Strategy
    predicted: float | None
    measured: float | None
    is_chosen: bool
    is_wrong: bool


def _feature_lines(A: Sparse, F: Features) -> Iterator[tuple[str, str]]:
    lengths = F.lengths if F.rows else np.zeros(1, int)
    yield "matrix", f"{F.rows:,} x {F.columns:,}, {F.edges:,} edges, {A.data.dtype}"
    yield "edge order", "CSR's" if A.edge_ids is None else "the source's, through a permutation"
    spread = f"mean {lengths.mean():.1f}, deviation {lengths.std():.1f}, longest {F.longest:,}"
    yield "row lengths", f"{spread}, {np.count_nonzero(F.lengths == 0):,} empty"
    if F.allow_formats:
        yield "bandwidth", f"9 edges in 10 lie within {F.bandwidth:,} columns of the diagonal"
        yield "column reuse", f"{F.edges / F.used_columns:.1f} edges for each column in use"
        repeated = f"{F.repeated_share:.0%} of edges are in repeated rows"
        yield "dense blocks", f"4 x 4 blocks are {F.block_occupancy:.0%} full; {repeated}"
        yield "padding", f"{F.slice_padding:.0%} in slices, {F.diagonal_padding:.0%} in diagonals"
        product = "A @ A" if F.rows == F.columns else "A @ A.T"
        yield "products", f"{F.products:,} in {product}"
    private, shared = model.caches()
    yield "instruction set", _kernels.instruction_set
    yield "caches", f"{private >> 10:,} KiB for each core, {shared >> 10:,} KiB shared"


def known_works(state: PlanState) -> list[tuple[Work, Schedule | None]]:
    tuned = [
        (work, None) for hardware, work in state.choices.records if hardware == model.hardware()
    ]
    met = [(work, schedule) for gpu, work, schedule in state.chosen if gpu is None]
    return list(dict.fromkeys([*tuned, *met]))


def candidates_of(state: PlanState, work: Work, schedule: Schedule | None) -> list[Candidate]:
    F, record = state.structure.features, state.choices.record_for(CPU, work)
    schedule = schedule or state.choices.schedule
    trials = {cast(Strategy, t.strategy): t.seconds for t in record.trials} if record else {}
    chosen = cast(Strategy, choose(state.choices, CPU, work, F, schedule))
    return [
        Candidate(
            strategy,
            model.predicted_seconds(strategy, work, F) if F.allow_formats else None,
            trials.get(strategy),
            strategy == chosen,
            strategy in trials and trials[strategy] is None,
        )
        for strategy in dict.fromkeys([*CPU.candidates(work, F, schedule), *trials, chosen])
    ]


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def _pay_off(state: PlanState, work: Work, plain: Candidate, chosen: Candidate) -> str:
    record = state.choices.record_for(CPU, work)
    if record and plain.measured and chosen.measured:
        cost = next(trial.building for trial in record.trials if trial.strategy == chosen.strategy)
        saved, source = plain.measured - chosen.measured, "measured"
    else:
        cost, source = state.seconds.get(work, 0), "predicted"
        saved = (plain.predicted or 0) - (chosen.predicted or 0)
    calls = max(math.ceil(cost / saved), 1) if saved > 0 else 0
    verdict = f"pays after {calls:,} call{'s' if calls > 1 else ''}" if calls else "never pays"
    return f"planning took {milliseconds(cost)} and {verdict}, by the {source} times"


def _work_lines(state: PlanState, work: Work, schedule: Schedule | None) -> Iterator[str]:
    candidates = candidates_of(state, work, schedule)
    width = max(len(str(work)), *(len(str(row.strategy)) + 2 for row in candidates))
    yield f"\n{work!s:<{width}}{'predicted':>13}{'measured':>13}"
    for row in candidates:
        name = f"{'*' if row.is_chosen else ' '} {row.strategy}"
        measured = "disagreed" if row.is_wrong else milliseconds(row.measured)
        yield f"{name:<{width}}{milliseconds(row.predicted):>13}{measured:>13}"
    chosen = next(row for row in candidates if row.is_chosen)
    if chosen.strategy in (PLAIN, candidates[0].strategy):
        yield f"chose {chosen.strategy}"
    else:
        yield f"chose {chosen.strategy}: {_pay_off(state, work, candidates[0], chosen)}"


def _gpu_lines(gpu: str, work: Work, record: Record) -> Iterator[str]:
    yield f"\n{work}, on {gpu}"
    for mapping, seconds, _ in record.trials:
        measured = "disagreed" if seconds is None else milliseconds(seconds)
        yield f"{'*' if mapping == record.choice else ' '} {mapping!s:<60}{measured:>13}"


def _search_lines(
    state: PlanState, hardware: str, problem: Problem, outcome: Outcome
) -> Iterator[str]:
    yield f"\nthe agent's search for {problem}, on {hardware}"
    yield outcome.reason
    if outcome.source:
        key = records.winner_key(state.structure.features, problem, hardware)
        yield f"its transcript is cached in {records.WINNERS_FOLDER}/{key}.json\n"
        yield textwrap.indent(outcome.source.partition(FIRST_LINE)[2].rstrip(), "    ")


def explanation(state: PlanState) -> str:
    lines = [f"{name:<17}{text}" for name, text in _feature_lines(state, state.structure.features)]
    works = known_works(state)
    for work, schedule in works:
        lines += _work_lines(state, work, schedule)
    if not works:
        lines.append(f"{'layout':<17}plain CSR, until a call needs one")
    for (gpu, work), record in state.choices.records.items():
        if isinstance(record.choice, Mapping):
            lines += _gpu_lines(gpu, work, record)
    for (hardware, problem), outcome in state.choices.outcomes.items():
        lines += _search_lines(state, hardware, problem, outcome)
    return "\n".join(lines)
