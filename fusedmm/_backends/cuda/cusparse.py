"""cuSPARSE's A @ X on row-major operands, and A @ B, as candidates for tuning."""

import contextlib
import importlib
from typing import Any

import numpy as np

from fusedmm._core.devices import DeviceArray

from .device import cupy
from .matrices import GpuMatrix, without_zeros

# From cusparse.h and library_types.h.
_SPMV_ALGORITHMS = {1: 2, 2: 3}  # CUSPARSE_SPMV_CSR_ALG1 and 2
_SPMM_ALGORITHMS = {1: 4, 2: 6, 3: 12}  # CUSPARSE_SPMM_CSR_ALG1 to 3
_DATA_TYPES = {4: 0, 8: 1}  # CUDA_R_32F and CUDA_R_64F


def multiply(A: GpuMatrix, X: DeviceArray, out: DeviceArray, algorithm: int) -> bool:
    """Return False if cuSPARSE does not take these operands."""
    if A.edge_ids is not None or X.dtype != out.dtype or A.data.dtype != out.dtype:
        return False
    width = X.size // A.shape[1]
    name, algorithms = ("spMV", _SPMV_ALGORITHMS) if width == 1 else ("spMM", _SPMM_ALGORITHMS)
    if algorithm not in algorithms:
        return False
    library: Any = importlib.import_module("cupy_backends.cuda.libs.cusparse")
    x, values = cupy.ascontiguousarray(X.array), cupy.ascontiguousarray(A.data.array)
    kind = _DATA_TYPES[out.dtype.itemsize]
    one, zero = np.ones(1, out.dtype), np.zeros(1, out.dtype)
    with contextlib.ExitStack() as made, contextlib.suppress(library.CuSparseError):

        def dense(array: Any) -> int:
            if width == 1:
                found: int = library.createDnVec(len(array), array.data.ptr, kind)
            else:
                order = library.CUSPARSE_ORDER_ROW
                found = library.createDnMat(len(array), width, width, array.data.ptr, kind, order)
            made.callback(library.destroyDnVec if width == 1 else library.destroyDnMat, found)
            return found

        index = library.CUSPARSE_INDEX_32I
        sparse = library.createCsr(
            *A.shape, A.nnz, A.indptr.data.ptr, A.indices.data.ptr, values.data.ptr, index, index,
            library.CUSPARSE_INDEX_BASE_ZERO, kind,
        )  # fmt: skip
        made.callback(library.destroySpMat, sparse)
        arguments = (
            cupy.cuda.device.get_cusparse_handle(),
            *[library.CUSPARSE_OPERATION_NON_TRANSPOSE] * (1 if width == 1 else 2),
            one.ctypes.data, sparse, dense(x), zero.ctypes.data, dense(out.array), kind,
            algorithms[algorithm],
        )  # fmt: skip
        scratch = cupy.empty(getattr(library, f"{name}_bufferSize")(*arguments), np.int8)
        getattr(library, name)(*arguments, scratch.data.ptr)
        return True
    return False


def sparse_product(*operands: tuple[GpuMatrix, Any]) -> tuple[Any, Any, Any] | None:
    """Of two matrices with their values by row: as ours, but sorted. None if cuSPARSE gives up."""
    library: Any = importlib.import_module("cupy_backends.cuda.libs.cusparse")
    csr_matrix = importlib.import_module("cupyx.scipy.sparse").csr_matrix
    # Copies, since CuPy sums the duplicates in place.
    a, b = (
        csr_matrix((values.copy(), M.indices.copy(), M.indptr.copy()), shape=M.shape)
        for M, values in operands
    )
    try:
        product = a @ b
    except (library.CuSparseError, MemoryError):  # its scratch grows with the products
        return None
    product.sort_indices()
    return without_zeros(product.data, product.indptr, product.indices)
