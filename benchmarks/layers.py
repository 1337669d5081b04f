"""One GNN layer's training step, from fusedmm.pyg or from PyG. Run as a script, its peak memory."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import suite
import torch
import torch_geometric.nn

import fusedmm.pyg

FEATURES, HEADS = 128, 8
# The C library returns large blocks to the system at once, unless it is told not to.
FAULTS = "" if os.environ.get("MALLOC_MMAP_MAX_") == "0" else ", with page faults"
LIBRARIES = {"fusedmm": fusedmm.pyg, "PyG": torch_geometric.nn}
LAYERS: dict[str, Callable[[ModuleType], torch.nn.Module]] = {
    "GATConv": lambda nn: nn.GATConv(FEATURES, FEATURES // HEADS, HEADS),
    "GATv2Conv": lambda nn: nn.GATv2Conv(FEATURES, FEATURES // HEADS, HEADS),
    "TransformerConv": lambda nn: nn.TransformerConv(FEATURES, FEATURES // HEADS, HEADS),
    "GCNConv": lambda nn: nn.GCNConv(FEATURES, FEATURES),
    "SAGEConv mean": lambda nn: nn.SAGEConv(FEATURES, FEATURES),
    "SAGEConv max": lambda nn: nn.SAGEConv(FEATURES, FEATURES, aggr="max"),
}
ATTENTION_LAYERS = tuple(LAYERS)[:3]


def edge_index_of(name: str) -> torch.Tensor:
    entries = suite.graph(name).tocoo()
    return torch.stack([torch.tensor(entries.col), torch.tensor(entries.row)]).long()


def as_csr(edge_index: torch.Tensor, nodes: int) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that sparse tensors are in beta
        return torch_geometric.utils.to_torch_csr_tensor(edge_index.flip(0), size=nodes)


class Step:
    """Forward and backward, with gradients for the weights and the input, as in a hidden layer."""

    def __init__(self, library: str, layer: str, nodes: int, device: str = "cpu") -> None:
        torch.manual_seed(0)
        self.layer = LAYERS[layer](LIBRARIES[library]).to(device)
        self.x = torch.randn(nodes, FEATURES, device=device, requires_grad=True)
        self.gradient = torch.randn(nodes, FEATURES, device=device)

    def __call__(self, graph: torch.Tensor) -> tuple[torch.Tensor, ...]:
        out = self.layer(self.x, graph)
        leaves = self.x, *self.layer.parameters()
        return out.detach(), *torch.autograd.grad(out, leaves, self.gradient)


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024


def extra_bytes(library: str, layer: str, name: str) -> int:
    """How far the first two steps, planning included, raise the process's resident memory."""
    edge_index, step = edge_index_of(name), Step(library, layer, suite.graph(name).shape[0])
    Step(library, layer, 2)(torch.tensor([[0], [1]]))  # loads the code
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # resets the peak
    before = resident_bytes("VmRSS")
    for _ in range(2):
        step(edge_index)
    return resident_bytes("VmHWM") - before


if __name__ == "__main__":
    print(extra_bytes(*sys.argv[1:]))
