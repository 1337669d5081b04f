"""aggregate and edgewise on tensors. They trace at each call, so torch.compile leaves them out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedmm._api.edge_functions import as_reduction, feature_tile_for, with_sides
from fusedmm._backends.cpu.codegen.requests import Arrays, Request, backward, forward
from fusedmm._core.aliases import Array
from fusedmm._core.dense import as_dense
from fusedmm._core.devices import gpu_operands
from fusedmm._core.dtypes import result_dtype
from fusedmm._core.pattern import AOp
from fusedmm._core.schedule import Schedule
from fusedmm._ir.call import TracedCall, floating_dtypes
from fusedmm._ir.expression import Node
from fusedmm._kernels import driver
from fusedmm._planning.state import PlanState

from . import _gpu
from ._arrays import (
    FEATURE_DTYPES,
    array,
    dense_tensor,
    tensor,
    threads,
    wants_gradient,
)
from ._autograd import Traced, differentiable
from ._handles import state_behind
from ._matrices import as_matrix


def _as_array(given: object, name: str) -> Array:
    if not isinstance(given, Tensor):
        return as_dense(given, name)
    if given.is_floating_point() and given.dtype not in FEATURE_DTYPES:
        raise TypeError(f"{name} has dtype {given.dtype}; expected real numbers of 16 to 64 bits")
    if dense_tensor(given, name).device.type != "cpu":
        raise ValueError(f"{name} is on {given.device}; expected the CPU, like the operands")
    return array(given)


class _OnCpu:
    def __init__(self, graph: PlanState, schedule: Schedule | None) -> None:
        self.graph, self.schedule = graph, schedule

    def forward(self, request: Request, arrays: Arrays) -> tuple[Tensor, dict[Node, Tensor]]:
        A = self.graph
        out = driver.empty(request.shape_on(A), request.element)
        kept = forward(request, A, arrays, out, threads(), self.schedule)
        result = tensor(out)
        return result, {node: result if a is out else tensor(a) for node, a in kept.items()}

    def backward(
        self, request: Request, constants: Arrays, leaves: dict[Node, Tensor],
        kept: dict[Node, Tensor], G: Tensor, wanted: frozenset[Node],
    ) -> dict[Node, Tensor]:  # fmt: skip
        found = backward(
            request, self.graph, lambda: self.graph.transposed(),
            constants | {leaf: array(given) for leaf, given in leaves.items()},
            {node: array(given) for node, given in kept.items()}, array(G), wanted, threads(),
        )  # fmt: skip
        return {leaf: tensor(gradient) for leaf, gradient in found.items()}


def _run(
    A: Any, fn: Callable[..., Any], operands: Sequence[object], how: str, schedule: Schedule | None
) -> Tensor:
    feature_tile = feature_tile_for(A, schedule)
    graph = state_behind(as_matrix(A)[0].handle)

    def traced(matrix: Any, as_array: Callable[[Any, str], Array]) -> Traced:
        call = TracedCall(matrix, fn, with_sides(operands), how, as_array)
        tensors = {leaf: t for leaf, t in call.trace.given.items() if isinstance(t, Tensor)}
        features, values = floating_dtypes([leaf for leaf in call.arrays if leaf in tensors])
        element = result_dtype(features or values) if features or values else call.dtype()
        request = call.request(element, feature_tile, wants_gradient(*tensors.values()))
        return Traced(request, call.arrays, tensors)

    if found := gpu_operands([A, *operands]):
        return _gpu.edge_function(graph, found, traced)
    return differentiable(_OnCpu(graph, schedule), traced(graph, _as_array))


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
