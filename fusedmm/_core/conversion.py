"""Reads the forms in which users hold a sparse matrix."""

import re
from typing import Any

import numpy as np
import scipy.sparse

from .aliases import Array, Limit
from .devices import is_cupy_sparse
from .diagonals import csr_of_diagonals
from .dtypes import INT32, INT64, is_number
from .memory import TooLargeError
from .sparse import Sparse, check_indptr, check_range, check_rows_fit, from_coordinates, grouped
from .stored import as_stored
from .tensors import constant_array, index_tensors, is_sparse_tensor, refuse_gradient, stored_values
from .threads import default_threads


class Snapshot:
    """The base class of `Plan`, by which the layers below it recognise one."""

    _state: Sparse


def checked_sparse(matrix: Any, name: str, limit: Limit) -> Sparse:
    """Convert a matrix and check every index, calling it `name` in errors."""
    try:
        sparse = as_sparse(matrix, limit)
        if type(sparse) is Sparse:  # a plan's has been checked
            sparse.check(limit)
    except (TypeError, ValueError, TooLargeError) as error:
        raise type(error)(re.sub(r"\bA\b", name, str(error))) from None
    return sparse


def as_sparse(A: Any, limit: Limit = default_threads) -> Sparse:
    """Convert any supported sparse matrix to `Sparse`, without checking its column indices."""
    if isinstance(A, Snapshot):
        return A._state
    if isinstance(A, Sparse):
        return A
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


def from_tensor(A: Any, data: Array, limit: Limit = default_threads) -> Sparse:
    """Return the structure of a PyTorch sparse tensor, with these values."""
    lines, columns = map(constant_array, index_tensors(A))
    shape = A.shape[0], A.shape[1]
    if A.is_sparse:
        return from_coordinates(
            shape, as_indices(lines, "A"), as_indices(columns, "A"), _data(data), limit
        )
    indptr, indices, data = compressed(lines, columns, data, shape[0])
    return Sparse(shape, len(data), indptr, indices, data)


def _from_scipy(A: Any, limit: Limit) -> Sparse:
    shape, layout = A.shape, A.format
    if len(shape) != 2:
        raise ValueError(f"A has shape {shape}; expected two dimensions")
    if layout == "csr":
        indptr, indices, data = compressed(A.indptr, A.indices, A.data, shape[0])
        return Sparse(shape, len(data), indptr, indices, data, None, A)
    if layout == "csc":
        indptr, rows, data = compressed(A.indptr, A.indices, A.data, shape[1])
        check_indptr(indptr)
        sparse = grouped(shape, rows, indptr, True, data, limit)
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
        check_rows_fit(shape)
        stored = as_stored(A) if layout == "dia" else None
        if arrays := stored and csr_of_diagonals(stored, None, A.data.dtype, limit):
            data, indices, indptr = arrays
            sparse = Sparse(shape, len(data), indptr, indices, data)
        else:
            sparse = _from_scipy(A.tocsr(), limit)
    sparse.source = A
    return sparse


def transpose_of_csc(A: Any) -> Sparse:
    """Return the transpose of a CSC matrix as CSR, sharing the matrix's arrays."""
    indptr, indices, data = compressed(A.indptr, A.indices, A.data, A.shape[1])
    return Sparse(A.shape[::-1], len(data), indptr, indices, data)


def compressed(indptr: Any, indices: Any, data: Any, lines: int) -> tuple[Array, Array, Array]:
    """Check the lengths of a CSR or CSC matrix's arrays, and return them without spare room."""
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


def as_indices(indices: Any, name: str) -> Array:
    """Return indices as a contiguous, aligned vector of int32 or int64."""
    array = np.asarray(indices)
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}; expected one dimension")
    if array.dtype not in (INT32, INT64):
        if array.dtype.kind not in "iu":
            raise TypeError(f"{name} has dtype {array.dtype}; expected int32 or int64")
        return array.astype(INT64)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _data(values: Any) -> Array:
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"A.data has shape {array.shape}; expected one dimension")
    if not is_number(array.dtype):
        raise TypeError(f"A has dtype {array.dtype}; expected numbers")
    return array


def _check_convertible(A: Any) -> None:
    """Check the arrays of a BSR, LIL or DIA matrix, which SciPy's conversions to CSR trust."""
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
