"""Users' own edge functions: aggregate, edgewise, and the marks on their operands."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from fusedmm._backends.cpu.backend import Cpu
from fusedmm._backends.cpu.codegen.requests import source_of
from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot
from fusedmm._core.devices import Marked
from fusedmm._core.pattern import AOp
from fusedmm._core.schedule import Schedule, as_schedule
from fusedmm._core.threads import default_threads, thread_limit
from fusedmm._dispatch import execute
from fusedmm._ir.call import MARKS
from fusedmm._ir.expression import COLUMN, EDGE, ROW, SHARED
from fusedmm._ir.passes import ROW_REDUCTIONS
from fusedmm._ops.edge_function import EdgeFunction


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operand(Marked):
    side: int
    given: Any

    def __repr__(self) -> str:
        return f"{MARKS[self.side]}({self.given!r})"


def rows(X: Any) -> Operand:
    """Mark an operand of shape ``(m, ...)``: in row `i`, the function gets ``X[i]``."""
    return Operand(ROW, X)


def cols(Y: Any) -> Operand:
    """Mark an operand of shape ``(n, ...)``: in column `j`, the function gets ``Y[j]``."""
    return Operand(COLUMN, Y)


def edges(E: Any) -> Operand:
    """Mark an operand of shape ``(nnz, ...)``, in edge order: the function gets the edge's own."""
    return Operand(EDGE, E)


def row_reduction(reduce: object) -> str:
    name = reduce.value if isinstance(reduce, AOp) else reduce
    if isinstance(name, str) and name in ROW_REDUCTIONS:
        return name
    raise (ValueError if isinstance(name, str) else TypeError)(
        f"reduce is {reduce!r}; expected one of {', '.join(map(repr, ROW_REDUCTIONS))}"
    )


def unmarked(
    fn: Callable[..., Any], operands: Sequence[object], how: str, schedule: object
) -> tuple[EdgeFunction, list[object]]:
    """The operation, and the operands without their marks."""
    sides = [each.side if isinstance(each, Operand) else SHARED for each in operands]
    bare = [each.given if isinstance(each, Operand) else each for each in operands]
    return EdgeFunction(fn, sides, how, as_schedule(schedule)), bare


def aggregate(
    A: SciPySparse | Snapshot,
    fn: Callable[..., Any],
    *operands: Any,
    reduce: str | AOp = "sum",
    empty: float = 0.0,
    schedule: Schedule | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Compute a NumPy function on each edge and aggregate it by row, without storing the messages.

    The function is compiled into the fused loop, once for each set of shapes and dtypes.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
        Every stored entry is an edge. Its value counts only if passed, as ``edges(A.data)``.
    fn : callable
        Takes one edge's part of each operand and returns an array or a number. It may use the
        operations that :doc:`/edge-functions` lists; any other raises `TypeError`.
    *operands
        Arrays marked by `rows`, `cols` or `edges`. A bare array or number is handed whole.
    reduce : {"sum", "mean", "max", "min", "softmax"}
        For ``"softmax"``, `fn` returns ``(score, value)``, where the score's shape is the leading
        part of the value's.
    empty : float
        What a row with no edges gives, such as ``np.inf`` under ``"min"``.
    schedule : Schedule, optional
        Overrides the plan's.
    out : ndarray, optional
        Is overwritten and returned. It must have the result's shape and dtype, and overlap no
        input.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray, shape (m, ...)
        Its dtype is ``np.result_type`` of the floating arrays that `fn` uses, or float64 if it is
        given none. Numbers never widen it.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[0, 1, 1], [1, 0, 0], [0, 0, 0]])
    >>> X = np.array([[0.0, 0.0], [3.0, -4.0], [1.0, 2.0]])
    >>> fm.aggregate(A, lambda x, y: abs(y - x), fm.rows(X), fm.cols(X), reduce="max")
    array([[3., 4.],
           [3., 4.],
           [0., 0.]])
    """
    op, bare = unmarked(fn, operands, row_reduction(reduce), schedule)
    result: Array = execute(op, A, bare, thread_limit(workers), out, empty)
    return result


def edgewise(
    A: SciPySparse | Snapshot,
    fn: Callable[..., Any],
    *operands: Any,
    schedule: Schedule | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Compute a NumPy function on each edge, and return the results in edge order.

    Parameters
    ----------
    A, fn, *operands, schedule, out, workers
        As for `aggregate`.

    Returns
    -------
    ndarray, shape (nnz, ...)
        In the order of ``A.data``, with the dtype that `aggregate` would give.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[0, 1, 1], [1, 0, 0], [0, 0, 0]])
    >>> X = np.array([[0.0, 0.0], [3.0, -4.0], [0.0, 2.0]])
    >>> fm.edgewise(A, lambda x, y: np.linalg.norm(y - x), fm.rows(X), fm.cols(X))
    array([5., 2., 5.])
    """
    op, bare = unmarked(fn, operands, "edges", schedule)
    result: Array = execute(op, A, bare, thread_limit(workers), out)
    return result


def generated_source(
    A: SciPySparse | Snapshot,
    fn: Callable[..., Any],
    *operands: Any,
    reduce: str | AOp | None = "sum",
    schedule: Schedule | None = None,
) -> str:
    """The C that `aggregate` compiles for these arguments. It needs no compiler.

    Parameters
    ----------
    A, fn, *operands, schedule
        As for `aggregate`.
    reduce : str or None
        As for `aggregate`, or None for the C of `edgewise`.

    Returns
    -------
    str
        For reading: its form may change in any release.
    """
    op, bare = unmarked(
        fn, operands, "edges" if reduce is None else row_reduction(reduce), schedule
    )
    job = op.bind(Cpu(default_threads), A, bare)
    assert job.call is not None
    return source_of(job.call.request(job.element), job.A, op.schedule)
