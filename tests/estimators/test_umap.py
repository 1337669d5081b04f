"""The estimator UMAP: its graph, its pictures and its new points."""

import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from pictures import accuracy, fill, recall
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import KNeighborsClassifier, KNeighborsTransformer
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import STORED, assert_same_bits, printed_by

from fusedmm.estimators import UMAP, _neighbours

DIGITS, CLASSES = load_digits(return_X_y=True)
POINTS = np.random.default_rng(0).random((120, 9))


def graph_of(X, **settings):
    return UMAP(8, n_epochs=0, **settings).fit(X).graph_.toarray()


@parametrize_with_checks([UMAP(5, n_epochs=20), UMAP(5, metric="cosine", n_epochs=20)])
def test_the_rules_of_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_graph_is_the_papers(metric):
    D, W = pairwise_distances(POINTS, metric=metric), np.zeros((120, 120))
    for row, distances in zip(W, D, strict=True):
        others = distances.argsort()[1:8]
        gaps = distances[others] - distances[others[0]]
        rate = scipy.optimize.brentq(lambda r, gaps=gaps: np.exp(-r * gaps).sum() - 3, 0, 1e6)
        row[others] = np.exp(-rate * gaps)
    nearest = KNeighborsTransformer(n_neighbors=10, metric=metric).fit_transform(POINTS)
    for X, name in (POINTS, metric), (sp.csr_array(POINTS), metric), (D, None), (nearest, None):
        found = graph_of(X, metric=name or "precomputed")
        np.testing.assert_allclose(found, W + W.T - W * W.T, atol=1e-4)


@pytest.mark.parametrize("moved", [POINTS * 1e-200, POINTS * 1e200, POINTS + 1e7])
def test_the_unit_and_the_origin_do_not_matter(moved):
    np.testing.assert_allclose(graph_of(moved), graph_of(POINTS), atol=1e-4)


def test_a_large_search_finds_most_neighbours(monkeypatch):
    exact = graph_of(DIGITS) > 0
    monkeypatch.setattr(_neighbours, "_EXACT_WORK", 0)
    assert ((graph_of(DIGITS) > 0) & exact).sum() > 0.9 * exact.sum()


# The bounds are a little under umap-learn's scores, and half its fill.
@pytest.mark.parametrize("dim", [2, 3, 6])
def test_digits(isa, dim):
    Y = UMAP(n_components=dim, random_state=0).fit_transform(DIGITS)
    assert (Y.shape, Y.dtype) == ((1797, dim), np.float32)
    assert accuracy(Y, CLASSES) > 0.975
    assert recall(Y, DIGITS) > 0.52
    assert fill(Y) > 400


@pytest.mark.parametrize("init", ["random", "pca", DIGITS[:, 20:22] * 1e6])
def test_other_starts(init):
    assert accuracy(UMAP(init=init, random_state=0).fit_transform(DIGITS), CLASSES) > 0.96


def test_min_dist_keeps_points_apart():
    tight, loose = (UMAP(min_dist=d, random_state=0).fit_transform(DIGITS) for d in (0, 0.8))
    assert fill(loose) > 1.5 * fill(tight)


@pytest.mark.parametrize("is_approximate", [False, True])
def test_threads_do_not_change_the_bits(many_cores, monkeypatch, is_approximate):
    if is_approximate:
        monkeypatch.setattr(_neighbours, "_EXACT_WORK", 0)
    models = [UMAP(n_epochs=30, random_state=1, n_jobs=k).fit(DIGITS[:1500]) for k in (1, 5)]
    assert_same_bits(*(model.embedding_ for model in models))
    assert_same_bits(*(model.transform(DIGITS[1500:]) for model in models))


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_components_and_duplicates_come_out_apart(dim):
    X, groups = make_blobs(400, 8, centers=4, cluster_std=0.1, random_state=0)
    X, groups = np.vstack([X, X[:5], np.zeros((60, 8))]), np.r_[groups, groups[:5], [4] * 60]
    Y = UMAP(n_components=dim, random_state=0).fit_transform(X)
    D, is_same = pairwise_distances(Y), groups[:, None] == groups
    assert len(np.unique(Y, axis=0)) == len(X)
    assert D[~is_same].min() > 1


def test_a_sparse_row_with_nothing_in_common_is_placed():
    X = sp.block_diag([sp.csr_array(POINTS), [[1.0]], [[0.0]]], "csr")
    model = UMAP(metric="cosine", random_state=0).fit(X)
    assert len(np.unique(model.embedding_, axis=0)) == 122
    assert np.isfinite(model.transform(X[-3:])).all()


@pytest.mark.parametrize("is_precomputed", [False, True])
def test_new_points_land_among_their_class(is_precomputed):
    steps = [UMAP(metric="precomputed" if is_precomputed else "euclidean", random_state=0)]
    steps = [KNeighborsTransformer(n_neighbors=15), *steps] if is_precomputed else steps
    model = make_pipeline(*steps, KNeighborsClassifier(15)).fit(DIGITS[::2], CLASSES[::2])
    assert model.score(DIGITS[1::2], CLASSES[1::2]) > 0.935  # the start alone gives 0.92


def test_a_new_points_place_depends_on_itself_alone():
    X = POINTS[:80].copy()
    model = UMAP(random_state=0).fit(X)
    X[:] = 0
    together = model.transform(POINTS)
    assert_same_bits(together[:80], model.embedding_)
    assert_same_bits(model.transform(POINTS[:90:-1]), together[:90:-1].copy())
    assert_same_bits(model.transform(POINTS[[99]]), together[[99]])


def test_verbose_shows_a_bar(capsys):
    UMAP(n_epochs=7, verbose=True).fit(POINTS)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "X", "message"),
    [
        ({}, POINTS * np.nan, "NaN"),
        ({}, POINTS[:9], "n_neighbors is 15, but X has only 9"),
        ({"n_neighbors": 1}, POINTS, "n_neighbors is 1"),
        ({"metric": "manhattan"}, POINTS, "metric is 'manhattan'"),
        ({"metric": "precomputed"}, POINTS, "square"),
        ({"metric": "precomputed"}, -np.eye(20), "Negative"),
        ({"min_dist": 2}, POINTS, "min_dist is 2"),
        ({"init": "tsne"}, POINTS, "init is 'tsne'"),
        ({"init": POINTS}, POINTS, r"init has shape \(120, 9\)"),
    ],
)
def test_bad_input(settings, X, message):
    with pytest.raises(ValueError, match=message):
        UMAP(**settings).fit(X)


def test_a_stored_model_opens():
    model, X = pickle.loads((STORED / "umap-v1.pickle").read_bytes())
    assert_same_bits(model.transform(X[:5]), model.embedding_[:5])
    assert abs(model.transform(X + 1e-3) - model.embedding_).mean() < 0.5
    assert b"fusedmm.estimators._" not in pickle.dumps(model)


def test_the_package_needs_no_scikit_learn():
    printed_by("""
        import sys
        sys.modules["sklearn"] = None
        import fusedmm as fm, numpy as np, pytest, scipy.sparse as sp
        assert fm.layout(sp.csr_array(np.eye(5, k=1)), model="umap").shape == (5, 2)
        with pytest.raises(ModuleNotFoundError, match=r"fusedmm\\[estimators\\]"):
            import fusedmm.estimators
    """)
