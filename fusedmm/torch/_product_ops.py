"""The operators behind spmm and edge_dot. Each one's gradient is made of the two, to any order."""

from typing import Any

import torch
from torch import Tensor

from fusedmm._backends.cpu.gradients import (
    extreme_and_winners,
    extreme_feature_gradient,
    extreme_value_gradient,
)
from fusedmm._backends.cpu.launch import launch
from fusedmm._core.aliases import Array
from fusedmm._core.dense import as_features, check_same_width, edge_values, heads_of
from fusedmm._core.dtypes import has_kernel
from fusedmm._core.pattern import DOT, SPMM_PATTERNS
from fusedmm._core.sparse import Sparse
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
from ._handles import derive, state_behind, stored_values


def weights_for(
    A: Sparse, weighted: bool, values: Tensor | None, heads: int | None = None
) -> Array | None:
    weights = edge_values(A, weighted, array(values), heads)
    if weights is not None and weights.dtype.kind in "fc" and not has_kernel(weights.dtype):
        raise TypeError(f"A has dtype {weights.dtype}; expected real numbers of at most 64 bits")
    return weights


def _spmm_operands(
    A: Sparse, X: Tensor, values: Tensor | None, weighted: bool
) -> tuple[Array, Array | None]:
    x = as_features(array(X), "X", A, 1, (1, 2, 3))
    return x, weights_for(A, weighted, values, x.shape[1] if x.ndim > 1 else None)


@torch.library.custom_op("fusedmm::spmm", mutates_args=())
def spmm(
    handle: Tensor, X: Tensor, values: Tensor | None, weighted: bool, reduce: str, rows: int
) -> Tensor:
    A = state_behind(handle)
    x, weights = _spmm_operands(A, X, values, weighted)
    out = driver.empty((A.shape[0], *x.shape[1:]), x.dtype)
    pattern = SPMM_PATTERNS[reduce]
    launch("ROWS", A, pattern, x, x, weights, heads_of(weights), x.dtype, out, threads())
    return tensor(out)


@spmm.register_fake
def _(handle: Tensor, X: Tensor, values: Any, weighted: bool, reduce: str, rows: int) -> Tensor:
    return X.new_empty(rows, *X.shape[1:])


def _keep_spmm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.handle, X, values, ctx.weighted, ctx.reduce, _ = inputs
    ctx.columns = X.shape[0]
    ctx.save_for_backward(X if values is not None and values.requires_grad else None, values)


def _as_heads(features: Tensor, values: Tensor) -> Tensor:
    """The features in the shape for which edge_dot gives one result for each of the values."""
    if values.ndim == 1:
        return features.unsqueeze(-1).flatten(1)
    return features.unsqueeze(-1).flatten(2)


def _spmm_backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
    X, values = ctx.saved_tensors
    handle, weighted, shares = ctx.handle, ctx.weighted, None
    if ctx.reduce not in ("sum", "mean"):
        raise NotImplementedError("the gradient of max and min needs the operator spmm_extreme")
    if ctx.reduce == "mean":
        top = "values" if weighted and values is None else "ones"
        handle, weighted = derive(handle, f"{top} over row lengths", real_dtype(G.dtype)), True
        if values is not None:
            shares = stored_values(handle, values.shape[0], real_dtype(G.dtype))
            shares = shares if values.ndim == 1 else shares[:, None]
    dX = dvalues = None
    if ctx.needs_input_grad[1]:
        weights = values if shares is None else values * shares
        dX = spmm(derive(handle, "transposed"), G, weights, weighted, "sum", ctx.columns)
    if X is not None:
        dvalues = edge_dot(handle, _as_heads(G, values), _as_heads(X, values), values.shape[0])
        dvalues = (dvalues if shares is None else dvalues * shares).to(values.dtype)
    return None, dX, dvalues, None, None, None


spmm.register_autograd(_spmm_backward, setup_context=_keep_spmm)


@torch.library.custom_op("fusedmm::edge_dot", mutates_args=())
def edge_dot(handle: Tensor, X: Tensor, Y: Tensor, edges: int) -> Tensor:
    A = state_behind(handle)
    x, y = as_features(array(X), "X", A, 0, (2, 3)), as_features(array(Y), "Y", A, 1, (2, 3))
    check_same_width(x, y)
    out = driver.empty((A.nnz, *x.shape[1:-1]), x.dtype)
    launch("EDGES", A, DOT, x, y, None, heads_of(out), x.dtype, out, threads())
    return tensor(out)


@edge_dot.register_fake
def _(handle: Tensor, X: Tensor, Y: Tensor, edges: int) -> Tensor:
    return X.new_empty(edges, *X.shape[1:-1])


def _keep_edge_dot(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.handle, X, Y, _ = inputs
    ctx.save_for_backward(X, Y)


def _edge_dot_backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
    X, Y = ctx.saved_tensors
    dX = dY = None
    if ctx.needs_input_grad[1]:
        dX = spmm(ctx.handle, Y, G, True, "sum", X.shape[0])
    if ctx.needs_input_grad[2]:
        dY = spmm(derive(ctx.handle, "transposed"), X, G, True, "sum", Y.shape[0])
    return None, dX, dY, None


edge_dot.register_autograd(_edge_dot_backward, setup_context=_keep_edge_dot)


@torch.library.custom_op("fusedmm::spmm_extreme", mutates_args=())
def spmm_extreme(
    handle: Tensor, X: Tensor, values: Tensor | None, weighted: bool, reduce: str, rows: int
) -> tuple[Tensor, Tensor]:
    """The maximum or minimum, and the edge that won each element."""
    A = state_behind(handle)
    x, weights = _spmm_operands(A, X, values, weighted)
    out, winners = extreme_and_winners(A, SPMM_PATTERNS[reduce], x, weights, threads())
    return tensor(out), tensor(winners)


@spmm_extreme.register_fake
def _(
    handle: Tensor, X: Tensor, values: Any, weighted: bool, reduce: str, rows: int
) -> tuple[Tensor, Tensor]:
    out = X.new_empty(rows, *X.shape[1:])
    return out, torch.empty_like(out, dtype=torch.int64 if X.element_size() == 8 else torch.int32)


@torch.library.custom_op("fusedmm::spmm_extreme_backward", mutates_args=())
def spmm_extreme_backward(
    handle: Tensor, G: Tensor, winners: Tensor, X: Tensor | None, values: Tensor | None,
    weighted: bool, columns: int, wants_x: bool,
) -> list[Tensor]:  # fmt: skip
    """X is given only for the gradient of the values."""
    graph, g, won = state_behind(handle), array(G), array(winners.contiguous())
    weights = weights_for(graph, weighted, values, G.shape[1] if G.ndim > 1 else None)
    found = []
    if wants_x:
        found.append(tensor(extreme_feature_gradient(graph, g, won, weights, threads())))
    if X is not None and values is not None:
        gradient = extreme_value_gradient(graph, g, won, array(X), array(values), threads())
        found.append(tensor(gradient).to(values.dtype))
    return found


@spmm_extreme_backward.register_fake
def _(
    handle: Tensor, G: Tensor, winners: Tensor, X: Tensor | None, values: Tensor | None,
    weighted: bool, columns: int, wants_x: bool,
) -> list[Tensor]:  # fmt: skip
    return fake_gradients((G.new_empty(columns, *G.shape[1:]), values), [wants_x, X is not None])


def _keep_extreme(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.handle, X, values, ctx.weighted, _, _ = inputs
    ctx.columns = X.shape[0]
    ctx.set_materialize_grads(False)  # or the winners would get a tensor of zeros
    kept = X if values is not None and values.requires_grad else None
    ctx.save_for_backward(output[1], kept, values)


def _extreme_backward(ctx: Any, G: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    winners, X, values = ctx.saved_tensors
    if G is None:
        return (None,) * 6
    wants_x = ctx.needs_input_grad[1]
    found = spmm_extreme_backward(
        ctx.handle, G, winners, X, values, ctx.weighted, ctx.columns, wants_x
    )
    return None, *in_their_places(found, [wants_x, X is not None]), None, None, None


spmm_extreme.register_autograd(_extreme_backward, setup_context=_keep_extreme)
refuse_second_derivative(spmm_extreme_backward, "spmm with reduce='max' or 'min'")
