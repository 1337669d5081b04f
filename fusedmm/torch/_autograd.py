"""Joins a traced function's forward and backward programs to autograd, on either device."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fusedmm._backends.cpu.codegen.requests import Arrays, Request
from fusedmm._ir.expression import Node

from ._arrays import second_derivative_error


class Traced(NamedTuple):
    request: Request
    arrays: Arrays  # of the leaves that are read
    tensors: dict[Node, Tensor]  # of those that the caller gave as tensors, read or not


class Engine(Protocol):
    def forward(self, request: Request, arrays: Arrays) -> tuple[Tensor, dict[Node, Tensor]]:
        """The result, and what `backward` needs of what was computed on the way."""

    def backward(
        self, request: Request, constants: Arrays, leaves: dict[Node, Tensor],
        kept: dict[Node, Tensor], G: Tensor, wanted: frozenset[Node],
    ) -> dict[Node, Tensor]: ...  # fmt: skip


class _EdgeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, traced: Traced, *tensors: Tensor) -> Tensor:
        result, kept = engine.forward(traced.request, traced.arrays)
        # Tensors go through PyTorch, which frees them, and notices changes in place.
        ctx.save_for_backward(*tensors, *kept.values())
        ctx.engine, ctx.request = engine, traced.request
        ctx.leaves, ctx.read, ctx.kept = list(traced.tensors), set(traced.arrays), list(kept)
        ctx.constants = {leaf: a for leaf, a in traced.arrays.items() if leaf not in ctx.leaves}
        return result

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Gradients.apply(ctx, G, *ctx.saved_tensors)  # type: ignore[no-untyped-call]


class _Gradients(torch.autograd.Function):
    """A function of its own, so that a second derivative is refused and not silently lost."""

    @staticmethod
    def forward(ctx: Any, first: Any, G: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        leaves, needed = dict(zip(first.leaves, saved, strict=False)), first.needs_input_grad[2:]
        wanted = frozenset(leaf for leaf, wants in zip(leaves, needed, strict=True) if wants)
        read = {leaf: given for leaf, given in leaves.items() if leaf in first.read}
        kept = dict(zip(first.kept, saved[len(leaves) :], strict=True))
        found = first.engine.backward(first.request, first.constants, read, kept, G, wanted)
        return tuple(
            None if leaf not in wanted
            else found[leaf].to(given.dtype) if leaf in found
            else torch.zeros_like(given)
            for leaf, given in leaves.items()
        )  # fmt: skip

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise second_derivative_error("aggregate or edgewise")


def differentiable(engine: Engine, traced: Traced) -> Tensor:
    # In a tuple, autograd does not see the tensors; it gets them one by one.
    result: Tensor = _EdgeFunction.apply(engine, traced, *traced.tensors.values())  # type: ignore[no-untyped-call]
    return result
