"""The six layer classes exported to ONNX, and run on another graph than they were made with."""

import pytest
import torch
from test_layer_transforms import Around
from test_layers import LAYERS, edges, pair
from test_onnx import exported
from torch.testing import assert_close

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_numpy")]


@pytest.mark.parametrize(
    ("name", "dynamo"),
    # torch.export cannot follow PyG's own GATConv.
    [(name, False) for name in LAYERS] + [(name, True) for name in LAYERS if name != "GATConv"],
)
def test_layers_take_another_graph(name, dynamo):
    ours, theirs = (layer.float() for layer in pair(name))
    run = exported(Around(ours), (torch.randn(9, 5), edges()), dynamo, free_axes=(0, 1))
    other = torch.randn(12, 5), edges(12, 12, 31)
    assert_close(run(*other), theirs(*other), rtol=1e-4, atol=1e-5)
