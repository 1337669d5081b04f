"""A repeated call on a plan skips the tracing, and gives what a first call would."""

import numpy as np
import pytest
from gpu_support import IS_REAL, needs_shim, up
from shim import runtime
from support import forced, matrix

import fusedmm as fm
from fusedmm._backends.cuda import backend, cusparse
from fusedmm._core import devices
from fusedmm._planning.strategies import Mapping

A = matrix([0, 3, 1, 30, 700], 13).astype(np.float32)


def test_a_repeated_call_is_not_traced_again(monkeypatch):
    P, calls = forced(A, Mapping(edges_per_group=16)), []
    for seed in range(2):
        X, Y = (np.random.default_rng(seed).random((n, 8), np.float32) for n in A.shape)
        w = np.random.default_rng(seed).random(A.nnz, np.float32)
        calls.append(
            [
                (fm.spmm, (Y,), {}),
                (fm.spmm, (Y,), {"values": w}),
                (fm.spmv, (Y[:, 0].copy(),), {}),
                (fm.spmm, (Y,), {"weighted": False}),
                (fm.edge_dot, (X, Y), {}),
                (fm.fusedmm, (X, Y, "sigmoid"), {}),
                (fm.edge_softmax, (w,), {}),
                (fm.attention, (X, Y, Y), {"bias": w}),
                (fm.attention, (X, Y, Y), {"scale": 2.0}),
            ]
        )
    for listed in calls:
        for function, operands, options in listed:
            found = function(P, *map(up, operands), **{k: up(v) for k, v in options.items()})
            np.testing.assert_allclose(found.get(), function(A, *operands, **options), atol=1e-3)
        monkeypatch.setattr(backend, "Cuda", None)


def test_a_call_that_copies_its_operand_is_not_repeated():
    P = fm.plan(A)
    for seed in range(2):
        Y = np.random.default_rng(seed).random((8, 13), np.float32)
        np.testing.assert_allclose(fm.spmm(P, up(Y).T).get(), A @ Y.T, atol=1e-3)


def test_a_call_with_out_is_not_repeated():
    P, Y = fm.plan(A), np.random.default_rng(0).random((13, 8), np.float32)
    X = up(np.zeros((5, 8), np.float32))
    assert fm.fusedmm(P, X, up(Y), "gcn", out=X) is X  # which that pattern does not read
    for _ in range(2):
        np.testing.assert_allclose(fm.fusedmm(P, X, up(2 * Y), "gcn").get(), 2 * A @ Y, atol=1e-3)
        np.testing.assert_allclose(X.get(), A @ Y, atol=1e-3)
    assert fm.fusedmm(P, X, up(Y), "gcn", out=X) is X


def test_a_call_on_cusparse_is_repeated(monkeypatch):
    P = forced(A.tocoo().tocsr(), Mapping(cusparse=2))
    runtime.launches.clear()
    for seed in range(2):
        Y = np.random.default_rng(seed).random((13, 8), np.float32)
        np.testing.assert_allclose(fm.spmm(P, up(Y)).get(), A @ Y, atol=1e-3)
        monkeypatch.setattr(backend, "Cuda", None)
    assert runtime.launches == []
    assert not P._state.refused


def test_a_call_on_tensors_is_repeated_on_the_current_stream(device, monkeypatch):
    import torch

    P, Y = fm.plan(A), torch.rand(13, 8, device=device)
    fm.spmm(P, torch.rand_like(Y))
    wanted = A @ Y.cpu().numpy()
    with pytest.raises(ValueError, match="requires grad"):
        fm.spmm(P, Y.clone().requires_grad_())
    np.testing.assert_allclose(fm.spmm(P, Y._neg_view()).cpu(), -wanted, atol=1e-3)
    monkeypatch.setattr(backend, "Cuda", None)
    if IS_REAL:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # so that a launch on another stream would come too early
            np.testing.assert_allclose(fm.spmm(P, 2 * Y).cpu(), 2 * wanted, atol=1e-3)
        return
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: type("", (), {"cuda_stream": 78}))
    np.testing.assert_allclose(fm.spmm(P, Y), wanted, atol=1e-3)
    assert runtime.launches[-1][2] == 78


@needs_shim
def test_a_repeated_call_takes_its_scratch_from_pytorch(device, monkeypatch):
    import torch

    P, pools = forced(A.tocoo().tocsr(), Mapping(cusparse=2)), []
    monkeypatch.setattr(cusparse, "_multiply", lambda *given: pools.append(len(runtime.allocators)))
    for _ in range(2):
        fm.spmm(P, torch.rand(13, 8))
        monkeypatch.setattr(backend, "Cuda", None)
    assert pools == [1, 1]


@pytest.mark.skipif(not IS_REAL, reason="the shim captures no graph")
def test_a_repeated_call_is_captured_in_a_cuda_graph(device):
    import torch

    P, Y, graph = fm.plan(A), torch.rand(13, 8, device=device), torch.cuda.CUDAGraph()
    fm.spmm(P, Y)
    with torch.cuda.graph(graph):
        Z = fm.spmm(P, Y)
    Y.normal_()
    graph.replay()
    np.testing.assert_allclose(Z.cpu(), A @ Y.cpu().numpy(), atol=1e-3)


def test_a_gradient_of_zeros_without_memory(device):
    import torch

    import fusedmm.torch as ft

    P, Y = fm.plan(A), torch.rand(13, 8, device=device, requires_grad=True)
    for _ in range(2):  # before and after a call has been noted
        assert not torch.autograd.grad(ft.spmm(P, Y).sgn().sum(), Y)[0].any()
        ft.spmm(P, Y).backward(torch.rand(5, 8, device=device))


ROWS, COLUMNS, EDGES = (5, 2, 4), (13, 2, 4), (A.nnz,)
STEPS = {
    "sum": (lambda ft, P, Y: ft.spmm(P, Y), [COLUMNS]),
    "mean": (lambda ft, P, Y: ft.spmm(P, Y, reduce="mean"), [COLUMNS]),
    "max": (lambda ft, P, Y: ft.spmm(P, Y, reduce="max"), [COLUMNS]),
    "values": (lambda ft, P, Y, w: ft.spmm(P, Y, values=w), [COLUMNS, EDGES]),
    "edge_dot": (lambda ft, P, X, Y: ft.edge_dot(P, X, Y), [ROWS, COLUMNS]),
    "softmax": (lambda ft, P, w: ft.edge_softmax(P, w), [EDGES]),
    "sigmoid": (lambda ft, P, X, Y: ft.fusedmm(P, X, Y, "sigmoid"), [(5, 8), (13, 8)]),
    "attention": (lambda ft, P, Q, K, w: ft.attention(P, Q, K, K, bias=w), [ROWS, COLUMNS, EDGES]),
    "GAT": (lambda ft, P, *given: ft.additive_attention(P, *given), [(5, 2), (13, 2), COLUMNS]),
    "GATv2": (
        lambda ft, P, Q, K, att: ft.additive_attention(P, Q, K, K, att=att),
        [ROWS, COLUMNS, (2, 4)],
    ),
}


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("name", STEPS)
def test_a_training_step_is_repeated(device, monkeypatch, name, form):
    import torch

    import fusedmm.torch as ft

    (function, shapes), M = STEPS[name], A.asformat(form)
    P = forced(M, Mapping(edges_per_group=16))

    def step(plan, seed, where=device):
        torch.manual_seed(seed)
        leaves = [torch.randn(shape).to(where).requires_grad_() for shape in shapes]
        result = function(ft, plan, *leaves)
        return result, torch.autograd.grad(result, leaves, torch.randn(result.shape).to(where))

    first = step(P, 0)
    monkeypatch.setattr(backend, "Cuda", None)
    found = first, step(P, 1), step(P, 2)
    monkeypatch.setattr(devices, "is_gpu_tensor", lambda tensor: False)
    wanted = tuple(step(fm.plan(M), seed, "cpu") for seed in range(3))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3, check_device=False)
