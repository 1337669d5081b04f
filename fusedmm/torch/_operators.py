"""Joins the operations to PyTorch: one bridge to autograd, and custom operators for every device.

`apply` is the way in. An eager call goes straight to the bridge, since an operator's overhead is
that of a whole small call. Otherwise an operation has an operator for its result, one that also
returns its residual, and one for the gradients that its rule leaves to the back end. Each takes a
handle, the operands and the options. Both ways save and differentiate by the same functions.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedmm import _dispatch
from fusedmm._core.dtypes import name_of
from fusedmm._core.pattern import Pattern
from fusedmm._ops.attention import Attention
from fusedmm._ops.edge_program import EdgeProgram, Intermediates
from fusedmm._ops.operation import Operation
from fusedmm._ops.products import EdgeDot, SpMM
from fusedmm._ops.softmax import EdgeSoftmax, SoftmaxGradient
from fusedmm._ops.stages import FusedMM
from fusedmm._planning.state import PlanState

from . import _compat, _edge_programs, _plain
from ._arrays import real_dtype, threads, wants_gradient
from ._handles import Distributed, Handle, as_handle, derived, state_behind, stored_values
from ._plain import is_eager

OPERATIONS = SpMM, EdgeDot, FusedMM, EdgeSoftmax, SoftmaxGradient, Attention
Residual = Tensor | Intermediates | None
_TYPES: Any = {bool: "bool", str: "str", float: "float", float | None: "float?", Pattern: "str"}


def _options(op: Any) -> list[Any]:
    found = [getattr(op, name) for name in op.__match_args__]
    return [each.names if isinstance(each, Pattern) else each for each in found]


def apply(op: Operation, handle: Handle, length: int, *operands: Tensor | None) -> Tensor:
    """Run an operation, with autograd. `length` is the result's, which a handle cannot tell."""
    if isinstance(handle, Distributed):
        return handle.apply(op, length, operands)
    if _plain.is_needed():
        plain: Tensor = _plain.apply(op, state_behind(handle), operands)
        return plain
    keeps = wants_gradient(*operands) and op.has_residual(*operands)
    if is_eager(operands):
        return _eagerly(op, state_behind(handle), operands, keeps)
    if isinstance(op, EdgeProgram):
        return _as_operator(op, as_handle(handle), length, operands, keeps)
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


def _asked_for(ctx: Any, first: int) -> list[bool]:
    """Return which arguments from `first` on get a gradient in the running backward pass.

    ``autograd.grad`` may ask for some alone, as for forces, which need no weight's gradient.
    """
    needs = list(ctx.needs_input_grad[first:])
    if needs.count(True) < 2:
        return needs
    steps = (step for step, _ in ctx.next_functions if step is not None)
    return [wants and _compat.will_run(next(steps)) for wants in needs]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: PlanState, op: Operation, keeps: bool, *operands: Tensor | None
    ) -> Any:
        result, residual = _dispatch.forward(op, state, operands, threads(), keeps)
        _keep(ctx, op, state, operands, result, residual)
        return result

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(ctx, G, _asked_for(ctx, 3))


class _EagerGradients(torch.autograd.Function):
    """The gradients that the back end computes, so that they can be differentiated in turn."""

    @staticmethod
    def forward(
        ctx: Any,
        op: Operation,
        handle: Handle,
        wanted: list[bool],
        outputs: tuple[Tensor | None, Residual],
        G: Tensor,
        *operands: Tensor | None,
    ) -> tuple[Tensor, ...]:
        _keep_again(ctx, op, handle, wanted, G, outputs[1], operands)
        return tuple(_fused_gradients(op, handle, operands, G, *outputs, wanted))

    @staticmethod
    def backward(ctx: Any, *outer: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *_second_gradients(ctx, outer, _asked_for(ctx, 4))


def _save(ctx: Any, residual: Residual, *tensors: Tensor | None) -> None:
    """Save every tensor through PyTorch, which frees them and notices changes in place."""
    if isinstance(residual, Intermediates):
        ctx.intermediates = residual.request, residual.nodes
        ctx.save_for_backward(*residual.tensors, *tensors)
    else:
        ctx.intermediates = None
        ctx.save_for_backward(residual, *tensors)


def _saved(ctx: Any) -> tuple[Residual, Sequence[Any]]:
    """Return the residual and the tensors that `_save` was given."""
    tensors = ctx.saved_tensors
    if ctx.intermediates is None:
        return tensors[0], tensors[1:]
    request, nodes = ctx.intermediates
    return Intermediates(request, nodes, tensors[: len(nodes)]), tensors[len(nodes) :]


def _keep(
    ctx: Any,
    op: Operation,
    handle: Handle,
    operands: Sequence[Tensor | None],
    result: Tensor,
    residual: Residual,
) -> None:
    """Save what `_gradients` will read of a forward pass."""
    ctx.op, ctx.handle = op, handle
    saves = op.saves([each is not None and each.requires_grad for each in operands])
    if residual is None and op.has_residual(*operands):
        saves = [True] * len(operands)  # since the residual must be computed again
    if all(saves):
        ctx.shapes, saved = None, operands
    else:
        ctx.shapes = [None if each is None else each.shape for each in operands]
        saved = [each if is_saved else None for each, is_saved in zip(operands, saves, strict=True)]
    _save(ctx, residual, result if op.saves_result else None, *saved)


def _gradients(ctx: Any, G: Tensor, wanted: list[bool]) -> Sequence[Tensor | None]:
    """Return each operand's gradient: by the rule, by the back end, or by the decomposition."""
    op, handle, (residual, (result, *operands)) = ctx.op, ctx.handle, _saved(ctx)
    if ctx.shapes is not None:
        operands = [
            G.new_zeros(()).expand(shape) if each is None and shape is not None else each
            for each, shape in zip(operands, ctx.shapes, strict=True)
        ]
    by_rule = op.gradients(_Differentiated(handle), G, result, operands, wanted)
    if by_rule is not None:
        return list(by_rule)
    if _plain.is_needed(G) or not op.has_fused_gradient:
        return _plain.gradients(_decomposition(op, handle, residual), G, operands, wanted)
    if not isinstance(op, EdgeProgram):  # whose back ends convert G only if a pass reads it
        G = G.contiguous()
    if not is_eager([G, *operands]):
        fused = _gradients_by_operator(op, as_handle(handle), operands, G, result, residual, wanted)
    elif torch.is_grad_enabled():
        fused = _EagerGradients.apply(op, handle, wanted, (result, residual), G, *operands)  # type: ignore[no-untyped-call]
    else:
        fused = _fused_gradients(op, handle, operands, G, result, residual, wanted)
    listed = iter(fused)
    return [next(listed) if wants else None for wants in wanted]


def _fused_gradients(
    op: Operation,
    handle: Handle,
    operands: Sequence[Any],
    G: Tensor,
    result: Tensor | None,
    residual: Residual,
    wanted: list[bool],
) -> list[Tensor]:
    """Run the back end's backward pass, and return only the wanted gradients."""
    state = state_behind(handle)
    gradients = _dispatch.backward(op, state, operands, threads(), G, result, residual, wanted)
    return [
        like.new_zeros(like.shape) if gradient is None else gradient.to(like.dtype)
        for gradient, like, wants in zip(gradients, operands, wanted, strict=True)
        if wants
    ]


def _gradients_by_operator(
    op: Operation,
    handle: Tensor,
    operands: Sequence[Any],
    G: Tensor,
    result: Tensor | None,
    residual: Residual,
    wanted: list[bool],
) -> list[Tensor]:
    """Return what `_fused_gradients` does, through the operation's backward operator."""
    operator = getattr(torch.ops.fusedmm, f"{op.name}_backward").default
    if not isinstance(op, EdgeProgram):
        return list(operator(handle, *operands, *_options(op), G, result, residual, wanted))
    assert not isinstance(residual, Tensor)
    text, constants = _edge_programs.as_arguments(op)
    stored = _edge_programs.as_outputs(op, residual, G, operands) if residual else []
    unwanted = [False] * len(constants)
    return list(operator(handle, [*operands, *constants], text, G, stored, wanted + unwanted))


def _keep_again(
    ctx: Any,
    op: Operation,
    handle: Handle,
    wanted: list[bool],
    G: Tensor,
    residual: Residual,
    operands: Sequence[Tensor | None],
) -> None:
    """Save what `_second_gradients` will read of a backward pass."""
    ctx.op, ctx.handle, ctx.wanted = op, handle, wanted
    if isinstance(op, EdgeProgram):
        assert not isinstance(residual, Tensor)
        residual = _edge_programs.winners_in(residual)
    ctx.set_materialize_grads(False)  # a gradient that nothing used then costs nothing
    _save(ctx, residual, G, *operands)


def _second_gradients(
    ctx: Any, outer: Sequence[Tensor | None], needed: list[bool] | None = None
) -> list[Tensor | None]:
    """Return the gradients of G and of the operands, given those of the wanted gradients.

    The result and the residual get none, since they are computed again from the operands.
    """
    op, handle, (residual, (G, *operands)) = ctx.op, ctx.handle, _saved(ctx)
    needed = needed or [each is not None and each.requires_grad for each in (G, *operands)]
    if not isinstance(op, EdgeProgram):
        function = _decomposition(op, handle, residual)
        return _plain.second_gradients(function, G, operands, ctx.wanted, outer, needed)

    listed = iter(outer)
    by_operand = [next(listed) if wants else None for wants in ctx.wanted]
    directions = [each for each in by_operand if each is not None]
    if not directions:
        return [None] * len(needed)
    tangent = op.tangent([each is not None for each in by_operand])
    graph, length = _Differentiated(handle), G.shape[0]

    def tangent_at(*variables: Tensor) -> Tensor:
        tensors = [*variables, *directions]
        if len(tensors) < len(tangent.leaves) and op.how == "softmax":
            tensors.append(graph.apply(op, length, *variables))
        elif len(tensors) < len(tangent.leaves):
            tensors.append(_winners(op, handle, operands, G) if residual is None else residual)  # type: ignore[arg-type]
        return graph.apply(tangent, length, *tensors)

    of_G, of_operands = _plain.value_and_gradients(tangent_at, G, operands, needed[1:])
    return [of_G if needed[0] else None, *of_operands]


def _winners(op: EdgeProgram, handle: Handle, operands: Sequence[Tensor], G: Tensor) -> Tensor:
    """Find a maximum's winning edges again, where the forward pass did not store them."""
    residual = _dispatch.forward(op, state_behind(handle), operands, threads(), True)[1]
    winners = _edge_programs.winners_in(residual)
    return G.new_zeros(G.shape, dtype=real_dtype(G.dtype)) if winners is None else winners


def _decomposition(op: Operation, handle: Handle, residual: Residual) -> _plain.Function:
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
        transform = f"{'values' if is_weighted else 'ones'} over row lengths"
        return _Differentiated(derived(self.handle, transform, real_dtype(like.dtype)))

    def values(self, count: int, like: Tensor) -> Any:
        return stored_values(as_handle(self.handle), count, real_dtype(like.dtype)).to(like.device)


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
                f"fusedmm::{kind.name}{suffix}",
                functools.partial(self._forward, keeps),
                mutates_args=(),
                schema=f"({own}, SymInt length) -> {returns}",
            )
            operator.register_fake(functools.partial(self._fake_forward, keeps))
            operator.register_autograd(self._differentiate, setup_context=self._keep)
        more = "Tensor gradient, Tensor? result, Tensor? residual, bool[] wanted"
        self.backward = torch.library.custom_op(
            f"fusedmm::{kind.name}_backward",
            self._backward,
            mutates_args=(),
            schema=f"({own}, {more}) -> Tensor[]",
        )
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
        found = (None,) * self.count if G is None else _gradients(ctx, G, wanted)
        return None, *found, *(None,) * (len(self.fields) + 1)

    def _backward(self, handle: Tensor, *given: Any) -> list[Tensor]:
        op, operands = self.made(*given[self.count : -4]), given[: self.count]
        return _fused_gradients(op, handle, operands, *given[-4:])

    def _fake_backward(self, handle: Tensor, *given: Any) -> list[Tensor]:
        pairs = zip(given, given[-1], strict=False)
        return [operand.new_empty(operand.shape) for operand, wants in pairs if wants]

    def _keep_again(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op, (G, _, residual, wanted) = self.made(*inputs[self.count + 1 : -4]), inputs[-4:]
        _keep_again(ctx, op, inputs[0], wanted, G, residual, inputs[1 : self.count + 1])

    def _differentiate_again(self, ctx: Any, outer: list[Tensor | None]) -> tuple[Any, ...]:
        of_G, *of_operands = _second_gradients(ctx, outer)
        return None, *of_operands, *(None,) * len(self.fields), of_G, None, None, None


for _kind in OPERATIONS:
    _Operators(_kind)


# An edge program has any number of operands and of intermediates, so its operators take lists.


def _as_operator(
    op: EdgeProgram, handle: Tensor, length: int, operands: Sequence[Any], keeps: bool
) -> Tensor:
    text, constants = _edge_programs.as_arguments(op)
    result: Tensor = _program(handle, [*operands, *constants], text, length, keeps)[0]
    return result


@torch.library.custom_op(
    "fusedmm::edge_program",
    mutates_args=(),
    schema="(Tensor handle, Tensor[] operands, str program, SymInt length, bool keeps) -> Tensor[]",
)
def _program(
    handle: Tensor, operands: list[Tensor], program: str, length: int, keeps: bool
) -> list[Tensor]:
    """Return the result, and if it `keeps` them, a tensor for each possible intermediate."""
    op = _edge_programs.parsed(program)
    result, residual = _dispatch.forward(op, state_behind(handle), operands, threads(), keeps)
    if not keeps:
        return [result]
    return [result, *_edge_programs.as_outputs(op, residual, result, operands)[1:]]


@_program.register_fake
def _(
    handle: Tensor, operands: list[Tensor], program: str, length: int, keeps: bool
) -> list[Tensor]:
    op = _edge_programs.parsed(program)
    like = min(operands, key=lambda tensor: tensor.is_cpu, default=handle)
    result = like.new_empty((length, *op.row_shape()), dtype=getattr(torch, name_of(op.element)))
    nodes = op.possible_intermediates()[1:] if keeps else ()
    return [result, *(_edge_programs.empty_for(node, op, result, operands) for node in nodes)]


def _keep_program(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    handle, operands, program, _, keeps = inputs
    op = _edge_programs.parsed(program)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    residual = _edge_programs.from_outputs(op, output) if keeps else None
    _keep(ctx, op, handle, operands, output[0], residual)
    ctx.wanted = [each.requires_grad for each in operands]


def _differentiate_program(ctx: Any, outer: list[Tensor | None]) -> tuple[Any, ...]:
    G = outer[0]
    gradients = [None] * len(ctx.wanted) if G is None else list(_gradients(ctx, G, ctx.wanted))
    return None, gradients, None, None, None


_program.register_autograd(_differentiate_program, setup_context=_keep_program)


@torch.library.custom_op(
    "fusedmm::edge_program_backward",
    mutates_args=(),
    schema="(Tensor handle, Tensor[] operands, str program, Tensor gradient, Tensor[] outputs, "
    "bool[] wanted) -> Tensor[]",
)
def _program_backward(
    handle: Tensor,
    operands: list[Tensor],
    program: str,
    G: Tensor,
    outputs: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    """Return the wanted gradients, given the forward operator's `outputs` or an empty list."""
    op = _edge_programs.parsed(program)
    residual = _edge_programs.from_outputs(op, outputs) if outputs else None
    gradients = _fused_gradients(op, handle, operands, G, None, residual, wanted)
    # An operator's outputs share no memory, but the two terms of a sum may share a gradient.
    distinct: dict[int, Tensor] = {}
    for gradient in gradients:
        own = gradient.clone() if id(gradient) in distinct else gradient
        distinct[id(own)] = own
    return list(distinct.values())


@_program_backward.register_fake
def _(handle: Tensor, operands: list[Tensor], *rest: Any) -> list[Tensor]:
    pairs = zip(operands, rest[-1], strict=True)
    return [operand.new_empty(operand.shape) for operand, wants in pairs if wants]


def _keep_program_again(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    handle, operands, program, G, outputs, wanted = inputs
    op, ctx.outputs = _edge_programs.parsed(program), len(outputs)
    residual = _edge_programs.from_outputs(op, outputs) if outputs else None
    _keep_again(ctx, op, handle, wanted, G, residual, operands)


def _differentiate_program_again(ctx: Any, outer: list[Tensor | None]) -> tuple[Any, ...]:
    of_G, *of_operands = _second_gradients(ctx, outer)
    return None, of_operands, None, of_G, [None] * ctx.outputs, None


_program_backward.register_autograd(_differentiate_program_again, setup_context=_keep_program_again)
