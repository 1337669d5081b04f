"""The five stages as an edge function, which gives any pattern its gradient and its GPU kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from fusedmm._backends.cpu.codegen.requests import backward
from fusedmm._core.aliases import Array, Limit
from fusedmm._core.dense import as_dense
from fusedmm._core.pattern import MOp, Pattern, ROp, SOp, VOp
from fusedmm._ir.call import TracedCall
from fusedmm._ir.expression import COLUMN, EDGE, ROW
from fusedmm._planning.state import PlanState


def _unless_zero(function: Callable[[Any], Any], s: Any) -> Any:
    """0 at 0, and so is its derivative."""
    return np.where(s != 0, function(np.where(s != 0, s, 1)), 0)


VECTOR: dict[VOp, Callable[[Any, Any], Any]] = {
    VOp.ROW: lambda x, y: x,
    VOp.COL: lambda x, y: y,
    VOp.ADD: np.add,
    VOp.SUB: np.subtract,
    VOp.RSUB: lambda x, y: y - x,
    VOp.MUL: np.multiply,
    VOp.MAX: np.maximum,
    VOp.MIN: np.minimum,
}
TERMS: dict[ROp, Callable[[Any, Any], Any]] = {  # of the reduce stage's sum
    ROp.SUM: lambda t, x: t,
    ROp.SQNORM: lambda t, x: t * t,
    ROp.NORM: lambda t, x: t * t,
    ROp.DOT: lambda t, x: x * t,
}
SCALAR: dict[SOp, Callable[[Any], Any]] = {
    SOp.IDENTITY: lambda s: s,
    SOp.SIGMOID: expit,
    SOp.ONE_MINUS_SIGMOID: lambda s: expit(-s),
    SOp.RELU: lambda s: np.maximum(s, 0),
    SOp.LEAKY_RELU: lambda s: np.where(s > 0, s, 0.2 * s),
    SOp.TANH: np.tanh,
    SOp.EXP: np.exp,
    SOp.STUDENT_T: lambda s: -2 / (1 + s),
    SOp.FR: lambda s: 1 + _unless_zero(np.reciprocal, s),
    SOp.LINLOG: lambda s: np.log1p(_unless_zero(np.sqrt, s)) / math.log(2),
    SOp.FORCEATLAS: lambda s: _unless_zero(lambda s: np.sqrt(s) + 1 / s, s),
}
MESSAGE: dict[MOp, Callable[[Any, Any, Any], Any]] = {
    MOp.NONE: lambda h, t, y: h,
    MOp.MUL_COL: lambda h, t, y: h * y,
    MOp.MUL_VEC: lambda h, t, y: h * t,
    MOp.ADD_VEC: lambda h, t, y: h + t,
}


def finished(rop: ROp, total: Any) -> Any:
    return _unless_zero(np.sqrt, total) if rop is ROp.NORM else total


def reduced(rop: ROp, t: Any, x: Any) -> Any:
    return t if rop is ROp.NONE else finished(rop, TERMS[rop](t, x).sum())


@functools.cache
def message_of(pattern: Pattern, sides: tuple[int, ...]) -> Callable[..., Any]:
    """A function of X's row, Y's row and the edge's value, or of those that `sides` names."""

    def message(*stand_ins: Any) -> Any:
        by_side = dict(zip(sides, stand_ins, strict=True))
        x, y = by_side.get(ROW), by_side[COLUMN]
        t = VECTOR[pattern.vop](x, y)
        h = SCALAR[pattern.sop](reduced(pattern.rop, t, x))
        return by_side.get(EDGE, 1) * MESSAGE[pattern.mop](h, t, y)

    return message


def any_pattern_gradients(
    graph: PlanState, pattern: Pattern, G: Array, operands: tuple[Array | None, Array, Array | None],
    wanted: list[bool], limit: Limit,
) -> list[Array]:  # fmt: skip
    """The wanted gradients of X, Y and the values."""
    given = [
        (side, array)
        for side, array in zip((ROW, COLUMN, EDGE), operands, strict=True)
        if array is not None
    ]

    message = message_of(pattern, tuple(side for side, _ in given))
    call = TracedCall(graph, message, given, pattern.aop.value, as_dense)
    leaves = [
        leaf
        for leaf in call.trace.arrays
        if leaf.side and wanted[(ROW, COLUMN, EDGE).index(leaf.side)]
    ]
    found = backward(
        call.request(G.dtype, takes_notes=True), call.A, lambda: graph.transposed(),
        call.arrays, None, G, frozenset(leaves), limit,
    )  # fmt: skip
    return [
        found[leaf] if leaf in found else np.zeros(call.trace.arrays[leaf].shape) for leaf in leaves
    ]
