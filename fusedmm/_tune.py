"""tune: a plan whose layout is chosen by measuring."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ._dense import as_number
from ._devices import gpu_operands
from ._plan import Plan, plan
from ._planner import tuner
from ._planner.planner import Planner
from ._sparse import Snapshot
from ._typing import Array, SciPySparse


def tune(
    fn: Callable[..., Any],
    A: SciPySparse | Snapshot,
    *args: Any,
    budget: float = 10.0,
    **kwargs: Any,
) -> Plan:
    """Measure ``fn(A, *args, **kwargs)`` under several layouts, and keep the fastest in a plan.

    Each layout must give the plain kernel's result, and the winner must beat that kernel again in a
    second timing. The outcome is cached on disk for this structure, operation, width, dtype and
    CPU, and is pickled with the plan.

    Parameters
    ----------
    fn : callable
        One of fusedmm's kernels. `spgemm` and `edge_softmax` have no layouts to choose from.
    A : sparse array, sparse matrix or Plan
        A plan passes on its schedule, and what it was tuned for before.
    *args, **kwargs
        The rest of the call. An `out` is overwritten.
    budget : float
        About how many seconds to take. The model's favourite is measured however long that takes.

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
    given = plan(A)

    def bind(planner: Planner) -> Callable[[], Any]:
        return functools.partial(fn, given._with(planner), *args, **kwargs)

    arena, operands = tuner.Arena(), (*args, *kwargs.values())
    arrays = [each for each in operands if isinstance(each, np.ndarray)][:1]
    if on_gpu := gpu_operands(operands):
        from ._cuda.tuning import OnGpu

        arena = OnGpu(on_gpu)
        arrays = [arena.numbers(on_gpu[0])]
    scale = math.prod(map(_largest, (given.data, *arrays)))
    return given._with(tuner.tuned(arena, given._planner, bind, seconds, scale))


def _largest(array: Array) -> float:
    if array.dtype.kind != "f":
        return 1.0
    return float(np.max(abs(array), where=np.isfinite(array), initial=0))
