"""Graphs whose shape is known, and scores of vectors and of layouts."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.spatial import Delaunay
from scipy.stats import mannwhitneyu


def undirected(first, second, vertices):
    A = sp.csr_array((np.ones(len(first), np.float32), (first, second)), (vertices, vertices))
    return sp.csr_array((A + A.T).astype(bool), dtype=np.float32)


def grid(rows, columns):
    ids = np.arange(rows * columns).reshape(rows, columns)
    ends = [(ids[:-1], ids[1:]), (ids[:, :-1], ids[:, 1:])]
    return undirected(*np.hstack([np.reshape(pair, (2, -1)) for pair in ends]), ids.size)


def full_tree(vertices, children):
    child = np.arange(1, vertices)
    return undirected(child, (child - 1) // children, vertices)


def random_tree(vertices):
    """Each vertex hangs from any of those before it."""
    child = np.arange(1, vertices)
    return undirected(child, np.random.default_rng(0).integers(child), vertices)


def roads(vertices):
    """The shortest tree that joins random places, and a sixth of the other short links."""
    rng = np.random.default_rng(0)
    places = rng.random((vertices, 2))
    corners = Delaunay(places).simplices
    links = sp.triu(undirected(corners.ravel(), np.roll(corners, 1, 1).ravel(), vertices)).tocoo()
    links.data = np.linalg.norm(places[links.row] - places[links.col], axis=1)
    is_kept = (rng.random(links.nnz) < 1 / 6) & (links.data < np.median(links.data) * 2)
    ends = [minimum_spanning_tree(links).nonzero(), (links.row[is_kept], links.col[is_kept])]
    return undirected(*np.hstack(ends), vertices)


def communities(count=4, size=100, inside=0.15, across=0.003):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(count * size) % count)
    drawn = rng.random((len(groups),) * 2) < np.where(groups[:, None] == groups, inside, across)
    upper = np.triu(drawn, 1)
    return sp.csr_array(upper | upper.T), groups


def agreement_with_nearest(Z, groups):
    distances = np.linalg.norm(Z[:, None] - Z, axis=2) + np.diag(np.full(len(Z), np.inf))
    return (groups[distances.argmin(1)] == groups).mean()


def weighted_clique(count=3, size=20):
    """All are joined, and heavily within a group."""
    groups = np.arange(count * size) % count
    return sp.csr_array(
        np.where(groups[:, None] == groups, 200.0, 1) * (1 - np.eye(len(groups)))
    ), groups


class Judge:
    """Scores layouts of one graph, from 400 sources."""

    def __init__(self, A):
        A = sp.csr_array(abs(A), dtype=np.float64)
        A.indices, A.indptr = A.indices.astype(np.int32), A.indptr.astype(np.int32)
        self.sources = np.random.default_rng(0).permutation(A.shape[0])[:400]
        self.hops = shortest_path(A, directed=False, unweighted=True, indices=self.sources)

    def __call__(self, xy):
        """Stress, where less is better, and neighbourhood preservation, where more is."""
        places = xy[:, 0].astype(np.float64) + 1j * xy[:, 1]
        sums, overlaps = np.zeros(3), []
        for source, hops in zip(self.sources, self.hops, strict=True):
            drawn = np.abs(places - places[source])
            reached = (hops > 0) & (hops < np.inf)
            ratios = drawn[reached] / hops[reached]
            sums += len(ratios), ratios.sum(), np.square(ratios).sum()
            is_near, drawn[source] = reached & (hops <= 2), np.inf
            if count := is_near.sum():
                shared = is_near[np.argpartition(drawn, count - 1)[:count]].sum()
                overlaps.append(shared / (2 * count - shared))
        return float(1 - sums[1] ** 2 / (sums[0] * sums[2])), float(np.mean(overlaps))


def link_prediction(A, model, by_dot_product=False):
    """The AUC of 15% held-out edges against non-edges, both among vertices that keep an edge."""
    rng = np.random.default_rng(0)
    ends = np.array(sp.triu(A + A.T, 1).nonzero())
    is_held = rng.random(ends.shape[1]) < 0.15
    rest = undirected(*ends[:, ~is_held], A.shape[0])
    is_seen = np.diff(rest.indptr) > 0
    held = ends[:, is_held & is_seen[ends].all(0)]
    drawn = rng.choice(np.flatnonzero(is_seen), held.shape)
    drawn = drawn[:, (A[drawn[0], drawn[1]] == 0) & (drawn[0] != drawn[1])]
    u, v = model(rest)[np.hstack([held, drawn])]
    likeness = (u * v).sum(1) if by_dot_product else -np.linalg.norm(u - v, axis=1)
    of_edges, of_others = np.split(likeness.astype(np.float64), [held.shape[1]])
    return mannwhitneyu(of_edges, of_others).statistic / len(of_edges) / len(of_others)


def accuracy(places, classes):
    """Score a classifier of 15 neighbours in the picture, trained on 80% of the points."""
    from sklearn.model_selection import KFold, cross_val_score
    from sklearn.neighbors import KNeighborsClassifier

    folds = KFold(5, shuffle=True, random_state=0)
    return cross_val_score(KNeighborsClassifier(15), places, classes, cv=folds).mean()


def recall(places, points, sample=5000):
    """Return the share of a point's 15 true neighbours that are among its 15 in the picture."""
    from sklearn.neighbors import NearestNeighbors

    chosen = np.random.default_rng(0).permutation(len(points))[:sample]
    true, drawn = (
        NearestNeighbors(n_neighbors=16).fit(X).kneighbors(X[chosen], return_distance=False)[:, 1:]
        for X in (points, places)
    )
    return (true[:, :, None] == drawn[:, None]).any(2).mean()


def fill(places):
    """Count the occupied cells of a 200 by 200 grid over the picture."""
    return int(np.count_nonzero(np.histogram2d(*places.T[:2], 200)[0]))
