"""Second and third derivatives of edge programs, which are edge programs too."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from per_edge import gallery
from random_functions import random_entry
from support import matrix
from test_edge_gradients import A, leaf, on_tensors, without_duplicates
from torch.utils._python_dispatch import TorchDispatchMode

import fusedmm as fm
import fusedmm.torch as ft
from fusedmm.torch import _interpreter

B = fm.plan(without_duplicates(A))
REDUCTIONS = ["sum", "mean", "max", "min", "softmax", None]


@pytest.fixture
def only_fused(monkeypatch):
    monkeypatch.delattr(_interpreter, "run")


def gradgradcheck(call, tensors):
    return torch.autograd.gradgradcheck(call, tensors, atol=1e-5, rtol=1e-4, fast_mode=True)


def layer(P, reduce):
    def fn(x, y, w, W):
        message = w * torch.tanh((x - y) @ W) * torch.sin(y)
        return ((x * y).sum(), message) if reduce == "softmax" else message

    def call(X, Y, w, W):
        operands = fm.rows(X), fm.cols(Y), fm.edges(w), W
        if reduce is None:
            return ft.edgewise(P, fn, *operands)
        return ft.aggregate(P, fn, *operands, reduce=reduce)

    return call


def leaves_for(P, width=3):
    return [leaf(P.shape[0], width), leaf(P.shape[1], width), leaf(P.nnz), leaf(width, width)]


def derivative_of(call):
    return lambda *t: torch.autograd.grad(call(*t).sin().sum(), t, create_graph=True)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_second_derivative(compiled_or_not, only_fused, reduce):
    call, leaves = layer(B, reduce), leaves_for(B)
    assert gradgradcheck(call, leaves)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_third_derivative(in_numpy, only_fused, reduce):
    assert gradgradcheck(derivative_of(layer(B, reduce)), leaves_for(B))


@pytest.mark.parametrize("name", [*gallery(A), *range(20)])
def test_any_function(in_numpy, only_fused, name):
    C = without_duplicates(A)
    entry = gallery(C, 6, np.float64)[name]() if isinstance(name, str) else random_entry(C, name)
    assert gradgradcheck(*on_tensors(C, entry))


def test_a_norm_of_zero_has_finite_derivatives(compiled_or_not, only_fused):
    loops, X = sp.csr_array(np.ones((3, 3))), leaf(3, 2)

    def forces(X):
        lengths = ft.aggregate(loops, lambda x, y: np.linalg.norm(x - y), fm.rows(X), fm.cols(X))
        return torch.autograd.grad(lengths.sum(), X, create_graph=True)

    assert torch.autograd.gradcheck(forces, [X])


@pytest.mark.parametrize("reduce", ["max", "softmax"])
def test_no_edges_give_zeros(in_numpy, reduce):
    P = fm.plan(matrix([0, 0], 3))
    leaves = leaves_for(P)
    first = derivative_of(layer(P, reduce))(*leaves)
    second = torch.autograd.grad(sum(each.sum() for each in first), leaves)
    assert not any(each.any() for each in second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_first_of_tied_edges_wins_again(compiled_or_not, dtype):
    E = torch.ones(6, 2, dtype=dtype, requires_grad=True)
    Z = ft.aggregate(matrix([0, 3, 3], 4), np.square, fm.edges(E), reduce="max")
    (first,) = torch.autograd.grad(Z.sum(), E, create_graph=True)
    assert torch.autograd.grad(first.sum(), E)[0][:, 0].tolist() == [2, 0, 0, 2, 0, 0]


class Passing(TorchDispatchMode):
    """Under any mode, calls go through the custom operators."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("reduce", ["sum", "max", "softmax"])
def test_through_the_operators(in_numpy, only_fused, reduce):
    leaves = leaves_for(B)

    def second():
        first = derivative_of(layer(B, reduce))(*leaves)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    with Passing():
        by_operators = second()
    torch.testing.assert_close(by_operators, second())


@pytest.mark.parametrize("reduce", ["max", "softmax"])
def test_nothing_grows_as_edges_times_width(reduce):
    dense, width = fm.plan(sp.csr_array(np.ones((300, 400)))), 16
    leaves = leaves_for(dense, width)
    with torch.profiler.profile(profile_memory=True) as profile:
        first = derivative_of(layer(dense, reduce))(*leaves)
        torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
    largest = max(
        event.self_cpu_memory_usage for event in profile.events() if not event.cpu_children
    )
    assert dense.nnz * 8 <= largest < dense.nnz * 8 * width / 4


def test_a_loss_on_the_forces_of_a_fused_layer(only_fused):
    geometric = pytest.importorskip("torch_geometric.nn")
    from fused_support import edges, fuse

    from fusedmm.pyg import report

    class Potential(geometric.MessagePassing):
        def __init__(self):
            super().__init__("sum")
            self.radial = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.SiLU()).double()

        def forward(self, pos, edge_index):
            return self.propagate(edge_index, pos=pos)

        def message(self, pos_i, pos_j):
            return self.radial((pos_i - pos_j + 0.1).norm(dim=-1, keepdim=True))

    def gradients(model):
        (forces,) = torch.autograd.grad(model(pos, graph).sin().sum(), pos, create_graph=True)
        return torch.autograd.grad(forces.square().sum(), [pos, *model.parameters()])

    model, pos, graph = Potential(), leaf(12, 3), edges()
    by_pyg = gradients(model)
    torch.testing.assert_close(gradients(fuse(model)), by_pyg)
    assert [record.reason for record in report(model) if not record.fused] == []
