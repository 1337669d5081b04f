"""The loaders on heterogeneous graphs and from edges, and beside pyg-lib where it is installed."""

import runpy
from pathlib import Path

import pytest
import scipy.stats
import torch
import torch_geometric
import torch_geometric.nn as pyg
from fused_support import edges
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

import fusedmm.pyg as fp

SIZES = {"a": 40, "b": 25, "c": 9}
AA, AB, BA, CB = KINDS = [("a", "to", "a"), ("a", "to", "b"), ("b", "to", "a"), ("c", "to", "b")]


def typed_graph():
    data = HeteroData()
    for kind, count in SIZES.items():
        data[kind].x, data[kind].born = torch.randn(count, 3), torch.randint(50, (count,))
    for kind, count in zip(KINDS, (150, 110, 130, 30), strict=True):
        data[kind].edge_index = edges(SIZES[kind[0]], SIZES[kind[2]], count)
        data[kind].edge_attr, data[kind].when = torch.randn(count, 2), torch.randint(50, (count,))
    return data


def ends_in_graph(batch, kind, name="edge_index"):
    sources, targets = batch[kind][name]
    return torch.stack([batch[kind[0]].n_id[sources], batch[kind[2]].n_id[targets]])


def assert_is_subgraph(batch, data):
    for kind in SIZES:
        assert_close(batch[kind].x, data[kind].x[batch[kind].n_id])
    for kind in KINDS:
        assert_close(ends_in_graph(batch, kind), data[kind].edge_index[:, batch[kind].e_id])
        assert_close(batch[kind].edge_attr, data[kind].edge_attr[batch[kind].e_id])


@pytest.mark.parametrize("disjoint", [False, True])
def test_each_relation_has_its_own_fan_outs(disjoint):
    data, fan_outs = typed_graph(), {AA: [2, 1], AB: [3, 3], BA: [-1, 0], CB: [1, 1]}
    for batch in fp.NeighborLoader(data, fan_outs, "a", batch_size=16, disjoint=disjoint):
        assert_is_subgraph(batch, data)
        assert_close(batch["a"].n_id[: batch["a"].batch_size], batch["a"].input_id)
        for kind, per_hop in fan_outs.items():
            targets = batch[kind[2]]
            limits = torch.tensor([*per_hop, 0]) % 1000
            limits = limits.repeat_interleave(torch.tensor(targets.num_sampled_nodes))
            degrees = data[kind].edge_index[1].bincount(minlength=SIZES[kind[2]])[targets.n_id]
            found = batch[kind].edge_index[1].bincount(minlength=targets.num_nodes)
            assert_close(found, degrees.minimum(limits))
            assert sum(batch[kind].num_sampled_edges) == batch[kind].num_edges


def test_relations_with_the_same_edges_draw_uniformly_and_apart():
    data, pairs = HeteroData(), torch.cartesian_prod(torch.arange(4), torch.arange(4000))
    data["leaf"].num_nodes, data["centre"].num_nodes = 4, 4000
    kinds = [("leaf", name, "centre") for name in "pq"]
    for kind in kinds:
        data[kind].edge_index = pairs.T
    (batch,) = fp.NeighborLoader(data, [1], "centre", batch_size=4000)
    first, second = (ends_in_graph(batch, kind)[0] for kind in kinds)
    assert scipy.stats.chisquare((4 * first + second).bincount(minlength=16)).pvalue > 1e-3


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("kind", [AA, AB])
def test_with_all_neighbours_the_links_get_the_whole_graphs_scores(kind, disjoint):
    data = typed_graph()
    data["a", "to", "c"].edge_index = edges(40, 9, 20)
    model = pyg.to_hetero(pyg.GraphSAGE(3, 4, 2), data.metadata())
    whole = model(data.x_dict, data.edge_index_dict)
    fp.fuse(model, force=True)
    for batch in fp.LinkNeighborLoader(data, [-1, -1], kind, batch_size=64, disjoint=disjoint):
        z, links = model(batch.x_dict, batch.edge_index_dict), batch[kind].edge_label_index
        wanted = data[kind].edge_index[:, batch[kind].input_id]
        for end, found, own in zip(kind[::2], links, wanted, strict=True):
            assert_close(z[end][found], whole[end][own])


def test_binary_and_triplet_negatives():
    data = typed_graph()
    binary = NegativeSampling("binary", 2)
    (batch,) = fp.LinkNeighborLoader(data, [2], AB, neg_sampling=binary, batch_size=200)
    assert_is_subgraph(batch, data)
    assert batch[AB].edge_label.tolist() == [1] * 110 + [0] * 220
    assert_close(ends_in_graph(batch, AB, "edge_label_index")[:, :110], data[AB].edge_index)
    whole = Data(data["a"].x, data[AA].edge_index)
    triplet = NegativeSampling("triplet", 3)
    (batch,) = fp.LinkNeighborLoader(whole, [2], neg_sampling=triplet, batch_size=200)
    assert_close(batch.n_id[torch.stack([batch.src_index, batch.dst_pos_index])], whole.edge_index)
    assert batch.dst_neg_index.shape == (150, 3)


@pytest.mark.parametrize("negatives", [None, "binary", "triplet"])
@pytest.mark.parametrize("name", ["born", "when"])
def test_no_edge_comes_from_after_its_seed(name, negatives):
    data, deadlines = typed_graph(), torch.randint(50, (110,))
    options = {"edge_label_time": deadlines, "time_attr": name, "neg_sampling": negatives}
    (batch,) = fp.LinkNeighborLoader(data, [3, 3], AB, batch_size=110, **options)
    assert_is_subgraph(batch, data)
    for kind in KINDS:
        sources, targets = batch[kind].edge_index
        times = batch[kind].when if name == "when" else batch[kind[0]].born[sources]
        assert len(times)
        assert (times <= deadlines[batch[kind[2]].batch[targets]]).all()
        assert_close(batch[kind[0]].batch[sources], batch[kind[2]].batch[targets])


def test_an_induced_subgraph_has_every_edge_between_its_vertices():
    data = typed_graph()
    loader = fp.NeighborLoader(data, [1, 1], ("b", [3, 4]), batch_size=2, subgraph_type="induced")
    (batch,) = loader
    assert_is_subgraph(batch, data)
    wanted = data.subgraph(batch.n_id_dict)
    assert [batch[kind].num_edges for kind in KINDS] == [wanted[kind].num_edges for kind in KINDS]


@pytest.mark.skipif(not torch_geometric.typing.WITH_PYG_LIB, reason="needs pyg-lib")
@pytest.mark.parametrize("time_attr", [None, "born", "when"])
@pytest.mark.parametrize("kind", [AA, AB])
def test_the_batches_hold_what_pyg_libs_hold(kind, time_attr):
    data = typed_graph()
    times = time_attr and torch.randint(50, (data[kind].num_edges,))
    options = {"time_attr": time_attr, "edge_label_time": times, "batch_size": 7}
    ours, theirs = (
        library.LinkNeighborLoader(data, [-1, -1], kind, **options)([3, 1, 4, 1, 5])
        for library in (fp, torch_geometric.loader)
    )
    for mine, other in zip(ours.stores, theirs.stores, strict=True):
        assert set(mine.keys()) == set(other.keys())
        for name, value in other.items():
            if name in ("n_id", "e_id", "batch", "edge_label_index"):
                assert_close(mine[name].sort().values, value.sort().values)
            elif name.startswith("num_sampled"):
                assert mine[name] == value


@pytest.mark.parametrize(
    ("links", "error", "message"),
    [
        (None, TypeError, "edge_label_index is a NoneType"),
        ((AB, torch.tensor([[0], [25]])), ValueError, "edge_label_index has target 25"),
        ((AB, torch.tensor([[0.5], [1]])), TypeError, "edge_label_index has dtype"),
        ((AB, torch.zeros(5, 2).long()), ValueError, "edge_label_index has shape"),
    ],
)
def test_bad_links_are_refused(links, error, message):
    with pytest.raises(error, match=message):
        fp.LinkNeighborLoader(typed_graph(), [2], links)


@pytest.mark.parametrize("seeds", [None, "d", torch.arange(2), ("c", [9])])
def test_seeds_need_their_type(seeds):
    with pytest.raises(ValueError, match="input_nodes"):
        fp.NeighborLoader(typed_graph(), [2], seeds)


def test_the_recommender_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recommender.py"))
    assert example["run"](example["generated"](), epochs=6)[0] > 0.75
