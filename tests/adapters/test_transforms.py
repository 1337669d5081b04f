"""Every function under every transform of PyTorch's."""

import numpy as np
import pytest
import torch
from per_edge import gallery, marked_like, unmarked
from random_functions import random_entry
from tensor_inputs import edges, leaf
from test_operators import CALLS, A, P, call_and_leaves
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import fusedmm as fm
import fusedmm.torch as ft

transform_warnings = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning",
    "ignore:`torch.jit.(trace|script)",
    "ignore:There is a performance drop",
)
# The compiled passes are held to the NumPy ones elsewhere, and compiling would take minutes.
pytestmark = [transform_warnings, pytest.mark.usefixtures("in_numpy")]
ENTRIES = gallery(A, 4, np.float64) | {
    f"random {k}": lambda k=k: random_entry(A, k, steps=10) for k in range(8)
}
STEADY = [name for name in (*CALLS, *ENTRIES) if name != "dropout"]


def case(name):
    """A function of floating tensors, and those."""
    if name in CALLS:
        return call_and_leaves(name)
    entry = ENTRIES[name]()
    tensors = [torch.tensor(np.asarray(unmarked(each))) for each in entry.operands]

    def call(*reals):
        given = iter(reals)
        every = [next(given) if t.is_floating_point() else t for t in tensors]
        return entry._replace(operands=tuple(map(marked_like, entry.operands, every)))(P, ft)

    return call, [t.clone().requires_grad_() for t in tensors if t.is_floating_point()]


@pytest.mark.parametrize("name", [*CALLS, *ENTRIES])
def test_both_modes_and_second_derivatives(name):
    call, leaves = case(name)
    is_steady = name != "dropout"  # PyTorch's batched checks allow no random draws
    assert gradcheck(
        call,
        leaves,
        eps=1e-7,
        fast_mode=True,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=is_steady,
    )
    assert gradgradcheck(call, leaves, eps=1e-7, fast_mode=True, check_fwd_over_rev=True)


def transformed(call, x):
    def loss(x):
        return call(x).sin().sum()

    return {
        "jvp": func.jvp(call, (x,), (x.cos(),)),
        "grad": func.grad(loss)(x),
        "jacrev": func.jacrev(call)(x),
        "jacfwd": func.jacfwd(call)(x),
        "hessian": func.hessian(loss)(x),
        "vmap": func.vmap(func.grad(loss))(torch.stack([x, 2 * x])),
    }


@pytest.mark.parametrize("name", STEADY)
def test_torch_func_agrees_with_the_fused_passes(name):
    whole, (x, *others) = case(name)

    def call(x):
        return whole(x, *(each.detach() for each in others))

    def loss(x):
        return call(x).sin().sum()

    x, functional = x.detach(), torch.autograd.functional
    jacobian = functional.jacobian(call, x)
    wanted = {
        "jvp": (call(x), torch.tensordot(jacobian, x.cos(), x.ndim)),
        "grad": functional.jacobian(loss, x),
        "jacrev": jacobian,
        "jacfwd": jacobian,
        "hessian": functional.hessian(loss, x),
        "vmap": torch.stack([functional.jacobian(loss, each) for each in (x, 2 * x)]),
    }
    assert_close(transformed(call, x), wanted)


@pytest.mark.parametrize("name", STEADY)
def test_a_trace_follows_its_inputs(name):
    call, leaves = case(name)
    doubled = [2 * each.detach() for each in leaves]
    assert_close(torch.jit.trace(call, tuple(leaves))(*doubled), call(*doubled))


def test_a_tangent_reaches_the_neighbours_of_a_graph_made_inside():
    ends, x = torch.tensor([[0, 1], [2, 2]]), torch.tensor([[1.0], [2.0], [4.0]])
    _, tangent = func.jvp(lambda a: ft.spmm(ft.from_edge_index(ends), a), (x,), (x * 0 + 1,))
    assert tangent.tolist() == [[0], [0], [2]]


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_trace_follows_its_edge_index(reduce, is_transposed):
    def call(x, ends):
        plan = ft.from_edge_index(ends, x.shape[0])
        return ft.spmm(plan.T if is_transposed else plan, x, reduce=reduce, empty=7)

    traced, other = (
        torch.jit.trace(call, (leaf(9, 2), edges(9, 9, 60))),
        (leaf(12, 2), edges(12, 12, 31)),
    )
    assert_close(traced(*other), call(*other))


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_trace_follows_its_sparse_tensor(layout):
    def call(x, ends, values):
        matrix = torch.sparse_coo_tensor(ends, values, (9, 9)).coalesce()
        return ft.spmm(matrix.to_sparse_csr() if layout == "csr" else matrix, x)

    first, other = ((leaf(9, 2), edges(9, 9, count), leaf(count)) for count in (60, 31))
    assert_close(torch.jit.trace(call, first)(*other), call(*other))


def test_a_trace_follows_the_edges_of_a_plan_with_other_values():
    def call(x, ends):
        return ft.spmm(ft.from_edge_index(ends, 9).with_values(np.arange(60.0)), x)

    other = leaf(9, 2), edges(9, 9, 60)
    assert_close(torch.jit.trace(call, (leaf(9, 2), edges(9, 9, 60)))(*other), call(*other))


def test_a_maximum_keeps_its_winners_though_its_input_changes():
    x, G = leaf(3, 2), leaf(4, 2)
    h = x * 1
    top = ft.spmm(P, h, reduce="max")
    _, wanted = func.jvp(lambda a: ft.spmm(P, a, reduce="max"), (x,), (torch.ones_like(x),))
    h.neg_()
    (first,) = torch.autograd.grad(top, x, G, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), G)[0], wanted)


def test_an_array_that_changes_before_the_backward_pass():
    x, w, scale = leaf(3), np.ones(8), np.ones(1)
    Z = ft.aggregate(P, lambda y, w: scale * w * y, fm.cols(x), fm.edges(w))
    w *= 5
    scale *= 5
    Z.sum().backward()
    assert x.grad.tolist() == np.bincount(A.col).tolist()
