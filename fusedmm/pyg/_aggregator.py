"""Decides whether a recorded message gets a kernel, finds its plan, and runs it."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedmm._backends.cpu.codegen import compiler
from fusedmm._core.aliases import Array
from fusedmm._core.tensors import shared_array
from fusedmm._ir import expression as ir
from fusedmm._ir.cancellation import would_cancel
from fusedmm._ir.expression import COLUMN, ROW, SHARED, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.products import Reuse
from fusedmm._ir.unsupported import Unsupported
from fusedmm._planning.state import PlanState

from . import _costs
from ._evaluation import Evaluation, Operands
from ._lowering import Detached, Lowered, leaves_of, lowered
from ._memory import Memory, index_ranges
from ._outcome import Tally

_UNEVEN = "it gathers from tensors of different lengths"


@functools.lru_cache(maxsize=1024)
def has_draws(node: Node) -> bool:
    """Return whether the node depends on a dropout's random draws."""
    return any(each.op is Op.DRAW for each in ir.in_order([node]))


def _array_of(given: Callable[[Node], Any], leaf: Node) -> Array:
    name = leaf.detail.name
    value = given(name.leaf if isinstance(name, Detached) else leaf)
    return shared_array(value) if isinstance(value, Tensor) else np.array(value)


class Aggregator:
    """For one ``edge_index``, whose row `target_row` has the targets."""

    def __init__(
        self, edge_index: Tensor, target_row: int, memory: Memory, tally: Tally, is_forced: bool
    ) -> None:
        self.edge_index, self.target_row = edge_index, target_row
        self.lengths: dict[Node, int] = {}  # of the tensors that were gathered from
        self.has_run = False
        # Dropout's masks come from their seeds or from PyTorch, which cannot repeat each other's.
        self.draws_by_seed = self.draws_by_pytorch = False
        self._memory, self._tally, self._is_forced = memory, tally, is_forced
        self._evaluations: dict[Hashable, Evaluation] = {}
        self._cancels: dict[Hashable, bool] = {}  # for each set of splits that has been tested

    def forget(self) -> None:
        self._evaluations.clear()

    def _row_of(self, side: int) -> int:
        return self.target_row ^ (side == COLUMN)

    def check_range(self, side: int, length: int) -> None:
        """Leave the call to PyTorch if it would refuse an index, or count it from the end."""
        used = index_ranges(self.edge_index)[self._row_of(side)]
        if used.start < 0 or used.stop > length:
            raise Unsupported("an index is out of range")

    def length(self, side: int, node: Node, otherwise: int = 0) -> int:
        """The number of vertices on that side: the node's, or else one that has been seen."""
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
            return self._memory.plan(self.edge_index, self.length(COLUMN, node), rows)
        return self._memory.plan(self.edge_index, rows, self.length(COLUMN, node)).transposed()

    def _lowered(self, node: Node, how: str, state: PlanState, operands: Operands) -> Lowered:
        reuse = Reuse.of(state.shape, state.nnz)
        work = lowered(node, how, reuse, True)
        if work.splits and work.splits not in self._cancels:
            array_of = functools.partial(_array_of, operands.given)
            self._cancels[work.splits] = would_cancel(work.splits, state, array_of)
        if self._cancels.get(work.splits):
            work = lowered(node, how, reuse, False)
        if work.is_compiled and not (how == "edges" and self.has_run):
            objection = "" if self._is_forced else _costs.objection(node, how, work)
            if reason := objection or compiler.absence():
                raise Unsupported(reason)
        return work

    def run(
        self, node: Node, how: str, rows: int, dtype: torch.dtype, operands: Operands
    ) -> Tensor:
        """Reduce the node over each row's edges, or with "edges" compute it for each edge."""
        if self.draws_by_pytorch:
            raise Unsupported("its dropout has been drawn")
        state = self._plan(node, rows)
        work = self._lowered(node, how, state, operands)
        self.draws_by_seed |= has_draws(node)
        tensors = [t for t in map(operands.given, leaves_of(node)) if isinstance(t, Tensor)]
        dtypes = {each.dtype for each in tensors if each.ndim and each.is_floating_point()}
        element = functools.reduce(torch.promote_types, dtypes, dtype)
        has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        key = state, element, has_gradient
        if key not in self._evaluations:
            self._evaluations[key] = Evaluation(
                state, element, operands, self._memory, has_gradient
            )
        is_narrowing = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if is_narrowing else contextlib.nullcontext():
            found = self._evaluations[key].result(work.root)
        if node.side != SHARED:
            self.has_run = True
            self._tally.add_fused(0 if how == "edges" else node.size, work.is_compiled)
        return found if found.dtype == dtype else found.to(dtype)
