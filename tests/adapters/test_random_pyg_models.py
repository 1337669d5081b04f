"""Random models under the back end of ``torch.compile``, against eager PyTorch."""

import copy
import os

import pytest
import torch
from backend_support import compiled, derivatives
from fused_support import leaf
from random_layers import WIDTH
from random_models import RandomModel
from torch.testing import assert_close

import fusedmm.torch as ft

SEEDS = range(int(os.environ.get("FUSEDMM_RANDOM_MODELS", "60")))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch._dynamo")  # of graph breaks


def compare(seed):
    """Hold one model to eager PyTorch over two graphs, and return whether any of it was fused."""
    torch.manual_seed(seed)
    theirs = RandomModel(seed).double()
    model = copy.deepcopy(theirs)
    ours = compiled(model, dynamic=seed % 3 == 0)
    for nodes, count in ((12, 90), (15, 15 if seed % 2 else 70)):
        arguments = leaf(nodes, WIDTH), torch.randint(nodes - 1, (3, count)), leaf(count, WIDTH)
        arguments += (torch.randint(3, (count,)),)
        try:
            wanted = derivatives(theirs, arguments)
        except RuntimeError:  # as when a step overwrites what the backward pass needs
            return False
        assert_close(
            derivatives(ours, arguments),
            wanted,
            rtol=1e-6,
            atol=1e-6,
            msg=lambda text: f"{seed}: {theirs.layer.program} {theirs.scatters}\n{text}",
        )
        assert_close(model.state_dict(), theirs.state_dict())
    return any(record.fused for record in ft.explain(ours, *arguments))


@pytest.mark.parametrize("first", SEEDS[::15])
def test_random_models(first, interpreted):
    assert sum(compare(seed) for seed in range(first, first + 15)) >= 6


@pytest.mark.parametrize("seed", [1000, 1001])
def test_random_models_on_compiled_kernels(seed):
    compare(seed)
