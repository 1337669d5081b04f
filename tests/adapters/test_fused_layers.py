"""PyG's own layers and models under `fuse`, against the same ones without it, in float64."""

import copy
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg
from fused_support import check, edges, fuse, leaf, outcome
from pyg_layers import LAYERS, OTHERS, Inputs, mlp
from torch.testing import assert_close
from torch_geometric import EdgeIndex

import fusedmm.pyg as fp
import fusedmm.torch as ft

PREBUILT = [
    "AGNNConv",
    "APPNP",
    "ARMAConv",
    "ChebConv",
    "GATConv",
    "GatedGraphConv",
    "GATv2Conv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "HANConv",
    "LGConv",
    "RGCNConv",
    "SAGEConv",
    "SGConv",
    "TAGConv",
    "TransformerConv",
]
DENSE = ["EdgeConv, training a batch norm", "EdgeConv, a hidden width of 1,024"]


def inputs(graph):
    found = Inputs(graph, 12, 8, torch.float64)
    found.features.requires_grad_()
    return found


@pytest.mark.parametrize("name", [*LAYERS, *DENSE])
def test_every_layer(name):
    check((LAYERS | OTHERS)[name][0](8), *inputs(edges()).of(name))


@pytest.mark.parametrize("count", [0, 1, 8])
@pytest.mark.parametrize("name", LAYERS)
def test_few_edges_or_none(name, count, interpreted):
    theirs, given = LAYERS[name][0](8).double(), inputs(edges(count=count)).of(name)
    ours = fuse(copy.deepcopy(theirs))
    try:
        wanted = outcome(theirs, *given)
    except (RuntimeError, ValueError, IndexError) as error:
        with pytest.raises(type(error)):
            outcome(ours, *given)
    else:
        assert_close(outcome(ours, *given), wanted, equal_nan=True)


def test_the_manual_lists_every_layer():
    table = (Path(__file__).parents[2] / "docs" / "layers.txt").read_text(encoding="utf-8")
    assert all(f'"{name}", "yes"' in table for name in LAYERS)
    assert all(f'"{name}", "{"yes" if name in DENSE else "no"}' in table for name in OTHERS)


@pytest.mark.parametrize("name", PREBUILT)
def test_the_common_layers_need_no_compiler(name, in_numpy):
    check(LAYERS[name][0](8), *inputs(edges()).of(name), reason=None)


def test_without_a_compiler_the_others_run_pygs_code(in_numpy):
    check(LAYERS["GINEConv"][0](8), *inputs(edges()).of("GINEConv"), reason="needs a C compiler")


BIPARTITE = {
    "SAGEConv": lambda: pyg.SAGEConv((8, 6), 4),
    "GraphConv": lambda: pyg.GraphConv((8, 6), 4, "max"),
    "GATConv": lambda: pyg.GATConv((8, 6), 4, 2, edge_dim=3, fill_value=0.5),
    "GATv2Conv": lambda: pyg.GATv2Conv((8, 6), 4, 2, edge_dim=3, add_self_loops=False),
    "TransformerConv": lambda: pyg.TransformerConv((8, 6), 4, 2, edge_dim=3, beta=True),
    "ResGatedGraphConv": lambda: pyg.ResGatedGraphConv((8, 6), 4, edge_dim=3),
    "CGConv": lambda: pyg.CGConv((8, 6), 3),
    "GMMConv": lambda: pyg.GMMConv((8, 6), 4, 3, 2, separate_gaussians=True),
    "GENConv": lambda: pyg.GENConv((8, 6), 4, edge_dim=3, aggr="powermean", learn_p=True),
    "NNConv": lambda: pyg.NNConv((8, 6), 4, mlp(3, 5, 32), "mean"),
}


@pytest.mark.parametrize(("sources", "targets"), [(5, 14), (14, 5)])
@pytest.mark.parametrize("name", BIPARTITE)
def test_two_vertex_sets(name, sources, targets, interpreted):
    features = [] if name in ("SAGEConv", "GraphConv") else [leaf(100, 3)]
    x = leaf(sources, 8), leaf(targets, 6)
    check(BIPARTITE[name](), x, edges(sources, targets), *features)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda aggr=aggr: pyg.SAGEConv(8, 4, aggr) for aggr in ("min", "var", "std", "softmax")),
        lambda: pyg.SAGEConv(8, 4, ["mean", "max", "sum", "std"]),
        lambda: pyg.SAGEConv(8, 4, pyg.aggr.SoftmaxAggregation(t=0.5, semi_grad=True)),
        lambda: pyg.SAGEConv(8, 4, pyg.aggr.VarAggregation(semi_grad=True)),
        lambda: pyg.GATConv(8, 4, 2, aggr="mean"),
        lambda: pyg.GATConv(8, 4, 2, aggr="max"),
        lambda: pyg.GATConv(8, 4, flow="target_to_source"),
        lambda: pyg.GATv2Conv(8, 1, 3, share_weights=True, negative_slope=0.0),
        lambda: pyg.GCNConv(8, 4, cached=True, flow="target_to_source"),
        lambda: pyg.GCNConv(8, 4, decomposed_layers=2),
        lambda: pyg.ARMAConv(8, 4, num_stacks=3, num_layers=2),
        lambda: pyg.EdgeConv(mlp(16, 4)),
        lambda: pyg.EdgeConv(pyg.MLP([16, 6, 4], act="gelu", norm="layer_norm"), "mean").eval(),
        lambda: pyg.EdgeConv(pyg.MLP([16, 6, 4], dropout=0.5), "add").eval(),
        lambda: pyg.EGConv(8, 8, ["symnorm", "max", "std"]),
        lambda: pyg.GeneralConv(8, 4, attention=True, attention_type="dot_product", heads=2),
        lambda: pyg.PNAConv(8, 4, ["mean", "max"], ["linear"], torch.ones(9), towers=2),
        lambda: pyg.PNAConv(8, 4, ["sum", "var"], ["identity"], torch.ones(9), pre_layers=2),
    ],
)
def test_options(make, interpreted):
    layer = make()
    if "LayerNorm" in str(list(layer.modules())):  # PyG's takes its statistics over all the edges
        layer.nn.norms[0].mode = "node"
    check(layer, leaf(12, 8), edges().unique(dim=1))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: pyg.SAGEConv(8, 4, "median"), "stores its edges' values"),
        (lambda: pyg.SAGEConv(8, 4, "mul"), "reduces by prod"),
        (lambda: pyg.EdgeConv(pyg.MLP([16, 6, 4], norm="graph_norm")), "stores its edges' values"),
    ],
)
def test_what_is_not_fused_says_why(make, reason):
    check(make(), leaf(12, 8), edges().unique(dim=1), reason=reason)


@pytest.mark.parametrize(("width", "uses_blas"), [(64, False), (1024, True)])
def test_wide_products_are_left_to_blas(width, uses_blas, interpreted):
    network = torch.nn.Sequential(mlp(64, width, width), torch.nn.Tanh())
    layer, given = pyg.EdgeConv(network, "sum"), (leaf(20, 32), edges(20, 20, 90))
    assert ("BLAS" in fp.report(check(layer, *given))[0].reason) == uses_blas


def test_batch_norm_counts_each_call_once():
    theirs, x, graph = pyg.EdgeConv(pyg.MLP([16, 6, 4])).double(), leaf(12, 8), edges()
    assert_close(check(theirs, x, graph).state_dict(), theirs.state_dict())


def test_a_batch_of_features_on_one_graph():
    check(pyg.GCNConv(8, 4), leaf(3, 12, 8), edges())
    check(pyg.SAGEConv(8, 4), leaf(2, 3, 12, 8), edges())


@pytest.mark.parametrize("name", ["GCNConv", "APPNP", "ChebConv", "GraphConv", "LEConv"])
def test_edge_weights(name, interpreted):
    layer, x, graph = LAYERS[name][0](8), leaf(12, 8), edges().unique(dim=1)
    weights = torch.rand(graph.shape[1], dtype=torch.float64)
    check(layer, x, graph, weights)
    check(layer, x, graph, edge_weight=weights.clone().requires_grad_())


@pytest.mark.filterwarnings("ignore:Converting sparse tensor to CSR")
@pytest.mark.parametrize("form", ["EdgeIndex", "sorted", "int32", "plan", "csr", "coo"])
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "LEConv", "ResGatedGraphConv"])
def test_forms_of_the_graph(name, form, interpreted):
    theirs, x, graph = LAYERS[name][0](8).double(), leaf(12, 8), edges().unique(dim=1).contiguous()
    values = torch.rand(graph.shape[1], dtype=torch.float64)
    matrix = torch.sparse_coo_tensor(graph.flip(0), values, (12, 12)).coalesce()
    if form in ("csr", "coo"):
        check(theirs, x, matrix if form == "coo" else matrix.to_sparse_csr())
        return
    given = {
        "EdgeIndex": lambda: EdgeIndex(graph, sparse_size=(12, 12)),
        "sorted": lambda: EdgeIndex(graph, sparse_size=(12, 12)).sort_by("col")[0],
        "int32": graph.int,
        "plan": lambda: ft.from_edge_index(graph, 12),
    }[form]()
    ours = fuse(copy.deepcopy(theirs))
    assert_close(outcome(ours, x, given), outcome(theirs, x, graph))
    assert fp.report(ours)[0].fused


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv", "FAConv"])
def test_attention_weights_are_real_tensors(name, interpreted):
    given = inputs(edges()).of(name)
    ours = check(LAYERS[name][0](8), *given, return_attention_weights=True)
    assert type(ours(*given, return_attention_weights=True)[1][1]) is torch.Tensor


@pytest.mark.parametrize("edge_dim", [None, 3])
def test_dropped_attention_weights_are_those_that_were_used(edge_dim):
    layer = fuse(pyg.GATConv(8, 4, 2, dropout=0.4, edge_dim=edge_dim, bias=False).double())
    x, features = leaf(12, 8), edge_dim and leaf(100, 3)
    out, (graph, weights) = layer(x, edges(), features, return_attention_weights=True)
    messages = layer.lin(x).view(-1, 2, 4)[graph[0]] * weights[..., None]
    wanted = torch.zeros_like(out).index_add(0, graph[1], messages.flatten(1))
    assert fp.report(layer)[0].fused
    assert 0.25 < (weights == 0).double().mean() < 0.55
    assert_close(out, wanted)
    assert_close(*(torch.autograd.grad(Z.sin().sum(), x, retain_graph=True) for Z in (out, wanted)))


MODELS = {
    "GCN": lambda: pyg.GCN(8, 6, 2, jk="cat"),
    "GraphSAGE": lambda: pyg.GraphSAGE(8, 6, 2, norm="batch_norm"),
    "GIN": lambda: pyg.GIN(8, 6, 2),
    "GAT": lambda: pyg.GAT(8, 6, 2, heads=2, v2=True),
    "EdgeCNN": lambda: pyg.EdgeCNN(8, 6, 2, act="tanh"),
    "PNA": lambda: pyg.PNA(8, 6, 2, aggregators=["mean"], scalers=["linear"], deg=torch.ones(9)),
    "Sequential": lambda: pyg.Sequential(
        "x, e",
        [(pyg.GCNConv(8, 6), "x, e -> x"), torch.nn.ReLU(True), (pyg.GATConv(6, 2), "x, e -> x")],
    ),
    "GPSConv": lambda: pyg.GPSConv(8, pyg.GINConv(mlp(8, 8))),
}


@pytest.mark.parametrize("name", MODELS)
def test_ready_models(name, interpreted):
    check(MODELS[name](), leaf(12, 8), edges())


def test_label_propagation():
    theirs, y, graph = pyg.LabelPropagation(3, 0.9), torch.randint(3, (12,)), edges()
    ours = fuse(copy.deepcopy(theirs))
    assert_close(ours(y, graph), theirs(y, graph))
    assert fp.report(ours)[0].fused


def test_heterogeneous_models(interpreted):
    x = {"a": leaf(9, 8), "b": leaf(5, 8)}
    graphs = {("a", "to", "b"): edges(9, 5), ("b", "near", "a"): edges(5, 9)}
    convs = pyg.GATConv((8, 8), 4, add_self_loops=False), pyg.ResGatedGraphConv((8, 8), 4)
    check(pyg.HeteroConv(dict(zip(graphs, convs, strict=True))), x, graphs)
    metadata = list(x), list(graphs)
    check(pyg.to_hetero(pyg.GraphSAGE((8, 8), 4, 2), metadata), x, graphs)

    ours = pyg.to_hetero(fuse(pyg.GraphSAGE((8, 8), 4, 2)), metadata).double()
    theirs = fp.unfuse(copy.deepcopy(ours))
    assert_close(outcome(ours, x, graphs), outcome(theirs, x, graphs))
    assert all(record.fused for record in fp.report(ours))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_the_six_classes_fuse_edge_features_too(name, interpreted):
    ours, theirs = (getattr(each, name)(8, 4, 2, edge_dim=3).double() for each in (fp, pyg))
    fuse(ours).load_state_dict(theirs.state_dict())
    given = leaf(12, 8), edges(), leaf(100, 3)
    assert fp.report(ours)[0].fused is None
    assert_close(outcome(ours, *given), outcome(theirs, *given))
    assert fp.report(ours)[0] == ("", True, "a compiled kernel")


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_six_classes_compile_with_edge_features(fullgraph, interpreted):
    torch.compiler.reset()
    layer = fuse(fp.TransformerConv(8, 4, edge_dim=3).double())
    compiled = torch.compile(layer, fullgraph=fullgraph, backend="eager")
    given = leaf(12, 8), edges(), leaf(100, 3)
    assert_close(outcome(layer, *given), outcome(compiled, *given))
    assert fp.report(layer)[0].fused is not fullgraph
