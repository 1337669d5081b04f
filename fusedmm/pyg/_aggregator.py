"""Decides whether a recorded message gets a kernel, finds its plan, and runs it."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fusedmm._backends.cpu.codegen import compiler
from fusedmm._ir.expression import COLUMN, ROW, SHARED, Node
from fusedmm._ir.products import Reuse
from fusedmm._planning.state import PlanState

from . import _costs
from ._deferred import Declined
from ._evaluation import Evaluation
from ._lowering import leaves_of, lowered
from ._memory import Memory
from ._outcome import Tally

_UNEVEN = "it gathers from tensors of different lengths"


class Aggregator:
    """For one ``edge_index``, whose row `target_row` has the targets."""

    def __init__(self, edge_index: Tensor, target_row: int, memory: Memory, tally: Tally) -> None:
        self.edge_index, self.target_row = edge_index, target_row
        self.lengths: dict[Node, int] = {}  # of the tensors that were gathered from
        self.has_run = False
        self.has_drawn = False  # whether PyTorch has drawn a dropout, which no kernel can repeat
        self._memory, self._tally = memory, tally
        self._evaluations: dict[Hashable, Evaluation] = {}

    def forget(self) -> None:
        self._evaluations.clear()

    def length(self, side: int, node: Node, otherwise: int = 0) -> int:
        """The number of vertices on that side: the node's, or else one that has been seen."""
        lengths = {self.lengths[leaf] for leaf in leaves_of(node) if leaf.side == side}
        if len(lengths) > 1:
            raise Declined(_UNEVEN)
        seen = (n for leaf, n in self.lengths.items() if leaf.side == side)
        if found := max(lengths or [otherwise]) or max(seen, default=0):
            return found
        return int(self.edge_index[self.target_row ^ (side == COLUMN)].max()) + 1

    def _plan(self, node: Node, rows: int) -> PlanState:
        if self.length(ROW, node, rows) != rows:
            raise Declined(_UNEVEN)
        if self.target_row:
            return self._memory.plan(self.edge_index, self.length(COLUMN, node), rows)
        return self._memory.plan(self.edge_index, rows, self.length(COLUMN, node)).transposed()

    def run(
        self, node: Node, how: str, rows: int, dtype: torch.dtype, given: Callable[[Node], Any]
    ) -> Tensor:
        """`given` has each leaf's tensor or number."""
        if self.has_drawn:
            raise Declined("its dropout has been drawn")
        state = self._plan(node, rows)
        work = lowered(node, how, Reuse.of(state.shape, state.nnz))
        has_choice = work.is_compiled and not (how == "edges" and self.has_run)
        if has_choice and (reason := _costs.objection(node, how, work) or compiler.absence()):
            raise Declined(reason)
        tensors = [each for each in map(given, leaves_of(node)) if isinstance(each, Tensor)]
        dtypes = {each.dtype for each in tensors if each.ndim and each.is_floating_point()}
        element = functools.reduce(torch.promote_types, dtypes, dtype)
        key = state, element, torch.is_grad_enabled()
        if key not in self._evaluations:
            self._evaluations[key] = Evaluation(state, element, given, self._memory.weighted)
        is_narrowing = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if is_narrowing else contextlib.nullcontext():
            found = self._evaluations[key].result(work.root)
        if node.side != SHARED:
            self.has_run = True
            self._tally.add_fused(0 if how == "edges" else node.size, work.is_compiled)
        return found if found.dtype == dtype else found.to(dtype)
