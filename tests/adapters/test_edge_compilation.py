"""Edge functions within one graph of torch.compile."""

import sys
import types

import numpy as np
import per_edge
import pytest
import scipy.special
import torch
from per_edge import gallery
from random_functions import random_entry
from support import matrix
from test_edge_gradients import leaf, on_tensors
from torch import nn

import fusedmm as fm
import fusedmm.torch as ft
from fusedmm.torch import _compat

pytestmark = [
    pytest.mark.skipif(_compat.wrap_subgraph is None, reason="PyTorch cannot record a subgraph"),
    pytest.mark.filterwarnings("ignore:The .grad attribute"),  # PyTorch's own, at a graph break
    pytest.mark.usefixtures("in_numpy"),
]

A = matrix([0, 3, 1, 0, 17, 2, 30, 5], 9, np.float64)
P = fm.plan(A)
TABLE, LAYER = leaf(3, 4), nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True)).double()
ARRAY, KINDS = np.linspace(1, 2, 4), torch.arange(A.nnz) % 3


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def assert_same(fast, function, *inputs, held=()):
    """The results agree, and so do the gradients of the inputs and of the held tensors."""
    leaves = [t for t in (*inputs, *held) if isinstance(t, torch.Tensor) and t.requires_grad]

    def step(call):
        Z = call(*inputs)
        return Z, torch.autograd.grad(Z.square().sum(), leaves, allow_unused=True)

    torch.testing.assert_close(step(fast), step(function))


def with_three_operands(fn, **options):
    return lambda X, Y: ft.aggregate(P, fn, fm.rows(X * 2), fm.cols(Y), fm.edges(KINDS), **options)


FUNCTIONS = {
    "a held tensor": lambda x, y, k: torch.tanh((x - y) @ TABLE.T) * 2.5,
    "a module": lambda x, y, k: LAYER(x * y),
    "a table": lambda x, y, k: TABLE[k] * y * TABLE.max(0)[0],
    "numpy": lambda x, y, k: np.exp(x) * y + np.linalg.norm(y) - ARRAY,
    "numpy's methods": lambda x, y, k: y[::-1].max(axis=0) * x.dot(TABLE.T),
    "reflected operators": lambda x, y, k: (1 - y) / (3 / x) + 2**y * (x > 0) + x**2,
    "only compared": lambda x, y, k: torch.where(x > 0, y, -y),
}


@pytest.mark.parametrize("name", list(FUNCTIONS))
def test_one_graph(name):
    model = with_three_operands(FUNCTIONS[name], empty=1.0)
    assert_same(compiled(model), model, leaf(8, 4), leaf(9, 4), held=[TABLE, *LAYER.parameters()])


@pytest.mark.parametrize("reduce", ["mean", "max", "softmax", None])
def test_each_reduction_on_plans_of_other_sizes(reduce):
    def fn(x, y):
        message = torch.tanh(x @ TABLE.T) * torch.sin(y @ TABLE.T)
        return (message.sum(), message) if reduce == "softmax" else message

    def model(plan, X, Y):
        if reduce is None:
            return ft.edgewise(plan, fn, fm.rows(X), fm.cols(Y), schedule=SCHEDULE)
        return ft.aggregate(plan, fn, fm.rows(X), fm.cols(Y), reduce=reduce)

    fast = compiled(model)
    for B in (A, matrix([20, 0, 31], 5), matrix([0, 0], 3)):
        inputs = fm.plan(B), leaf(B.shape[0], 4), leaf(B.shape[1], 4)
        assert_same(fast, model, *inputs, held=[TABLE])


SCHEDULE = fm.Schedule(feature_tile=2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin, self.scale, self.act = nn.Linear(4, 4).double(), 2.0, torch.tanh

    def forward(self, Y):
        gate = Y.mean(0)
        return ft.aggregate(P, lambda y: self.scale * self.act(self.lin(y)) * gate, fm.cols(Y))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_no_held_value_goes_stale(backend):
    model = Model()
    fast = compiled(model, backend)
    changes = [
        lambda: None,
        lambda: model.lin.weight.data.mul_(2),
        lambda: setattr(model, "lin", nn.Linear(4, 4).double()),
        lambda: setattr(model, "act", torch.sin),
        *(lambda k=k: setattr(model, "scale", k / 4) for k in range(12)),  # over Dynamo's limit
    ]
    for change in changes:
        change()
        assert_same(fast, model, leaf(9, 4), held=list(model.parameters()))


def test_an_array_does_not_widen_the_result():
    def model(Y):
        return ft.aggregate(P, lambda y: y * ARRAY * np.arange(4.0), fm.cols(Y))

    assert_same(compiled(model), model, leaf(9, 4, dtype=torch.float32))


def test_each_call_is_tested_for_cancellation():
    B, W = fm.plan(matrix([40] * 9, 9)), leaf(16, 16, dtype=torch.float32)

    def model(X):
        return ft.aggregate(B, lambda x, y: torch.tanh((x - y) @ W), fm.rows(X), fm.cols(X))

    fast = compiled(model)
    for offset in (0, 1e5, 0):
        X = (torch.randn(9, 16) + offset).requires_grad_()
        assert_same(fast, model, X, held=[W])


def test_dropout_draws_anew_and_the_gradient_sees_the_same_draws():
    fast = compiled(lambda E: ft.edgewise(P, nn.functional.dropout, fm.edges(E)))
    E = torch.ones(A.nnz, 4, requires_grad=True)
    first, second = fast(E), fast(E)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), E)[0], first)


@pytest.mark.parametrize("fn", [lambda x, y, k: scipy.special.expit(y), lambda x, y, k: y / y.size])
def test_what_dynamo_cannot_follow_breaks_the_graph(fn):
    model = with_three_operands(fn)
    assert_same(compiled(model, fullgraph=False), model, leaf(8, 4), leaf(9, 4))


def test_errors_are_those_of_an_eager_call():
    with pytest.raises(TypeError, match="fn uses PyTorch's sort"):
        compiled(lambda Y: ft.aggregate(P, torch.sort, fm.cols(Y)), fullgraph=False)(leaf(9, 4))
    with pytest.raises(ValueError, match=r"operand 0, in cols\(\), has shape \(8, 4\)"):
        compiled(lambda Y: ft.aggregate(P, torch.sin, fm.cols(Y)))(leaf(8, 4))


@pytest.mark.filterwarnings("ignore:Tensor.T is deprecated", "ignore:The use of `x.T`")
@pytest.mark.parametrize("name", [*gallery(A), *range(14)])
def test_any_function_gives_the_eager_result(name, monkeypatch):
    example = types.ModuleType("example")  # Dynamo imports the module of a function that it follows
    vars(example).update(per_edge._EXAMPLE)
    monkeypatch.setitem(sys.modules, example.__name__, example)
    entry = gallery(A, 12, np.float64)[name]() if isinstance(name, str) else random_entry(A, name)
    _, tensors = on_tensors(A, entry)
    marks = [getattr(operand, "side", 0) for operand in entry.operands]

    def model(*tensors):
        marked = [(t, fm.rows(t), fm.cols(t), fm.edges(t))[s] for s, t in zip(marks, tensors)]  # noqa: B905
        if entry.reduce is None:
            return ft.edgewise(P, entry.fn, *marked)
        return ft.aggregate(P, entry.fn, *marked, reduce=entry.reduce)

    assert_same(compiled(model, fullgraph=False), model, *tensors)
