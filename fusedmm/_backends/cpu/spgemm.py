"""The launcher of the sparse product: it makes room for the result, or refuses."""

from typing import cast

import numpy as np
import scipy.sparse

from fusedmm._core import system
from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.dtypes import INT32, INT64, has_kernel
from fusedmm._core.sparse import Sparse, trusted_csr
from fusedmm._kernels import Multiplication
from fusedmm._ops.operation import Job
from fusedmm._ops.spgemm import SpGEMM
from fusedmm._planning.state import PlanState, product_problem

from .candidates import CPU

_SURELY_FITS = 2**26  # bytes; asking the system takes longer than a small product
_MOST_DENSE_COLUMNS = 2**24
_RECYCLED_BYTES = 2**25  # the C library reuses a freed block up to this size, with no page faults
_reserve = np.empty


def spgemm(job: Job, limit: Limit) -> scipy.sparse.csr_array:
    op, A, B, dtype = cast(SpGEMM, job.op), job.A, job.operands[0], job.element
    if A.nnz == 0 or B.nnz == 0:
        return scipy.sparse.csr_array((A.shape[0], B.shape[1]), dtype=dtype)
    may_be_written = isinstance(A, PlanState) and A.may_be_written and has_kernel(dtype)
    if (
        may_be_written
        and op.is_whole(*job.operands)
        and (written := A.written_for(CPU, product_problem(B, dtype), B))
    ):
        product: scipy.sparse.csr_array = written.product(B, limit)
        return product
    return _Product(job, op, limit).result()


def _index_dtype(highest: int) -> DType:
    return INT32 if highest < 2**31 else INT64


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
    def __init__(self, job: Job, op: SpGEMM, limit: Limit) -> None:
        A, (B, self.mask, self.exclude) = job.A, job.operands
        self.A: Sparse = A
        self.B: Sparse = B
        self.dtype, self.shape = job.element, (A.shape[0], B.shape[1])
        self.sorts_indices, self.limit = op.sorts_indices, limit
        top_k = -1 if op.top_k is None else op.top_k
        self.passes = Multiplication(A, B, self.mask, self.exclude, top_k, limit)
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
        B, exclude = self.B, self.exclude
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
            if self.mask is None:
                self._refuse_if_too_large(self._fewest_entries(), "at least")
                self.passes.count()
            self._refuse_if_too_large(self.passes.room, "up to")
        return self.passes.room

    def _by_scipy(self) -> scipy.sparse.csr_array:
        product: scipy.sparse.csr_array = self.A.tocsr(self.dtype) @ self.B.tocsr(self.dtype)
        if self.sorts_indices:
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
        self.passes.multiply(a, B, b, self.sorts_indices, indptr, indices, values)
        kept = indptr.item(-1)
        indices, values = _shrunk(indices, kept), _shrunk(values, kept)
        if (narrow := _index_dtype(max(kept, *self.shape))) != index:
            indptr, indices = indptr.astype(narrow), indices.astype(narrow)
        return trusted_csr(values, indices, indptr, self.shape)
