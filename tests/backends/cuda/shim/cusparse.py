"""The calls of CuPy's binding to cuSPARSE that the back end makes, done by SciPy."""

import ctypes
import functools
import itertools
import types

import numpy as np
import scipy.sparse

from . import kernels

_REALS = {0: ctypes.c_float, 1: ctypes.c_double}
_CONSTANTS = {"INDEX_32I": 2, "INDEX_BASE_ZERO": 0, "OPERATION_NON_TRANSPOSE": 0, "ORDER_ROW": 2}


descriptors, _numbers = {}, itertools.count(1)


class CuSparseError(RuntimeError):
    pass


def _at(pointer, c_type, *shape):
    return np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(c_type)), shape)


def _csr(rows, columns, nnz, indptr, indices, values, indptr_type, index_type, base, kind):
    assert (indptr_type, index_type, base) == (2, 2, 0)
    places = _at(indices, ctypes.c_int32, nnz), _at(indptr, ctypes.c_int32, rows + 1)
    matrix = scipy.sparse.csr_array((_at(values, _REALS[kind], nnz), *places), (rows, columns))
    if matrix.tocoo().tocsr().nnz < nnz:  # cuSPARSE promises nothing if an entry repeats
        raise CuSparseError("CUSPARSE_STATUS_INVALID_VALUE")
    return _described(matrix)


def _described(matrix):
    descriptors[number := next(_numbers)] = matrix
    return number


def _dense(rows, columns, stride, values, kind, order):
    assert (stride, order) == (columns, 2)
    return _described(_at(values, _REALS[kind], rows, columns))


def _set_values(descriptor, pointer):
    old = descriptors[descriptor]
    descriptors[descriptor] = _at(pointer, np.ctypeslib.as_ctypes_type(old.dtype), *old.shape)


def _spmv(handle, operation, alpha, A, x, beta, y, kind, algorithm, scratch):
    assert (operation, _at(alpha, _REALS[kind], 1), _at(beta, _REALS[kind], 1)) == (0, 1, 0)
    if algorithm == 12:  # so that a refusal is met too
        raise CuSparseError("CUSPARSE_STATUS_NOT_SUPPORTED")
    descriptors[y][...] = descriptors[A] @ descriptors[x]


@functools.cache
def loaded_library(name):
    """As cuda.pathfinder gives it. It notes the matrix that was preprocessed last."""
    rest = (
        "void *, void *A, void *, void *, void *, int, int, void *) { preprocessed = A; return 0; }"
    )
    source = f"""extern "C" {{
        void *preprocessed;
        int cusparseSpMV_preprocess(void *, int, {rest}
        int cusparseSpMM_preprocess(void *, int, int, {rest}
    }}"""
    return types.SimpleNamespace(abs_path=kernels.library(source))


MEMBERS = {f"CUSPARSE_{name}": value for name, value in _CONSTANTS.items()} | {
    "CuSparseError": CuSparseError,
    "createCsr": _csr,
    "createDnVec": lambda size, values, kind: _described(_at(values, _REALS[kind], size)),
    "createDnMat": _dense,
    **dict.fromkeys(("dnVecSetValues", "dnMatSetValues"), _set_values),
    **dict.fromkeys(("destroySpMat", "destroyDnVec", "destroyDnMat"), descriptors.pop),
    **dict.fromkeys(("spMV_bufferSize", "spMM_bufferSize"), lambda *arguments: 8),
    "setStream": lambda handle, stream: None,
    "spMV": _spmv,
    "spMM": lambda handle, first, second, *others: _spmv(handle, first + second, *others),
}
