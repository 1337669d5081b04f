"""The back end of ``torch.compile`` on each spelling, and on PyG's functions and layers."""

import pytest
import torch
import torch_geometric.nn
from backend_support import same_as_eager
from fused_support import leaf
from random_layers import WIDTH
from random_models import EXTREMES, GATHERS, SUMS
from torch_geometric.utils import softmax

import fusedmm.pyg

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.fixture
def graph():
    """Features, sources and targets. The last vertex has no edge."""
    return leaf(12, WIDTH), *torch.randint(11, (2, 70))


def all_fused(records):
    return len(records) > 0 and all(record.fused for record in records)


@pytest.mark.parametrize("name", GATHERS)
def test_a_gather(name, graph):
    gather = GATHERS[name]
    assert all_fused(same_as_eager(lambda x, i, j: (gather(x, i) * gather(x, j)).sum(1), *graph))


@pytest.mark.parametrize("name", SUMS | EXTREMES)
def test_a_scatter(name, graph):
    def model(x, i, j, e):
        return (SUMS | EXTREMES)[name](x, j, (x[i] * x[j] + e).tanh())

    assert all_fused(same_as_eager(model, *graph, leaf(70, WIDTH)))


RULES = {
    "narrow": lambda a, b: (a * b).narrow(1, -3, 2).repeat(1, 2),
    "select": lambda a, b: torch.select(a, 1, -1)[:, None] * b,
    "cross": lambda a, b: torch.cat([torch.cross(a[:, :3], b[:, 1:], dim=1), a[:, :1]], 1),
    "linalg.cross": lambda a, b: torch.linalg.cross(a[:, :3], b[:, :3])[:, 1:].repeat(1, 2),
    "rms_norm": lambda a, b: torch.nn.functional.rms_norm(a + b, (4,)),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule(name, graph):
    def model(x, i, j):
        return torch.zeros_like(x).index_add_(0, j, RULES[name](x[i], x[j]))

    assert [record.fused for record in same_as_eager(model, *graph)] == [True]


def test_index_select_as_pyg_wraps_it(graph):
    def model(x, i, j):
        return torch.zeros_like(x).index_add_(0, j, torch.index_select(x, 0, i).sin())

    assert all_fused(same_as_eager(model, *graph))


def test_pygs_softmax_is_attention(graph):
    def model(x, i, j):
        weights = softmax((x[i] * x[j]).sum(-1, keepdim=True), j, num_nodes=len(x))
        return torch.zeros_like(x).index_add_(0, j, weights * x[i])

    assert [r[1:] for r in same_as_eager(model, *graph)] == [(True, "prebuilt kernels")]


def test_a_softmax_by_one_end_and_a_sum_by_the_other(graph):
    def model(x, i, j):
        weights = softmax((x[i] * x[j]).sum(-1, keepdim=True), i, num_nodes=len(x))
        return torch.zeros_like(x).index_add_(0, j, weights * x[i])

    assert all_fused(same_as_eager(model, *graph))


LAYERS = {
    "SAGEConv": lambda nn: nn.SAGEConv(WIDTH, 3),
    "GCNConv": lambda nn: nn.GCNConv(WIDTH, 3),
    "GATConv": lambda nn: nn.GATConv(WIDTH, 3, 2),
    "GATv2Conv": lambda nn: nn.GATv2Conv(WIDTH, 3, 2),
    "TransformerConv": lambda nn: nn.TransformerConv(WIDTH, 3, 2),
    "ResGatedGraphConv": lambda nn: nn.ResGatedGraphConv(WIDTH, 3),
    "FeaStConv": lambda nn: nn.FeaStConv(WIDTH, 3, 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_pygs(name, graph):
    x, *ends = graph
    records = same_as_eager(LAYERS[name](torch_geometric.nn).double(), x, torch.stack(ends))
    assert any(record.fused for record in records), records


def test_fuse_points_to_the_back_end_for_a_model_without_its_layers():
    model = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match='no MessagePassing.*backend="fusedmm"'):
        assert fusedmm.pyg.fuse(model) is model
