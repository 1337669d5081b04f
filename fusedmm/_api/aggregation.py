"""The kernels that give one result per row: spmm, spmv and fusedmm."""

import math

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from fusedmm._backends.cpu.launch import launch
from fusedmm._core.aliases import Array, Limit, SciPySparse
from fusedmm._core.conversion import Snapshot, as_sparse
from fusedmm._core.dense import as_features, check_out, check_same_width, edge_values, heads_of
from fusedmm._core.devices import also_on_gpu
from fusedmm._core.dtypes import has_kernel, kernel_dtype, result_dtype
from fusedmm._core.pattern import SPMM_PATTERNS, AOp, Pattern, as_pattern, spmm_pattern
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import thread_limit
from fusedmm._kernels import driver, kernels_for
from fusedmm._planning.state import PlanState

_SUM = SPMM_PATTERNS["sum"]
_CSR_TYPES = (scipy.sparse.csr_array, scipy.sparse.csr_matrix)


@also_on_gpu
def spmm(
    A: SciPySparse | Snapshot,
    X: ArrayLike,
    *,
    reduce: str | AOp = "sum",
    weighted: bool = True,
    values: ArrayLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Aggregate each row's neighbours: ``Z[i] = reduce_j a_ij * X[j]``.

    With the defaults this is ``A @ X``. Time is O((m + nnz) d).

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
        Every stored entry is an edge, explicit zeros and duplicates too.
    X : array_like, shape (n,), (n, d) or (n, h, d)
        The neighbours' features.
    reduce : {"sum", "mean", "max", "min"}
        ``"mean"`` divides by the row's count of edges. A row with no edges gives 0.
    weighted : bool
        If False, only the structure of `A` is used.
    values : array_like, shape (nnz,) or (nnz, X.shape[1]), optional
        Replaces the stored values, in the order of ``A.data``. A second axis gives one value per
        head of a 3-D `X`, or per feature of a 2-D `X`.
    out : ndarray, optional
        Is overwritten and returned. It must have the result's shape and dtype, and overlap no
        input.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray, shape (m,), (m, d) or (m, h, d)
        Its dtype is ``np.result_type`` of `X` and the values, so a float64 `A` widens float32
        features. float16 and bfloat16 features keep their dtype.

    See Also
    --------
    fusedmm.fusedmm : Aggregate a function of both ends of each edge.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[0.0, 2.0, 1.0], [0.0, 0.0, 0.0]])
    >>> X = np.array([[9.0, 9.0], [1.0, 4.0], [5.0, 3.0]])
    >>> fm.spmm(A, X)
    array([[ 7., 11.],
           [ 0.,  0.]])
    >>> fm.spmm(A, X, reduce="max", weighted=False)
    array([[5., 4.],
           [0., 0.]])
    """
    pattern = spmm_pattern(reduce)
    limit = thread_limit(workers)
    is_product = pattern is _SUM and weighted is True and values is None and out is None
    if is_product and (product := by_shortcut(A, X, limit)) is not None:
        return product
    sparse = as_sparse(A, limit)
    x = as_features(X, "X", sparse, 1, (1, 2, 3))
    weights = edge_values(sparse, weighted, values, x.shape[1] if x.ndim > 1 else None)
    return _aggregated(sparse, x, "X", pattern, weights, values, out, limit)


@also_on_gpu
def spmv(
    A: SciPySparse | Snapshot,
    x: ArrayLike,
    *,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """The product ``A @ x`` with a vector.

    Time is O(m + nnz). For many products with one matrix, pass a `plan`.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
    x : array_like, shape (n,)
    out, workers
        As for `spmm`.

    Returns
    -------
    ndarray, shape (m,)
        With the dtype that `spmm` would give.

    Examples
    --------
    >>> import scipy.sparse as sp, fusedmm as fm
    >>> fm.spmv(sp.csr_array([[0.0, 2.0], [1.0, 3.0]]), [1.0, 10.0])
    array([20., 31.])
    """
    limit = thread_limit(workers)
    is_vector = type(x) is np.ndarray and x.ndim == 1
    if is_vector and out is None and (product := by_shortcut(A, x, limit)) is not None:
        return product
    sparse = as_sparse(A, limit)
    vector = as_features(x, "x", sparse, 1, (1,))
    return _aggregated(sparse, vector, "x", _SUM, sparse.data, None, out, limit)


def by_shortcut(A: object, X: object, limit: Limit) -> Array | None:
    """``A @ X`` if the driver can take the operands as they are: see shortcuts.pxi."""
    if type(A) in _CSR_TYPES:
        return driver.csr_product(A, X, kernels_for, limit)
    if isinstance(A, Snapshot) and isinstance(state := as_sparse(A), PlanState):
        return state.repeats(X, limit)
    return None


def _aggregated(
    A: Sparse, x: Array, name: str, pattern: Pattern, weights: Array | None, values: object,
    out: Array | None, limit: Limit,
) -> Array:  # fmt: skip
    shape = (A.shape[0], *x.shape[1:])
    dtype = result_dtype((x.dtype,), A.data.dtype)
    is_plain = values is None and weights is not None and pattern.aop is AOp.SUM
    if not is_plain:
        names = (name, "A" if values is None else "values")
        dtype = kernel_dtype(names, x.dtype, None if weights is None else weights.dtype)
    if out is None:
        out = driver.empty(shape, dtype)
    else:
        check_out(out, shape, dtype, A, **{name: x}, values=None if values is None else weights)
    if not has_kernel(dtype):
        return _product_by_scipy(A, x, out)
    launch("ROWS", A, pattern, x, x, weights, heads_of(weights), dtype, out, limit)
    return out


def _product_by_scipy(A: Sparse, X: Array, out: Array) -> Array:
    A.check()
    flat = X.reshape(len(X), math.prod(X.shape[1:])).astype(out.dtype, copy=False)
    out[...] = (A.tocsr(out.dtype) @ flat).reshape(out.shape)
    return out


@also_on_gpu
def fusedmm(
    A: SciPySparse | Snapshot,
    X: ArrayLike | None,
    Y: ArrayLike,
    pattern: Pattern | str,
    *,
    weighted: bool = True,
    values: ArrayLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Compute a message on each edge and aggregate it, without storing the messages.

    For each edge, the five stages of `pattern` turn ``X[i]`` and ``Y[j]`` into a message, which
    is multiplied by ``a_ij`` and aggregated into row ``i``. Time is O((m + nnz) d).

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
        Every stored entry is an edge, explicit zeros and duplicates too.
    X : array_like, shape (m, d), or None
        The rows' features. It may be None if no stage reads it.
    Y : array_like, shape (n, d)
        The neighbours' features.
    pattern : Pattern or str
        The stages, or one of the names ``"sigmoid"``, ``"one_minus_sigmoid"``, ``"student_t"``,
        ``"fr"``, ``"linlog"``, ``"forceatlas"`` and ``"gcn"``.
    weighted : bool
        If False, only the structure of `A` is used.
    values : array_like, shape (nnz,), optional
        Replaces the stored values, in the order of ``A.data``.
    out : ndarray, optional
        Is overwritten and returned. It must have the result's shape and dtype, and overlap no
        input.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray, shape (m, d)
        Its dtype is ``np.result_type`` of the operands that are read. float16 and bfloat16
        features keep their dtype, and integers compute as float64.

    Examples
    --------
    Two joined points attract each other:

    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[0.0, 1.0], [1.0, 0.0]])
    >>> Z = np.array([[0.0, 0.0], [1.0, 1.0]])
    >>> fm.fusedmm(A, Z, Z, "fr")
    array([[ 1.5,  1.5],
           [-1.5, -1.5]])
    """
    stages = as_pattern(pattern)
    limit = thread_limit(workers)
    sparse = as_sparse(A, limit)
    y = as_features(Y, "Y", sparse, 1, (2,))
    x = None
    if X is not None or stages.reads_x:
        x = as_features(X, "X", sparse, 0, (2,))
        check_same_width(x, y)
    weights = edge_values(sparse, weighted, values)
    shape = (sparse.shape[0], y.shape[1])

    read_x = x if x is not None and stages.reads_x else y
    read_y = y if stages.reads_y else read_x
    dtype = kernel_dtype(
        ("X", "Y", "A" if values is None else "values"),
        read_x.dtype if stages.reads_x else None,
        read_y.dtype,
        None if weights is None else weights.dtype,
    )
    if out is None:
        out = driver.empty(shape, dtype)
    else:
        check_out(out, shape, dtype, sparse, X=x, Y=y, values=None if values is None else weights)
    launch("ROWS", sparse, stages, read_x, read_y, weights, 1, dtype, out, limit)
    return out
