"""The six layer classes under every transform of PyTorch's."""

import pytest
import torch
from test_layers import LAYERS, edges, leaf, outcome, pair
from test_transforms import transform_warnings, transformed
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from fusedmm.pyg._prebuilt import SAGE

pytestmark = [transform_warnings, pytest.mark.usefixtures("in_numpy")]


class Around(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    (ours, theirs), graph, x = pair(name), edges(), leaf(9, 5)
    found, wanted = (transformed(lambda x, m=m: m(x, graph), x.detach()) for m in (ours, theirs))
    assert_close(found, wanted)
    assert gradcheck(lambda x: ours(x, graph), [x], fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(lambda x: ours(x, graph), [x], fast_mode=True)
    other = leaf(12, 5), edges(12, 12, 31)
    assert_close(torch.jit.trace(ours, (x, graph))(*other), theirs(*other))


# PyG 2.8 cannot script its own GAT layers.
@pytest.mark.parametrize("name", [name for name in LAYERS if "GAT" not in name])
def test_layers_are_scripted(name):
    (ours, theirs), given = pair(name), (leaf(9, 5), edges())
    model = Around(ours)
    assert_close(outcome(torch.jit.script(model), *given), outcome(theirs, *given))
    assert_close(model(*given), theirs(*given))


def test_a_scripted_gcn_keeps_its_cached_graph():
    layers, x, first, second = pair("GCNConv", cached=True), leaf(9, 5), edges(), edges()
    for layer in layers:
        layer(x, first)
    assert_close(*(torch.jit.script(layer)(x, second) for layer in layers))


def test_a_layer_runs_pygs_code_if_its_hooks_are_not_found():
    (ours, _), given = pair("GINConv"), (leaf(9, 5), edges())
    assert SAGE(ours, *given).can_run()
    del ours._message_forward_hooks
    assert not SAGE(ours, *given).can_run()


def test_a_cached_gcn_is_reset_as_pygs_is():
    layers, x, first, second = pair("GCNConv", cached=True), leaf(9, 5), edges(), edges()
    for layer in layers:
        layer(x, first)
        layer._cached_edge_index = None
    assert_close(*(layer(x, second) for layer in layers))
