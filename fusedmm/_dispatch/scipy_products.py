"""An accelerated matrix's products, on operands that SciPy has checked.

Each gives None where SciPy's own code is as fast, or where no kernel has the result's dtype.
"""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from fusedmm._backends.cpu.any_layout import needs_large_copy
from fusedmm._core.aliases import Array, DType
from fusedmm._core.conversion import as_sparse, transpose_of_csc
from fusedmm._core.dtypes import INT64, is_summable
from fusedmm._core.stored import as_stored
from fusedmm._core.threads import default_threads
from fusedmm._ops.products import SpMM
from fusedmm._ops.spgemm import SpGEMM

from . import SCIPY_EXECUTABLES, dense_product, execute

_MANY_ENTRIES = 2**17
_PRODUCT, _WHOLE = SpMM(), SpGEMM(top_k=None, sorts_indices=False)
_PRODUCT_KEY = _PRODUCT.cache_key()


@functools.cache
def _kernel_dtype(*dtypes: DType) -> DType | None:
    return np.result_type(*dtypes) if all(map(is_summable, dtypes)) else None


def _scipy_is_as_fast(M: Any, X: Array) -> bool:
    """Return whether most rows are empty. SciPy never touches their memory, and we clear it."""
    return bool(len(M.data) + (0 if X.flags.c_contiguous else len(X)) <= M.shape[0])


def by_dense(M: Any, X: Array) -> Array | None:
    dtype = _kernel_dtype(M.data.dtype, X.dtype)
    if dtype is None or len(M.shape) != 2 or X.ndim > 2 or _scipy_is_as_fast(M, X):
        return None
    if table := SCIPY_EXECUTABLES.get(type(M)):
        product: Array | None = table.run(_PRODUCT_KEY, M, (X,), default_threads)
        if product is not None:
            return product
    if not (X.size and M.nnz):
        return None
    if needs_large_copy(X, dtype):
        return dense_product(as_stored(M) or as_sparse(M), X, dtype, default_threads)
    first: Array = execute(_PRODUCT, M, (X,), default_threads)
    return first


def by_sparse(M: Any, other: Any) -> scipy.sparse.csr_array | None:
    """Return a CSR array whose attributes are those of the product in the format of `M`."""
    if len(M.shape) != 2 or len(other.shape) != 2 or _kernel_dtype(M.dtype, other.dtype) is None:
        return None
    if other.format not in ("csr", "csc"):
        other = other.asformat(M.format)
    is_csc = M.format == "csc"
    A, B = (other, M) if is_csc else (M, other)
    if B.format == M.format and 64 * A.nnz < M.shape[1] and B.nnz > _MANY_ENTRIES:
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
