"""Sparse products whose rows share work: panels, stencils, diagonals, and calls in a loop."""

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_same_bits, features, matrix, needs_openmp, whole_numbers

import fusedmm as fm
from fusedmm._backends.cpu.spgemm import product as launcher

NUMBERS = ["?", "i1", "u2", "i4", "i8", "f4", "f8", "c8", "c16"]
each_number = pytest.mark.parametrize("dtype", NUMBERS)


def small_integers(shape, dtype, seed=0):
    real, imaginary = np.random.default_rng(seed).integers(-2, 3, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def nodes(lengths, columns, dtype):
    """Rows in groups of 1 to 7 that have the same columns."""
    counts = np.arange(len(lengths)) % 7 + 1
    A = matrix(lengths, columns)[np.repeat(np.arange(len(lengths)), counts)]
    A.data = small_integers(A.data.shape, dtype)
    return A


def assert_is_product(found, A, B):
    wanted = sp.csr_array(A) @ sp.csr_array(B)
    assert (type(found), found.dtype, found.nnz) == (sp.csr_array, wanted.dtype, wanted.nnz)
    np.testing.assert_array_equal(found.toarray(), wanted.toarray())


@each_number
@pytest.mark.parametrize("span", [9, 40, 1500])
def test_panels(dtype, span):
    B = nodes([span, span + 3, 0] * 7, 2000, dtype)
    A = nodes([20, 0, 300, 31] * 7, B.shape[0], dtype)
    assert_is_product(fm.spgemm(A, B), A, B)
    A.sort_indices()  # so that B's rows of one node are met in turn
    assert_is_product(fm.spgemm(A, B, sort_indices=True), A, B)


@pytest.mark.parametrize("options", [{"threshold": 3}, {"top_k": 2000}, {"exclude": None}])
def test_panels_under_a_filter(options):
    B = nodes([30] * 21, 400, "f8")
    A = nodes([20, 31] * 14, B.shape[0], "f8")
    wanted = (A @ B).toarray()
    if "exclude" in options:
        options = {"exclude": matrix([50] * A.shape[0], 400)}
        wanted[options["exclude"].tocoo().row, options["exclude"].indices] = 0
    wanted[wanted <= options.get("threshold", -np.inf)] = 0
    np.testing.assert_array_equal(fm.spgemm(A, B, **options).toarray(), wanted)


def test_a_panel_adds_in_the_order_of_a_single_row():
    B = nodes([30] * 21, 400, "f8")
    A = nodes([20, 31] * 7, B.shape[0], "f8")
    B.sum_duplicates()  # whose order among the rows of one node is free
    A.data, B.data = (features(M.nnz, dtype=np.float64) for M in (A, B))
    singly = [fm.spgemm(A[[row]], B).toarray() for row in range(A.shape[0])]
    assert_same_bits(fm.spgemm(A, B).toarray(), np.vstack(singly))


@pytest.mark.parametrize("per_row", [12, 20, 27])
def test_a_stencil_whose_rows_repeat_across_batches(per_row):
    offsets = np.sort(np.random.default_rng(0).permutation(80)[:per_row]) - 40
    A = sp.dia_array((np.ones((per_row, 900)), offsets), (900, 900)).tocsr()
    A.indices[A.indptr[100::50][:-1] + 5] = 0  # rows that agree only at their ends
    A.data = small_integers(A.data.shape, "f8")
    assert_is_product(fm.spgemm(A, A), A, A)


@pytest.mark.parametrize("workers", [1, 2])
def test_products_of_one_size_with_more_and_fewer_entries(workers):
    A, B = whole_numbers([12] * 900, 700, 0), whole_numbers([15] * 700, 800, 1)
    kept = []
    for share in (0.5, 0.5, 1, 1, 0.99, 1, 0.1, 0, 1):
        some = sp.csr_array((B.data * (np.arange(B.nnz) < share * B.nnz), B.indices, B.indptr))
        kept.append((fm.spgemm(A, some, workers=workers), some))
    for found, some in kept:
        assert_is_product(found, A, some)


def test_a_loop_of_products_reserves_its_upper_bound_once(monkeypatch):
    A = whole_numbers([13] * 900, 900, 0)
    fm.spgemm(A, A)
    monkeypatch.setattr(launcher, "_reserve", None)
    assert_is_product(fm.spgemm(A, A), A, A)


def diagonals(shape, offsets, dtype, length=None, seed=0):
    data = small_integers((len(offsets), length or shape[1]), dtype, seed)
    return sp.dia_array((data, offsets), shape)


@each_number
@pytest.mark.parametrize(("m", "k", "n"), [(1, 2, 1), (700, 700, 700), (300, 40, 900), (9, 600, 5)])
def test_diagonals(isa, dtype, m, k, n):
    A = diagonals((m, k), [3, 0, -1, -m - 2, k - 1, -20, k + 5], dtype, max(k - 2, 1))
    B = diagonals((k, n), [1, -30, 0, 2**31 - 1, 4], dtype, n + 3, 1)
    found = fm.spgemm(A, B)
    assert found.has_canonical_format
    wanted = A.toarray() @ B.toarray()
    assert (found.dtype, found.nnz) == (wanted.dtype, np.count_nonzero(wanted))
    np.testing.assert_array_equal(found.toarray(), wanted)
    converted, by_scipy = fm.plan(A).tocsr(), A.tocsr()
    for name in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(converted, name), getattr(by_scipy, name))


def test_diagonals_of_two_dtypes():
    A, B = diagonals((50, 50), [0, 1], "i1"), diagonals((50, 50), [-1, 2], "f4")
    assert_is_product(fm.spgemm(A, B), A, B)


def test_a_diagonals_zeros_meet_no_infinity():
    A = sp.dia_array(([[0.0, 2.0, np.nan]], [0]), (3, 3))
    B = sp.dia_array(([[np.inf, 1.0, 1.0]], [0]), (3, 3))
    np.testing.assert_array_equal(fm.spgemm(A, B).toarray(), np.diag([0, 2, np.nan]))


@needs_openmp
def test_diagonals_give_the_bits_of_csr_on_any_threads(many_cores):
    A = sp.dia_array((features(5, 20_000), [7, -1, 0, 1, -7]), (20_000, 20_000))
    wanted = fm.spgemm(A.tocsr(), A.tocsr(), sort_indices=True)
    for workers in (1, 5):
        assert_same_bits(fm.spgemm(A, A, workers=workers).data, wanted.data)
