"""aggregate and edgewise on tensors. They trace at each call, so torch.compile leaves them out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._codegen.call import Call, floating_dtypes
from .._codegen.graph import Node
from .._codegen.requests import Request, backward, forward
from .._dense import as_dense
from .._dtypes import result_dtype
from .._edge_functions import as_reduction, feature_tile_for, with_sides
from .._graph import Graph
from .._kernels import driver
from .._pattern import AOp
from .._schedule import Schedule
from .._typing import Array
from ._arrays import (
    FEATURE_DTYPES,
    array,
    dense_tensor,
    second_derivative_error,
    tensor,
    threads,
    wants_gradient,
)
from ._handles import graph_of
from ._matrices import as_matrix


def _as_array(given: object, name: str) -> Array:
    if not isinstance(given, Tensor):
        return as_dense(given, name)
    if given.is_floating_point() and given.dtype not in FEATURE_DTYPES:
        raise TypeError(f"{name} has dtype {given.dtype}; expected real numbers of 16 to 64 bits")
    return array(dense_tensor(given, name))


class _EdgeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, request: Request, graph: Graph, schedule: Schedule | None,
        leaves: list[Node], *tensors: Tensor,
    ) -> Tensor:  # fmt: skip
        out = driver.empty(call.shape, request.element)
        kept = forward(request, call.A, call.arrays, out, threads(), schedule)
        result = tensor(out)
        # Tensors go through PyTorch, which frees them, and notices changes in place.
        ctx.save_for_backward(*tensors, *(result if a is out else tensor(a) for a in kept.values()))
        ctx.request, ctx.graph, ctx.leaves, ctx.kept = request, graph, leaves, list(kept)
        ctx.read = list(call.arrays)
        ctx.constants = {leaf: a for leaf, a in call.arrays.items() if leaf not in leaves}
        return result

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
        return *[None] * 5, *_Gradients.apply(ctx, G, *ctx.saved_tensors)  # type: ignore[no-untyped-call]


class _Gradients(torch.autograd.Function):
    """A function of its own, so that a second derivative is refused and not silently lost."""

    @staticmethod
    def forward(ctx: Any, first: Any, G: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        graph, leaves, needed = first.graph, first.leaves, first.needs_input_grad[5:]
        known = first.constants | dict(zip([*leaves, *first.kept], map(array, saved), strict=True))
        wanted = frozenset(leaf for leaf, wants in zip(leaves, needed, strict=True) if wants)
        found = backward(
            first.request, graph.sparse, lambda: graph.transposed().sparse,
            {leaf: known[leaf] for leaf in first.read}, {node: known[node] for node in first.kept},
            array(G), wanted, threads(),
        )  # fmt: skip
        return tuple(
            None if leaf not in wanted
            else tensor(found[leaf]).to(given.dtype) if leaf in found
            else torch.zeros_like(given)
            for leaf, given in zip(leaves, saved, strict=False)
        )  # fmt: skip

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise second_derivative_error("aggregate or edgewise")


def _run(
    A: Any, fn: Callable[..., Any], operands: Sequence[object], how: str, schedule: object
) -> Tensor:
    feature_tile = feature_tile_for(A, schedule)
    matrix, _ = as_matrix(A)
    graph = graph_of(matrix.handle)
    call = Call(graph.sparse, fn, with_sides(operands), how, _as_array)
    tensors = {leaf: given for leaf, given in call.trace.given.items() if isinstance(given, Tensor)}
    features, values = floating_dtypes([leaf for leaf in call.arrays if leaf in tensors])
    element = result_dtype(features or values) if features or values else call.dtype()
    request = call.request(element, feature_tile, wants_gradient(*tensors.values()))
    constants = call, request, graph, schedule, list(tensors)
    result: Tensor = _EdgeFunction.apply(*constants, *tensors.values())  # type: ignore[no-untyped-call]
    return result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def aggregate(
    A: Any,
    fn: Callable[..., Any],
    *operands: Any,
    reduce: str | AOp = "sum",
    schedule: Schedule | None = None,
) -> Tensor:
    """`fusedmm.aggregate`, differentiable in every floating tensor that `fn` is given or holds.

    `fn` is the same NumPy function. Under ``"max"`` and ``"min"``, the first stored edge wins a tie
    and takes the whole gradient. The backward pass of ``"softmax"`` reads the result, so don't
    change that in place.

    Examples
    --------
    >>> import numpy as np, torch, fusedmm as fm, fusedmm.torch as ft
    >>> P = ft.from_edge_index(torch.tensor([[0, 1], [2, 2]]))
    >>> X = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    >>> ft.aggregate(P, lambda x, y: np.square(x - y), fm.rows(X), fm.cols(X)).sum().backward()
    >>> X.grad
    tensor([-6., -4., 10.])
    """
    return _run(A, fn, operands, as_reduction(reduce), schedule)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def edgewise(
    A: Any, fn: Callable[..., Any], *operands: Any, schedule: Schedule | None = None
) -> Tensor:
    """`fusedmm.edgewise`, differentiable in every floating tensor that `fn` is given or holds."""
    return _run(A, fn, operands, "edges", schedule)
