"""Runs PyG's `RGCNConv` on typed edges, in place of its loop over the relations.

That loop multiplies every vertex by every relation's weights, in Python that no trace of one step
can see. So this is the one layer whose `forward` is replaced.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric.nn import MessagePassing, RGCNConv

from fusedmm._ops.products import SpMM
from fusedmm.torch import _compat
from fusedmm.torch._arrays import on_gpu
from fusedmm.torch._operators import apply
from fusedmm.torch.fusion.frame import is_ordinary
from fusedmm.torch.fusion.graphs import index_ranges

from . import _costs
from ._call import current_lookup, edge_count, running
from ._stock import reduction_of
from ._transforms import with_cached_transforms


def applies(layer: MessagePassing, forward: Callable[..., Any], graph: object) -> bool:
    """Return whether this is PyG's own `RGCNConv`, with enough relations and edges to gain."""
    return forward is RGCNConv.forward and _costs.repays_typed_edges(layer, edge_count(graph))


def _is_usual(layer: RGCNConv, features: tuple[Any, Any], edge_index: Any, types: Any) -> bool:
    """Return whether the call is one that PyG takes, with every edge counted."""
    tensors = *features, edge_index, types, layer.weight
    if not all(map(is_ordinary, tensors)) or on_gpu(edge_index) or torch.is_autocast_enabled("cpu"):
        return False
    if layer.weight.dtype not in (torch.get_default_dtype(), torch.float64):  # PyG would widen it
        return False
    if types.ndim != 1 or not len(types) or edge_index.shape != (2, len(types)):
        return False
    if edge_index.dtype != torch.int64 or types.dtype not in (torch.int64, torch.int32):
        return False
    for x, width, used in zip(
        features, (layer.in_channels_l, None), index_ranges(edge_index), strict=True
    ):
        if x.ndim != 2 or x.dtype != layer.weight.dtype or width not in (None, x.shape[1]):
            return False
        if used.start < 0 or used.stop > len(x):
            return False
    lowest, highest = torch.aminmax(types)
    return bool(0 <= lowest <= highest < layer.num_relations)


def _reduces_each_relation(layer: RGCNConv) -> bool:
    """Return False if PyG may use pyg-lib's product, which reduces all relations together."""
    is_off = (
        torch_geometric.backend.use_segment_matmul is False or layer.num_bases or layer.num_blocks
    )
    return bool(is_off or not torch_geometric.typing.WITH_SEGMM or reduction_of(layer) == "sum")


def forward(layer: RGCNConv, x: Any, edge_index: Any, edge_type: Any = None) -> Any:
    """Return what `RGCNConv.forward` does. Any unusual call is left to that."""
    call, graphs, reduction = running.call, current_lookup(), reduction_of(layer)
    sources, targets = features = x if isinstance(x, tuple) else (x, x)
    is_plain = layer.flow == "source_to_target" and _reduces_each_relation(layer)
    with _compat.no_torch_function():
        is_usual = is_plain and _is_usual(layer, features, edge_index, edge_type)
        if call and graphs and graphs.is_trusted and reduction and is_usual:
            graph = graphs.plan(edge_index, len(sources), len(targets))
            pairs = graphs.pairs(graph, edge_type, layer.out_channels)
            op, gathering = SpMM(False, reduction), pairs.gathering
            weight: Tensor = layer.weight
            if layer.num_bases is not None:
                weight = torch.tensordot(layer.comp, weight, 1)
            out = pairs.multiplied(apply(op, gathering, gathering.shape[0], sources, None), weight)
            call.tally.add_fused(layer.in_channels_l, False)
            out = out if layer.root is None else out + targets @ layer.root
            return out if layer.bias is None else out + layer.bias
    return with_cached_transforms(RGCNConv.forward, current_lookup)(layer, x, edge_index, edge_type)
