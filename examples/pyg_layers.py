"""Every message-passing layer of PyG, and one of our own, each with the arguments of a call.

Run as a script, it fuses them all on a generated graph, and prints the manual's table of them.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg

import fusedmm.pyg

EDGE_FEATURES, HEADS, RELATIONS = 8, 4, 4


class Gated(pyg.MessagePassing):
    """A layer that PyG does not have: each edge gates its source's features."""

    def __init__(self, width: int) -> None:
        super().__init__(aggr="mean")
        self.gate = nn.Linear(2 * width + EDGE_FEATURES, width)
        self.value = nn.Linear(width, width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        return x + self.propagate(edge_index, x=x, edge_attr=edge_attr)

    def message(self, x_i: Tensor, x_j: Tensor, edge_attr: Tensor) -> Tensor:
        gate = torch.sigmoid(self.gate(torch.cat([x_i, x_j, edge_attr], dim=-1)))
        return gate * self.value(x_j)


def mlp(*widths: int) -> nn.Module:
    return pyg.MLP(list(widths), norm=None)


def _relations(kinds: Tensor, edges: Tensor) -> dict[tuple[str, str, str], Tensor]:
    return {("v", name, "v"): edges[:, kinds % 2 == k] for k, name in enumerate("ab")}


_E, _H, _R = EDGE_FEATURES, HEADS, RELATIONS
_METADATA = ["v"], [("v", "a", "v"), ("v", "b", "v")]
_SCALERS = ["identity", "amplification", "attenuation"]

# For each: a function from the width to the layer, and the names of its arguments in `Inputs`.
LAYERS: dict[str, tuple[Callable[[int], nn.Module], str]] = {
    "AGNNConv": (lambda d: pyg.AGNNConv(), "x edges"),
    "AntiSymmetricConv": (pyg.AntiSymmetricConv, "x edges"),
    "APPNP": (lambda d: pyg.APPNP(K=3, alpha=0.1), "x edges"),
    "ARMAConv": (lambda d: pyg.ARMAConv(d, d), "x edges"),
    "CGConv": (lambda d: pyg.CGConv(d, _E), "x edges features"),
    "ChebConv": (lambda d: pyg.ChebConv(d, d, K=3), "x edges"),
    "ClusterGCNConv": (lambda d: pyg.ClusterGCNConv(d, d), "x edges"),
    "DirGNNConv": (lambda d: pyg.DirGNNConv(pyg.SAGEConv(d, d)), "x edges"),
    "DNAConv": (lambda d: pyg.DNAConv(d, heads=_H), "history edges"),
    "EdgeConv": (lambda d: pyg.EdgeConv(mlp(2 * d, d, d)), "x edges"),
    "EGConv": (lambda d: pyg.EGConv(d, d, num_heads=_H), "x edges"),
    "FAConv": (pyg.FAConv, "x x edges"),
    "FastRGCNConv": (lambda d: pyg.FastRGCNConv(d, d, _R), "x edges kinds"),
    "FeaStConv": (lambda d: pyg.FeaStConv(d, d, heads=2), "x edges"),
    "FiLMConv": (lambda d: pyg.FiLMConv(d, d), "x edges"),
    "GATConv": (lambda d: pyg.GATConv(d, d // _H, _H), "x edges"),
    "GATConv, edge features": (
        lambda d: pyg.GATConv(d, d // _H, _H, edge_dim=_E),
        "x edges features",
    ),
    "GatedGraphConv": (lambda d: pyg.GatedGraphConv(d, 2), "x edges"),
    "GATv2Conv": (lambda d: pyg.GATv2Conv(d, d // _H, _H), "x edges"),
    "GATv2Conv, edge features": (
        lambda d: pyg.GATv2Conv(d, d // _H, _H, edge_dim=_E),
        "x edges features",
    ),
    "GCN2Conv": (lambda d: pyg.GCN2Conv(d, 0.1), "x x edges"),
    "GCNConv": (lambda d: pyg.GCNConv(d, d), "x edges"),
    "GENConv": (lambda d: pyg.GENConv(d, d, edge_dim=_E, learn_t=True), "x edges features"),
    "GeneralConv": (lambda d: pyg.GeneralConv(d, d, _E, attention=True), "x edges features"),
    "GINConv": (lambda d: pyg.GINConv(mlp(d, d, d)), "x edges"),
    "GINEConv": (lambda d: pyg.GINEConv(mlp(d, d, d), edge_dim=_E), "x edges features"),
    "GMMConv": (lambda d: pyg.GMMConv(d, d, _E, kernel_size=2), "x edges features"),
    "GraphConv": (lambda d: pyg.GraphConv(d, d), "x edges"),
    "HANConv": (lambda d: pyg.HANConv(d, d, _METADATA, _H), "by_type by_relation"),
    "HEATConv": (
        lambda d: pyg.HEATConv(d, d // _H, 2, _R, 4, _E, _E, _H),
        "x edges types kinds features",
    ),
    "HGTConv": (lambda d: pyg.HGTConv(d, d, _METADATA, _H), "by_type by_relation"),
    "HypergraphConv": (lambda d: pyg.HypergraphConv(d, d), "x edges"),
    "LEConv": (lambda d: pyg.LEConv(d, d), "x edges"),
    "LGConv": (lambda d: pyg.LGConv(), "x edges"),
    "MFConv": (lambda d: pyg.MFConv(d, d), "x edges"),
    "MixHopConv": (lambda d: pyg.MixHopConv(d, d), "x edges"),
    "NNConv": (lambda d: pyg.NNConv(d, 4, nn.Linear(_E, d * 4)), "x edges features"),
    "PDNConv": (lambda d: pyg.PDNConv(d, d, _E, 8), "x edges features"),
    "PNAConv": (
        lambda d: pyg.PNAConv(d, d, ["mean", "min", "max", "std"], _SCALERS, torch.ones(50)),
        "x edges",
    ),
    "PointGNNConv": (
        lambda d: pyg.PointGNNConv(mlp(d, 3), mlp(d + 3, d, d), mlp(d, d)),
        "x places edges",
    ),
    "PointNetConv": (lambda d: pyg.PointNetConv(mlp(d + 3, d, d)), "x places edges"),
    "PointTransformerConv": (lambda d: pyg.PointTransformerConv(d, d), "x places edges"),
    "PPFConv": (lambda d: pyg.PPFConv(mlp(d + 4, d)), "x places normals edges"),
    "ResGatedGraphConv": (lambda d: pyg.ResGatedGraphConv(d, d), "x edges"),
    "RGATConv": (lambda d: pyg.RGATConv(d, d, _R), "x edges kinds"),
    "RGCNConv": (lambda d: pyg.RGCNConv(d, d, _R), "x edges kinds"),
    "SAGEConv": (lambda d: pyg.SAGEConv(d, d), "x edges"),
    "SGConv": (lambda d: pyg.SGConv(d, d, K=2), "x edges"),
    "SignedConv": (lambda d: pyg.SignedConv(d, d, first_aggr=True), "x edges edges"),
    "SimpleConv": (lambda d: pyg.SimpleConv(), "x edges"),
    "SSGConv": (lambda d: pyg.SSGConv(d, d, 0.1, K=2), "x edges"),
    "SuperGATConv": (lambda d: pyg.SuperGATConv(d, d // _H, _H).eval(), "x edges"),
    "TAGConv": (lambda d: pyg.TAGConv(d, d, K=2), "x edges"),
    "TransformerConv": (lambda d: pyg.TransformerConv(d, d // _H, _H), "x edges"),
    "TransformerConv, edge features": (
        lambda d: pyg.TransformerConv(d, d // _H, _H, edge_dim=_E),
        "x edges features",
    ),
    "WLConvContinuous": (lambda d: pyg.WLConvContinuous(), "x edges"),
    "Gated, a layer of your own": (Gated, "x edges features"),
}

# Those that are not timed: they run PyG's code, spend their time in dense layers, or need one of
# PyG's compiled extensions.
OTHERS: dict[str, tuple[Callable[[int], nn.Module], str]] = {
    "DynamicEdgeConv": (lambda d: pyg.DynamicEdgeConv(mlp(2 * d, d), 32), "x"),
    "EdgeConv, training a batch norm": (lambda d: pyg.EdgeConv(pyg.MLP([2 * d, d, d])), "x edges"),
    "EdgeConv, a hidden width of 1,024": (
        lambda d: pyg.EdgeConv(mlp(2 * d, 1024, 1024)),
        "x edges",
    ),
    "GravNetConv": (lambda d: pyg.GravNetConv(d, d, 3, d, 32), "x"),
    "MeshCNNConv": (lambda d: pyg.MeshCNNConv(d, d), "x edges"),
    "PANConv": (lambda d: pyg.PANConv(d, d, 1), "x edges"),
    "SAGEConv, with a median": (lambda d: pyg.SAGEConv(d, d, "median"), "x edges"),
    "SplineConv": (lambda d: pyg.SplineConv(d, d, _E, 2), "x edges features"),
}


@dataclasses.dataclass
class Inputs:
    """Random values for whatever a layer may take."""

    edges: Tensor
    nodes: int
    width: int
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        count, nodes = self.edges.shape[1], self.nodes
        self.x = torch.randn(nodes, self.width, dtype=self.dtype, requires_grad=True)
        self.history = torch.randn(nodes, 2, self.width, dtype=self.dtype, requires_grad=True)
        self.places, self.normals = torch.randn(2, nodes, 3, dtype=self.dtype)
        self.features = torch.rand(count, EDGE_FEATURES, dtype=self.dtype)
        self.kinds, self.types = torch.randint(RELATIONS, (count,)), torch.randint(2, (nodes,))
        self.by_type, self.by_relation = {"v": self.x}, _relations(self.kinds, self.edges)

    def of(self, name: str) -> list[Any]:
        return [getattr(self, argument) for argument in (LAYERS | OTHERS)[name][1].split()]


def outcome(name: str, inputs: Inputs) -> tuple[str, str]:
    """Whether one call was fused; and by what, or why not."""
    try:
        layer = fusedmm.pyg.fuse((LAYERS | OTHERS)[name][0](inputs.width))
        layer(*inputs.of(name))
    except ImportError:
        return "not tried", "PyG itself needs pyg-lib or torch-sparse for it"
    record = fusedmm.pyg.report(layer)[0]
    reason = record.reason.replace("`", "``").replace('"', "'")
    return "yes" if record.fused else "no", re.sub(r"(?<=values for )(\w+)", r"``\1``", reason)


if __name__ == "__main__":
    given = Inputs(torch.randint(2000, (2, 160_000)), 2000, 64)
    print('.. csv-table::\n   :header: Layer, Fused, "By what, or why not"\n')
    for each in sorted(LAYERS | OTHERS, key=str.lower):
        print("  ", ", ".join(f'"{cell}"' for cell in (each, *outcome(each, given))))
