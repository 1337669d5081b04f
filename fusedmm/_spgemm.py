"""The product of two sparse matrices."""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy.sparse

from . import _system
from ._dense import as_count, check_flag
from ._devices import also_on_gpu
from ._dtypes import FLOAT32, has_kernel, is_half, kernel_dtype
from ._kernels import Multiplication
from ._planner.model import hardware
from ._planner.written import Problem
from ._sparse import Snapshot, Sparse, checked_sparse, trusted_csr
from ._threads import thread_limit
from ._typing import Array, DType, SciPySparse

_Shape = tuple[int, int]

_TASKS = 256
_TASK_PRODUCTS = 2**13, 2**16  # the fewest, and the most whose results stay in cache
_PRODUCTS_PER_THREAD = 30_000
_SURELY_FITS = 2**26  # bytes; asking the system takes longer than a small product
_MOST_DENSE_COLUMNS = 2**24
_MERGED_ENTRIES = 2
_reserve = np.empty


@also_on_gpu
def spgemm(
    A: SciPySparse | Snapshot,
    B: SciPySparse | Snapshot,
    *,
    mask: SciPySparse | Snapshot | None = None,
    exclude: SciPySparse | Snapshot | None = None,
    top_k: int | None = None,
    sort_indices: bool = False,
    workers: int | None = None,
) -> scipy.sparse.csr_array:
    """The sparse product ``A @ B``, or a part of it, without building the rest.

    Time is O(m + products), where each entry of `A` makes a product with each entry in its row of
    `B`. Entries that come out exactly zero are dropped, as in SciPy.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (m, k)
    B : sparse array, sparse matrix or Plan, shape (k, n)
    mask : sparse array, sparse matrix or Plan, shape (m, n), optional
        Keep only the positions that it stores, whatever their values.
    exclude : sparse array, sparse matrix or Plan, shape (m, n), optional
        Drop the positions that it stores.
    top_k : int, optional
        Then keep each row's largest entries, best first. NaN ranks highest, and the lower column
        wins a tie.
    sort_indices : bool
        Order each row by column. Otherwise the order is unspecified, but for `top_k`.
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
        If the result cannot fit, before it is allocated.

    Examples
    --------
    Friends of friends, other than friends and oneself:

    >>> import scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
    >>> fm.spgemm(A, A, exclude=A + sp.identity(3), top_k=1).toarray()
    array([[0., 0., 1.],
           [0., 0., 0.],
           [1., 0., 0.]])
    """
    limit = thread_limit(workers)
    a = checked_sparse(A, "A", limit)
    b = a if B is A else checked_sparse(B, "B", limit)
    filters = {"mask": mask, "exclude": exclude}
    found = {name: checked_sparse(M, name, limit) for name, M in filters.items() if M is not None}
    shape = product_shape(a.shape, b.shape, {name: M.shape for name, M in found.items()})
    check_flag(sort_indices, "sort_indices")
    most = None if top_k is None else as_count(top_k, "top_k", 0)
    wanted = _Wanted(found.get("mask"), found.get("exclude"), most, bool(sort_indices))
    dtypes = [FLOAT32 if is_half(each.data.dtype) else each.data.dtype for each in (a, b)]
    dtype = np.result_type(*dtypes)
    if has_kernel(dtype) or found or most is not None:
        dtype = kernel_dtype(("A", "B"), *dtypes)
    if a.nnz == 0 or b.nnz == 0:
        return scipy.sparse.csr_array(shape, dtype=dtype)
    is_whole = has_kernel(dtype) and not found and most is None
    if a.planner and a.planner.written.is_active and is_whole:
        problem = Problem.product_with(b, dtype)
        if written := a.planner.written.kernel(hardware, problem, a, b):
            product: scipy.sparse.csr_array = written.product(b, limit)
            return product
    return _Product(a, b, dtype, limit).result(wanted)


def product_shape(a: _Shape, b: _Shape, filters: dict[str, _Shape]) -> _Shape:
    if b[0] != a[1]:
        raise ValueError(f"B has shape {b}; expected ({a[1]}, n), as A is {a}")
    for name, shape in filters.items():
        if shape != (a[0], b[1]):
            raise ValueError(f"{name} has shape {shape}; expected {(a[0], b[1])}, the product's")
    return a[0], b[1]


@dataclasses.dataclass(slots=True)
class _Wanted:
    mask: Sparse | None
    exclude: Sparse | None
    top_k: int | None
    sorts_indices: bool


def _index_dtype(highest: int) -> DType:
    return np.dtype(np.int32 if highest < 2**31 else np.int64)


def _dense_from(columns: int, products: int) -> int:
    """The fewest products of a row that is summed in an array as long as the row, not hashed."""
    pays_for_its_pages = columns <= min(4 * products, _MOST_DENSE_COLUMNS)
    return 0 if pays_for_its_pages else max(columns // 8, 1)


class _Product:
    def __init__(self, A: Sparse, B: Sparse, dtype: DType, limit: Callable[[], int]) -> None:
        self.A, self.B, self.dtype, self.shape = A, B, dtype, (A.shape[0], B.shape[1])
        self.limit = limit
        threads = limit() if A.nnz + B.nnz > 2 * _PRODUCTS_PER_THREAD else 1
        self.passes = Multiplication(A, B, threads)
        products = self.passes.products
        costs = np.cumsum(products + np.diff(A.indptr) + 4)
        threads = max(min(limit(), int(costs[-1]) // _PRODUCTS_PER_THREAD), 1)
        total = int(costs[-1])
        step = max(min(total // _TASKS, _TASK_PRODUCTS[1]), _TASK_PRODUCTS[0], total // len(costs))
        cuts = np.searchsorted(costs, np.arange(0, total + step, step), "right")
        dense_from = _dense_from(B.shape[1], total)
        self.passes.prepare(cuts.astype(np.int64), threads, dense_from, _MERGED_ENTRIES)

    def _refuse_if_too_large(self, entries: int, how_many: str) -> None:
        size = entries * (self.dtype.itemsize + _index_dtype(max(entries, *self.shape)).itemsize)
        if size > _SURELY_FITS and size > (memory := _system.memory_bytes()):
            raise MemoryError(
                f"the product has {how_many} {entries:,} entries, which take {size / 1e9:,.1f} GB; "
                f"this process may use {memory / 1e9:,.1f} GB. Use mask or top_k, or multiply "
                "fewer rows of A at a time"
            )

    def _longest_rows_of_b(self) -> Array:
        """For each row of A: no fewer columns than that are reached."""
        if self.passes.b_is_sorted:
            return self.passes.entries
        B = self.B
        distinct = B.csr_like(np.ones(B.nnz, bool), B.indices.copy())
        distinct.sum_duplicates()
        return Multiplication(self.A, checked_sparse(distinct, "B", lambda: 1), 1).entries

    def _room(self, wanted: _Wanted) -> Array:
        """The most entries that each row of the result can have.

        Counting them takes half as long as multiplying, and room that stays empty takes only
        addresses, so they are counted only if that is quick or memory is in doubt.
        """
        most = min(self.shape[1], 2**62 if wanted.top_k is None else wanted.top_k)
        room = np.minimum(self.passes.products, most)
        if wanted.mask is not None:
            return np.minimum(room, np.diff(wanted.mask.indptr), out=room)
        size = 16 * int(room.sum())
        if size > _SURELY_FITS and size > min(_system.memory_bytes() // 4, 2**34):
            fewest = int(np.minimum(self._longest_rows_of_b(), most).sum())
            excluded = 0 if wanted.exclude is None else wanted.exclude.nnz
            self._refuse_if_too_large(max(fewest - excluded, 0), "at least")
        elif wanted.top_k is not None or not self.passes.counts_quickly():
            return room
        self.passes.count()
        return np.minimum(self.passes.entries, room, out=room)

    def _by_scipy(self, sorts_indices: bool) -> scipy.sparse.csr_array:
        product: scipy.sparse.csr_array = self.A.tocsr(self.dtype) @ self.B.tocsr(self.dtype)
        if sorts_indices:
            product.sort_indices()
        return product

    def result(self, wanted: _Wanted) -> scipy.sparse.csr_array:
        A, B, dtype = self.A, self.B, self.dtype
        starts = np.zeros(self.shape[0] + 1, np.int64)
        np.cumsum(self._room(wanted), out=starts[1:])
        room = int(starts[-1])
        self._refuse_if_too_large(room, "up to")
        if not has_kernel(dtype):
            return self._by_scipy(wanted.sorts_indices)

        index = _index_dtype(max(room, *self.shape))
        indices, values = _reserve(room, index), _reserve(room, dtype)
        self.passes.multiply(
            np.require(A.data_by_row(self.limit), dtype, ["C", "A"]),
            dataclasses.replace(B, indices=B.indices.astype(index, copy=False)),
            np.require(B.data_by_row(self.limit), dtype, ["C", "A"]),
            wanted.mask,
            wanted.exclude,
            -1 if wanted.top_k is None else wanted.top_k,
            wanted.sorts_indices,
            starts,
            indices,
            values,
        )
        np.cumsum(self.passes.entries, out=starts[1:])
        kept = int(starts[-1])
        for array in (indices, values):
            array.resize(kept, refcheck=False)
        index = _index_dtype(max(kept, *self.shape))
        return trusted_csr(
            values, indices.astype(index, copy=False), starts.astype(index), self.shape
        )
