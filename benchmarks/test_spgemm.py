"""The matrix suite's sparse products, beside whichever peers are installed."""

import importlib.util

import families
import numpy as np
import pytest
import scipy.sparse
import suite
from graphblas_peer import from_graphblas, graphblas_calls

import fusedmm as fm
from fusedmm._bench.peers import start_mkl
from fusedmm._core.threads import default_threads

MATRICES = [name for name in suite.MATRICES if name != "cnr-2000"]


def operands(name):
    A = suite.matrix(name)
    return A, A if A.shape[0] == A.shape[1] else A.T.tocsr()


def assert_agrees(ours, theirs):
    x = np.random.default_rng(0).random(ours.shape[1])
    assert ours.nnz == theirs.nnz
    np.testing.assert_allclose(ours @ x, theirs @ x, rtol=1e-10)


@pytest.mark.parametrize("name", [*MATRICES, *families.IRREGULAR])
def test_product(race, name):
    A, B = operands(name)
    ours, others = fm.spgemm(A, B), {"SciPy": lambda: A @ B}
    if importlib.util.find_spec("sparse_dot_mkl"):
        start_mkl()
        from sparse_dot_mkl import dot_product_mkl

        matrices = scipy.sparse.csr_matrix(A), scipy.sparse.csr_matrix(B)
        others["MKL"] = lambda: dot_product_mkl(*matrices)
    for call in others.values():
        assert_agrees(ours, call())
    for peer, call in graphblas_calls(A, B).items():
        assert_agrees(ours, from_graphblas(call()))
        others[peer] = call
    del ours
    race("spgemm", name, lambda: fm.spgemm(A, B), others, turns=7)


@pytest.mark.parametrize("name", MATRICES)
def test_top_k(race, name):
    peer = pytest.importorskip("sparse_dot_topn")
    A, B = operands(name)
    matrices = scipy.sparse.csr_matrix(A), scipy.sparse.csr_matrix(B)

    def theirs():
        return peer.sp_matmul_topn(*matrices, top_n=10, sort=True, n_threads=default_threads())

    np.testing.assert_allclose(fm.spgemm(A, B, top_k=10).data, theirs().data, rtol=1e-10)
    race("top_k", name, lambda: fm.spgemm(A, B, top_k=10), {"sparse_dot_topn": theirs}, turns=7)


@pytest.mark.parametrize("name", MATRICES)
def test_repeated(race, name):
    A, B = operands(name)
    P, Q = fm.plan(A), fm.plan(B)
    for _ in range(2):
        assert_agrees(fm.spgemm(P, Q), fm.spgemm(A, B))
    race("repeated", name, lambda: fm.spgemm(P, Q), {"plain": lambda: fm.spgemm(A, B)}, turns=9)
