"""fusedmm.pyg against PyG, with the same weights."""

import copy
import io

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import set_masks

import fusedmm.pyg as fused
import fusedmm.torch as ft
from fusedmm.torch import _matrices

LAYERS = ["GCNConv", "SAGEConv", "GINConv", "GATConv", "GATv2Conv", "TransformerConv"]
ATTENDING = LAYERS[3:]
each_layer = pytest.mark.parametrize("name", LAYERS)

FUSED_OPTIONS = [
    *((name, {}) for name in LAYERS),
    ("GCNConv", {"improved": True}),
    ("GCNConv", {"add_self_loops": False, "bias": False}),
    ("GCNConv", {"normalize": False}),
    ("GCNConv", {"cached": True}),
    *(("SAGEConv", {"aggr": aggr}) for aggr in ("add", "max", "min")),
    ("SAGEConv", {"normalize": True, "root_weight": False}),
    ("SAGEConv", {"project": True}),
    ("GINConv", {"eps": 0.5, "train_eps": True, "aggr": "mean"}),
    *((name, {"heads": 3}) for name in ATTENDING),
    *((name, {"heads": 3, "concat": False, "bias": False}) for name in ATTENDING),
    *((name, {"heads": 2, "add_self_loops": False}) for name in ATTENDING[:2]),
    *((name, {"negative_slope": 0.7, "residual": True}) for name in ATTENDING[:2]),
    ("GATv2Conv", {"heads": 2, "share_weights": True}),
    ("TransformerConv", {"heads": 2, "beta": True}),
    ("TransformerConv", {"root_weight": False}),
]


def pair(name, channels=5, **options):
    """Our layer, loaded from the checkpoint of PyG's; and PyG's."""

    def build(module):
        sizes = [torch.nn.Linear(5, 4)] if name == "GINConv" else [channels, 4]
        return getattr(module, name)(*sizes, **options).double()

    ours, theirs = fused.fuse(build(fused), force=True), build(pyg)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def edges(sources=9, targets=9, count=60):
    """Many duplicates and self-loops; the last node on each side is isolated."""
    return torch.stack([torch.randint(size - 1, (count,)) for size in (sources, targets)])


def adjacency(edge_index, layout, shape=(9, 9)):
    values = torch.rand(edge_index.shape[1], dtype=torch.float64) + 0.5
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, shape).coalesce()
    return matrix.to_sparse_csr() if layout == "csr" else matrix


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def outcome(layer, x, graph, *arguments, **options):
    out = layer(x, graph, *arguments, **options)
    out = out[0] if isinstance(out, tuple) else out
    given = [*(x if isinstance(x, tuple) else [x]), *arguments]
    leaves = [t for t in (*given, *layer.parameters()) if getattr(t, "requires_grad", False)]
    return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


def check(layers, x, graph, *arguments, is_fused=True, ours_takes=None, **options):
    ours, theirs = layers
    if is_fused:
        ours.propagate = None
    found = outcome(ours, x, graph if ours_takes is None else ours_takes, *arguments, **options)
    assert_close(found, outcome(theirs, x, graph, *arguments, **options))


@pytest.mark.filterwarnings("ignore:Converting sparse tensor to CSR")
@pytest.mark.parametrize("form", ["edge_index", "EdgeIndex", "plan", "csr", "coo", "no edges"])
@pytest.mark.parametrize(("name", "options"), FUSED_OPTIONS, ids=str)
def test_results_and_gradients(name, options, form):
    graph = edges(count=0 if form == "no edges" else 60)
    if options.get("aggr") in ("max", "min"):
        graph = graph.unique(dim=1)  # PyG shares the gradient among tied duplicates
    if form in ("csr", "coo"):
        graph = adjacency(graph, form)
    ours_takes = {
        "plan": lambda: ft.from_edge_index(graph, 9),
        "EdgeIndex": lambda: EdgeIndex(graph.int().contiguous(), sparse_size=(9, 9)),
    }.get(form, lambda: None)()
    check(pair(name, **options), leaf(9, 5), graph, ours_takes=ours_takes)


@pytest.mark.parametrize(
    ("name", "sources", "targets", "form"),
    [
        (name, sources, targets, form)
        for name in LAYERS[1:]
        for sources, targets in [(2, 4), (7, 3)]
        for form in ["edge_index", "plan", "csr"]
        # PyG fails to add self-loops to such an adjacency, so there is nothing to compare with.
        if not (form == "csr" and name.startswith("GAT") and sources < targets)
    ],
)
def test_bipartite(name, sources, targets, form):
    graph = edges(sources + 1, targets, 12)
    plan = ft.from_edge_index(graph, (sources, targets)) if form == "plan" else None
    graph = adjacency(graph, form, (targets, sources)) if form == "csr" else graph
    x = leaf(sources, 5), leaf(targets, 5)
    for channels in (5, (5, 5)):
        check(pair(name, channels), x, graph, ours_takes=plan)


@each_layer
def test_reversed_flow(name):
    graph = edges()
    for form in (graph, ft.from_edge_index(graph, 9)):
        check(pair(name, flow="target_to_source"), leaf(9, 5), graph, ours_takes=form)


@pytest.mark.parametrize("name", ["SAGEConv", "GINConv", "GATConv"])
def test_no_target_features(name):
    check(pair(name), (leaf(9, 5), None), edges())
    check(pair(name), (leaf(9, 5), None), edges(9, 4), size=(9, 4))


@pytest.mark.parametrize(
    "options", [options for name, options in FUSED_OPTIONS if name == "GCNConv"], ids=str
)
def test_edge_weights(options):
    graph, weights = edges(), leaf(60).detach().abs()
    weighted_plan = ft.from_edge_index(graph, 9).with_values(weights)
    check(pair("GCNConv", **options), leaf(9, 5), graph, weights.clone().requires_grad_())
    ours, theirs = pair("GCNConv", **options)
    x = leaf(9, 5)
    assert_close(outcome(ours, x, weighted_plan), outcome(theirs, x, graph, weights))


@pytest.mark.parametrize("name", LAYERS[:3])
def test_trained_values_in_an_adjacency(name):
    graph, x = edges().unique(dim=1), leaf(9, 5)
    weights = (leaf(graph.shape[1]).detach().abs() + 0.1).requires_grad_()
    layer = pair(name)[0]
    assert torch.autograd.gradcheck(
        lambda w: layer(x, torch.sparse_coo_tensor(graph.flip(0), w, (9, 9))), weights
    )


def test_cached_keeps_the_first_graph_until_reset():
    layers, x = pair("GCNConv", cached=True), leaf(9, 5)
    graph, weights = edges(), torch.rand(60, dtype=torch.float64)
    check(layers, x, graph, weights)
    graph.copy_(edges())
    check(layers, x, graph)
    for layer in layers:
        torch.manual_seed(1)
        layer.reset_parameters()
    check(layers, x, graph)


@pytest.mark.parametrize("as_plan", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "arguments"),
    [
        ("GATConv", {"flow": "target_to_source"}, {"return_attention_weights": True}),
        *((name, {"edge_dim": 2}, {"edge_attr": torch.rand(60, 2).double()}) for name in ATTENDING),
        *((name, {}, {"return_attention_weights": True}) for name in ATTENDING),
        ("GCNConv", {"aggr": "max"}, {}),
        ("GATConv", {"aggr": "mean"}, {}),
        ("SAGEConv", {"aggr": ["mean", "std"]}, {}),
    ],
)
def test_what_cannot_be_fused_runs_on_pyg(name, options, arguments, as_plan):
    graph = edges()
    plan = ft.from_edge_index(graph, 9) if as_plan else None
    check(pair(name, **options), leaf(9, 5), graph, is_fused=False, ours_takes=plan, **arguments)


@pytest.mark.parametrize("name", LAYERS[:3])
def test_a_batch_of_features_on_one_graph(name):
    check(pair(name), leaf(2, 9, 5), edges(), is_fused=False)


def test_pygs_path_never_drops_a_plans_values():
    plan, x = ft.from_edge_index(edges(), 9).with_values(torch.rand(60)), leaf(9, 5)
    layer = pair("GCNConv")[0]
    assert_close(layer(x[None], plan)[0], layer(x, plan))
    for name in ("SAGEConv", "GINConv"):
        with pytest.raises(ValueError, match="would ignore the plan's values"):
            pair(name)[0](x[None], plan)


@each_layer
def test_hooks_and_explanations_are_not_skipped(name):
    graph = torch.tensor([[0, 1], [1, 2]])
    for change in (
        lambda layer: layer.register_message_forward_hook(lambda module, inputs, out: 2 * out),
        lambda layer: set_masks(layer, torch.tensor([0.2, 0.7]).double(), graph),
    ):
        layers = pair(name)
        for layer in layers:
            change(layer)
        check(layers, leaf(9, 5), graph, is_fused=False)


def test_hooks_on_the_dense_layers_see_their_own_results():
    x, graph, seen = leaf(9, 5), edges(), []
    for part in ("lin_l", "lin_r"):
        for layer in pair("SAGEConv"):
            getattr(layer, part).register_forward_hook(lambda module, inputs, out: seen.append(out))
            layer(x, graph)
        assert_close(seen.pop(), seen.pop())


class Doubled(fused.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


class Renamed(fused.SAGEConv):
    pass


def test_subclasses_are_fused_unless_they_change_a_step():
    x, graph = torch.randn(9, 5), edges()
    doubled, renamed = (kind(5, 4, root_weight=False, bias=False) for kind in (Doubled, Renamed))
    fused.fuse(doubled, force=True)
    renamed.load_state_dict(doubled.state_dict())
    fused.fuse(renamed, force=True).propagate = None
    assert_close(doubled(x, graph), 2 * renamed(x, graph))


@each_layer
def test_the_plan_is_reused_until_edge_index_changes(name, monkeypatch):
    built, build = [], _matrices._graph_of_edges
    monkeypatch.setattr(_matrices, "_graph_of_edges", lambda *a: built.append(1) or build(*a))
    layers, x, graph = pair(name), leaf(9, 5), edges()
    for change, plans in [
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: graph[0].copy_(edges()[0]), 2),
        (lambda: graph.numpy()[1].fill(3), 3),  # PyTorch's version counter misses this
    ]:
        change()
        check(layers, x, graph)
        assert len(built) == plans
    check(layers, leaf(12, 5), graph)


@each_layer
def test_inference_mode_then_training(name):
    layers, x = pair(name), leaf(9, 5)
    with torch.inference_mode():
        graph = edges()
        assert_close(*(layer(x, graph) for layer in layers))
    found = outcome(layers[0], x, graph)
    assert_close(found, outcome(layers[1], x, graph.clone()))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in LAYERS),
        ("GCNConv", {"bias": False}),
        ("GATConv", {"bias": False}),
        ("GATv2Conv", {"bias": False}),
        ("TransformerConv", {"root_weight": False}),
    ],
)
def test_the_result_may_be_changed_in_place(name, options):
    layers, x, graph = pair(name, **options), leaf(9, 5), edges()
    assert_close(*(torch.autograd.grad(layer(x, graph).relu_().sum(), x) for layer in layers))


@pytest.mark.parametrize("name", ATTENDING)
def test_dropout_only_in_training(name):
    (ours, theirs), x, graph = pair(name, heads=2, dropout=0.3), leaf(9, 5), edges()
    with torch.no_grad():
        draws = torch.stack([ours(x, graph) for _ in range(400)])
    check((ours.eval(), theirs.eval()), x, graph)
    assert not torch.equal(draws[0], draws[1])
    assert ((draws.mean(0) - ours(x, graph)).abs() <= 5 * draws.std(0) / 400**0.5 + 1e-12).all()


@each_layer
def test_autocast_and_bfloat16(name):
    layers, x, graph = [layer.float() for layer in pair(name)], torch.randn(9, 5), edges()
    wanted = outcome(layers[1], x, graph)
    with torch.autocast("cpu", torch.bfloat16):
        assert layers[0](x, graph).dtype == layers[1](x, graph).dtype
        out = layers[0](x, graph)
    gradients = torch.autograd.grad(out.sin().sum(), list(layers[0].parameters()))
    assert_close((out.float(), gradients), wanted, atol=0.25, rtol=0.05)
    halved = layers[0].bfloat16()(x.bfloat16(), graph)
    assert halved.dtype == torch.bfloat16
    assert_close(halved.float(), wanted[0], atol=0.1, rtol=0.03)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("as_plan", [False, True])
def test_compile(as_plan, backend, request):
    torch.compiler.reset()
    if torch.__version__ < "2.7":  # for the loops among weighted edges
        patch = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
        patch.__enter__()
        request.addfinalizer(lambda: patch.__exit__(None, None, None))
    layers = torch.nn.ModuleList(pair(name)[0] for name in LAYERS)
    layers.append(pair("GCNConv", cached=True)[0])
    dropping = pair("GATConv", dropout=1.0)[0]

    def model(x, graph, weights):
        return sum(layer(x, graph) for layer in (*layers, dropping)) + layers[0](x, graph, weights)

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for count in (60, 41):
        graph = ft.from_edge_index(edges(count=count), 9) if as_plan else edges(count=count)
        x, weights = leaf(9, 5), torch.rand(count, dtype=torch.float64, requires_grad=True)
        leaves = [x, weights, *layers.parameters()]
        results = compiled(x, graph, weights), model(x, graph, weights)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(Z.sin().sum(), leaves) for Z in results))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "GINConv"])
def test_lazy_sizes_copies_and_pickles(name):
    x, plan = torch.randn(9, 5), ft.from_edge_index(edges(), 9)
    layer = getattr(fused, name)(-1, 4, **({"cached": True} if name == "GCNConv" else {}))
    wanted, file = layer(x, plan), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        twin.propagate = None
        assert_close(twin(x, plan), wanted)


def test_inside_pygs_containers():
    def model(module):
        torch.manual_seed(0)
        convs = {("a", "to", "b"): module.GATConv((5, 3), 4, add_self_loops=False)}
        return pyg.HeteroConv(convs | {("b", "near", "a"): module.SAGEConv((3, 5), 4)})

    x = {"a": torch.randn(9, 5), "b": torch.randn(4, 3)}
    graphs = {("a", "to", "b"): edges(9, 4), ("b", "near", "a"): edges(4, 9)}
    assert_close(model(fused)(x, graphs), model(pyg)(x, graphs))


class Net(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.first, self.second = module.SAGEConv((-1, -1), 4), module.TransformerConv((-1, -1), 2)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def test_to_hetero():
    x = {"a": torch.randn(9, 5), "b": torch.randn(4, 3)}
    graphs = {("a", "to", "b"): edges(9, 4), ("b", "near", "a"): edges(4, 9)}
    ours, theirs = (pyg.to_hetero(Net(module), (list(x), list(graphs))) for module in (fused, pyg))
    wanted = theirs(x, graphs)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x, graphs), wanted)


@each_layer
def test_errors(name):
    layer = pair(name)[0]
    with pytest.raises(ValueError, match="edge_index has source 9, which is out of range"):
        layer(leaf(9, 5), torch.tensor([[9], [0]]))
    with pytest.raises(ValueError, match="x has 9 source nodes; expected the graph's 8"):
        layer(leaf(9, 5), ft.from_edge_index(edges(), 8))
