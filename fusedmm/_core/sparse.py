"""A sparse matrix as the kernels read it: CSR, plus each edge's place in the caller's order."""

import dataclasses
import functools
from typing import Any, Final

import numpy as np
import scipy.sparse

from fusedmm._kernels import copied, driver, group_by_row, reordered

from .aliases import Array, DType, Limit
from .dtypes import INT32, INT64
from .memory import check_fits
from .threads import default_threads

_INT32_MAX = 2**31 - 1
_CSR_STATE = vars(scipy.sparse.csr_array((1, 1)))


@dataclasses.dataclass(slots=True, eq=False)
class Sparse:
    """A CSR matrix with checked lengths and dtypes. The kernels check each index as they use it."""

    shape: Final[tuple[int, int]]
    nnz: Final[int]
    indptr: Final[Array]
    indices: Final[Array]
    data: Final[Array]  # in the caller's edge order
    edge_ids: Final[Array | None] = None  # each entry's place in `data`; None for its own
    source: Any = None  # the caller's SciPy matrix

    def check(self, limit: Limit = lambda: 1) -> None:
        """Raise `ValueError` if indptr decreases or a column index is out of range."""
        if not driver.is_sound(self, limit):
            check_indptr(self.indptr)
            check_range(self.indices, self.shape[1], "column")
            raise changed_meanwhile()

    def callers_arrays(self) -> list[Array]:
        """Return the arrays of the caller's matrix, which an output must not overlap."""
        source = self.source
        return [self.data, self.indices, self.indptr] if source is None else arrays_of(source)

    def data_by_row(self, limit: Limit = default_threads) -> Array:
        """Return the values in CSR's order."""
        return self.data if self.edge_ids is None else reordered(self.data, self.edge_ids, limit)

    def tocsr(self, dtype: DType) -> scipy.sparse.csr_array:
        """Return a SciPy CSR array, which may share its arrays with this matrix."""
        data = self.data_by_row(lambda: 1).astype(dtype, copy=False)
        return scipy.sparse.csr_array((data, self.indices, self.indptr), self.shape)

    def coordinates(self) -> tuple[Array, Array]:
        """Return new arrays of each edge's row and column, in edge order."""
        rows = _expand(self.indptr)
        if self.edge_ids is None:
            return rows, self.indices.copy()
        ordered_rows, ordered_columns = np.empty_like(rows), np.empty_like(self.indices)
        ordered_rows[self.edge_ids] = rows
        ordered_columns[self.edge_ids] = self.indices
        return ordered_rows, ordered_columns

    def shared_coordinates(self) -> tuple[Array, Array]:
        """Return each edge's row and column in edge order, in arrays that must not be changed."""
        return self.coordinates()

    def transposed(self, limit: Limit = default_threads) -> "Sparse":
        """Return the transpose of a checked matrix, with the same edge order."""
        shape = self.shape[1], self.shape[0]
        check_rows_fit(shape, "the transpose of A")
        if self.edge_ids is None:
            return grouped(shape, self.indices, self.indptr, True, self.data, limit)
        rows, columns = self.coordinates()
        return from_coordinates(shape, columns, rows, self.data, limit)

    def csr_like(self, data: Array, indices: Array) -> scipy.sparse.csr_array:
        """Return a CSR array with this matrix's rows, which takes over `data` and `indices`."""
        indptr = self.indptr.copy()
        if indptr.dtype != indices.dtype:
            return scipy.sparse.csr_array((data, indices, indptr), self.shape)
        return trusted_csr(data, indices, indptr, self.shape)

    def reordered_like(
        self, data: Array, limit: Limit
    ) -> scipy.sparse.csc_array | scipy.sparse.coo_array:
        """Return a CSC or COO array with these entries in edge order, that shares only `data`."""
        if self.source is not None:
            return with_entries_of(self.source, data, limit)
        return _coo_of_copies(data, *self.shared_coordinates(), self.shape, limit)


def with_entries_of(
    A: Any, data: Array, limit: Limit
) -> scipy.sparse.csc_array | scipy.sparse.coo_array:
    """Return an array with these values at copies of a checked CSC or COO matrix's indices."""
    if A.format == "coo":
        return _coo_of_copies(data, A.row, A.col, A.shape, limit)
    indices = _copy_of(A.indices[: len(data)], limit)
    return scipy.sparse.csc_array((data, indices, A.indptr.copy()), A.shape)


def arrays_of(A: Any) -> list[Array]:
    """Return the arrays of a SciPy matrix."""
    if A.format == "coo":
        return [A.data, A.row, A.col]
    if A.format in ("csr", "csc", "bsr"):
        return [A.data, A.indices, A.indptr]
    return [A.data, A.offsets] if A.format == "dia" else []


def trusted_csr(
    data: Array, indices: Array, indptr: Array, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    """Build a CSR array without SciPy's checks, which take longer than a small kernel."""
    result: scipy.sparse.csr_array = object.__new__(scipy.sparse.csr_array)
    vars(result).update(_CSR_STATE, _shape=shape, data=data, indices=indices, indptr=indptr)
    return result


@functools.cache
def _coo_state(rows: DType, columns: DType) -> dict[str, Any]:
    return vars(scipy.sparse.coo_array(([], (np.empty(0, rows), np.empty(0, columns))), (1, 1)))


def _coo_of_copies(
    data: Array, rows: Array, columns: Array, shape: tuple[int, int], limit: Limit
) -> scipy.sparse.coo_array:
    """Build a COO array without SciPy's checks, which read each index twice."""
    result: scipy.sparse.coo_array = object.__new__(scipy.sparse.coo_array)
    vars(result).update(_coo_state(rows.dtype, columns.dtype), _shape=shape, data=data)
    result.row, result.col = _copy_of(rows, limit), _copy_of(columns, limit)
    return result


def _copy_of(indices: Array, limit: Limit) -> Array:
    return copied(indices, indices.dtype, limit)


def from_coordinates(
    shape: tuple[int, int],
    rows: Array,
    columns: Array,
    data: Array,
    limit: Limit = default_threads,
) -> Sparse:
    """Group edges by row; within a row they keep their order."""
    return grouped(shape, rows, columns, False, data, limit)


def grouped(
    shape: tuple[int, int],
    rows: Array,
    columns: Array,
    is_compressed: bool,
    data: Array,
    limit: Limit,
) -> Sparse:
    """Group edges by row. If `is_compressed`, `columns` is the indptr of a CSC matrix."""
    check_rows_fit(shape)
    dtype = np.result_type(
        rows, columns, INT64 if max(len(rows), len(columns)) > _INT32_MAX else INT32
    )
    rows, columns = np.require(rows, dtype, ["C", "A"]), np.require(columns, dtype, ["C", "A"])
    arrays = group_by_row(shape[0], rows, columns, is_compressed, limit)
    if arrays is None:
        check_range(rows, shape[0], "row")
        raise changed_meanwhile()
    indptr, indices, edge_ids = arrays
    return Sparse(shape, len(data), indptr, indices, data, edge_ids)


def check_rows_fit(shape: tuple[int, ...], name: str = "A") -> None:
    """Refuse a shape whose indptr would not fit in memory, however few entries there are."""
    check_fits(shape[0] * (8 if shape[0] > _INT32_MAX else 4), {name: shape})


def changed_meanwhile() -> ValueError:
    return ValueError("A was changed by another thread during the call")


def _expand(indptr: Array) -> Array:
    """Return the row of each entry of a CSR matrix, or the column of each of a CSC one."""
    lines = len(indptr) - 1
    return np.repeat(
        np.arange(lines, dtype=INT64 if lines > _INT32_MAX else INT32), np.diff(indptr)
    )


def check_indptr(indptr: Array) -> None:
    falls = indptr[1:] < indptr[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise ValueError(
            f"A.indptr falls from {indptr[at]} to {indptr[at + 1]} at position {at + 1}; "
            "expected it never to decrease"
        )


def check_range(indices: Array, size: int, axis: str) -> None:
    if len(indices):
        lowest, highest = int(indices.min()), int(indices.max())
        if lowest < 0 or highest >= size:
            raise ValueError(
                f"A has {axis} index {lowest if lowest < 0 else highest}, which is out of range; "
                f"expected 0 <= index < {size}"
            )
