"""Softmax over each row's edges, alone and fused into attention."""

from numpy.typing import ArrayLike

from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot
from fusedmm._core.dense import as_number
from fusedmm._core.threads import thread_limit
from fusedmm._dispatch import execute
from fusedmm._ops.attention import Attention
from fusedmm._ops.softmax import EdgeSoftmax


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
    result: Array = execute(EdgeSoftmax(), A, (scores,), thread_limit(workers), out)
    return result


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
    op = Attention(False, None if scale is None else as_number(scale, "scale"))
    result: Array = execute(op, A, (Q, K, V, None, bias), thread_limit(workers), out)
    return result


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
    op = Attention(True, as_number(negative_slope, "negative_slope"))
    result: Array = execute(op, A, (Q, K, V, att, bias), thread_limit(workers), out)
    return result
