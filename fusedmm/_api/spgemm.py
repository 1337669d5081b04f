"""The product of two sparse matrices."""

import dataclasses
import functools

import numpy as np
import scipy.sparse

from fusedmm._backends.cpu.candidates import CPU
from fusedmm._core import system
from fusedmm._core.aliases import Array, DType, Limit, SciPySparse
from fusedmm._core.conversion import Snapshot, checked_sparse
from fusedmm._core.dense import as_count, check_flag
from fusedmm._core.devices import also_on_gpu
from fusedmm._core.dtypes import FLOAT32, has_kernel, is_half, kernel_dtype
from fusedmm._core.sparse import Sparse, trusted_csr
from fusedmm._core.threads import thread_limit
from fusedmm._kernels import Multiplication
from fusedmm._planning.state import PlanState, product_problem

_Shape = tuple[int, int]

_SURELY_FITS = 2**26  # bytes; asking the system takes longer than a small product
_MOST_DENSE_COLUMNS = 2**24
_RECYCLED_BYTES = 2**25  # the C library reuses a freed block up to this size, with no page faults
_INDEX_DTYPES = np.dtype(np.int32), np.dtype(np.int64)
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
    dtype = _product_dtype(a.data.dtype, b.data.dtype, bool(found) or most is not None)
    if a.nnz == 0 or b.nnz == 0:
        return scipy.sparse.csr_array(shape, dtype=dtype)
    is_whole = has_kernel(dtype) and not found and most is None
    if isinstance(a, PlanState) and a.may_be_written and is_whole:
        if written := a.written_for(CPU, product_problem(b, dtype), b):
            product: scipy.sparse.csr_array = written.product(b, limit)
            return product
    return _Product(a, b, dtype, wanted, limit).result()


@functools.cache
def _product_dtype(a: DType, b: DType, is_filtered: bool) -> DType:
    dtypes = [FLOAT32 if is_half(each) else each for each in (a, b)]
    dtype = np.result_type(*dtypes)
    return kernel_dtype(("A", "B"), *dtypes) if has_kernel(dtype) or is_filtered else dtype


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
    return _INDEX_DTYPES[highest >= 2**31]


def _dense_from(columns: int, products: int) -> int:
    """The fewest products of a row that uses a table with every column, not a hash table."""
    pays_for_its_pages = columns <= min(4 * products, _MOST_DENSE_COLUMNS)
    return 0 if pays_for_its_pages else max(columns // 8, 1) if columns < 2**31 else 2**62


def _contiguous(array: Array, dtype: DType) -> Array:
    is_ready = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    return array if is_ready else array.astype(dtype)


def _shrunk(array: Array, size: int) -> Array:
    """As in SciPy, a small array that is at least half full keeps its room."""
    if len(array) <= (2 * size if array.nbytes <= _RECYCLED_BYTES else size + 1):
        return array[:size]
    array.resize(size, refcheck=False)
    return array


class _Product:
    def __init__(self, A: Sparse, B: Sparse, dtype: DType, wanted: _Wanted, limit: Limit) -> None:
        self.A, self.B, self.dtype, self.shape = A, B, dtype, (A.shape[0], B.shape[1])
        self.wanted, self.limit = wanted, limit
        top_k = -1 if wanted.top_k is None else wanted.top_k
        self.passes = Multiplication(A, B, wanted.mask, wanted.exclude, top_k, limit)
        self.passes.prepare(_dense_from(B.shape[1], self.passes.products))

    def _refuse_if_too_large(self, entries: int, how_many: str) -> None:
        size = entries * (self.dtype.itemsize + _index_dtype(max(entries, *self.shape)).itemsize)
        if size > (memory := system.memory_bytes()):
            raise MemoryError(
                f"the product has {how_many} {entries:,} entries, which take {size / 1e9:,.1f} GB; "
                f"this process may use {memory / 1e9:,.1f} GB. Use mask or top_k, or multiply "
                "fewer rows of A at a time"
            )

    def _fewest_entries(self) -> int:
        B, exclude = self.B, self.wanted.exclude
        distinct = B.csr_like(np.ones(B.nnz, bool), B.indices.copy())
        distinct.sum_duplicates()
        fewest = self.passes.fewest_entries(np.diff(distinct.indptr).astype(np.int64))
        return max(fewest - (0 if exclude is None else exclude.nnz), 0)

    def _room(self) -> int:
        """The most entries that the result can have.

        Counting them takes half as long as multiplying, and room that stays empty takes only
        addresses, so they are counted only if memory is in doubt.
        """
        size = 16 * self.passes.room
        if size > _SURELY_FITS and size > min(system.memory_bytes() // 4, 2**34):
            if self.wanted.mask is None:
                self._refuse_if_too_large(self._fewest_entries(), "at least")
                self.passes.count()
            self._refuse_if_too_large(self.passes.room, "up to")
        return self.passes.room

    def _by_scipy(self) -> scipy.sparse.csr_array:
        product: scipy.sparse.csr_array = self.A.tocsr(self.dtype) @ self.B.tocsr(self.dtype)
        if self.wanted.sorts_indices:
            product.sort_indices()
        return product

    def result(self) -> scipy.sparse.csr_array:
        A, B, dtype, room = self.A, self.B, self.dtype, self._room()
        if not has_kernel(dtype):
            return self._by_scipy()
        index = _index_dtype(max(room, *self.shape))
        indptr = np.empty(self.shape[0] + 1, index)
        indices, values = _reserve(room + 1, index), _reserve(room + 1, dtype)
        if B.indices.dtype != index:
            B = Sparse(B.shape, B.nnz, B.indptr, B.indices.astype(index), B.data, B.edge_ids)
        a, b = (_contiguous(each.data_by_row(self.limit), dtype) for each in (A, B))
        self.passes.multiply(a, B, b, self.wanted.sorts_indices, indptr, indices, values)
        kept = indptr.item(-1)
        indices, values = _shrunk(indices, kept), _shrunk(values, kept)
        if (narrow := _index_dtype(max(kept, *self.shape))) != index:
            indptr, indices = indptr.astype(narrow), indices.astype(narrow)
        return trusted_csr(values, indices, indptr, self.shape)
