"""Where PyG's own code is faster than a fused kernel."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

FORCED = "_fusedmm_forced"  # the layer's attribute
# Planning a new graph and tracing cost about a millisecond. They pay from so many values over all
# the edges, by whether the layer is traced and whether its messages are just its features.
LEAST_VALUES = {
    (True, True): 2_400_000,
    (True, False): 1_200_000,
    (False, True): 1_200_000,
    (False, False): 200_000,
}
LEAST_EDGES = 4096  # at any width; a quarter of that for a layer that is not traced
_DEARER_WITH_EDGE_FEATURES = 3  # as wide as the messages, since a kernel must still read them
_FEW_RELATIONS = 3  # with which an RGCNConv keeps PyG's loop over the types
_MANY_RELATIONS = 7  # from which that loop's calls alone cost more than planning
_VALUES_FOR_AN_EDGE = 16  # what PyG spends on it, beyond its values


def _width(value: Any, rows: int | None = None) -> int:
    """Return the most features among these arguments, or among those with so many rows."""
    if isinstance(value, Tensor):
        has_features = (
            value.ndim > 1 and value.is_floating_point() and value.layout == torch.strided
        )
        is_counted = has_features and rows in (None, value.shape[0])
        return value.numel() // max(*value.shape[:-1], 1) if is_counted else 0
    if type(value) is dict:
        value = tuple(value.values())
    return max([0, *(_width(part, rows) for part in value)]) if type(value) in (tuple, list) else 0


def is_forced(layer: MessagePassing) -> bool:
    """Return whether the layer was fused with ``force=True``, so that no cost counts."""
    return bool(layer.__dict__.get(FORCED))


def is_small(
    layer: MessagePassing, edges: int, arguments: object, width: int = 0, is_traced: bool = True
) -> bool:
    """Return whether PyG's code is faster on so few edges, for these arguments or that width.

    It follows from the call alone, since checkpointing needs a repeated call to run alike.
    """
    if is_forced(layer):
        return is_traced and edges < 2  # one edge cannot be told from a tensor that is broadcast
    if edges * (1 if is_traced else 4) < LEAST_EDGES:
        return True
    values = edges * (max(_width(arguments), width) + _VALUES_FOR_AN_EDGE)
    least = LEAST_VALUES[is_traced, bool(layer.fuse)]
    if is_traced and least <= values < _DEARER_WITH_EDGE_FEATURES * least:
        return 2 * _width(arguments, edges) >= max(_width(arguments), width)
    return values < least


def repays_typed_edges(layer: MessagePassing, edges: int) -> bool:
    """Return whether planning pairs of type and target beats an `RGCNConv`'s loop over types."""
    if is_forced(layer) or layer.num_relations >= _MANY_RELATIONS:
        return True
    further = layer.num_relations - _FEW_RELATIONS
    values = edges * (result_width(layer) + _VALUES_FOR_AN_EDGE)
    return further > 0 and edges >= LEAST_EDGES and values * further >= LEAST_VALUES[False, False]


def result_width(layer: MessagePassing) -> int:
    """Return the width of a layer's messages, as far as PyG's attributes state it."""
    channels, heads = (layer.__dict__.get(name, 1) for name in ("out_channels", "heads"))
    return channels * heads if type(channels) is int and type(heads) is int else 0
