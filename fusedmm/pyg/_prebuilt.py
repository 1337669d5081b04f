"""Runs PyG's own `forward` of six layers, with a prebuilt kernel for each step and no tracing.

`forward` gets a `Steps` object as its ``self``, and no graph, so it skips its work on the graph.
The steps do that work on the plan instead, where it is cached. All formulas on the vertices are
PyG's. Both `fuse` and the six classes come here.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric import nn

from fusedmm._ops.products import SpMM
from fusedmm.torch import _compat
from fusedmm.torch._arrays import on_gpu, real_dtype
from fusedmm.torch._functions import attend
from fusedmm.torch._handles import Distributed, Handle, derived
from fusedmm.torch._loops import loop_transform, normalised, values_with_loops
from fusedmm.torch._operators import apply
from fusedmm.torch.fusion.frame import is_ordinary
from fusedmm.torch.fusion.graphs import index_ranges

from . import _costs
from ._adjacency import Graph
from ._planning import Features, Size, as_pair, has_kernel, is_edge_list, planned
from ._stock import has_own_steps, is_stock, reduction_of


class Steps:
    """One call of a layer. A subclass takes the arguments of that layer's `forward`."""

    reductions: ClassVar[tuple[str, ...]] = ("sum",)

    def __init__(self, layer: Any, x: Features, edge_index: Graph, size: Size = None) -> None:
        self.layer, self.x, self.graph, self.size = layer, x, edge_index, size
        self.has_usual_options = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def can_run(self) -> bool:
        """Return whether a prebuilt kernel gives this call's result."""
        return self.has_usual_options and has_kernel(
            self.layer, self.x, self.graph, self.reductions
        )

    def run(self, forward: Callable[..., Tensor]) -> Tensor:
        """Plan the graph, and call PyG's `forward`."""
        reads_values = not isinstance(self, _Attending)
        self.matrix, self.values = planned(self.layer, self.x, self.graph, self.size, reads_values)
        return forward(self, self.x, None)


class GCN(Steps):
    def __init__(
        self, layer: Any, x: Tensor, edge_index: Graph, edge_weight: Tensor | None = None
    ) -> None:
        super().__init__(layer, x, edge_index)
        self.weights, self.has_usual_options = edge_weight, isinstance(x, Tensor)

    def propagate(self, edge_index: None, x: Tensor, edge_weight: None) -> Tensor:
        handle, values, edges = self.matrix.handle, self.values, self.matrix.edges
        if self.weights is not None and is_edge_list(self.graph):
            if self.weights.shape not in ((edges,), (edges, 1)):
                shape = tuple(self.weights.shape)
                raise ValueError(f"edge_weight has shape {shape}; expected ({edges},)")
            values = self.weights.flatten()
        if self.layer.normalize:
            handle, values = self._normalised(handle, values)
        return apply(SpMM(), handle, self.matrix.rows, x, values)

    def _normalised(self, handle: Handle, values: Tensor | None) -> tuple[Handle, Tensor | None]:
        """Add any self-loops, and return the normalised graph and any values for it."""
        x, replaces, improved = as_pair(self.x)[0], is_edge_list(self.graph), self.layer.improved
        nodes, dtype = x.shape[0], real_dtype(x.dtype)
        values = None if values is None else values.to(dtype)
        if self.layer.add_self_loops:
            if values is not None:
                values = values_with_loops(handle, values, nodes, replaces, improved)
            handle = derived(handle, loop_transform(replaces, improved))
        if values is None:
            return derived(handle, "normalised", dtype), None
        return handle, normalised(handle, values, nodes)


class SAGE(Steps):
    reductions = ("sum", "mean", "max", "min")

    def propagate(self, edge_index: None, x: tuple[Tensor, Tensor | None], size: None) -> Tensor:
        is_weighted = not (isinstance(self.graph, Tensor) and is_edge_list(self.graph))
        op = SpMM(is_weighted, reduction_of(self.layer) or "sum")
        return apply(op, self.matrix.handle, self.matrix.rows, x[0], self.values)


class GIN(SAGE):
    def nn(self, x: Tensor) -> Any:
        if isinstance(self.graph, Distributed):  # so that its norms see all ranks
            return self.graph.run_model(self.layer.nn, (x,), {})
        return self.layer.nn(x)


class _Attending(Steps):
    def edge_updater(self, edge_index: None, **operands: Any) -> dict[str, Any]:
        """Leave the scores to `propagate`, whose kernel computes them on the way."""
        return operands

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, att: Tensor | None) -> Tensor:
        """Attend by dot products, or additively if the layer has a slope."""
        layer, handle = self.layer, self.matrix.handle
        if getattr(layer, "add_self_loops", False):
            handle = derived(handle, loop_transform(replaces=True))
        slope = getattr(layer, "negative_slope", None)
        dropout = layer.dropout if layer.training else 0.0
        out = attend(handle, queries, keys, values, att, None, slope is not None, slope, dropout)
        # The backward pass reads `out`, and users call ``relu_`` on what a layer returns.
        is_added_to = (
            getattr(layer, "root_weight", False) or getattr(layer, "bias", None) is not None
        )
        return out.clone() if layer.concat and out.requires_grad and not is_added_to else out


class GAT(_Attending):
    def __init__(
        self,
        layer: Any,
        x: Features,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> None:
        super().__init__(layer, x, edge_index, size)
        uses_edges = edge_attr is not None and layer.lin_edge is not None
        self.has_usual_options = not (uses_edges or return_attention_weights)

    def propagate(self, edge_index: None, x: Any, alpha: dict[str, Any], size: None) -> Tensor:
        keys, queries = alpha["alpha"]
        queries = keys.new_zeros(self.matrix.rows, keys.shape[1]) if queries is None else queries
        return self._attend(queries, keys, x[0], None)


class _AttendingToPairs(_Attending):
    def __init__(
        self,
        layer: Any,
        x: Features,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> None:
        super().__init__(layer, x, edge_index)
        is_plain = edge_attr is None and return_attention_weights is None
        self.has_usual_options = is_plain and as_pair(x)[1] is not None


class GATv2(_AttendingToPairs):
    def propagate(self, edge_index: None, x: tuple[Tensor, Tensor], alpha: object) -> Tensor:
        sources, targets = x
        return self._attend(targets, sources, sources, self.layer.att[0])


class Transformer(_AttendingToPairs):
    def can_run(self) -> bool:
        return self.layer.lin_edge is None and super().can_run()

    def propagate(
        self, edge_index: None, query: Tensor, key: Tensor, value: Tensor, edge_attr: None
    ) -> Tensor:
        return self._attend(query, key, value, None)


STEPS_OF: dict[Callable[..., Any], type[Steps]] = {
    nn.GCNConv.forward: GCN,
    nn.SAGEConv.forward: SAGE,
    nn.GINConv.forward: GIN,
    nn.GATConv.forward: GAT,
    nn.GATv2Conv.forward: GATv2,
    nn.TransformerConv.forward: Transformer,
}


def for_stock_call(
    layer: Any, forward: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Steps | None:
    """Return the steps for a call of one of PyG's own six layers, if it is as plain as can be.

    That is a call on features and an ``edge_index`` on the CPU, which runs only PyG's code.
    """
    kind = STEPS_OF.get(forward)
    if kind is None or len(arguments) < 2 or getattr(layer, "cached", False):
        return None
    x, graph, *others = *arguments, *options.values()
    if not is_ordinary(x) or type(graph) is not Tensor or any(each is not None for each in others):
        return None
    if not is_ordinary(graph) or graph.dtype is not torch.int64 or graph.shape[:-1] != (2,):
        return None
    if _costs.is_small(layer, graph.shape[1], x, _costs.result_width(layer), is_traced=False):
        return None
    if on_gpu(x) or torch.is_autocast_enabled("cpu") or _compat.dispatch_modes():
        return None
    steps = kind(layer, *arguments, **options)
    if not (graph.numel() and steps.can_run() and has_own_steps(layer) and is_stock(layer)):
        return None
    is_in_range = all(0 <= used.start < used.stop <= len(x) for used in index_ranges(graph))
    return steps if is_in_range else None
