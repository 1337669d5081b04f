"""Random operands, and the float64 result that a candidate is held to, row by row."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fusedmm._api.aggregation import fusedmm
from fusedmm._api.edge_functions import aggregate, cols, edges, rows
from fusedmm._api.spgemm import spgemm
from fusedmm._backends.cpu.written import product_pattern
from fusedmm._core.aliases import Array
from fusedmm._core.pattern import SPMM_PATTERNS, AOp, Pattern, SOp
from fusedmm._ops.stages import MESSAGE, SCALAR, VECTOR, reduced

from .contract import Case

_SPECIAL = (np.inf, -np.inf, np.nan, 0.0)
_SATURATING = (SOp.SIGMOID, SOp.ONE_MINUS_SIGMOID, SOp.TANH)


class Operands(NamedTuple):
    """The operands of one call, with values in CSR's order.

    In a sparse product, X and Y are B's values.
    """

    values: Array
    X: Array
    Y: Array


def _finite(size: Any) -> Any:
    return np.where(size < np.inf, size, 0)


def _rounding_of_edge(pattern: Pattern, x: Any, y: Any, weight: Any) -> Any:
    """Return the message's size, plus what the scalar function makes of the score's rounding."""
    t, scalar = VECTOR[pattern.vop](x, y), SCALAR[pattern.sop]
    reduce = functools.partial(reduced, pattern.rop)
    s, terms = reduce(t, x), t.size // reduce(t, x).size
    shifted = scalar(s + 1e-9 * reduce(abs(t), abs(x)))
    h = abs(scalar(s)) + _finite(abs(shifted - scalar(s))) * (1e9 * terms**0.5 / 2)
    return _finite(abs(weight) * MESSAGE[pattern.mop](h, abs(t), abs(y)))


class Judge:
    """Draws operands for a case, and checks a candidate's results on them."""

    def __init__(self, case: Case) -> None:
        self.case, self.rng = case, np.random.default_rng()
        self.A, self.pattern = case.A, case.problem.pattern
        self.shape: tuple[int, ...] = self.A.shape[0], case.problem.width
        if case.B is not None:
            self.C = product_pattern(self.A, case.B)
            self.shape = (self.C.nnz,)

    def _draw(self, *shape: int, scale: float = 1.0, is_special: bool = False) -> Array:
        drawn: Array = (self.rng.standard_normal(shape) * scale).astype(self.case.dtype)
        if is_special:  # in few enough rows that most of the result stays finite
            count = max(min(len(drawn) * self.A.shape[0] // (16 * self.A.nnz), len(drawn) // 16), 4)
            drawn.flat[self.rng.integers(0, drawn.size, count)] = np.resize(_SPECIAL, count)
            drawn.flat[[0, -1]] = self.rng.choice(_SPECIAL[:3], 2)  # where padding tends to point
        return drawn

    def values(self, is_special: bool = False) -> Array:
        if not self.case.problem.is_weighted:
            return np.ones(self.A.nnz, self.case.dtype)
        drawn = self._draw(self.A.nnz, is_special=is_special)
        drawn[self.rng.random(len(drawn)) < (0.1 if is_special else 0)] = 0
        return drawn

    def operands(self, values: Array, is_special: bool = False, is_large: bool = False) -> Operands:
        if self.case.other is not None:
            b = self._draw(self.case.other.nnz, is_special=is_special)
            return Operands(values, b, b)
        width = self.case.problem.width
        scale = 8 * width**-0.25 if is_large else width**-0.5
        X, Y = (self._draw(n, width, scale=scale, is_special=is_special) for n in self.A.shape)
        return Operands(values, X, Y)

    def _coincident(self, operands: Operands) -> Operands:
        """Move some rows onto their first neighbour, and some of those onto the origin."""
        some = np.flatnonzero(np.diff(self.A.indptr))[::4]
        neighbours = self.A.indices[self.A.indptr[some]]
        operands.Y[neighbours[::2]] = 0
        operands.X[some] = operands.Y[neighbours]
        return operands

    def _scaled(self, values: Array, by_values: Any, by_features: Any) -> Operands:
        """Draw operands, and scale them by powers of two.

        Each exponent is a number, or a range from which one is drawn for each value or vertex.
        """

        def scale(array: Array, powers: Any) -> Array:
            shape = len(array), *[1] * (array.ndim - 1)
            drawn = (
                powers
                if isinstance(powers, int)
                else self.rng.integers(powers[0], powers[1], shape)
            )
            scaled: Array = np.ldexp(array, drawn).astype(array.dtype)
            return scaled

        operands = self.operands(values)
        if self.case.problem.is_weighted and by_values:
            values = scale(values, by_values)
        Y = scale(operands.Y, by_features)
        return Operands(
            values, Y if operands.X is operands.Y else scale(operands.X, by_features), Y
        )

    def _magnitudes(self, values: Array) -> Iterator[tuple[str, Operands]]:
        """Yield operands that are as huge or as tiny as still leaves room for a sum.

        A scalar function narrows the range that features can take.
        """
        pattern, far = self.pattern, int(np.finfo(self.case.dtype).maxexp) * 5 // 8
        low, high = -far, far
        if pattern is not None and pattern != SPMM_PATTERNS[pattern.aop.value]:
            far, low, high = (
                far // 2,
                -far // 8,
                0 if pattern.sop in (*_SATURATING, SOp.EXP) else 10,
            )
        for by_values, by_features, kind in (
            (0, high, "huge features"),
            (0, low, "tiny features"),
            (far, 0, "huge values"),
            (-far, 0, "tiny values"),
            ((-far // 2, far // 2), (low // 2, high // 2 + 1), "mixed magnitudes"),
        ):
            if by_features or self.case.problem.is_weighted:
                yield f"With {kind}", self._scaled(values, by_values, by_features)

    def hard_cases(self, values: Array) -> Iterator[tuple[str, Operands]]:
        """Yield the operands that kernels tend to get wrong, each with its description."""
        if self.pattern is not None and self.pattern.reads_x:
            yield "With coincident points", self._coincident(self.operands(values))
        if self.pattern is not None and self.pattern.sop in _SATURATING:
            yield "On large features", self.operands(values, is_large=True)
        yield "With infinities and NaN in the operands", self.operands(values, is_special=True)
        if self.case.problem.is_weighted:
            special = self.operands(self.values(is_special=True), is_special=True)
            yield "With zeros, infinities and NaN in A's values too", special
            for value in (1, values[0]):  # which invite a shortcut in convert
                yield "With all of A's values equal", self.operands(np.full_like(values, value))
        yield from self._magnitudes(values)

    def _matrix(self, values: Array, is_other: bool = False) -> scipy.sparse.csr_array:
        M = self.case.B if self.case.B and is_other else self.A
        return M.csr_like(values, M.indices)

    def in_pattern(self, product: scipy.sparse.csr_array) -> Array:
        """Return a sorted product's values at every position of the result, the zeros too."""
        positions, stored = (
            np.repeat(np.arange(M.shape[0]), np.diff(M.indptr)) * M.shape[1] + M.indices
            for M in (self.C, product)
        )
        values = np.zeros(self.C.nnz, product.dtype)
        values[np.searchsorted(positions, stored)] = product.data
        return values

    def _result(self, operands: Operands) -> Array:
        A = self._matrix(operands.values)
        if self.pattern is None:
            return self.in_pattern(spgemm(A, self._matrix(operands.Y, True), sort_indices=True))
        return fusedmm(A, operands.X, operands.Y, self.pattern)

    def _rounding(self, operands: Operands, expected: Array) -> Array:
        """Bound the rounding error of the terms, of a long sum and of the scores, in epsilons."""
        lengths = np.diff(self.A.indptr)
        if self.pattern is None:
            terms = self._result(Operands(*map(abs, operands)))
            terms += np.repeat(lengths, np.diff(self.C.indptr)) ** 0.5 * abs(expected)
            return 8 * terms
        terms = aggregate(
            self._matrix(operands.values),
            functools.partial(_rounding_of_edge, self.pattern),
            rows(operands.X),
            cols(operands.Y),
            edges(operands.values),
            reduce=AOp.MAX if self.pattern.aop is AOp.MIN else self.pattern.aop,
        )
        bound = 8 * (terms + lengths[:, None] ** 0.5 * abs(expected))
        highest: Array = np.max(bound, axis=1, keepdims=True, where=np.isfinite(bound), initial=0)
        return highest

    def check(self, operands: Operands, actual: Array, occasion: str) -> None:
        """Raise `ArithmeticError`, naming the first wrong row, unless `actual` is right."""
        exact, limits = (
            Operands(*(array.astype(np.float64) for array in operands)),
            np.finfo(actual.dtype),
        )
        with np.errstate(all="ignore"):
            expected = self._result(exact)
            tolerance = self._rounding(exact, expected) * limits.eps + 1e8 * limits.tiny
            is_right = np.where(
                np.isfinite(expected),
                abs(actual - expected) <= tolerance,
                (actual == expected) | (np.isnan(actual) & np.isnan(expected)),
            )
        if is_right.all():
            return
        first = int(is_right.argmin())
        if self.pattern is None:
            row, place = int(np.searchsorted(self.C.indptr, first, "right")) - 1, f"Z[{first}]"
        else:
            row, column = divmod(first, self.shape[1])
            place = f"feature {column}"
        length = self.A.indptr[row + 1] - self.A.indptr[row]
        hint = ""
        if np.isnan(actual.flat[first]):
            hint = " Z starts as NaN, so it may not have been written."
        raise ArithmeticError(
            f"{occasion}, row {row} of {self.A.shape[0]} is the first wrong one. It has {length} "
            f"edges, and {place} is {actual.flat[first]:.9g} instead of {expected.flat[first]:.9g}."
            f" {1 - is_right.mean():.2%} of Z is wrong.{hint}"
        )
