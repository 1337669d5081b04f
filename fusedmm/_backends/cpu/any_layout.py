"""Products with a dense operand in any layout and dtype, of which no large copy is made.

The result's dtype is float32 or float64, and no size is zero.
"""

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.pattern import SPMM_PATTERNS
from fusedmm._core.sparse import Sparse, changed_meanwhile
from fusedmm._kernels import driver, kernels_for, pack

from .arrays import readable
from .forward import rows

_SUM = SPMM_PATTERNS["sum"]
_SMALL_BYTES = 2**20
_PANEL_BYTES = 128, 512  # of a row: fewer would not repay a pass over the matrix
_MOST_PARTS = 8
_LEAST_PART = 2**15  # edges
_PART_REUSE = 16  # edges for each row of a part's result
_NARROW_BYTES = 256  # of a row


def gathered(A: Sparse, Y: Array, dtype: DType, limit: Limit) -> Array:
    """``A @ Y``. Rows that the kernels cannot read are packed, a panel of features at a time."""
    out = driver.empty((A.shape[0], *Y.shape[1:]), dtype)
    is_readable = Y.dtype in (dtype, np.float32) and driver.has_plain_rows(Y)
    if is_readable or Y.ndim == 1 or Y.nbytes <= _SMALL_BYTES:
        rows(A, _SUM, None, Y, A.data, out, limit)
    elif 4 * A.nnz < len(Y):
        A.check()
        own = Sparse((A.shape[0], A.nnz), A.nnz, A.indptr, np.arange(A.nnz), A.data, A.edge_ids)
        rows(own, _SUM, None, Y[A.indices], A.data, out, limit)
    else:
        width, (least, most) = Y.shape[1], _PANEL_BYTES
        step = min(max(width * dtype.itemsize // 256 * 64, least), most) // dtype.itemsize
        room = driver.empty((len(Y), min(step, width)), dtype)
        for first in range(0, width, step):
            panel = room[:, : width - first]
            pack(Y[:, first : first + step], panel, limit)
            rows(A, _SUM, None, panel, A.data, out[:, first : first + step], limit)
    return out


def scattered_parts(edges: int, columns: int, row_bytes: int) -> int:
    """Into how many sums `scattered` cuts the edges. Each costs a whole result."""
    most = min(edges // (_PART_REUSE * columns + _LEAST_PART), _MOST_PARTS)
    return 1 << max(most.bit_length() - 1, 0) if row_bytes <= _NARROW_BYTES else 1


def scattered(A: Sparse, X: Array, dtype: DType, limit: Limit) -> Array:
    """``A.T @ X``, for a matrix whose values are in its own order."""
    values, x = readable(A.data), readable(X.reshape(len(X), -1))
    shape = A.shape[1], x.shape[1]
    parts = scattered_parts(A.nnz, A.shape[1], x.shape[1] * dtype.itemsize)
    if parts > 1:
        values = np.ascontiguousarray(values, dtype)
    out = driver.empty((parts, *shape) if parts > 1 else shape, dtype)
    if not driver.scatter(kernels_for(dtype).SCATTER, A, values, x, out, limit):
        A.check()
        raise changed_meanwhile()
    with np.errstate(all="ignore"):
        total: Array = out.sum(axis=0) if parts > 1 else out
    return total.reshape(shape[0], *X.shape[1:])
