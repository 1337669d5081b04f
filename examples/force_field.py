"""Train a small force field in plain PyTorch, with and without ``backend="fusedmm"``.

The energies and forces come from a smooth pair potential on random molecules. The loss is on both,
so each step takes a second derivative.
"""

import argparse
import time

import torch
from plain_models import SchNet, molecules, summed
from torch import Tensor


def with_forces(energies: Tensor, pos: Tensor) -> tuple[Tensor, Tensor]:
    """Return the energies, and the forces that follow from them."""
    (slopes,) = torch.autograd.grad(energies.sum(), pos, create_graph=True)
    return energies, -slopes


def labelled_batch(count: int) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """Return new molecules, and their true energies and forces."""
    z, pos, edge_index, batch = molecules(count)
    src, dst = edge_index
    pos.requires_grad_()
    distance = (pos[src] - pos[dst]).norm(dim=1)
    pairs = (z[src] + z[dst]) / 100 * torch.exp(-((distance - 1.5) ** 2))
    targets = with_forces(summed(pairs, batch[dst], count), pos)
    return (z, pos, edge_index, batch), [each.detach() for each in targets]


def train(is_fused: bool, steps: int, count: int = 64) -> tuple[list[float], float]:
    """Return the loss at each step, and the median seconds of a step."""
    torch.manual_seed(0)
    model = SchNet()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    forward = torch.compile(model, backend="fusedmm") if is_fused else model
    losses, seconds = [], []
    for _ in range(steps):
        inputs, (true_energies, true_forces) = labelled_batch(count)
        began = time.perf_counter()
        energies, forces = with_forces(forward(*inputs, count), inputs[1])
        loss = (energies - true_energies).square().mean() / 100
        loss = loss + (forces - true_forces).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
    return losses, sorted(seconds)[steps // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    for name in ("fusedmm", "eager"):
        losses, seconds = train(name == "fusedmm", steps)
        print(f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}, {seconds * 1e3:.0f} ms a step")


if __name__ == "__main__":
    main()
