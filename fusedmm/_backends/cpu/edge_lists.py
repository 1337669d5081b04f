"""Launches dot products on edges in any order, which spares COO its sort into CSR."""

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.dense import heads_of
from fusedmm._core.sparse import Sparse
from fusedmm._core.stored import Stored
from fusedmm._planning.state import PlanState

from .aggregation import reading
from .arrays import readable
from .launch import Extras

# CSR reads each row of X once, but needs a sort and a scatter. Up to these bytes in a row of X,
# it is faster to gather one for each edge.
_ON_A_PLAN = 64  # which has sorted already
_IN_ANY_ORDER = 128
_IN_ORDER = 512  # of rows or of columns, so that one end stays in cache
_SAMPLES = 64


def _mostly_rises(indices: Array) -> bool:
    sample = indices[:: len(indices) // _SAMPLES + 1]
    return bool(8 * np.count_nonzero(sample[1:] < sample[:-1]) < len(sample))


def suits_edge_list(A: PlanState | Stored, X: Array, out: Array) -> bool:
    """Return whether dot products on a plan or a COO matrix are faster without CSR."""
    if heads_of(out) != 1 or not X.size:
        return False
    size = X.nbytes // len(X)
    if isinstance(A, PlanState):
        return size <= _ON_A_PLAN
    return size <= _IN_ANY_ORDER or (
        size <= _IN_ORDER and (_mostly_rises(A.source.row) or _mostly_rises(A.source.col))
    )


def edge_list_dots(
    rows: Array,
    columns: Array,
    X: Array,
    Y: Array,
    values: Array | None,
    element: DType,
    out: Array,
    limit: Limit,
) -> None:
    """Set ``out[e]`` to the dot product of ``X[rows[e]]`` and ``Y[columns[e]]``, times a value."""
    one_row = Sparse((1, len(Y)), len(rows), np.array([0, len(rows)]), columns, out)
    launch = reading("EDGE_LIST", one_row, element, X, Y, True, limit)
    launch.x, launch.extras = None, Extras(y=launch.x, indices=rows)
    launch.values, launch.out = readable(values), out
    launch.run(one_row, limit)
