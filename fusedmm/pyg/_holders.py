"""Finds the modules that hold a model's layers, and a distributed graph among their arguments."""

import dataclasses
import types

import torch
from torch_geometric.data import Data

from fusedmm.torch._handles import Distributed

from ._outcome import layers_of

_COPYING = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


def holders_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the modules that hold layers, but for those that are copied in a way of their own."""
    layers = {layer for _, layer in layers_of(model)}
    return [
        module
        for module in model.modules()
        if module not in layers
        and not layers.isdisjoint(module.modules())
        and all(getattr(type(module), n, None) is getattr(object, n, None) for n in _COPYING)
    ]


def entry_points(module: torch.nn.Module) -> list[str]:
    """Return the names of the public methods that could be given a graph, such as ``encode``."""
    kinds = [kind for kind in type(module).__mro__[:-1] if not kind.__module__.startswith("torch.")]
    names = {name for kind in kinds for name in vars(kind) if not hasattr(torch.nn.Module, name)}
    methods = {name: next(vars(k)[name] for k in kinds if name in vars(k)) for name in names}
    public = sorted(
        name
        for name, method in methods.items()
        if type(method) is types.FunctionType and name[0] != "_" and method.__code__.co_argcount > 1
    )
    return public if type(module).forward is torch.nn.Module.forward else ["forward", *public]


def distributed_in(argument: object) -> Distributed | None:
    """Return the first distributed graph in an argument, which may be a container or a batch."""
    if isinstance(argument, Distributed):
        return argument
    if isinstance(argument, Data):
        argument = argument.to_dict()
    elif isinstance(argument, types.SimpleNamespace) or dataclasses.is_dataclass(argument):
        argument = getattr(argument, "__dict__", None)
    parts = list(argument.values()) if isinstance(argument, dict) else argument
    if not isinstance(parts, list | tuple):
        return None
    return next(filter(None, map(distributed_in, parts)), None)
