"""Gives a deferred tensor a place in autograd's graph, for code that Python cannot follow.

An ``autograd.Function``, TorchScript and the transforms of ``torch.func`` note their arguments'
``grad_fn`` before anything of ours runs. So each deferred tensor that needs a gradient has one,
which leads to the real tensors that it is made from. Normally it is dropped unused. If such code
does keep it, the backward pass computes the tensor's formula again in plain PyTorch.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedmm._core.dtypes import FLOAT32, FLOAT64
from fusedmm._ir.expression import Node
from fusedmm._ir.gradients import differentiable_leaves
from fusedmm._ir.products import Reuse
from fusedmm._ir.request import Request
from fusedmm.torch import _interpreter, _plain

from ._deferred import Scatter, Term
from ._lowering import leaves_of

_Result = TypeVar("_Result")

_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def saving_hooks() -> object:
    """Return the hooks that pack saved tensors, as a checkpoint's do, or None."""
    return _top_hooks(False)


def autograd_context() -> dict[str, object]:
    """Return the state under which deferred values must be computed.

    Each key says what a layer has done, if its value changes in the course of a call.
    """
    return {
        "hands its edges' values to an autograd Function": torch._C._is_fwd_grad_enabled(),
        "checkpoints a part of its message": saving_hooks(),
        "runs a transform of PyTorch's in its message": (
            torch._C._are_functorch_transforms_active(),
            forward_ad._current_level,
            torch._C._len_torch_dispatch_stack(),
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
        """`given` has each leaf's tensor, number or pending scatter. `ends` is the edge_index."""
        self._root = cast(Node | Scatter, term.node or term.scatter)
        self._axis, self._dtype = term.axis, term.dtype
        self._given, self._ends, self._target_row = given, ends, target_row
        reached = dict.fromkeys(self._leaves(self._root, _differentiable))
        self._trained = [leaf for leaf in reached if given[leaf].requires_grad]

    def _leaves(self, root: Node | Scatter, of_node: Callable[[Node], Any]) -> Iterator[Node]:
        """Yield the leaves that are tensors, also those beneath a pending scatter."""
        for leaf in of_node(root.node if isinstance(root, Scatter) else root):
            given = self._given[leaf]
            if isinstance(given, Tensor):
                yield leaf
            elif isinstance(given, Term) and given.scatter is not None:
                yield from self._leaves(given.scatter, of_node)

    def trained(self) -> list[Tensor]:
        """Return the tensors that get a gradient through the formula."""
        return [self._given[leaf] for leaf in self._trained]

    def freeze(self) -> None:
        """Copy what the formula reads, since that may change before the backward pass."""
        read = set(self._leaves(self._root, leaves_of))
        self._given = self._given | {leaf: self._given[leaf].clone() for leaf in read}
        self._ends = self._ends.clone()

    def __call__(self, *trained: Tensor) -> Tensor:
        """Compute the term, with these tensors in place of the `trained` ones."""
        given = self._given | dict(zip(self._trained, trained or self.trained(), strict=True))
        return self._computed(self._root, given).movedim(0, self._axis).to(self._dtype)

    def _computed(self, root: Node | Scatter, given: dict[Node, Any]) -> Tensor:
        rows, columns = self._ends[self._target_row].long(), self._ends[1 - self._target_row].long()
        if isinstance(root, Scatter):
            values = self._computed(root.node, given)
            return _interpreter.Edges(rows, columns, root.rows).reduced(values, root.how)

        def tensor_of(value: Any) -> Tensor:
            if isinstance(value, Term) and value.scatter is not None:
                return self._computed(value.scatter, given)
            dtype = torch.float64 if isinstance(value, float) else None
            return torch.as_tensor(value, dtype=dtype)

        element = FLOAT64 if self._dtype is torch.float64 else FLOAT32
        request = Request((root,), "edges", element, Reuse(0, 0), False)
        leaves = {leaf: tensor_of(given[leaf]) for leaf in leaves_of(root)}
        return _interpreter.run(request, leaves, _interpreter.Edges(rows, columns, rows.max() + 1))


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
