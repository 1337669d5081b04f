"""Checks that every rank of a real process group makes. `python on_ranks.py RANKS FOLDER CHECK...`

The ranks are forked once PyTorch is imported, which is most of what starting one costs.
"""

import contextlib
import datetime
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pyg_layers
import pytest
import scipy.sparse as sp
import torch
import torch.distributed as dist
import torch_geometric.nn as pyg_nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import add_self_loops, degree, softmax, sort_edge_index

import fusedmm as fm
import fusedmm.distributed as fd
import fusedmm.pyg
import fusedmm.torch as ft
from fusedmm.pyg import _costs

NODES = 41
FUSED = (
    "APPNP", "ARMAConv", "ChebConv", "EdgeConv", "GATConv", "GCNConv", "GENConv", "GraphConv",
    "FastRGCNConv", "PDNConv", "RGCNConv", "SAGEConv", "SGConv", "TransformerConv",
)  # fmt: skip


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
    _costs.LEAST_EDGES, _costs.LEAST_VALUES = 2, dict.fromkeys(_costs.LEAST_VALUES, 0)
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
            place = names.split().index("edges")
            operands = [getattr(given, each) for each in names.split() if each != "edges"]

            def call(graph, *tensors, layer=layer, place=place):
                return layer(*tensors[:place], graph, *tensors[place:])

            compare(name, G, ends, call, operands, list(layer.double().parameters()))
    G = fd.distribute(ends, owner_choices()[0])
    against = pyg_nn.GraphConv(8, 4, flow="target_to_source").double()
    for layer in (
        Sorting(), Counting(), DegreeInMessage(), SoftmaxBySource(), PassingSources(), against
    ):  # fmt: skip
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
            pyg_nn.LayerNorm(4), pyg_nn.LayerNorm(4, mode="node"), pyg_nn.GraphNorm(4),
            pyg_nn.InstanceNorm(4, affine=True), pyg_nn.PairNorm(), pyg_nn.GraphSizeNorm(),
            pyg_nn.MeanSubtractionNorm(),
        ]  # fmt: skip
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

    x, y, G = random(NODES, 6).detach(), random(NODES, 2).detach(), fd.distribute(edge_index())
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


def faults(folder):
    rank, ends = dist.get_rank(), edge_index()
    with pytest.raises(ValueError, match="ranks 0 and 1 were given different graphs"):
        fd.distribute(ends.flip(0) if rank else ends)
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


def on_rank(rank, ranks, folder, checks):
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, ranks, rank)
    for check in checks:
        torch.manual_seed(0)
        globals()[check](folder)
    dist.barrier()  # and no destroy_process_group, in which PyTorch 2.6 can deadlock


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)  # of fork
    count, *rest = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    start = multiprocessing.get_context("fork").Process
    processes = [start(target=on_rank, args=(rank, count, *rest)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
