"""A product gives SciPy's result in every format, dtype, layout and width."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_same_bits, features, matrix, needs_openmp

import fusedmm as fm

FORMATS = ["csr", "csc", "coo", "bsr", "dia"]
NUMBERS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16"]
each_format = pytest.mark.parametrize("layout", FORMATS)


def whole(shape, dtype, seed=0):
    """Integers span their dtype, so sums wrap round. Sums of the others are exact."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    real, imaginary = rng.integers(-3, 4, (2, *shape))
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def in_format(layout, dtype, lengths=(0, 1, 7, 0, 0, 40, 3, 700) * 6, columns=60, block=(2, 3)):
    A = matrix(lengths, columns)
    if layout == "coo":
        A = A.tocoo()
        order = np.random.default_rng(0).permutation(A.nnz)
        A = sp.coo_array((A.data, (A.row[order], A.col[order])), A.shape)
    elif layout == "dia":
        offsets = [0, 3, -1, -len(lengths) - 2, columns - 1, -20, columns + 5]
        A = sp.dia_array((np.ones((len(offsets), columns - 2)), offsets), A.shape)
    else:
        A = A.tobsr(block) if layout == "bsr" else A.asformat(layout)
    A.data = whole(A.data.shape, dtype)
    return A


def assert_as_scipy(found, A, X):
    dtype = np.result_type(A.dtype, X.dtype)
    wanted = A @ X.astype(dtype)
    assert (found.dtype, found.shape) == (dtype, wanted.shape)
    if dtype.kind in "fc" and {A.dtype.kind, X.dtype.kind} & set("iu"):  # large, so sums round
        sizes = abs(in_dtype(A, dtype)) @ abs(X.astype(dtype))
        assert (abs(found - wanted) <= 64 * np.finfo(dtype).eps * sizes).all()
    else:
        np.testing.assert_array_equal(found, wanted)


def in_dtype(A, dtype):
    """SciPy's astype would first add up duplicates, in the old dtype."""
    A = A.copy()
    A.data = A.data.astype(dtype)
    return A


@each_format
@pytest.mark.parametrize("dtype", NUMBERS)
def test_each_width(isa, layout, dtype):
    A = in_format(layout, dtype)
    for shape in [(), *((width,) for width in (*range(1, 10), 15, 16, 17, 31, 33, 65, 130, 161))]:
        for seed in range(2):  # the second call finds an executable
            X = whole((60, *shape), dtype, seed)
            assert_as_scipy(fm.spmm(A, X), A, X)


@each_format
@pytest.mark.parametrize("stored", NUMBERS)
def test_each_pair_of_dtypes(layout, stored):
    A = in_format(layout, stored)
    for dtype, shape, order in itertools.product(NUMBERS, [(), (3,), (20,)], "CFF"):
        X = np.asarray(whole((60, *shape), dtype), order=order)
        assert_as_scipy(fm.spmm(A, X), A, X)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "f4", "c8", "c16"])
def test_plans_and_accelerated_matrices(layout, dtype):
    A = in_format(layout, dtype)
    for M, kind, shape in itertools.product(
        (fm.plan(A), fm.accelerate(A)), [dtype, "c16"] * 2, [(), (5,)]
    ):
        if kind != dtype and layout == "coo" and not isinstance(M, fm.Plan):
            continue  # SciPy's conversion has added up the duplicates, in their own dtype
        X, Y = (whole((length, *shape), kind) for length in A.shape)
        assert_as_scipy(M @ Y, A, Y)
        assert_as_scipy(M.T @ X, A.T, X)
        assert_as_scipy((X.T @ M).T, A.T, X)


def test_the_adjoint_of_a_complex_plan_is_made_once():
    A = in_format("csr", "c16")
    P, x = fm.plan(A), whole((48,), "c16")
    assert P.H is P.H
    np.testing.assert_array_equal(P.rmatvec(x), A.conj().T @ x)
    with pytest.raises(ValueError, match=r"imension|shape"):
        P.rmatvec(x[1:])


@pytest.mark.parametrize("block", [(1, 1), (1, 5), (3, 1), (2, 2), (3, 3), (4, 4), (6, 6), (8, 12)])
@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "f8", "c16"])
def test_each_shape_of_block(block, dtype):
    A = in_format("bsr", dtype, block=block)
    for shape in [(), (2,), (19,)]:
        X = whole((60, *shape), dtype)
        assert_as_scipy(fm.spmm(A, X), A, X)


@each_format
@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_strided_operands_and_results(layout, dtype):
    A, wide = in_format(layout, dtype), whole((120, 12), dtype)
    for X in 2 * [wide[::2, :5], wide[::-2, :5], wide[:60, ::3], wide[:60, 0], wide[:60, :1]]:
        assert_as_scipy(fm.spmm(A, X), A, X)
        room = np.ones((96, *X.shape[1:]), dtype)
        assert_as_scipy(fm.spmm(A, X, out=room[::2]), A, X)
        assert (room[1::2] == 1).all()
    X = wide[:60].reshape(60, 3, 4)
    assert_as_scipy(fm.spmm(A, X).reshape(48, 12), A, wide[:60])


@each_format
def test_wide_indices(layout):
    A, X = in_format(layout, "c8"), whole((60, 3), "c8")
    wanted = A @ X
    for name in {"coo": ["row", "col"], "dia": ["offsets"]}.get(layout, ["indptr", "indices"]):
        setattr(A, name, getattr(A, name).astype(np.int64))
        np.testing.assert_array_equal(fm.spmm(A, X), wanted)


@each_format
def test_other_calls_on_a_format_do_not_find_its_product(layout):
    A, X = in_format(layout, "f8"), features(60, 4, dtype=np.float64)
    for options in 2 * [{}, {"reduce": "max"}, {"weighted": False}, {"empty": 7.0}]:
        np.testing.assert_allclose(fm.spmm(A, X, **options), fm.spmm(fm.plan(A), X, **options))


def test_a_diagonals_zeros_are_no_edges():
    A = sp.dia_array(([[0.0, 2.0, 3.0]], [0]), (3, 3))
    for x in ([1.0, 1.0, 1.0], [np.inf, 1.0, 1.0]):
        np.testing.assert_array_equal(fm.spmv(A, np.array(x)), [0, 2, 3])


@needs_openmp
@each_format
@pytest.mark.parametrize("shape", [(), (3,), (40,), (300,)])
def test_threads_do_not_change_the_bits(many_cores, layout, shape):
    A = in_format(layout, "f4", [0, 5, 300] * 1000, 2400)
    A.data = features(A.data.size).reshape(A.data.shape)
    for M in (A, A.T, in_dtype(A, "c8")):
        X = features(M.shape[1], *shape)
        first, *others = (fm.spmm(M, X, workers=workers) for workers in (1, 2, 7))
        np.testing.assert_allclose(first, M @ X, atol=1e-4)
        for other in others:
            assert_same_bits(other, first)


BREAKS = [
    *((layout, "indices", bad) for layout in ("csr", "csc", "bsr") for bad in (-1, 3000)),
    *((layout, "indptr", bad) for layout in ("csr", "csc", "bsr") for bad in (-1, 2**30)),
    *(("coo", part, bad) for part in ("row", "col") for bad in (-1, 3000)),
]


@pytest.mark.parametrize(("layout", "part", "bad"), BREAKS)
@pytest.mark.parametrize("shape", [(), (20,), (80,)])
def test_a_broken_matrix_is_refused(layout, part, bad, shape):
    A, X = in_format(layout, "i4", [30] * 3000, 60), whole((60, *shape), "i4")
    fm.spmm(A, X)
    getattr(A, part)[30] = bad
    with pytest.raises(ValueError, match=r"out of range|falls"):
        fm.spmm(A, X)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("columns", [60, 3000, 2**27])
@pytest.mark.parametrize("sorts", [False, True])
def test_two_sparse_matrices(dtype, columns, sorts):
    A = in_format("csr", dtype)
    B = in_format("csr", dtype, [0, 2, 30, 30, 5, 100] * 10, columns)
    found = fm.spgemm(A, B, sort_indices=sorts)
    used, places = np.unique(B.indices, return_inverse=True)  # SciPy takes memory for each column
    wanted = A @ sp.csr_array((B.data, places, B.indptr), (60, len(used)))
    wanted.sort_indices()
    assert found.dtype == dtype
    assert found.has_sorted_indices or not sorts
    found.sort_indices()
    np.testing.assert_array_equal(found.indptr, wanted.indptr)
    np.testing.assert_array_equal(found.indices, used[wanted.indices])
    np.testing.assert_array_equal(found.data, wanted.data)


def test_a_count_of_true_products_does_not_wrap_round():
    row = sp.csr_array(np.ones((1, 2**16), bool))
    assert fm.spgemm(row, row.T).toarray().tolist() == [[True]]


def coordinates(A):
    edges = A.tocoo(copy=False)
    return edges.row, edges.col


@pytest.mark.parametrize("layout", ["csc", "coo", "sorted coo"])
@pytest.mark.parametrize(
    ("stored", "dtype"), [("f4", "f4"), ("f8", "f8"), ("f8", "f4"), ("?", "f2"), ("f4", "f8")]
)
def test_dot_products_keep_a_formats_order(isa, many_cores, layout, stored, dtype):
    A = in_format("csr", stored).tocoo() if layout == "sorted coo" else in_format(layout, stored)
    rows, columns = coordinates(A)
    for width in (0, 1, 2, 3, 4, 7, 8, 9, 16, 17, 32, 33, 49, 64, 100, 257):
        X, Y = whole((A.shape[0], width), dtype), whole((A.shape[1], width), dtype, 1)
        wanted = (X[rows].astype("f8") * Y[columns]).sum(1)
        for given in (A, fm.plan(A)):
            np.testing.assert_array_equal(fm.edge_dot(given, X, Y), wanted)
            found = fm.sddmm(given, X, Y)
            np.testing.assert_array_equal(found.data, wanted * A.data)
            np.testing.assert_array_equal(coordinates(found), (rows, columns))
            assert given is not A or found.format == A.format
            assert not np.shares_memory(coordinates(found)[0], rows)


@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("shape", [(3000, 70), (70, 3000)])
def test_dot_products_on_a_long_edge_list(isa, many_cores, shape, index):
    """X and Y begin at one address and differ in length, so no aligned copy can serve both."""
    rng = np.random.default_rng(0)
    rows, columns = (rng.integers(0, n, 120_001).astype(index) for n in shape)
    A = sp.coo_array((np.ones(len(rows), "f4"), (rows, columns)), shape)
    both = whole((3000, 17), "f4")
    X, Y = both[: shape[0]], both[: shape[1]]
    out = np.empty((len(rows), 2), "f4")[:, 0]
    for workers in (1, 3):
        fm.edge_dot(A, X, Y, out=out, workers=workers)
        np.testing.assert_array_equal(out, (X[rows] * Y[columns]).sum(1))
    heads = fm.edge_dot(A, X[:, :16].reshape(-1, 2, 8), Y[:, :16].reshape(-1, 2, 8))
    np.testing.assert_array_equal(heads.sum(1), (X[rows] * Y[columns])[:, :16].sum(1))


@pytest.mark.parametrize("function", [fm.edge_dot, fm.sddmm])
@pytest.mark.parametrize("width", [0, 1, 20])
@pytest.mark.parametrize("bad", [-1, 60, 2**31 - 1])
@pytest.mark.parametrize(
    ("layout", "part", "axis"),
    [("coo", "row", "row"), ("coo", "col", "column"), ("csc", "indices", "row")],
)
def test_dot_products_name_a_broken_index(function, width, bad, layout, part, axis):
    A = in_format(layout, "f4")
    getattr(A, part)[-5] = bad
    with pytest.raises(ValueError, match=f"A has {axis} index {bad}, which is out of range"):
        function(A, whole((A.shape[0], width), "f4"), whole((60, width), "f4"))


def test_a_sampled_coo_array_keeps_wide_indices():
    A = sp.coo_array(([2.0, 3.0], ([1, 0], [2**31 + 5, 7])), (2, 2**31 + 6))
    found = fm.sddmm(A, np.ones((2, 0)), np.ones((A.shape[1], 0)))
    assert (found.shape, list(found.row), list(found.col)) == (A.shape, [1, 0], [2**31 + 5, 7])
    assert not found.has_canonical_format


@pytest.mark.parametrize("dtype", NUMBERS)
def test_a_large_operand_in_any_order(many_cores, dtype):
    A, wide = in_format("csr", dtype, columns=9000), whole((38, 9000), dtype)
    unaligned = np.frombuffer(b"\0" + wide.tobytes(), dtype, offset=1).reshape(wide.shape)
    for X in (wide.T, wide.T[::-1, ::2], unaligned.T):
        assert_as_scipy(fm.spmm(A, X), A, X)
        assert_as_scipy(fm.accelerate(A) @ X, A, X)
