"""Decides whether and how a sparse product under a threshold or top_k is pruned."""

import numpy as np

from fusedmm._core.sparse import Sparse
from fusedmm._kernels import Multiplication
from fusedmm._ops.spgemm import SpGEMM

_LEAST_REUSE = 100  # products for each entry of B, which must be transposed and ordered
_CUTOFF_SHARES = 0.5, 0.65, 0.8  # a higher one sums fewer products, and leaves more candidates
_MOST_SAMPLED = 64
_ROWS_PER_SAMPLED = 256


def may_prune(op: SpGEMM, B: Sparse, passes: Multiplication) -> bool:
    """Return whether the product has a cutoff, and reuses B enough for pruning to pay."""
    has_bar = op.top_k or (op.threshold or 0) > 0
    return bool(has_bar) and passes.products > _LEAST_REUSE * B.nnz


def choose_pruning(op: SpGEMM, A: Sparse, B: Sparse, passes: Multiplication) -> None:
    """Set the pruning that saves the most work on a sample of rows.

    The work is counted, not timed, so the choice never varies.
    """
    passes.order_postings(np.argsort(np.diff(B.indptr), kind="stable").astype(np.int64))
    if not passes.is_ordered:
        return
    first_rounds = [False] if (op.threshold or 0) > 0 else []
    if op.top_k:
        first_rounds.append(True)
    sample = min(A.shape[0] // _ROWS_PER_SAMPLED + 4, _MOST_SAMPLED)
    ways = [(share, is_on) for is_on in first_rounds for share in _CUTOFF_SHARES]
    saved = {(0.0, False): 0} | {way: passes.prune(*way, sample) for way in ways}
    passes.prune(*max(saved, key=saved.__getitem__))
