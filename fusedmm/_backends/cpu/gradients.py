"""A launcher for each prebuilt backward kernel.

A pass over the matrix gives what belongs to the rows and the edges, and one over its transpose what
belongs to the columns, so no two threads add into the same place.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from fusedmm._core.aliases import Allocator, Array, DType, Limit
from fusedmm._core.dense import heads_of
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.pattern import NAMED_PATTERNS, SPMM_PATTERNS, VOp
from fusedmm._core.sparse import Sparse
from fusedmm._ir.expression import Kind
from fusedmm._ir.interpreter import widened
from fusedmm._kernels import driver
from fusedmm._ops.attention import Attention
from fusedmm._ops.operation import Gradients, Job, Operation
from fusedmm._ops.products import SpMM
from fusedmm._ops.stages import FusedMM

from .aggregation import rows
from .arrays import plain_each, plain_rows, readable
from .forward import dots, scoring
from .launch import Extras, Launch


class Backward(NamedTuple):
    """`handed` gives an array to the caller's library, which does the last steps on all threads."""

    job: Job
    G: Array
    result: Any
    residual: Any
    wanted: list[bool]
    limit: Limit
    empty: Allocator
    handed: Callable[[Array], Any]

    def new(self, is_wanted: bool, like: Any, dtype: DType | None = None) -> Array | None:
        return self.empty(like.shape, dtype or self.job.element) if is_wanted else None

    def given(self, array: Array | None) -> Any:
        return None if array is None else self.handed(array)


def _extreme(call: Backward) -> Gradients:
    """Of spmm's maximum or minimum."""
    A, element, (X, values) = call.job.A, call.job.element, call.job.operands
    G, heads = plain_rows(call.G, element), heads_of(values)
    dX, dvalues = call.new(call.wanted[0], X), call.new(call.wanted[1], values, real_dtype(element))
    if dX is not None:
        extras, weights = Extras(winners=call.residual, is_transposed=True), readable(values)
        launch = Launch("WINNERS_GRADIENT", element, y=G, values=weights, out=dX, heads=heads)
        launch.pattern, launch.extras = SPMM_PATTERNS["sum"], extras
        launch.run(A.transposed(), call.limit)
    if dvalues is not None:
        extras, y = Extras(winners=call.residual, edge_out=dvalues), plain_rows(X, element)
        launch = Launch("WINNERS_GRADIENT", element, x=G, y=y, heads=heads, extras=extras)
        launch.run(A, call.limit)
    return call.given(dX), call.given(dvalues)


def _named_pattern(call: Backward) -> Gradients | None:
    """Each side's gradient has a part by the score, and a part by the vector."""
    job, pattern = call.job, cast(FusedMM, call.job.op).pattern
    if not pattern.reads_x or pattern not in NAMED_PATTERNS.values():
        return None
    (wants_x, wants_y, wants_values), element = call.wanted, job.element
    (G, X, Y), values = plain_each(element, call.G, *job.operands[:2]), readable(job.operands[2])
    dX = call.new(wants_x, X), call.new(wants_x and pattern.vop is not VOp.MUL, X)
    dY = call.new(wants_y, Y), call.new(wants_y, Y)
    dvalues = call.new(wants_values, values, real_dtype(element))
    side = functools.partial(Launch, "PATTERN_GRADIENT", element, values=values, pattern=pattern)
    if wants_x or wants_values:
        extras = Extras(x=G, y=Y, out=dX[1], edge_out=dvalues)
        side(x=X, y=Y, out=dX[0], extras=extras).run(job.A, call.limit)
    if wants_y:
        extras = Extras(x=Y, y=G, out=dY[1], is_transposed=True)
        side(x=Y, y=X, out=dY[0], extras=extras).run(job.A.transposed(), call.limit)
    sums = [call.given(dX[0]), call.given(dY[0])]
    for k, (_, by_vector) in enumerate((dX, dY)):
        if by_vector is not None:
            sums[k] += call.handed(by_vector)
    return *sums, call.given(dvalues)


def _diagonal(size: int) -> Sparse:
    places = np.arange(size + 1)
    return Sparse((size, size), size, places, places[:-1], places[:-1])


def _sum_of_products(X: Array, Y: Array, limit: Limit) -> Array:
    """(X * Y).sum(0) as reals, without the product."""
    size, places = len(X), np.arange(len(X))
    one_row = Sparse((1, size), size, np.array([0, size]), places, places)
    out, weights = np.empty((1, *X.shape[1:]), X.dtype), Y.reshape(size, math.prod(X.shape[1:]))
    rows(one_row, SPMM_PATTERNS["sum"], None, X, weights, out, limit)
    return widened(out[0], Kind.REAL, real_dtype(X.dtype))


def _attention(call: Backward) -> Gradients:
    job, limit = call.job, call.limit
    wants_q, wants_k, wants_v, wants_att, wants_bias = call.wanted[:5]
    A, element, real, (att, bias) = job.A, job.element, real_dtype(job.element), job.operands[3:5]
    G, Q, K, V = plain_each(element, call.G, *job.operands[:3])
    heads, is_gat = math.prod(V.shape[1:-1]), cast(Attention, job.op).is_additive and att is None
    dQ, dK = (
        call.new(wants or wants_att, like, real if is_gat else element)
        for wants, like in ((wants_q, Q), (wants_k, K))
    )
    dV, dbias = call.new(wants_v, V), call.empty((A.nnz, heads), real) if wants_bias else None
    statistics = driver.empty((len(G), 3, heads), real)  # the third is the mean gradient
    statistics[:, :2] = call.residual.reshape(len(G), 2, heads)
    dots(_diagonal(len(G)), G, call.result, None, element, statistics[:, 2], limit)
    if dQ is not None or wants_bias:
        extras = Extras(x=G, y=V, statistics=statistics, edge_out=dbias)
        scoring("ATTENTION_GRADIENT", job, Q, K, dQ, extras).run(A, limit)
    if dK is not None or wants_v:
        extras = Extras(x=V, y=G, statistics=statistics, out=dV, is_transposed=True)
        scoring("ATTENTION_GRADIENT", job, K, Q, dK, extras).run(A.transposed(), limit)
    datt = None
    if wants_att and dQ is not None and dK is not None:
        # leaky_relu(u) is u times its own derivative, so the sum over edges splits into two.
        datt = _sum_of_products(Q, dQ, limit) + _sum_of_products(K, dK, limit)
    found = [call.given(each) for each in (dQ, dK, dV, datt, dbias)]
    for k in (0, 1):
        if att is not None and found[k] is not None:  # the kernels leave out that factor
            found[k] *= call.handed(att)
    if wants_bias and bias.ndim == 1:
        found[4] = found[4].sum(1)
    return *found, None, None


# One that returns None leaves the call to the operation's reference definition.
GRADIENTS: dict[type[Operation], Callable[[Backward], Gradients | None]] = {
    SpMM: _extreme,
    FusedMM: _named_pattern,
    Attention: _attention,
}
