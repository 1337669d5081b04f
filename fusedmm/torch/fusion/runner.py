"""Chooses how an expression is lowered on a plan, and runs it. Both front ends end here."""

import contextlib
import functools
from collections.abc import Callable, Hashable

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
from .graphs import GraphLookup
from .tally import Tally

# A kernel multiplies about as fast as BLAS, while its matrices stay in the second-level cache.
_CACHED_WEIGHTS, _DEARER_UNCACHED = 2**18, 1.5
_MULTIPLICATIONS_FOR_A_STORED_VALUE = 22
_WIDE = 64
_VALUES_FOR_AN_EXTREME = 25  # PyTorch's scatter of a maximum takes as long as so many steps


def _training_products(root: Node) -> float:
    """Return how many products a kernel computes in training, for each of eager PyTorch's.

    To PyTorch's three, the backward pass adds the forward one again. It needs two more for the
    columns' gradients, unless wide values on the edges leave room to hand those on.
    """
    leaves = leaves_of(root)
    has_room = root.op is not Op.SCATTER or any(n.side == EDGE and n.size >= _WIDE for n in leaves)
    return 4 / 3 if has_room or not {ROW, COLUMN} <= {leaf.side for leaf in leaves} else 2.3


@functools.lru_cache(maxsize=512)
def _is_faster_in_blas(root: Node, work: Lowered, has_gradient: bool) -> bool:
    """Return whether BLAS would beat a compiled kernel at the message's dense products."""
    if not work.multiplications:
        return False
    message = root.args[0] if root.op is Op.SCATTER else root
    values = sum(n.size for n in ir.in_order([message]) if n.side and n.op is not Op.VIEW)
    if root.op is Op.SCATTER and root.detail != "sum":
        values += _VALUES_FOR_AN_EXTREME * message.size
    unfused = multiplications_in([message], (ROW, COLUMN, EDGE))
    unfused += _MULTIPLICATIONS_FOR_A_STORED_VALUE * values
    dearer = _training_products(root) if has_gradient else 1
    dearer *= _DEARER_UNCACHED if work.multiplications > _CACHED_WEIGHTS else 1
    return dearer * work.multiplications > unfused


def _array_of(given: Callable[[Node], object], leaf: Node) -> Array:
    name = leaf.detail.name
    value = given(name.leaf if isinstance(name, Detached) else leaf)
    return shared_array(value.cpu()) if isinstance(value, Tensor) else np.array(value)


class Runner:
    """Runs the expressions of one call. They share whatever they have computed on a plan."""

    def __init__(self, graphs: GraphLookup, tally: Tally) -> None:
        self._graphs, self._tally = graphs, tally
        self._evaluations: dict[Hashable, Evaluation] = {}
        self._cancels: dict[Hashable, bool] = {}  # for each set of splits that has been tested

    def forget(self) -> None:
        self._evaluations.clear()

    def _lowered(
        self, node: Node, state: PlanState, operands: Operands, has_gradient: bool
    ) -> Lowered:
        reuse = Reuse.of(state.shape, state.nnz)
        work = lowered(node, reuse, True)
        if work.splits and work.splits not in self._cancels:
            array_of = functools.partial(_array_of, operands.given)
            self._cancels[work.splits] = would_cancel(work.splits, state, array_of)
        splits_sums = not self._cancels.get(work.splits)
        work = lowered(node, reuse, splits_sums)
        if _is_faster_in_blas(node, work, has_gradient):
            work = lowered(node, reuse, splits_sums, uses_blas=True)
        return work

    def run(
        self,
        node: Node,
        state: PlanState,
        dtype: torch.dtype,
        operands: Operands,
        may_decline: bool = False,
    ) -> Tensor:
        """Compute a scatter for each of the plan's rows, or any other node for each edge."""
        tensors = [t for t in map(operands.given, leaves_of(node)) if isinstance(t, Tensor)]
        has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        work = self._lowered(node, state, operands, has_gradient)
        if may_decline and work.is_compiled and (reason := compiler.absence()):
            raise Unsupported(reason, advice="install GCC or Clang, or set CC")
        dtypes = {each.dtype for each in tensors if each.ndim and each.is_floating_point()}
        element = functools.reduce(torch.promote_types, dtypes, dtype)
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
            self._tally.add_fused(node.size if is_scatter else 0, work.is_compiled, work.uses_blas)
        return found if found.dtype == dtype else found.to(dtype)
