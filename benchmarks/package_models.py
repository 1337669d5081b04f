"""Models as their authors wrote them, with the arguments of those in plain_models.py.

Each needs its own package: ``egnn-pytorch``, ``schnetpack`` or ``pykeen``.
"""

import contextlib
import importlib
import typing

import pytest
import torch
from plain_models import ForceField
from torch import Tensor, nn

# PyKEEN lists PyG's layers by name when it is imported, and refuses the namesakes in fusedmm.pyg.
with contextlib.suppress(ImportError):
    importlib.import_module("pykeen.models")


class EGNNLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = pytest.importorskip("egnn_pytorch").EGNN_Sparse(width, aggr="mean")

    def forward(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        both = self.layer(torch.cat([pos, h], 1), edge_index)
        return both[:, 3:], both[:, :3]


class SchNetPack(ForceField):
    def __init__(self, name: str, width: int = 64, depth: int = 3) -> None:
        super().__init__(width)
        # Version 2.1 imports this name, which PyTorch has dropped.
        vars(torch.utils.data.dataloader).setdefault("T_co", typing.TypeVar("T_co"))
        package = pytest.importorskip("schnetpack")
        self.element, self.distances = nn.Identity(), package.atomistic.PairwiseDistances()
        basis, fade = package.nn.GaussianRBF(20, self.cutoff), package.nn.CosineCutoff(self.cutoff)
        self.representation = getattr(package.representation, name)(width, depth, basis, fade)

    def interact(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        inputs = {"_atomic_numbers": h, "_positions": pos}
        inputs |= {"_idx_j": edge_index[0], "_idx_i": edge_index[1]}
        inputs["_offsets"] = pos.new_zeros(edge_index.shape[1], 3)
        return self.representation(self.distances(inputs))["scalar_representation"]


class PyKEEN(nn.Module):
    def __init__(self, name: str, entities: int, width: int, relations: int) -> None:
        super().__init__()
        kind = getattr(pytest.importorskip("pykeen.models"), name)
        sizes = pytest.importorskip("pykeen.triples").KGInfo(entities, relations, False)
        self.model = kind(triples_factory=sizes, embedding_dim=width, random_seed=0)

    def forward(self, head: Tensor, tail: Tensor, kind: Tensor) -> Tensor:
        scores = self.model.score_hrt(torch.stack([head, kind, tail], 1))
        return scores + self.model.collect_regularization_term()
