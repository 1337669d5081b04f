"""Typed edges, whose weights multiply only the (type, vertex) pairs that exist."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from backend_support import derivatives, same_as_eager
from fused_support import check, edges, fuse, leaf, outcome
from torch.testing import assert_close

import fusedmm.pyg as fp
from fusedmm.torch.fusion.typed_edges import Pairs

pytestmark = pytest.mark.usefixtures("interpreted")

TYPES, WIDTH = 9, 16
FORMS = {"whole": {}, "bases": {"num_bases": 3}, "blocks": {"num_blocks": 4}}


@pytest.fixture
def pairings(monkeypatch):
    """The pairs that have been built."""
    built, build = [], Pairs.of
    monkeypatch.setattr(Pairs, "of", lambda *given: built.append(build(*given)) or built[-1])
    return built


def types(count=90):
    """Of very different frequencies. The last has no edge."""
    return (torch.rand(count) ** 3 * (TYPES - 1)).long()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min"])
def test_rgcn(form, aggr, pairings):
    layer = pyg.RGCNConv(8, 12, TYPES, aggr=aggr, **FORMS[form])
    check(layer, leaf(12, 8), edges(11, 11, 90), types())
    assert len(pairings) == 1


def test_rgcn_between_two_sets_of_vertices(pairings):
    layer = pyg.RGCNConv((8, 5), 12, TYPES, bias=False)
    check(layer, (leaf(12, 8), leaf(7, 5)), edges(12, 7, 90), edge_type=types())
    assert len(pairings) == 1


def test_rgcn_has_second_derivatives():
    layer = pyg.RGCNConv(8, 12, TYPES, root_weight=False).double()
    given = leaf(12, 8), edges(11, 11, 90), types()
    assert_close(derivatives(fuse(copy.deepcopy(layer)), given), derivatives(layer, given))


def test_pairs_are_cached_until_the_types_change(pairings):
    layer, given = pyg.RGCNConv(8, 12, TYPES), (leaf(12, 8), edges(11, 11, 90), types())
    ours = check(layer, *given)
    ours(*given)
    assert len(pairings) == 1
    given[2].numpy()[:40] = 5
    assert_close(outcome(ours, *given), outcome(layer, *given))


@pytest.mark.parametrize("case", ["no features", "a hook", "std", "reversed"])
def test_an_unusual_rgcn_runs_pygs_loop(case, pairings):
    options = {"std": {"aggr": "std"}, "reversed": {"flow": "target_to_source"}}.get(case, {})
    layer, kinds = pyg.RGCNConv(12, 8, TYPES, **options).double(), types()
    if case == "a hook":
        layer.register_message_forward_hook(lambda layer, given, message: 2 * message)
    given = None if case == "no features" else leaf(12, 12), edges(12, 12, 90), kinds
    assert_close(outcome(fuse(copy.deepcopy(layer)), *given), outcome(layer, *given))
    assert not pairings


@pytest.mark.parametrize("unknown", [-1, TYPES])
def test_rgcn_refuses_an_unknown_type_as_pyg_does(unknown):
    layer, kinds = pyg.RGCNConv(8, 8, TYPES).double(), types()
    kinds[3] = unknown
    for each in (layer, fuse(copy.deepcopy(layer))):
        with pytest.raises(RuntimeError, match="out of bounds"):
            each(leaf(12, 8), edges(12, 12, 90), kinds)


MESSAGES = {
    "bmm": lambda W, b, x_i, x_j, t: torch.bmm(x_j.unsqueeze(1), W[t]).squeeze(1),
    "einsum": lambda W, b, x_i, x_j, t: torch.einsum("ei,eio->eo", x_j, W[t]),
    "from the left": lambda W, b, x_i, x_j, t: (W[t] @ x_j[..., None])[..., 0],
    "with a bias": lambda W, b, x_i, x_j, t: (x_j[:, None] @ W[t])[:, 0] + b[t],
    "of both ends": lambda W, b, x_i, x_j, t: (
        x_i[:, :1].sigmoid() * ((x_j - x_i).tanh()[:, None] @ W.index_select(0, t))[:, 0]
    ),
}


class Typed(pyg.MessagePassing):
    def __init__(self, name):
        super().__init__("sum")
        self.name, self.bias = name, torch.nn.Parameter(torch.randn(TYPES, WIDTH))
        self.weight = torch.nn.Parameter(torch.randn(TYPES, WIDTH, WIDTH) / WIDTH)

    def forward(self, x, edge_index, t):
        return self.propagate(edge_index, x=x, t=t)

    def message(self, x_i, x_j, t):
        return MESSAGES[self.name](self.weight, self.bias, x_i, x_j, t)


@pytest.mark.parametrize("name", MESSAGES)
def test_a_layer_of_your_own(name, pairings):
    given = leaf(12, WIDTH), edges(11, 11, 90), types()
    check(Typed(name), *given)
    assert len(pairings) == 1


@pytest.mark.parametrize("name", MESSAGES)
def test_under_the_back_end(name, pairings):
    records = same_as_eager(Typed(name).double(), leaf(12, WIDTH), edges(11, 11, 90), types())
    assert [record.fused for record in records] == [True]
    assert pairings


def test_a_type_out_of_range_raises_and_a_negative_one_counts_from_the_end():
    x, graph, kinds = leaf(12, WIDTH), edges(11, 11, 90), types()
    ours = check(Typed("bmm"), x, graph, kinds - 3)
    with pytest.raises(IndexError):
        ours(x, graph, kinds + TYPES - 1)


def test_fast_rgcn(pairings):
    ours = check(pyg.FastRGCNConv(WIDTH, WIDTH, TYPES), leaf(12, WIDTH), edges(11, 11, 90), types())
    assert pairings
    assert fp.report(ours)[0].reason == "prebuilt kernels"


@pytest.mark.parametrize(
    ("relations", "count", "is_paired"),
    [(3, 9000, False), (4, 90, False), (6, 90, False), (4, 9000, True), (7, 90, True)],
)
def test_a_small_graph_with_few_relations_runs_pygs_loop(pairings, relations, count, is_paired):
    layer = pyg.RGCNConv(WIDTH, WIDTH, relations)
    given = torch.randn(400, WIDTH), edges(400, 400, count), torch.randint(relations, (count,))
    assert_close(fp.fuse(copy.deepcopy(layer))(*given), layer(*given))
    assert bool(pairings) == is_paired
