"""Launches ``A @ X`` on the kernel that suits the matrix's format and the result's dtype.

Real numbers on CSR run on the five stages, which also have the plans' formats and 16-bit floats.
Other formats and other numbers run on _products.pyx, but see complex_plans.py. Only long doubles
go to SciPy.
"""

import math

import numpy as np

from fusedmm._core.aliases import Array, Limit
from fusedmm._core.conversion import as_sparse
from fusedmm._core.dtypes import has_kernel, is_summable
from fusedmm._core.pattern import SPMM_PATTERNS
from fusedmm._core.sparse import Sparse, changed_meanwhile
from fusedmm._core.stored import STORAGES, Stored
from fusedmm._kernels import driver, products
from fusedmm._planning.state import PlanState

from .aggregation import Recorder, rows
from .arrays import plain_rows
from .complex_plans import multiply_as_reals, suits_real_kernels


def multiply(
    A: Sparse | Stored, X: Array, out: Array, limit: Limit, executable: Recorder = None
) -> None:
    """Set `out`, which has plain rows and the operands' promoted dtype, to ``A @ X``."""
    if isinstance(A, Stored):
        if is_summable(out.dtype) and _as_stored(
            A.source, A.source.format, X, out, limit, executable
        ):
            return
        A, executable = as_sparse(A.source, limit), None
    if has_kernel(out.dtype):
        rows(A, SPMM_PATTERNS["sum"], None, X, A.data, out, limit, executable)
    elif isinstance(A, PlanState) and suits_real_kernels(A, out):
        multiply_as_reals(A, X, out, limit)
    elif not (is_summable(out.dtype) and A.nnz and X.size):
        A.check()
        flat = X.reshape(len(X), math.prod(X.shape[1:])).astype(out.dtype, copy=False)
        out[...] = (A.tocsr(out.dtype) @ flat).reshape(out.shape)
    else:
        _by_rows(A, X, out, limit, executable)


def _by_rows(A: Sparse, X: Array, out: Array, limit: Limit, executable: Recorder) -> None:
    data = A.data_by_row(limit)
    if not (data.flags.c_contiguous and data.flags.aligned and is_summable(data.dtype)):
        data, executable = np.array(data, out.dtype), None
    if not _as_stored(
        Sparse(A.shape, A.nnz, A.indptr, A.indices, data), "csr", X, out, limit, executable
    ):
        A.check()
        raise changed_meanwhile()


def _as_stored(
    A: object, layout: str, X: Array, out: Array, limit: Limit, executable: Recorder
) -> bool:
    if not X.size:
        return False
    x = plain_rows(X, out.dtype, limit)
    kernels = products("_products").KERNELS
    return driver.multiply(kernels, A, STORAGES[layout], x, out, limit, executable)
