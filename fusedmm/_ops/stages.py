"""The five stages, and the one place outside the kernels where their formulas stand."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from fusedmm._core.dense import as_features, check_same_width, edge_values
from fusedmm._core.pattern import MOp, Pattern, ROp, SOp, VOp
from fusedmm._ir.expression import COLUMN, EDGE, ROW

from .operation import Shape
from .products import Aggregation
from .walk import Walk


def _unless_zero(function: Callable[[Any], Any], s: Any) -> Any:
    """Apply the function, but give the value 0 and the derivative 0 where `s` is 0."""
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


def _message(pattern: Pattern, x: Any, y: Any, weight: Any) -> Any:
    t = VECTOR[pattern.vop](x, y)
    h = SCALAR[pattern.sop](reduced(pattern.rop, t, x))
    return (1 if weight is None else weight) * MESSAGE[pattern.mop](h, t, y)


@dataclasses.dataclass
class FusedMM(Aggregation):
    name, names, features, column_names = "fusedmm", ("X", "Y", "values"), 2, ("Y",)

    weighted: bool
    pattern: Pattern

    @property
    def stages(self) -> Pattern:
        return self.pattern

    def reads(self, name: str) -> bool:
        return self.pattern.reads_x if name == "X" else name != "Y" or self.pattern.reads_y

    def checked(self, A: Any, X: Any, Y: Any, values: Any) -> Sequence[Any]:
        pattern, y = self.pattern, as_features(Y, "Y", A, 1, (2,))
        if X is not None or pattern.reads_x:
            check_same_width(as_features(X, "X", A, 0, (2,)), y)
        weights = edge_values(A, self.weighted, values)
        return X if pattern.reads_x else None, y if pattern.reads_y else None, weights

    def row_shape(self, X: Any, Y: Any, values: Any) -> Shape:
        return tuple((X if Y is None else Y).shape[1:])

    def definition(self, X: Any, Y: Any, values: Any) -> Walk:
        operands = [(ROW, X), (COLUMN, Y), (EDGE, values)]
        return Walk(_message, self.pattern.aop.value, operands, (self.pattern,))
