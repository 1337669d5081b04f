"""Every kernel under every mapping of rows to threads, against the CPU's reference."""

import itertools

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from gpu_support import on_gpu, up
from per_edge import expected as per_edge
from per_edge import gallery
from random_functions import random_entry
from support import (
    BFLOAT16,
    assert_close,
    assert_same_bits,
    each_kernel,
    each_reduction,
    expected,
    features,
    forced,
    matrix,
    operands,
    run,
    small_matrix,
)

import fusedmm as fm
from fusedmm._backends.cuda import candidates, execution
from fusedmm._planning.strategies import Work

MAPPINGS = candidates.mappings_for(Work("sum", 128, "float32", is_product=True))


def skewed(dtype=np.float32):
    """Empty rows, a row for each size of team, and hubs that are split."""
    return matrix(
        [0] * 40 + [1, 31, 32, 33, 0, 130, 700] + [0, 1, 2, 3] * 70 + [4500, 2], 211, dtype
    )


def check(kernel, A, X, Y, given=None):
    found = run(kernel, up(A) if given is None else given, up(X), up(Y)).get()
    assert_close(found, expected(kernel, A, X, Y), X.shape)
    return found


@each_kernel
@pytest.mark.parametrize("width", [1, 7, 100])
def test_hubs_and_empty_rows(kernel, width):
    A = skewed()
    X, Y = operands(A, width)
    assert_same_bits(check(kernel, A, X, Y), check(kernel, A, X, Y))


@pytest.mark.parametrize("kernel", ["spmm", "edge_dot", "attention"])
def test_widths_and_dtypes(kernel):
    A = small_matrix()
    dtypes = itertools.cycle([np.float64, np.float16, BFLOAT16, np.float32])
    for width, dtype in zip([0, 2, 6, 24, 33, 128, 260, 1433], dtypes, strict=False):
        assert check(kernel, A, *operands(A, width, dtype)).dtype == dtype


@pytest.mark.parametrize("kernel", ["spmm", "spmm_max", "sddmm", "attention"])
@pytest.mark.sanitized
@pytest.mark.parametrize("chosen", MAPPINGS[1:], ids=str)
def test_every_mapping(kernel, chosen, monkeypatch):
    monkeypatch.setattr(execution, "_RESIDENT_BLOCKS", 2)  # each takes many tasks
    A = matrix(np.diff(skewed().indptr), 1500)  # more columns than fit among the hubs
    widths = (1, 8) if kernel == "spmm" else (8,)
    for width in (*widths, 76) if chosen.tile_bytes and kernel == "spmm" else widths:
        check(kernel, A, *operands(A, width), forced(A, chosen))


def some_patterns():
    """Each member of each stage at least once."""
    stages = (reference.VOPS, reference.ROPS, reference.SOPS, reference.MOPS, reference.AOPS)
    for vop, rop, sop, mop, aop in itertools.islice(zip(*map(itertools.cycle, stages)), 13):  # noqa: B905
        yield vop, "none" if mop == "none" else rop, sop, mop, aop
    yield from reference.NAMED.values()


@pytest.mark.parametrize("stages", list(some_patterns()), ids="-".join)
def test_patterns(stages):
    A = matrix([0, 3, 1, 19], 9)
    X, Y = (np.round(each * 6 + 1) / 16 for each in operands(A, 12))  # no pole is near
    Y[A.indices[0]] = X[1]
    found = on_gpu(fm.fusedmm, A, X, Y, fm.Pattern(*stages))
    assert_close(found, reference.fusedmm(A, X, Y, stages))


@pytest.mark.parametrize(
    ("shape", "reduce"), [((), "min"), ((5,), "mean"), ((8, 8), "sum"), ((3, 21), "max")], ids=str
)
def test_spmm_heads_and_values(shape, reduce):
    A = matrix([0, 300, 2, 0, 45], 30).tocsc()
    X = features(30, *shape)
    for options in ({}, {"weighted": False}, {"values": features(A.nnz, *shape[:1])}):
        found = on_gpu(fm.spmm, A, X, reduce=reduce, **options)
        assert_close(found, reference.spmm(A, X, reduce, **options), list(options))


@pytest.mark.parametrize("score", ["dot", "gat", "gatv2"])
@pytest.mark.parametrize(
    ("heads", "width", "other"), [(1, 5, 3), (3, 21, 4), (8, 16, 16), (33, 16, 16)]
)
def test_heads_with_a_bias_on_split_rows(score, heads, width, other):
    A = matrix([0, 3, 1, 600, 0, 17], 13).tocoo()
    shape = (heads,) if score == "gat" else (heads, width)
    Q, K, V = features(6, *shape), features(13, *shape), features(13, heads, other, seed=2)
    options = {"bias": 5 * features(A.nnz, *[heads] * (heads % 2))}
    options |= {"att": features(heads, width)} if score == "gatv2" else {}
    name = "attention" if score == "dot" else "additive_attention"
    found = on_gpu(getattr(fm, name), A, Q, K, V, **options)
    assert_close(found, getattr(reference, name)(A, Q, K, V, **options))
    if score == "dot":
        assert_close(on_gpu(fm.edge_dot, A, Q, K), reference.edge_dot(A, Q, K))


@pytest.mark.parametrize("length", [5, 5000])
def test_scores_that_are_not_finite_or_far_from_zero(length):
    A = matrix([length] * 8, 50)
    scores = features(A.nnz, 2).reshape(8, length, 2)
    scores[0] = scores[1, :-1] = scores[4, 1:] = -np.inf
    scores[2, -1, 0], scores[3, 0, 0] = np.inf, np.nan
    scores[5] = np.finfo(np.float32).min
    scores[6] += 1e4
    scores = scores.reshape(-1, 2)
    assert_close(on_gpu(fm.edge_softmax, A, scores), reference.edge_softmax(A, scores))
    Q, V = np.zeros((8, 2, 4), np.float32), features(50, 2, 4)
    found = on_gpu(fm.attention, A, Q, V, V, bias=scores)
    assert_close(found, reference.attention(A, Q, V, V, bias=scores))


@each_kernel
def test_non_finite_features(kernel):
    A = skewed()
    for special in (np.inf, -np.inf, np.nan):
        X, Y = operands(A, 7)
        Y[A.indices[0], 6] = Y[0, 6] = X[42, 6] = special
        check(kernel, A, X, Y)


@each_reduction
def test_infinities_and_empty_rows_stay_apart(reduce):
    A, X = matrix([2, 0, 5000], 3), np.full(3, -np.inf if reduce == "max" else np.inf)
    found = on_gpu(fm.spmm, A, X, reduce=reduce, weighted=False)
    assert_same_bits(found, np.array([X[0], 0, X[0]]))


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("first", [0.0, -0.0])
def test_the_first_stored_edge_wins_a_tie(reduce, first):
    A = sp.coo_array((np.ones(9000), (np.zeros(9000, int), np.arange(9000)[::-1])))
    X = np.r_[np.full(8999, -first), first]
    assert_same_bits(on_gpu(fm.spmm, A, X, reduce=reduce), np.array([first]))


def check_entry(A, entry):
    found = entry._replace(operands=tuple(map(up, entry.operands)))(up(A)).get()
    assert_close(found, per_edge(A, entry.fn, *entry.operands, reduce=entry.reduce))


@pytest.mark.sanitized
@pytest.mark.parametrize("name", list(gallery(small_matrix())))
def test_the_gallery(name):
    A = matrix([0, 3, 1, 600, 0, 17], 13).tocsc()
    check_entry(A, gallery(A)[name]())


@pytest.mark.parametrize("seed", range(12))
def test_random_functions(seed):
    A = matrix([0, 3, 1, 0, 17, 2, 150, 5, 0], [13, 400][seed // 6 % 2]).tocoo()
    check_entry(A, random_entry(A, seed, [np.float32, np.float64, np.float16][seed % 5 % 3]))


@pytest.mark.parametrize("name", ["cora", "wang4"])
def test_real_matrices(name, real_graphs):
    A = sp.csr_array(sp.load_npz(real_graphs / f"{name}.npz"))
    for kernel in ("spmm", "sigmoid"):
        check(kernel, A, *operands(A, 7))
