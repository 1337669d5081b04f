"""The same inputs through every way in: NumPy, CUDA, PyTorch, and PyTorch on CUDA."""

import functools
import importlib

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from gpu_support import on_gpu
from per_edge import is_marked, marked_like, unmarked
from support import assert_close, assert_same_bits, features, matrix

import fusedmm as fm

A = matrix([0, 3, 1, 0, 17, 2, 30, 5], 9)
X, Y, W = features(8, 2, 4), features(9, 2, 4), features(A.nnz, 2)
x, y, w = X[:, 0], Y[:, 0], W[:, 0]
STAGES = "max", "dot", "tanh", "add_vec", "min"

# The function, its operands and its options.
CALLS = {
    **{reduce: ("spmm", (Y,), {"reduce": reduce}) for reduce in reference.AOPS},
    "vector": ("spmm", (y[:, 0],), {}),
    "unweighted": ("spmm", (y,), {"weighted": False}),
    "heads": ("spmm", (Y,), {"values": W, "reduce": "mean"}),
    "edge_dot": ("edge_dot", (X, Y), {}),
    "sigmoid": ("fusedmm", (x, y, "sigmoid"), {"values": w}),
    "any pattern": ("fusedmm", (x, y, STAGES), {}),
    "edge_softmax": ("edge_softmax", (W,), {}),
    "attention": ("attention", (X, Y, Y), {"bias": w, "scale": 0.3}),
    "gat": ("additive_attention", (x[:, 0], y[:, 0], y), {}),
    "gatv2": ("additive_attention", (X, Y, Y), {"att": X[0], "bias": W}),
}


def in_numpy(name, *args, **kwargs):
    return getattr(fm, name)(*args, **kwargs)


def in_cupy(name, B, *args, **kwargs):
    return on_gpu(functools.partial(getattr(fm, name), B), *args, **kwargs)


def in_torch(device, name, *args, **kwargs):
    torch = pytest.importorskip("torch")

    def tensor(given):
        if is_marked(given):
            return marked_like(given, tensor(unmarked(given)))
        return torch.tensor(given, device=device) if isinstance(given, np.ndarray) else given

    function = getattr(importlib.import_module("fusedmm.torch"), name)
    found = function(*map(tensor, args), **{key: tensor(each) for key, each in kwargs.items()})
    return found.cpu().numpy()


@pytest.fixture(params=["NumPy", "CUDA", "PyTorch", "PyTorch on CUDA"])
def way(request):
    if request.param.startswith("PyTorch"):
        device = request.getfixturevalue("device") if "CUDA" in request.param else "cpu"
        return functools.partial(in_torch, device)
    return in_numpy if request.param == "NumPy" else in_cupy


def with_patterns(operands):
    return [fm.Pattern(*each) if type(each) is tuple else each for each in operands]


@pytest.mark.parametrize("case", CALLS)
def test_results(way, case):
    name, operands, options = CALLS[case]
    for B in (A, A.tocsc()):
        wanted = getattr(reference, name)(B, *operands, **options)
        for given in (B, fm.plan(B)):
            found = way(name, given, *with_patterns(operands), **options)
            assert found.dtype == np.float32
            assert_close(found, wanted)


def test_edge_functions(way):
    operands = lambda u, v: (u * v).sum(-1), fm.rows(X), fm.cols(Y)
    dots = reference.edge_dot(A, X, Y)
    assert_close(way("edgewise", A, *operands), dots)
    assert_close(
        way("aggregate", A, *operands, reduce="max"), reference.aggregate(A, dots, "max", False)
    )


@pytest.mark.parametrize("case", CALLS)
def test_a_matrix_without_edges(way, case):
    name, operands, options = CALLS[case]
    empty, *operands = (
        each[:0] if np.shape(each)[:1] == (A.nnz,) else each
        for each in (sp.csr_array(A.shape, dtype=np.float32), *operands)
    )
    options = {
        key: each[:0] if key in ("values", "bias") else each for key, each in options.items()
    }
    found = way(name, empty, *with_patterns(operands), **options)
    assert_close(found, getattr(reference, name)(empty, *operands, **options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("spmm", (x,), {}), r"X has shape \(8, 4\); expected \(9,\)"),
        (("spmm", (y,), {"values": w[1:]}), r"values has shape \(57,\)"),
        (("spmm", (y,), {"values": w, "weighted": False}), "weighted=False"),
        (("spmm", (y,), {"reduce": "prod"}), "reduce is 'prod'"),
        (("edge_dot", (x, Y), {}), r"Y has shape \(9, 2, 4\); expected \(9, 4\)"),
        (("fusedmm", (y, y, "fr"), {}), r"X has shape \(9, 4\)"),
        (("fusedmm", (y, y, "gcn"), {}), r"X has shape \(9, 4\)"),
        (("edge_softmax", (x,), {}), r"scores has shape \(8, 4\)"),
        (("attention", (X, X, Y), {}), r"K has shape \(8, 2, 4\)"),
        (("additive_attention", (X, Y, Y), {"att": x}), r"att has shape \(8, 4\)"),
    ],
)
def test_refusals(way, call, message):
    name, operands, options = call
    with pytest.raises(ValueError, match=message):
        way(name, A, *operands, **options)


SMALL, VECTOR = sp.csr_array([[1, 2], [0, 3]]), np.array([1.0, 10.0])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.uint64, np.float16])
def test_values_of_any_real_dtype(way, dtype):
    values = np.array([1, 2, 3]).astype(dtype)
    wanted = [11, 10] if dtype is bool else [21, 30]
    assert way("spmm", SMALL, VECTOR, values=values).tolist() == wanted
    assert (
        way("aggregate", SMALL, np.multiply, fm.cols(VECTOR), fm.edges(values)).tolist() == wanted
    )
    if dtype is not np.float16:  # which SciPy does not store
        assert way("spmm", SMALL.astype(dtype), VECTOR).tolist() == wanted


def test_unsigned_values_past_the_signed_range(way):
    values = np.array([2**63, 0, 2**63], np.uint64)
    assert way("spmm", SMALL, VECTOR, values=values).tolist() == [2.0**63, 10 * 2.0**63]


@pytest.mark.parametrize("dtype", [np.complex128, np.longdouble])
def test_values_that_are_not_read_may_have_any_dtype(way, dtype):
    column = VECTOR[:, None]
    for B in (SMALL.astype(dtype), fm.plan(SMALL.astype(dtype))):
        assert way("spmm", B, VECTOR, weighted=False).tolist() == [11, 10]
        assert way("spmm", B, VECTOR, values=np.array([1.0, 2, 3])).tolist() == [21, 30]
        assert way("edge_dot", B, column, column).tolist() == [1, 10, 100]
        assert way("aggregate", B, np.positive, fm.cols(VECTOR)).tolist() == [11, 10]
        with pytest.raises(TypeError, match="A has dtype"):
            way("spmm", B, VECTOR, reduce="max")


@pytest.mark.parametrize(("vop", "wide"), [("row", 1), ("col", 0)])
def test_features_that_are_not_read_do_not_widen_the_result(way, vop, wide):
    stages, given = (vop, "sqnorm", "student_t", "mul_vec", "sum"), [x, y]
    given[wide] = given[wide].astype(np.float64)
    found = way("fusedmm", A, *given, fm.Pattern(*stages))
    assert found.dtype == np.float32
    assert_close(found, reference.fusedmm(A, x, y, stages))


@pytest.mark.parametrize("empty", [np.inf, np.nan, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_what_an_empty_row_gives(way, empty, dtype):
    u, v, is_empty = x.astype(dtype), y.astype(dtype), np.diff(A.indptr) == 0
    for B in (A, fm.plan(A.tocsc())):
        for name, operands, options in (
            ("spmm", (v[:, 0].copy(),), {}),
            ("spmm", (Y.astype(dtype),), {"reduce": "min"}),
            ("fusedmm", (u, v, "sigmoid"), {}),
            ("aggregate", (np.add, fm.rows(u), fm.cols(v)), {"reduce": "max"}),
        ):
            wanted = way(name, B, *operands, **options)
            wanted[is_empty] = empty
            assert_same_bits(way(name, B, *operands, **options, empty=empty), wanted)


def test_an_empty_row_needs_a_number_that_fits(way):
    with pytest.raises(TypeError, match="empty is of type str"):
        way("spmm", A, y, empty="inf")
    with pytest.raises(ValueError, match="empty is inf; expected a number that the result's int64"):
        fm.spmm(SMALL, [1, 10], empty=np.inf)
