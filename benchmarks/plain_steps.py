"""Whole steps of models in plain PyTorch. Run as a script, it times a case's first two steps."""

import copy
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import numpy as np
import package_models as packages
import plain_models as models
import scipy.spatial
import suite
import torch
from torch import Tensor, nn

WIDTH, MOLECULES = 64, 64
Batches = Callable[[], Iterator[tuple[Any, ...]]]


class Case(NamedTuple):
    model: Callable[[], nn.Module]
    batches: Batches
    work: str = "training"  # or "forces", without training, or "training on forces"
    is_dynamic: bool = False


class Stack(nn.Module):
    """Layers in a row, each of which returns new values for all its arguments but the graph."""

    def __init__(self, layer: Callable[[int], nn.Module], width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(width) for _ in range(depth))

    def forward(self, *arguments: Tensor) -> Tensor:
        *state, edge_index = arguments
        for layer in self.layers:
            result = layer(*state, edge_index)
            state = [result] if isinstance(result, Tensor) else result
        return state[0]


def on_tolokers(vertex_widths: list[int], edge_widths: list[int]) -> Iterator[tuple[Any, ...]]:
    edge_index = torch.tensor(
        np.stack(suite.graph("tolokers").tocoo().coords[::-1], dtype=np.int64)
    )
    nodes, edges = int(edge_index.max()) + 1, edge_index.shape[1]
    features = [torch.randn(nodes, width) for width in vertex_widths]
    features += [torch.randn(edges, width) for width in edge_widths]
    return itertools.repeat((*features, edge_index))


def molecules() -> Iterator[tuple[Any, ...]]:
    """Yield batches with new tensors, whose sizes differ from one to the next."""
    batches = [models.molecules(MOLECULES) for _ in range(8)]
    for batch in itertools.cycle(batches):
        yield *(tensor.clone() for tensor in batch), MOLECULES


def mesh(nodes: int = 4000, width: int = 128) -> Iterator[tuple[Any, ...]]:
    starts, ends = scipy.spatial.Delaunay(torch.rand(nodes, 2)).vertex_neighbor_vertices
    sources = torch.repeat_interleave(torch.tensor(starts).diff().long())
    edge_index = torch.stack([sources, torch.tensor(ends).long()])
    return itertools.repeat((torch.randn(nodes, width), torch.randn(len(ends), width), edge_index))


def neighbours(points: int = 8192, count: int = 20) -> Iterator[tuple[Any, ...]]:
    places = torch.rand(points, 3)
    sources = torch.tensor(scipy.spatial.KDTree(places).query(places, count)[1]).flatten()
    edge_index = torch.stack([sources, torch.arange(points).repeat_interleave(count)])
    return itertools.repeat((torch.randn(points, WIDTH), edge_index))


def pairs(*counts: int) -> Iterator[tuple[Any, ...]]:
    """Yield new samples of 300,000 indices into tables of these lengths."""
    batches = [[torch.randint(count, (300_000,)) for count in counts] for _ in range(4)]
    return (tuple(index.clone() for index in batch) for batch in itertools.cycle(batches))


def _stack(layer: Callable[[int], nn.Module], width: int = WIDTH, depth: int = 2) -> Any:
    return functools.partial(Stack, layer, width, depth)


CASES = {
    "EGNN on tolokers": Case(_stack(models.EGNNLayer), lambda: on_tolokers([WIDTH, 3], [])),
    "gated GCN on tolokers": Case(
        _stack(models.GatedGCNLayer), lambda: on_tolokers([WIDTH], [WIDTH])
    ),
    "GAT on tolokers": Case(_stack(models.GATLayer), lambda: on_tolokers([WIDTH], [])),
    **{
        f"{model.__name__}, {work}": Case(model, molecules, work, is_dynamic=True)
        for work in ("training", "forces", "training on forces")
        for model in (models.EGNN, models.SchNet, models.PaiNN)
    },
    "MeshGraphNet": Case(_stack(models.MeshGraphNetLayer, 128, 4), mesh),
    "dot-product decoder": Case(lambda: models.Decoder(14_500, 128), lambda: pairs(14_500, 14_500)),
    "DistMult decoder": Case(
        lambda: models.Decoder(14_500, 128, 474), lambda: pairs(14_500, 14_500, 474)
    ),
    "DGCNN layer": Case(_stack(models.EdgeConvLayer, depth=1), neighbours),
    "egnn-pytorch on tolokers": Case(
        _stack(packages.EGNNLayer, depth=1), lambda: on_tolokers([WIDTH, 3], [])
    ),
    **{
        f"SchNetPack's {name}, {work}": Case(
            functools.partial(packages.SchNetPack, name), molecules, work, is_dynamic=True
        )
        for work in ("training", "forces", "training on forces")
        for name in ("SchNet", "PaiNN")
    },
    **{
        f"PyKEEN's {name}": Case(
            functools.partial(packages.PyKEEN, name, 14_500, 128, 474),
            lambda: pairs(14_500, 14_500, 474),
        )
        for name in ("DistMult", "TransE")
    },
}
TIMED_FIRST = (
    *("EGNN on tolokers", "SchNet, training", "PaiNN, training", "PaiNN, training on forces"),
    *("MeshGraphNet", "DistMult decoder"),
)


class Steps:
    """Calls of one copy of a case's model. Copies get the same batches."""

    def __init__(self, case: Case, model: nn.Module, backend: str | None) -> None:
        torch.manual_seed(0)
        self._batches, self._work, self.model = case.batches(), case.work, copy.deepcopy(model)
        next(self._batches)  # which draws them all
        self._optimizer = torch.optim.Adam(self.model.parameters(), 1e-4)
        # Only Inductor needs to be told that sizes change, or it would compile twice.
        dynamic = True if case.is_dynamic and backend == "inductor" else None
        self._forward = self.model
        if backend is not None:
            self._forward = torch.compile(self.model, backend=backend, dynamic=dynamic)

    def __call__(self) -> Tensor:
        batch, has_forces = next(self._batches), self._work != "training"
        if has_forces:
            batch[1].requires_grad_()
        out = self._forward(*batch)
        loss = out.square().mean()
        if has_forces:
            trains = self._work != "forces"
            (forces,) = torch.autograd.grad(out.sum(), batch[1], create_graph=trains)
            loss = loss + forces.square().mean()
        if self._work != "forces":
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
        return loss.detach()


def first_steps(case: Case) -> Iterator[float]:
    """Yield the seconds of two steps, after an eager one has paid for fresh memory."""
    model = case.model()
    Steps(case, model, None)()
    start, steps = time.perf_counter(), Steps(case, model, "fusedmm")
    for _ in range(2):
        steps()
        yield time.perf_counter() - start
        start = time.perf_counter()


if __name__ == "__main__":
    print(json.dumps(list(first_steps(CASES[sys.argv[1]]))))
