"""Multiplies typed edges by their types' matrices, once for each (type, row) pair that exists.

The edges are first reduced onto their pairs. The pairs lie in order of type, in batches of one
length, so one batched product serves all types. A last sum adds each row's pairs.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedmm._core.aliases import Array
from fusedmm._ops.products import SpMM
from fusedmm._planning.state import PlanState
from fusedmm.torch import _matrices
from fusedmm.torch._operators import apply


def _plan(rows: Array, columns: Array, shape: tuple[int, int]) -> PlanState:
    return _matrices.new_graph(torch.from_numpy(np.stack([columns, rows])), *shape[::-1])


class Pairs(NamedTuple):
    """A graph's (type, row) pairs. A type's last batch is filled up with pairs without edges."""

    gathering: PlanState  # the graph's own edges and columns, with a row for each pair
    summing: PlanState  # the graph's own rows, with a column for each pair
    rows: Array  # of each pair
    types: Array  # of each batch

    @classmethod
    def of(cls, graph: PlanState, types: Array, width: int) -> "Pairs":
        """Find the pairs of a graph with edges, for products with results of about this width."""
        (rows, columns), height = graph.coordinates(), graph.shape[0]
        keys, pair_of_edge = np.unique(types.astype(np.int64) * height + rows, return_inverse=True)
        pair_types, pair_rows = np.divmod(keys, height)
        used, counts = np.unique(pair_types, return_counts=True)
        # Long batches waste more on filling, and short ones on copies of their matrices.
        length = math.isqrt(2 * len(keys) * width // len(used))
        length = min(length, int(counts.max()))
        batches = -(-counts // length)
        filling = batches * length - counts
        places = np.arange(len(keys)) + np.repeat(np.cumsum(filling) - filling, counts)
        every_row = np.full(batches.sum() * length, pair_rows[0])
        every_row[places] = pair_rows
        return cls(
            _plan(places[pair_of_edge], columns, (len(every_row), graph.shape[1])),
            _plan(pair_rows, places, (height, len(every_row))),
            every_row,
            np.repeat(used, batches),
        )

    def multiplied(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Return each row's sum of its pairs' products.

        The matrices have the shape (types, in, out), or (types, blocks, in, out) if they are block
        diagonal.
        """
        chosen = matrices.index_select(0, torch.from_numpy(self.types).to(matrices.device))
        batches = vectors.view(len(chosen), -1, vectors.shape[1])
        if matrices.ndim == 3:
            products = torch.bmm(batches, chosen)
        else:
            parts = zip(batches.chunk(chosen.shape[1], 2), chosen.unbind(1), strict=True)
            products = torch.cat([torch.bmm(*part) for part in parts], 2)
        rows = self.summing.shape[0]
        return apply(SpMM(False), self.summing, rows, products.flatten(0, 1), None)
