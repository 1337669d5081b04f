"""A training step of any layer, fused or not. Run as a script, its memory and its first call."""

import copy
import json
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import layers
import suite
import torch
from pyg_layers import LAYERS, Inputs

import fusedmm.pyg

WIDTH = 64


def pair(name: str) -> tuple[torch.nn.Module, torch.nn.Module]:
    torch.manual_seed(0)
    theirs = LAYERS[name][0](WIDTH)
    return fusedmm.pyg.fuse(copy.deepcopy(theirs)), theirs


def inputs_on(graph: str, share: int = 1) -> Inputs:
    edge_index = layers.edge_index_of(graph)[:, ::share].contiguous()
    return Inputs(edge_index, suite.graph(graph).shape[0], WIDTH)


def step(layer: torch.nn.Module, arguments: list[Any]) -> list[torch.Tensor]:
    """Forward and backward, with gradients for the weights and the input, as in a hidden layer."""
    out, x = layer(*arguments), arguments[0]
    out, x = (out["v"], x["v"]) if isinstance(x, dict) else (out, x)
    leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
    gradients = torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)
    return [out.detach(), *(each for each in gradients if each is not None)]


def molecules(count: int) -> torch.Tensor:
    """Graphs of 25 vertices: a tree with three more bonds, in both directions."""
    atoms = torch.arange(1, 25).repeat(count, 1)
    parents = (atoms - 1 - torch.randint(3, atoms.shape)).clamp(min=0)
    rings = torch.tensor([[5, 12, 20], [0, 7, 15]]).unsqueeze(1).expand(2, count, 3)
    bonds = torch.cat([torch.stack([atoms, parents]), rings], 2)
    return (torch.cat([bonds, bonds.flip(0)], 2) + 25 * torch.arange(count)[:, None]).flatten(1)


def first_steps(name: str, is_fused: bool) -> dict[str, float]:
    """In a process that has run only PyG's own layer, on a tiny graph."""
    (ours, theirs), given = pair(name), inputs_on("tolokers").of(name)
    step(theirs, Inputs(molecules(1), 25, WIDTH).of(name))
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # resets the peak
    before, seconds = layers.resident_bytes("VmRSS"), []
    for _ in range(2):
        start = time.perf_counter()
        step(ours if is_fused else theirs, given)
        seconds.append(time.perf_counter() - start)
    extra = layers.resident_bytes("VmHWM") - before
    return {"bytes": extra, "first": seconds[0], "second": seconds[1]}


if __name__ == "__main__":
    print(json.dumps(first_steps(sys.argv[1], sys.argv[2] == "fused")))
