"""The spectral model."""

import tracemalloc

import numpy as np
import pictures
import pytest
import scipy.sparse as sp
from pictures import agreement_with_nearest, communities, weighted_clique
from support import assert_same_bits

import fusedmm as fm
from fusedmm._graphs.embedding import spectral
from fusedmm._graphs.embedding.classes import f1_scores
from fusedmm._io.labels import read_classes


def embed(A, dim=128, **options):
    return fm.embed(A, dim, model="spectral", **{"rng": 0} | options)


@pytest.mark.parametrize("walk_length", [2.5, 30, 300])
def test_the_polynomial_is_near_the_diffusion(walk_length):
    A = pictures.roads(200)
    A.data[:] = 1
    looped = A.toarray() + np.eye(200)
    degrees = looped.sum(1)
    values, vectors = np.linalg.eigh(looped / np.sqrt(np.outer(degrees, degrees)))
    vectors /= np.sqrt(degrees)[:, None]
    rates = spectral._chebyshev_rates(walk_length)
    found = spectral._diffused(A, np.float32(vectors), walk_length, rates, lambda _: None, None)
    gains = (found * vectors).sum(0) / (vectors * vectors).sum(0) * rates[-1]
    np.testing.assert_allclose(found * rates[-1], vectors * gains, atol=1e-5 * walk_length)
    wanted = values**2 / (1 - (1 - 1 / walk_length) * values)
    np.testing.assert_allclose(gains, wanted, rtol=0.2, atol=1e-4)


@pytest.mark.parametrize("dim", [3, 16, 128])
def test_communities_separate(dim):
    A, groups = communities()
    Z = embed(A, dim)
    assert (Z.shape, Z.dtype, Z.flags.c_contiguous) == ((400, dim), np.float32, True)
    np.testing.assert_allclose(np.linalg.norm(Z, axis=1), 1.5, rtol=1e-5)
    assert agreement_with_nearest(Z, groups) > 0.97


def test_weights_count_unless_refused():
    A, groups = weighted_clique()
    assert agreement_with_nearest(embed(A, 8), groups) == 1
    assert_same_bits(embed(A, 8, weighted=False), embed(A.astype(bool), 8))


def test_tiny_components_and_heavy_loops_take_nothing_from_a_large_one():
    A, groups = communities()
    pairs = sp.kron(sp.eye_array(3000), pictures.grid(1, 2))
    assert agreement_with_nearest(embed(sp.block_diag([A, pairs]), 16)[:400], groups) > 0.97
    A, groups = weighted_clique()
    assert_same_bits(embed(A + 1e20 * sp.eye_array(60), 8), embed(A, 8))


def test_many_components_and_isolated_vertices():
    sizes = np.tile([1, 3, 4, 7], 50)
    A = sp.block_diag([pictures.grid(1, size) for size in sizes])
    groups, has_edges = np.repeat(np.arange(200), sizes), np.repeat(sizes > 1, sizes)
    Z = embed(A, 32)
    assert not Z[~has_edges].any()
    assert agreement_with_nearest(Z[has_edges], groups[has_edges]) > 0.99


@pytest.mark.parametrize(
    "dense",
    [
        np.zeros((0, 0)),
        [[1]],
        np.zeros((5, 5)),
        np.eye(2, k=1),
        np.ones((6, 6)),
        np.eye(9, k=1),
        pictures.full_tree(200, 199).toarray(),
    ],
    ids=["empty", "one loop", "no edges", "one edge", "clique", "path", "star"],
)
@pytest.mark.parametrize("dim", [1, 300])
def test_degenerate_graphs_stay_finite(dense, dim):
    Z = embed(sp.csr_array(np.array(dense)), dim)
    assert Z.shape == (len(dense), dim)
    assert np.isfinite(Z).all()


@pytest.mark.usefixtures("many_cores")
def test_the_bits_depend_on_the_graph_and_the_seed_alone():
    A = pictures.roads(3000)
    alone, looped = embed(A, workers=1), sp.coo_array(A + sp.eye_array(3000))
    for same in (embed(A, workers=5), embed(sp.triu(A)), embed(looped), embed(fm.plan(A * 4))):
        assert_same_bits(same, alone)
    assert not np.array_equal(embed(A, rng=1), alone)


def test_init_is_smoothed_over_the_graph():
    A, groups = communities()
    noisy = np.eye(4)[groups] + np.random.default_rng(0).normal(0, 1, (400, 4))
    before = np.float32(noisy)
    assert agreement_with_nearest(noisy, groups) < 0.6
    assert agreement_with_nearest(embed(A, 4, init=before), groups) > 0.9
    assert_same_bits(before, np.float32(noisy))


@pytest.mark.parametrize(("name", "floor"), [("cora", 0.80), ("citeseer", 0.575), ("ppi", 0.221)])
def test_f1_on_real_graphs(real_graphs, name, floor):
    pytest.importorskip("sklearn")
    A, nodes = fm.read_graph(real_graphs / f"{name}.npz")
    classes = read_classes(real_graphs / f"{name}.labels.npy", nodes, "utf-8")
    assert f1_scores(embed(A), classes)[0] >= floor


def test_memory_is_a_few_times_the_result():
    A = pictures.grid(200, 200)
    tracemalloc.start()
    Z = embed(A)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4.5 * Z.nbytes
