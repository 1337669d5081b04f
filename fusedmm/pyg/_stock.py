"""Tells PyG's own layers, whose code is known, from those that run code of the user's."""

import types
from typing import Any

import torch

_LIBRARIES = ("torch", "torch_geometric", "fusedmm", "builtins")
_CALLABLE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)


def _is_from_a_library(code: Any) -> bool:
    return (code.__module__ or "torch").partition(".")[0] in _LIBRARIES


def _is_stock_module(module: torch.nn.Module) -> bool:
    if not _is_from_a_library(type(module)):
        return False
    for name, value in vars(module).items():
        if value.__class__ is bool or value is None:
            continue
        if name.endswith("_hooks"):
            if value:
                return False
        elif callable(value):
            if not _is_from_a_library(value if isinstance(value, _CALLABLE) else type(value)):
                return False
            if getattr(value, "earlier", None) is not None:  # what a fused method stands in for
                return False
    return True


def is_stock(layer: torch.nn.Module) -> bool:
    """Return whether a call of the layer runs nothing but PyG's and PyTorch's own code.

    Such code writes no tensor behind PyTorch's back, so it needs fewer precautions.
    """
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return False
    return all(map(_is_stock_module, layer.modules()))
