"""Softmax over each row's edges, alone and fused into attention."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from fusedmm._backends.cpu.launch import Extras, Score, launch
from fusedmm._core.aliases import Array, DType, Limit, SciPySparse
from fusedmm._core.conversion import Snapshot, as_sparse
from fusedmm._core.dense import as_dense, as_features, as_number, check_out, heads_of, per_edge
from fusedmm._core.devices import also_on_gpu
from fusedmm._core.dtypes import kernel_dtype, real_dtype
from fusedmm._core.pattern import DOT
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import thread_limit
from fusedmm._kernels import driver


@also_on_gpu
def edge_softmax(
    A: SciPySparse | Snapshot,
    scores: ArrayLike,
    *,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """The softmax of the scores of each row's edges.

    A row whose scores are all ``-inf`` gives 0, and a ``+inf`` or NaN score makes its row NaN.
    Time is O((m + nnz) h).

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
        Every stored entry is an edge. The values are not used.
    scores : array_like, shape (nnz,) or (nnz, h)
        In the order of ``A.data``. Each head is normalised by itself.
    out : ndarray, optional
        Is overwritten and returned. It must have the result's shape and dtype, and overlap no
        input.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray
        In the shape, order and dtype of `scores`. Integers compute as float64.

    See Also
    --------
    attention, additive_attention : Score, normalise and aggregate without storing the weights.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[1.0, 1.0], [0.0, 1.0]])
    >>> fm.edge_softmax(A, np.log([1.0, 3.0, 7.0]))
    array([0.25, 0.75, 1.  ])
    """
    limit = thread_limit(workers)
    sparse = as_sparse(A, limit)
    given = as_scores(scores, sparse)
    dtype = kernel_dtype(("scores", "A"), given.dtype, None)
    if out is None:
        out = driver.empty(given.shape, dtype)
    else:
        check_out(out, given.shape, dtype, sparse, scores=given)
    fill_softmax(sparse, given, out, limit)
    return out


def as_scores(given: object, A: Sparse) -> Array:
    scores = as_dense(given, "scores")
    if scores.ndim not in (1, 2) or scores.shape[0] != A.nnz:
        raise ValueError(
            f"scores has shape {scores.shape}; expected ({A.nnz},) or ({A.nnz}, h), "
            "one for each stored entry of A"
        )
    return scores


def new_notes(A: Sparse, heads: int, element: DType) -> Array:
    """Room for each row's top score and inverse total: see softmax.pxi."""
    return driver.empty((A.shape[0], 2, heads), real_dtype(element))


def fill_softmax(A: Sparse, scores: Array, out: Array, limit: Limit) -> None:
    heads = heads_of(scores)
    extras = Extras(notes=new_notes(A, heads, out.dtype))
    launch("ATTENTION", A, DOT, None, None, scores, heads, out.dtype, None, limit, extras=extras)
    extras.edge_out = out
    launch("SOFTMAX", A, DOT, None, None, scores, heads, out.dtype, None, limit, extras=extras)


@also_on_gpu
def attention(
    A: SciPySparse | Snapshot,
    Q: ArrayLike,
    K: ArrayLike,
    V: ArrayLike,
    *,
    scale: float | None = None,
    bias: ArrayLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Dot-product attention over each row's edges, in one pass.

    For each head, ``Z[i] = Σ_j softmax_j(scale * Q[i] @ K[j] + bias_ij) * V[j]``. No score or
    weight is stored. A row with no edges, or whose scores are all ``-inf``, gives 0. Time is
    O((m + nnz) h (d + dv)).

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
        The mask: every stored entry is an edge, and the values are not used.
    Q : array_like, shape (m, h, d)
        The queries. For one head, `Q`, `K` and `V` may all drop the `h` axis.
    K : array_like, shape (n, h, d)
        The keys.
    V : array_like, shape (n, h, dv)
        The values.
    scale : float, optional
        By default ``d ** -0.5``.
    bias : array_like, shape (nnz,) or (nnz, h), optional
        Added to the scores, in the order of ``A.data``. ``-inf`` leaves an edge out.
    out : ndarray, optional
        Is overwritten and returned. It must have the result's shape and dtype, and overlap no
        input.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray, shape (m, h, dv)
        Its dtype is ``np.result_type`` of the operands. float16 and bfloat16 features keep their
        dtype, whatever that of `bias`.

    See Also
    --------
    additive_attention : The scores of GAT and GATv2.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[1.0, 1.0], [0.0, 0.0]])
    >>> Q, K = np.ones((2, 1)), np.log([[1.0], [3.0]])
    >>> fm.attention(A, Q, K, [[4.0, 0.0], [0.0, 4.0]])
    array([[1., 3.],
           [0., 0.]])
    """
    limit = thread_limit(workers)
    factor = None if scale is None else as_number(scale, "scale")
    return _result(
        checked(as_sparse(A, limit), Score.SCALED_DOT, Q, K, V, None, bias, factor), out, limit
    )


@also_on_gpu
def additive_attention(
    A: SciPySparse | Snapshot,
    Q: ArrayLike,
    K: ArrayLike,
    V: ArrayLike,
    *,
    att: ArrayLike | None = None,
    negative_slope: float = 0.2,
    bias: ArrayLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """The attention of GAT, or with `att` that of GATv2, in one pass.

    For each head, ``Z[i] = Σ_j softmax_j(score_ij + bias_ij) * V[j]``. The score is
    ``leaky_relu(Q[i] + K[j])``, or with `att` it is ``att @ leaky_relu(Q[i] + K[j])``. No score or
    weight is stored. A row with no edges, or whose scores are all ``-inf``, gives 0.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
        The mask: every stored entry is an edge, and the values are not used.
    Q : array_like, shape (m, h), or (m, h, d) with `att`
        The rows' part of the score. For one head, `Q`, `K`, `V` and `att` may all drop the `h`
        axis.
    K : array_like, shape (n, h), or (n, h, d) with `att`
        The neighbours' part of the score.
    V : array_like, shape (n, h, dv)
        The values.
    att : array_like, shape (h, d), optional
        GATv2's attention weights.
    negative_slope : float
        The slope of ``leaky_relu`` below 0.
    bias : array_like, shape (nnz,) or (nnz, h), optional
        Added to the scores, in the order of ``A.data``. ``-inf`` leaves an edge out.
    out : ndarray, optional
        Is overwritten and returned. It must have the result's shape and dtype, and overlap no
        input.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray, shape (m, h, dv)
        Its dtype is ``np.result_type`` of the operands. float16 and bfloat16 features keep their
        dtype, whatever those of `att` and `bias`.

    See Also
    --------
    attention : Dot-product scores.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[1.0, 1.0], [0.0, 1.0]])
    >>> Q, K = np.zeros(2), np.log([1.0, 3.0])
    >>> fm.additive_attention(A, Q, K, [[4.0, 0.0], [0.0, 4.0]])
    array([[1., 3.],
           [0., 4.]])
    """
    limit = thread_limit(workers)
    score = Score.LEAKY_SUM if att is None else Score.LEAKY_DOT
    slope = as_number(negative_slope, "negative_slope")
    return _result(checked(as_sparse(A, limit), score, Q, K, V, att, bias, slope), out, limit)


@dataclasses.dataclass(slots=True)
class Attention:
    """Operands whose shapes agree."""

    A: Sparse
    score: Score
    Q: Array
    K: Array
    V: Array
    att: Array | None
    bias: Array | None
    heads: int
    constant: float  # the scale, or the slope
    dropout: float = 0.0
    seed: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.A.shape[0], *self.V.shape[1:]

    def launch(
        self, kernel: str, A: Sparse, out: Array | None, element: DType, limit: Limit,
        extras: Extras,
    ) -> None:  # fmt: skip
        """Complete `extras` with what every pass needs to score the edges, and run the kernel."""
        x, y = (self.K, self.Q) if extras.is_transposed else (self.Q, self.K)
        extras.score, extras.att = self.score, self.att
        extras.scale = extras.slope = self.constant
        extras.dropout, extras.seed = self.dropout, self.seed
        if x.size == 0:  # an empty sum scores 0
            x, y = np.zeros((len(x), self.heads), element), np.zeros((len(y), self.heads), element)
            extras.score, out = Score.LEAKY_SUM, None
        bias = self.bias
        if bias is not None and bias.ndim == 1 and self.heads > 1:
            bias = np.broadcast_to(bias[:, None], (A.nnz, self.heads))
        launch(kernel, A, DOT, x, y, bias, self.heads, element, out, limit, extras=extras)

    def fill(self, out: Array, limit: Limit, notes: Array | None = None) -> None:
        extras = Extras(y=self.V, out=out, notes=notes)
        self.launch("ATTENTION", self.A, None, out.dtype, limit, extras)


def checked(
    A: Sparse, score: Score, Q: object, K: object, V: object, att: object, bias: object,
    constant: float | None,
) -> Attention:  # fmt: skip
    v = as_features(V, "V", A, 1, (2, 3))
    head_axis = v.shape[1:-1]
    q, k = as_dense(Q, "Q"), as_dense(K, "K")
    width_axis = () if score is Score.LEAKY_SUM else ("d",)
    leading = (A.shape[0], *head_axis)
    if q.shape[: len(leading)] != leading or q.ndim != len(leading) + len(width_axis):
        expected = str((*leading, *width_axis)).replace("'", "")
        raise ValueError(
            f"Q has shape {q.shape}; expected {expected}, as A is {A.shape}, V is {v.shape}"
            + (" and att is None" if score is Score.LEAKY_SUM else "")
        )
    if k.shape != (A.shape[1], *q.shape[1:]):
        raise ValueError(
            f"K has shape {k.shape}; expected {(A.shape[1], *q.shape[1:])}, as A is {A.shape} and "
            f"Q is {q.shape}"
        )
    weights = None if att is None else as_dense(att, "att")
    if weights is not None and weights.shape != q.shape[1:]:
        raise ValueError(
            f"att has shape {weights.shape}; expected {q.shape[1:]}, as Q is {q.shape}"
        )
    heads = head_axis[0] if head_axis else 1
    added = None if bias is None else per_edge(bias, "bias", A, heads)
    if constant is None:
        constant = max(q.shape[-1], 1) ** -0.5
    return Attention(A, score, q, k, v, weights, added, heads, constant)


def _result(call: Attention, out: Array | None, limit: Limit) -> Array:
    operands = {"Q": call.Q, "K": call.K, "V": call.V, "att": call.att, "bias": call.bias}
    dtypes = (None if operand is None else operand.dtype for operand in operands.values())
    dtype = kernel_dtype(tuple(operands), *dtypes, values=2)
    if out is None:
        out = driver.empty(call.shape, dtype)
    else:
        check_out(out, call.shape, dtype, call.A, **operands)
    call.fill(out, limit)
    return out
