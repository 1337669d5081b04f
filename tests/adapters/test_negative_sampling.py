"""negative_sampling: which pairs it may draw, and how often it draws each."""

import itertools
from collections import Counter

import pytest
import scipy.stats
import torch
from fused_support import edges

import fusedmm.pyg as fp

FORMS = pytest.mark.parametrize("form", ["directed", "undirected", "bipartite"])


def pairs_in(edge_index):
    return list(map(tuple, edge_index.T.tolist()))


def graph(form, nodes, count):
    """Return a graph with loops and repeats, the options for its form, and the pairs it lacks."""
    targets = nodes + 2 if form == "bipartite" else nodes
    edge_index = torch.stack([torch.randint(end, (count,)) for end in (nodes, targets)])
    absent = set(itertools.product(range(nodes), range(targets))) - set(pairs_in(edge_index))
    if form == "bipartite":
        return edge_index, {"num_nodes": (nodes, targets)}, absent
    absent = {(u, v) for u, v in absent if u != v and (form == "directed" or (v, u) in absent)}
    return edge_index, {"num_nodes": nodes, "force_undirected": form == "undirected"}, absent


@FORMS
@pytest.mark.parametrize(("nodes", "count"), [(1, 0), (1, 3), (2, 0), (4, 200), (9, 30), (70, 900)])
def test_asking_for_too_many_gives_each_absent_pair_once(form, nodes, count):
    edge_index, options, absent = graph(form, nodes, count)
    drawn = fp.negative_sampling(edge_index, num_neg_samples=10**12, **options)
    assert sorted(pairs_in(drawn)) == sorted(absent)
    if form == "undirected":
        first, second = drawn.tensor_split(2, dim=1)
        assert torch.equal(first, second.flip(0))


@FORMS
def test_two_draws_are_uniform_over_the_pairs_of_absent_pairs(form):
    edge_index, options, absent = graph(form, 5, 6)
    count = 4 if form == "undirected" else 2
    kinds = len(absent) * 2 // count
    found = Counter(
        tuple(pairs_in(fp.negative_sampling(edge_index, num_neg_samples=count, **options))[:2])
        for _ in range(40 * kinds**2)
    )
    assert len(found) == kinds * (kinds - 1)
    assert scipy.stats.chisquare(list(found.values())).pvalue > 1e-3


@pytest.mark.parametrize("undirected", [False, True])
def test_a_huge_graph_is_covered_evenly(undirected):
    nodes = 2 * 10**9
    drawn = fp.negative_sampling(edges(9, 9, 20), nodes, 50_000, force_undirected=undirected)
    assert drawn.min() >= 0
    assert drawn.max() < nodes
    cells = (drawn[0] * 5 // nodes * 5 + drawn[1] * 5 // nodes).bincount().view(5, 5)
    assert scipy.stats.chisquare(cells[cells.triu(1) > 0]).pvalue > 1e-3


def test_the_count_follows_pygs_rules():
    edge_index = edges(50, 50, 101)
    counts = [fp.negative_sampling(edge_index, 50, given).size(1) for given in (None, 7, 0.5, 0)]
    assert counts == [101, 7, 50, 0]
    assert fp.negative_sampling(edge_index, force_undirected=True).shape == (2, 100)


def test_a_seed_gives_the_same_pairs_on_any_threads(many_cores):
    edge_index, found, before = edges(900, 900, 30_000), [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(3)
        found.append(fp.negative_sampling(edge_index))
    torch.set_num_threads(before)
    assert torch.equal(*found)
    assert not torch.equal(found[0], fp.negative_sampling(edge_index))


def test_an_edit_of_the_graph_is_seen():
    edge_index = torch.tensor([[0], [1]])
    assert pairs_in(fp.negative_sampling(edge_index)) == [(1, 0)]
    edge_index.numpy()[:] = [[1], [0]]
    assert pairs_in(fp.negative_sampling(edge_index)) == [(0, 1)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_nodes": 2}, ValueError, "target 2, which is out of range"),
        ({"num_nodes": 3.5}, TypeError, "num_nodes is 3.5"),
        ({"num_nodes": 2**40}, ValueError, "expected under"),
        ({"num_neg_samples": -1}, ValueError, "num_neg_samples is -1"),
        ({"method": "fast"}, ValueError, "method is 'fast'"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        fp.negative_sampling(torch.tensor([[0, 1], [1, 2]]), **options)
