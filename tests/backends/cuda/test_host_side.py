"""What the host does around the kernels: its waits, downloads, repeats and descriptors."""

import ctypes
import sys
from unittest import mock

import numpy as np
import pytest
from gpu_support import needs_shim, up
from shim import cusparse, kernels, runtime
from support import ROOT, features, forced, matrix

import fusedmm as fm
from fusedmm._backends.cpu.codegen import compiler
from fusedmm._backends.cuda import candidates, execution, mapping, matrices, timing
from fusedmm._backends.cuda.device import Caller
from fusedmm._core.extras import cuda_extra
from fusedmm._planning.strategies import Mapping, Work

pytestmark = needs_shim
A = matrix([0, 3, 1, 30, 700], 13).astype(np.float32)


@pytest.mark.parametrize("version", [12, 13])
def test_an_extra_brings_nvidias_libraries(version):
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert f'cuda{version} = ["cupy-cuda{version}x[ctk]' in project


def test_cusparse_is_described_and_preprocessed_once():
    P, known = forced(A.tocoo().tocsr(), Mapping(cusparse=2)), set(cusparse.descriptors)
    for scale in (1, 2):
        Y = scale * features(13, 8).astype(np.float32)
        np.testing.assert_allclose(fm.spmm(P, up(Y)).get(), A @ Y, atol=1e-3)
    made = set(cusparse.descriptors) - known
    library = ctypes.CDLL(cusparse.loaded_library("cusparse").abs_path)
    assert (len(made), ctypes.c_void_p.in_dll(library, "preprocessed").value) == (3, min(made))


def test_cusparse_is_not_offered_a_matrix_whose_entries_repeat(monkeypatch):
    monkeypatch.setattr(candidates, "mappings_for", lambda work: [Mapping(), Mapping(cusparse=2)])
    for given, is_offered in (A, False), (A.tocoo().tocsr(), True):
        P = fm.tune(fm.spmm, given, up(features(13, 8)), budget=100)
        assert ("cuSPARSE" in P.explain()) == is_offered


def test_what_cusparse_refuses_is_not_timed_under_its_name(monkeypatch):
    listed = [Mapping(), Mapping(cusparse=3), Mapping(cusparse=2)]  # the shim refuses the third
    monkeypatch.setattr(candidates, "mappings_for", lambda work: listed)
    distinct = A.tocoo().tocsr()
    for dtype, tried in (np.float32, listed[::2]), (np.float64, listed[:1]):
        P = fm.tune(fm.spmm, distinct, up(features(13, 8, dtype=dtype)), budget=100)
        (record,) = P._state.choices.records.values()
        assert {trial.strategy for trial in record.trials} == set(tried)


def test_a_sparse_product_that_cusparse_gives_up_is_not_timed_under_its_name(monkeypatch):
    monkeypatch.setattr(candidates.cusparse, "sparse_product", lambda *operands: None)
    assert "cuSPARSE" not in fm.tune(fm.spgemm, A, up(A.T.tocsr()), budget=100).explain()


def test_a_stored_choice_of_cusparse_is_not_used_where_entries_repeat(monkeypatch):
    monkeypatch.setattr(candidates.cusparse, "multiply", None)
    Y = features(13, 8)
    np.testing.assert_allclose(
        fm.spmm(forced(A, Mapping(cusparse=2)), up(Y)).get(), A @ Y, atol=1e-3
    )


def test_pieces_follow_the_kernels_occupancy(monkeypatch):
    pieces, cuda = [], execution.cupy.cuda
    monkeypatch.setattr(execution, "launch", lambda *_, **named: pieces.append(named["tasks"]))
    for blocks, width in (1, 16), (8, 12):  # two kernels with four lanes
        occupancy = mock.Mock(return_value=blocks)
        monkeypatch.setattr(cuda.driver, "occupancyMaxActiveBlocksPerMultiprocessor", occupancy)
        P = forced(matrix([4000] * 20, 9), Mapping(4, scales_pieces=True))
        fm.spmm(P, up(features(9, width)))
    assert pieces[2] > 4 * pieces[0]


def test_a_call_on_tensors_takes_its_memory_from_pytorch(device):
    torch = pytest.importorskip("torch")
    with Caller([torch.ones(2)]).working():
        memory = runtime.allocators[-1](24).mem
    assert (memory.ptr, memory.size) == (memory.owner.data_ptr(), memory.owner.nbytes)
    with Caller([up(np.ones(2))]).working():
        assert runtime.allocators == []


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "TransformerConv"])
def test_without_cupy_a_layer_runs_pygs_code(device, monkeypatch, name):
    torch, pyg = pytest.importorskip("torch"), pytest.importorskip("torch_geometric.nn")
    import fusedmm.pyg

    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    ours, theirs = getattr(fusedmm.pyg, name)(3, 2), getattr(pyg, name)(3, 2)
    theirs.load_state_dict(ours.state_dict())
    arguments = torch.randn(9, 3), torch.randint(9, (2, 30))
    runtime.launches.clear()
    torch.testing.assert_close(ours(*arguments), theirs(*arguments))
    (record,) = fusedmm.pyg.report(ours)
    assert (record.fused, runtime.launches, cuda_extra()) == (False, [], "cuda12")
    assert "fusedmm[cuda12]" in record.reason


def test_tune_tries_cusparse_early_and_downloads_no_result(monkeypatch):
    listed = candidates.mappings_for(Work("sum", 128, "float32", is_product=True))
    assert all(each.cusparse for each in listed[1:4])
    assert {each.tile_bytes for each in listed if each.shuffles_edges} == {0, 128, 256}
    monkeypatch.setattr(candidates, "mappings_for", lambda work: listed[:2])
    runtime.downloads.clear()
    fm.tune(fm.spmm, matrix([2] * 50, 13), up(features(13, 7)), budget=100)
    assert 50 * 7 not in runtime.downloads


@pytest.mark.parametrize("case", ["tensor first", "captured", "CuPy first", "out"])
def test_each_librarys_stream_waits_for_the_other(device, case):
    torch = pytest.importorskip("torch")
    P, X, Y = fm.plan(A), np.ones((5, 4), np.float32), np.ones((13, 4), np.float32)
    captured, tensor = up(X[0]), torch.tensor(Y)
    call, own, other = {
        "tensor first": (lambda: fm.edge_dot(P, torch.tensor(X), up(Y)), 77, 0),
        "captured": (lambda: fm.aggregate(P, lambda y: y * captured, fm.cols(tensor)), 77, 0),
        "CuPy first": (lambda: fm.edge_dot(P, up(X), torch.tensor(Y)), 0, 77),
        "out": (lambda: fm.spmm(P, up(Y), out=torch.tensor(X)), 0, 77),
    }[case]
    call()
    runtime.waits.clear()
    call()
    assert runtime.waits == [(own, other), (other, own)]


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_a_sparse_tensor_follows_the_memory_that_it_shares(device, layout):
    torch = pytest.importorskip("torch")
    import fusedmm.torch as ft

    values, places = torch.ones(2), torch.tensor([[0, 1], [1, 0]])
    if layout == "csr":
        S = torch.sparse_csr_tensor(torch.arange(3), places[1], values, check_invariants=True)
    else:
        S = torch.sparse_coo_tensor(places, values, check_invariants=True)
    x = torch.tensor([1.0, 2.0])
    assert ft.spmm(S, x).tolist() == [2, 1]
    values.mul_(2)
    assert ft.spmm(S, x).tolist() == [4, 2]


def test_a_trained_sparse_tensor_is_planned_once(device, monkeypatch):
    torch = pytest.importorskip("torch")
    import fusedmm.torch as ft

    S, x = torch.eye(3).to_sparse().requires_grad_(), torch.ones(3)
    ft.spmm(S, x)
    with torch.no_grad():
        S.mul_(2)
    monkeypatch.setattr(ft._matrices, "from_tensor", None)
    assert ft.spmm(S, x).tolist() == [2, 2, 2]


def test_tune_allows_for_the_rounding_of_bfloat16(monkeypatch):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    X, Y = (up(features(n, 64).astype(bfloat16)) for n in (300, 50))
    monkeypatch.setattr(candidates, "mappings_for", lambda work: [Mapping(), Mapping(8)])
    monkeypatch.setattr(timing, "_CALLS_PER_TURN", 1)
    P = fm.tune(fm.attention, matrix([30] * 300, 50), X, Y, Y, budget=0.01)
    (record,) = P._state.choices.records.values()
    assert [trial.seconds is not None for trial in record.trials] == [True, True]


@pytest.mark.parametrize(("width", "tiles"), [(128, 4), (602, 19), (65, 3)])
def test_a_tile_has_the_bytes_asked_for_and_edges_come_by_shuffle(monkeypatch, width, tiles):
    launched = []
    monkeypatch.setattr(execution, "launch", lambda *given, **named: launched.append(given))
    for shuffles in (True, False):
        chosen = Mapping(32, shuffles_edges=shuffles, tile_bytes=128)
        fm.spmm(forced(A, chosen), up(features(13, width).astype(np.float32)))
    shuffling, plain = (given for given in launched if given[1] == "walk")
    assert shuffling[2][1] == tiles
    assert shuffling[0].count("shfl") > plain[0].count("shfl")


def test_pieces_follow_the_count_of_edges():
    def longest(rows):
        M = matrices.as_matrix(Caller([up(np.ones(1))]), matrix([700] * rows, 800))
        return mapping.tasks_for(M, Mapping(1, scales_pieces=True), 1, lambda team: 64)[0].longest

    assert [longest(rows) for rows in (5, 20, 80)] == [16, 64, 256]


@pytest.mark.parametrize("name", ["GCNConv", "GCNConv weighted", "SAGEConv", "GATConv"])
def test_an_edge_index_is_planned_on_the_device_and_then_known(device, monkeypatch, name):
    import torch

    pyg = pytest.importorskip("torch_geometric.nn")
    import fusedmm.pyg

    name, *weighted = name.split()
    weights = [torch.rand(60) for _ in weighted]
    edge_index, x = torch.randint(9, (2, 60)), torch.randn(9, 4, requires_grad=True)
    layer, theirs = getattr(fusedmm.pyg, name)(4, 4), getattr(pyg, name)(4, 4)
    theirs.load_state_dict(layer.state_dict())

    def step(conv):
        out = conv(x, edge_index, *weights)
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
    else:
        monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-ffp-contract=fast"))

    def fn(x, y, z, u, w):
        return (y * z + u * w).max() * x + np.sqrt(y * z) * x

    P = fm.plan(matrix([40] * 60, 200))
    x, *others = (torch.rand(n, 4, requires_grad=True) for n in (60, 200, 200, 200, 200))
    ft.aggregate(P, fn, fm.rows(x), *map(fm.cols, others)).sum().backward()
    winners = (others[2].grad != 0).sum(1).numpy()
    np.testing.assert_array_equal(winners, np.isin(np.arange(200), P.tocoo().col))
