"""Gives a deferred tensor a place in autograd's graph, for code that Python cannot follow.

An ``autograd.Function``, TorchScript and the transforms of ``torch.func`` note their arguments'
``grad_fn`` before anything of ours runs. So each deferred tensor that needs a gradient has one,
which leads to the real tensors that it is made from. Normally it is dropped unused. If such code
does keep it, the backward pass computes the tensor's formula again in plain PyTorch.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fusedmm._core.dtypes import FLOAT32, FLOAT64
from fusedmm._ir.expression import Node
from fusedmm._ir.gradients import differentiable_leaves
from fusedmm._ir.kernels import leaves_of
from fusedmm._ir.products import Reuse
from fusedmm._ir.request import Request
from fusedmm.torch import _compat, _interpreter, _plain

from .deferred import Term, mapped

_Result = TypeVar("_Result")


def autograd_context() -> dict[str, object]:
    """Return the state under which deferred values must be computed.

    Each key says what a layer has done, if its value changes in the course of a call.
    """
    return {
        "hands its edges' values to an autograd Function": _compat.is_forward_ad_enabled(),
        "checkpoints a part of its message": _compat.saving_hooks(),
        "runs a transform of PyTorch's in its message": (
            _compat.has_transforms(),
            _compat.forward_ad_level(),
            _compat.dispatch_modes(),
        ),
    }


def on_new_thread(work: Callable[[], _Result]) -> _Result:
    """Do work outside whatever autograd or a transform has set up, all of which is per thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@functools.lru_cache(maxsize=2048)
def _differentiable(node: Node) -> tuple[Node, ...]:
    reached = differentiable_leaves((node,))
    return tuple(n for n in leaves_of(node) if n in reached and isinstance(n.detail.name, int))


class Formula:
    """A term as a function of the real tensors that it reads."""

    def __init__(self, term: Term, given: dict[Node, Any], ends: Tensor, target_row: int) -> None:
        """`given` has each leaf's tensor or number, and `ends` is the ``edge_index``."""
        self._root = cast(Node, term.scatter.node if term.scatter else term.node)
        self._scatter, self._axis, self._dtype = term.scatter, term.axis, term.dtype
        self._given, self._ends, self._target_row = given, ends, target_row
        self._trained = [leaf for leaf in _differentiable(self._root) if given[leaf].requires_grad]

    def trained(self) -> list[Tensor]:
        """Return the tensors that get a gradient through the formula."""
        return [self._given[leaf] for leaf in self._trained]

    def freeze(self) -> None:
        """Copy what the formula reads, since that may change before the backward pass."""
        read = {leaf: self._given[leaf] for leaf in leaves_of(self._root)}
        self._given, self._ends = mapped(Tensor.clone, Tensor, read), self._ends.clone()

    def __call__(self, *trained: Tensor) -> Tensor:
        """Compute the term, with these tensors in place of the `trained` ones."""
        given = self._given | dict(zip(self._trained, trained or self.trained(), strict=True))
        leaves = {leaf: _as_tensor(given[leaf]) for leaf in leaves_of(self._root)}
        rows, columns = self._ends[self._target_row].long(), self._ends[1 - self._target_row].long()
        length = self._scatter.rows if self._scatter else rows.max() + 1
        edges = _interpreter.Edges(rows, columns, length)
        message = self._root.args[0] if self._scatter else self._root
        element = FLOAT64 if self._dtype is torch.float64 else FLOAT32
        request = Request((message,), "edges", element, Reuse(0, 0), False)
        values = _interpreter.run(request, leaves, edges)
        values = edges.reduced(values, self._root.detail) if self._scatter else values
        return values.movedim(0, self._axis).to(self._dtype)


def _as_tensor(given: Tensor | float) -> Tensor:
    return torch.as_tensor(given, dtype=torch.float64 if isinstance(given, float) else None)


class History(torch.autograd.Function):
    """Makes a deferred tensor the result of a formula, or without one, of the value that it has."""

    @staticmethod
    def forward(ctx: Any, deferred: Tensor, formula: Formula | None, *trained: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.mark_dirty(deferred)
        ctx.set_materialize_grads(False)
        return deferred

    @staticmethod
    def backward(ctx: Any, G: Tensor | None) -> tuple[Tensor | None, ...]:
        formula, count = ctx.formula, len(ctx.needs_input_grad) - 2
        if formula is None or G is None:
            return None, None, *[G] * count
        return None, None, *_plain.gradients(formula, G, formula.trained(), [True] * count)


class Revealed(torch.autograd.Function):
    """Gives a deferred tensor's value the history of that tensor itself."""

    @staticmethod
    def forward(ctx: Any, deferred: Any) -> Tensor:
        value: Tensor = deferred.term.value
        return value.detach()

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> Tensor:
        return G
