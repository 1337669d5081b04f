"""The layers that aggregate with spmm."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from fusedmm._ops.products import SpMM
from fusedmm.torch import _compat
from fusedmm.torch._arrays import real_dtype
from fusedmm.torch._handles import Distributed, Handle, derived
from fusedmm.torch._loops import loop_transform, normalised, values_with_loops
from fusedmm.torch._operators import apply

from ._adjacency import Graph
from ._fusable import (
    Features,
    Fusable,
    Size,
    as_pair,
    for_pyg,
    is_edge_list,
    size_for_pyg,
    weights_for_pyg,
)
from ._stock import reduction_of

_EVERY_REDUCTION = ("sum", "mean", "max", "min")


def _add_bias(fresh: Tensor, bias: Tensor) -> Tensor:
    """Add the bias, in place if possible: on a large graph, new memory costs more than the sum."""
    return fresh.add_(bias) if fresh.dtype == bias.dtype else fresh + bias


def _is_bare(linear: torch.nn.Module) -> bool:
    """Return whether it is PyG's own Linear, with no hook. Lazy sizes are a hook too."""
    return type(linear) is torch_geometric.nn.Linear and not _compat.has_hooks(linear)


def _add_linear(out: Tensor, maker: torch.nn.Module, linear: Any, x: Tensor) -> Tensor:
    """Return ``out + linear(x)``, in place and within the product if no hook could tell."""
    if (
        _is_bare(maker)
        and _is_bare(linear)
        and linear.bias is None
        and out.dtype == x.dtype == linear.weight.dtype
    ):
        return out.addmm_(x, linear.weight.T)
    total: Tensor = out + linear(x)
    return total


class GCNConv(Fusable, torch_geometric.nn.GCNConv):  # type: ignore[misc]
    """PyG's `GCNConv`. A plan's values are the edge weights, unless `edge_weight` is given."""

    _first_nodes: int | None = None  # release 0.1 pickled a cached graph without it

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._first_graph: tuple[Any, Tensor | None] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if value is None and name in ("_cached_edge_index", "_cached_adj_t"):  # PyG's way to reset
            super().__setattr__("_first_graph", None)
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> Any:
        twin = super().__prepare_scriptable__()
        if twin is not self and self._first_graph is not None:  # PyG's cache must hold it too
            if self._first_nodes is None:
                raise RuntimeError("the cached graph's size is unknown; call the layer once first")
            graph, weights = self._first_graph
            x = self.lin.weight.new_zeros(self._first_nodes, self.lin.in_channels)
            twin.forward(
                x, for_pyg(graph, x), weights_for_pyg(graph, x) if weights is None else weights
            )
        return twin

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        graph, weights = edge_index, edge_weight
        is_cached = self.cached and self.normalize
        # PyG takes no other weights than these.
        is_usual = not is_cached and (
            weights is None or (weights.ndim, weights.dtype) == (1, x.dtype)
        )
        if is_usual and (on_small_graph := self._if_small(x, graph, weights)) is not None:
            return on_small_graph  # type: ignore[no-any-return]
        if is_cached and self._first_graph is not None:
            graph, weights = self._first_graph
        if not isinstance(x, Tensor) or not self._can_fuse(x, graph):
            weights = weights_for_pyg(graph, x) if weights is None else weights
            result: Tensor = self._traced(x, for_pyg(graph, x), weights)
            return result
        if is_cached and self._first_graph is None:
            graph = graph.clone() if isinstance(graph, Tensor) else graph
            self._first_graph = graph, None if weights is None else weights.clone()
        if is_cached and self._first_nodes != x.shape[0]:
            self._first_nodes = x.shape[0]

        matrix, values = self._plan(x, graph, reads_values=True)
        if weights is not None and is_edge_list(graph):
            if weights.shape not in ((matrix.edges,), (matrix.edges, 1)):
                raise ValueError(
                    f"edge_weight has shape {tuple(weights.shape)}; expected ({matrix.edges},)"
                )
            values = weights.flatten()
        handle = matrix.handle
        if self.normalize:
            handle, values = self._normalise(handle, values, x, replaces=is_edge_list(graph))
        out = apply(SpMM(), handle, matrix.rows, self.lin(x), values)
        return out if self.bias is None else _add_bias(out, self.bias)

    def _normalise(
        self, handle: Handle, values: Tensor | None, x: Tensor, replaces: bool
    ) -> tuple[Handle, Tensor | None]:
        """Add any self-loops, and return the normalised graph and any values for it."""
        nodes, dtype = x.shape[0], real_dtype(x.dtype)
        values = None if values is None else values.to(dtype)
        if self.add_self_loops:
            if values is not None:
                values = values_with_loops(handle, values, nodes, replaces, self.improved)
            handle = derived(handle, loop_transform(replaces, self.improved))
        if values is None:
            return derived(handle, "normalised", dtype), None
        return handle, normalised(handle, values, nodes)


class _Aggregating(Fusable):
    def _on_pyg(self, x: Features, graph: Graph, size: Size) -> Tensor:
        """Run PyG's `forward`, refusing a plan whose values it would ignore."""
        if weights_for_pyg(graph, as_pair(x)[0]) is not None:
            raise ValueError(
                f"this call of {type(self).__name__} runs on PyG's code, which would ignore the "
                "plan's values; expected a plan of ones"
            )
        arguments = x, for_pyg(graph, x), size_for_pyg(graph, size)
        out: Tensor = self._traced(*arguments)
        return out

    def _by_pyg(self, x: Features, graph: Graph, size: Size) -> Tensor | None:
        """Return the result of PyG's code, or None if a prebuilt kernel should compute it."""
        if (result := self._if_small(x, graph, size, size=size)) is not None:
            return result  # type: ignore[no-any-return]
        return None if self._can_fuse(x, graph, _EVERY_REDUCTION) else self._on_pyg(x, graph, size)

    def _aggregate(self, x: Features, graph: Graph, size: Size) -> Tensor:
        matrix, values = self._plan(x, graph, size, reads_values=True)
        is_weighted = not (isinstance(graph, Tensor) and is_edge_list(graph))
        op = SpMM(is_weighted, reduction_of(self) or "sum")
        return apply(op, matrix.handle, matrix.rows, as_pair(x)[0], values)


class SAGEConv(_Aggregating, torch_geometric.nn.SAGEConv):  # type: ignore[misc]
    """PyG's `SAGEConv`. The values of an adjacency or a plan multiply the messages."""

    def forward(self, x: Features, edge_index: Any, size: Size = None) -> Tensor:
        if (result := self._by_pyg(x, edge_index, size)) is not None:
            return result
        sources, targets = as_pair(x)
        if self.project:
            sources = self.lin(sources).relu()
        out: Tensor = self.lin_l(self._aggregate((sources, targets), edge_index, size))
        if self.root_weight and targets is not None:
            out = _add_linear(out, self.lin_l, self.lin_r, targets)
        return torch.nn.functional.normalize(out, dim=-1) if self.normalize else out


class GINConv(_Aggregating, torch_geometric.nn.GINConv):  # type: ignore[misc]
    """PyG's `GINConv`. The values of an adjacency or a plan multiply the messages."""

    def forward(self, x: Features, edge_index: Any, size: Size = None) -> Tensor:
        if (result := self._by_pyg(x, edge_index, size)) is not None:
            return result
        gathered, targets = self._aggregate(x, edge_index, size), as_pair(x)[1]
        if targets is not None:
            gathered = torch.addcmul(gathered, targets, 1 + self.eps)
        if isinstance(edge_index, Distributed):
            return edge_index.run_model(self.nn, (gathered,), {})  # type: ignore[no-any-return]
        out: Tensor = self.nn(gathered)
        return out
