"""Runs a pass with NumPy, over blocks of edges of a bounded size."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.sparse import Sparse

from . import expression as ir
from .expression import Node
from .interpreter import evaluate, narrowed, widened
from .passes import Pass, Result

_BLOCK_ELEMENTS = 2**21  # over all of a block's nodes


class _Block:
    def __init__(self, work: Pass, A: Sparse, inputs: Sequence[Array], places: Array) -> None:
        self.real = real_dtype(work.element)
        self.rows = np.searchsorted(A.indptr, places.astype(A.indptr.dtype), "right") - 1
        self.ids = places if A.edge_ids is None else A.edge_ids[places]
        self.starts = np.flatnonzero(np.diff(self.rows, prepend=-1))
        self.distinct_rows = self.rows[self.starts]
        by_side = (slice(None), self.rows, A.indices[places], self.ids)
        self._known = {
            leaf: widened(array[by_side[leaf.side]], leaf.kind, self.real)
            for leaf, array in zip(work.inputs, inputs, strict=True)
        }
        self._known[ir.edge_id()] = self.ids.astype(f"i{self.real.itemsize}").view(self.real)

    def __getitem__(self, node: Node) -> Array:
        values = evaluate(node, self._known, self.real)
        return np.broadcast_to(values, (len(self.rows), *node.shape))

    def add_by_row(self, sums: Array, values: Array) -> None:
        sums[self.distinct_rows] += np.add.reduceat(values, self.starts)


Blocks = Callable[[], Iterator[_Block]]


def _blocks(work: Pass, A: Sparse, inputs: Sequence[Array]) -> Blocks:
    size = sum(node.size for node in ir.in_order(work.roots) if node.side) + 8
    step = max(_BLOCK_ELEMENTS // (size + sum(result.node.size for result in work.results)), 1)
    return lambda: (
        _Block(work, A, inputs, np.arange(start, min(start + step, A.nnz)))
        for start in range(0, A.nnz, step)
    )


def check_indices(work: Pass, A: Sparse, inputs: Sequence[Array]) -> None:
    """Raise `ValueError` if the pass would index out of range on any edge."""
    for block in _blocks(work, A, inputs)() if work.checks else ():
        for check in work.checks:
            positions, length = block[check.args[0]], check.detail
            if (outside := np.flatnonzero((positions < -length) | (positions >= length))).size:
                raise ValueError(
                    f"fn indexes by {positions[outside[0]]} on edge {block.ids[outside[0]]}, which "
                    f"is out of range; expected {-length} <= index < {length}"
                )


def _trailing(array: Array, like: Array) -> Array:
    """Append axes of length 1 to the array, until it has as many as `like`."""
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))


def _extreme(blocks: Blocks, node: Node, sign: int, best: Array, winners: Array | None) -> None:
    """Leave each row's highest of ``sign * node``, and the first edge that reached it."""
    best[...] = -np.inf
    last_row = -1
    for block in blocks():
        values, rows = sign * block[node], block.distinct_rows
        top, before = np.maximum.reduceat(values, block.starts), best[rows]
        if winners is not None:
            reaches = (values == top[np.searchsorted(rows, block.rows)]) | (values != values)
            places = np.where(reaches, _trailing(np.arange(len(values)), values), len(values))
            first = block.ids[np.minimum.reduceat(places, block.starts)]
            beats = (~(top <= before) & (before == before)) | _trailing(rows != last_row, top)
            winners[rows] = np.where(beats, first, winners[rows])
        best[rows], last_row = np.maximum(before, top), rows[-1]


def _softmax(blocks: Blocks, value: Node, score: Node, sums: Array, residual: Array | None) -> None:
    """Add each row's softmax-weighted values to `sums`, and store the statistics if asked to."""
    top, totals = np.zeros((2, len(sums), *score.shape), sums.dtype)
    _extreme(blocks, score, 1, top, None)
    top = np.maximum(top, np.finfo(top.dtype).min)  # so that a row of -inf comes out as 0
    for block in blocks():
        block.add_by_row(totals, np.exp(block[score] - top[block.rows]))
    inverse = np.where(totals == 0, 0, 1 / totals)
    for block in blocks():
        weights = np.exp(block[score] - top[block.rows]) * inverse[block.rows]
        block.add_by_row(sums, _trailing(weights, sums) * block[value])
    if residual is not None:
        residual[:, 0], residual[:, 1] = top, inverse


def _reduce(blocks: Blocks, A: Sparse, result: Result, sums: Array, residual: Array | None) -> None:
    counts = _trailing(np.diff(A.indptr), sums)
    if result.how in ("max", "min"):
        sign = 1 if result.how == "max" else -1
        winners = None if residual is None else residual.view(f"i{residual.itemsize}")
        _extreme(blocks, result.node, sign, sums, winners)
        sums[...] = np.where(counts > 0, sign * sums, 0)
    elif result.how == "softmax" and result.extra is not None:
        _softmax(blocks, result.node, result.extra, sums, residual)
    else:
        for block in blocks():
            values = block[result.node]
            if result.how != "total":
                block.add_by_row(sums, values)
            elif result.extra is None:
                sums += values.sum(0, np.float64)
            else:
                np.add.at(sums[0], block[result.extra], values)
        if result.how == "mean":
            sums /= np.maximum(counts, 1)


def run(
    work: Pass, A: Sparse, inputs: Sequence[Array], outputs: Sequence[Array], residual: Array | None
) -> None:
    """Run a pass over all the edges, and write its results to `outputs`."""
    A.check()
    check_indices(work, A, inputs)
    blocks = _blocks(work, A, inputs)
    with np.errstate(all="ignore"):
        for result, out in zip(work.results, outputs, strict=True):
            if result.how == "edges":
                for block in blocks():
                    out[block.ids] = narrowed(block[result.node], out.dtype)
            else:
                sums = np.zeros(out.shape, real_dtype(work.element))
                _reduce(blocks, A, result, sums, residual)
                out[...] = narrowed(sums, out.dtype)
