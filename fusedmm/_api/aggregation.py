"""The kernels that give one result per row: spmm, spmv and fusedmm."""

from numpy.typing import ArrayLike

from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot
from fusedmm._core.pattern import AOp, Pattern, as_pattern, as_reduction
from fusedmm._core.threads import thread_limit
from fusedmm._dispatch import executables_for, execute
from fusedmm._ops.products import SpMM, SpMV
from fusedmm._ops.stages import FusedMM

# To make the operation and its key would take as long as a small product.
PRODUCT_KEY, _SPMV_KEY = SpMM().cache_key(), SpMV().cache_key()


def spmm(
    A: SciPySparse | Snapshot,
    X: ArrayLike,
    *,
    reduce: str | AOp = "sum",
    weighted: bool = True,
    values: ArrayLike | None = None,
    empty: float = 0.0,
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
        ``"mean"`` divides by the row's count of edges.
    weighted : bool
        If False, only the structure of `A` is used.
    values : array_like, shape (nnz,) or (nnz, X.shape[1]), optional
        Replaces the stored values, in the order of ``A.data``. A second axis gives one value per
        head of a 3-D `X`, or per feature of a 2-D `X`.
    empty : float
        What a row with no edges gives, such as ``np.inf`` under ``"min"``.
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
    limit = thread_limit(workers)
    is_product = type(reduce) is str and reduce == "sum" and weighted is True
    if is_product and type(empty) is float and not empty and (table := executables_for(A)):
        product: Array | None = table.run(PRODUCT_KEY, A, (X, values), limit, out)
        if product is not None:
            return product
    result: Array = execute(SpMM(weighted, as_reduction(reduce)), A, (X, values), limit, out, empty)
    return result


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
    if table := executables_for(A):
        product: Array | None = table.run(_SPMV_KEY, A, (x,), limit, out)
        if product is not None:
            return product
    result: Array = execute(SpMV(), A, (x,), limit, out)
    return result


def fusedmm(
    A: SciPySparse | Snapshot,
    X: ArrayLike | None,
    Y: ArrayLike,
    pattern: Pattern | str,
    *,
    weighted: bool = True,
    values: ArrayLike | None = None,
    empty: float = 0.0,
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
        The stages, or one of the names ``"dot"``, ``"sigmoid"``, ``"one_minus_sigmoid"``,
        ``"student_t"``, ``"fr"``, ``"linlog"``, ``"forceatlas"`` and ``"gcn"``.
    weighted : bool
        If False, only the structure of `A` is used.
    values : array_like, shape (nnz,), optional
        Replaces the stored values, in the order of ``A.data``.
    empty : float
        What a row with no edges gives, such as ``np.inf`` under ``"min"``.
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
    op = FusedMM(weighted, as_pattern(pattern))
    result: Array = execute(op, A, (X, Y, values), thread_limit(workers), out, empty)
    return result
