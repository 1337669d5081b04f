"""ALS against its normal equations, and against conjugate gradients in NumPy."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import STORED, assert_same_bits, matrix

from fusedmm.estimators import ALS


def ratings(dtype=np.float64, lengths=(0, 1, 3, 9, 40) * 14, items=90):
    R = abs(matrix(lengths, items - 1, dtype)) * 5
    R.resize(len(lengths), items)  # nobody has the last item
    R.sum_duplicates()
    R.eliminate_zeros()
    return R


def equations(R, others, regularization):
    shared = others.T @ others + regularization * np.eye(others.shape[1])
    for row in R.toarray():
        Y, confidences = others[row > 0], row[row > 0]
        yield shared + Y.T @ ((confidences - 1)[:, None] * Y), confidences @ Y


def three_steps(A, b, x):
    direction = residual = b - A @ x
    for _ in range(3):
        if (before := residual @ residual) < 1e-20:
            break
        length = before / (direction @ A @ direction)
        x, residual = x + length * direction, residual - length * A @ direction
        direction = residual + residual @ residual / before * direction
    return x if b.any() else 0 * x


@parametrize_with_checks([ALS(2, max_iter=3)])
def test_the_rules_of_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.parametrize("rank", [1, 5, 16, 24, 32, 64, 70])
def test_the_passes_are_conjugate_gradients(isa, rank):
    R, rng = ratings(), np.random.default_rng(3)
    users, items = (rng.random((count, rank)) * 0.01 for count in R.shape)
    for _ in range(2):
        for M, solved, fixed in (R, users, items), (R.T, items, users):
            for x, (A, b) in zip(solved, equations(2 * M, fixed, 0.5), strict=True):
                x[:] = three_steps(A, b, x)
    model = ALS(rank, regularization=0.5, alpha=2, max_iter=2, random_state=3).fit(R)
    np.testing.assert_allclose(model.components_.T, items, atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float64, 1e-8)])
@pytest.mark.parametrize("rank", [3, 16, 32, 50, 64, 128, 130])
def test_users_solve_the_normal_equations(isa, dtype, tolerance, rank):
    R = ratings(dtype)
    model = ALS(rank, regularization=0.3, alpha=4, max_iter=3, random_state=0)
    found = model.fit_transform(R)
    items = model.components_.T.astype(np.float64)
    wanted = np.array([np.linalg.solve(A, b) for A, b in equations(4 * R, items, 0.3)])
    assert found.dtype == model.components_.dtype == dtype
    np.testing.assert_allclose(found, wanted, atol=tolerance * abs(wanted).max())
    assert not found[0].any()
    assert not items[-1].any()


def test_the_factors_are_those_of_implicit():
    peer = pytest.importorskip("implicit.cpu.als")
    R, settings = ratings().ceil(), {"regularization": 0.5, "alpha": 2.0, "random_state": 0}
    with pytest.importorskip("threadpoolctl").threadpool_limits(1, "blas"):
        theirs = peer.AlternatingLeastSquares(8, iterations=3, dtype=np.float64, **settings)
        theirs.fit(sp.csr_matrix(R), show_progress=False)
    ours = ALS(8, max_iter=3, **settings).fit(R)
    np.testing.assert_allclose(ours.components_.T, theirs.item_factors, atol=2e-3)


def test_threads_do_not_change_the_bits(many_cores):
    R = ratings(np.float32, [2, 30, 0, 400] * 300, 900)
    models = [ALS(20, max_iter=2, random_state=0, n_jobs=k) for k in (1, 5)]
    assert_same_bits(*(model.fit_transform(R) for model in models))
    assert_same_bits(*(model.components_ for model in models))


def test_duplicates_add_up_and_zeros_are_no_entries():
    messy = abs(matrix([9, 30] * 20, 25))
    messy = sp.csr_array((np.repeat(messy.data, 2), np.repeat(messy.indices, 2), 2 * messy.indptr))
    before = messy.copy()
    found, wanted = (ALS(4, random_state=0).fit(R).components_ for R in (messy, messy.toarray()))
    assert_same_bits(found, wanted)
    assert_same_bits(messy.data, before.data)


@pytest.mark.parametrize("regularization", [0, 0.01])
@pytest.mark.parametrize("R", [np.zeros((3, 4)), np.ones((1, 1)), np.eye(3, dtype=np.float32)])
def test_more_factors_than_the_matrix_has(R, regularization):
    model = ALS(9, regularization=regularization, random_state=0)
    np.testing.assert_allclose(model.fit_transform(R) @ model.components_, R, atol=0.05)


@pytest.mark.parametrize("n", [1, 10, 85, 200])
def test_recommendations_are_the_best_unseen_items(n):
    R = ratings()
    model = ALS(6, random_state=0).fit(R)
    every = np.where(R.toarray(), -np.inf, model.transform(R) @ model.components_)
    items, scores = model.recommend(R, n)
    padded = np.pad(every, [(0, 0), (0, n)], constant_values=-np.inf)
    np.testing.assert_allclose(scores, -np.sort(-padded)[:, :n], atol=1e-12)
    np.testing.assert_allclose(np.take_along_axis(padded, items, 1), scores, atol=1e-12)
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in items)
    np.testing.assert_array_equal(items < 0, np.isinf(scores))


def test_recommending_never_holds_all_scores():
    R = ratings(np.float32, [5] * 6000, 20_000)
    model = ALS(4, max_iter=1, random_state=0).fit(R)
    tracemalloc.start()
    model.recommend(R)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * R.shape[0] * R.shape[1] / 8


@pytest.mark.parametrize(
    ("settings", "value", "message"),
    [
        ({}, np.nan, "NaN"),
        ({}, np.inf, "infinity"),
        ({}, -1, "Negative values"),
        ({}, 1e200, "too large"),
        ({"alpha": -1}, 1, "alpha is -1"),
        ({"regularization": np.nan}, 1, "regularization is nan"),
        ({"n_components": 0}, 1, "n_components is 0"),
        ({"n_jobs": 0}, 1, "n_jobs is 0"),
    ],
)
def test_bad_input(settings, value, message):
    R = ratings()
    R.data[3] = value
    with pytest.raises(ValueError, match=message):
        ALS(**settings).fit(R)


def test_a_broken_matrix_is_refused():
    R = ratings()
    R.indices[3] = 10**6
    with pytest.raises(ValueError, match="X has column index"):
        ALS().fit(R)


def test_a_pipeline_finds_two_tastes():
    rng = np.random.default_rng(0)
    R = sp.block_diag([sp.csr_array(rng.random((40, 30)) < 0.4) for _ in range(2)], "csr")
    groups = make_pipeline(ALS(2, random_state=0), KMeans(2, random_state=0)).fit_predict(R)
    np.testing.assert_array_equal(groups == groups[0], np.arange(80) < 40)


def test_a_stored_model_opens_and_a_later_format_is_refused():
    model, R, users = pickle.loads((STORED / "als-v1.pickle").read_bytes())
    np.testing.assert_allclose(model.transform(R), users, atol=1e-8)
    assert b"fusedmm.estimators._" not in pickle.dumps(model)
    with pytest.raises(ValueError, match="format version 2"):
        ALS().__setstate__(model.__getstate__() | {"format_version": 2})
