"""Plans and accelerated matrices take operands in any layout, and copy none that is large."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_close, awkward_matrix, features, matrix, whole_numbers

import fusedmm as fm
from fusedmm._backends.cpu import any_layout
from fusedmm._core.conversion import as_sparse
from fusedmm._core.stored import as_stored

LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "reversed": lambda X: np.flip(np.flip(X).copy()),
    "strided": lambda X: np.repeat(X, 2, axis=-1)[..., ::2],
    "integers": lambda X: np.asfortranarray(9 * X).astype(np.int16),
}


def peak_of(call):
    tracemalloc.start()
    try:
        result = call()
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (16,), (37,), (300,)])
def test_against_dense_products(isa, dtype, shape, monkeypatch):
    monkeypatch.setattr(any_layout, "_SMALL_BYTES", 0)
    wide = awkward_matrix(np.float32)
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    for A in (awkward_matrix(dtype), wide, matrix([0, 2, 1], 50, dtype), matrix([700, 9], 99)):
        dense, sparse = A.astype(np.float64).toarray(), as_sparse(A)
        for name, laid_out in LAYOUTS.items():
            X, Y = (laid_out(features(rows, *shape, dtype=dtype)) for rows in A.shape)
            arguments = np.dtype(dtype), lambda: 2
            assert_close(any_layout.product(as_stored(A.T), X, *arguments), dense.T @ X, name)
            assert_close(any_layout.product(sparse, Y, *arguments), dense @ Y, name)


@pytest.mark.parametrize("kind", [fm.plan, fm.accelerate, lambda A: fm.accelerate(A.tocsc())])
@pytest.mark.parametrize("entries", [1, 30_000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dense_left_operand_is_not_copied(kind, entries, dtype):
    X, A = features(1000, 4000, dtype=dtype), sp.csr_array(matrix([entries, 0], 4000, np.float64).T)
    M = kind(A)
    found, peak = peak_of(lambda: X @ M)
    assert_close(found, X @ A.toarray(), terms=np.sqrt(entries))
    assert peak < X.nbytes / 2


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_large_sparse_operand_is_not_copied(layout):
    large = whole_numbers([400] * 2000, 2000, 0, True).asformat(layout)
    column = sp.csr_array(([3.0], ([7], [0])), (2000, 1))
    P, row = fm.plan(column), fm.plan(column.T)
    narrow = large.astype(np.float32).tocsr()
    narrow.indices, narrow.indptr = narrow.indices.astype(np.int64), narrow.indptr.astype(np.int64)
    for call, wanted in [
        (lambda: large @ P, large @ column),
        (lambda: row @ large, column.T @ large),
        (lambda: narrow @ P, large @ column),
        (lambda: row @ narrow, column.T @ large),
    ]:
        found, peak = peak_of(call)
        assert (type(found), found.dtype) == (sp.csr_array, np.float64)
        np.testing.assert_array_equal(found.toarray(), wanted.toarray())
        assert peak < large.data.nbytes / 8
