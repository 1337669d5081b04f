"""layout, and the kernels that only it uses."""

import itertools

import numpy as np
import pictures
import pytest
import scipy.sparse as sp
import scipy.spatial
from pictures import Judge, communities
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph
from support import assert_same_bits

import fusedmm as fm
from fusedmm import _kernels
from fusedmm._graphs.embedding import coarsening
from fusedmm._graphs.embedding.functions import FORCE_MODELS, MODELS


def star(leaves):
    return pictures.full_tree(leaves + 1, leaves)


@pytest.mark.usefixtures("isa")
def test_repulsion_is_that_of_all_pairs_in_a_component():
    rng = np.random.default_rng(0)
    sizes = np.array([1, 2, 16, 17, 1500])
    components = rng.permutation(np.repeat(np.arange(5), sizes))
    points = rng.standard_t(3, (len(components), 4)).astype(np.float32)
    points[:40] = points[0]
    masses = rng.uniform(1, 9, len(points)).astype(np.float32)
    members = np.argsort(components).astype(np.int32)
    repulsion = _kernels.graph_kernels("forces").Repulsion(members, sizes, masses, lambda: 2)
    repulsion.measure(points)
    points[40:] += rng.normal(0, 0.01, points[40:].shape)  # too little for another sort
    repulsion.measure(points)

    away = points[:, None, :2].astype(float) - points[:, :2]
    distances = np.linalg.norm(away, axis=2)
    meets = (components[:, None] == components) & (distances > 0)
    factors = meets * np.outer(masses, masses) / np.where(meets, distances, 1) ** 3
    errors = np.linalg.norm(repulsion.pushes[:, :2] - (factors[..., None] * away).sum(1), axis=1)
    errors /= (factors * distances).sum(1) + 1e-9
    assert errors[components < 3].max() < 1e-4
    assert np.quantile(errors, 0.95) < 0.05
    assert np.median(np.abs(repulsion.pushes[:, 2] / (factors.sum(1) + 1e-9) - 1)) < 0.05


@pytest.mark.parametrize("A", [star(5000), pictures.grid(1, 3000), pictures.random_tree(3000)])
def test_coarsening_shrinks_any_graph_and_keeps_its_mass(A):
    A.indices, A.indptr = A.indices.astype(np.int32), A.indptr.astype(np.int32)
    levels = coarsening.hierarchy(coarsening.finest(A), np.random.default_rng(0))
    assert len(levels) < 15
    for coarse, fine in itertools.pairwise(levels):
        np.testing.assert_array_equal(np.bincount(fine.parents, fine.masses), coarse.masses)


# The bounds are 10% worse than sfdp's scores.
@pytest.mark.parametrize(
    ("A", "stress", "preservation"),
    [(pictures.grid(30, 30), 0.030, 0.63), (pictures.full_tree(4095, 2), 0.167, 0.45)],
    ids=["grid", "tree"],
)
def test_shapes_unfold_from_any_seed(A, stress, preservation):
    judge = Judge(A)
    scores = np.array([judge(fm.layout(A, rng=seed)) for seed in range(4)])
    assert scores[:, 0].max() < stress
    assert scores[:, 1].min() > preservation


@pytest.mark.parametrize(
    "options", [{"model": "fr"}, {"model": "linlog"}, {"model": "student_t"}, {"init": "spectral"}]
)
def test_a_grid_unfolds_under_other_settings(options):
    A = sp.block_diag([pictures.grid(25, 30), pictures.grid(20, 20), [[0]], np.ones((2, 2))])
    assert Judge(A)(fm.layout(A, rng=0, **options))[0] < 0.04


@pytest.mark.parametrize("model", [*FORCE_MODELS, "student_t"])
def test_heavy_edges_are_short(model):
    A = pictures.grid(12, 12).tocoo()
    is_heavy = abs(A.row - A.col) == 1
    A.data[is_heavy] = 30

    def shortening(**options):
        xy = fm.layout(A, model=model, rng=0, **options)
        lengths = np.linalg.norm(xy[A.row] - xy[A.col], axis=1)
        return lengths[~is_heavy].mean() / lengths[is_heavy].mean()

    assert 0.8 < shortening() < 1.25
    assert shortening(weighted=True) > 2


@pytest.mark.parametrize("model", MODELS)
def test_weights_of_any_spread_stay_finite(model):
    A = communities()[0].astype(float)
    A.data = 10 ** np.random.default_rng(0).uniform(-200, 200, A.nnz)
    assert np.isfinite(fm.layout(A, model=model, weighted=True, epochs=100, rng=0)).all()


def test_init_is_improved_where_it_lies():
    A = pictures.grid(20, 20)
    true = np.indices((20, 20)).reshape(2, -1).T * 1e4 + 7e5
    start = true + np.random.default_rng(0).normal(0, 1e4, true.shape)
    np.testing.assert_array_equal(fm.layout(A, init=start, epochs=0), np.float32(start))
    xy = fm.layout(A, init=start, rng=0)
    assert np.abs(xy - true).mean() < np.abs(start - true).mean() / 2


def test_components_stay_where_init_has_them():
    A = sp.block_diag([pictures.grid(6, 6), pictures.grid(9, 9), [[0]]])
    small, large = (np.indices((side, side)).reshape(2, -1).T for side in (6, 9))
    start = np.vstack([np.add(small, [30, 0]), large, [[15, 15]]])
    assert np.abs(fm.layout(A, init=start, rng=0) - start).max() < 1


def test_a_start_on_one_point_spreads():
    xy = fm.layout(star(40), init=np.zeros((41, 2)), rng=0)
    assert len(np.unique(xy.round(2), axis=0)) == 41


@pytest.mark.usefixtures("many_cores")
def test_the_bits_of_a_large_layout_depend_on_the_seed_alone():
    A = pictures.roads(3000)
    assert_same_bits(*(fm.layout(A, epochs=20, rng=1, workers=k) for k in (1, 5)))


def test_a_layout_keeps_components_close_and_apart():
    A = sp.block_diag([communities(1)[0], np.ones((6, 6)), np.zeros((3, 3))])
    xy = fm.layout(A, rng=0)
    parts = np.split(xy, [100, 106, 107, 108])
    assert np.ptp(xy) < 3 * np.ptp(parts[0], axis=0).max()
    for k, part in enumerate(parts):
        others = np.vstack(parts[:k] + parts[k + 1 :])
        assert not ((others >= part.min(0)) & (others <= part.max(0))).all(1).any()


def test_a_layout_ignores_direction():
    A = communities()[0]
    assert_same_bits(*(fm.layout(B, epochs=5, rng=0) for B in (sp.triu(A), A)))


@pytest.mark.parametrize("model", ["umap", "student_t"])
@pytest.mark.parametrize("dim", [2, 3])
def test_a_graph_of_neighbours_fills_the_picture(model, dim):
    X, classes = load_digits(return_X_y=True)
    places = fm.layout(kneighbors_graph(X, 15), model=model, dim=dim, rng=0)
    assert places.shape == (1797, dim)
    assert pictures.accuracy(places, classes) > 0.97
    assert pictures.fill(places) > 400  # half of umap-learn's


@pytest.mark.parametrize("model", ["umap", "student_t"])
def test_small_components_are_not_stacked(model):
    small = [np.ones((2, 2)), np.ones((3, 3)), star(4), np.zeros((2, 2))]
    xy = fm.layout(sp.block_diag([pictures.grid(40, 40), *small]), model=model, rng=0)
    assert scipy.spatial.distance.pdist(xy[1600:]).min() > np.ptp(xy) / 1000


def test_umap_uses_the_weights_unless_told_not_to():
    A = communities()[0].astype(float)
    A.data = np.random.default_rng(0).random(A.nnz)
    weighted, plain = (fm.layout(A, model="umap", epochs=9, weighted=w, rng=0) for w in (1, 0))
    assert_same_bits(fm.layout(A, model="umap", epochs=9, rng=0), weighted)
    assert not np.array_equal(weighted, plain)


@pytest.mark.usefixtures("many_cores", "isa")
def test_the_bits_of_a_neighbour_embedding_depend_on_the_seed_alone():
    A = sp.block_diag([pictures.roads(3000), star(700), star(9)])
    assert_same_bits(*(fm.layout(A, model="umap", epochs=20, rng=1, workers=k) for k in (1, 5)))


@pytest.mark.parametrize("dense", [np.zeros((0, 0)), [[0]], np.zeros((5, 5)), np.ones((3, 3))])
def test_degenerate_graphs_under_umap(dense):
    xy = fm.layout(sp.csr_array(np.array(dense)), model="umap", dim=3, rng=0)
    assert np.isfinite(xy).all()
    assert np.unique(xy, axis=0).shape == (len(dense), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 3}, "dim is 3; expected 2 for 'forceatlas'"),
        ({"model": "umap", "dim": 4}, "expected 2 or 3"),
        ({"model": "umap", "spread": 0}, "spread is 0"),
        ({"min_dist": 0.5}, "expected 'umap'"),
    ],
)
def test_settings_that_a_model_lacks(options, message):
    with pytest.raises(ValueError, match=message):
        fm.layout(star(4), **options)
