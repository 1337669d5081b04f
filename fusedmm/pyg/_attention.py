"""The layers that aggregate with attention."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from fusedmm.torch._functions import attend
from fusedmm.torch._handles import Handle, derived
from fusedmm.torch._loops import loop_transform

from ._adjacency import Graph
from ._fusable import Features, Fusable, Size, as_pair, for_pyg, size_for_pyg


class _Attending(Fusable):
    def _by_head(self, projected: Tensor) -> Tensor:
        return projected.view(projected.shape[0], self.heads, self.out_channels)

    def _attend(
        self,
        handle: Handle,
        keys: Tensor,
        queries: Tensor,
        values: Tensor,
        att: Tensor | None = None,
        slope: float | None = None,
    ) -> Tensor:
        """Attend by dot products, unless there is a slope, and join or average the heads."""
        dropout = self.dropout if self.training else 0.0
        out = attend(handle, queries, keys, values, att, None, slope is not None, slope, dropout)
        return out.flatten(1) if self.concat else out.mean(1)

    def _finish(self, out: Tensor, *terms: Tensor | None) -> Tensor:
        """Add the terms to `out`, and return a tensor that the user may change in place.

        The backward pass reads `out` itself, and users call ``relu_``.
        """
        result = out
        for term in terms:
            result = result if term is None else result + term
        return out.clone() if result is out and self.concat and out.requires_grad else result

    def _looped(self, x: Features, graph: Graph, size: Size = None) -> tuple[Handle, int]:
        """Return the graph's handle, with any self-loops that the layer adds, and its rows."""
        matrix, _ = self._plan(x, graph, size)
        if self.add_self_loops:
            return derived(matrix.handle, loop_transform(replaces=True)), matrix.rows
        return matrix.handle, matrix.rows

    def _residual(self, targets: Tensor | None) -> Tensor | None:
        return None if self.res is None or targets is None else self.res(targets)


class GATConv(_Attending, torch_geometric.nn.GATConv):  # type: ignore[misc]
    """PyG's `GATConv`."""

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        others = edge_attr, size, return_attention_weights
        if (result := self._if_small(x, edge_index, *others, size=size)) is not None:
            return result
        uses_edges = edge_attr is not None and self.lin_edge is not None
        if return_attention_weights or uses_edges or not self._can_fuse(x, edge_index):
            graph, size = for_pyg(edge_index, x), size_for_pyg(edge_index, size)
            return self._traced(x, graph, edge_attr, size, return_attention_weights)
        handle, rows = self._looped(x, edge_index, size)
        x_sources, x_targets = as_pair(x)
        sources = (self.lin_src if self.lin is None else self.lin)(x_sources)
        if self.lin is not None and x_targets is x_sources:
            keys, queries = _head_dots(sources, self.att_src, self.att_dst)
        elif x_targets is None:
            (keys,) = _head_dots(sources, self.att_src)
            queries = keys.new_zeros(rows, self.heads)
        else:
            targets = (self.lin_dst if self.lin is None else self.lin)(x_targets)
            (keys,), (queries,) = (
                _head_dots(sources, self.att_src),
                _head_dots(targets, self.att_dst),
            )
        out = self._attend(handle, keys, queries, self._by_head(sources), None, self.negative_slope)
        return self._finish(out, self._residual(x_targets), self.bias)


def _head_dots(features: Tensor, *atts: Tensor) -> tuple[Tensor, ...]:
    """Multiply each head's features by each att of shape (1, h, d), all in one product."""
    heads = atts[0].shape[1]
    one_hot = torch.eye(heads, dtype=atts[0].dtype, device=features.device)[:, :, None]
    weights = torch.cat([(one_hot * att).flatten(1) for att in atts])
    return torch.split(torch.nn.functional.linear(features, weights), heads, dim=1)


class GATv2Conv(_Attending, torch_geometric.nn.GATv2Conv):  # type: ignore[misc]
    """PyG's `GATv2Conv`."""

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        others = edge_attr, return_attention_weights
        if (result := self._if_small(x, edge_index, *others)) is not None:
            return result
        x_sources, x_targets = as_pair(x)
        needs_pyg = return_attention_weights or edge_attr is not None
        if needs_pyg or x_targets is None or not self._can_fuse(x, edge_index):
            return self._traced(x, for_pyg(edge_index, x), *others)
        handle, _ = self._looped(x, edge_index)
        sources = targets = self._by_head(self.lin_l(x_sources))
        if not (self.share_weights and x_targets is x_sources):
            targets = self._by_head(self.lin_r(x_targets))
        out = self._attend(handle, sources, targets, sources, self.att[0], self.negative_slope)
        return self._finish(out, self._residual(x_targets), self.bias)


class TransformerConv(_Attending, torch_geometric.nn.TransformerConv):  # type: ignore[misc]
    """PyG's `TransformerConv`."""

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        others = edge_attr, return_attention_weights
        if (result := self._if_small(x, edge_index, *others)) is not None:
            return result
        sources, targets = as_pair(x)
        uses_edges = edge_attr is not None or self.lin_edge is not None
        if return_attention_weights is not None or uses_edges or not self._can_fuse(x, edge_index):
            return self._traced(x, for_pyg(edge_index, x), *others)
        matrix, _ = self._plan(x, edge_index)
        keys, values = self._by_head(self.lin_key(sources)), self._by_head(self.lin_value(sources))
        out = self._attend(matrix.handle, keys, self._by_head(self.lin_query(targets)), values)
        if not self.root_weight:
            return self._finish(out)
        skipped = self.lin_skip(targets)
        if self.lin_beta is None:
            return out + skipped
        gate = self.lin_beta(torch.cat([out, skipped, out - skipped], dim=-1)).sigmoid()
        return out + gate * (skipped - out)
