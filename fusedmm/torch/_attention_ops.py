"""The operators behind edge_softmax, attention and additive_attention."""

from typing import Any

import torch
from torch import Tensor

from fusedmm._api.attention import Attention, as_scores, checked, fill_softmax, new_notes
from fusedmm._backends.cpu.gradients import attention_gradients, softmax_gradient, sum_of_products
from fusedmm._backends.cpu.launch import Score
from fusedmm._kernels import driver

from ._arrays import (
    array,
    fake_gradients,
    in_their_places,
    real_dtype,
    refuse_second_derivative,
    tensor,
    threads,
)
from ._handles import state_behind


@torch.library.custom_op("fusedmm::edge_softmax", mutates_args=())
def edge_softmax(handle: Tensor, scores: Tensor) -> Tensor:
    A = state_behind(handle)
    given = as_scores(array(scores), A)
    out = driver.empty(given.shape, given.dtype)
    fill_softmax(A, given, out, threads())
    return tensor(out)


@torch.library.custom_op("fusedmm::edge_softmax_backward", mutates_args=())
def edge_softmax_backward(handle: Tensor, G: Tensor, weights: Tensor) -> Tensor:
    return tensor(softmax_gradient(state_behind(handle), array(G), array(weights), threads()))


@edge_softmax.register_fake
@edge_softmax_backward.register_fake
def _(handle: Tensor, per_edge: Tensor, *rest: Any) -> Tensor:
    return per_edge.new_empty(per_edge.shape)


def _keep_softmax(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.handle = inputs[0]
    ctx.save_for_backward(output)


def _softmax_backward(ctx: Any, G: Tensor) -> tuple[None, Tensor]:
    return None, edge_softmax_backward(ctx.handle, G, *ctx.saved_tensors)


edge_softmax.register_autograd(_softmax_backward, setup_context=_keep_softmax)
refuse_second_derivative(edge_softmax_backward, "edge_softmax")


def _call(
    handle: Tensor, Q: Tensor, K: Tensor, V: Tensor, att: Tensor | None, bias: Tensor | None,
    seed: Tensor | None, additive: bool, constant: float | None, dropout: float,
) -> Attention:  # fmt: skip
    score = Score.SCALED_DOT if not additive else Score.LEAKY_SUM
    if att is not None:
        score, att = Score.LEAKY_DOT, att.to(real_dtype(V.dtype))
    q, k, v = array(Q), array(K), array(V)
    call = checked(state_behind(handle), score, q, k, v, array(att), array(bias), constant)
    if seed is not None:
        call.dropout, call.seed = dropout, int(seed.item())
    return call


@torch.library.custom_op("fusedmm::attention", mutates_args=())
def attention(
    handle: Tensor, Q: Tensor, K: Tensor, V: Tensor, att: Tensor | None, bias: Tensor | None,
    seed: Tensor | None, additive: bool, constant: float | None, dropout: float, takes_notes: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and the notes that the backward pass needs. `constant` is the scale or slope."""
    call = _call(handle, Q, K, V, att, bias, seed, additive, constant, dropout)
    out = driver.empty(call.shape, call.V.dtype)
    notes = new_notes(call.A, call.heads if takes_notes else 0, out.dtype)
    if call.A.nnz == 0 or out.size == 0:  # no kernel will run
        notes[...] = 0
    call.fill(out, threads(), notes if takes_notes else None)
    return tensor(out), tensor(notes)


@attention.register_fake
def _(handle: Tensor, Q: Tensor, K: Tensor, V: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    heads = 0 if not rest[-1] else V.shape[1] if V.ndim == 3 else 1
    notes = V.new_empty(Q.shape[0], 2, heads, dtype=real_dtype(V.dtype))
    return V.new_empty(Q.shape[0], *V.shape[1:]), notes


@torch.library.custom_op("fusedmm::attention_backward", mutates_args=())
def attention_backward(
    handle: Tensor, G: Tensor, Z: Tensor, notes: Tensor,
    Q: Tensor, K: Tensor, V: Tensor, att: Tensor | None, bias: Tensor | None, seed: Tensor | None,
    additive: bool, constant: float | None, dropout: float, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    call = _call(handle, Q, K, V, att, bias, seed, additive, constant, dropout)
    wants_q, wants_k, wants_v, wants_att, wants_bias = wanted
    arrays = attention_gradients(
        state_behind(handle), call, array(G.contiguous()), array(Z), array(notes),
        wants_q or wants_att, wants_k or wants_att, wants_v, wants_bias, threads(),
    )  # fmt: skip
    dQ, dK, dV, dbias = (None if found is None else tensor(found) for found in arrays)
    datt = None
    if wants_att and arrays.Q is not None and arrays.K is not None:
        # leaky_relu(u) is u times its own derivative, so the sum over edges splits into two.
        datt = tensor(sum_of_products(call.Q, arrays.Q, threads())).to(notes.dtype)
        datt += tensor(sum_of_products(call.K, arrays.K, threads()))
    for gradient in (dQ, dK):
        if att is not None and gradient is not None:
            gradient.mul_(att)
    if dbias is not None and bias is not None and bias.ndim == 1:
        dbias = dbias.sum(1)
    found = zip((dQ, dK, dV, datt, dbias), (Q, K, V, att, bias), wanted, strict=True)
    return [g.to(of.dtype) for g, of, wants in found if wants and g is not None and of is not None]


@attention_backward.register_fake
def _(handle: Tensor, G: Tensor, Z: Tensor, notes: Tensor, *rest: Any) -> list[Tensor]:
    return fake_gradients(rest[:5], rest[-1])


def _keep_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.handle, ctx.options = inputs[0], inputs[7:10]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[1:7])


def _attention_backward(ctx: Any, G: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if G is None:
        return (None,) * 11
    wanted = list(ctx.needs_input_grad[1:6])
    found = attention_backward(ctx.handle, G, *ctx.saved_tensors, *ctx.options, wanted)
    return None, *in_their_places(found, wanted), *(None,) * 5


attention.register_autograd(_attention_backward, setup_context=_keep_attention)
refuse_second_derivative(attention_backward, "attention or additive_attention")
