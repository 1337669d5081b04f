"""NeighborLoader: the form of its batches, and the distribution of its draws."""

import itertools
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
import torch_geometric.nn as pyg
from fused_support import edges
from torch.testing import assert_close
from torch_geometric.data import Data

import fusedmm.pyg as fp


def graph(nodes=60, count=500):
    return Data(
        torch.randn(nodes, 3),
        edges(nodes, nodes, count),
        torch.randn(count, 2),
        torch.arange(nodes),
        born=torch.randint(50, (nodes,)),
        when=torch.randint(50, (count,)),
    )


def stars(degree, count, **attributes):
    """Each of `count` centres has edges from the same leaves."""
    pairs = torch.cartesian_prod(torch.arange(degree, degree + count), torch.arange(degree))
    data = Data(edge_index=pairs.T.flip(0), num_nodes=degree + count, **attributes)
    return data, torch.arange(degree, degree + count)


def draws(degree, most, count=6000, weights=None, **options):
    more = {} if weights is None else {"edge_weight": torch.tensor(weights).repeat(count)}
    data, centres = stars(degree, count, **more)
    options |= {"weight_attr": "edge_weight"} if more else {}
    (batch,) = fp.NeighborLoader(data, [most], centres, batch_size=count, **options)
    return batch.n_id[batch.edge_index[0]].view(count, most).numpy()


def assert_drawn_as(counts, probabilities):
    expected = np.multiply(probabilities, sum(counts) / np.sum(probabilities))
    assert scipy.stats.chisquare(counts, expected).pvalue > 1e-3


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"disjoint": True}], ids=str)
def test_batches(options):
    data, seeds = graph(), torch.randperm(60)[:25]
    degrees = torch.bincount(data.edge_index[1], minlength=60)
    loader = fp.NeighborLoader(
        data, [4, 0 if "replace" in options else 9], seeds, batch_size=10, **options
    )
    assert len(loader) == 3
    for batch, own in zip(loader, seeds.split(10), strict=True):
        assert (batch.batch_size, seeds[batch.input_id].tolist()) == (len(own), own.tolist())
        assert_close(batch.n_id[: len(own)], own)
        assert_close((batch.x, batch.y), (data.x[batch.n_id], batch.n_id))
        assert_close(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        assert_close(batch.edge_attr, data.edge_attr[batch.e_id])
        assert sum(batch.num_sampled_nodes) == batch.num_nodes
        assert sum(batch.num_sampled_edges) == batch.num_edges
        counts = torch.bincount(batch.edge_index[1], minlength=batch.num_nodes)
        hops = (each.split(batch.num_sampled_nodes) for each in (counts, degrees[batch.n_id]))
        for found, whole, most in zip(
            *hops, [*loader.node_sampler.num_neighbors.values, 0], strict=True
        ):
            assert_close(
                found, (whole > 0) * most if "replace" in options else whole.clamp(max=most)
            )
        owners = batch.batch if "disjoint" in options else torch.zeros_like(batch.n_id)
        assert len((owners * 60 + batch.n_id).unique()) == batch.num_nodes
        assert_close(*owners[batch.edge_index])


@pytest.mark.parametrize("seeds", [[3, 59, 7], [3, 7, 3, 3, 8]])
@pytest.mark.parametrize("disjoint", [False, True])
def test_with_all_neighbours_the_seeds_get_the_whole_graphs_result(seeds, disjoint):
    data, model = graph(count=150), pyg.GraphSAGE(3, 4, 2)
    (batch,) = fp.NeighborLoader(
        data, [-1, -1], torch.tensor(seeds), batch_size=9, disjoint=disjoint
    )
    wanted = model(data.x, data.edge_index)[seeds]
    assert_close(fp.fuse(model, force=True)(batch.x, batch.edge_index)[: len(seeds)], wanted)
    hops = {
        f"num_sampled_{kind}_per_hop": batch[f"num_sampled_{kind}"] for kind in ("nodes", "edges")
    }
    assert_close(model(batch.x, batch.edge_index, **hops)[: len(seeds)], wanted)


def test_every_subset_is_as_likely():
    found = Counter(tuple(sorted(row)) for row in draws(7, 3))
    assert set(found) == set(itertools.combinations(range(7), 3))
    assert_drawn_as(list(found.values()), [1] * 35)


@pytest.mark.parametrize(("degree", "most"), [(200, 15), (50, 40)])
def test_every_neighbour_is_as_likely(degree, most):
    found = draws(degree, most, 2000)
    assert all(len(set(row)) == most for row in found)
    share = most / degree
    scores = (np.bincount(found.ravel()) - 2000 * share) / np.sqrt(2000 * share * (1 - share))
    assert scipy.stats.kstest(scores, "norm").pvalue > 1e-3


@pytest.mark.parametrize("weights", [None, [1.0, 0.0, 2.0, 5.0]])
def test_draws_with_replacement_are_independent(weights):
    found, each = draws(4, 2, weights=weights, replace=True), weights or [1] * 4
    counts, pairs = np.bincount(found @ [4, 1], minlength=16), np.outer(each, each).ravel()
    assert not counts[pairs == 0].any()
    assert_drawn_as(counts[pairs > 0], pairs[pairs > 0])


def test_weighted_draws_without_replacement():
    weights = [1.0, 0.0, 2.0, 5.0]
    found = Counter(map(tuple, draws(4, 2, weights=weights)))
    assert set(found) == set(itertools.permutations([0, 2, 3], 2))
    chances = [weights[a] * weights[b] / (8 - weights[a]) for a, b in found]
    assert_drawn_as(list(found.values()), chances)


@pytest.mark.parametrize("strategy", ["uniform", "last"])
@pytest.mark.parametrize("name", ["born", "when"])
def test_nothing_comes_from_the_future(name, strategy):
    data, deadlines = graph(), torch.randint(50, (60,))
    given = deadlines if name == "when" else None
    deadlines = deadlines if name == "when" else data.born
    times = data.when if name == "when" else data.born[data.edge_index[0]]
    options = {"time_attr": name, "temporal_strategy": strategy, "input_time": given}
    (batch,) = fp.NeighborLoader(data, [3, 2], batch_size=60, **options)
    assert (times[batch.e_id] <= deadlines[batch.batch[batch.edge_index[1]]]).all()
    for seed in range(60):
        allowed = times[(data.edge_index[1] == seed) & (times <= deadlines[seed])].sort().values
        drawn = times[batch.e_id[batch.edge_index[1] == seed]].sort().values
        assert len(drawn) == min(len(allowed), 3)
        assert strategy == "uniform" or torch.equal(drawn, allowed[-3:])


def test_induced_and_bidirectional_subgraphs():
    data = graph()
    batch = next(iter(fp.NeighborLoader(data, [2], batch_size=5, subgraph_type="induced")))
    inside = torch.isin(data.edge_index, batch.n_id).all(0).nonzero()[:, 0]
    assert_close(batch.e_id.sort().values, inside)
    assert_close(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    batch = next(iter(fp.NeighborLoader(data, [2], batch_size=5, subgraph_type="bidirectional")))
    assert Data(edge_index=batch.edge_index, num_nodes=batch.num_nodes).is_undirected()


def test_a_seed_gives_the_same_batches_on_any_threads(many_cores):
    data, found, before = graph(5000, 100_000), [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        generator = torch.Generator().manual_seed(5)
        loader = fp.NeighborLoader(data, [5, 5], batch_size=2500, shuffle=True, generator=generator)
        found.append([batch.e_id for _ in range(2) for batch in loader])
    torch.set_num_threads(before)
    assert_close(*found)
    assert not torch.equal(found[0][0], found[0][2])


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_workers_draw_apart():
    data, centres = stars(50, 2)
    first, second = fp.NeighborLoader(data, [10], centres, num_workers=2)
    assert not torch.equal(first.n_id[1:], second.n_id[1:])


def test_pygs_models_take_the_loader_for_inference():
    data, model = graph(), pyg.GraphSAGE(3, 4, 2).eval()
    loader = fp.NeighborLoader(data, [-1], batch_size=25)
    assert_close(model.inference(loader), model(data.x, data.edge_index))


@pytest.mark.parametrize("form", [torch.tensor, np.array, list])
def test_no_edges_and_a_mask(form):
    data = graph(count=0)
    (batch,) = fp.NeighborLoader(data, [3, 3], form((data.y < 4).tolist()), batch_size=9)
    assert (batch.n_id.tolist(), batch.edge_index.shape) == ([0, 1, 2, 3], (2, 0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": {}}, TypeError, "expected a Data or a HeteroData"),
        ({"input_nodes": [0.7, 2.9]}, TypeError, "input_nodes has dtype float"),
        ({"input_nodes": torch.eye(2).long()}, ValueError, "input_nodes has shape"),
        ({"input_nodes": [True, False]}, ValueError, r"expected \(60,\) for a mask"),
        ({"num_neighbors": 5}, TypeError, "an integer for each hop"),
        ({"num_neighbors": [-2]}, ValueError, "-1 for all"),
        ({"input_nodes": torch.tensor([60])}, ValueError, "input_nodes has 60"),
        ({"weight_attr": "nothing"}, ValueError, "no tensor of data"),
        ({"weight_attr": "edge_attr"}, ValueError, r"expected \(500,\)"),
        ({"weight_attr": "debt"}, ValueError, "negative or non-finite"),
        ({"time_attr": "debt"}, TypeError, "expected integers"),
        ({"time_attr": "when"}, ValueError, "expected input_time"),
        ({"input_time": torch.zeros(60)}, ValueError, "'time_attr' is not set"),
    ],
)
def test_errors(options, error, message):
    data = graph()
    data.debt = -torch.ones(500)
    with pytest.raises(error, match=message):
        list(fp.NeighborLoader(**{"data": data, "num_neighbors": [2]} | options))
