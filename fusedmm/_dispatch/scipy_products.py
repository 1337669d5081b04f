"""An accelerated matrix's products, on operands that SciPy has checked.

Each gives None where SciPy's own code is as fast, or where no kernel has the result's dtype.
"""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from fusedmm._backends.cpu.any_layout import scattered_parts
from fusedmm._core.aliases import Array, DType
from fusedmm._core.conversion import as_sparse, transpose_of_csc
from fusedmm._core.dtypes import FLOAT32, FLOAT64, INT64
from fusedmm._core.threads import default_threads
from fusedmm._ops.spgemm import SpGEMM

from . import dense_product, execute

_LEAST_WORK = 2**17  # edges times features
_LEAST_PICKED_WIDTH = 16  # from which threads gain by picking their own edges
_WHOLE = SpGEMM(top_k=None, sorts_indices=False)


@functools.cache
def _kernel_dtype(*dtypes: DType) -> DType | None:
    if not all(dtype.kind in "biuf" and dtype.isnative and dtype.char != "e" for dtype in dtypes):
        return None
    dtype = np.result_type(*dtypes)
    return dtype if dtype in (FLOAT32, FLOAT64) else None


def _scipy_is_as_fast(M: Any, X: Array, dtype: DType) -> bool:
    nnz, rows, width = M.nnz, M.shape[0], X.size // len(X)
    if width == 1 and default_threads() == 1:  # its loop is as good as ours on one thread
        return True
    if M.format == "csc" and width < _LEAST_PICKED_WIDTH:
        return scattered_parts(nnz, rows, width * dtype.itemsize) == 1
    if width == 1 or (X.flags.c_contiguous and X.dtype == dtype):  # it skips rows with no edges
        return bool(nnz <= rows or nnz * (width + 4) < _LEAST_WORK)
    return bool(nnz + len(X) <= rows)  # and it copies all of any other operand


def by_vector(M: Any, x: Array) -> Array | None:
    return None if len(M.data) < _LEAST_WORK else by_dense(M, x)


def by_dense(M: Any, X: Array) -> Array | None:
    if len(M.data) * (X.shape[-1] + 4) + X.size < _LEAST_WORK:
        return None
    dtype = _kernel_dtype(M.dtype, X.dtype)
    if dtype is None or len(M.shape) != 2 or X.ndim > 2 or not (X.size and M.nnz):
        return None
    if _scipy_is_as_fast(M, X, dtype):
        return None
    is_csc = M.format == "csc"
    A = transpose_of_csc(M) if is_csc else as_sparse(M)
    return dense_product(A, X, dtype, default_threads, transposes=is_csc)


def by_sparse(M: Any, other: Any) -> scipy.sparse.csr_array | None:
    """Return a CSR array whose attributes are those of the product in the format of `M`."""
    if len(M.shape) != 2 or len(other.shape) != 2 or _kernel_dtype(M.dtype, other.dtype) is None:
        return None
    if other.format not in ("csr", "csc"):
        other = other.asformat(M.format)
    is_csc = M.format == "csc"
    A, B = (other, M) if is_csc else (M, other)
    if B.format == M.format and 64 * A.nnz < M.shape[1] and B.nnz > _LEAST_WORK:
        return None  # checking all of B's indices would take longer than the product
    if is_csc:  # the rows of the transposes' product are the result's columns
        A, B = (transpose_of_csc(X) if X.format == "csc" else X.T for X in (A, B))
    product: scipy.sparse.csr_array = execute(_WHOLE, A, (B, None, None), default_threads)
    vars(product)["_shape"] = M.shape[0], other.shape[1]
    if isinstance(M, scipy.sparse.sparray) and _has_wide_indices(M, other) and len(product.data):
        product.indices = product.indices.astype(INT64, copy=False)
        product.indptr = product.indptr.astype(INT64, copy=False)
    return product


def _has_wide_indices(*matrices: Any) -> bool:
    return any(matrix.indices.dtype == INT64 for matrix in matrices)
