"""What the host does around the kernels: its waits, downloads, repeats and descriptors."""

import ctypes

import numpy as np
import pytest
from gpu_support import needs_shim, up
from shim import cusparse, kernels, runtime
from support import features, forced, matrix

import fusedmm as fm
from fusedmm._backends.cuda import backend, candidates
from fusedmm._planning.strategies import Mapping, Work

pytestmark = needs_shim
A = matrix([0, 3, 1, 30, 700], 13).astype(np.float32)


def test_a_repeated_call_is_not_traced_again(monkeypatch):
    P, calls = forced(A, Mapping(edges_per_group=16)), []
    for seed in range(2):
        X, Y = (np.random.default_rng(seed).random((n, 8), np.float32) for n in A.shape)
        w = np.random.default_rng(seed).random(A.nnz, np.float32)
        calls.append([
            (fm.spmm, (Y,), {}), (fm.spmm, (Y,), {"values": w}), (fm.spmv, (Y[:, 0].copy(),), {}),
            (fm.spmm, (Y,), {"weighted": False}), (fm.edge_dot, (X, Y), {}),
            (fm.fusedmm, (X, Y, "sigmoid"), {}), (fm.edge_softmax, (w,), {}),
            (fm.attention, (X, Y, Y), {"bias": w}), (fm.attention, (X, Y, Y), {"scale": 2.0}),
        ])  # fmt: skip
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


def test_cusparse_is_described_and_preprocessed_once():
    P, known = forced(A, Mapping(cusparse=2)), set(cusparse.descriptors)
    for scale in (1, 2):
        Y = scale * features(13, 8).astype(np.float32)
        np.testing.assert_allclose(fm.spmm(P, up(Y)).get(), A @ Y, atol=1e-3)
    made = set(cusparse.descriptors) - known
    library = ctypes.CDLL(cusparse.loaded_library("cusparse").abs_path)
    assert (len(made), ctypes.c_void_p.in_dll(library, "preprocessed").value) == (3, min(made))


def test_tune_tries_cusparse_early_and_downloads_no_result(monkeypatch):
    listed = candidates.mappings_for(Work("sum", 128, "float32", is_product=True))
    assert all(each.cusparse for each in listed[1:4])
    assert {each.tile_bytes for each in listed if each.shuffles_edges} == {0, 128, 256}
    monkeypatch.setattr(candidates, "mappings_for", lambda work: listed[:2])
    runtime.downloads.clear()
    fm.tune(fm.spmm, matrix([2] * 50, 13), up(features(13, 7)), budget=100)
    assert 50 * 7 not in runtime.downloads


def test_streams_wait_for_a_cupy_operand_beside_a_tensor(device):
    import torch

    P = fm.plan(A)
    X, Y = torch.ones(5, 4), up(np.ones((13, 4), np.float32))
    fm.edge_dot(P, X, Y)
    runtime.waits.clear()
    fm.edge_dot(P, X, Y)
    assert runtime.waits == [(77, 0), (0, 77)]


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_an_edge_index_is_planned_on_the_device_and_then_known(device, monkeypatch, name):
    import torch

    pyg = pytest.importorskip("torch_geometric.nn")
    import fusedmm.pyg

    edge_index, x = torch.randint(9, (2, 60)), torch.randn(9, 4, requires_grad=True)
    layer, theirs = getattr(fusedmm.pyg, name)(4, 4), getattr(pyg, name)(4, 4)
    theirs.load_state_dict(layer.state_dict())

    def step(conv):
        out = conv(x, edge_index)
        return out, torch.autograd.grad(out.square().sum(), x)

    runtime.downloads.clear()
    torch.testing.assert_close(step(layer), step(theirs))
    assert max(runtime.downloads) <= 4  # the range of the indices
    runtime.waits.clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "equal", None)
        step(layer)
    assert runtime.waits == []
    edge_index[0, :30] = 1
    torch.testing.assert_close(step(layer), step(theirs))
    edge_index.data[0] = 2
    with pytest.raises(RuntimeError, match="without PyTorch's knowledge"):
        step(layer)


@pytest.mark.parametrize("is_on_gpu", [True, False])
def test_the_gradient_of_a_maximum_is_independent_of_contraction(request, monkeypatch, is_on_gpu):
    torch = pytest.importorskip("torch")
    import fusedmm.torch as ft

    if is_on_gpu:
        request.getfixturevalue("device")
        monkeypatch.setattr(kernels, "contracts", True)

    def fn(x, y, z, u, w):
        return (y * z + u * w).max() * x + np.sqrt(y * z) * x

    P = fm.plan(matrix([40] * 60, 200))
    x, *others = (torch.rand(n, 4, requires_grad=True) for n in (60, 200, 200, 200, 200))
    ft.aggregate(P, fn, fm.rows(x), *map(fm.cols, others)).sum().backward()
    winners = (others[2].grad != 0).sum(1).numpy()
    np.testing.assert_array_equal(winners, np.isin(np.arange(200), P.tocoo().col))
