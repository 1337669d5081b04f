"""Registers each operation with PyTorch, from its definition, for every device.

An operation gets three operators: one for its result, one that also returns its residual, and one
for the gradients that its rule leaves to the back end. Each takes a handle, the operands and the
options.
"""

import dataclasses
import functools
from collections.abc import Sequence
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
from fusedmm._planning.state import PlanState

from . import _plain
from ._arrays import real_dtype, threads, wants_gradient
from ._handles import Distributed, Handle, as_handle, derived, state_behind, stored_values
from ._plain import is_eager

OPERATIONS = SpMM, EdgeDot, FusedMM, EdgeSoftmax, SoftmaxGradient, Attention
_by_kind: dict[type[Operation], "_Operators"] = {}
_TYPES: Any = {bool: "bool", str: "str", float: "float", float | None: "float?", Pattern: "str"}


def _options(op: Any) -> list[Any]:
    found = [getattr(op, name) for name in op.__match_args__]
    return [each.names if isinstance(each, Pattern) else each for each in found]


def apply(op: Operation, handle: Handle, length: int, *operands: Tensor | None) -> Tensor:
    """The features have one dtype. `length` is the result's, which tracing cannot read from A."""
    if isinstance(handle, Distributed):
        return handle.apply(op, length, operands)
    if _plain.is_needed():
        plain: Tensor = _plain.apply(op, state_behind(handle), operands)
        return plain
    keeps = wants_gradient(*operands) and op.residual_shape(*operands) is not None
    if is_eager(operands):
        return _eagerly(op, state_behind(handle), operands, keeps)
    operator = getattr(torch.ops.fusedmm, op.name + ("_with_residual" if keeps else "")).default
    found = operator(as_handle(handle), *operands, *_options(op), length)
    result: Tensor = found[0] if keeps else found
    return result


def _eagerly(op: Operation, state: PlanState, operands: Sequence[Any], keeps: bool) -> Tensor:
    result: Tensor
    if wants_gradient(*operands):
        result = _Eager.apply(state, op, keeps, *operands)  # type: ignore[no-untyped-call]
    else:
        result, _ = _dispatch.forward(op, state, operands, threads(), False)
    return result


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: PlanState, op: Operation, keeps: bool, *operands: Tensor | None
    ) -> Any:
        result, residual = _dispatch.forward(op, state, operands, threads(), keeps)
        _keep(ctx, op, state, operands, result, residual)
        return result

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> Any:
        operators = _by_kind[type(ctx.op)]
        return None, None, None, *operators.gradients(ctx, G, list(ctx.needs_input_grad[3:]))


def _keep(
    ctx: Any, op: Operation, handle: Handle, operands: Sequence[Any], result: Tensor,
    residual: Tensor | None,
) -> None:  # fmt: skip
    ctx.op, ctx.handle = op, handle
    saves = op.saves([each is not None and each.requires_grad for each in operands])
    if residual is None and op.residual_shape(*operands) is not None:
        saves = [True] * len(operands)  # since the residual must be computed again
    ctx.shapes = [None if each is None else each.shape for each in operands]
    kept = [each if is_saved else None for each, is_saved in zip(operands, saves, strict=True)]
    ctx.save_for_backward(result if op.saves_result else None, residual, *kept)


def _plain_form(op: Operation, handle: Handle, residual: Tensor | None) -> _plain.Function:
    return lambda *operands: _plain.apply(op, state_behind(handle), operands, residual)


class _Differentiated(NamedTuple):
    handle: Handle

    def apply(self, op: Operation, length: int, *operands: Any) -> Tensor:
        if any(map(_plain.is_needed, operands)):
            plain: Tensor = _plain.apply(op, state_behind(self.handle), operands)
            return plain
        return apply(op, self.handle, length, *operands)

    def transposed(self) -> "_Differentiated":
        return _Differentiated(derived(self.handle, "transposed"))

    def over_row_lengths(self, is_weighted: bool, like: Tensor) -> "_Differentiated":
        recipe = f"{'values' if is_weighted else 'ones'} over row lengths"
        return _Differentiated(derived(self.handle, recipe, real_dtype(like.dtype)))

    def values(self, count: int, like: Tensor) -> Any:
        return stored_values(as_handle(self.handle), count, real_dtype(like.dtype)).to(like.device)


class _Operators:
    def __init__(self, kind: Any) -> None:
        self.kind, self.fields, self.count = kind, dataclasses.fields(kind), len(kind.names)
        _by_kind[kind] = self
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
        handle, *operands = inputs[: self.count + 1]
        result, residual = output if isinstance(output, tuple) else (output, None)
        if residual is not None:
            ctx.mark_non_differentiable(residual)
            ctx.set_materialize_grads(False)  # or the residual would get a tensor of zeros
        _keep(ctx, self.made(*inputs[self.count + 1 : -1]), handle, operands, result, residual)

    def _differentiate(self, ctx: Any, G: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[1 : self.count + 1])
        found = (None,) * self.count if G is None else self.gradients(ctx, G, wanted)
        return None, *found, *(None,) * (len(self.fields) + 1)

    def gradients(self, ctx: Any, G: Tensor, wanted: list[bool]) -> Sequence[Tensor | None]:
        result, residual, *kept = ctx.saved_tensors
        operands = [
            G.new_zeros(()).expand(shape) if each is None and shape is not None else each
            for each, shape in zip(kept, ctx.shapes, strict=True)
        ]
        found = ctx.op.gradients(_Differentiated(ctx.handle), G, result, operands, wanted)
        if found is not None:
            return list(found)
        if _plain.is_needed(G) or not ctx.op.has_fused_gradient:
            return _plain.gradients(_plain_form(ctx.op, ctx.handle, residual), G, operands, wanted)
        given = *operands, *_options(ctx.op), G.contiguous(), result, residual, wanted
        if not torch.is_grad_enabled() and is_eager([G, *operands]):
            listed = iter(self._backward(ctx.handle, *given))
        else:
            listed = iter(self.backward(as_handle(ctx.handle), *given))
        return [next(listed) if wants else None for wants in wanted]

    def _backward(self, handle: Handle, *given: Any) -> list[Tensor]:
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
