"""Edge functions give what the function itself gives on each edge, compiled or not."""

import ml_dtypes
import numpy as np
import pytest
import reference
import scipy.sparse as sp
from per_edge import Entry, check, expected, gallery
from random_functions import random_entry
from scipy.special import expit
from support import (
    BFLOAT16,
    assert_close,
    assert_same_bits,
    awkward_matrix,
    features,
    matrix,
    small_matrix,
)

import fusedmm as fm

pytestmark = pytest.mark.usefixtures("compiled_or_not")
each_entry = pytest.mark.parametrize("name", list(gallery(small_matrix())))
each_way = pytest.mark.parametrize("reduce", [None, "sum", "mean", "max", "min", "softmax"])


def check_entry(A, entry, **options):
    return check(A, entry.fn, *entry.operands, reduce=entry.reduce, **options)


@each_entry
def test_the_gallery_on_split_rows_with_any_threads(name, many_cores):
    A = awkward_matrix().tocsc()
    entry = gallery(A)[name]()
    assert_same_bits(entry(A, workers=5), check_entry(A, entry, workers=1))


@each_entry
def test_the_gallery_on_a_real_graph(name, real_graphs):
    A = sp.load_npz(real_graphs / "cora.npz")
    # A residual is a difference of terms as large as its confidence.
    check_entry(A, gallery(A)[name](), terms=40 if name == "implicit_residual" else 0)


@pytest.mark.parametrize("seed", range(12))
def test_random_functions(isa, seed):
    dtype = [np.float32, np.float64, np.float32, np.float16, BFLOAT16][seed % 5]
    A = matrix([0, 3, 1, 0, 17, 2, 300, 5, 0], [13, 400][seed // 6]).tocoo()
    check_entry(A, random_entry(A, seed + 12 * len(isa), dtype))


def scaled(reduce):
    return (lambda y, a: (a, y)) if reduce == "softmax" else (lambda y, a: y + a)


@each_way
def test_special_values_follow_the_built_in_rules(reduce):
    A = matrix([2, 2, 0, 3, 2, 1], 4)
    a = np.float32([np.inf, 1, -np.inf, -np.inf, 1, np.nan, 2, 1e4, 1e4, -np.inf])
    check(A, scaled(reduce), fm.cols(features(4, 3)), fm.edges(a), reduce=reduce)


@each_way
@pytest.mark.parametrize(("lengths", "width"), [([], 3), ([0, 0], 3), ([2, 1], 0)])
def test_empty_shapes(reduce, lengths, width):
    A = matrix(np.array(lengths, int), 4)
    found = Entry(scaled(reduce), (fm.cols(features(4, width)), fm.edges(A.data)), reduce)(A)
    assert_same_bits(found, np.zeros((len(lengths) if reduce else A.nnz, width), np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_functions_are_accurate_everywhere(isa, dtype):
    functions = [np.exp, np.log, np.log1p, np.tanh, np.sin, np.cos, np.sqrt, expit, np.sign]
    info = np.finfo(dtype)
    sizes = np.geomspace(float(info.smallest_subnormal), float(info.max) / 2, 4000)
    sizes = np.concatenate([sizes, np.linspace(0, 80, 4000), [1, np.inf, np.nan]]).astype(dtype)
    x = np.concatenate([sizes, -sizes])
    A = matrix([len(x)], 1)
    found = fm.edgewise(A, lambda x: np.stack([f(x) for f in functions]), fm.edges(x))
    with np.errstate(all="ignore"):
        for function, own in zip(functions, found.T, strict=True):
            wanted = function(x.astype(np.longdouble)).astype(dtype)
            np.testing.assert_allclose(own, wanted, 4 * info.eps, info.tiny, err_msg=str(function))


def test_powers_and_remainders_of_special_values():
    values = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -2.5, np.inf, -np.inf, np.nan]
    a, b = (np.ravel(part) for part in np.meshgrid(values, values))
    check(
        matrix([len(a)], 1),
        lambda a, b: np.stack([a**b, a % b, a // b]),
        fm.edges(a),
        fm.edges(b),
        reduce=None,
    )


def test_integers_stay_exact():
    A, ids = matrix([3], 1), np.array([2**62 + 1, -(2**62) - 2, 7])

    def fn(k, table, flag):
        return np.stack([table[k % 3], k // 2**60, k % 5 * flag, (k > 2**62) & ~flag])

    check(A, fn, fm.edges(ids), np.array([0.5, 1.5, 2.5]), fm.edges(ids < 0), reduce=None)


@pytest.mark.parametrize("columns", [2, 400])
def test_a_matrix_chosen_by_each_edge(columns):
    A = matrix([40, 0, 31], columns)
    kinds, W = np.arange(A.nnz) % 3 - 1, features(3, 5, 5)
    operands = fm.rows(features(3, 5)), fm.cols(features(columns, 5)), fm.edges(kinds), W
    check(A, lambda x, y, k, W: y @ W[k] + W[k] @ x, *operands)


@pytest.mark.parametrize(
    ("feature", "other", "wanted"),
    [
        (np.float32, 2.0, np.float32),
        (np.float32, np.float64(2), np.float32),
        (np.float32, np.full(3, 2.0), np.float64),
        (np.float32, np.full(3, 2), np.float32),
        (np.int16, 2, np.float64),
        (">f4", 2.0, np.float32),
        (ml_dtypes.bfloat16, 2.0, ml_dtypes.bfloat16),
    ],
)
def test_the_result_has_the_floating_arrays_dtype(feature, other, wanted):
    A, Y = small_matrix(np.float64), (features(13, 3) * 9).astype(feature)
    assert check(A, lambda y, c: y * c, fm.cols(Y), other).dtype == wanted


def test_any_layout_of_operands_and_out():
    A, Y, W = small_matrix(), features(13, 6), features(6, 5)
    wanted = check(A, np.dot, fm.cols(Y), W)
    out = np.full((5, 20), np.nan, np.float32).T[::2]
    strided = fm.cols(np.asfortranarray(Y[::-1])[::-1]), np.asfortranarray(W)
    assert fm.aggregate(fm.plan(A), np.dot, *strided, out=out) is out
    assert_same_bits(np.ascontiguousarray(out), wanted)


def test_a_function_need_not_read_its_operands():
    A = small_matrix()
    assert_same_bits(fm.aggregate(A, lambda: 1), np.diff(A.indptr).astype(np.float64))


SLOPE = 2.5


def test_a_changed_closure_or_global_is_seen(monkeypatch):
    A, Y, shift, function = small_matrix(), features(13, 3), np.ones(3, np.float32), np.tanh

    def fn(y):
        return function(SLOPE * y) + shift

    results = [check(A, fn, fm.cols(Y))]
    monkeypatch.setitem(globals(), "SLOPE", -4.0)
    results.append(check(A, fn, fm.cols(Y)))
    shift[1] = 7
    results.append(check(A, fn, fm.cols(Y)))
    function = np.abs
    results.append(check(A, fn, fm.cols(Y)))
    assert len({result.tobytes() for result in results}) == 4


@pytest.mark.parametrize("name", ["gcn", "mlp", "edge_attention", "implicit_residual"])
def test_feature_tiles(name):
    A = small_matrix()
    entry = gallery(A, 40)[name]()
    found = entry(fm.plan(A, schedule=fm.Schedule(feature_tile=24)))
    assert_close(found, expected(A, entry.fn, *entry.operands, reduce=entry.reduce))


def test_repeated_min_plus_steps_find_shortest_paths():
    A = abs(matrix([3] * 40, 40, np.float64)).tocoo()
    A = sp.coo_array(sp.csr_array(A) + sp.eye_array(40, k=1))
    steps = sp.coo_array(
        (np.r_[A.data, np.zeros(40)], (np.r_[A.col, 0:40], np.r_[A.row, 0:40])), A.shape
    )
    D = np.r_[0, np.full(39, np.inf)]
    for _ in range(40):
        D = fm.aggregate(steps, np.add, fm.cols(D), fm.edges(steps.data), reduce="min")
    assert_close(D, reference.exact(sp.csgraph.dijkstra(A.tocsr(), indices=0)))
