"""A sparse matrix as the kernels read it: CSR, plus each edge's place in the caller's order."""

import dataclasses
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from fusedmm._kernels import driver, group_by_row, reordered

from .aliases import Array, DType
from .devices import is_cupy_sparse
from .dtypes import is_number
from .tensors import constant_array, index_tensors, is_sparse_tensor, refuse_gradient, stored_values
from .threads import default_threads

if TYPE_CHECKING:
    from fusedmm._planning.planner import Planner

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_INT32_MAX = 2**31 - 1
_CSR_STATE = vars(scipy.sparse.csr_array((1, 1)))


@dataclasses.dataclass(slots=True, eq=False)
class Sparse:
    """Lengths and dtypes are checked. The kernels check each index as they use it."""

    shape: tuple[int, int]
    nnz: int
    indptr: Array
    indices: Array
    data: Array  # in the caller's edge order
    edge_ids: Array | None = None  # where in `data` each of `indices` is; None for the same place
    source: Any = None  # the caller's SciPy matrix
    by_row: "Sparse | None" = None  # a plan's twin with `data` in CSR's order
    planner: "Planner | None" = None  # a plan's
    on_devices: dict[int, Any] | None = None  # a plan's copy on each GPU

    def check(self, limit: Callable[[], int] = lambda: 1) -> None:
        if not driver.is_sound(self, limit):
            check_indptr(self.indptr)
            check_range(self.indices, self.shape[1], "column")
            raise changed_meanwhile()

    def callers_arrays(self) -> list[Array]:
        source = self.source
        if source is None:
            return [self.data, self.indices, self.indptr]
        if source.format == "coo":
            return [source.data, source.row, source.col]
        if source.format in ("csr", "csc", "bsr"):
            return [source.data, source.indices, source.indptr]
        return [source.data] if source.format == "dia" else []

    def data_by_row(self, limit: Callable[[], int] = default_threads) -> Array:
        if self.by_row is not None:
            return self.by_row.data
        return self.data if self.edge_ids is None else reordered(self.data, self.edge_ids, limit)

    def tocsr(self, dtype: DType) -> scipy.sparse.csr_array:
        """It may share its arrays with this."""
        data = self.data_by_row(lambda: 1).astype(dtype, copy=False)
        return scipy.sparse.csr_array((data, self.indices, self.indptr), self.shape)

    def coordinates(self) -> tuple[Array, Array]:
        """New arrays of each edge's row and column, in edge order."""
        rows = _expand(self.indptr)
        if self.edge_ids is None:
            return rows, self.indices.copy()
        ordered_rows, ordered_columns = np.empty_like(rows), np.empty_like(self.indices)
        ordered_rows[self.edge_ids] = rows
        ordered_columns[self.edge_ids] = self.indices
        return ordered_rows, ordered_columns

    def transposed(self, limit: Callable[[], int] = default_threads) -> "Sparse":
        """Of a checked matrix, with the same edge order."""
        shape = self.shape[1], self.shape[0]
        if self.edge_ids is None:
            return _grouped(shape, self.indices, self.indptr, True, self.data, limit)
        rows, columns = self.coordinates()
        return from_coordinates(shape, columns, rows, self.data, limit)

    def csr_like(self, data: Array, indices: Array) -> scipy.sparse.csr_array:
        """A CSR array of `data` and a copy of the indices, both of which it takes over."""
        indptr = self.indptr.copy()
        if indptr.dtype != indices.dtype:
            return scipy.sparse.csr_array((data, indices, indptr), self.shape)
        return trusted_csr(data, indices, indptr, self.shape)

    def reordered_like(self, data: Array) -> scipy.sparse.csc_array | scipy.sparse.coo_array:
        """A CSC or COO array with these entries in edge order, that shares only `data`."""
        source = self.source
        if source is not None and source.format == "csc":
            indices = source.indices[: self.nnz].copy()
            return scipy.sparse.csc_array((data, indices, source.indptr.copy()), self.shape)
        places = self.coordinates() if source is None else (source.row.copy(), source.col.copy())
        return scipy.sparse.coo_array((data, places), self.shape)


class Snapshot:
    """What the functions need to know of a plan."""

    _sparse: Sparse
    _schedule: Any


def trusted_csr(
    data: Array, indices: Array, indptr: Array, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    """As unpickling does. The constructor's checks would take longer than a small kernel."""
    result: scipy.sparse.csr_array = object.__new__(scipy.sparse.csr_array)
    vars(result).update(_CSR_STATE, _shape=shape, data=data, indices=indices, indptr=indptr)
    return result


def checked_sparse(given: Any, name: str, limit: Callable[[], int]) -> Sparse:
    """For code that trusts every index. Errors call the matrix by that name."""
    try:
        sparse = as_sparse(given, limit)
        if not isinstance(given, Snapshot):
            sparse.check(limit)
    except (TypeError, ValueError) as error:
        raise type(error)(re.sub(r"\bA\b", name, str(error))) from None
    return sparse


def as_sparse(A: Any, limit: Callable[[], int] = default_threads) -> Sparse:
    if isinstance(A, Snapshot):
        return A._sparse
    if scipy.sparse.issparse(A):
        return _from_scipy(A, limit)
    if is_cupy_sparse(A):
        return _from_scipy(A.get(), limit)
    if is_sparse_tensor(A):
        refuse_gradient(A, "A")
        return from_tensor(A, constant_array(stored_values(A)), limit)
    raise TypeError(
        f"A is of type {type(A).__name__}; expected a SciPy sparse array or matrix, a PyTorch "
        "sparse tensor, or a Plan"
    )


def from_tensor(A: Any, data: Array, limit: Callable[[], int] = default_threads) -> Sparse:
    """The structure of a PyTorch sparse tensor, with these values."""
    lines, columns = map(constant_array, index_tensors(A))
    shape = A.shape[0], A.shape[1]
    if A.is_sparse:
        return from_coordinates(
            shape, as_indices(lines, "A"), as_indices(columns, "A"), _data(data), limit
        )
    indptr, indices, data = compressed(lines, columns, data, shape[0])
    return Sparse(shape, len(data), indptr, indices, data)


def _from_scipy(A: Any, limit: Callable[[], int]) -> Sparse:
    shape, layout = A.shape, A.format
    if len(shape) != 2:
        raise ValueError(f"A has shape {shape}; expected two dimensions")
    if layout == "csr":
        indptr, indices, data = compressed(A.indptr, A.indices, A.data, shape[0])
        return Sparse(shape, len(data), indptr, indices, data, None, A)
    if layout == "csc":
        indptr, rows, data = compressed(A.indptr, A.indices, A.data, shape[1])
        check_indptr(indptr)
        sparse = _grouped(shape, rows, indptr, True, data, limit)
    elif layout == "coo":
        rows, columns, data = as_indices(A.row, "A.row"), as_indices(A.col, "A.col"), _data(A.data)
        if not len(rows) == len(columns) == len(data):
            raise ValueError(
                f"A.row, A.col and A.data have {len(rows)}, {len(columns)} and {len(data)} "
                "entries; expected the same number"
            )
        sparse = from_coordinates(shape, rows, columns, data, limit)
    else:
        _check_convertible(A)
        sparse = _from_scipy(A.tocsr(), limit)
    sparse.source = A
    return sparse


def compressed(indptr: Any, indices: Any, data: Any, lines: int) -> tuple[Array, Array, Array]:
    """The arrays of a CSR or CSC matrix, with their lengths checked and spare room cut off."""
    indptr, indices = as_indices(indptr, "A.indptr"), as_indices(indices, "A.indices")
    data = _data(data)
    if len(indptr) != lines + 1:
        raise ValueError(f"A.indptr has {len(indptr)} entries; expected {lines + 1}")
    if indptr.item(0) != 0:
        raise ValueError(f"A.indptr starts at {indptr[0]}; expected 0")
    nnz = indptr.item(lines)
    if nnz == len(indices) == len(data):
        return indptr, indices, data
    if not 0 <= nnz <= min(len(indices), len(data)):
        raise ValueError(
            f"A.indptr ends at {nnz}; expected at most the {len(indices)} indices and "
            f"{len(data)} values that A stores"
        )
    return indptr, indices[:nnz], data[:nnz]


def from_coordinates(
    shape: tuple[int, int], rows: Array, columns: Array, data: Array,
    limit: Callable[[], int] = default_threads,
) -> Sparse:  # fmt: skip
    """Group edges by row; within a row they keep their order."""
    return _grouped(shape, rows, columns, False, data, limit)


def _grouped(
    shape: tuple[int, int], rows: Array, columns: Array, is_compressed: bool, data: Array,
    limit: Callable[[], int],
) -> Sparse:  # fmt: skip
    dtype = np.result_type(
        rows, columns, _INT64 if max(len(rows), len(columns)) > _INT32_MAX else _INT32
    )
    rows, columns = np.require(rows, dtype, ["C", "A"]), np.require(columns, dtype, ["C", "A"])
    grouped = group_by_row(shape[0], rows, columns, is_compressed, limit)
    if grouped is None:
        check_range(rows, shape[0], "row")
        raise changed_meanwhile()
    indptr, indices, edge_ids = grouped
    return Sparse(shape, len(data), indptr, indices, data, edge_ids)


def changed_meanwhile() -> ValueError:
    return ValueError("A was changed by another thread during the call")


def as_indices(given: Any, name: str) -> Array:
    array = np.asarray(given)
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}; expected one dimension")
    if array.dtype not in (_INT32, _INT64):
        if array.dtype.kind not in "iu":
            raise TypeError(f"{name} has dtype {array.dtype}; expected int32 or int64")
        return array.astype(_INT64)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _data(given: Any) -> Array:
    array = np.asarray(given)
    if array.ndim != 1:
        raise ValueError(f"A.data has shape {array.shape}; expected one dimension")
    if not is_number(array.dtype):
        raise TypeError(f"A has dtype {array.dtype}; expected numbers")
    return array


def _expand(indptr: Array) -> Array:
    """The line of each entry."""
    lines = len(indptr) - 1
    return np.repeat(
        np.arange(lines, dtype=_INT64 if lines > _INT32_MAX else _INT32), np.diff(indptr)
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


def _check_convertible(A: Any) -> None:
    """SciPy's compiled conversions to CSR trust these arrays."""
    if A.format == "bsr":
        block_rows, block_columns = A.blocksize
        blocks = np.broadcast_to(0, len(A.data))
        indptr, indices, _ = compressed(A.indptr, A.indices, blocks, A.shape[0] // block_rows)
        check_indptr(indptr)
        check_range(indices, A.shape[1] // block_columns, "block column")
    elif A.format == "lil":
        if len(A.rows) != A.shape[0] or list(map(len, A.rows)) != list(map(len, A.data)):
            raise ValueError("A.rows and A.data differ in length; expected a value for each index")
        ends = [end(row) for row in A.rows if row for end in (min, max)]
        check_range(np.array(ends, object), A.shape[1], "column")
    elif A.format == "dia" and (A.data.ndim != 2 or A.offsets.shape != A.data.shape[:1]):
        raise ValueError(
            f"A.data has shape {A.data.shape}; expected a row for each of {A.offsets.size} offsets"
        )
