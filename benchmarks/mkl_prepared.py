"""MKL's inspector-executor calls, with the handle made and optimised beforehand."""

import ctypes
import os
import weakref

import numpy as np
import scipy.sparse

from fusedmm._bench.peers import start_mkl
from fusedmm._core.aliases import Array
from fusedmm._core.timing import Timed

# From mkl_spblas.h.
NON_TRANSPOSE, ZERO_BASED, ROW_MAJOR, MEMORY_AGGRESSIVE, NOT_SUPPORTED = 10, 0, 101, 81, 6
EXPECTED_CALLS = 100_000


class Description(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("mode", ctypes.c_int), ("diag", ctypes.c_int))


GENERAL = Description(20, 42, 50)


def _address(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def prepared_product(A: scipy.sparse.csr_array, X: Array) -> Timed:
    """``A @ X`` into a new array, after ``mkl_sparse_optimize`` for this very product."""
    start_mkl()
    mkl = ctypes.CDLL(os.environ["MKL_RT"])
    letter, real = ("s", ctypes.c_float) if X.dtype == np.float32 else ("d", ctypes.c_double)
    indptr, indices = A.indptr.astype(np.int32), A.indices.astype(np.int32)
    handle, arrays = ctypes.c_void_p(), (indptr, indptr[1:], indices, A.data.astype(X.dtype))

    def call(name: str, *arguments: object, allowed: tuple[int, ...] = (0,)) -> None:
        if (status := getattr(mkl, f"mkl_sparse_{name}")(*arguments)) not in allowed:
            raise RuntimeError(f"mkl_sparse_{name} returned {status}")

    call(f"{letter}_create_csr", ctypes.byref(handle), ZERO_BASED, *A.shape, *map(_address, arrays))
    call("set_memory_hint", handle, MEMORY_AGGRESSIVE)
    if X.ndim == 1:
        call("set_mv_hint", handle, NON_TRANSPOSE, GENERAL, EXPECTED_CALLS)
    else:
        call("set_mm_hint", handle, NON_TRANSPOSE, GENERAL, ROW_MAJOR, X.shape[1], EXPECTED_CALLS)
    call("optimize", handle, allowed=(0, NOT_SUPPORTED))
    run = getattr(mkl, f"mkl_sparse_{letter}_{'mv' if X.ndim == 1 else 'mm'}")
    width = X.shape[1:]
    before = NON_TRANSPOSE, real(1), handle, GENERAL
    before += (ROW_MAJOR, _address(X), *width, *width) if width else (_address(X),)
    before += (real(0),)

    def product(kept: object = (X, arrays)) -> Array:
        out = np.empty((A.shape[0], *width), X.dtype)
        run(*before, _address(out), *width)
        return out

    weakref.finalize(product, mkl.mkl_sparse_destroy, handle)
    return product
