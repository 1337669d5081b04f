"""Edge functions written in PyTorch, against the same function called on each edge."""

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from tensor_inputs import edges, leaf
from torch import nn
from torch.testing import assert_close

import fusedmm as fm
import fusedmm.torch as ft

W, TABLE = leaf(6, 6), leaf(3, 6)
UNARY = [
    torch.sigmoid,
    torch.tanh,
    torch.exp,
    torch.sin,
    torch.cos,
    torch.erf,
    torch.abs,
    torch.neg,
    torch.square,
    torch.relu,
    torch.special.expit,
    F.relu6,
    F.selu,
    F.silu,
    F.mish,
    F.softsign,
    F.logsigmoid,
    F.hardsigmoid,
    F.hardswish,
    F.hardtanh,
    F.elu,
    F.celu,
    F.gelu,
    F.softplus,
    F.leaky_relu,
    nn.GELU("tanh"),
    nn.Softplus(2, 1.5),
    nn.ELU(0.3),
    nn.CELU(0.7),
    nn.PReLU(),
    nn.ReLU(inplace=True),
    nn.LeakyReLU(0.3),
    nn.Softmax(-1),
    nn.LogSoftmax(0),
    nn.Identity(),
    nn.LayerNorm(6),
    nn.Linear(6, 3),
    nn.Linear(6, 2, bias=False),
    nn.Dropout(0.5).eval(),
    nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.SiLU(), nn.Linear(5, 2)),
]
FUNCTIONS = [
    lambda x, y, k: torch.add(x, y, alpha=3) - torch.sub(y, 2) / x.exp().add(1),
    lambda x, y, k: (x * x + 1).rsqrt() + (y * y + 1).log2() * (y * y + 1).reciprocal().log10(),
    lambda x, y, k: torch.pow(x.abs() + 1, y) + 2**x + y.pow(3) + torch.addcmul(x, x, y, value=2),
    lambda x, y, k: torch.where(x > y, x, 0.0) + y.where(y.lt(0), x) + x.masked_fill(y >= 0, 2),
    lambda x, y, k: x.clamp(-0.5, 0.5) * y.clamp_min(0) * torch.clamp(y, max=x),
    lambda x, y, k: torch.max(x, y) + x.min(y) + torch.maximum(x, W[0]) + torch.max(x * y),
    lambda x, y, k: (x * y).view(2, 3).sum(dim=1, keepdim=True) * y.view(2, -1).mean(dim=0),
    lambda x, y, k: x.view(2, 3).amax(1) + torch.amin(y.unflatten(0, (2, 3)), dim=-1),
    lambda x, y, k: (x - y).norm() + torch.linalg.vector_norm(y, 1) + torch.linalg.norm(x),
    lambda x, y, k: F.normalize(x + y, dim=0) * F.cosine_similarity(x, y, dim=0),
    lambda x, y, k: torch.cat([x, y]) + torch.stack([x, y], dim=-1).flatten(0),
    lambda x, y, k: W @ (x * y) + torch.matmul(y, W) + torch.dot(x, y) + W[1] * x - W[2] / 2,
    lambda x, y, k: (x.unsqueeze(1) * y.expand(2, 6).t()).permute(1, 0).contiguous().repeat(1, 2),
    lambda x, y, k: torch.transpose(x.reshape(2, 3), 0, 1) @ y.reshape(2, 3),
    lambda x, y, k: x.chunk(2)[0] * y.split([3, 2, 1])[0] * sum(y.view(2, 3).unbind()),
    lambda x, y, k: F.embedding(k, TABLE) * y + TABLE[k] * x.size(0) * y.dim(),
    lambda x, y, k: (x > 0).to(y.dtype) * y.clone() + torch.ones_like(x) * (y > 0).double(),
    lambda x, y, k: torch.einsum("a,ab,b->b", x, W, y) + torch.einsum("a,ab->b", x * y, W),
    lambda x, y, k: (
        torch.var(x + y) + torch.std(y.view(2, 3) + W[:2, :3], 1, False) + F.pairwise_distance(x, y)
    ),
    lambda x, y, k: F.glu(torch.lerp(x, y, 0.3)) * torch.mul(input=x, other=y)[:3],
    lambda x, y, k: torch.sigmoid(np.tanh(x)) * np.sum(y.relu()),
]


def check(fn, reference=None, dtype=torch.float64, **tolerances):
    graph, X = edges(count=30), leaf(12, 6)
    X.data[0] = 0  # at the kinks
    kinds, parameters = torch.randint(3, (30,)), [W, TABLE, *getattr(fn, "held", ())]
    P, x = ft.from_edge_index(graph, 12), X.to(dtype)
    found = ft.edgewise(P, fn, fm.rows(x), fm.cols(x), fm.edges(kinds)).double()
    each = zip(X[graph[1]], X[graph[0]], kinds, strict=True)
    wanted = torch.stack([(reference or fn)(*edge) for edge in each])
    assert_close(found, wanted, **tolerances)
    gradients = (
        torch.autograd.grad(Z.sin().sum(), [X, *parameters], materialize_grads=True)
        for Z in (found, wanted)
    )
    assert_close(*gradients, **tolerances)


@pytest.mark.parametrize("function", UNARY)
def test_activations_and_modules(function, in_numpy):
    def fn(x, y, k):
        return function(3 * (x - y))

    fn.held = list(function.double().parameters()) if isinstance(function, nn.Module) else []
    check(fn)


@pytest.mark.parametrize("fn", FUNCTIONS[:-1])
def test_functions_and_methods(fn, in_numpy):
    check(fn)


def test_beside_numpy(in_numpy):
    check(FUNCTIONS[-1], lambda x, y, k: torch.sigmoid(x.tanh()) * y.relu().sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiled_gelu(dtype):
    tolerances = {"atol": 2e-5, "rtol": 1e-5} if dtype == torch.float32 else {}
    check(lambda x, y, k: F.gelu(x - y), None, dtype, **tolerances)


def test_compiled_erf_is_good_to_a_few_units():
    x = np.float32(np.concatenate([np.linspace(-6, 6, 4001), 10.0 ** np.arange(-30, 30), [np.inf]]))
    A = scipy.sparse.identity(len(x), format="csr")
    found = fm.edgewise(A, scipy.special.erf, fm.cols(x))
    np.testing.assert_allclose(found, scipy.special.erf(np.float64(x)), rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dropout_is_the_same_in_every_pass_and_form(dtype, request):
    P, X = (
        ft.from_edge_index(edges(count=2000), 12),
        torch.ones(12, 5, dtype=dtype, requires_grad=True),
    )

    def dropped(X):
        torch.manual_seed(1)
        return ft.edgewise(P, lambda x, y: nn.Dropout(0.3)(x * y), fm.rows(X), fm.cols(X))

    Z = dropped(X)
    assert ((Z == 0).double().mean(0) - 0.3).abs().max() < 0.04
    assert (torch.corrcoef(torch.cat([Z[1:], Z[:-1]], 1).T) - torch.eye(10)).abs().max() < 0.09
    assert_close(torch.autograd.grad(Z.sum(), X)[0].sum(), 2 * Z.sum())
    assert_close(torch.func.jvp(dropped, (X,), (X,))[0], Z)
    request.getfixturevalue("in_numpy")
    assert_close(dropped(X), Z)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: torch.cumsum(x, 0), "PyTorch's cumsum, which cannot be traced"),
        (lambda x: x.sort_(), "sort_"),
        (lambda x: x.detach(), "pass a detached operand"),
        (lambda x: x.max(dim=0), "use amax"),
        (lambda x: x.relu().view(2, 3).max(1)[0], "means something else in NumPy"),
        (lambda x: x.reshape(2, 3).transpose(0, 1).sigmoid(), "means something else in NumPy"),
        (lambda x: F.relu(x, inplace=True), "in place"),
        (lambda x: nn.BatchNorm1d(6).double()(x[None]), "over all edges"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        ft.edgewise(ft.from_edge_index(edges(), 12), fn, fm.cols(leaf(12, 6)))
