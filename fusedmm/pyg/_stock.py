"""Tells PyG's own layers, whose code is known, from those that run code of the user's."""

import types
from typing import Any

import torch
from torch_geometric.nn import MessagePassing, aggr

from fusedmm.torch import _compat

_KNOWN_MODULES = ("torch.nn.modules.", "torch.nn.functional", "torch_geometric.", "fusedmm.pyg")
_FUNCTIONS = (types.FunctionType, types.MethodType)
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_HOOKED = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
STEPS = (*_HOOKED, "update", "edge_updater")
_HOOKS = tuple(f"_{step}_forward{when}_hooks" for step in _HOOKED for when in ("_pre", ""))


def reduction_of(layer: MessagePassing) -> str | None:
    """Return the layer's aggregation, if it is one of PyG's own that `spmm` has."""
    return _REDUCTIONS.get(type(layer.aggr_module))


def has_own_steps(layer: MessagePassing) -> bool:
    """Return whether a layer's steps are those that PyG wrote, on its class and on the instance."""
    kind, own = type(layer), vars(layer)
    modules = (getattr(getattr(kind, step), "__module__", None) or "" for step in STEPS)
    is_replaced = any(
        getattr(own.get(step), "earlier", own.get(step)) is not None for step in STEPS
    )
    return not is_replaced and all(name.startswith("torch_geometric.") for name in modules)


def has_step_hooks(layer: MessagePassing) -> bool:
    """Return whether a step has a hook. It may have, if PyG keeps its hooks elsewhere."""
    return any([getattr(layer, hooks, True) for hooks in _HOOKS])  # noqa: C419


def _is_known_class(kind: type) -> bool:
    return kind.__module__.startswith(_KNOWN_MODULES)


def _is_known_callable(value: Any) -> bool:
    if isinstance(value, _FUNCTIONS):
        return (value.__module__ or "").startswith(_KNOWN_MODULES)
    if isinstance(value, types.BuiltinFunctionType):
        return True
    # A fused method may stand in for one that the user had put on the layer.
    return _is_known_class(type(value)) and getattr(value, "earlier", None) is None


def is_stock(module: torch.nn.Module) -> bool:
    """Return whether a call of the module runs nothing but PyG's and PyTorch's own layers.

    Such code writes no tensor behind PyTorch's back, and hands no message to code that Python
    cannot follow, so it needs fewer precautions.
    """
    return not _compat.has_global_hooks() and _is_stock(module)


def _is_stock(module: torch.nn.Module) -> bool:
    if not _is_known_class(type(module)):
        return False
    for name, value in vars(module).items():
        if callable(value):
            if not _is_known_callable(value):
                return False
        elif name[-6:] == "_hooks" and value and "state_dict" not in name:
            return False
    return all(map(_is_stock, module.children()))
