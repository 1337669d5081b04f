"""Finds the plan for a message that was recorded on an ``edge_index``, and has it run."""

import functools

import torch
from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import COLUMN, ROW, SHARED, Node
from fusedmm._ir.kernels import leaves_of
from fusedmm._ir.operations import Op
from fusedmm._ir.unsupported import Unsupported
from fusedmm._planning.state import PlanState

from .evaluation import Operands
from .graphs import GraphLookup, index_ranges
from .runner import Runner
from .tally import Tally

_UNEVEN = "it gathers from tensors of different lengths"


@functools.lru_cache(maxsize=1024)
def has_draws(node: Node) -> bool:
    """Return whether the node depends on a dropout's random draws."""
    return any(each.op is Op.DRAW for each in ir.in_order([node]))


class Aggregator:
    """Runs the kernels of one ``edge_index``, whose row `target_row` has the targets."""

    def __init__(
        self, edge_index: Tensor, target_row: int, graphs: GraphLookup, tally: Tally
    ) -> None:
        self.edge_index, self.target_row = edge_index, target_row
        self.lengths: dict[Node, int] = {}  # of the tensors that were gathered from
        self.has_run = False
        # Dropout's masks come from their seeds or from PyTorch, which cannot repeat each other's.
        self.draws_by_seed = self.draws_by_pytorch = False
        self._graphs, self._runner = graphs, Runner(graphs, tally)

    def forget(self) -> None:
        self._runner.forget()

    def _row_of(self, side: int) -> int:
        return self.target_row ^ (side == COLUMN)

    def check_range(self, side: int, length: int) -> None:
        """Leave the call to PyTorch if it would refuse an index, or count it from the end."""
        used = index_ranges(self.edge_index)[self._row_of(side)]
        if used.start < 0 or used.stop > length:
            raise Unsupported("an index is out of range")

    def length(self, side: int, node: Node, otherwise: int = 0) -> int:
        """Return the number of vertices on that side: the node's, or else one that was seen."""
        lengths = {self.lengths[leaf] for leaf in leaves_of(node) if leaf.side == side}
        if len(lengths) > 1:
            raise Unsupported(_UNEVEN)
        seen = (n for leaf, n in self.lengths.items() if leaf.side == side)
        length = max(lengths or [otherwise]) or max(seen, default=0)
        length = length or int(self.edge_index[self._row_of(side)].max()) + 1
        self.check_range(side, length)
        return length

    def _plan(self, node: Node, rows: int) -> PlanState:
        if self.length(ROW, node, rows) != rows:
            raise Unsupported(_UNEVEN)
        if self.target_row:
            return self._graphs.plan(self.edge_index, self.length(COLUMN, node), rows)
        return self._graphs.plan(self.edge_index, rows, self.length(COLUMN, node)).transposed()

    def run(self, node: Node, rows: int, dtype: torch.dtype, operands: Operands) -> Tensor:
        """Compute a scatter for each of so many rows, or any other node for each edge."""
        if self.draws_by_pytorch:
            raise Unsupported("its dropout has been drawn")
        is_scatter = node.op is Op.SCATTER
        # Values for each edge that a kernel has already used must be computed in the same way.
        may_decline = is_scatter or not self.has_run
        found = self._runner.run(node, self._plan(node, rows), dtype, operands, may_decline)
        self.draws_by_seed |= has_draws(node)
        self.has_run |= (node.args[0] if is_scatter else node).side != SHARED
        return found
