"""Products with a dense operand in any layout and dtype, of which no large copy is made.

No size is zero.
"""

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.dtypes import FLOAT32, FLOAT64
from fusedmm._core.sparse import Sparse
from fusedmm._core.stored import Stored
from fusedmm._kernels import driver, pack

from .products import multiply

_SMALL_BYTES = 2**20
_PANEL_BYTES = 128, 512  # of a row: fewer would not repay a pass over the matrix


def needs_large_copy(X: Array, dtype: DType) -> bool:
    """Return whether the kernels cannot read these rows, and a copy of them would be large."""
    if X.ndim == 1 or X.nbytes <= _SMALL_BYTES:
        return False
    return X.dtype != dtype or not driver.has_plain_rows(X)


def product(A: Sparse | Stored, X: Array, dtype: DType, limit: Limit) -> Array:
    """Return ``A @ X``. Rows that the kernels cannot read are packed, a panel at a time."""
    out = driver.empty((A.shape[0], *X.shape[1:]), dtype)
    widens = isinstance(A, Sparse) and (X.dtype, dtype) == (FLOAT32, FLOAT64)
    if not needs_large_copy(X, X.dtype if widens else dtype):
        multiply(A, X, out, limit)
    elif isinstance(A, Sparse) and 4 * A.nnz < len(X):
        A.check()
        own = Sparse((A.shape[0], A.nnz), A.nnz, A.indptr, np.arange(A.nnz), A.data, A.edge_ids)
        multiply(own, X[A.indices], out, limit)
    else:
        width, (least, most) = X.shape[1], _PANEL_BYTES
        step = min(max(width * dtype.itemsize // 256 * 64, least), most) // dtype.itemsize
        room = driver.empty((len(X), min(step, width)), dtype)
        for first in range(0, width, step):
            panel = room[:, : width - first]
            pack(X[:, first : first + step], panel, limit)
            multiply(A, panel, out[:, first : first + step], limit)
    return out
