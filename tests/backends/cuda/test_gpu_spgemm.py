"""The sparse product on a GPU, against the CPU's, which test_spgemm.py holds to a dense one."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from gpu_support import on_gpu, up
from support import assert_close, forced, matrix, whole_numbers

import fusedmm as fm
from fusedmm._backends.cuda import products


def check(A, B, **options):
    found, wanted = on_gpu(fm.spgemm, A, B, **options), fm.spgemm(A, B, **options)
    if not options.get("sort_indices") and options.get("top_k") is None:
        found, wanted = found.sorted_indices(), wanted.sorted_indices()
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(found, part), getattr(wanted, part))


@pytest.mark.parametrize(
    ("has_mask", "has_exclude", "top_k", "sorts"),
    list(itertools.product([False, True], [False, True], [None, 3, 300], [False, True])),
)
def test_a_row_for_each_bin(has_mask, has_exclude, top_k, sorts, monkeypatch):
    monkeypatch.setattr(products, "_GLOBAL_TABLE_BYTES", 1)  # one table serves every long row
    lengths = [0, 1, 2, 3, 9, 40, 300, 1, 260]
    A, B = whole_numbers(lengths, 400, 0), whole_numbers([0, 1, 12, 30] * 100, 5000, 1)
    mask, exclude = (matrix([5, 0, 2000, 40, 900, 150, 3000, 7, 4], 5000, seed=k) for k in (2, 3))
    check(
        A.tocsc(),
        B.tocoo(),
        mask=mask if has_mask else None,
        exclude=exclude if has_exclude else None,
        top_k=top_k,
        sort_indices=sorts,
    )


@pytest.mark.sanitized
@pytest.mark.parametrize("columns", [1, 2, 3, 47, 48, 49, 192, 193, 1536, 1537])
def test_tables_as_full_as_they_get(columns):
    B = sp.csr_array(np.ones((2, columns), np.float32))
    for options in (
        {},
        {"top_k": 0},
        {"mask": B[:1]},
        {"exclude": sp.csr_array(np.eye(1, columns))},
    ):
        check(sp.csr_array(np.ones((1, 2), np.float32)), B, **options)


def test_tune_times_cusparse_too_and_both_give_the_product():
    A, B = whole_numbers([0, 3, 40, 9], 30, 0).tocsc(), whole_numbers([5, 0, 12] * 10, 20, 1)
    P, wanted = fm.tune(fm.spgemm, A, up(B), budget=100), fm.spgemm(A, B, sort_indices=True)
    (record,) = P._state.choices.records.values()
    assert [(t.strategy.cusparse, t.seconds > 0) for t in record.trials] == [(0, True), (1, True)]
    assert "A @ B, float64, on" in P.explain()
    for trial in record.trials:
        found = fm.spgemm(forced(P, trial.strategy), up(B), sort_indices=True).get()
        for part in ("indptr", "indices", "data"):
            np.testing.assert_array_equal(getattr(found, part), getattr(wanted, part))


def test_empty_products():
    left, right = sp.csr_array([[1.0, 0], [2, 0]]), sp.csr_array([[0, 0, 0], [1.0, 2, 3]])
    check(left, right)
    check(sp.csr_array([[1.0, 1]]), sp.csr_array([[2.0], [-2]]))
    check(left, sp.csr_array((2, 4)))


@pytest.mark.sanitized
def test_nan_ranks_highest_and_infinities_stay():
    check(sp.csr_array([[1.0]]), sp.csr_array([[1, np.inf, np.nan, -np.inf, np.nan, 7]]), top_k=5)


def test_a_product_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(products, "MOST", 1000)
    with pytest.raises(MemoryError, match="1,600 entries"):
        on_gpu(fm.spgemm, sp.csr_array(np.ones((40, 1))), sp.csr_array(np.ones((1, 40))))


def test_a_real_graph(real_graphs):
    A = sp.csr_array(sp.load_npz(real_graphs / "cora.npz")).astype(np.float32)
    A.data = np.random.default_rng(0).random(A.nnz, np.float32)
    assert_close(on_gpu(fm.spgemm, A, A).toarray(), (A @ A).toarray())


@pytest.mark.parametrize("threshold", [-1, 0, 2])
@pytest.mark.parametrize("top_k", [None, 3])
def test_a_threshold(threshold, top_k):
    A, B = whole_numbers([0, 1, 9, 40], 60, 0), whole_numbers([0, 1, 12, 30] * 15, 90, 1)
    check(A, B, threshold=threshold, top_k=top_k, exclude=matrix([20] * 4, 90))
    check(sp.csr_array([[1.0]]), sp.csr_array([[1, np.inf, np.nan, -np.inf]]), threshold=threshold)
