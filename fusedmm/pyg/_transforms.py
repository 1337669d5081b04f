"""Sends the transforms of a graph that PyG's layers make at every call to the graph cache."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedmm.torch.fusion.graphs import GraphLookup

from ._stock import is_stock

# PyG's pure functions of a graph.
_TRANSFORMS = (
    "gcn_norm",
    "add_self_loops",
    "add_remaining_self_loops",
    "remove_self_loops",
    "masked_edge_index",
    "get_laplacian",
)


def trust_in(layer: torch.nn.Module) -> tuple[bool, bool]:
    """Return whether the layer's code is trusted, and whether it may be lent cached tensors."""
    is_trusted = is_stock(layer)
    return is_trusted, is_trusted and not getattr(layer, "cached", False)  # or it would keep them


def lookup_for(layer: torch.nn.Module, graph: Tensor) -> GraphLookup:
    """Return the look-up for one call of the layer on the graph."""
    return GraphLookup(graph, *trust_in(layer))


@functools.cache
def with_cached_transforms(
    forward: Callable[..., Any], current: Callable[[], GraphLookup | None]
) -> Callable[..., Any]:
    """Return a copy of a `forward` of PyG's whose transforms ask the `current` look-up."""
    if not isinstance(forward, types.FunctionType):
        return forward
    names = [name for name in _TRANSFORMS if name in forward.__code__.co_names]
    if not names or not forward.__globals__.get("__name__", "").startswith("torch_geometric."):
        return forward

    def cached(transform: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if (lookup := current()) is None:
            return transform(*arguments, **options)
        return lookup.transformed(transform, *arguments, **options)

    scope = dict(forward.__globals__)
    scope.update({name: functools.partial(cached, scope[name]) for name in names if name in scope})
    copy = types.FunctionType(
        forward.__code__, scope, forward.__name__, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy
