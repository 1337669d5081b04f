"""CUDA tensors: plain calls, gradients, and PyG's layers."""

import numpy as np
import pytest
import reference
from gpu_support import IS_REAL, needs_shim
from per_edge import expected, gallery, marked_like, unmarked
from random_functions import random_entry
from support import assert_close, features, matrix

import fusedmm as fm
from fusedmm._backends.cuda.device import Caller

torch = pytest.importorskip("torch")
import fusedmm.torch as ft  # noqa: E402

A = matrix([0, 3, 1, 0, 17, 2, 30, 5], 9, np.float64).tocsc()
ATOMICS = 1e-10 * IS_REAL  # by which two runs of PyTorch's own scatters may differ on a GPU


def leaf(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def gradcheck(call, *tensors):
    return torch.autograd.gradcheck(
        call, tensors, eps=1e-7, atol=1e-6, rtol=1e-5, nondet_tol=ATOMICS, fast_mode=True
    )


def fetched(tensor):
    return tensor.detach().cpu().numpy()


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_plain_functions_return_tensors(device, layout):
    dense = torch.tensor(A.toarray(), device=device)
    given = dense.to_sparse() if layout == "coo" else dense.to_sparse_csr()
    X, Y = leaf(device, 8, 4).detach(), leaf(device, 9, 4).detach()
    torch.testing.assert_close(fm.spmm(given, Y), dense @ Y)
    sampled = fm.sddmm(given, X, Y)
    assert sampled.layout == given.layout
    torch.testing.assert_close(sampled.to_dense(), dense * (X @ Y.T))
    torch.testing.assert_close(fm.spgemm(given, A.T).to_dense(), dense @ dense.T)
    with pytest.raises(ValueError, match="X requires grad"):
        fm.spmm(given, Y.requires_grad_())


def test_sparse_results_keep_the_invariants_of_their_layout(device):
    B, X = matrix([9] * 30, 30, np.float64), leaf(device, 30, 4).detach()
    given = torch.tensor(B.toarray(), device=device).to_sparse_csr()
    product = fm.spgemm(given, given)
    parts = product.crow_indices(), product.col_indices(), product.values()
    torch.sparse_csr_tensor(*parts, product.shape, check_invariants=True)
    best = fm.spgemm(given, given, top_k=3)
    assert not best.is_coalesced()
    assert_close(fetched(best._values()), fm.spgemm(B, B, top_k=3).data)
    for unsorted in (B, B.T):
        sampled = fm.sddmm(unsorted, X, X)
        assert not sampled.is_coalesced()
        np.testing.assert_array_equal(fetched(sampled._indices()), reference.edges(unsorted)[:2])


def test_host_tensors_that_a_function_holds_reach_the_backward_pass(device, monkeypatch):
    W, scale, Y = torch.randn(3, 2).double(), torch.tensor(2.0), leaf(device, 9, 3)
    on_host, view = {W.data_ptr(), scale.data_ptr()}, Caller.view

    def strictly(caller, tensor):
        assert tensor.data_ptr() not in on_host
        return view(caller, tensor)

    monkeypatch.setattr(Caller, "view", strictly)
    monkeypatch.setattr(fm._core.devices, "is_gpu_tensor", lambda t: t.data_ptr() not in on_host)
    assert gradcheck(
        lambda Y: ft.aggregate(A, lambda y, s: np.tanh(s * y @ W), fm.cols(Y), scale), Y
    )


@needs_shim
def test_both_passes_run_on_the_current_stream_of_pytorch(device):
    from shim.runtime import launches

    launches.clear()
    ft.spmm(A, leaf(device, 9, 4)).sum().backward()
    assert launches == [("walk", 0, 77)] * 2


@pytest.mark.parametrize("reduce", reference.AOPS)
def test_spmm(device, reduce):
    Y, values = leaf(device, 9, 2, 3), leaf(device, A.nnz, 2)
    found = ft.spmm(A, Y, reduce=reduce, values=values)
    assert_close(fetched(found), reference.spmm(A, fetched(Y), reduce, values=fetched(values)))
    assert gradcheck(lambda Y, values: ft.spmm(A, Y, reduce=reduce, values=values), Y, values)


@pytest.mark.parametrize("name", ["sigmoid", "student_t", "forceatlas"])
def test_patterns(device, name):
    X, Y, values = leaf(device, 8, 6), leaf(device, 9, 6), leaf(device, A.nnz)
    assert gradcheck(lambda X, Y, w: ft.fusedmm(A, X, Y, name, values=w), X, Y, values)


def test_second_derivatives(device):
    def call(Y):
        tops, dots = ft.spmm(A, Y, reduce="max"), ft.edge_dot(A, ft.spmm(A, Y), Y)
        weights = fm.edges(ft.edge_softmax(A, dots))
        return ft.attention(A, tops, Y, Y) + ft.aggregate(A, np.multiply, fm.cols(Y), weights)

    assert torch.autograd.gradgradcheck(
        call, leaf(device, 9, 2), nondet_tol=ATOMICS, fast_mode=True
    )


def test_edge_dot_and_edge_softmax(device):
    X, Y = leaf(device, 8, 2, 4), leaf(device, 9, 2, 4)
    assert gradcheck(lambda X, Y: ft.edge_softmax(A, ft.edge_dot(A, X, Y)), X, Y)


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("score", ["dot", "gat", "gatv2"])
def test_attention(device, score, dropout):
    B = matrix([0, 3, 2100, 17], 2)  # split both ways
    shape = (2,) if score == "gat" else (2, 4)
    given = [leaf(device, 4, *shape), leaf(device, 2, *shape), leaf(device, 2, 2, 4)]
    given += [leaf(device, B.nnz, 2), *[leaf(device, 2, 4)] * (score == "gatv2")]

    def call(Q, K, V, bias, att=None):
        torch.manual_seed(0)
        if score == "dot":
            return ft.attention(B, Q, K, V, bias=bias, dropout=dropout)
        return ft.additive_attention(B, Q, K, V, att=att, bias=bias, dropout=dropout)

    assert gradcheck(call, *given)


def test_dropout_keeps_the_mean(device):
    B, ones = matrix([4000], 2), torch.ones(2, 2, 4, dtype=torch.float64, device=device)
    kept = ft.additive_attention(B, ones[:1, :, 0], ones[:, :, 0], ones, dropout=0.25)
    assert 0 < abs(kept - 1).max() < 0.05


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_the_first_of_tied_edges_takes_the_whole_gradient(device, reduce):
    E = torch.ones(3003, 2, device=device, requires_grad=True)
    ft.aggregate(matrix([0, 3, 3000], 4), np.positive, fm.edges(E), reduce=reduce).sum().backward()
    assert E.grad.nonzero()[:, 0].tolist() == [0, 0, 3, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_features_are_summed_in_float32(device, dtype):
    B, Y = matrix([0, 5000, 3], 9), leaf(device, 9, 16, dtype=dtype)
    Z = ft.spmm(B, Y)
    torch.testing.assert_close(Z, (torch.tensor(B.toarray(), device=device) @ Y.float()).to(dtype))
    Z.sum().backward()
    torch.testing.assert_close(Y.grad[:, 0].cpu(), torch.tensor(B.toarray().sum(0)).to(dtype))


def check_entry(device, entry, B=A):
    tensors = [torch.tensor(np.asarray(unmarked(each)), device=device) for each in entry.operands]

    def call(*tensors):
        return entry._replace(operands=tuple(map(marked_like, entry.operands, tensors)))(B, ft)

    wanted = expected(B, entry.fn, *entry.operands, reduce=entry.reduce)
    assert_close(fetched(call(*tensors)), wanted)
    assert gradcheck(call, *(each.requires_grad_(each.is_floating_point()) for each in tensors))


@pytest.mark.parametrize("name", list(gallery(A)))
def test_the_gallery(device, name):
    check_entry(device, gallery(A, 12, np.float64)[name]())


@pytest.mark.parametrize("seed", range(6))
def test_random_functions(device, seed):
    check_entry(device, random_entry(A, seed, steps=10))


def test_a_vertex_without_edges_gets_no_nan(device):
    X = torch.tensor([[-1.0], [4.0]], device=device, requires_grad=True)
    ft.aggregate(matrix([0, 8], 2), np.sqrt, fm.rows(X)).sum().backward()
    assert X.grad.tolist() == [[0], [2]]


@pytest.mark.parametrize(
    ("name", "options", "has_weights"),
    [
        ("GCNConv", {}, False),
        ("GCNConv", {}, True),
        ("SAGEConv", {}, False),
        ("GINConv", {}, False),
        *((name, {"heads": 2}, False) for name in ("GATConv", "GATv2Conv", "TransformerConv")),
    ],
)
def test_layers(device, name, options, has_weights):
    pyg, fused = pytest.importorskip("torch_geometric.nn"), pytest.importorskip("fusedmm.pyg")

    def build(module):
        sizes = [torch.nn.Linear(5, 4)] if name == "GINConv" else [5, 4]
        return getattr(module, name)(*sizes, **options).to(device, torch.float64)

    def outcome(layer):
        out = layer(x, edge_index, *weights)
        leaves = [x, *weights, *layer.parameters()]
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    ours, theirs = build(fused), build(pyg)
    ours.load_state_dict(theirs.state_dict())
    ours.propagate = None
    x, edge_index = leaf(device, 9, 5), torch.randint(8, (2, 60), device=device)
    weights = [
        torch.tensor(abs(features(60)), device=device).double().requires_grad_()
    ] * has_weights
    for _ in range(2):
        torch.testing.assert_close(outcome(ours), outcome(theirs))
        edge_index[0, :9] = 8  # must be noticed


def test_pytorchs_functions_and_dropout_in_an_edge_function(device):
    def dropped(Y):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout(0.4))
        return ft.aggregate(A, module, fm.cols(Y))

    Y = leaf(device, 9, 4)
    torch.testing.assert_close(dropped(Y), torch.func.jvp(dropped, (Y,), (Y,))[0])
    assert gradcheck(dropped, Y)
