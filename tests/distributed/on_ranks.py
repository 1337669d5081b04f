"""Checks that every rank of a real process group makes. test_ranks.py starts the ranks."""

import contextlib
import datetime
import math  # noqa: F401  (for the expressions)
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyg_layers
import pytest
import scipy.sparse as sp
import torch
import torch.distributed as dist
import torch_geometric.nn as pyg_nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.utils import add_self_loops, degree, softmax, sort_edge_index

import fusedmm as fm
import fusedmm.distributed as fd
import fusedmm.pyg
import fusedmm.torch as ft

NODES = 41
FUSED = (
    "APPNP",
    "ARMAConv",
    "ChebConv",
    "EdgeConv",
    "GATConv",
    "GCNConv",
    "GENConv",
    "GraphConv",
    "FastRGCNConv",
    "PDNConv",
    "RGCNConv",
    "SAGEConv",
    "SGConv",
    "TransformerConv",
    "HEATConv",
)


def edge_index():
    """Directed and unsorted, with loops, duplicates and empty rows."""
    ends = torch.randint(NODES - 3, (2, 300), generator=torch.Generator().manual_seed(0))
    return torch.cat([ends, ends[:, :5], torch.tensor([[3, NODES - 1], [3, 7]])], dim=1)


def owner_choices():
    """Scattered; and with ranks that have no vertices, so that the last has no remote rows."""
    ranks = dist.get_world_size()
    return np.random.default_rng(0).integers(ranks, size=NODES), np.full(NODES, ranks - 1)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compare(name, G, whole, function, operands, parameters=()):
    """`function` gets the graph and the operands. Those of 41 rows are the vertices'."""

    def own(tensor):
        return tensor[G.vertices if len(tensor) == NODES else G.edges]

    wanted = function(whole, *operands)
    seeds = torch.randn(wanted.shape, dtype=wanted.dtype)
    parts = [own(each).detach().requires_grad_(each.requires_grad) for each in operands]
    found = function(G, *parts)
    assert_close(found, own(wanted), msg=lambda text: f"{name}: {text}")
    trained = [each for each in operands if each.requires_grad]
    options = {"allow_unused": True, "materialize_grads": True}
    all_wanted = torch.autograd.grad(wanted, [*trained, *parameters], seeds, **options)
    leaves = [each for each in parts if each.requires_grad] + list(parameters)
    for k, gradient in enumerate(torch.autograd.grad(found, leaves, own(seeds), **options)):
        if k >= len(trained):
            dist.all_reduce(gradient := gradient.contiguous())
        expected = own(all_wanted[k]) if k < len(trained) else all_wanted[k]
        assert_close(gradient, expected, msg=lambda text, k=k: f"{name}, gradient {k}: {text}")


def kernels(folder):
    ends = edge_index()
    count = ends.shape[1]
    P = ft.from_edge_index(ends).with_values(np.random.default_rng(0).normal(size=count))
    x, y, heads, values = random(NODES, 5), random(NODES, 5), random(NODES, 2, 3), random(count)
    W, att = random(5, 4), random(2, 3)
    calls = {
        "sum": (ft.spmm, [x]),
        "vector": (ft.spmm, [random(NODES)]),
        "mean": (lambda A, X: ft.spmm(A, X, reduce="mean", weighted=False, empty=7), [heads]),
        "max": (lambda A, X: ft.spmm(A, X, reduce="max"), [x]),
        "values": (lambda A, X, w: ft.spmm(A, X, values=w), [x, values]),
        "edge_dot": (ft.edge_dot, [x, y]),
        "sigmoid": (lambda A, X, Y: ft.fusedmm(A, X, Y, "sigmoid"), [x, y]),
        "softmax": (ft.edge_softmax, [values]),
        "attention": (lambda A, Q, b: ft.attention(A, Q, Q * 2, Q + 1, bias=b), [heads, values]),
        "GATv2": (lambda A, Q: ft.additive_attention(A, Q, Q, Q, att=att), [heads], [att]),
        "aggregate": (
            lambda A, X, w: ft.aggregate(
                A, lambda x, y, w: (x - y) @ W * w, fm.rows(X), fm.cols(X), fm.edges(w)
            ),
            [x, values],
            [W],
        ),
        "twice": (
            lambda A, X: torch.autograd.grad(ft.spmm(A, X).pow(3).sum(), X, create_graph=True)[0],
            [x],
        ),
    }
    for owners in (*owner_choices(), None):
        G = fd.distribute(P, owners)
        assert f"{len(G.vertices)} vertices and {len(G.edges)} edges" in G.explain()
        for name, call in calls.items():
            compare(name, G, P, *call)
    found, wanted = (
        torch.func.grad(lambda X, A=A: ft.spmm(A, X).square().sum())(X)
        for A, X in ((G, x.detach()[G.vertices]), (P, x.detach()))
    )
    assert_close(found, wanted[G.vertices])
    dist.all_reduce(owned := torch.tensor(len(fd.distribute(ends, num_nodes=50).vertices)))
    assert owned == 50
    half = x.detach().bfloat16()
    assert torch.equal(ft.spmm(G, half[G.vertices]), ft.spmm(P, half)[G.vertices])
    with pytest.raises(ValueError, match=r"X has shape \(50, 5\); expected a row for each"):
        ft.spmm(G, random(50, 5))


class Tutorial(pyg_nn.MessagePassing):
    """A GCN as people write their own, with the degrees of both ends."""

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
        row, col = edge_index
        outward, inward = (degree(end, x.size(0), x.dtype).rsqrt() for end in (row, col))
        return self.propagate(edge_index, x=x, norm=outward[row] * inward[col])

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class Sorting(Tutorial):
    def forward(self, x, edge_index):
        return super().forward(x, sort_edge_index(edge_index, num_nodes=len(x)))


class Updating(pyg_nn.MessagePassing):
    def forward(self, x, edge_index, weights):
        weights = weights.detach()
        return self.propagate(edge_index, x=x, weights=(weights - weights.min()) / weights.max())

    def message(self, x_j, weights):
        return weights.view(-1, 1) * x_j

    def update(self, sums, x):
        return sums * x


class WithItself(pyg_nn.MessagePassing):
    """It rebuilds its edges, and its sets are longer than their rows."""

    def __init__(self):
        super().__init__(pyg_nn.SetTransformerAggregation(8), node_dim=0)

    def forward(self, x, edge_index):
        row, col = edge_index
        row, col = edge_index = torch.cat([row[None], col.view_as(row)[None]])
        return self.propagate(edge_index, x=x, own=x)

    def aggregate(self, inputs, index, own):
        index, order = torch.cat([index, torch.arange(len(own))]).sort(stable=True)
        return self.aggr_module(torch.cat([inputs, own])[order], index, dim_size=len(own))


class DegreeInMessage(pyg_nn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j, edge_index, size):
        row, _ = edge_index
        return x_j / degree(row, size[0])[row].view(-1, 1)


class SoftmaxBySource(pyg_nn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j, edge_index_j, size_j):
        return softmax(x_j, edge_index_j, num_nodes=size_j)


class PassingSources(pyg_nn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, row=edge_index[0])

    def message(self, x_j, row):
        return x_j * row.view(-1, 1)


class Counting(Tutorial):
    def forward(self, x, edge_index):
        _, places, counts = edge_index[0].unique(return_inverse=True, return_counts=True)
        return self.propagate(edge_index, x=x, norm=1 / counts[places])


def layers(folder):
    ends, nn = edge_index(), fusedmm.pyg
    given = pyg_layers.Inputs(ends, NODES, 8, torch.float64)
    weights = torch.rand(ends.shape[1], dtype=torch.float64, requires_grad=True)
    cases = {
        "GCN": (nn.GCNConv(8, 4), "x edges"),
        "GCN, weighted": (nn.GCNConv(8, 4, improved=True), "x edges weights"),
        "SAGE": (nn.SAGEConv(8, 4), "x edges"),
        "GIN": (nn.GINConv(pyg_nn.MLP([8, 5, 4])), "x edges"),
        "GAT": (nn.GATConv(8, 3, heads=2), "x edges"),
        "GAT, edge features": (nn.GATConv(8, 3, edge_dim=8), "x edges features"),
        "GATv2": (nn.GATv2Conv(8, 3, heads=2), "x edges"),
        "Transformer": (nn.TransformerConv(8, 3, heads=2), "x edges"),
        "a layer of one's own": (nn.fuse(Tutorial()), "x edges"),
        "an update that reads x": (nn.fuse(Updating()), "x edges weights"),
        "PyG's GCN, weighted": (nn.fuse(pyg_nn.GCNConv(8, 4)), "x edges weights"),
    }
    for name in FUSED:
        build, names = pyg_layers.LAYERS[name]
        cases[f"fused {name}"] = nn.fuse(build(8)), names
    given.weights = weights
    for owners in owner_choices():
        G = fd.distribute(ends, owners)
        for name, (layer, names) in cases.items():
            nn.fuse(layer, force=True)
            place = names.split().index("edges")
            operands = [getattr(given, each) for each in names.split() if each != "edges"]

            def call(graph, *tensors, layer=layer, place=place):
                return layer(*tensors[:place], graph, *tensors[place:])

            compare(name, G, ends, call, operands, list(layer.double().parameters()))
    G = fd.distribute(ends, owner_choices()[0])
    against = pyg_nn.GraphConv(8, 4, flow="target_to_source").double()
    for layer in (
        Sorting(),
        Counting(),
        DegreeInMessage(),
        SoftmaxBySource(),
        PassingSources(),
        against,
    ):
        with pytest.raises(ValueError, match=r"across ranks|source to target"):
            nn.fuse(layer)(given.x[G.vertices], G)
    layer = nn.GATConv(8, 3, add_self_loops=False).double()
    _, (returned, _) = layer(given.x[G.vertices], G, return_attention_weights=True)
    assert torch.equal(returned, ends[:, G.edges])

    layer = nn.fuse(WithItself()).double()
    compare("sets", G, ends, lambda A, x: layer(x, A), [given.x], list(layer.parameters()))
    by_target = sort_edge_index(ends, sort_by_row=False)
    layer, G = nn.SAGEConv(8, 4, "lstm").double(), fd.distribute(by_target, owner_choices()[0])
    compare("LSTM", G, by_target, lambda A, x: layer(x, A), [given.x], list(layer.parameters()))

    # Only one rank's edges have a weight other than 1.
    P = ft.from_edge_index(ends).with_values(np.append(3.0, np.ones(ends.shape[1] - 1)))
    layer = nn.GCNConv(8, 4, improved=True).double()
    compare("values", fd.distribute(P, owner_choices()[0]), P, lambda A, x: layer(x, A), [given.x])


def norms(folder):
    def call(graph, x, *batch):
        with contextlib.nullcontext() if graph is ends else graph.whole_batches():
            return norm(x, *batch)

    ends, x, batch = edge_index(), random(NODES, 4), torch.arange(NODES) * 3 // NODES
    one_alone = np.where(np.arange(NODES) == 3, 0, dist.get_world_size() - 1)
    for owners in (*owner_choices(), one_alone):
        G = fd.distribute(ends, owners)
        by_graph = [
            pyg_nn.LayerNorm(4),
            pyg_nn.LayerNorm(4, mode="node"),
            pyg_nn.GraphNorm(4),
            pyg_nn.InstanceNorm(4, affine=True),
            pyg_nn.PairNorm(),
            pyg_nn.GraphSizeNorm(),
            pyg_nn.MeanSubtractionNorm(),
        ]
        for norm in (*by_graph, pyg_nn.BatchNorm(4, allow_single_element=True)):
            compare(norm, G, ends, call, [x], list(norm.double().parameters()))
        assert norm.allow_single_element
        for norm in by_graph[:-1]:
            compare(f"{norm}, by graph", G, ends, call, [x, batch], list(norm.parameters()))

    norm, own = torch.nn.BatchNorm1d(4).double(), x.detach()[G.vertices].requires_grad_()
    norm_of_all = norm(x)
    with G.whole_batches(), pytest.raises(ValueError, match="within the checkpointed function"):
        checkpoint(norm, own, use_reentrant=True)
    with G.whole_batches():
        assert_close(torch.compile(norm, backend="eager")(own), norm_of_all[G.vertices])
    checkpoint(call, G, own, use_reentrant=True).pow(3).sum().backward()
    assert_close(own.grad, torch.autograd.grad(norm_of_all.pow(3).sum(), x)[0][G.vertices])


class Spelled(pyg_nn.MessagePassing):
    """A layer with an expression in its forward, before or after the step, or in its message."""

    def __init__(self, place, expression):
        super().__init__()
        self.place, self.expression = place, expression
        self.table, self.rnn = torch.nn.Embedding(NODES, 4), torch.nn.GRU(4, 4)
        self.attention = torch.nn.MultiheadAttention(4, 1)

    def at(self, place, x, **others):
        names = globals() | vars(self)["_modules"] | others | {"x": x, "F": torch.nn.functional}
        return eval(self.expression, names) if place == self.place else x

    def forward(self, x, edge_index):
        x = self.at("before", x, edge_index=edge_index)
        return self.at("after", self.propagate(edge_index, x=x), edge_index=edge_index)

    def message(self, x_j, edge_index_i, size_i):
        return self.at("message", x_j, index=edge_index_i, size_i=size_i)


class Between(Spelled):
    """A model with an expression between its layers."""

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)


class Model(torch.nn.Module):
    def __init__(self, expression):
        super().__init__()
        self.conv, self.other = fusedmm.pyg.GCNConv(4, 4), Between("model", expression)

    def forward(self, x, graph):
        return self.other(self.other.at("model", self.conv(x, graph).relu(), G=graph), graph)


ACROSS = """
    x - x.mean(0); x * x.sum(); x / x.abs().max(); x.softmax(dim=0); F.normalize(x, dim=0)
    x.cumsum(0); x.flip(0); x.roll(1); x.sort(0).values; x / x.norm(); x - x.T.mean(-1); x - x[0]
    x @ (x.T @ x); x * torch.einsum("nf,ng->fg", x, x).trace(); (x[:, None] - x[None]).sum(1)
    x / x.size(0); x / x.shape[0]; x * (1.0 / len(x)); x / math.sqrt(x.size(0)); x / x.numel()
    x - x.view(-1, 2, 2).amax((0, 1)).repeat(2); x * (x > 0).sum(); x / x.sum().item()
    F.layer_norm(x, x.shape); rnn(x)[0]; attention(x, x, x)[0]; torch.cdist(x, x) @ x
    x + pyg_nn.global_mean_pool(x, None); x - torch.from_numpy(x.detach().numpy().mean(0))
    x + pyg_nn.global_add_pool(x, (x[:, 0] > 0).long()).sum(0); x - torch.cat([x, x], 1).var(0)[:4]
    torch.einsum("nd,md,me->ne", x, x, x); x - torch.vmap(torch.sin)(x).mean(0)
"""
ACROSS_IN = {
    "model": "x + table(torch.arange(len(x))); x + table.weight[: x.size(0)]",
    "before": "x / edge_index.size(1); x + table(torch.arange(x.size(0))); x * edge_index.max()",
    "message": "x + table(index); x * index[:, None]; x + table.weight[index]; x / size_i",
}
APART = """
    x - x.mean(1, keepdim=True); x.softmax(-1); F.normalize(x); F.layer_norm(x, (4,)); x.T.T * 2
    x.view(-1, 2, 2).flip(1).flatten(1); x.view(x.size(0), 2, 2).sum(1).repeat(1, 2) / x.size(1)
    x @ table.weight[:4]; (table.weight[:4] @ x.T).T; torch.stack([x, x]).mean(0)
    torch.distributions.Normal(x, 1.0).mean; x.index_fill(0, (x[:, 0] > 0).nonzero()[:, 0], 0)
    x[:, [1, 0, 2, 3]]; torch.zeros(len(x), 4) + x
    F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]
    torch.cat([x[:, :2], x.new_ones(x.size(0), 2)], 1); x * table.weight.sum(); x * (x > 0).float()
    rnn(x[None])[0][0]
    torch.einsum("nf,fg->ng", x, table.weight[:4]); x.unsqueeze(0).sum(0); x[..., None].sum(-1)
"""


def expressions(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


def sums(folder):
    """Work that would see one rank raises on every rank, and other work gives one process's."""
    ends, x = edge_index(), random(NODES, 4)
    G = fd.distribute(ends, owner_choices()[0])

    def built(place, expression):
        module = Model(expression) if place == "model" else Spelled(place, expression)
        return fusedmm.pyg.fuse(module.double(), force=True)

    for place in ("before", "after", "message", "model"):
        for expression in expressions(APART):
            module = built(place, expression)
            compare(f"{place}: {expression}", G, ends, lambda A, x, m=module: m(x, A), [x])
        for expression in expressions(ACROSS + ACROSS_IN.get(place, "")):
            print(place, expression, file=sys.stderr)  # for the report of a failure
            with pytest.raises(ValueError, match="across ranks"):
                built(place, expression)(x[G.vertices], G)

    # The ranks have as many vertices each, so no number differs between them.
    even = fd.distribute(ends, np.arange(NODES + 1) % 2)
    for expression in (
        "x / x.size(0)",
        "x / len(x)",
        "x * math.log(x.size(0))",
        "1.0 / len(x) * x",
    ):
        with pytest.raises(ValueError, match="length of a tensor"):
            built("model", expression)(random(NODES // 2 + 1, 4), even)
    keeping = built("model", "x - KEPT.mean(0)")
    globals()["KEPT"] = x.detach()[G.vertices]
    with pytest.raises(ValueError, match="across ranks"):
        keeping(x[G.vertices], G)

    def locally(x):
        with G.local():
            return x - x.sum(0) / x.size(0)

    globals()["locally"] = locally
    assert built("model", "locally(x)")(x[G.vertices], G).shape == (len(G.vertices), 4)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = fusedmm.pyg.GCNConv(4, 4), torch.nn.BatchNorm1d(4)

    def encode(self, x, graph):
        return self.norm(self.conv(x, graph))

    def forward(self, data):
        return self.encode(data.x, data.edge_index)


def models(folder):
    ends, x = edge_index(), random(NODES, 4)
    for owners in owner_choices():
        G = fd.distribute(ends, owners)
        for norm in ("batch_norm", "layer_norm", "graph_norm", "instance_norm", "pair_norm"):
            model = fusedmm.pyg.fuse(pyg_nn.GCN(4, 6, 3, norm=norm, jk="lstm").double())
            model = pickle.loads(pickle.dumps(model))
            compare(norm, G, ends, lambda A, x, m=model: m(x, A), [x], list(model.parameters()))
    G, model = fd.distribute(ends, owner_choices()[0]), fusedmm.pyg.fuse(Encoder().double())
    compare("Data", G, ends, lambda A, x: model(Data(x, A)), [x])
    compare("namespace", G, ends, lambda A, x: model(SimpleNamespace(x=x, edge_index=A)), [x])
    compare("another method", G, ends, lambda A, x: model.encode(x, A), [x])
    with pytest.raises(ValueError, match="the norms of Encoder would see only this rank"):
        Encoder().double().encode(x[G.vertices], G)
    compare("whole", G, ends, lambda A, x: checkpoint(model, Data(x, A), use_reentrant=False), [x])


class Dropping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.table = pyg_nn.SimpleConv(), torch.nn.Embedding(200, 4)

    def forward(self, x, graph):
        self.drawn = torch.rand(())
        self.own = [torch.nn.functional.dropout(self.table.weight), torch.rand(len(x), 1)]
        dropped = checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)
        return self.conv(dropped, graph)


def dropout(folder):
    """Each rank has the same loops, features and seed, and must drop other elements."""

    def on_all_ranks(tensor):
        gathered = [torch.empty_like(tensor) for _ in range(2)]
        dist.all_gather(gathered, tensor.detach().contiguous())
        return gathered

    G = fd.distribute(torch.arange(400).repeat(2, 1), np.arange(400) % 2)
    x, model = torch.ones(200, 4, requires_grad=True), fusedmm.pyg.fuse(Dropping())
    layers = [kind.GATConv(4, 4, dropout=0.5) for kind in (fusedmm.pyg, pyg_nn)]
    calls = [lambda layer=layer: fusedmm.pyg.fuse(layer, force=True)(x, G) for layer in layers]
    calls += [lambda: model(x, G), lambda: ft.attention(G, x, x, x, dropout=0.5)]
    calls += [lambda: ft.aggregate(G, torch.nn.functional.dropout, fm.cols(x))]
    for call in calls:
        torch.manual_seed(0)
        out = call()
        assert not torch.equal(*on_all_ranks(out))
        assert torch.equal(*on_all_ranks(torch.rand(3)))  # their generators stay in step
        torch.manual_seed(0)
        assert torch.equal(out, call())
    out = model(x, G)
    assert torch.equal(*on_all_ranks(model.drawn))
    assert not any(torch.equal(*on_all_ranks(each)) for each in model.own)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


def training(folder):
    def losses(model, graph, rows, scale):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for _ in range(4):
            optimizer.zero_grad()
            loss = (model(x[rows], graph) - y[rows]).square().sum() / NODES
            (loss * scale).backward()
            optimizer.step()
            yield loss.detach()

    def new_model():
        torch.manual_seed(1)
        first, second = fusedmm.pyg.GATConv(6, 4, heads=2), fusedmm.pyg.GCNConv(8, 2)
        return pyg_nn.Sequential("x, g", [(first, "x, g -> x"), (second, "x, g -> x")]).double()

    x, y, G = (
        random(NODES, 6).detach(),
        random(NODES, 2).detach(),
        fd.distribute(edge_index(), num_nodes=NODES),
    )
    shared = torch.nn.parallel.DistributedDataParallel(new_model())
    found = torch.stack(list(losses(shared, G, G.vertices, dist.get_world_size())))
    dist.all_reduce(found)
    assert_close(found, torch.stack(list(losses(new_model(), edge_index(), slice(None), 1))))


def shards(folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    A = sp.random(NODES, NODES, 0.2, "csc", random_state=0)

    def on_first(work):
        dist.barrier()
        if rank == 0:
            work()
        dist.barrier()

    on_first(lambda: fd.save_shards(A.T, folder / "g", ranks + 1))
    with pytest.raises(
        ValueError, match=f"shards for {ranks + 1} ranks; expected them for {ranks}"
    ):
        fd.load_shard(folder / "g")
    dist.barrier()
    fd.save_shards(A, folder / "g", ranks)
    compare("shards", fd.load_shard(folder / "g"), A, ft.spmm, [random(NODES, 3)])
    dist.barrier()
    files = sorted((folder / "g").glob("*.npz"))
    assert len(files) == ranks
    on_first(lambda: files[-1].write_bytes(files[-1].read_bytes()[:-100]))
    with pytest.raises(ValueError, match=f"on rank {ranks - 1}: .* is truncated"):
        fd.load_shard(folder / "g")
    on_first(files[-1].unlink)
    with pytest.raises(FileNotFoundError, match=f"on rank {ranks - 1}: .*{files[-1].name}"):
        fd.load_shard(folder / "g")


def stored(folder):
    G = fd.load_shard(Path(__file__).parent.parent / "stored" / "shards-1")
    A = sp.csr_array(np.arange(25.0).reshape(5, 5) % 3)
    x = torch.arange(5.0, dtype=torch.float64)
    assert ft.spmm(G, x[G.vertices]).tolist() == (A @ x.numpy())[G.vertices].tolist()


def headers(folder):
    """Under a backend for GPUs alone, the headers go through a group of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
        patch.setattr(fd._halo, "carrier_for", lambda device, backends: device)
        G, other = (fd.distribute(edge_index(), owner_choices()[0]) for _ in range(2))
        assert G._halo._header_group is other._halo._header_group is not dist.group.WORLD
        with pytest.raises(ValueError, match="expected the same on every rank"):
            ft.spmm(G, random(len(G.vertices), 2 + dist.get_rank()))
        assert ft.spmm(G, random(len(G.vertices), 2)).shape == (len(G.vertices), 2)


def faults(folder):
    rank, ends = dist.get_rank(), edge_index()
    with pytest.raises(ValueError, match="ranks 0 and 1 were given different graphs"):
        fd.distribute(ends.flip(0) if rank else ends, num_nodes=NODES)
    with pytest.raises(ValueError, match="expected num_nodes or owners"):
        fd.distribute(ends)
    with pytest.raises(ValueError, match="different owners"):
        fd.distribute(ends, np.full(NODES, rank))
    with pytest.raises(ValueError, match="on rank 1: owners holds 9"):
        fd.distribute(ends, np.full(NODES, 9 * rank))
    G = fd.distribute(ends, owner_choices()[0])
    with pytest.raises(ValueError, match=r"shape \(3,\).*expected the same on every rank"):
        ft.spmm(G, random(len(G.vertices), 2 + rank))
    with pytest.raises(ValueError, match="float32"):
        ft.spmm(
            G, random(len(G.vertices)).to(torch.float32 if rank else torch.float64), reduce="max"
        )
    with pytest.raises(ValueError, match="need a gradient"):
        ft.spmm(G, torch.ones(len(G.vertices), requires_grad=rank == 0))
    results = [ft.spmm(G, random(len(G.vertices))) for _ in range(2)]
    with pytest.raises(ValueError, match="the gradient of exchange 4"):
        results[rank].sum().backward()
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="one of them has died"):
        ft.spmm(G, random(len(G.vertices), 2))
    os._exit(0)


def on_rank(rank, ranks, folder, check):
    """Join a new process group, and run the function of this module that `check` names."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, ranks, rank)
    torch.manual_seed(0)
    globals()[check](folder)
    dist.barrier()  # and no destroy_process_group, in which PyTorch 2.6 can deadlock
