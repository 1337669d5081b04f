"""cuSPARSE's A @ X on row-major operands, and A @ B, as candidates for tuning."""

import ctypes
import functools
import importlib
import weakref
from typing import Any

import numpy as np
import scipy.sparse

from fusedmm._core.devices import DeviceArray
from fusedmm._planning.features import Features

from . import tape
from .device import cupy
from .matrices import GpuMatrix, without_zeros

# From cusparse.h and library_types.h.
_SPMV_ALGORITHMS = {1: 2, 2: 3}  # CUSPARSE_SPMV_CSR_ALG1 and 2
_SPMM_ALGORITHMS = {1: 4, 2: 6, 3: 12}  # CUSPARSE_SPMM_CSR_ALG1 to 3
_DATA_TYPES = {4: 0, 8: 1}  # CUDA_R_32F and CUDA_R_64F


def _binding() -> Any:
    """Return CuPy's binding to cuSPARSE.

    It is read as an attribute, since only then does CuPy first load NVIDIA's library.
    """
    return importlib.import_module("cupy_backends.cuda.libs").cusparse


@functools.cache
def _library() -> ctypes.CDLL:
    """Load cuSPARSE itself, for the preprocessing that CuPy does not bind."""
    finder: Any = importlib.import_module("cuda.pathfinder")
    return ctypes.CDLL(finder.load_nvidia_dynamic_lib("cusparse").abs_path)


@functools.cache
def is_installed() -> bool:
    try:
        _binding()
    except ImportError:
        return False
    return True


def takes(F: Features) -> bool:
    """Return whether cuSPARSE multiplies this matrix by a dense one. No entry may repeat."""
    parts = np.ones(F.edges, bool), F.indices, F.indptr
    pattern = scipy.sparse.csr_array(parts, (F.rows, F.columns), copy=True)
    pattern.sum_duplicates()
    return pattern.nnz == F.edges and is_installed()


class _Product:
    """Descriptors and a preprocessed buffer, for one thread's handle and one stream."""

    def __init__(self, A: GpuMatrix, x: Any, out: Any, width: int, algorithm: int) -> None:
        binding, kind = _binding(), _DATA_TYPES[out.dtype.itemsize]
        name, form = ("spMV", "Vec") if width == 1 else ("spMM", "Mat")
        self.values, self.factors = (
            cupy.ascontiguousarray(A.data.array),
            np.array([1, 0], out.dtype),
        )

        def owned(descriptor: int, destroy: Any) -> int:
            weakref.finalize(self, destroy, descriptor).atexit = False
            return descriptor

        def dense(array: Any) -> int:
            if width == 1:
                made = binding.createDnVec(len(array), array.data.ptr, kind)
            else:
                order = binding.CUSPARSE_ORDER_ROW
                made = binding.createDnMat(len(array), width, width, array.data.ptr, kind, order)
            return owned(made, getattr(binding, f"destroyDn{form}"))

        index = binding.CUSPARSE_INDEX_32I
        sparse = binding.createCsr(
            *A.shape,
            A.nnz,
            A.indptr.data.ptr,
            A.indices.data.ptr,
            self.values.data.ptr,
            index,
            index,
            binding.CUSPARSE_INDEX_BASE_ZERO,
            kind,
        )
        handle, one = cupy.cuda.device.get_cusparse_handle(), self.factors.ctypes.data
        operations = [binding.CUSPARSE_OPERATION_NON_TRANSPOSE] * (1 if width == 1 else 2)
        self.x, self.out = dense(x), dense(out)
        pointers = one, owned(sparse, binding.destroySpMat), self.x, one + out.itemsize, self.out
        arguments = handle, *operations, *pointers, kind, algorithm
        self.buffer = cupy.empty(getattr(binding, f"{name}_bufferSize")(*arguments), np.int8)
        self.point = getattr(binding, f"dn{form}SetValues")
        self.run = functools.partial(getattr(binding, name), *arguments, self.buffer.data.ptr)

        # It is optional, so its status does not matter. That of SpMV came with CUDA 12.4.
        if preprocess := getattr(_library(), f"cusparseS{name[1:]}_preprocess", None):
            binding.setStream(handle, cupy.cuda.get_current_stream().ptr)
            address = ctypes.c_void_p
            addresses = map(address, pointers)
            preprocess(
                address(handle),
                *operations,
                *addresses,
                kind,
                algorithm,
                address(self.buffer.data.ptr),
            )


def multiply(A: GpuMatrix, X: DeviceArray, out: DeviceArray, algorithm: int) -> bool:
    """Compute ``out = A @ X`` in cuSPARSE, or return False if it does not take these operands."""
    if A.edge_ids is not None or not X.dtype == A.data.dtype == out.dtype or not is_installed():
        return False
    width = X.size // A.shape[1]
    algorithms = _SPMV_ALGORITHMS if width == 1 else _SPMM_ALGORITHMS
    if algorithm not in algorithms:
        return False
    product = functools.partial(_multiply, A, width, algorithms[algorithm])
    try:
        tape.perform(product, X.array, out.array)
    except _binding().CuSparseError:
        return False
    return True


def _multiply(A: GpuMatrix, width: int, algorithm: int, X: Any, out: Any) -> None:
    x, handle = cupy.ascontiguousarray(X), cupy.cuda.device.get_cusparse_handle()
    key = "cuSPARSE", width, algorithm, handle, cupy.cuda.get_current_stream().ptr
    product = A.kept(key, lambda: _Product(A, x, out, width, algorithm))
    product.point(product.x, x.data.ptr)
    product.point(product.out, out.data.ptr)
    product.run()


def sparse_product(*operands: tuple[GpuMatrix, Any]) -> tuple[Any, Any, Any] | None:
    """Multiply two matrices in cuSPARSE, each given with its values by row.

    Return the values, indptr and sorted indices, or None if cuSPARSE gives up.
    """
    if not is_installed():
        return None
    csr_matrix = importlib.import_module("cupyx.scipy.sparse").csr_matrix
    # Copies, since CuPy sums the duplicates in place.
    a, b = (
        csr_matrix((values.copy(), M.indices.copy(), M.indptr.copy()), shape=M.shape)
        for M, values in operands
    )
    try:
        product = a @ b
    except (_binding().CuSparseError, MemoryError):  # its scratch grows with the products
        return None
    product.sort_indices()
    return without_zeros(product.data, product.indptr, product.indices)
