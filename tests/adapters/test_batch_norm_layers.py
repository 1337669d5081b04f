"""A batch norm over all edges, which both front ends run as two passes."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from backend_support import compiled, derivatives
from fused_support import edges, fuse, leaf
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedmm.pyg as fp
import fusedmm.torch as ft

pytestmark = pytest.mark.usefixtures("interpreted")

NORMS = {
    "plain": {},
    "no weights": {"affine": False},
    "no running statistics": {"track_running_stats": False},
}
FRONT_ENDS = {"fuse": fuse, "back end": compiled}
each_front_end = pytest.mark.parametrize("front_end", FRONT_ENDS)


def edge_conv(depth=1, aggr="sum", **options):
    layers = [
        layer
        for width in [8, *[5] * (depth - 1)]
        for layer in (nn.Linear(width, 5), nn.BatchNorm1d(5, **options), nn.ELU(inplace=True))
    ]
    return pyg.EdgeConv(nn.Sequential(*layers), aggr)


@each_front_end
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("norm", NORMS)
def test_results_derivatives_and_running_statistics(front_end, depth, norm):
    theirs, given = edge_conv(depth, **NORMS[norm]).double(), (leaf(12, 4), edges(11, 11, 90))
    layer = copy.deepcopy(theirs)
    ours = FRONT_ENDS[front_end](layer)
    for is_training in (True, True, False):
        layer.train(is_training), theirs.train(is_training)
        assert_close(derivatives(ours, given), derivatives(theirs, given))
        assert_close(layer.state_dict(), theirs.state_dict())
    layer.train()
    records = fp.report(ours) if front_end == "fuse" else ft.explain(ours, *given)
    assert [record.fused for record in records] == [True]


@each_front_end
def test_a_large_mean_loses_no_digits(front_end):
    layer, x, graph = edge_conv(), torch.randn(40, 4), edges(40, 40, 900)
    layer.nn[0].bias.data += 1000
    exact = copy.deepcopy(layer).double()(x.double(), graph)
    found, wanted = FRONT_ENDS[front_end](copy.deepcopy(layer))(x, graph), layer(x, graph)
    assert (found - exact).abs().max() <= 10 * (wanted - exact).abs().max()


def test_within_a_checkpoint():
    def checkpointed(layer):
        return lambda *given: checkpoint(layer, *given, use_reentrant=False)

    theirs, given = edge_conv().double(), (leaf(12, 4), edges(11, 11, 90))
    layer = copy.deepcopy(theirs)
    found = derivatives(compiled(checkpointed(layer)), given, 1)
    assert_close(found, derivatives(checkpointed(theirs), given, 1))
    assert_close(layer.state_dict(), theirs.state_dict())


def test_statistics_are_updated_if_nothing_reads_the_result():
    def model(x, i, j, mean, variance):
        nn.functional.batch_norm(x[i] * x[j], mean, variance, training=True)
        return x[i].sum(1)

    given = leaf(12, 4), *edges(11, 11, 90)
    found, wanted = ([torch.ones(4, dtype=torch.float64) for _ in "mv"] for _ in "ab")
    assert_close(compiled(model)(*given, *found), model(*given, *wanted))
    assert_close(found, wanted)


@pytest.mark.parametrize("force", [False, True])
def test_a_norm_whose_input_and_result_are_both_kept(force):
    class Kept(nn.BatchNorm1d):
        def forward(self, x, i, j):
            before = x[i] - x[j]
            after = super().forward(before)
            return torch.zeros_like(x).index_add(0, j, after.tanh() * x[i]), before, after

    theirs, given = Kept(4).double(), (leaf(12, 4), *edges(11, 11, 90))
    layer = copy.deepcopy(theirs)
    assert_close(derivatives(compiled(layer, force=force), given), derivatives(theirs, given))
    assert_close(layer.state_dict(), theirs.state_dict())
