"""The sweep of all ordinary calls, and the formats, numbers and widths that it showed to matter."""

import functools
import importlib

import families
import numpy as np
import pytest
import scipy.sparse
import suite
from scipy.sparse.linalg import lsqr

import fusedmm as fm
from fusedmm._bench.inputs import random_inputs
from fusedmm._bench.peers import installed_peers, start_mkl
from fusedmm._bench.report import agreeing_peers
from fusedmm._bench.works import our_calls

GENERATED = {
    "grid": lambda: families.stencil(70, 70, 70),
    "ratings": lambda: families.ratings(30_000, 9_000, 1_500_000),
    "communities": lambda: families.communities(60_000, 20, 500),
}
each_matrix = pytest.mark.parametrize("name", [*suite.MATRICES, *GENERATED])


@functools.lru_cache(1)
def matrix(name):
    if name not in GENERATED:
        return suite.matrix(name)
    A = GENERATED[name]().astype(np.float64)
    A.data = np.random.default_rng(0).random(A.nnz) + 0.5
    return A


def dense(length, width=1, dtype=np.float64):
    return np.random.default_rng(0).random((length, width)[: 1 + (width > 1)]).astype(dtype)


def race_alike(race, work, case, ours, others):
    for theirs in others.values():
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-3)
    race(work, case, ours, others)


def test_the_sweep(benchmark):
    pytest.importorskip("torch")
    sweep = importlib.import_module("sweep")
    found = benchmark.pedantic(lambda: list(sweep.timed(sweep.sample(400, seed=1))))
    benchmark.extra_info.update(
        work="sweep",
        case="400 cases",
        large={str(case): theirs / ours for case, ours, theirs in found if case.is_large},
        small={str(case): ours - theirs for case, ours, theirs in found if not case.is_large},
    )


@pytest.mark.parametrize("width", [1, 3, 8])
@pytest.mark.parametrize("layout", ["csc", "coo", "bsr"])
@each_matrix
def test_a_format(race, name, layout, width):
    A = matrix(name)
    if layout == "bsr":
        A = families.with_unknowns(A[: A.shape[0] // 9], 3).tobsr((3, 3))
    A, X = A.asformat(layout), dense(A.shape[1], width)
    ours, theirs = lambda: fm.spmm(A, X), lambda: A @ X
    race_alike(race, f"product on {layout}", f"{name}, {width}", ours, {"SciPy": theirs})


@pytest.mark.parametrize("work", ["P @ z", "rmatvec", "lsqr"])
@each_matrix
def test_complex_numbers(race, name, work):
    A = matrix(name) * (1 + 0.5j)
    z, b = (dense(length) * (1 - 0.3j) for length in A.shape[::-1])
    P, adjoint = fm.plan(A), A.T.conj()
    ours, theirs = {
        "P @ z": (lambda: P @ z, lambda: A @ z),
        "rmatvec": (lambda: P.rmatvec(b), lambda: adjoint @ b),
        "lsqr": (lambda: lsqr(P, b, iter_lim=10)[3], lambda: lsqr(A, b, iter_lim=10)[3]),
    }[work]
    race_alike(race, f"complex {work}", name, ours, {"SciPy": theirs})


@pytest.mark.parametrize("dtype", ["int64", "int32", "bool", "complex128"])
@pytest.mark.parametrize("name", ["bcsstk32", "wave", "dblp-2010", "grid"])
def test_two_sparse_matrices(race, name, dtype):
    reals = matrix(name)
    A = (2 * reals).astype(dtype)
    assert fm.spgemm(A, A).sum() == pytest.approx((A @ A).sum())
    others = {"SciPy": lambda: A @ A, "float64": lambda: fm.spgemm(reals, reals)}
    race(f"spgemm of {dtype}", name, lambda: fm.spgemm(A, A), others)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 7])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@each_matrix
def test_narrow_features(race, name, dtype, width):
    if not importlib.util.find_spec("sparse_dot_mkl"):
        pytest.skip("MKL is not installed")
    start_mkl()
    product = importlib.import_module("sparse_dot_mkl").dot_product_mkl
    A = matrix(name).astype(dtype)
    X, legacy = dense(A.shape[1], width, dtype), scipy.sparse.csr_matrix(A)
    others = {"MKL": lambda: product(legacy, X), "SciPy": lambda: A @ X}
    work = "spmv on CSR" if width == 1 else "narrow spmm"
    race_alike(race, work, f"{name}, {dtype}, {width}", lambda: fm.spmm(A, X), others)


@pytest.mark.parametrize("width", [48, 128])
@pytest.mark.parametrize("name", [*suite.REAL, *GENERATED])
def test_sigmoid(race, name, width):
    pytest.importorskip("torch")
    inputs = random_inputs(matrix(name).astype(np.float32), width)
    ours = our_calls(inputs)["sigmoid"]
    others = agreeing_peers("sigmoid", ours, {"PyTorch": installed_peers()["PyTorch"](inputs)})
    race("sigmoid at other widths", f"{name}, {width}", ours, others)
