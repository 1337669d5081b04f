"""The kernels that give one result per edge: edge_dot and sddmm."""

from numpy.typing import ArrayLike

from fusedmm._backends.cpu.launch import launch
from fusedmm._core.aliases import Array, Sampled, SciPySparse
from fusedmm._core.conversion import Snapshot, as_sparse
from fusedmm._core.dense import as_features, check_out, check_same_width, edge_values
from fusedmm._core.devices import also_on_gpu
from fusedmm._core.dtypes import kernel_dtype, real_dtype
from fusedmm._core.pattern import DOT
from fusedmm._core.threads import thread_limit
from fusedmm._kernels import driver


@also_on_gpu
def edge_dot(
    A: SciPySparse | Snapshot,
    X: ArrayLike,
    Y: ArrayLike,
    *,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """The dot product ``X[i] @ Y[j]`` of each edge's two ends, as a dense array.

    The values of `A` are not used. Time is O(m + nnz d).

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
        Every stored entry is an edge, explicit zeros and duplicates too.
    X : array_like, shape (m, d) or (m, h, d)
        The rows' features.
    Y : array_like, shape (n, d) or (n, h, d)
        The neighbours' features.
    out : ndarray, optional
        Is overwritten and returned. It must have the result's shape and dtype, and overlap no
        input.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray, shape (nnz,) or (nnz, h)
        In the order of ``A.data`` for CSR, CSC, COO and plans, else of ``A.tocsr().data``.

    See Also
    --------
    sddmm : The same products as a sparse array.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.coo_array(([1.0, 1.0], ([1, 0], [1, 1])))
    >>> X = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> fm.edge_dot(A, X, X)
    array([25., 11.])
    """
    limit = thread_limit(workers)
    sparse = as_sparse(A, limit)
    x, y = as_features(X, "X", sparse, 0, (2, 3)), as_features(Y, "Y", sparse, 1, (2, 3))
    check_same_width(x, y)
    dtype = kernel_dtype(("X", "Y", "A"), x.dtype, y.dtype, None)
    shape = (sparse.nnz, *x.shape[1:-1])
    if out is None:
        out = driver.empty(shape, dtype)
    else:
        check_out(out, shape, dtype, sparse, X=x, Y=y)
    heads = x.shape[1] if x.ndim == 3 else 1
    launch("EDGES", sparse, DOT, x, y, None, heads, dtype, out, limit)
    return out


@also_on_gpu
def sddmm(
    A: SciPySparse | Snapshot,
    X: ArrayLike,
    Y: ArrayLike,
    *,
    weighted: bool = True,
    workers: int | None = None,
) -> Sampled:
    """The sampled product ``a_ij * (X[i] @ Y[j])``, at the entries stored in `A`.

    Time is O(m + nnz d).

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, n)
        Every stored entry is an edge, explicit zeros and duplicates too.
    X : array_like, shape (m, d)
        The rows' features.
    Y : array_like, shape (n, d)
        The neighbours' features.
    weighted : bool
        If False, only the structure of `A` is used.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    csr_array, csc_array or coo_array, shape (m, n)
        The entries of `A` in the same order, zeros kept, at least float32, sharing no memory with
        `A`. The format is that of `A` if it is one of these, else CSR. For a plan it is CSR if
        the edge order is CSR's, else COO.

    See Also
    --------
    edge_dot : The products alone, with heads, and with no copy of the structure.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[0.0, 2.0], [0.0, 1.0]])
    >>> X = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> fm.sddmm(A, X, X).toarray()
    array([[ 0., 22.],
           [ 0., 25.]])
    """
    limit = thread_limit(workers)
    sparse = as_sparse(A, limit)
    x, y = as_features(X, "X", sparse, 0, (2,)), as_features(Y, "Y", sparse, 1, (2,))
    check_same_width(x, y)
    weights = edge_values(sparse, weighted)
    dtype = kernel_dtype(
        ("X", "Y", "A"), x.dtype, y.dtype, None if weights is None else weights.dtype
    )
    data = driver.empty((sparse.nnz,), real_dtype(dtype))
    indices = None
    if sparse.edge_ids is None:
        indices = driver.empty((sparse.nnz,), sparse.indices.dtype)
    launch("EDGES", sparse, DOT, x, y, weights, 1, dtype, data, limit, indices)
    return sparse.reordered_like(data) if indices is None else sparse.csr_like(data, indices)
