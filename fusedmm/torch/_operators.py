"""Registers each operation with PyTorch, from its definition, for every device.

An operation gets three operators: one for its result, one that also returns its residual, and one
for the gradients that its rule leaves to the back end. Each takes a handle, the operands and the
options.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedmm import _dispatch
from fusedmm._core.pattern import Pattern
from fusedmm._ops.attention import Attention
from fusedmm._ops.operation import Operation
from fusedmm._ops.products import EdgeDot, SpMM
from fusedmm._ops.softmax import EdgeSoftmax, SoftmaxGradient
from fusedmm._ops.stages import FusedMM

from . import _plain
from ._arrays import real_dtype, threads, wants_gradient
from ._handles import derive, state_behind, stored_values

OPERATIONS = SpMM, EdgeDot, FusedMM, EdgeSoftmax, SoftmaxGradient, Attention
_TYPES: Any = {bool: "bool", str: "str", float: "float", float | None: "float?", Pattern: "str"}


def _options(op: Any) -> list[Any]:
    found = [getattr(op, name) for name in op.__match_args__]
    return [each.names if isinstance(each, Pattern) else each for each in found]


def apply(op: Operation, handle: Tensor, length: int, *operands: Tensor | None) -> Tensor:
    """The features have one dtype. `length` is the result's, which tracing cannot read from A."""
    if _plain.is_needed():
        plain: Tensor = _plain.apply(op, state_behind(handle), operands)
        return plain
    keeps = wants_gradient(*operands) and op.residual_shape(*operands) is not None
    operator = getattr(torch.ops.fusedmm, op.name + ("_with_residual" if keeps else "")).default
    found = operator(handle, *operands, *_options(op), length)
    result: Tensor = found[0] if keeps else found
    return result


def _plain_form(op: Operation, handle: Tensor, residual: Tensor | None) -> _plain.Function:
    return lambda *operands: _plain.apply(op, state_behind(handle), operands, residual)


class _Differentiated(NamedTuple):
    handle: Tensor

    def apply(self, op: Operation, length: int, *operands: Any) -> Tensor:
        if any(map(_plain.is_needed, operands)):
            plain: Tensor = _plain.apply(op, state_behind(self.handle), operands)
            return plain
        return apply(op, self.handle, length, *operands)

    def transposed(self) -> "_Differentiated":
        return _Differentiated(derive(self.handle, "transposed"))

    def over_row_lengths(self, is_weighted: bool, like: Tensor) -> "_Differentiated":
        recipe = f"{'values' if is_weighted else 'ones'} over row lengths"
        return _Differentiated(derive(self.handle, recipe, real_dtype(like.dtype)))

    def values(self, count: int, like: Tensor) -> Any:
        return stored_values(self.handle, count, real_dtype(like.dtype)).to(like.device)


class _Operators:
    def __init__(self, kind: Any) -> None:
        self.kind, self.fields, self.count = kind, dataclasses.fields(kind), len(kind.names)
        self.made = functools.lru_cache(256)(self._make)
        listed = [f"Tensor? {name}" for name in kind.names]
        listed += [f"{_TYPES[field.type]} {field.name}" for field in self.fields]
        own = ", ".join(["Tensor handle", *listed])
        for suffix, returns in {"": "Tensor", "_with_residual": "(Tensor, Tensor)"}.items():
            keeps = bool(suffix)
            operator = torch.library.custom_op(
                f"fusedmm::{kind.name}{suffix}", functools.partial(self._forward, keeps),
                mutates_args=(), schema=f"({own}, SymInt length) -> {returns}",
            )  # fmt: skip
            operator.register_fake(functools.partial(self._fake_forward, keeps))
            operator.register_autograd(self._differentiate, setup_context=self._keep)
        more = "Tensor gradient, Tensor? result, Tensor? residual, bool[] wanted"
        self.backward = torch.library.custom_op(
            f"fusedmm::{kind.name}_backward", self._backward, mutates_args=(),
            schema=f"({own}, {more}) -> Tensor[]",
        )  # fmt: skip
        self.backward.register_fake(self._fake_backward)
        self.backward.register_autograd(self._differentiate_again, setup_context=self._keep_again)

    def _make(self, *options: Any) -> Operation:
        pairs = zip(self.fields, options, strict=False)
        op: Operation = self.kind(
            *(Pattern(*o.split()) if f.type is Pattern else o for f, o in pairs)
        )
        return op

    def _forward(self, keeps: bool, handle: Tensor, *given: Any) -> Any:
        op, operands = self.made(*given[self.count : -1]), given[: self.count]
        found = _dispatch.forward(op, state_behind(handle), operands, threads(), keeps)
        return found if keeps else found[0]

    def _fake_forward(self, keeps: bool, handle: Tensor, *given: Any) -> Any:
        op, operands, length = self.made(*given[self.count : -1]), given[: self.count], given[-1]
        like = next(each for name, each in zip(op.names, operands, strict=True) if op.reads(name))
        result = like.new_empty((length, *op.row_shape(*operands)))
        if not keeps:
            return result
        shape = op.residual_shape(*operands) or ()
        return result, like.new_empty((length, *shape), dtype=real_dtype(like.dtype))

    def _keep(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.handle, *operands = inputs[: self.count + 1]
        ctx.options = inputs[self.count + 1 : -1]
        ctx.op = op = self.made(*ctx.options)
        result, residual = output if isinstance(output, tuple) else (output, None)
        saves = op.saves([each is not None and each.requires_grad for each in operands])
        if residual is not None:
            ctx.mark_non_differentiable(residual)
            ctx.set_materialize_grads(False)  # or the residual would get a tensor of zeros
        elif op.residual_shape(*operands) is not None:  # so it must be computed again
            saves = [True] * self.count
        ctx.shapes = [None if each is None else each.shape for each in operands]
        kept = [each if is_saved else None for each, is_saved in zip(operands, saves, strict=True)]
        ctx.save_for_backward(result if op.saves_result else None, residual, *kept)

    def _differentiate(self, ctx: Any, G: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        others = (None,) * (len(self.fields) + 1)
        if G is None:
            return None, *(None,) * self.count, *others
        result, residual, *kept = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[1 : self.count + 1])
        operands = [
            G.new_zeros(()).expand(shape) if each is None and shape is not None else each
            for each, shape in zip(kept, ctx.shapes, strict=True)
        ]
        found = ctx.op.gradients(_Differentiated(ctx.handle), G, result, operands, wanted)
        if found is None and (_plain.is_needed(G) or not ctx.op.has_fused_gradient):
            found = _plain.gradients(_plain_form(ctx.op, ctx.handle, residual), G, operands, wanted)
        elif found is None:
            more = G.contiguous(), result, residual, wanted
            listed = iter(self.backward(ctx.handle, *operands, *ctx.options, *more))
            found = [next(listed) if wants else None for wants in wanted]
        return None, *found, *others

    def _backward(self, handle: Tensor, *given: Any) -> list[Tensor]:
        op, operands = self.made(*given[self.count : -4]), given[: self.count]
        found = _dispatch.backward(op, state_behind(handle), operands, threads(), *given[-4:])
        return [
            like.new_zeros(like.shape) if gradient is None else gradient.to(like.dtype)
            for gradient, like, wants in zip(found, operands, given[-1], strict=True)
            if wants
        ]

    def _fake_backward(self, handle: Tensor, *given: Any) -> list[Tensor]:
        pairs = zip(given, given[-1], strict=False)
        return [operand.new_empty(operand.shape) for operand, wants in pairs if wants]

    def _keep_again(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.handle, ctx.op = inputs[0], self.made(*inputs[self.count + 1 : -4])
        G, _, residual, ctx.wanted = inputs[-4:]
        ctx.save_for_backward(G, residual, *inputs[1 : self.count + 1])

    def _differentiate_again(self, ctx: Any, outer: list[Tensor]) -> tuple[Any, ...]:
        """The result gets no gradient, since the plain form computes it again."""
        G, residual, *operands = ctx.saved_tensors
        needed = [each is not None and each.requires_grad for each in (G, *operands)]
        function = _plain_form(ctx.op, ctx.handle, residual)
        dG, *found = _plain.second_gradients(function, G, operands, ctx.wanted, outer, needed)
        return None, *found, *(None,) * len(self.fields), dG, None, None, None


for _kind in OPERATIONS:
    _Operators(_kind)
