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
from fusedmm._ir.expression import COLUMN, EDGE, ROW, SHARED, Node
from fusedmm._ir.kernels import Detached, leaves_of
from fusedmm._ir.lowering import Lowered, lowered, multiplications_in
from fusedmm._ir.operations import Op
from fusedmm._ir.products import Reuse
from fusedmm._ir.unsupported import Unsupported
from fusedmm._planning.state import PlanState

from .evaluation import Evaluation, Operands
from .graphs import GraphLookup, index_ranges
from .tally import Tally

_UNEVEN = "it gathers from tensors of different lengths"
# The backward pass computes the dense products again, twice, and BLAS is faster at wide ones.
_DEARER_PRODUCTS = 2.3
_MULTIPLICATIONS_FOR_A_STORED_VALUE = 22
_VALUES_FOR_AN_EXTREME = 25  # PyTorch's scatter of a maximum takes as long as so many steps


@functools.lru_cache(maxsize=512)
def _is_faster_unfused(root: Node, work: Lowered) -> bool:
    """Return whether BLAS would beat a compiled kernel at the message's dense products."""
    if not work.multiplications:
        return False
    message = root.args[0] if root.op is Op.SCATTER else root
    values = sum(n.size for n in ir.in_order([message]) if n.side and n.op is not Op.VIEW)
    if root.op is Op.SCATTER and root.detail != "sum":
        values += _VALUES_FOR_AN_EXTREME * message.size
    unfused = multiplications_in([message], (ROW, COLUMN, EDGE))
    unfused += _MULTIPLICATIONS_FOR_A_STORED_VALUE * values
    return _DEARER_PRODUCTS * work.multiplications > unfused


@functools.lru_cache(maxsize=1024)
def has_draws(node: Node) -> bool:
    """Return whether the node depends on a dropout's random draws."""
    return any(each.op is Op.DRAW for each in ir.in_order([node]))


def _array_of(given: Callable[[Node], Any], leaf: Node) -> Array:
    name = leaf.detail.name
    value = given(name.leaf if isinstance(name, Detached) else leaf)
    return shared_array(value) if isinstance(value, Tensor) else np.array(value)


class Aggregator:
    """Runs the kernels of one ``edge_index``, whose row `target_row` has the targets."""

    def __init__(
        self,
        edge_index: Tensor,
        target_row: int,
        graphs: GraphLookup,
        tally: Tally,
        is_forced: bool,
    ) -> None:
        self.edge_index, self.target_row = edge_index, target_row
        self.lengths: dict[Node, int] = {}  # of the tensors that were gathered from
        self.has_run = False
        # Dropout's masks come from their seeds or from PyTorch, which cannot repeat each other's.
        self.draws_by_seed = self.draws_by_pytorch = False
        self._graphs, self._tally, self._is_forced = graphs, tally, is_forced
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

    def _lowered(self, node: Node, state: PlanState, operands: Operands) -> Lowered:
        reuse = Reuse.of(state.shape, state.nnz)
        work = lowered(node, reuse, True)
        if work.splits and work.splits not in self._cancels:
            array_of = functools.partial(_array_of, operands.given)
            self._cancels[work.splits] = would_cancel(work.splits, state, array_of)
        if self._cancels.get(work.splits):
            work = lowered(node, reuse, False)
        # Values for each edge that a kernel has already used must be computed in the same way.
        if work.is_compiled and (node.op is Op.SCATTER or not self.has_run):
            if not self._is_forced and _is_faster_unfused(node, work):
                raise Unsupported("BLAS is faster at such large products for each edge")
            if reason := compiler.absence():
                raise Unsupported(reason, advice="install GCC or Clang, or set CC")
        return work

    def run(self, node: Node, rows: int, dtype: torch.dtype, operands: Operands) -> Tensor:
        """Compute a scatter for each of so many rows, or any other node for each edge."""
        if self.draws_by_pytorch:
            raise Unsupported("its dropout has been drawn")
        state = self._plan(node, rows)
        work = self._lowered(node, state, operands)
        self.draws_by_seed |= has_draws(node)
        tensors = [t for t in map(operands.given, leaves_of(node)) if isinstance(t, Tensor)]
        dtypes = {each.dtype for each in tensors if each.ndim and each.is_floating_point()}
        element = functools.reduce(torch.promote_types, dtypes, dtype)
        has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        key = state, element, has_gradient
        if key not in self._evaluations:
            self._evaluations[key] = Evaluation(
                state, element, operands, self._graphs, has_gradient
            )
        is_narrowing = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if is_narrowing else contextlib.nullcontext():
            found = self._evaluations[key].result(work.root)
        is_scatter = node.op is Op.SCATTER
        if (node.args[0] if is_scatter else node).side != SHARED:  # as against counting the edges
            self.has_run = True
            self._tally.add_fused(node.size if is_scatter else 0, work.is_compiled)
        return found if found.dtype == dtype else found.to(dtype)
