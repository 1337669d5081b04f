"""The product of two sparse matrices."""

import math

import scipy.sparse

from fusedmm._core.aliases import SciPySparse
from fusedmm._core.conversion import Snapshot
from fusedmm._core.dense import as_count, as_number, check_flag
from fusedmm._core.threads import thread_limit
from fusedmm._dispatch import execute
from fusedmm._ops.spgemm import SpGEMM


def spgemm(
    A: SciPySparse | Snapshot,
    B: SciPySparse | Snapshot,
    *,
    mask: SciPySparse | Snapshot | None = None,
    exclude: SciPySparse | Snapshot | None = None,
    threshold: float | None = None,
    top_k: int | None = None,
    sort_indices: bool = False,
    progress: bool = False,
    workers: int | None = None,
) -> scipy.sparse.csr_array:
    """The sparse product ``A @ B``, or a part of it, without building the rest.

    Time is O(m + products), where each entry of `A` makes a product with each entry in its row of
    `B`. A mask, a threshold and `top_k` can each spare most of those. A repeated product of two
    plans keeps its structure, and computes only the values. Entries that come out exactly zero are
    dropped, as in SciPy.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, k)
    B : sparse array, sparse matrix or Plan, shape (k, n)
    mask : sparse array, sparse matrix or Plan, shape (m, n), optional
        Keep only the positions that it stores, whatever their values.
    exclude : sparse array, sparse matrix or Plan, shape (m, n), optional
        Drop the positions that it stores.
    threshold : float, optional
        Then keep the entries that are greater than this, and NaN. Memory follows the result.
    top_k : int, optional
        Then keep each row's largest entries, best first. NaN ranks highest, and the lower column
        wins a tie.
    sort_indices : bool
        Order each row by column. Otherwise the order is unspecified, but for `top_k`.
    progress : bool
        Show a progress bar on standard error. A GPU shows none.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    csr_array, shape (m, n)
        It has no duplicates, and int64 indices only if it needs them. Its dtype is
        ``np.result_type`` of the two, at least float32. Integers and booleans keep their dtype in
        a plain product, and else give float64.

    Raises
    ------
    MemoryError
        If the result cannot fit, before it is allocated; under a threshold, once that shows.

    Examples
    --------
    Friends of friends, other than friends and oneself:

    >>> import scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
    >>> fm.spgemm(A, A, exclude=A + sp.identity(3), top_k=1).toarray()
    array([[0., 0., 1.],
           [0., 0., 0.],
           [1., 0., 0.]])

    The pairs of rows whose dot product is above 1:

    >>> fm.spgemm(A, A.T, threshold=1).toarray()
    array([[0., 0., 0.],
           [0., 2., 0.],
           [0., 0., 0.]])
    """
    check_flag(sort_indices, "sort_indices")
    check_flag(progress, "progress")
    most = None if top_k is None else as_count(top_k, "top_k", 0)
    least = None if threshold is None else as_number(threshold, "threshold")
    if least is not None and math.isnan(least):
        raise ValueError("threshold is NaN; expected a number that entries can be compared with")
    op = SpGEMM(most, bool(sort_indices), least, bool(progress))
    product: scipy.sparse.csr_array = execute(op, A, (B, mask, exclude), thread_limit(workers))
    return product
