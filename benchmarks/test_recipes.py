"""The recipes' work: scikit-learn on an accelerated matrix, similarity joins, and triangles."""

import functools
import importlib.util

import numpy as np
import pytest
import scipy.sparse
import suite
from sklearn import decomposition, linear_model, metrics, neighbors
from sklearn.feature_extraction.text import TfidfTransformer

import fusedmm as fm
from fusedmm._core.threads import default_threads
from fusedmm._core.timing import fastest


@functools.cache
def rows_of(name):
    """TF-IDF rows of length 1. Those of "items" are amazon-book's columns."""
    counts = suite.graph("amazon-book").T if name == "items" else suite.graph(name)
    return scipy.sparse.csr_matrix(TfidfTransformer().fit_transform(counts))


def classes_of(name):
    """amazon-book has no labels, so its users are sorted by their number of items."""
    if name == "newsgroups":
        return np.load(suite.data_file("newsgroups.labels.npy"))
    return np.minimum(np.diff(suite.graph(name).indptr) // 5, 4)


def neighbours(X, y):
    search = neighbors.NearestNeighbors(n_neighbors=10, metric="cosine", algorithm="brute")
    return search.fit(X).kneighbors(X[:2000])[0]


def fitted(estimator, attribute):
    return lambda X, y: getattr(estimator.fit(X), attribute)


def cosines(X, y):
    return metrics.pairwise.cosine_similarity(X[:2000], X, dense_output=False).nnz


ESTIMATORS = {
    "TruncatedSVD": fitted(decomposition.TruncatedSVD(100, random_state=0), "singular_values_"),
    "NMF": fitted(decomposition.NMF(20, random_state=0, max_iter=50), "reconstruction_err_"),
    "LogisticRegression": lambda X, y: linear_model.LogisticRegression().fit(X, y).score(X, y),
    "Ridge": lambda X, y: linear_model.Ridge().fit(X, y).score(X, y),
    "PCA": fitted(decomposition.PCA(20, random_state=0), "singular_values_"),
    "cosine_similarity": cosines,
    "NearestNeighbors": neighbours,
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("name", ["newsgroups", "amazon-book"])
def test_estimator(race, name, estimator):
    X, y, job = rows_of(name), classes_of(name), ESTIMATORS[estimator]
    np.testing.assert_allclose(job(fm.accelerate(X), y), job(X, y), rtol=2e-2, atol=1e-5)
    ours, theirs = lambda: job(fm.accelerate(X), y), lambda: job(X, y)
    race(f"accelerate, {name}", estimator, ours, {"SciPy": theirs})


PRODUCTS = {
    "M @ x": lambda M, X, F, G: M @ F[:, 0],
    "M.T @ x": lambda M, X, F, G: M.T @ G[:, 0],
    "M @ X": lambda M, X, F, G: M @ X,
    "M @ F": lambda M, X, F, G: M @ F,
    "M.T @ F": lambda M, X, F, G: M.T @ G,
    "X @ M": lambda M, X, F, G: G.T @ M,
    "M.T @ M": lambda M, X, F, G: M.T @ M[:, :100],
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("entries", [10, 1000, 30_000, 1_000_000])
def test_one_product(race, entries, product):
    """The dense operands have 32 features, and F and G are in Fortran's order."""
    rng, rows = np.random.default_rng(0), entries // 20 + 5
    places = rng.integers(rows, size=(2, entries), dtype=np.int32)
    M = scipy.sparse.csr_array((rng.random(entries), tuple(places)), (rows, rows))
    dense, call = (rng.random((rows, 32)), *rng.random((2, 32, rows)).mT), PRODUCTS[product]
    ours, theirs = lambda: call(fm.accelerate(M), *dense), lambda: call(M, *dense)
    assert abs(ours() - theirs()).max() < 1e-10
    race(f"one product, {entries}", product, ours, {"SciPy": theirs}, turns=9)


def join_peers(A, B, threshold):
    """Each at its best, of the chunks of columns that sp_matmul_rs can be given."""
    options = {"top_n": 10, "threshold": threshold, "sort": True, "n_threads": default_threads()}
    peers = {}
    if importlib.util.find_spec("sparse_dot_topn"):
        import sparse_dot_topn

        peers["sparse_dot_topn"] = lambda: sparse_dot_topn.sp_matmul_topn(A, B, **options)
    if importlib.util.find_spec("sp_matmul_rs"):
        import sp_matmul_rs

        def call(rows, chunk):
            return sp_matmul_rs.sp_matmul_topn(rows, B, chunk_cols=chunk, **options)

        some, chunks = A[:: max(A.shape[0] // 5000, 1)], (None, 2**13, 2**15, 2**17, B.shape[1])
        best = fastest({str(c): functools.partial(call, some, c) for c in chunks})
        peers["sp_matmul_rs"] = functools.partial(call, A, best.args[1])
    return peers


@pytest.mark.parametrize("threshold", [0.8, 0.5, None])
@pytest.mark.parametrize("name", ["trigrams", "newsgroups", "items"])
def test_join(race, name, threshold):
    A = rows_of(name)
    B = A.T.tocsr()

    def ours():
        return fm.spgemm(A, B, threshold=threshold, top_k=10)

    found, peers = ours(), join_peers(A, B, threshold)
    for call in peers.values():  # an entry at the threshold may round either way
        np.testing.assert_allclose(found.data.sum(dtype=float), call().data.sum(dtype=float), 1e-4)
    race("join", f"{name}, {threshold or 'none'}", ours, peers)


def graphblas_triangles(L):
    """The fastest of its masked products, on either triangle, with the operands converted."""
    import graphblas

    graphblas.ss.config["nthreads"] = default_threads()
    lower, upper = (graphblas.io.from_scipy_sparse(M.tocsr()) for M in (L, L.T))
    pairs = graphblas.semiring.plus_pair[graphblas.dtypes.INT32]

    def count(A, B):
        return A.mxm(B, pairs).new(mask=A.S).reduce_scalar("plus").new(dtype=int).value or 0

    ways = {
        "LL": (lower, lower),
        "UU": (upper, upper),
        "LU'": (lower, upper.T),
        "UL'": (upper, lower.T),
    }
    return fastest({way: functools.partial(count, *both) for way, both in ways.items()}, turns=1)


@pytest.mark.parametrize("name", suite.GRAPHS)
def test_triangles(race, name):
    """Both sides get the vertices in falling order of degree, as in the recipe."""
    pytest.importorskip("graphblas")
    A = suite.graph(name).astype(bool)
    A = (A + A.T).tocsr()
    order = np.argsort(-np.diff(A.indptr), kind="stable")
    L = scipy.sparse.tril(A[order][:, order], -1, "csr").astype(np.float32)
    ours, theirs = lambda: fm.spgemm(L, L, mask=L).data.sum(dtype=float), graphblas_triangles(L)
    assert ours() == theirs()
    race("triangles", name, ours, {"GraphBLAS": theirs})
