"""Keeps the structure of two plans' product, once they have met twice."""

import numpy as np
import scipy.sparse

from fusedmm._core import system
from fusedmm._core.aliases import DType, Limit
from fusedmm._core.dtypes import FLOAT32, INT32
from fusedmm._core.sparse import Sparse, trusted_csr
from fusedmm._kernels import KnownProduct, driver
from fusedmm._ops.spgemm import SpGEMM
from fusedmm._planning.state import PlanState

from .product import Product, contiguous, dense_from

_MEMORY_SHARE = 1 / 8


def known_product(op: SpGEMM, A: PlanState, B: PlanState, limit: Limit) -> KnownProduct | None:
    """Return the recorded structure of A @ B, recording it when the plans meet again.

    The result is None the first time, and for a product that cannot be recorded.
    """
    met = A.structure.products.setdefault(B.structure, {})
    order = op.sorts_indices
    if order not in met:
        met[order] = []
        return None
    records: list[KnownProduct | None] = met[order]
    if not records:
        records[:] = [_recorded(op, A, B, limit)]
    return records[0]


def _recorded(op: SpGEMM, A: Sparse, B: Sparse, limit: Limit) -> KnownProduct | None:
    """Record the structure of A @ B from a product of ones, in which nothing cancels."""
    a, b = (Sparse(M.shape, M.nnz, M.indptr, M.indices, np.ones(M.nnz, FLOAT32)) for M in (A, B))
    product = Product(op, a, b, None, None, FLOAT32, limit)
    products = product.passes.products
    if B.indices.dtype != INT32 or dense_from(B.shape[1], products):
        return None
    entries = product.result()
    most_bytes = 4 * entries.nnz + 2 * min(products, 8 * entries.nnz + 24 * A.nnz)
    if entries.indices.dtype != INT32 or most_bytes > _MEMORY_SHARE * system.memory_bytes():
        return None
    indices = entries.indices.copy()  # without its spare room
    return KnownProduct(A, B, entries.indptr, indices, product.passes.row_products, limit)


def repeat(
    known: KnownProduct, A: Sparse, B: Sparse, dtype: DType, limit: Limit
) -> scipy.sparse.csr_array:
    """Compute A @ B into its recorded structure."""
    a, b = (contiguous(M.data_by_row(limit), dtype) for M in (A, B))
    indices, values = (driver.empty((known.indptr[-1],), kind) for kind in (INT32, dtype))
    has_zeros = known.multiply(A, a, B, b, indices, values, limit)
    product = trusted_csr(values, indices, known.indptr.copy(), (A.shape[0], B.shape[1]))
    if has_zeros:
        product.eliminate_zeros()
    return product
