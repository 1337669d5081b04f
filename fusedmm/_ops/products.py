"""Products with dense features: spmm and edge_dot, whose derivatives are made of each other."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from fusedmm._core.aliases import DType
from fusedmm._core.dense import as_features, check_same_width, edge_values
from fusedmm._core.dtypes import result_dtype
from fusedmm._core.pattern import SPMM_PATTERNS, Pattern
from fusedmm._ir.expression import COLUMN, EDGE, ROW

from .operation import Differentiated, Gradients, Operation, Policy, Shape
from .walk import Walk


class Aggregation(Operation):
    """Reduces a pattern's messages by row. The last operand is the edges' values."""

    weighted: bool

    @property
    def stages(self) -> Pattern:
        raise NotImplementedError

    def cache_key(self) -> Hashable:
        if type(self.weighted) is not bool:  # 1.0 is an error, and would find True's executable
            return None
        # A string keeps its hash, which spares a small product a twentieth of its time.
        return f"{self.name} {self.stages.names} {'weighted' if self.weighted else 'unweighted'}"


def _times(y: Any, weight: Any) -> Any:
    if weight is None:
        return y
    return y * (weight[:, None] if weight.ndim == 1 < y.ndim else weight)


def _as_heads(features: Any, values: Any) -> Any:
    """Reshape the features so that edge_dot gives one result for each of the values."""
    shape = features.shape
    return features.reshape(*shape[: values.ndim], math.prod(shape[values.ndim :]))


@dataclasses.dataclass
class SpMM(Aggregation):
    name, names = "spmm", ("X", "values")
    column_names: ClassVar[tuple[str, ...]] = ("X",)
    ndims: ClassVar[Shape] = 1, 2, 3

    weighted: bool = True
    reduce: str = "sum"

    @property
    def stages(self) -> Pattern:
        return SPMM_PATTERNS[self.reduce]

    def reads_as_stored(self, given: Any, *operands: Any) -> bool:
        has_values = len(operands) > 1 and operands[1] is not None
        return self.reduce == "sum" and self.weighted is True and not has_values

    def checked(self, A: Any, X: Any, values: Any = None) -> Sequence[Any]:
        x = as_features(X, self.names[0], A, 1, self.ndims)
        return x, edge_values(A, self.weighted, values, x.shape[1] if x.ndim > 1 else None)

    def dtype(self, A: Any, arrays: Sequence[Any], policy: Policy) -> DType:
        if arrays[1] is A.data and self.reduce == "sum" and policy is Policy.NUMPY:
            return result_dtype(
                (arrays[0].dtype,), A.data.dtype
            )  # as SciPy's A @ X, of any numbers
        return super().dtype(A, arrays, policy)

    def row_shape(self, X: Any, values: Any) -> Shape:
        return tuple(X.shape[1:])

    def definition(self, X: Any, values: Any) -> Walk:
        return Walk(_times, self.reduce, [(COLUMN, X), (EDGE, values)])

    def gradients(
        self, A: Differentiated, G: Any, result: Any, operands: Sequence[Any], wanted: list[bool]
    ) -> Gradients | None:
        if self.reduce in ("max", "min"):
            return None
        (X, values), weighted, shares = operands, self.weighted, None
        if self.reduce == "mean":  # which is a sum over another matrix
            A, weighted = A.over_row_lengths(weighted and values is None, G), True
            if values is not None:
                shares = A.values(values.shape[0], G)
                shares = shares if values.ndim == 1 else shares[:, None]
        dX = dvalues = None
        if wanted[0]:
            weights = values if shares is None else values * shares
            dX = A.transposed().apply(SpMM(weighted), X.shape[0], G, weights)
        if wanted[1]:
            dots = A.apply(EdgeDot(), values.shape[0], _as_heads(G, values), _as_heads(X, values))
            dvalues = dots if shares is None else dots * shares
        return dX, dvalues

    def saves(self, wanted: list[bool]) -> list[bool]:
        return [wanted[1], True]

    def residual_shape(self, *operands: Any) -> Shape | None:
        """Return the shape of the winning edges' ids, which a maximum or a minimum stores."""
        return self.row_shape(*operands) if self.reduce in ("max", "min") else None


class SpMV(SpMM):
    name, names, ndims = "spmv", ("x", "values"), (1,)
    column_names = ("x",)


def dot(x: Any, y: Any, weight: Any = None) -> Any:
    return _times((x * y).sum(-1), weight)


class _Dots(Operation):
    """Gives each edge the dot product of its ends' features."""

    features, is_per_edge, column_names = 2, True, ("Y",)

    def reads_as_stored(self, given: Any, *operands: Any) -> bool:
        return getattr(given, "format", None) in ("csc", "coo")  # whose order is the edges'


@dataclasses.dataclass
class EdgeDot(_Dots):
    name, names = "edge_dot", ("X", "Y")

    def cache_key(self) -> Hashable:
        return self.name

    def checked(self, A: Any, X: Any, Y: Any) -> Sequence[Any]:
        x, y = as_features(X, "X", A, 0, (2, 3)), as_features(Y, "Y", A, 1, (2, 3))
        check_same_width(x, y)
        return x, y

    def row_shape(self, X: Any, Y: Any) -> Shape:
        return tuple(X.shape[1:-1])

    def definition(self, X: Any, Y: Any) -> Walk:
        return Walk(dot, "edges", [(ROW, X), (COLUMN, Y)])

    def gradients(
        self, A: Differentiated, G: Any, result: Any, operands: Sequence[Any], wanted: list[bool]
    ) -> Gradients:
        X, Y = operands
        return (
            A.apply(SpMM(), X.shape[0], Y, G) if wanted[0] else None,
            A.transposed().apply(SpMM(), Y.shape[0], X, G) if wanted[1] else None,
        )


@dataclasses.dataclass
class SDDMM(_Dots):
    """Samples a dense product at the entries of A. The result has at least 32 bits."""

    name, names, is_sparse = "sddmm", ("X", "Y", "A"), True

    weighted: bool

    def cache_key(self) -> Hashable:
        return (self.name, self.weighted) if type(self.weighted) is bool else None

    def checked(self, A: Any, X: Any, Y: Any) -> Sequence[Any]:
        x, y = as_features(X, "X", A, 0, (2,)), as_features(Y, "Y", A, 1, (2,))
        check_same_width(x, y)
        return x, y, edge_values(A, self.weighted)

    def row_shape(self, X: Any, Y: Any, values: Any) -> Shape:
        return ()

    def definition(self, X: Any, Y: Any, values: Any) -> Walk:
        return Walk(dot, "edges", [(ROW, X), (COLUMN, Y), (EDGE, values)])
