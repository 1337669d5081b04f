"""What became of a layer's last call, and the report on a model's layers."""

import torch
from torch_geometric.nn import MessagePassing

from fusedmm.torch.fusion.report import Record, Report
from fusedmm.torch.fusion.tally import Outcome

OUTCOME = "_fusedmm_outcome"  # the layer's attribute
NOT_CALLED: Outcome = None, "not called yet"
TOO_SMALL: Outcome = False, "the graph is so small that PyG's code is faster"


def layers_of(model: torch.nn.Module) -> list[tuple[str, MessagePassing]]:
    """Return the model's message-passing layers, with their names."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    return [pair for pair in model.named_modules() if isinstance(pair[1], MessagePassing)]


def report(model: torch.nn.Module) -> Report:
    """Report how each message-passing layer of a model ran at its last call.

    Returns
    -------
    sequence
        It prints as a table. Each layer has a record with its ``name`` in the model, ``fused`` and
        ``reason``. ``fused`` is None before the layer's first call. ``reason`` says why it was not
        fused, or which kind of kernel ran.
    """
    layers, unfused = layers_of(model), (False, "fuse has not been called on it")
    records = (Record(name, *getattr(layer, OUTCOME, unfused)) for name, layer in layers)
    kinds = tuple(type(layer).__name__ for _, layer in layers)
    return Report(tuple(records), kinds, ("layer", "class"))
