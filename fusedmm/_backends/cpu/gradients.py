"""The backward passes that have kernels of their own, on arrays.

Features share one dtype. A pass over the matrix gives what belongs to the rows and the edges, and
one over its transpose what belongs to the columns, so no two threads add into the same place.
Gradients that are not wanted come back as None.
"""

from typing import NamedTuple

import numpy as np

from fusedmm._api.attention import Attention
from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.dense import heads_of
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.pattern import DOT, SPMM_PATTERNS, Pattern, VOp
from fusedmm._core.sparse import Sparse
from fusedmm._kernels import driver
from fusedmm._planning.state import PlanState

from .launch import Extras, Score, launch

_SUM = SPMM_PATTERNS["sum"]


def _new(wanted: bool, shape: tuple[int, ...], dtype: DType) -> Array | None:
    return driver.empty(shape, dtype) if wanted else None


def winner_dtype(element: DType) -> DType:
    return np.dtype(f"i{real_dtype(element).itemsize}")


def extreme_and_winners(
    A: Sparse, pattern: Pattern, X: Array, values: Array | None, limit: Limit
) -> tuple[Array, Array]:
    """spmm's maximum or minimum, and the id of the edge that won each element."""
    shape = (A.shape[0], *X.shape[1:])
    if A.nnz > 2 ** (8 * winner_dtype(X.dtype).itemsize):
        raise ValueError(f"A has {A.nnz} edges; the gradient of max or min needs float64 for that")
    out, winners = driver.empty(shape, X.dtype), driver.empty(shape, winner_dtype(X.dtype))
    if A.nnz == 0:
        winners[...] = 0
    extras = Extras(notes=winners)
    launch("WINNERS", A, pattern, X, X, values, heads_of(values), X.dtype, out, limit, None, extras)
    return out, winners


def extreme_feature_gradient(
    graph: PlanState, G: Array, winners: Array, values: Array | None, limit: Limit
) -> Array:
    T, heads = graph.transposed(), heads_of(values)
    out = driver.empty((T.shape[0], *G.shape[1:]), G.dtype)
    extras = Extras(notes=winners, is_transposed=True)
    launch("WINNERS_GRADIENT", T, _SUM, G, G, values, heads, G.dtype, out, limit, None, extras)
    return out


def extreme_value_gradient(
    A: Sparse, G: Array, winners: Array, X: Array, values: Array, limit: Limit
) -> Array:
    out = driver.empty(values.shape, real_dtype(G.dtype))
    extras = Extras(notes=winners, edge_out=out)
    launch(
        "WINNERS_GRADIENT", A, DOT, G, X, None, heads_of(out), G.dtype, None, limit, None, extras
    )
    return out


class PatternGradients(NamedTuple):
    """Each side's gradient is the sum of its two parts."""

    x_by_score: Array | None
    x_by_vector: Array | None
    y_by_score: Array | None
    y_by_vector: Array | None
    values: Array | None


def pattern_gradients(
    graph: PlanState, pattern: Pattern, G: Array, X: Array, Y: Array, values: Array | None,
    wants_x: bool, wants_y: bool, wants_values: bool, limit: Limit,
) -> PatternGradients:  # fmt: skip
    A, dtype = graph, G.dtype
    found = PatternGradients(
        _new(wants_x, X.shape, dtype),
        _new(wants_x and pattern.vop is not VOp.MUL, X.shape, dtype),
        _new(wants_y, Y.shape, dtype),
        _new(wants_y, Y.shape, dtype),
        _new(wants_values, (A.nnz,), real_dtype(dtype)),
    )
    kernel = "PATTERN_GRADIENT"
    if wants_x or wants_values:
        extras = Extras(x=G, y=Y, out=found.x_by_vector, edge_out=found.values)
        launch(kernel, A, pattern, X, Y, values, 1, dtype, found.x_by_score, limit, None, extras)
    if wants_y:
        T = graph.transposed()
        extras = Extras(x=Y, y=G, out=found.y_by_vector, is_transposed=True)
        launch(kernel, T, pattern, Y, X, values, 1, dtype, found.y_by_score, limit, None, extras)
    return found


def softmax_gradient(A: Sparse, G: Array, weights: Array, limit: Limit) -> Array:
    heads, dtype, kernel = heads_of(weights), weights.dtype, "SOFTMAX_GRADIENT"
    means = driver.empty((A.shape[0], heads), real_dtype(dtype))
    out = driver.empty(weights.shape, dtype)
    launch(kernel, A, DOT, None, None, weights, heads, dtype, means, limit, None, Extras(values=G))
    extras = Extras(values=G, notes=means, edge_out=out)
    launch(kernel, A, DOT, None, None, weights, heads, dtype, None, limit, None, extras)
    return out


class AttentionGradients(NamedTuple):
    """With att, those of Q and K lack that factor. For GAT they are reals, like the bias's."""

    Q: Array | None
    K: Array | None
    V: Array | None
    bias: Array | None  # one for each head


def attention_gradients(
    graph: PlanState, call: Attention, G: Array, Z: Array, notes: Array,
    wants_q: bool, wants_k: bool, wants_v: bool, wants_bias: bool, limit: Limit,
) -> AttentionGradients:  # fmt: skip
    A, dtype, real = call.A, G.dtype, notes.dtype
    score_dtype = real if call.score is Score.LEAKY_SUM else dtype
    found = AttentionGradients(
        _new(wants_q, call.Q.shape, score_dtype),
        _new(wants_k, call.K.shape, score_dtype),
        _new(wants_v, call.V.shape, dtype),
        _new(wants_bias, (A.nnz, call.heads), real),
    )
    full_notes = driver.empty((len(notes), 3, call.heads), real)
    full_notes[:, :2] = notes
    launch("EDGES", _diagonal(len(G)), DOT, G, Z, None, call.heads, dtype, full_notes[:, 2], limit)
    if wants_q or wants_bias:
        extras = Extras(x=G, y=call.V, notes=full_notes, edge_out=found.bias)
        call.launch("ATTENTION_GRADIENT", A, found.Q, dtype, limit, extras)
    if wants_k or wants_v:
        extras = Extras(x=call.V, y=G, notes=full_notes, out=found.V, is_transposed=True)
        call.launch("ATTENTION_GRADIENT", graph.transposed(), found.K, dtype, limit, extras)
    return found


def _diagonal(size: int) -> Sparse:
    places = np.arange(size + 1)
    return Sparse((size, size), size, places, places[:-1], places[:-1])


def sum_of_products(X: Array, Y: Array, limit: Limit) -> Array:
    """(X * Y).sum(0), without the product."""
    size, width = len(X), int(np.prod(X.shape[1:]))
    places = np.arange(size)
    one_row = Sparse((1, size), size, np.array([0, size]), places, places)
    out = np.empty((1, *X.shape[1:]), X.dtype)
    launch("ROWS", one_row, _SUM, X, X, Y.reshape(size, width), width, X.dtype, out, limit)
    return out.reshape(X.shape[1:])
