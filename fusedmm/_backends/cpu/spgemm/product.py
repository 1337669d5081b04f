"""One sparse product: it readies the operands, and makes room for the result or refuses."""

import functools
from collections.abc import Callable

import numpy as np
import scipy.sparse

from fusedmm._core import system
from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.conversion import transpose_of_csc
from fusedmm._core.dtypes import INT32, INT64, is_summable
from fusedmm._core.memory import SURELY_FITS, TooLargeError
from fusedmm._core.sparse import Sparse, trusted_csr
from fusedmm._kernels import Multiplication, driver
from fusedmm._ops.spgemm import SpGEMM

from .pruning import choose_pruning, may_prune
from .trimming import is_worth_trimming, trimmed

Report = Callable[[int], object]  # is told how many rows are done

_MOST_DENSE_COLUMNS = 2**24
_RECYCLED_BYTES = 2**25  # the C library reuses a freed block up to this size, with no page faults
_TRANSPOSING_COST = 6  # of an entry, in products
_REMEMBERED_SIZES = 32
_LEAST_REMEMBERED = 2**14  # entries of room
_reserve = np.empty


def _index_dtype(highest: int) -> DType:
    return INT32 if highest < 2**31 else INT64


def dense_from(columns: int, products: int) -> int:
    """Return the number of products from which a row uses a dense table, not a hash table."""
    pays_for_its_pages = columns <= min(4 * products, _MOST_DENSE_COLUMNS)
    return 0 if pays_for_its_pages else max(columns // 8, 1) if columns < 2**31 else 2**62


def _summing_dtype(dtype: DType, products: int) -> DType:
    """Return the dtype to sum in. Narrow integers wrap round to the same result from a wider one.

    Booleans are counted, and a count must not wrap round to 0.
    """
    if dtype.itemsize >= 4:
        return dtype
    return INT32 if dtype.kind in "iu" or products < 2**32 else INT64


def contiguous(array: Array, dtype: DType) -> Array:
    """Return the array as contiguous, aligned values of this dtype, copying only if needed."""
    is_ready = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    return array if is_ready else array.astype(dtype)


@functools.lru_cache(_REMEMBERED_SIZES)
def _last_size(*measures: int) -> list[int]:
    """Return the place for the count of entries of the last product that had these measures."""
    return []


def _shrunk(array: Array, size: int) -> Array:
    """Cut an array to this size.

    As in SciPy, a small array that is at least half full keeps its room.
    """
    if len(array) <= (2 * size if array.nbytes <= _RECYCLED_BYTES else size + 1):
        return array[:size]
    array.resize(size, refcheck=False)
    return array


def _cut(array: Array, size: int) -> Array:
    """Cut an array that does not own its memory to this size, and copy it if much would be idle."""
    return array[:size] if 8 * size >= 7 * len(array) else array[:size].copy()


def _transposed(B: Sparse, limit: Limit) -> Sparse:
    is_csc = B.source is not None and B.source.format == "csc"
    return transpose_of_csc(B.source) if is_csc else B.transposed(limit)


class Product:
    """One sparse product, with its operands surveyed and ready to multiply."""

    def __init__(
        self,
        op: SpGEMM,
        A: Sparse,
        B: Sparse,
        mask: Sparse | None,
        exclude: Sparse | None,
        dtype: DType,
        limit: Limit,
    ) -> None:
        self.op, self.mask, self.exclude, self.dtype, self.limit = op, mask, exclude, dtype, limit
        self.shape = A.shape[0], B.shape[1]
        passes = self._surveyed(A, B)
        if any(is_worth_trimming(M, dtype, passes.products, M is B) for M in (A, B)):
            A, B = trimmed(A, B)
            passes = self._surveyed(A, B)
        self.summed = _summing_dtype(dtype, passes.products)
        passes.prepare(dense_from(B.shape[1], passes.products), self.summed)
        self.A: Sparse = A
        self.B: Sparse = B
        self.passes = passes

    def _surveyed(self, A: Sparse, B: Sparse) -> Multiplication:
        """Count the scalar products of A @ B, and return the passes that will compute them."""
        top_k, threshold = self.op.top_k, self.op.threshold_in(self.dtype)
        most = -1 if top_k is None else top_k
        return Multiplication(A, B, self.mask, self.exclude, most, threshold, self.limit)

    def _refuse_if_too_large(self, entries: int, how_many: str) -> None:
        size = entries * (self.summed.itemsize + _index_dtype(max(entries, *self.shape)).itemsize)
        if size > (memory := system.memory_bytes()):
            top_k = self.op.top_k
            remedy = "mask or top_k" if top_k is None else f"a mask or a top_k under {top_k:,}"
            raise TooLargeError(
                f"the product has {how_many} {entries:,} entries, which take {size / 1e9:,.1f} GB; "
                f"this process may use {memory / 1e9:,.1f} GB. Use {remedy}, or multiply "
                "fewer rows of A at a time"
            )

    def _fewest_entries(self) -> int:
        """Return a lower bound on the number of entries in the result."""
        B, exclude = self.B, self.exclude
        distinct = B.csr_like(np.ones(B.nnz, bool), B.indices.copy())
        distinct.sum_duplicates()
        fewest = self.passes.fewest_entries(np.diff(distinct.indptr).astype(np.int64))
        return max(fewest - (0 if exclude is None else exclude.nnz), 0)

    def _room(self) -> int:
        """Return the most entries that the result can have.

        Counting them takes half as long as multiplying, and room that stays empty takes only
        addresses, so they are counted only if memory is in doubt.
        """
        size = (8 + max(self.dtype.itemsize, 8)) * self.passes.room
        if size > SURELY_FITS and size > min(system.memory_bytes() // 4, 2**34):
            if self.mask is None:
                self._refuse_if_too_large(self._fewest_entries(), "at least")
                self.passes.count()
            self._refuse_if_too_large(self.passes.room, "up to")
        return self.passes.room

    def _by_scipy(self) -> scipy.sparse.csr_array:
        product: scipy.sparse.csr_array = self.A.tocsr(self.dtype) @ self.B.tocsr(self.dtype)
        if self.op.sorts_indices:
            product.sort_indices()
        return product

    def _read(self, index: DType) -> None:
        """Hand the operands to the passes, with B's columns if dot products will pay for them."""
        A, B, op, dtype, passes = self.A, self.B, self.op, self.summed, self.passes
        if self.mask is not None:
            cost = _TRANSPOSING_COST * B.nnz + B.shape[1]
            dots = passes.products > cost and passes.saved_by_dots() > cost
        else:
            dots = not dense_from(B.shape[1], passes.products) and may_prune(op, B, passes)
        by_column = None
        if dots and B.shape[0] < 2**31:
            by_column = self._readable(_transposed(B, self.limit), index)
        B = self._readable(B, index)
        a = contiguous(A.data_by_row(self.limit), dtype)
        passes.read(a, B, B.data, by_column, op.sorts_indices)
        if by_column is not None and self.mask is None:
            choose_pruning(op, A, B, passes)

    def _readable(self, M: Sparse, index: DType) -> Sparse:
        """Return M in row order, with the value and index dtypes that the passes read."""
        data = contiguous(M.data_by_row(self.limit), self.summed)
        return Sparse(M.shape, M.nnz, M.indptr, M.indices.astype(index, copy=False), data)

    def _reserved(self, report: Report | None) -> tuple[Array, Array, Array]:
        """Multiply into arrays sized beforehand, and return the values, indices and indptr.

        A product with the measures of an earlier one first tries arrays of that one's size. The
        driver reuses those, whereas to fault in new ones can take as long as the product.
        """
        room = self._room()
        index = _index_dtype(max(room, *self.shape))
        self._read(index)
        indptr = np.empty(self.shape[0] + 1, index)
        measures = *self.shape, room, self.passes.products
        last = _last_size(*measures) if room > _LEAST_REMEMBERED else []
        for size in last[:]:
            indices, values = (driver.empty((size + 1,), kind) for kind in (index, self.summed))
            if self.passes.multiply(indptr, indices, values, report):
                last[:] = [nnz := indptr.item(-1)]
                return _cut(values, nnz), _cut(indices, nnz), indptr
            del indices, values
        indices, values = _reserve(room + 1, index), _reserve(room + 1, self.summed)
        self.passes.multiply(indptr, indices, values, report)
        last[:] = [nnz := indptr.item(-1)]
        return _shrunk(values, nnz), _shrunk(indices, nnz), indptr

    def _buffered(self, report: Report | None) -> tuple[Array, Array, Array]:
        """Multiply into per-thread buffers, and return the joined values, indices and indptr.

        The entries are held twice for a moment, so they may take only half the memory.
        """
        index, room = _index_dtype(max(self.shape)), self.passes.room
        if 16 * room > SURELY_FITS:
            room = system.memory_bytes() // (2 * (index.itemsize + self.dtype.itemsize))
        self._read(index)
        if not self.passes.fill_buffers(room, report):
            raise TooLargeError(
                f"the product has more entries above the threshold than fit in the "
                f"{system.memory_bytes() / 1e9:,.1f} GB that this process may use. Raise it, use "
                "top_k, or multiply fewer rows of A at a time"
            )
        indptr = np.zeros(self.shape[0] + 1, INT64)
        np.cumsum(self.passes.row_entries, out=indptr[1:])
        indices, values = np.empty(indptr[-1], index), np.empty(indptr[-1], self.dtype)
        self.passes.copy_buffers(indptr, indices, values)
        return values, indices, indptr

    def result(self, report: Report | None = None) -> scipy.sparse.csr_array:
        """Compute the product, and tell `report` how many rows are done."""
        if not is_summable(self.dtype):
            self._room()
            return self._by_scipy()
        values, *places = (self._reserved if self.op.threshold is None else self._buffered)(report)
        index = _index_dtype(max(len(values), *self.shape))
        indices, indptr = (array.astype(index, copy=False) for array in places)
        product = trusted_csr(values.astype(self.dtype, copy=False), indices, indptr, self.shape)
        if self.summed != self.dtype and np.count_nonzero(product.data) < len(values):
            product.eliminate_zeros()
        return product
