"""Programs whose meaning deferring could change. Each must give what PyG gives."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from fused_support import check, edges, fuse, leaf, outcome
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import scatter, softmax

import fusedmm as fm
import fusedmm.pyg as fp
import fusedmm.torch as ft

pytestmark = pytest.mark.usefixtures("interpreted")

# A small tensor is copied when it is read, and a large one is watched.
each_size = pytest.mark.parametrize("nodes", [12, 4200])


class Own(pyg.MessagePassing):
    """Its message is a function of the layer, both ends' features, the edge's and the targets."""

    def __init__(self, function, aggr="sum", **attributes):
        super().__init__(aggr)
        self.function, self.lin, self.mu = function, nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, edge_index, e):
        self.x = x = x * 1
        out = self.propagate(edge_index, x=x, e=e)
        del self.x
        return out

    def message(self, x_i, x_j, e, index):
        return self.function(self, x_i, x_j, e, index)


def given(nodes=12):
    return leaf(nodes, 4), edges(nodes, nodes, 2 * nodes + 76), leaf(2 * nodes + 76, 4)


def same(theirs, *arguments, calls=2):
    """Compare results, gradients and state over several calls, and return the fused copy."""
    ours = fuse(copy.deepcopy(theirs.double()))
    for _ in range(calls):
        found, wanted = (outcome(layer, *copy.deepcopy(arguments)) for layer in (ours, theirs))
        assert_close(found, wanted, equal_nan=True)
        assert_close(ours.state_dict(), theirs.state_dict())
    return ours


# Cancellation


LAYOUTS = ["one offset", "two clusters", "a small cluster", "the farthest alone"]


def far_points(nodes, width, layout):
    points, graph = torch.rand(nodes, width) * 30, edges(nodes, nodes, 12 * nodes)
    if layout == "a small cluster":
        graph = graph[:, (graph[0] < 6) == (graph[1] < 6)]
        graph = torch.cat([graph, edges(7, 7, 30)], 1)
        points[:6] += 4e6
    elif layout == "the farthest alone":
        graph = graph[:, (graph[0] % 3 == graph[1] % 3)]
        points[::3] += 4e6
        points[-1] = 5e6
    elif layout == "two clusters":
        graph = graph[:, graph[0] % 2 == graph[1] % 2]
        points[::2] += 4e6
        points[1::2] -= 4e6
    else:
        points += 4e6
    return points, graph


def assert_as_accurate(found, theirs, exact):
    for ours_part, their_part, exact_part in zip(found, theirs, exact, strict=True):
        error, allowed = ((part - exact_part).abs().max() for part in (ours_part, their_part))
        assert error <= 10 * allowed + 1e-7 * exact_part.abs().max()


class Summed(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, y=-x)

    def message(self, x_j, y_i):
        return x_j + y_i


GEOMETRIC = {
    "PointNetConv": (lambda: pyg.PointNetConv(nn.Linear(19, 16), aggr="sum"), "x pos"),
    "PointNetConv, max": (lambda: pyg.PointNetConv(nn.Linear(19, 16)), "x pos"),
    "FeaStConv": (lambda: pyg.FeaStConv(16, 4, heads=3), "wide"),
    "PointGNNConv": (
        lambda: pyg.PointGNNConv(nn.Linear(16, 3), nn.Linear(19, 16), nn.Linear(16, 16)),
        "x pos",
    ),
    "a sum without a product": (Summed, "wide"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", GEOMETRIC)
def test_points_far_from_the_origin_keep_their_digits(name, layout):
    make, names = GEOMETRIC[name]
    points, graph = far_points(300, 3 if "pos" in names else 16, layout)
    features = (torch.randn(300, 16), points) if "pos" in names else (points,)

    def results(layer, dtype):
        out = layer.to(dtype)(*(each.to(dtype) for each in features), graph)
        if "max" in name or "GNN" in name or not out.requires_grad:  # near ties move gradients
            return [out.detach()]
        return [out.detach(), *torch.autograd.grad(out.sum(), list(layer.parameters()))]

    theirs = make()
    ours = fuse(copy.deepcopy(theirs))
    found = results(ours, torch.float32)
    assert_as_accurate(found, results(theirs, torch.float32), results(theirs, torch.float64))
    assert fp.report(ours)[0].fused


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edge_function_keeps_the_digits_of_a_difference(layout):
    points, graph = far_points(300, 16, layout)
    A, W = ft.from_edge_index(graph, 300), torch.randn(16, 8)
    X = points.numpy()
    found = fm.aggregate(A, lambda x, y: (x - y) @ W.numpy(), fm.rows(X), fm.cols(X))
    plain = [
        scatter((P[graph[1]] - P[graph[0]]) @ W.to(P.dtype), graph[1], 0, 300)
        for P in (points, points.double())
    ]
    assert_as_accurate([torch.from_numpy(found)], plain[:1], plain[1:])


def test_ordinary_features_still_move_their_products_to_the_vertices():
    layer = check(pyg.EdgeConv(nn.Linear(16, 4), "sum"), leaf(12, 8), edges())
    assert fp.report(layer)[0].reason == "prebuilt kernels"


# Gradients that are cut


def softmax_with(cut):
    def message(layer, x, y, e, index):
        def step(name, compute):
            with torch.set_grad_enabled(cut != f"{name} under no_grad"):
                value = compute()
            return value.detach() if cut == f"{name} detached" else value

        score = step("score", lambda: (x * y).sum(-1, keepdim=True))
        top = scatter(score.detach(), index, 0, len(layer.x), "max")
        power = step("power", lambda: (score - top[index]).exp())
        total = step("total", lambda: scatter(power, index, 0, len(layer.x)))
        total = step("padded", lambda: total + 1e-16)
        total = step("gathered", lambda: total[index])
        return y * step("quotient", lambda: power / total)

    return message


@pytest.mark.parametrize("how", ["detached", "under no_grad"])
@pytest.mark.parametrize("step", ["score", "power", "total", "padded", "gathered", "quotient", ""])
def test_a_softmax_with_a_cut_gradient(step, how):
    same(Own(softmax_with(f"{step} {how}")), *given(), calls=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x, y, e, i: y * (x > s.mu),
        lambda s, x, y, e, i: torch.where(s.lin(x) + e > s.mu, x, y),
        lambda s, x, y, e, i: y * torch.sign(x - s.mu),
        lambda s, x, y, e, i: y * (x + s.mu) ** 0,
        lambda s, x, y, e, i: y + torch.zeros_like(x * s.mu),
    ],
)
def test_a_parameter_has_a_gradient_where_pytorch_gives_it_one(function):
    check(Own(function), *given())


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x, y, e, i: torch.max(y * e, torch.zeros_like(y)),
        lambda s, x, y, e, i: torch.minimum(torch.ones_like(y), x - y),
        lambda s, x, y, e, i: torch.maximum(y, torch.zeros_like(y)) * e,
        lambda s, x, y, e, i: y * (x * y).max(-1, keepdim=True).values,
        lambda s, x, y, e, i: e * y.min(dim=1)[0].unsqueeze(1),
        lambda s, x, y, e, i: y * (x * y).amax(-1, keepdim=True),
        lambda s, x, y, e, i: (x - y).clamp(0, 1) + F.hardtanh(x + y) + F.relu6(x - y),
        lambda s, x, y, e, i: (x - y).abs() + F.leaky_relu(x - y) + F.relu(x * y) + F.elu(x - y),
    ],
)
def test_derivatives_at_ties_and_kinks(function):
    x, graph, e = given()
    check(Own(function), x.detach().round().requires_grad_(), graph, e)


def test_the_sign_of_nan_is_zero():
    x, graph, e = given()
    x = x.detach().index_fill(0, torch.tensor([1]), torch.nan)
    for function in (lambda s, x, y, e, i: (x - y).sign(), lambda s, x, y, e, i: y.sign()):
        assert_close(fuse(Own(function))(x, graph, e), Own(function)(x, graph, e))


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x, y, e, i: y * e[:, :1] / 1e-40,
        lambda s, x, y, e, i: y * e[:, :1] / s.tiny,
        lambda s, x, y, e, i: y * e[:, :1] / (x.abs() + s.tiny),
        lambda s, x, y, e, i: x * e[:, :1] / (y.abs() + s.tiny),
    ],
)
def test_dividing_by_a_subnormal(function):
    x, graph, e = given()
    theirs, x, e = Own(function, tiny=torch.tensor(1e-40)), x.float() * 1e-39, e.float()
    with torch.no_grad():
        assert_close(
            fuse(copy.deepcopy(theirs))(x, graph, e), theirs(x, graph, e), atol=2e-3, rtol=1e-4
        )


@pytest.mark.parametrize(
    "cast",
    [
        lambda z: z.to(torch.bfloat16).double(),
        lambda z: z.half().double(),
        lambda z: z.float().double(),
        lambda z: z.type_as(torch.ones(1)).type(torch.float64),
        lambda z: z.long().double() + z,
    ],
)
def test_a_cast_rounds(cast):
    same(Own(lambda s, x, y, e, i: cast(y * e) * x), *given(), calls=1)


def test_an_edge_function_refuses_a_cast_that_rounds():
    A, X = ft.from_edge_index(edges(), 12), torch.randn(12, 4)
    with pytest.raises(TypeError, match="converts a value from float32 to bfloat16"):
        ft.aggregate(A, lambda y: y.to(torch.bfloat16).float(), fm.cols(X))
    with pytest.raises(TypeError, match="converts a value from float32 to float16"):
        fm.aggregate(A, lambda y: y.astype(np.float16), fm.cols(X.numpy()))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_the_gradient_of_returned_attention_weights(name):
    theirs, x, graph = getattr(pyg, name)(4, 3, 2).double(), leaf(12, 4), edges()
    gradients = []
    for layer in (ours := fuse(copy.deepcopy(theirs)), theirs):
        out, (_, weights) = layer(x, graph, return_attention_weights=True)
        gradients.append(torch.autograd.grad(out.sin().sum() + weights.square().sum(), weights))
    assert_close(*gradients)
    assert fp.report(ours)[0].fused


def test_the_gradient_of_a_tensor_that_the_layer_keeps():
    def message(layer, x, y, e, index):
        layer.gate = softmax((x * y).sum(-1, keepdim=True), index)
        return layer.gate * y

    theirs, arguments = Own(message), given()
    for layer in (ours := fuse(copy.deepcopy(theirs)), theirs):
        out = layer(*arguments)
        layer.gate.retain_grad()
        out.sin().sum().backward()
    assert_close(ours.gate.grad, theirs.gate.grad)
    assert fp.report(ours)[0].fused


def test_a_hook_that_a_kernel_has_passed_by_raises():
    def message(layer, x, y, e, index):
        elsewhere.append(x * y)
        return elsewhere[0].tanh()

    elsewhere = []
    out = fuse(Own(message))(*given())
    elsewhere[0].retain_grad()
    with pytest.raises(RuntimeError, match="call it where the tensor is made"):
        out.sum().backward()


def test_a_hook_on_the_scores_of_a_softmax():
    def message(layer, x, y, e, index):
        scores = (x * y).sum(-1, keepdim=True)
        weights = softmax(scores, index)
        scores.register_hook(lambda G: 2 * G)
        return weights * y

    same(Own(message), *given(), calls=1)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile's, for any such argument
@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.view(torch.int64).double().sign() + z,
        lambda z: z.view(-1, 2).softmax(1).view(-1, 4),
        lambda z: z.sum(np.int64(1), True) + z[()],
        lambda z: z.permute(1, 0).cumsum(1).T,
        lambda z: F.layer_norm(z, z.shape),
        lambda z: z * (z[:, 0] @ z.new_ones(len(z), 4)),
        lambda z: z.sum(1, keepdim=True, dtype=z.dtype),
        lambda z: torch.compile(gated, backend="eager")(z),
    ],
)
def test_unusual_spellings_run_pytorchs_code(function):
    same(Own(lambda s, x, y, e, i: function(x * y)), *given(), calls=1)


# Writes after a read

WRITES = {
    "assigning data": lambda t: setattr(t, "data", t.data + 1),
    "data in place": lambda t: t.data.mul_(2),
    "numpy": lambda t: t.detach().numpy().__iadd__(1),
    "dlpack": lambda t: torch.from_dlpack(t.detach()).add_(1),
    "out": lambda t: torch.add(t.detach(), 1, out=t.detach()),
    "foreach": lambda t: torch._foreach_add_([t.data], 1),
    "an operator": lambda t: torch.ops.aten.add_.Scalar(t.data, 1),
    "init": lambda t: nn.init.constant_(t, 0.5),
    "inplace": lambda t: F.relu(t.data, True),
    "max_norm": lambda t: F.embedding(torch.tensor([0]), t.view(-1, 4), max_norm=0.1),
}


@each_size
@pytest.mark.parametrize("target", ["mu", "x"])
@pytest.mark.parametrize("write", WRITES)
def test_a_value_is_that_at_the_time_of_the_operation(write, target, nodes):
    def message(layer, x, y, e, index):
        before = (y - layer.mu).tanh()
        WRITES[write](getattr(layer, target))
        return before * (x + layer.mu)

    same(Own(message), *given(nodes))


@each_size
def test_an_array_that_shares_a_tensors_memory_may_change(nodes):
    def message(layer, x, y, e, index):
        before = y * torch.from_numpy(layer.array)[index].detach().clone()
        layer.array += 1
        return before

    same(Own(message, array=np.ones((nodes, 4))), *given(nodes))


def test_edge_features_that_change_unseen_within_a_message_raise():
    def message(layer, x, y, e, index):
        before = y * e
        array[:] = 0
        return before

    x, graph, e = given()
    array = e.detach().numpy()
    with pytest.raises(RuntimeError, match="changed through NumPy"):
        fuse(Own(message))(x, graph, e)


@each_size
def test_a_batch_norm_in_evaluation_and_then_in_training(nodes):
    def message(layer, x, y, e, index):
        before = layer.norm.eval()(y + x)
        layer.norm.train()(layer.x)
        return before.detach() * y

    same(Own(message, norm=nn.BatchNorm1d(4)), *given(nodes))


@each_size
def test_an_embedding_that_renormalises_itself(nodes):
    def message(layer, x, y, e, index):
        before = y + layer.table.weight[index]
        return before * layer.table(index)

    same(Own(message, table=nn.Embedding(nodes, 4, max_norm=0.5)), *given(nodes))


@each_size
def test_a_parameter_may_change_before_the_backward_pass(nodes):
    theirs, arguments = Own(lambda s, x, y, e, i: (y - s.mu + x).tanh()).double(), given(nodes)
    gradients = []
    for layer in (fuse(copy.deepcopy(theirs)), theirs):
        out = layer(*arguments)
        with torch.no_grad():
            layer.mu += 1
        gradients.append(torch.autograd.grad(out.sum(), [arguments[0], layer.mu]))
    assert_close(*gradients)


@pytest.mark.parametrize("width", [2, 8])
@pytest.mark.parametrize("write", ["numpy", "data in place", "assigning data"])
def test_edge_features_that_are_refilled_before_the_backward_pass(write, width):
    theirs, x, graph = pyg.GINEConv(nn.Linear(width, 2)).double(), leaf(12, width), edges()
    e = torch.from_numpy(np.random.default_rng(0).normal(size=(100, width)))
    (wanted,) = torch.autograd.grad(theirs(x, graph, e).sum(), x)
    out = fuse(theirs)(x, graph, e)
    WRITES[write](e)
    if width == 8 and write != "assigning data":
        with pytest.raises(RuntimeError, match="edge features have been modified"):
            out.sum().backward()
    else:
        assert_close(torch.autograd.grad(out.sum(), x)[0], wanted)


def test_a_cached_graph_belongs_to_its_layer():
    x, graph = leaf(12, 4), edges()
    theirs = nn.ModuleList([pyg.GCNConv(4, 3, cached=cached) for cached in (True, True, False)])
    results = []
    for layers in (fuse(copy.deepcopy(theirs.double())), theirs):
        for layer in layers:
            layer(x, graph)
        ends, weights = layers[0]._cached_edge_index
        ends.data[0, :50], weights.data[50:] = 0, 2
        results.append([outcome(layer, x, graph) for layer in layers])
    assert_close(*results)


def test_a_message_that_changes_its_weights_spoils_no_later_call():
    class Doubling(pyg.GCNConv):
        def message(self, x_j, edge_weight):
            edge_weight.data *= 2
            return super().message(x_j, edge_weight)

    def double(layer, inputs):
        inputs[0]["edge_weight"].data.mul_(2)

    hooked = pyg.GCNConv(4, 3)
    hooked.register_message_forward_pre_hook(double)
    x, graph = leaf(12, 4), edges()
    for theirs in (Doubling(4, 3).double(), hooked.double()):
        ours = fuse(copy.deepcopy(theirs))
        for _ in range(3):
            assert_close(outcome(ours, x, graph), outcome(theirs, x, graph))


# Code that is not followed


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z**3

    @staticmethod
    def backward(ctx, G):
        return 2 * ctx.saved_tensors[0] ** 2 * G  # not the true derivative, so that it shows


class HalvedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.mark_dirty(z)
        return z.div_(2)

    @staticmethod
    def backward(ctx, G):
        return 3 * G


def gated(z: torch.Tensor) -> torch.Tensor:
    return z * torch.sigmoid(z)


def after_a_write(z):
    z[:, 0] = z[:, 1]
    return Cubed.apply(z)


FOREIGN = {
    "Function": Cubed.apply,
    "Function in place": lambda z: HalvedInPlace.apply(z) + z,
    "Function after a write": after_a_write,
    "Function twice": lambda z: Cubed.apply(z) + Cubed.apply(z.mul(2).tanh()) + z,
    "TorchScript": lambda z: torch.jit.script(gated)(z) + z,
    "vmap": lambda z: torch.vmap(lambda row: row * row.sum())(z),
    "func.grad": lambda z: torch.func.grad(lambda w: (w * w * z).sum())(z),
    "checkpoint": lambda z: checkpoint(gated, z, use_reentrant=False).atan(),
}


class Remembering(Own):
    def forward(self, x, edge_index, e):
        self.memory += x.detach()
        self.calls += 1
        x = x * 1
        x += super().forward(x, edge_index, e)
        return x


@each_size
@pytest.mark.parametrize("name", FOREIGN)
def test_every_side_effect_happens_once(name, nodes):
    if name == "checkpoint" and torch.__version__ < "2.8":
        pytest.skip("PyTorch does not show its saving hooks")

    def count(module, inputs, output):
        module.calls += 1

    theirs = Remembering(lambda s, x, y, e, i: FOREIGN[name](s.lin(x - y) * e / 4), calls=0)
    theirs.register_buffer("memory", torch.zeros(nodes, 4))
    theirs.lin.calls = 0
    theirs.lin.register_forward_hook(count)
    ours = same(theirs, *given(nodes))
    assert (ours.calls, ours.lin.calls) == (2, 2)


def test_a_function_of_a_softmax_and_its_second_derivative():
    def message(layer, x, y, e, index):
        score = layer.lin(x * y)
        power = (score - scatter(score.detach(), index, 0, 12, "max")[index]).exp()
        total = scatter(power, index, 0, 12)
        return Cubed.apply(power / total[index]) * Cubed.apply(total)[index] * y

    theirs, (x, graph, e) = Own(message).double(), given()

    def curvature(layer):
        (first,) = torch.autograd.grad(layer(x, graph, e).sin().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), [x, layer.lin.weight])

    assert_close(curvature(fuse(copy.deepcopy(theirs))), curvature(theirs))


def test_a_function_gets_the_gradient_of_the_dropout_that_it_saw():
    layer = fuse(Own(lambda s, x, y, e, i: HalvedInPlace.apply(F.dropout(y * e, 0.5))))
    x, e = torch.ones(500, 4, requires_grad=True), torch.ones(500, 4)
    out = layer(x, torch.arange(500).repeat(2, 1), e)
    assert 0.4 < out.mean() < 0.6
    assert_close(torch.autograd.grad(out.sum(), x)[0], 6 * out)


@pytest.mark.parametrize(
    "message",
    [
        lambda s, x, y, e, i: (x * y).narrow(1, 1, 2).repeat(1, 2) * y.select(-1, 0)[:, None],
        lambda s, x, y, e, i: torch.cat([x[:, :3].cross(y[:, 1:], -1), e[:, :1]], 1),
        lambda s, x, y, e, i: F.rms_norm(x + y, (4,), s.mu),
    ],
)
def test_narrow_select_cross_and_rms_norm(message):
    check(Own(message), *given())


def test_a_fault_of_ours_is_not_swallowed(monkeypatch):
    def broken(*arguments):
        raise ValueError("a fault in the lowering")

    monkeypatch.setattr("fusedmm.torch.fusion.runner.lowered", broken)
    with pytest.raises(ValueError, match="a fault in the lowering"):
        fuse(pyg.GraphConv(4, 3).double())(*given()[:2])


def test_a_negative_type_is_out_of_range_where_pytorch_says_so():
    x, graph, _ = given()
    kinds, table = torch.randint(-1, 3, (100,)), torch.randn(3, 4, dtype=x.dtype)
    check(Own(lambda s, x, y, e, i: y * table[e]), x, graph, kinds)
    with pytest.raises(IndexError):
        fuse(Own(lambda s, x, y, e, i: y * F.embedding(e, table)))(x, graph, kinds)


# Storage


def test_a_reversible_network():
    def block():
        return pyg.GroupAddRev(pyg.SAGEConv(4, 4), num_groups=2)

    theirs, (x, graph) = nn.ModuleList([block(), block()]).double(), (leaf(12, 8), edges())
    gradients = []
    for blocks in (fuse(copy.deepcopy(theirs)), theirs):
        blocks[1](blocks[0](x * 1, graph), graph).sin().sum().backward()
        gradients.append([parameter.grad for parameter in blocks.parameters()])
    assert_close(*gradients)


CALLS = {
    "SAGEConv": lambda x, g: fuse(pyg.SAGEConv(4, 3, "max"))(x, g),
    "SimpleConv": lambda x, g: fuse(pyg.SimpleConv())(x, g),
    "GATConv": lambda x, g: fuse(fp.GATConv(4, 3, bias=False))(x, g),
    "EdgeConv": lambda x, g: fuse(pyg.EdgeConv(nn.Tanh(), "sum"))(x, g),
    "spmm": lambda x, g: ft.spmm(ft.from_edge_index(g, 12), x),
    "edge_dot": lambda x, g: ft.edge_dot(ft.from_edge_index(g, 12), x, x),
    "aggregate": lambda x, g: ft.aggregate(ft.from_edge_index(g, 12), torch.tanh, fm.cols(x)),
    "with NumPy's result": lambda x, g: torch.tensor(ft.from_edge_index(g, 12) @ x.detach()),
}


@pytest.mark.parametrize("name", CALLS)
def test_tensors_stay_resizable(name):
    x, graph = torch.randn(12, 4, requires_grad=True), edges()
    for _ in range(2):  # the second call takes a shorter way
        out = CALLS[name](x, graph)
    gradients = torch.autograd.grad(out, x, torch.ones_like(out)) if out.requires_grad else ()
    for tensor in (x, graph, out, *gradients):
        assert tensor.untyped_storage().resizable()
