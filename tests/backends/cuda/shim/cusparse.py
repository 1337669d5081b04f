"""The calls of CuPy's binding to cuSPARSE that the back end makes, done by SciPy."""

import ctypes

import numpy as np
import scipy.sparse

_REALS = {0: ctypes.c_float, 1: ctypes.c_double}
_CONSTANTS = {"INDEX_32I": 2, "INDEX_BASE_ZERO": 0, "OPERATION_NON_TRANSPOSE": 0, "ORDER_ROW": 2}


class CuSparseError(RuntimeError):
    pass


def _at(pointer, c_type, *shape):
    return np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(c_type)), shape)


def _csr(rows, columns, nnz, indptr, indices, values, indptr_type, index_type, base, kind):
    assert (indptr_type, index_type, base) == (2, 2, 0)
    places = _at(indices, ctypes.c_int32, nnz), _at(indptr, ctypes.c_int32, rows + 1)
    return scipy.sparse.csr_array((_at(values, _REALS[kind], nnz), *places), (rows, columns))


def _dense(rows, columns, stride, values, kind, order):
    assert (stride, order) == (columns, 2)
    return _at(values, _REALS[kind], rows, columns)


def _spmv(handle, operation, alpha, A, x, beta, y, kind, algorithm, scratch):
    assert (operation, _at(alpha, _REALS[kind], 1), _at(beta, _REALS[kind], 1)) == (0, 1, 0)
    if algorithm == 12:  # so that a refusal is met too
        raise CuSparseError("CUSPARSE_STATUS_NOT_SUPPORTED")
    y[...] = A @ x


MEMBERS = {f"CUSPARSE_{name}": value for name, value in _CONSTANTS.items()} | {
    "CuSparseError": CuSparseError,
    "createCsr": _csr,
    "createDnVec": lambda size, values, kind: _at(values, _REALS[kind], size),
    "createDnMat": _dense,
    **dict.fromkeys(("destroySpMat", "destroyDnVec", "destroyDnMat"), lambda made: None),
    **dict.fromkeys(("spMV_bufferSize", "spMM_bufferSize"), lambda *arguments: 8),
    "spMV": _spmv,
    "spMM": lambda handle, first, second, *others: _spmv(handle, first + second, *others),
}
