"""The kernels and plans on Dask arrays of sparse row blocks."""

import os

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import eigsh, svds

import fusedmm as fm

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

A = sp.csr_array(sp.random(60, 50, 0.1, random_state=0).multiply(np.arange(60)[:, None] > 9))
X, Y = np.random.default_rng(0).normal(size=(60, 4)), np.random.default_rng(1).normal(size=(50, 4))


def blocks(M, rows=(9, 0, 31, 20), columns=-1):
    return da.from_array(sp.csr_matrix(M), (rows, columns), asarray=False)


@pytest.mark.parametrize(
    "dense", [np.asarray, lambda array: da.from_array(array, 17 if array.ndim < 2 else (17, 3))]
)
@pytest.mark.parametrize(
    "matrix", [blocks, lambda M: blocks(M, 25, 20), lambda M: fm.plan(blocks(M))]
)
def test_the_kernels_are_lazy_and_right(matrix, dense):
    for call in (
        lambda M, to: fm.spmm(M, to(Y)),
        lambda M, to: fm.spmm(M, to(Y.astype("f4")), reduce="min", weighted=False, empty=np.inf),
        lambda M, to: fm.spmv(M, to(Y[:, 0])),
        lambda M, to: fm.fusedmm(M, to(X), to(Y), "student_t"),
        lambda M, to: fm.fusedmm(M, None, to(Y), "gcn"),
    ):
        found, wanted = call(matrix(A), dense), call(A, np.asarray)
        assert (type(found), found.shape, found.dtype) == (da.Array, wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found.compute(), wanted, rtol=1e-12)


@pytest.mark.parametrize("other", [sp.csr_array, lambda M: blocks(M, 13)])
def test_spgemm(other):
    seen = sp.eye_array(60, format="csr")
    found = fm.spgemm(blocks(A), other(A.T), exclude=other(seen), top_k=3).compute()
    np.testing.assert_allclose(found.toarray(), fm.spgemm(A, A.T, exclude=seen, top_k=3).toarray())


def test_a_lazy_product_is_of_the_operand_as_it_was():
    reused = Y.copy()
    product = fm.spmm(blocks(A), reused)
    reused[...] = 0
    np.testing.assert_allclose(product.compute(), A @ Y)


def test_errors():
    for call, error, message in [
        (lambda: fm.spmm(blocks(A), X), ValueError, r"X has shape \(60, 4\); expected 50 rows"),
        (lambda: fm.spmm(blocks(A), Y, out=X), ValueError, "out is given"),
        (lambda: fm.spmm(blocks(A), Y, values=A.data), ValueError, "values is given"),
        (lambda: fm.spgemm(blocks(A), fm.plan(blocks(A.T, 25))), TypeError, "B is the plan"),
        (lambda: fm.edge_dot(blocks(A), X, Y), TypeError, "only spmm"),
        (lambda: fm.spmm(da.ones((60, 50)), Y).compute(), TypeError, "chunk of type ndarray"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_plan_without_a_cluster():
    P = fm.plan(blocks(A))
    np.testing.assert_allclose(P @ Y, A @ Y)
    np.testing.assert_allclose(P.T @ X, A.T @ X)
    np.testing.assert_allclose(P @ Y.reshape(50, 2, 2), (A @ Y).reshape(60, 2, 2))
    for B in (sp.csr_array(Y), fm.plan(sp.csr_array(Y))):
        np.testing.assert_allclose((P @ B).compute().toarray(), A @ Y)


@pytest.mark.filterwarnings("ignore")  # Dask's own, about the worker that dies
def test_solvers_on_a_cluster_that_loses_a_worker():
    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with distributed.Client(n_workers=2, threads_per_worker=1, **local) as client:
        S = sp.csr_array(A @ A.T)
        P, square = fm.plan(blocks(A)), fm.plan(blocks(S, 30))
        np.testing.assert_allclose(svds(P, 1, random_state=0)[1], svds(A, 1, random_state=0)[1])
        np.testing.assert_allclose(eigsh(square, 1, ncv=8, tol=1e-8)[0], eigsh(S, 1)[0])
        wide = np.tile(Y, 2000)
        np.testing.assert_allclose(P @ wide, A @ wide)

        (holder, *_), *_ = client.who_has(distributed.futures_of(P._row_blocks.blocks)).values()
        os.kill(client.run(os.getpid, workers=[holder])[holder], 9)
        np.testing.assert_allclose(P @ wide, A @ wide)
        np.testing.assert_allclose((P @ da.from_array(Y, 20)).compute(), A @ Y)
