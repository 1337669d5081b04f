"""Smaller operands with the same product, so that a large one need not be converted whole."""

import numpy as np

from fusedmm._core.aliases import Array, DType
from fusedmm._core.dtypes import INT32, INT64
from fusedmm._core.sparse import Sparse

_CHUNK = 2**14  # entries


def is_worth_trimming(M: Sparse, dtype: DType, products: int, is_right: bool) -> bool:
    """Return whether M would be converted whole although little of it is used."""
    is_converted = M.data.dtype != dtype or (is_right and M.indices.dtype != INT32)
    return is_converted and 0 < products < (M.nnz - 2**16) // 16


def _values_at(M: Sparse, entries: Array) -> Array:
    return M.data[entries if M.edge_ids is None else M.edge_ids[entries]]


def trimmed(A: Sparse, B: Sparse) -> tuple[Sparse, Sparse]:
    """Return only the entries of A that make a product, and the rows of B that they meet."""
    is_filled = B.indptr[1:] > B.indptr[:-1]
    chunks = range(0, A.nnz, _CHUNK)
    a_entries = np.concatenate(
        [k + np.flatnonzero(is_filled[A.indices[k : k + _CHUNK]]) for k in chunks]
    )
    used, places = np.unique(A.indices[a_entries], return_inverse=True)
    starts, lengths = B.indptr[used], B.indptr[used + 1] - B.indptr[used]
    indptr = np.concatenate([[0], np.cumsum(lengths, dtype=INT64)])
    entries = np.repeat(starts - indptr[:-1], lengths) + np.arange(indptr[-1])
    a_shape, b_shape = (A.shape[0], len(used)), (len(used), B.shape[1])
    return (
        Sparse(
            a_shape,
            len(a_entries),
            np.searchsorted(a_entries, A.indptr),
            places,
            _values_at(A, a_entries),
        ),
        Sparse(b_shape, len(entries), indptr, B.indices[entries], _values_at(B, entries)),
    )
