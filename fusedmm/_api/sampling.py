"""The kernels that give one result per edge: edge_dot and sddmm."""

from numpy.typing import ArrayLike

from fusedmm._core.aliases import Array, Sampled, SciPySparse
from fusedmm._core.conversion import Snapshot
from fusedmm._core.threads import thread_limit
from fusedmm._dispatch import execute
from fusedmm._ops.products import SDDMM, EdgeDot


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
    result: Array = execute(EdgeDot(), A, (X, Y), thread_limit(workers), out)
    return result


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
    result: Sampled = execute(SDDMM(weighted), A, (X, Y), thread_limit(workers))
    return result
