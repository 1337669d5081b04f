"""The values and gradients of fusedmm.torch, on each instruction set."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
import torch
import torch_reference
from support import awkward_matrix, each_reduction, matrix, small_matrix

import fusedmm as fm
import fusedmm.torch as ft

pytestmark = pytest.mark.usefixtures("isa")

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_score = pytest.mark.parametrize("score", ["dot", "gat", "gatv2"])
each_pattern = pytest.mark.parametrize("pattern", [n for n in reference.NAMED if n != "gcn"])
SHAPES = [
    (1, 1),
    (1, 7),
    (1, 40),
    (2, 1),
    (2, 8),
    (3, 4),
    (3, 21),
    (6, 4),
    (8, 16),
    (17, 2),
    (18, 8),
]


def hubs():
    """Split rows and split columns, in an order that is neither's."""
    A = awkward_matrix().tocoo()
    order = np.random.default_rng(0).permutation(A.nnz)
    columns = np.where(np.arange(A.nnz) % 4, 7, A.col)
    return sp.coo_array((A.data[order], (A.row[order], columns[order])), A.shape)


def draw(*shape, dtype=torch.float64):
    return (torch.rand(shape, dtype=torch.float64) * 2 - 1).to(dtype)


def with_gradients(function, A, operands, G=None):
    leaves = {
        name: given.detach().requires_grad_()
        if torch.is_tensor(given) and name != "mask"
        else given
        for name, given in operands.items()
    }
    Z = function(A, **leaves)
    G = draw(*Z.shape, dtype=Z.dtype) if G is None else G.to(Z.dtype)
    Z.backward(G)
    found = {name: leaf.grad for name, leaf in leaves.items() if getattr(leaf, "requires_grad", 0)}
    return {"Z": Z.detach(), **found}, G


def check(name, A, mask=None, **operands):
    """Gradients pass through a few roundings to the features' dtype; sums are in 32 or 64 bits."""
    ours, G = with_gradients(getattr(ft, name), A, operands)
    exact = {
        k: v.double() if torch.is_tensor(v) else v for k, v in operands.items() if k != "dropout"
    }
    exact |= {} if mask is None else {"mask": mask}
    wanted, _ = with_gradients(getattr(torch_reference, name), A, exact, G)
    tolerance = torch.finfo(G.dtype).eps * (4 if G.element_size() == 2 else 256)
    for key, value in ours.items():
        assert value.dtype == operands.get(key, G).dtype
        scale = max(wanted[key].abs().max().item(), 1) if value.numel() else 1
        torch.testing.assert_close(
            value.double(),
            wanted[key],
            rtol=0,
            atol=tolerance * scale,
            msg=lambda text, key=key: f"{key} of {tuple(G.shape)}: {text}",
        )
    return ours


def attention_call(A, score, heads, width, value_width, dtype=torch.float64):
    m, n = A.shape
    shape = (heads,) if score == "gat" else (heads, width)
    operands = {
        "Q": draw(m, *shape, dtype=dtype),
        "K": draw(n, *shape, dtype=dtype),
        "V": draw(n, heads, value_width, dtype=dtype),
    }
    if score == "gatv2":
        operands["att"] = draw(heads, width, dtype=dtype)
    return "attention" if score == "dot" else "additive_attention", operands


@each_dtype
@each_reduction
def test_spmm(reduce, dtype):
    A = small_matrix()
    check("spmm", A, X=draw(13, dtype=dtype), reduce=reduce, values=draw(A.nnz, dtype=dtype))
    for heads, width in SHAPES:
        X = draw(13, heads, width, dtype=dtype)
        check("spmm", A, X=X, reduce=reduce)
        check("spmm", A, X=X, reduce=reduce, weighted=False)
        check("spmm", A, X=X, reduce=reduce, values=draw(A.nnz, dtype=torch.float32).to(dtype))
        check("spmm", A, X=X, reduce=reduce, values=draw(A.nnz, heads, dtype=dtype))
        check("spmm", A, X=X[:, 0], reduce=reduce, values=draw(A.nnz, width, dtype=dtype))


@each_reduction
@pytest.mark.parametrize("values", [(), (4,)])
def test_spmm_on_hubs_with_as_many_heads_as_features(reduce, values):
    A = hubs()
    check("spmm", A, X=draw(A.shape[1], 4, 4), reduce=reduce, values=draw(A.nnz, *values))


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_first_stored_edge_wins_a_tie(reduce, dtype):
    A = hubs()
    X = draw(A.shape[1], 11, dtype=dtype).round()
    check("spmm", A, X=X, reduce=reduce, values=torch.ones(A.nnz, dtype=dtype))


def test_the_winners_among_infinities_and_nan():
    A = sp.csr_array((np.ones(3), [2, 0, 1], [0, 3, 3]), (2, 3))
    inf, nan = float("inf"), float("nan")
    X = torch.tensor([[-inf, nan, 0.0], [-inf, nan, 0.0], [-inf, 5, -1]], requires_grad=True)
    Z = ft.spmm(A, X, reduce="max")
    Z.backward(torch.tensor([[1.0, 2, 3], [nan, nan, nan]]))
    torch.testing.assert_close(Z, torch.tensor([[-inf, nan, 0], [0, 0, 0]]), equal_nan=True)
    assert X.grad.tolist() == [[0, 2, 3], [0, 0, 0], [1, 0, 0]]


@each_dtype
def test_edge_dot_and_edge_softmax(dtype):
    A = small_matrix().tocsc()
    for heads, width in SHAPES:
        X, Y = (draw(rows, heads, width, dtype=dtype) for rows in A.shape)
        check("edge_dot", A, X=X, Y=Y)
        check("edge_dot", A, X=X[:, 0], Y=Y[:, 0])
        check("edge_softmax", A, scores=draw(A.nnz, heads, dtype=dtype) * 3)
    for A in (hubs(), awkward_matrix()):
        for shape in [(), (3,), (8,)]:
            check("edge_softmax", A, scores=draw(A.nnz, *shape, dtype=dtype) * 3)


@each_dtype
@each_pattern
def test_named_patterns(pattern, dtype):
    A = small_matrix()
    for width in (3, 8, 21, 70):
        X, Y = (draw(rows, width, dtype=dtype) for rows in A.shape)
        check("fusedmm", A, X=X, Y=Y, pattern=pattern)
        check("fusedmm", A, X=X, Y=Y, pattern=pattern, weighted=False)
        check("fusedmm", A, X=X, Y=Y, pattern=pattern, values=draw(A.nnz, dtype=dtype))


@each_pattern
def test_named_patterns_on_hubs_and_coincident_points(pattern):
    A = hubs()
    X, Y = (draw(rows, 5) for rows in A.shape)
    X[-3] = X[303] = Y[7]
    check("fusedmm", A, X=X, Y=Y, pattern=pattern, values=draw(A.nnz))


@each_dtype
@each_score
def test_attention(score, dtype):
    A = matrix([0, 3, 1, 0, 17, 2, 70, 0], 13)
    for (heads, width), (_, value_width) in zip(SHAPES, SHAPES[::-1], strict=True):
        name, operands = attention_call(A, score, heads, width, width, dtype)
        check(name, A, **operands, bias=draw(A.nnz, dtype=dtype))
        name, operands = attention_call(A, score, heads, width, value_width, dtype)
        check(name, A, **operands, bias=draw(A.nnz, heads, dtype=dtype))


@each_score
@pytest.mark.parametrize(("heads", "width"), [(1, 9), (3, 4), (8, 8)])
def test_attention_on_hubs(score, heads, width):
    A = hubs()
    name, operands = attention_call(A, score, heads, width, width)
    check(name, A, **operands, bias=draw(A.nnz, heads))


@each_score
def test_attention_without_a_head_axis(score):
    A = small_matrix()
    name, operands = attention_call(A, score, 1, 5, 6)
    flat = {key: value[0] if key == "att" else value[:, 0] for key, value in operands.items()}
    check(name, A, **flat, bias=draw(A.nnz))


@pytest.mark.parametrize("level", [-25, -130, 1e4, -float("inf")])
def test_attention_with_scores_far_from_zero(level):
    A = hubs()
    name, operands = attention_call(A, "dot", 2, 4, 8, torch.float32)
    operands["Q"] *= 0  # so that adding the bias rounds nothing
    bias = draw(A.nnz, dtype=torch.float32) + torch.where(torch.tensor(A.row % 2 == 0), level, 0)
    check(name, A, **operands, bias=bias)


@each_score
@pytest.mark.parametrize("heads", [1, 3, 20])
def test_dropout_uses_one_mask_in_all_three_passes(score, heads):
    A = matrix([0, 5, 300, 2], 400).tocsc()
    A.sum_duplicates()
    rows, columns = torch_reference.ends(A)
    scores, V = torch.zeros(400, heads), torch.eye(400)[:, None].expand(-1, heads, -1)
    name, operands = attention_call(A, score, heads, 4, 8)
    draws = torch.get_rng_state()
    mask = ft.additive_attention(A, scores[:4], scores, V, dropout=0.25)[rows, :, columns] > 0
    assert 0.6 < mask.float().mean() < 0.9
    torch.set_rng_state(draws)
    check(name, A, **operands, dropout=0.25, mask=mask.double() / 0.75)


@each_score
def test_each_gradient_alone(score):
    A = small_matrix()
    name, operands = attention_call(A, score, 2, 3, 4)
    operands["bias"] = draw(A.nnz, 2)
    together, G = with_gradients(getattr(ft, name), A, operands)
    for key, operand in operands.items():
        leaf = operand.clone().requires_grad_()
        getattr(ft, name)(A, **operands | {key: leaf}).backward(G)
        assert torch.equal(leaf.grad, together[key])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)])
@each_score
def test_no_edges_give_no_gradient(score, shape):
    A = sp.csr_array(shape)
    name, operands = attention_call(A, score, 2, 3, 4)
    X, Y = draw(shape[0], 2), draw(shape[1], 2)
    for function, given in [
        (getattr(ft, name), operands),
        (ft.spmm, {"X": Y, "values": draw(0), "reduce": "max"}),
        (ft.spmm, {"X": Y, "values": draw(0), "reduce": "mean"}),
        (ft.fusedmm, {"X": X, "Y": Y, "pattern": "fr"}),
    ]:
        assert not any(value.any() for value in with_gradients(function, A, given)[0].values())


@pytest.mark.parametrize("score", ["dot", "gatv2"])
@pytest.mark.parametrize(("width", "value_width"), [(0, 3), (3, 0)])
def test_no_features(score, width, value_width):
    A = small_matrix()
    name, operands = attention_call(A, score, 2, width, value_width)
    check(name, A, **operands, bias=draw(A.nnz), **({"scale": 1.0} if score == "dot" else {}))


@pytest.mark.usefixtures("many_cores")
def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    P = fm.plan(hubs())
    X, Y = (draw(rows, 40, dtype=torch.float32) for rows in P.shape)
    calls = [
        attention_call(P, score, 4, 16, 16, torch.float32) for score in ("dot", "gat", "gatv2")
    ]
    calls = [(name, operands | {"dropout": 0.5}) for name, operands in calls]
    calls += [("spmm", {"X": Y, "reduce": "max"}), ("fusedmm", {"X": X, "Y": Y, "pattern": "fr"})]
    for name, operands in calls:
        results = []
        for threads in (1, 5):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            torch.manual_seed(1)
            results.append(with_gradients(getattr(ft, name), P, operands)[0])
        torch.testing.assert_close(*results, rtol=0, atol=0)
