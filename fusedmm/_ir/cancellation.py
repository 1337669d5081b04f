"""Tests whether the sums that a rewrite takes apart would lose digits on the data at hand.

``(a - b) @ W`` is far cheaper as ``a @ W - b @ W``, but its rounding error then grows with ``a``
and ``b``, and not with their difference. That is harmless for ordinary features and ruinous for
coordinates far from the origin. So each call measures the ratio of the two on a sample of edges:
some spread evenly, and some at the rows with the largest values, which may form a distant cluster.
The sample follows from the operands alone, so a repeated call decides alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.dtypes import FLOAT64, real_dtype
from fusedmm._core.sparse import Sparse

from . import expression as ir
from .expression import ROW, SHARED, Kind, Node
from .interpreter import evaluate, widened
from .kernels import DEGREES, Kernel
from .operations import Op

_MOST_RATIO = 5  # of the sizes, which is about the factor by which the error grows
_RUINOUS_RATIO = 10_000
_SPREAD_EDGES, _EDGES_OF_A_ROW = 32, 8


class Split(NamedTuple):
    """A sum that a rewrite takes apart. Rounding errors are in proportion to these two sizes."""

    apart: Node  # the size of the terms
    whole: Node  # the size of what was computed from their sum

    @classmethod
    def of(cls, total: Node) -> "Split":
        """Describe a sum whose terms are added up over the edges separately."""
        return cls(terms_size(total), ir.apply(Op.ABSOLUTE, total))


def terms_size(total: Node) -> Node:
    """Return ``|a| + |b|`` for a sum or a difference of `a` and `b`."""
    return ir.apply(Op.ADD, *(ir.apply(Op.ABSOLUTE, term) for term in total.args))


def _samples(A: Sparse, row_arrays: Sequence[Array]) -> list[Array]:
    """Return groups of places in the matrix's row order."""
    count = min(_SPREAD_EDGES, A.nnz)
    samples = [np.arange(count) * A.nnz // count]
    for array in row_arrays:
        extremes = array.argmax(), array.argmin()
        row = max(extremes, key=lambda place: abs(array.flat[place])) // array[0].size
        if A.indptr[row] == A.indptr[row + 1]:  # so it takes a slower search among the others
            sizes = abs(array).reshape(len(array), -1).max(1)
            row = np.where(np.diff(A.indptr) > 0, sizes, -1).argmax()
        start, stop = int(A.indptr[row]), int(A.indptr[row + 1])
        samples.append(np.arange(start, min(stop, start + _EDGES_OF_A_ROW)))
    return samples


def _ratios(split: Split, known: dict[Node, Array]) -> Array:
    """Return, for each sampled edge, how much larger the terms are than what their sum gave."""
    before, after = (evaluate(size, known, FLOAT64) for size in split)
    before, after = (size.reshape(len(size), -1).sum(1) for size in (before, after))
    return np.where(before == 0, 0, before / after)


def _cancels(ratios: Array) -> bool:
    """Return whether most edges lose digits, or any loses most. A self-loop's ratio is infinite."""
    is_ruined = np.isfinite(ratios) & (ratios > _RUINOUS_RATIO)
    return bool(2 * np.count_nonzero(~(ratios <= _MOST_RATIO)) > len(ratios) or is_ruined.any())


def _needs_whole_rows(node: Node) -> bool:
    """Return whether the node cannot be computed from a sample of the edges."""
    if node.op is Op.INPUT:
        return node is DEGREES or isinstance(node.detail.name, Kernel)
    return node.op in (Op.SOFTMAX, Op.SCATTER)


def would_cancel(splits: Sequence[Split], A: Sparse, array_of: Callable[[Node], Array]) -> bool:
    """Return whether any of the splits would lose digits. `array_of` gives a leaf's values."""
    if not splits or not A.nnz:
        return False
    nodes = ir.in_order(size for split in splits for size in split)
    if any(map(_needs_whole_rows, nodes)):
        return True
    arrays = {node: array_of(node) for node in nodes if node.op is Op.INPUT and node.size}
    of_rows = [
        widened(array, leaf.kind, real_dtype(array.dtype))
        for leaf, array in arrays.items()
        if leaf.side == ROW and leaf.kind is Kind.REAL
    ]
    samples = _samples(A, of_rows)
    places = np.concatenate(samples)
    # The kernel has yet to check the matrix, and will name any fault that is clipped here.
    rows = np.searchsorted(A.indptr, places.astype(A.indptr.dtype), "right") - 1
    ids = places if A.edge_ids is None else A.edge_ids.take(places, mode="clip")
    by_side = places, rows, A.indices.take(places, mode="clip"), ids
    known = {ir.edge_id(): ids.astype(np.int64).view(FLOAT64)}
    for leaf, array in arrays.items():
        index = by_side[leaf.side]
        sampled = array[None] if leaf.side == SHARED else array[np.clip(index, 0, len(array) - 1)]
        known[leaf] = widened(sampled, leaf.kind, FLOAT64)
    cuts = np.cumsum([len(sample) for sample in samples[:-1]], dtype=int)
    with np.errstate(all="ignore"):
        groups = [group for split in splits for group in np.split(_ratios(split, known), cuts)]
    return any(map(_cancels, groups))
