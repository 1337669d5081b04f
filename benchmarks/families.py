"""Generated matrices: some families to fit the cost model on, and others to check it on."""

import functools

import numpy as np
import scipy.sparse
import scipy.spatial

from fusedmm._bench.inputs import power_law_graph


def _from_edges(rows, columns, shape):
    places = rows.astype(np.int32).ravel(), columns.astype(np.int32).ravel()
    return scipy.sparse.coo_array((np.ones(rows.size, np.float32), places), shape).tocsr()


def shuffled(A):
    order = np.random.default_rng(0).permutation(A.shape[0])
    return A[order][:, order]


def banded(rows, per_row, band):
    offsets = np.random.default_rng(0).integers(-band, band + 1, (rows, per_row))
    own = np.repeat(np.arange(rows), per_row).reshape(offsets.shape)
    return _from_edges(own, (own + offsets) % rows, (rows, rows))


def stencil(*sides):
    """Each point of a grid, and its neighbours along the axes."""
    lines = (scipy.sparse.diags([1.0] * 3, [-1, 0, 1], (side, side)) for side in sides)
    return scipy.sparse.csr_array(functools.reduce(scipy.sparse.kronsum, lines))


def with_unknowns(A, count):
    """Several unknowns at each node, as in a finite element model."""
    return scipy.sparse.csr_array(scipy.sparse.kron(A, np.ones((count, count))))


def communities(rows, per_row, size):
    """Nine edges in ten stay within a community."""
    rng = np.random.default_rng(0)
    own = np.repeat(np.arange(rows), per_row // 2)
    near = np.minimum(own // size * size + rng.integers(0, size, len(own)), rows - 1)
    other = np.where(rng.random(len(own)) < 0.9, near, rng.integers(0, rows, len(own)))
    return _from_edges(np.r_[own, other], np.r_[other, own], (rows, rows))


def ratings(users, items, edges):
    rng = np.random.default_rng(0)
    rows, columns = (
        rng.permutation(n)[(n * rng.random(edges) ** 2).astype(int)] for n in (users, items)
    )
    return _from_edges(rows, columns, (users, items))


def nearest(points, neighbours, is_sorted):
    places = np.random.default_rng(0).random((points, 3))
    if is_sorted:
        places = places[scipy.spatial.KDTree(places).indices]
    found = scipy.spatial.KDTree(places).query(places, neighbours, workers=-1)[1]
    return _from_edges(np.repeat(np.arange(points), neighbours), found, (points, points))


FITTED = {
    "power law, small": lambda: power_law_graph(6_000, 40_000, 0.6),
    "power law, small and dense": lambda: power_law_graph(16_000, 900_000, 0.5),
    "power law, medium": lambda: power_law_graph(70_000, 900_000, 0.7),
    "power law, dense": lambda: power_law_graph(60_000, 3_500_000, 0.2),
    "power law, large": lambda: power_law_graph(200_000, 4_000_000, 0.5),
    "power law, sparse": lambda: power_law_graph(500_000, 1_200_000, 0.5),
    "uniform": lambda: power_law_graph(100_000, 2_000_000, 0),
    "banded": lambda: banded(200_000, 12, 3_000),
    "banded, shuffled": lambda: shuffled(banded(300_000, 14, 200)),
    "banded, shuffled, small": lambda: shuffled(banded(40_000, 30, 100)),
    "banded, 3 unknowns": lambda: with_unknowns(banded(30_000, 12, 400), 3),
    "banded, 2 unknowns": lambda: with_unknowns(banded(10_000, 6, 50), 2),
    "stencil": lambda: stencil(60, 60, 60),
    "stencil, 3 unknowns": lambda: with_unknowns(stencil(30, 30, 30), 3),
    "stencil, 5 unknowns": lambda: with_unknowns(stencil(140, 140), 5),
    "narrow band": lambda: banded(120_000, 20, 14),
    "stencil, small": lambda: stencil(150, 150),
}
CHECKED = {
    "communities, shuffled": lambda: shuffled(communities(250_000, 20, 500)),
    "communities": lambda: communities(100_000, 40, 2_000),
    "ratings": lambda: ratings(30_000, 150_000, 5_000_000),
    "ratings, tall": lambda: ratings(200_000, 12_000, 3_000_000),
    "nearest neighbours, shuffled": lambda: nearest(200_000, 16, False),
    "nearest neighbours, 4 unknowns": lambda: with_unknowns(nearest(15_000, 10, True), 4),
}
