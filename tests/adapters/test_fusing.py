"""`fuse` on users' own layers, and all that a fused model must still do."""

import copy
import gc
import inspect
import io
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from fused_support import check, edges, fuse, leaf, outcome
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import add_self_loops, degree, scatter, softmax

import fusedmm.pyg as fp
from fusedmm.torch import _matrices

pytestmark = pytest.mark.usefixtures("interpreted")


class Own(pyg.MessagePassing):
    """Its message is a function of the layer, both ends' features, the edge's and the targets."""

    def __init__(self, function, aggr="sum"):
        super().__init__(aggr)
        self.function, self.lin, self.scale = function, nn.Linear(4, 4), 0.5

    def forward(self, x, edge_index, e):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_i, x_j, e, index):
        return self.function(self, x_i, x_j, e, index)


def given(count=100):
    return leaf(12, 4), edges(count=count), leaf(count, 4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, G):
        return -G


class Doubled(Reversed):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def in_place(layer, x, y, e, index):
    z = F.relu(layer.lin(y), inplace=True) + 1
    z += e
    return z.mul_(2)


def through_a_view(layer, x, y, e, index):
    z = x + y
    z[:, :2].mul_(3)
    return z


def by_assignment(layer, x, y, e, index):
    z = x + y
    z[:, 0] = 1
    return z


def changes_an_operand(layer, x, y, e, index):
    factor = torch.ones(4, dtype=y.dtype)
    z = y.detach() * factor
    factor += 1
    return z + y * factor.clone()


def without_gradient(layer, x, y, e, index):
    with torch.no_grad():
        gate = torch.sigmoid(layer.lin(x) + y)
    return gate * layer.lin(y) + (x * e).detach()


def straight_through(layer, x, y, e, index):
    z = layer.lin(x + y)
    with torch.no_grad():
        z.clamp_(-0.5, 0.5)
    return z


def through_data(layer, x, y, e, index):
    y.data.clamp_(-0.5, 0.5)
    return x * y


def through_idle_dropout(layer, x, y, e, index):
    alias = F.dropout(y.view(-1, 4), training=False)
    alias += x
    return alias * y


def watches_a_gradient(layer, x, y, e, index):
    y.register_hook(lambda G: 2 * G)
    return x * y


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x, y, e, i: y,
        lambda s, x, y, e, i: x * e,
        lambda s, x, y, e, i: s.lin(torch.tanh(x - y)),
        lambda s, x, y, e, i: s.lin(y) * torch.exp(-((x - y) ** 2).sum(-1, keepdim=True)),
        lambda s, x, y, e, i: y * softmax(x * y + e, i),
        lambda s, x, y, e, i: (y * softmax(e[:, :1], i)).tanh(),
        lambda s, x, y, e, i: y * softmax(x * y, i) * softmax(e, i),
        lambda s, x, y, e, i: y / degree(i, 12, y.dtype)[i].unsqueeze(-1),
        lambda s, x, y, e, i: y - scatter(y, i, 0, 12, "mean")[i],
        lambda s, x, y, e, i: (y - scatter(y.detach(), i, 0, 12, "max").index_select(0, i)).exp(),
        lambda s, x, y, e, i: torch.cat([y[:, 2:], (x * e)[..., :2]], 1),
        lambda s, x, y, e, i: y * (x * e).max(-1, keepdim=True).values,
        lambda s, x, y, e, i: y * (e.sum() + 1),
        lambda s, x, y, e, i: y * torch.atan(e[:, :1]),
        lambda s, x, y, e, i: (y.view(-1, 2, 2) @ e.view(-1, 2, 2)).flatten(1),
        lambda s, x, y, e, i: torch.where(i.unsqueeze(1) > 5, x, y) * (e > 0),
        lambda s, x, y, e, i: (
            torch.einsum("ef,ef->e", x, e)[:, None] * y.sum(axis=1, keepdims=True)
        ),
        lambda s, x, y, e, i: torch.einsum("ef,fg->eg", x * y, s.lin.weight) * (e > 0).double(),
        in_place,
        changes_an_operand,
        without_gradient,
    ],
)
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_messages(function, aggr):
    check(Own(function, aggr), *given())
    check(Own(function, aggr), *given(12))  # as many edges as vertices


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda s, x, y, e, i: torch.atan(x + y), "atan"),
        (lambda s, x, y, e, i: (x + y).cumsum(0), "cumsum"),
        (lambda s, x, y, e, i: F.softmax(x + y, 0), "across the edges"),
        (lambda s, x, y, e, i: (x + y).t().t(), "values for t"),
        (lambda s, x, y, e, i: y if (x * y).sum() > 0 else -y, "across the edges"),
        (lambda s, x, y, e, i: Reversed.apply(x + y), "hands its edges"),
        (lambda s, x, y, e, i: Doubled.apply(x + y), "autograd Function"),
        (through_a_view, "in place"),
        (by_assignment, "in place"),
        (watches_a_gradient, "register_hook"),
        (straight_through, "in place"),
        (through_data, "data"),
        (through_idle_dropout, "in place"),
        (lambda s, x, y, e, i: (x + y).unsqueeze_(1).squeeze(1), "in place"),
    ],
)
def test_messages_that_run_pygs_code(function, reason):
    arguments = given()
    ours = check(Own(function), *arguments, reason=reason)
    assert_close(ours(*arguments), fp.unfuse(copy.deepcopy(ours))(*arguments))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="PyTorch does not show its saving hooks")
def test_a_checkpoint_within_a_message():
    def message(layer, x, y, e, index):
        return checkpoint(lambda z: layer.lin(z).atan(), x * y, use_reentrant=False)

    check(Own(message), *given(), reason="checkpoints a part")


def test_a_change_in_place_is_seen_in_inference_mode():
    theirs, arguments = Own(changes_an_operand).double(), given()
    with torch.inference_mode():
        assert_close(fuse(copy.deepcopy(theirs))(*arguments), theirs(*arguments))


class Residual(pyg.MessagePassing):
    """As MeshGraphNets is often written."""

    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(8, 4)

    def forward(self, x, edge_index, e):
        x, e = x * 1, e * 1
        new = self.edge_updater(edge_index, x=x, e=e)
        x += self.propagate(edge_index, x=x, e=new)
        e += new
        return x, e, new

    def edge_update(self, x_i, x_j, e):
        return self.lin(torch.cat([x_i, x_j], 1)).tanh() + e

    def message(self, x_j, e):
        e[e > 2] = 0
        return x_j + e


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            [Own(lambda s, x, y, e, i: (s.lin(x) + y + e).tanh()) for _ in "ab"]
        )

    def forward(self, x, edge_index, e):
        x, e = x * 1, e * 1
        for conv in self.convs:
            x += conv(x, edge_index, e)
            e *= 0.5
        return x


def test_inputs_may_be_changed_in_place():
    check(Stack(), *given())
    theirs, arguments = Residual().double(), given()
    ours = fuse(copy.deepcopy(theirs))
    with torch.inference_mode():
        assert_close(ours(*arguments), theirs(*arguments))
    theirs.message = ours.message = lambda x_j, e: x_j * e
    assert_close(outcome(ours, *arguments), outcome(theirs, *arguments))


def test_a_call_that_stops_deferring_counts_once():
    theirs = Own(lambda s, x, y, e, i: Doubled.apply(s.norm(e) + y))
    theirs.norm = nn.BatchNorm1d(4)
    assert_close(check(theirs, *given(), reason="Function").state_dict(), theirs.state_dict())


def test_a_call_leaves_no_cycle():
    layer, (x, graph, _) = fuse(pyg.GATConv(4, 3).double()), given()
    gc.disable()
    try:
        layer(x, graph).sum().backward()
        alive, x, graph = [weakref.ref(x), weakref.ref(graph)], None, None
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_a_dict_of_mixed_arguments():
    class Packed(Own):
        def forward(self, batch):
            return super().forward(*(batch[key] for key in "xge"))

    x, graph, e = given()
    check(Packed(scaled), {"name": "a", "y": torch.ones(3), "x": x, "g": graph, "e": e})


def test_an_infinity_stays_in_its_rows():
    x, graph, e = given()
    x = x.detach().index_fill(0, graph[1].mode().values, torch.inf)
    for function in (lambda s, x, y, e, i: x, lambda s, x, y, e, i: x * y.abs()):
        assert_close(fuse(Own(function))(x, graph, e), Own(function)(x, graph, e), equal_nan=True)


def test_an_isolated_vertex_takes_no_part():
    x, graph, e = given()
    x = x.detach().abs()
    x[-1] = torch.nan
    check(Own(lambda s, x, y, e, i: s.lin(y.log()) * s.lin(x.sqrt())), x.requires_grad_(), graph, e)


def test_errors_are_pygs():
    layer, (x, graph, e) = fuse(Own(lambda s, x, y, e, i: s.lin(y) + e)), given()
    with pytest.raises(RuntimeError, match="same dtype"):
        layer(x, graph, e)
    with pytest.raises(RuntimeError, match="must match the size"):
        layer.double()(x, graph, e[:, :3])
    with pytest.raises((ValueError, IndexError), match=r"invalid 'dim_size'|larger than 11"):
        layer(x, graph + 5, e)
    with pytest.raises(IndexError, match="Found negative indices in 'edge_index'"):
        layer(x, graph - torch.tensor([[5], [0]]), e)
    assert layer(x, graph, e).shape == (12, 4)
    assert fp.report(layer)[0].fused
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        fuse([layer])


def scaled(layer, x, y, e, index):
    return y * layer.scale if layer.training else torch.tanh(x * y + layer.scale)


def test_attributes_are_never_stale():
    theirs, arguments = Own(scaled).double(), given()
    ours = fuse(copy.deepcopy(theirs))
    for scale, training in [(2.0, True), (3.0, True), (1, True), (0.0, False), (leaf(4), False)]:
        for layer in (ours, theirs):
            layer.train(training).scale = scale
        assert_close(ours(*arguments), theirs(*arguments))


def test_what_a_layer_keeps_has_the_values_of_its_call():
    def keeps(layer, x, y, e, index):
        layer.kept = softmax(layer.lin(x + y).sum(-1, keepdim=True), index)
        return y * layer.kept

    theirs = Own(keeps)
    ours = check(theirs, *given())
    nn.init.zeros_(ours.lin.weight)
    assert type(ours.kept) is torch.Tensor
    assert_close(ours.kept, theirs.kept)


def test_dropout_in_a_message():
    layer = fuse(Own(lambda s, x, y, e, i: F.dropout(y * e, 0.25, s.training)))
    graph = torch.arange(2000).repeat(2, 1)
    x, e = torch.ones(2000, 4, requires_grad=True), torch.ones(2000, 4)
    out = layer(x, graph, e)
    assert fp.report(layer)[0].fused
    assert_close(out.unique(), torch.tensor([0, 4 / 3]))
    assert abs((out == 0).float().mean() - 0.25) < 0.02
    assert_close(torch.autograd.grad(out.sum(), x)[0], out)
    assert not torch.equal(out, layer(x, graph, e))
    assert_close(layer.eval()(x, graph, e), e)


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_a_graph_is_planned_once_and_a_change_is_seen(name, monkeypatch):
    built, build = [], _matrices._graph_of_edges
    monkeypatch.setattr(_matrices, "_graph_of_edges", lambda *a: built.append(1) or build(*a))
    theirs, x, graph = getattr(pyg, name)(4, 3).double(), leaf(12, 4), edges()
    ours = fuse(copy.deepcopy(theirs))
    for change, plans in [
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: graph.numpy()[1].fill(3), 2),
    ]:
        change()
        assert_close(outcome(ours, x, graph), outcome(theirs, x, graph))
        assert len(built) == plans


def test_what_is_remembered_cannot_be_spoiled_and_goes_with_the_graph():
    theirs, x, graph = pyg.GATConv(4, 3).double(), leaf(12, 4), edges()
    ours = fuse(nn.ModuleList([copy.deepcopy(theirs), pyg.LGConv()]))
    ours[0](x, graph, return_attention_weights=True)[1][0].numpy().fill(0)
    assert_close(ours[0](x, graph), theirs(x, graph))
    ours[1](x, graph)
    alive, graph = weakref.ref(graph), None
    gc.collect()
    assert alive() is None


def test_constant_weights_may_change_between_calls(monkeypatch):
    monkeypatch.setattr("fusedmm.torch.fusion.graphs._LEAST_WEIGHTED_EDGES", 0)
    theirs, x, graph = pyg.GCNConv(4, 3).double(), leaf(12, 4), edges()
    ours, weights = fuse(copy.deepcopy(theirs)), torch.ones(100, dtype=torch.float64)
    for _ in range(20):
        weights.numpy()[:] = torch.rand(100).numpy()
        assert_close(outcome(ours, x, graph, weights), outcome(theirs, x, graph, weights))


class Tutorial(pyg.MessagePassing):
    """A GCN that prepares its own graph, and has an update."""

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
        sources, targets = edge_index
        scale = degree(targets, len(x), x.dtype) ** -0.5
        return self.propagate(edge_index=edge_index, x=x, norm=scale[sources] * scale[targets])

    def message(self, x_j, norm, edge_index):
        sources, targets = edge_index
        return x_j * (norm * (sources != targets)).view(-1, 1)

    def update(self, total, x):
        return total.relu_() + x


def test_a_layer_that_prepares_its_own_graph():
    check(Tutorial(), leaf(12, 4), edges())


def test_propagate_may_be_called_directly():
    layer, x, graph = fuse(pyg.GINConv(nn.Identity())), leaf(12, 4), edges()
    assert_close(layer.propagate(graph, x=(x, x)), scatter(x[graph[0]], graph[1], 0, 12))
    assert fp.report(layer)[0].fused


def net():
    layers = pyg.GCNConv(4, 6), pyg.GATv2Conv(6, 3, 2), pyg.ResGatedGraphConv(6, 2)
    return pyg.Sequential("x, e", [(layer, "x, e -> x") for layer in layers]).double()


def test_fuse_changes_nothing_else_and_can_be_undone():
    model, other, arguments = net(), net(), given()[:2]
    classes = [dict(vars(type(layer))) for layer in model.children()]
    attributes, state = [set(vars(layer)) for layer in model.children()], model.state_dict()
    signature = inspect.signature(model[0].forward)
    assert fuse(fuse(model)) is model
    assert [record.fused for record in fp.report(model)] == [None] * 3
    model(*arguments), other(*arguments)
    assert [dict(vars(type(layer))) for layer in model.children()] == classes
    assert (list(model.state_dict()), inspect.signature(model[0].forward)) == (
        list(state),
        signature,
    )
    assert [record.fused for record in (*fp.report(model), *fp.report(other))] == [1, 1, 1, 0, 0, 0]
    assert str(fp.report(model)).splitlines()[1].split()[:3] == ["module_0", "GCNConv", "yes"]
    assert fp.unfuse(model) is model
    assert [set(vars(layer)) for layer in model.children()] == attributes


def test_copies_pickles_checkpoints_and_dtypes():
    theirs, (x, graph, _) = net(), given()
    ours, file = check(theirs, x, graph), io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    for twin in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        other = net()
        twin.load_state_dict(other.state_dict())
        assert_close(outcome(twin, x, graph), outcome(other, x, graph))
        assert_close(twin.float()(x.float(), graph), other.float()(x.float(), graph))
        assert all(record.fused for record in fp.report(twin))
    assert_close(ours(x, graph), theirs(x, graph))
    with pytest.raises(ValueError, match="fused by a later fusedmm"):
        pickle.loads(pickle.dumps(ours[0]).replace(b"K\x01", b"K\x09", 1))


def test_a_shallow_copy_is_a_layer_of_its_own():
    theirs, arguments = Own(scaled), given()
    twin = copy.copy(check(theirs, *arguments))
    twin.scale = theirs.scale = 3.0
    assert_close(twin(*arguments), theirs(*arguments))
    assert fp.report(twin)[0].fused


def test_autocast_and_bfloat16():
    theirs, (x, graph, _) = net().float(), given()
    ours, x = fuse(copy.deepcopy(theirs)), x.float()
    wanted = theirs(x, graph)
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(x, graph)
        assert out.dtype == theirs(x, graph).dtype
    out.sum().backward()
    halved = ours.bfloat16()(x.bfloat16(), graph)
    assert halved.dtype == torch.bfloat16
    assert all(record.fused for record in fp.report(ours))
    for found in (out, halved):
        assert_close(found.float(), wanted, atol=0.1, rtol=0.03)


def test_inference_mode_then_training():
    theirs, (x, graph, _) = net(), given()
    ours = fuse(copy.deepcopy(theirs))
    with torch.inference_mode():
        assert_close(ours(x, graph), theirs(x, graph))
        assert_close(ours(x, graph.clone()), theirs(x, graph))
    assert all(record.fused for record in fp.report(ours))
    assert_close(outcome(ours, x, graph), outcome(theirs, x, graph))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    theirs, (x, graph, _) = net(), given()
    ours = fuse(copy.deepcopy(theirs))
    checkpoint(ours, x, graph, use_reentrant=use_reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(theirs(x, graph).sum(), x)[0])


def test_second_derivatives_and_transforms():
    theirs, (x, graph, _) = net(), given()
    ours = fuse(copy.deepcopy(theirs))

    def curvature(model):
        (first,) = torch.autograd.grad(model(x, graph).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), list(model.parameters()))

    assert_close(curvature(ours), curvature(theirs))
    assert_close(*(torch.func.jvp(lambda x, m=m: m(x, graph), (x,), (x,)) for m in (ours, theirs)))
    assert "transform" in fp.report(ours)[0].reason


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # PyTorch's, at any break in a graph
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile(fullgraph):
    torch.compiler.reset()
    theirs = pyg.GraphSAGE(4, 3, 2).double()
    ours = torch.compile(fuse(copy.deepcopy(theirs)), fullgraph=fullgraph, backend="aot_eager")
    for count in (100, 80):
        arguments = given(count)[:2]
        assert_close(outcome(ours, *arguments), outcome(theirs, *arguments))
    assert [record.fused for record in fp.report(ours)] == [not fullgraph] * 2


def test_torchscript_gets_pygs_layer():
    theirs, arguments = pyg.SAGEConv(4, 3).double(), given()[:2]
    assert_close(torch.jit.script(check(theirs, *arguments))(*arguments), theirs(*arguments))


def test_a_fused_model_can_be_exported():
    theirs, arguments = pyg.GraphSAGE(4, 3, 2).double(), given()[:2]
    exported = torch.export.export(fp.fuse(copy.deepcopy(theirs)), arguments)
    assert_close(exported.module()(*arguments), theirs(*arguments))


def test_scripting_a_model_leaves_it_fused():
    theirs, arguments = pyg.GraphSAGE(4, 3, 2).double(), given()[:2]
    ours = check(theirs, *arguments)
    layers = list(ours.convs)
    assert_close(torch.jit.script(ours)(*arguments), theirs(*arguments))
    assert list(ours.convs) == layers


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    theirs, arguments = net(), given()[:2]
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", world_size=1, rank=0)
    try:
        ours = nn.parallel.DistributedDataParallel(fuse(copy.deepcopy(theirs)))
        for model in (ours, theirs) * 2:
            model(*arguments).sin().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))
    assert all(record.fused for record in fp.report(ours))


def test_hooks_and_explanations():
    theirs, (x, graph, _) = pyg.SAGEConv(4, 3), given()
    theirs.register_message_forward_hook(lambda module, inputs, out: out.tanh())
    ours, mask = check(theirs, x, graph), torch.rand(100, dtype=torch.float64)
    for change, is_fused in [(lambda m: set_masks(m, mask, graph), False), (clear_masks, True)]:
        change(ours), change(theirs)
        assert_close(ours(x, graph), theirs(x, graph))
        assert fp.report(ours)[0].fused is is_fused


def test_many_threads_at_once():
    theirs, cases, found = net(), [given()[:2] for _ in range(4)], {}
    ours = fuse(copy.deepcopy(theirs))
    threads = [
        threading.Thread(target=lambda k=k: found.update({k: [ours(*cases[k]) for _ in range(5)]}))
        for k in range(4)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close(found, {k: [theirs(*case)] * 5 for k, case in enumerate(cases)})


@pytest.mark.parametrize("make", [lambda: fp.fuse(pyg.GATConv(16, 16)), lambda: fp.GATConv(16, 16)])
def test_small_graphs_run_pygs_code(make):
    layer, x = make(), torch.randn(1000, 16)
    for count, is_fused in [
        (50, False),
        (50, False),
        (60_000, True),
        (1500, False),
        (60_000, True),
    ]:
        layer(x, edges(1000, 1000, count))
        assert fp.report(layer)[0].fused is is_fused
        assert is_fused or "small" in fp.report(layer)[0].reason


def test_the_six_classes_name_a_bad_index_on_a_small_graph_too():
    with pytest.raises(ValueError, match="edge_index has source 9, which is out of range"):
        fp.SAGEConv(4, 3)(torch.randn(9, 4), torch.tensor([[9], [0]]))


def test_a_reason_quotes_the_line_and_says_what_to_change():
    def message(layer, x, y, e, index):
        return (x + y)[:, [1, 0, 3, 2]]

    (record,) = fp.report(check(Own(message), *given(), reason="indexing"))
    assert record.reason == (
        "stores its edges' values for indexing in `return (x + y)[:, [1, 0, 3, 2]]`: "
        "it indexes by a tensor or a list; use slices and torch.cat"
    )
