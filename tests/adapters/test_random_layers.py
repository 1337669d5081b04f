"""Random layers under `fuse`, against the same ones without it."""

import copy
import os

import pytest
import torch
from fused_support import edges, fuse, leaf, outcome
from random_layers import WIDTH, RandomLayer
from torch.testing import assert_close

import fusedmm.pyg as fp

SEEDS = range(int(os.environ.get("FUSEDMM_RANDOM_LAYERS", "300")))


def compare(seed):
    """Hold one layer to PyG over two calls, and return whether it was fused."""
    torch.manual_seed(seed)
    nodes = 4200 if seed % 5 == 0 else 12  # large tensors are watched, and small ones copied
    count = nodes + 90
    arguments = leaf(nodes, WIDTH), edges(nodes, nodes, count), leaf(count, WIDTH)
    arguments += (torch.randint(3, (count,)),)
    theirs = RandomLayer(seed).double()
    ours = fuse(copy.deepcopy(theirs))

    def results(layer, has_gradient):
        with torch.set_grad_enabled(has_gradient):
            return outcome(layer, *arguments) if has_gradient else layer(*arguments)

    for has_gradient in (True, False):
        try:
            wanted = results(theirs, has_gradient)
        except RuntimeError:  # as when a step overwrites what the backward pass needs
            return False
        assert_close(
            results(ours, has_gradient),
            wanted,
            rtol=1e-6,
            atol=1e-6,
            msg=lambda text: f"{theirs.program}\n{text}",
        )
        assert_close(ours.state_dict(), theirs.state_dict())
    return fp.report(ours)[0].fused


@pytest.mark.parametrize("first", SEEDS[::30])
def test_random_layers(first, interpreted):
    assert sum(compare(seed) for seed in range(first, first + 30)) >= 8


@pytest.mark.parametrize("seed", range(1000, 1006))
def test_random_layers_on_compiled_kernels(seed):
    compare(seed)
