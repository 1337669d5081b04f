"""Refuses a hook on a deferred tensor that a kernel has already computed its way around.

Such a tensor gets its value later, apart from the kernel, so the hook would miss that gradient.
"""

import functools
import weakref
from typing import Any

from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import Node
from fusedmm.torch import _compat

from .deferred import Term

_ADVICE = (
    "retain_grad or register_hook was called too late on a tensor that a fused layer had deferred; "
    "call it where the tensor is made, keep the tensor in an attribute there, or unfuse the layer"
)


def _check_unhooked(reference: "weakref.ref[Tensor]", *gradients: Any) -> None:
    tensor = _compat.referent(reference)
    if tensor is not None and _compat.has_gradient_hooks(tensor):
        raise RuntimeError(_ADVICE)


class Bypasses:
    """The kernels of one recording that have a gradient, each with the expression that it ran."""

    def __init__(self) -> None:
        self._kernels: list[tuple[Node, Any]] = []

    def add(self, node: Node, result: Tensor) -> None:
        if result.grad_fn is not None:
            self._kernels.append((node, _compat.base_of(result).grad_fn))

    def _around(self, term: Term) -> list[Any]:
        """Return the grad_fn of each kernel that computed the term on the way to another."""
        if term.node is None or term.is_free:
            return []
        inner = (ir.in_order(node.args) for node, _ in self._kernels)
        return [
            each
            for (_, each), nodes in zip(self._kernels, inner, strict=True)
            if term.node in nodes
        ]

    def refuse_hook(self, term: Term) -> None:
        """Raise an error if the term has been bypassed."""
        if self._around(term):
            raise RuntimeError(_ADVICE)

    def refuse_later_hooks(self, term: Term, tensor: Tensor, was_used: bool) -> None:
        """Make the backward pass raise an error if the term's tensor has got a hook by then.

        The tensor is a view of the term's value, so earlier uses of that pass it by as well.
        """
        if tensor.requires_grad and not term.is_free:
            earlier = [term.value.grad_fn] if was_used and term.value is not None else []
            for grad_fn in filter(None, (*self._around(term), *earlier)):
                grad_fn.register_prehook(functools.partial(_check_unhooked, weakref.ref(tensor)))
