"""tune: a plan whose format is chosen by measuring."""

import functools
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedmm._api.plan import Plan, plan, plan_on, state_of
from fusedmm._backends.lookup import backend_for
from fusedmm._core import system
from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot
from fusedmm._core.dense import as_number
from fusedmm._core.devices import gpu_operands, library_of
from fusedmm._core.forks import between_forks
from fusedmm._core.tensors import is_sparse_tensor
from fusedmm._planning import records
from fusedmm._planning.features import CACHE_LINE
from fusedmm._planning.outcomes import NO_PROBLEM, Outcome
from fusedmm._planning.state import PlanState

from . import tuner
from .agents import Agent, Chat

_NOT_COVERED = (
    "the agent was not asked, so the built-in kernel stays: it writes spmv, spmm, spgemm and "
    "patterns that read Y, in float32 or float64, on a matrix with edges, and without values, "
    "mask, exclude or top_k"
)
_DISAGREES = (
    "an earlier winner gives another result on this call's operands, so the built-in kernel stays"
)


def tune(
    fn: Callable[..., Any],
    A: SciPySparse | Snapshot,
    *args: Any,
    budget: float = 10.0,
    agent: Chat | None = None,
    **kwargs: Any,
) -> Plan:
    """Measure ``fn(A, *args, **kwargs)`` under several formats, and keep the fastest in a plan.

    Each format must give the plain kernel's result, and the winner must beat that kernel again in a
    second timing. The outcome is cached on disk for this structure, operation, width, dtype and
    CPU, and is pickled with the plan.

    Parameters
    ----------
    fn : callable
        One of fusedmm's kernels. On the CPU, `spgemm` and `edge_softmax` have no formats.
    A : sparse array, sparse matrix or Plan
        A plan passes on its schedule, and what it was tuned for before.
    *args, **kwargs
        The rest of the call. An `out` is overwritten.
    budget : float
        About how many seconds to take. The model's favourite is measured however long that takes.
    agent : callable, optional
        A language model, as a function from chat messages to the reply's text: see `ChatServer` and
        `Agent`. It writes kernels for this matrix, which **run on your machine with your rights**.
        Give it a budget of minutes, and read :doc:`/search` first.

    Returns
    -------
    Plan
        `Plan.explain` shows what was measured. Other calls on it are planned as usual.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A, X = sp.identity(1000, format="csr"), np.ones((1000, 8))
    >>> P = fm.tune(fm.spmm, A, X, reduce="max", budget=1)
    >>> float(fm.spmm(P, X, reduce="max").sum())
    8000.0
    """
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}; expected a kernel such as fm.spmm")
    seconds = as_number(budget, "budget")
    if not seconds > 0:
        raise ValueError(f"budget is {budget}; expected a positive number of seconds")
    bounded = agent if agent is None or isinstance(agent, Agent) else Agent(agent)
    if bounded is not None and not system.IS_LINUX:
        raise OSError(
            "a search by a model needs Linux, where its kernels are checked; expected no agent"
        )
    state, deadline = state_of(plan(A)), time.perf_counter() + seconds

    def bind(trial: PlanState) -> Callable[[], Any]:
        return functools.partial(fn, plan_on(trial), *args, **kwargs)

    operands = *args, *kwargs.values()
    backend = backend_for(operands)
    dense = [
        a
        for a in operands
        if isinstance(a, np.ndarray) or (library_of(a) and not is_sparse_tensor(a))
    ]
    arrays = [backend.numbers(operand) for operand in (gpu_operands(operands) or dense)[:1]]
    dry_run_state, hardware = tuner.dry_run(state, bind), backend.device.hardware
    scale = math.prod(map(_largest, (state.data, *arrays)))
    tuned = tuner.tuned(
        backend, state, dry_run_state, bind, seconds / 2 if bounded else seconds, scale
    )

    outcomes = dict(state.choices.outcomes)
    if bounded is not None and not dry_run_state.problems:
        outcomes[hardware, NO_PROBLEM] = _logged(Outcome(_NOT_COVERED))
    for problem, B in dry_run_state.problems.items():
        name, key = (
            (hardware, problem),
            records.winner_key(state.structure.features, problem, hardware),
        )
        outcomes |= records.find_winner(key)
        if name in outcomes and outcomes[name].source:
            trial = tuned.with_choices(tuned.choices._replace(outcomes={name: outcomes[name]}))
            if not tuner.same_results(backend, bind, trial, tuned, problem, scale):
                outcomes[name] = _logged(Outcome(_DISAGREES))
        if bounded is not None and not (name in outcomes and outcomes[name].source):
            with between_forks():
                from .search.contest import Contest

            starts = [0, *(a.ctypes.data for a in args if isinstance(a, np.ndarray))]
            contest = Contest(tuned, problem, B, backend, bind, scale, starts[-1] % CACHE_LINE)
            outcomes[name] = _logged(contest.run(bounded, deadline))
            if outcomes[name].source:
                records.keep_winner(key, {name: outcomes[name]})
    return plan_on(tuned.with_choices(tuned.choices._replace(outcomes=outcomes)))


def _logged(outcome: Outcome) -> Outcome:
    """Log why a search found no winner, and return its outcome."""
    if not outcome.source:
        logging.getLogger("fusedmm").warning(
            "The agent's search: %s", outcome.reason.replace("\n", "; ")
        )
    return outcome


def _largest(array: Array) -> float:
    """Return the largest finite magnitude in a float array, and 1 for any other array."""
    if array.dtype.kind != "f":
        return 1.0
    return float(np.max(abs(array), where=np.isfinite(array), initial=0))
