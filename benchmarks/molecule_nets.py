"""Networks of PyG's layers on batches of molecules, with a new graph at each step."""

import itertools
from collections.abc import Callable

import fused_layers
import torch
import torch_geometric.nn as pyg
from plain_models import mlp
from torch import Tensor, nn

_ATOMS, _DEPTH = 25, 4


class Net(nn.Module):
    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        self.element, self.readout = nn.Embedding(30, width), nn.Linear(width, 1)
        self.bonds = nn.ModuleList(nn.Embedding(5, width) for _ in range(_DEPTH * (kind == "GINE")))
        self.layers = nn.ModuleList(
            pyg.GINEConv(mlp(width, width, width, activation=nn.ReLU))
            if kind == "GINE"
            else pyg.GATConv(width, width // 4, 4)
            for _ in range(_DEPTH)
        )

    def forward(self, z: Tensor, edge_index: Tensor, kinds: Tensor, batch: Tensor) -> Tensor:
        h = self.element(z)
        for layer, bond in itertools.zip_longest(self.layers, self.bonds):
            h = layer(h, edge_index, bond and bond(kinds)).relu()
        return self.readout(pyg.global_add_pool(h, batch))


def batch_of(count: int) -> list[Tensor]:
    edge_index, batch = fused_layers.molecules(count), torch.arange(count).repeat_interleave(_ATOMS)
    return [
        torch.randint(30, batch.shape),
        edge_index,
        torch.randint(5, edge_index[0].shape),
        batch,
    ]


def training_step(model: nn.Module, arguments: Callable[[], list[Tensor]]) -> Callable[[], None]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(*arguments()).square().mean().backward()
        optimizer.step()

    return step
