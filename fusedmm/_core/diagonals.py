"""Turns a DIA matrix, or the product of two, into CSR without listing its products one by one."""

from typing import cast

import numpy as np

from fusedmm._kernels import products

from . import system
from .aliases import Array, DType, Limit
from .dtypes import INT64
from .memory import SURELY_FITS
from .stored import Stored

_MOST_TERMS = 2**12  # pairs of diagonals; the sums of more would not stay in cache
_IDENTITY = np.zeros(1, INT64)


def _offsets(M: Stored) -> Array:
    """Return a copy of the offsets, with those that lie outside the matrix moved next to it."""
    offsets: Array = np.minimum(np.maximum(M.source.offsets, -M.shape[0], dtype=INT64), M.shape[1])
    return offsets


def csr_of_diagonals(
    A: Stored, B: Stored | None, dtype: DType, limit: Limit
) -> tuple[Array, Array, Array] | None:
    """Return the values, indices and indptr of `A`, or of ``A @ B``.

    The result is None where the general way is needed: for very many diagonals, for a result that
    may not fit, and for a product with a NaN.
    """
    shape = A.shape if B is None else (A.shape[0], B.shape[1])
    terms = len(A.data) * (1 if B is None else len(B.data))
    if terms > _MOST_TERMS or max(shape[0] * terms, *shape, A.shape[1]) >= 2**31:
        return None
    size = shape[0] * terms * (4 + dtype.itemsize)
    if size > SURELY_FITS and size > system.memory_bytes() // 2:
        return None
    left = A.data.astype(dtype, copy=False), _offsets(A)
    right = (None, _IDENTITY) if B is None else (B.data.astype(dtype, copy=False), _offsets(B))
    arrays = products("_diagonals").multiply(shape, A.shape[1], *left, *right, limit)
    return cast("tuple[Array, Array, Array] | None", arrays)
