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


def communities(rows, per_row, size, crossing=0.1):
    """That share of the edges goes anywhere, and the others stay within a community."""
    rng = np.random.default_rng(0)
    own = np.repeat(np.arange(rows), per_row // 2)
    near = np.minimum(own // size * size + rng.integers(0, size, len(own)), rows - 1)
    other = np.where(rng.random(len(own)) < 1 - crossing, near, rng.integers(0, rows, len(own)))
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


def scattered(rows, columns, mean):
    """Short rows of random lengths, with no locality."""
    rng = np.random.default_rng(0)
    own = np.repeat(np.arange(rows), rng.poisson(mean, rows))
    return _from_edges(own, rng.integers(0, columns, len(own)), (rows, columns))


def circuit(nodes, rails, reach):
    """A diagonal, a few wires to nearby nodes, and rails that each touch up to `reach` nodes."""
    rng = np.random.default_rng(0)
    own = np.repeat(np.arange(nodes), rng.geometric(0.4, nodes) - 1)
    near = (own + rng.standard_cauchy(len(own)) * 20).astype(np.int64) % nodes
    rail = np.repeat(rng.integers(0, nodes, rails), reach // np.arange(1, rails + 1))
    touched, diagonal = rng.integers(0, nodes, len(rail)), np.arange(nodes)
    ends = np.r_[own, near, rail, touched, diagonal], np.r_[near, own, touched, rail, diagonal]
    return _from_edges(*ends, (nodes, nodes))


def linear_program(constraints, variables, budgets):
    """Each variable is in a few neighbouring constraints, and in some of the long budget rows."""
    rng = np.random.default_rng(0)
    own = np.repeat(np.arange(variables), rng.integers(1, 5, variables))
    near = (own * constraints // variables + rng.integers(0, 200, len(own))) % constraints
    budget, member = np.nonzero(rng.random((budgets, variables)) < 0.3)
    return _from_edges(np.r_[near, budget], np.r_[own, member], (constraints, variables))


IRREGULAR = {
    "scattered": lambda: scattered(400_000, 400_000, 3),
    "scattered, wide": lambda: scattered(100_000, 2_000_000, 5),
    "circuit": lambda: circuit(150_000, 8, 2_500),
    "linear program": lambda: linear_program(40_000, 200_000, 5),
    "power law": lambda: power_law_graph(100_000, 250_000, 0.6),
    "power law, steep": lambda: power_law_graph(20_000, 60_000, 0.9),
    "small, scattered": lambda: scattered(3_000, 3_000, 4),
    "small circuit": lambda: circuit(1_000, 2, 100),
    "tiny": lambda: banded(150, 5, 10),
}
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
