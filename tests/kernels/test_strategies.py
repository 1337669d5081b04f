"""Every strategy, forced, against the reference."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
import test_reference
from support import (
    KERNELS,
    REDUCTIONS,
    assert_close,
    assert_same_bits,
    awkward_matrix,
    chosen,
    expected,
    features,
    forced,
    matrix,
    needs_openmp,
    operands,
    partial_sums,
    run,
)

import fusedmm as fm
from fusedmm._backends.cpu.backend import Cpu
from fusedmm._planning.formats import Part
from fusedmm._planning.strategies import PLAIN, Strategy

pytestmark = pytest.mark.usefixtures("isa")

STRATEGIES = [
    Strategy(column_block=4),
    Strategy(column_block=50, feature_tile=16),
    Strategy(feature_tile=5, prefetch=128),
    Strategy(reorders=True),
    Strategy(prefetch=3),
    Strategy(format="panels"),
    Strategy(format="slices"),
    Strategy(format="diagonals"),
]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
each_real = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def used(P):
    return set(chosen(P)) - {PLAIN}


def suited_matrix(strategy, dtype=np.float32):
    """Square, with sorted rows, duplicates, empty rows, and rows repeated up to 8 times."""
    lengths = [0, 1, 2, 3, 17, 40, 256, 5] * 5
    hubs = [] if strategy.format == "diagonals" else [257, 0, 9000]
    A = matrix(lengths + hubs, 190, dtype)
    A = A[np.repeat(np.arange(A.shape[0]), [*range(1, 9)] * 5 + [1] * len(hubs))]
    A.resize(190, 190)
    A.sort_indices()
    A.data = features(A.nnz, dtype=dtype)
    return A


def shuffled(A):
    """Another edge order, in which each row's edges keep theirs."""
    return sp.csc_array(A)


def serves(strategy, kernel, width):
    if strategy.format != "csr":
        return kernel == "spmm" and (width == 1) == (strategy.format != "panels")
    if strategy.feature_tile:
        return kernel in ("spmm", "spmm_max", "vector_message") and width > strategy.feature_tile
    return strategy.prefetch is None or (kernel, width) != ("spmm", 1)


@each_real
@each_strategy
def test_every_kernel(strategy, dtype):
    for A, widths in (
        (suited_matrix(strategy), (1, 21)),
        (shuffled(suited_matrix(strategy)), (1, 33)),
    ):
        for kernel, width in ((k, w) for k in KERNELS for w in widths if serves(strategy, k, w)):
            P, (X, Y) = forced(A, strategy), operands(A, width, dtype)
            found, wanted = run(kernel, P, X, Y), expected(kernel, A, X, Y)
            assert_close(found, wanted, (kernel, width), partial_sums(kernel, A))
            assert used(P) == {strategy}, (kernel, width)


@pytest.fixture
def forced_everywhere(monkeypatch, strategy):
    monkeypatch.setattr(Cpu, "matrix", lambda _, A: forced(A, strategy)._state)


@each_strategy
@pytest.mark.usefixtures("forced_everywhere")
def test_the_reference_suite(strategy):
    for dtype in (np.float32, np.float64):
        test_reference.test_every_width("spmm", dtype)
        test_reference.test_hubs_and_empty_rows("spmm", dtype, 1)
        test_reference.test_every_type_of_values("b", dtype)
    if strategy.format == "csr":
        test_reference.test_every_pattern("sub", np.float32)
        test_reference.test_edge_dot_heads((3, 21), np.float32)
        for reduce in REDUCTIONS:
            test_reference.test_spmm_heads_and_values((3, 21), reduce, np.float32)
            test_reference.test_spmm_heads_on_a_split_row_in_another_edge_order(reduce)
        for dtype in test_reference.FLOATS[2:]:
            test_reference.test_hubs_and_empty_rows("spmm", dtype, 100)


@each_real
def test_panels_at_every_width(dtype):
    A = suited_matrix(Strategy(format="diagonals"))[:40]
    P = forced(A, Strategy(format="panels"))
    for width in [*range(2, 20), *range(23, 150, 8)]:
        X = features(190, width, dtype=dtype)
        assert_close(fm.spmm(P, X), reference.spmm(A, X), width)


@pytest.mark.parametrize(
    "strategy", [STRATEGIES[1]._replace(feature_tile=0), STRATEGIES[3]], ids=str
)
@pytest.mark.parametrize("heads", [1, 3, 20])
def test_attention_with_heads_and_special_scores(strategy, heads):
    A = shuffled(suited_matrix(strategy))
    P = forced(A, strategy)
    Q, K, V = (features(190, heads, d, seed=seed) for seed, d in enumerate((2, 2, 3)))
    bias, (rows, columns, _) = 30 * features(A.nnz, heads), reference.edges(A)
    bias[
        (rows == 15) | ((rows == 16) & (columns < 100)) | ((rows == 17) & (columns > 60))
    ] = -np.inf
    bias[np.flatnonzero(rows == 22)[-1], 0], bias[np.flatnonzero(rows == 23)[0], 0] = np.inf, np.nan
    assert_close(fm.attention(P, Q, K, V, bias=bias), reference.attention(A, Q, K, V, bias=bias))
    for Q_, K_, att in ((Q[..., 0], K[..., 0], None), (Q, K, Q[0])):
        found = fm.additive_attention(P, Q_, K_, V, att=att)
        assert_close(found, reference.additive_attention(A, Q_, K_, V, att=att))
    assert used(P) == {strategy}


@each_real
@each_strategy
def test_padding_makes_no_nan_of_an_infinity(strategy, dtype):
    A = suited_matrix(strategy, dtype)
    A.data = abs(A.data) + 1
    A.data[A.indptr[4]] = -0.0  # a true edge, unlike the padding that has these bits
    P = forced(A, strategy)
    for width in (1, 17):
        X = features(190, width, dtype=dtype)
        X[[0, 77, 189, A.indices[A.indptr[4]]]] = np.inf
        wanted = reference.spmm(A, X)
        assert np.isnan(wanted[4]).all()
        assert np.isfinite(wanted).any()
        assert_close(fm.spmm(P, X), wanted)


@pytest.mark.parametrize("layout", ["slices", "diagonals"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (40, 3), (17, 16), (2500, 70_000)], ids=str)
def test_slices_of_any_shape_into_a_strided_output(layout, shape):
    A = matrix(np.arange(shape[0]) % 5 + 1, shape[1])
    P, x = forced(A, Strategy(format=layout)), features(2 * shape[1])[::-2]
    out = np.zeros((shape[0], 2), np.float32)
    fm.spmv(P, x, out=out[:, 1])
    assert_close(out[:, 1], reference.spmm(A, x))
    assert used(P)
    assert not out[:, 0].any()


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_the_first_edge_wins_a_tie_across_blocks(reduce):
    X = np.array([[0.0, -0.0], [-0.0, 0.0]])
    for columns in ([0, 1], [1, 0]):
        A = sp.csr_array(([1.0, 1.0], columns, [0, 2]), (1, 2))
        P = fm.plan(A, schedule=fm.Schedule(column_block=1))
        assert_same_bits(fm.spmm(P, X, reduce=reduce), X[columns[:1]])
        assert bool(used(P)) == (columns == [0, 1])


def test_blocks_too_wide_for_short_indices():
    A = matrix([0, 3000, 7] * 9, 200_000)
    X, Y = operands(A, 3)
    P = forced(A, Strategy(column_block=70_000))
    for kernel in ("spmm", "sddmm", "attention"):
        assert_close(run(kernel, P, X, Y), expected(kernel, A, X, Y))
    assert used(P)


@needs_openmp
@each_strategy
@pytest.mark.usefixtures("many_cores")
def test_bits_do_not_depend_on_threads(strategy):
    A = sp.vstack([suited_matrix(strategy)] * 20, "csr")
    A.resize(3800, 3800 if strategy.reorders else 190)
    P = forced(A, strategy)
    for kernel, width in (("spmm", 1), ("spmm", 20), ("attention", 20)):
        X, Y = operands(A, width)
        assert_same_bits(run(kernel, P, X, Y, workers=5), run(kernel, P, X, Y, workers=1))
    assert used(P)


@each_real
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_spmv_at_every_row_length(dtype, index):
    lengths = [*range(40), 255, 256, 257, 0, 0, 511, 70_000, *range(20), 0]
    for A in (matrix(lengths, 300), awkward_matrix(), matrix(lengths, 300).tocsc()):
        A.indptr, A.indices = A.indptr.astype(index), A.indices.astype(index)
        A.data, x = np.round(8 * A.data), np.round(8 * features(A.shape[1], dtype=dtype))  # exact
        for each in (A, forced(A, Strategy(format="slices"))):
            np.testing.assert_array_equal(fm.spmv(each, x), reference.spmm(A, x))
        unweighted = fm.spmm(A, x, weighted=False)
        np.testing.assert_array_equal(unweighted, reference.spmm(A, x, weighted=False))


@pytest.mark.parametrize("layout", ["slices", "diagonals"])
@pytest.mark.parametrize("odd_one", [3.0, 0.1, 1e-40, 1e300, 1e-300, np.nan, np.inf])
def test_values_are_narrowed_only_if_all_stay_exact(layout, odd_one):
    A = sp.csr_array(sp.diags([1.0, -2.0, 0.5], [-1, 0, 7], (5000, 5000)))
    A.data[-1] = odd_one
    x = np.ones(5000)
    x[-2] = 0
    P = forced(A, Strategy(format=layout))
    np.testing.assert_array_equal(P @ x, A @ x)
    (values,) = (kept[1] for key, kept in P._state._kept.items() if isinstance(key[0], Part))
    assert (values.dtype == np.float32) == (odd_one in (3.0, np.inf))


@each_real
def test_diagonals_of_unsorted_rows_with_duplicates(dtype):
    regular = np.arange(300)[:, None] + [5, 0, 5, 9]
    A = sp.csr_array((features(1200, dtype=dtype), regular.ravel(), range(0, 1201, 4)), (300, 309))
    for each in (A, matrix([256] * 40, 30_000, dtype), matrix([256] * 40, 2, dtype)):
        P, x = forced(each, Strategy(format="diagonals")), features(each.shape[1])
        assert_close(fm.spmv(P, x), reference.spmm(each, x))
        assert used(P)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("stored", ["?", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_complex_products_use_blocks(layout, stored, dtype):
    """Whole numbers make every sum exact."""
    rng, blocks = np.random.default_rng(0), Strategy(column_block=100)

    def whole(shape, dtype):
        real, imaginary = rng.integers(-3, 4, (2, *shape))
        return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)

    A = sp.csr_array(whole((600, 300), stored)).asformat(layout)
    P = forced(A, blocks)
    for X in (whole(shape, dtype) for shape in [(300,), (300, 3), (300, 2, 9), (300, 17)]):
        wanted = (A @ X.reshape(300, -1)).reshape(600, *X.shape[1:])
        for given in (X, np.asfortranarray(X), np.repeat(X, 2, axis=0)[::2]):
            np.testing.assert_array_equal(fm.spmm(P, given), wanted, strict=True)
        room = np.ones((1200, *X.shape[1:]), wanted.dtype)
        fm.spmm(P, X, out=room[::2])
        np.testing.assert_array_equal(room[::2], wanted)
        assert (room[1::2] == 1).all()
        assert (used(P) == {blocks}) == (A.dtype.kind != "c" or X[0].size > 3)
