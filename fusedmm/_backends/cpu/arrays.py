"""Brings arrays into the form that the kernels read and write."""

from typing import TypeVar

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.dtypes import FLOAT32
from fusedmm._core.sparse import Sparse
from fusedmm._kernels import driver, pack

_Maybe = TypeVar("_Maybe", Array, Array | None)
_CACHED_BYTES = 2**15


def plain_rows(features: _Maybe, dtype: DType, limit: Limit = lambda: 1) -> _Maybe:
    if features is None or (features.dtype == dtype and driver.has_plain_rows(features)):
        return features
    copy = driver.empty(features.shape, dtype)
    if features.ndim == 2 and features.nbytes > _CACHED_BYTES:
        pack(features, copy, limit)
    else:
        copy[...] = features
    return copy


def plain_each(dtype: DType, *arrays: Array) -> list[Array]:
    """An array that comes twice is converted once, and stays one."""
    distinct = {id(array): array for array in arrays}
    plain = {key: plain_rows(array, dtype) for key, array in distinct.items()}
    return [plain[id(array)] for array in arrays]


def readable(values: _Maybe) -> _Maybe:
    if values is None:
        return None
    if values.dtype.type is np.longdouble:  # only 16-bit features get here with these
        return values.astype(FLOAT32)
    if values.dtype.isnative and values.flags.aligned:
        return values
    return values.astype(values.dtype.newbyteorder("="))


def writable(out: _Maybe) -> _Maybe:
    return out if out is None or driver.has_plain_rows(out) else driver.empty(out.shape, out.dtype)


def deliver(written: Array | None, out: Array | None) -> None:
    if written is not out and out is not None:
        out[...] = written


def check_ids_fit(A: Sparse, real: DType) -> None:
    """A maximum's winners are edge ids in words as wide as a real."""
    if A.nnz > 2 ** (8 * real.itemsize):
        raise ValueError(f"A has {A.nnz} edges; the gradient of max or min needs float64 for that")
