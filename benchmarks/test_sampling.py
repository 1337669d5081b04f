"""The loaders and `negative_sampling` beside PyG's, alone and in the jobs that they serve."""

import copy
import functools
import itertools

import pytest
import suite

pytest.importorskip("torch_geometric")

import layers
import recommender
import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric.data import Data, HeteroData

import fusedmm.pyg

needs_pyg_lib = pytest.mark.skipif(
    not torch_geometric.typing.WITH_PYG_LIB, reason="PyG's loaders need pyg-lib"
)
TURN = 10  # batches


def endless(loader):
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return lambda: itertools.islice(batches, TURN)


def five_relations():
    """Generate papers, authors and topics, each edge with a time and skewed ends."""
    torch.manual_seed(0)
    data = HeteroData()
    for kind, count in {"paper": 400_000, "author": 600_000, "topic": 30_000}.items():
        data[kind].num_nodes = count

    def ends(kind, count):
        nodes = data[kind].num_nodes
        return torch.randperm(nodes)[(torch.rand(count, dtype=torch.float64) ** 2 * nodes).long()]

    for source, name, target, count in (
        ("paper", "cites", "paper", 3_000_000),
        ("author", "writes", "paper", 2_000_000),
        ("topic", "covers", "paper", 2_000_000),
    ):
        store = data[source, name, target]
        store.edge_index = torch.stack([ends(source, count), ends(target, count)])
        store.time = torch.randint(1000, (count,))
        if source != target:
            mirror = data[target, f"rev_{name}", source]
            mirror.edge_index, mirror.time = store.edge_index.flip(0), store.time
    return data


@functools.cache
def typed_graph(name):
    if name == "five relations":
        return five_relations(), ("author", "writes", "paper")
    return recommender.split(suite.graph(name))[1], recommender.CHOSE


@needs_pyg_lib
@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        *itertools.product(["amazon-book", "five relations"], ["vertices", "edges"]),
        ("five relations", "vertices, by time"),
    ],
)
def test_typed_sampling(race, name, seeds):
    data, kind = typed_graph(name)

    def turn_of(library):
        options = {"batch_size": 1024, "shuffle": True}
        if "time" in seeds:
            times = torch.randint(1000, (data[kind[0]].num_nodes,))
            options |= {"time_attr": "time", "input_time": times}
        if seeds == "edges":
            loader = library.LinkNeighborLoader(
                data, [15, 10], kind, neg_sampling="binary", **options
            )
        else:
            loader = library.NeighborLoader(data, [15, 10], kind[0], **options)
        batches = endless(loader)
        return lambda: sum(1 for _ in batches())

    peers = {"PyG": turn_of(torch_geometric.loader)}
    race("sampling", f"{name}, from {seeds}", turn_of(fusedmm.pyg), peers, turns=9)


@needs_pyg_lib
@pytest.mark.parametrize("work", ["sampling", "training"])
def test_a_sampled_epoch(race, work):
    """A turn is the next twentieth of an epoch, in batches of 1,024 seeds."""
    nodes = suite.graph("sparse-social").shape[0]
    edge_index = layers.edge_index_of("sparse-social")
    data = Data(torch.randn(nodes, 64), edge_index, y=torch.randint(16, (nodes,)))
    model = torch_geometric.nn.GraphSAGE(64, 64, 2, 16)

    def turn_of(library, model):
        loader = library.NeighborLoader(data, [15, 10], batch_size=1024, shuffle=True)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        optimizer = torch.optim.Adam(model.parameters())

        def turn():
            for batch in itertools.islice(batches, len(loader) // 20):
                if work == "training":
                    optimizer.zero_grad()
                    out = model(batch.x, batch.edge_index)[: batch.batch_size]
                    F.cross_entropy(out, batch.y[: batch.batch_size]).backward()
                    optimizer.step()

        return turn

    ours = turn_of(fusedmm.pyg, fusedmm.pyg.fuse(copy.deepcopy(model)))
    race("sampled epoch", work, ours, {"PyG": turn_of(torch_geometric.loader, model)})


@needs_pyg_lib
def test_the_recommender(race):
    data = recommender.split(suite.graph("amazon-book"))[0]

    def turn_of(library, model):
        batches = endless(recommender.loader_of(library, data, neg_sampling="binary", shuffle=True))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        return lambda: recommender.train(model, optimizer, batches())

    ours = turn_of(fusedmm.pyg, fusedmm.pyg.fuse(recommender.Recommender(data)))
    peers = {"PyG": turn_of(torch_geometric.loader, recommender.Recommender(data))}
    race("sampling", "amazon-book, training the recommender", ours, peers)


@pytest.mark.parametrize("graph", ["the same", "a new"])
def test_negative_sampling(race, graph):
    edge_index, nodes = layers.edge_index_of("blogcatalog"), suite.graph("blogcatalog").shape[0]

    def call(function, method="sparse"):
        given = edge_index if graph == "the same" else edge_index.view(2, -1)
        return function(given, nodes, 300_000, method)

    theirs = functools.partial(call, torch_geometric.utils.negative_sampling)
    peers = {method: functools.partial(theirs, method) for method in ("sparse", "dense")}
    ours = functools.partial(call, fusedmm.pyg.negative_sampling)
    race("negatives", f"300,000 negatives, on {graph} ``edge_index``", ours, peers)


def test_a_graph_autoencoder(race):
    edge_index, nodes = layers.edge_index_of("blogcatalog"), suite.graph("blogcatalog").shape[0]
    links, x = edge_index[:, edge_index[0] < edge_index[1]].contiguous(), torch.randn(nodes, 64)

    def step_of(negative_sampling, backend=None):
        model = torch_geometric.nn.GAE(torch_geometric.nn.GCN(64, 64, 2, 32, cached=True))
        optimizer = torch.optim.Adam(model.parameters())

        def loss(negatives):
            return model.recon_loss(model.encode(x, edge_index), links, negatives)

        compiled = torch.compile(loss, backend=backend) if backend else loss

        def step():
            optimizer.zero_grad()
            compiled(negative_sampling(links, nodes)).backward()
            optimizer.step()

        step()
        return step

    theirs = torch_geometric.utils.negative_sampling
    peers = {"eager": step_of(theirs), "Inductor": step_of(theirs, "inductor")}
    ours = step_of(fusedmm.pyg.negative_sampling, "fusedmm")
    race("negatives", "a graph autoencoder's training step", ours, peers)
