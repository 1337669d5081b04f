"""A launcher for each prebuilt forward kernel. Its outputs must have plain rows."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit, Sampled
from fusedmm._core.conversion import as_sparse, transpose_of_csc
from fusedmm._core.dense import heads_of
from fusedmm._core.dtypes import name_of, real_dtype
from fusedmm._core.pattern import SPMM_PATTERNS, Pattern
from fusedmm._core.sparse import Sparse, with_entries_of
from fusedmm._core.stored import Stored
from fusedmm._ir.expression import Kind
from fusedmm._ir.interpreter import widened
from fusedmm._kernels import Kernel, driver
from fusedmm._ops.attention import Attention
from fusedmm._ops.operation import Job, Operation
from fusedmm._ops.products import SDDMM, EdgeDot, SpMM, SpMV
from fusedmm._ops.softmax import EdgeSoftmax, SoftmaxGradient
from fusedmm._ops.stages import FusedMM
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import Work
from fusedmm._planning.structure import Format

from .aggregation import Recorder, reading, rows
from .arrays import check_ids_fit, plain_each, plain_rows, readable
from .candidates import CPU
from .edge_lists import edge_list_dots, suits_edge_list
from .launch import Extras, Launch, Score
from .products import multiply

_FEW_EDGES = 2**14  # whose indices sddmm may as well copy after the kernel


def _format(
    A: Sparse, launch: Launch, family: str, limit: Limit, *gathered: Array
) -> Format | None:
    if not isinstance(A, PlanState) or launch.widens or launch.is_idle(A):
        return None
    width = sum(array.size // len(array) for array in gathered)
    return A.format_for(CPU, Work(family, width, name_of(launch.element)), limit)


def dots(
    A: Sparse,
    X: Array,
    Y: Array,
    values: Array | None,
    element: DType,
    out: Array,
    limit: Limit,
    indices_copy: Array | None = None,
    executable: Recorder = None,
) -> None:
    """Set ``out[e]`` to each head's dot product of edge e's ends, times the edge's value."""
    launch = reading("EDGES", A, element, X, Y, True, limit)
    launch.values, launch.out, launch.heads = readable(values), out, heads_of(out)
    if sparse_format := _format(A, launch, "dots", limit, Y):
        for piece, part in launch.pieces(sparse_format):
            piece.run_part(part, sparse_format, limit)
        if indices_copy is not None:
            indices_copy[...] = A.indices
    else:
        launch.indices_copy, launch.executable = indices_copy, executable
        launch.run(A, limit)


def _dots_as_stored(job: Job, values: Array | None, out: Array, limit: Limit) -> None:
    """Compute `dots` on a CSC or COO matrix, without converting it where that is faster."""
    source, (X, Y), element = job.A.source, job.operands[:2], job.element
    with contextlib.suppress(ValueError):  # the conversion below names the broken index rightly
        if source.format == "csc":
            return dots(transpose_of_csc(source), Y, X, values, element, out, limit)
        if suits_edge_list(job.A, X, out):
            return edge_list_dots(source.row, source.col, X, Y, values, element, out, limit)
    return dots(as_sparse(source, limit), X, Y, values, element, out, limit)


def winners(
    A: Sparse,
    pattern: Pattern,
    X: Array,
    values: Array | None,
    out: Array,
    won: Array,
    limit: Limit,
) -> None:
    """Compute spmm's maximum or minimum, with the id of the edge that won each element."""
    check_ids_fit(A, won.dtype)
    if A.nnz == 0:
        won[...] = 0
    launch = Launch("WINNERS", out.dtype, y=plain_rows(X, out.dtype), out=out, pattern=pattern)
    launch.values, launch.heads = readable(values), heads_of(values)
    launch.extras = Extras(winners=won)
    launch.run(A, limit)


def scoring(
    kernel: Kernel, job: Job, x: Array, y: Array, out: Array | None, extras: Extras
) -> Launch:
    """Complete `extras` with what every pass of attention needs to score the edges."""
    op, element, (Q, _, V, att, bias, seed, _) = cast(Attention, job.op), job.element, job.operands
    heads = math.prod(V.shape[1:-1])
    extras.score = Score.LEAKY_SUM if op.is_additive else Score.SCALED_DOT
    extras.scale = extras.slope = op.constant_for(Q)
    if att is not None:
        extras.score = Score.LEAKY_DOT
        extras.att = np.array(widened(att, Kind.REAL, real_dtype(element)), order="C")
    if seed is not None:
        extras.dropout, extras.seed = op.dropout, int(seed)
    if x.size == 0:  # an empty sum scores 0
        x, y = np.zeros((len(x), heads), element), np.zeros((len(y), heads), element)
        extras.score, out = Score.LEAKY_SUM, None
    if bias is not None and bias.ndim == 1 and heads > 1:
        bias = np.broadcast_to(bias[:, None], (job.A.nnz, heads))
    bias = readable(bias)
    return Launch(kernel, element, x=x, y=y, values=bias, out=out, heads=heads, extras=extras)


def _attention(job: Job, out: Array, statistics: Array | None, limit: Limit, _: Recorder) -> None:
    A, (q, k, v) = job.A, plain_each(job.element, *job.operands[:3])
    extras = Extras(y=v, out=out, statistics=statistics)
    launch = scoring("ATTENTION", job, q, k, None, extras)
    assert launch.y is not None
    if statistics is not None and launch.is_idle(A):
        statistics[...] = 0
    gathered = (v,) if launch.y is v else (launch.y, v)
    if sparse_format := _format(A, launch, "attention", limit, *gathered):
        if statistics is None and len(sparse_format.parts) > 1:  # by which the parts are merged
            extras.statistics = driver.empty((A.shape[0], 2, launch.heads), job.element)
        for piece, part in launch.pieces(sparse_format):
            piece.run_part(part, sparse_format, limit)
    else:
        launch.run(A, limit)


def _edge_softmax(job: Job, out: Array, residual: None, limit: Limit, _: Recorder) -> None:
    scores, heads = readable(job.operands[0]), heads_of(out)
    extras = Extras(statistics=driver.empty((job.A.shape[0], 2, heads), real_dtype(out.dtype)))
    Launch("ATTENTION", out.dtype, values=scores, heads=heads, extras=extras).run(job.A, limit)
    extras.edge_out = out
    Launch("SOFTMAX", out.dtype, values=scores, heads=heads, extras=extras).run(job.A, limit)


def _softmax_gradient(job: Job, out: Array, residual: None, limit: Limit, _: Recorder) -> None:
    (G, weights), heads = map(readable, job.operands), heads_of(out)
    means = driver.empty((job.A.shape[0], heads), real_dtype(out.dtype))
    launch = Launch("SOFTMAX_GRADIENT", out.dtype, values=weights, out=means, heads=heads)
    launch.extras = Extras(values=G)
    launch.run(job.A, limit)
    launch.out, launch.extras = None, Extras(values=G, means=means, edge_out=out)
    launch.run(job.A, limit)


def _spmm(job: Job, out: Array, won: Array | None, limit: Limit, executable: Recorder) -> None:
    A, pattern, (X, values) = job.A, cast(SpMM, job.op).stages, job.operands
    if won is not None:
        winners(A, pattern, X, values, out, won, limit)
    elif values is A.data and pattern is SPMM_PATTERNS["sum"]:
        multiply(A, X, out, limit, executable)
    else:
        rows(A, pattern, None, X, values, out, limit, executable)


def _fusedmm(job: Job, out: Array, residual: None, limit: Limit, executable: Recorder) -> None:
    X, Y, values = job.operands
    rows(job.A, cast(FusedMM, job.op).pattern, X, Y, values, out, limit, executable)


def _edge_dot(job: Job, out: Array, residual: None, limit: Limit, executable: Recorder) -> None:
    X, Y = job.operands
    if isinstance(job.A, Stored):
        _dots_as_stored(job, None, out, limit)
    else:
        dots(job.A, X, Y, None, job.element, out, limit, None, executable)


def _dots_in_edge_order(job: Job, out: Array, limit: Limit) -> None:
    """Compute sddmm's values on a matrix that has been sorted into CSR."""
    A, (X, Y, values) = job.A, job.operands
    if (
        isinstance(A, PlanState)
        and suits_edge_list(A, X, out)
        and not A.format_for(CPU, Work("dots", X.shape[1], name_of(job.element)), limit)
    ):
        edge_list_dots(*A.shared_coordinates(), X, Y, values, job.element, out, limit)
    elif values is not None and values.dtype == out.dtype:
        # The values lie in the result's order, whereas the kernel would have to gather them.
        dots(A, X, Y, None, job.element, out, limit)
        with np.errstate(all="ignore"):
            out *= values
    else:
        dots(A, X, Y, values, job.element, out, limit)


def sddmm(job: Job, limit: Limit, executable: Recorder) -> Sampled:
    A: Sparse | Stored = job.A
    (X, Y, values), data = job.operands, driver.empty(job.shape, real_dtype(job.element))
    if isinstance(A, Stored):
        _dots_as_stored(job, values, data, limit)
        return with_entries_of(A.source, data, limit)
    if A.edge_ids is not None:
        _dots_in_edge_order(job, data, limit)
        return A.reordered_like(data, limit)
    indices = driver.empty(job.shape, A.indices.dtype)
    recorder = executable if A.nnz <= _FEW_EDGES else None
    dots(A, X, Y, values, job.element, data, limit, indices, recorder)
    return A.csr_like(data, indices)


# Each fills the result, and the residual if there is one.
KERNELS: dict[type[Operation], Callable[[Job, Array, Any, Limit, Recorder], None]] = {
    SpMM: _spmm,
    SpMV: _spmm,
    FusedMM: _fusedmm,
    EdgeDot: _edge_dot,
    EdgeSoftmax: _edge_softmax,
    SoftmaxGradient: _softmax_gradient,
    Attention: _attention,
}
# The operations whose calls can be one launch, which an executable can record.
ONE_LAUNCH = {SpMM, SpMV, FusedMM, EdgeDot, SDDMM}
