"""Finds each query's nearest points, by whichever library is quickest for the input."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import threadpoolctl
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from fusedmm._api.spgemm import spgemm
from fusedmm._core.aliases import Array
from fusedmm._core.extras import require
from fusedmm._graphs.links import by_edge

from ._pools import one_thread

_EXACT_WORK = 2**31  # pairs times features
_TREE_FEATURES = 6  # up to which a k-d tree is quick for any number of points
_RECALL = 0.95  # of an approximate search, on a sample
_SAMPLE = 256
_BATCH = 1024
_CHUNK_ELEMENTS = 2**17


class Neighbours(NamedTuple):
    """Each row has a query's neighbours, nearest first. A missing one is infinitely far."""

    indices: Array
    distances: Array


def nearest(points: Any, queries: Any, count: int, metric: str, workers: int) -> Neighbours:
    """Find `count` neighbours among the points. If `queries` is None, find each point's others."""
    is_own = queries is None
    queries, wanted = points if is_own else queries, count + is_own
    if metric == "precomputed" and not isinstance(queries, np.ndarray):
        found = _least_stored(scipy.sparse.csr_array(queries), wanted)
    elif metric == "precomputed":
        indices = np.argpartition(queries, wanted - 1, axis=1)[:, :wanted]
        found = Neighbours(indices, np.take_along_axis(queries, indices, 1))
    elif scipy.sparse.issparse(points):
        found = _among_sparse(points, scipy.sparse.csr_array(queries), wanted, metric, workers)
    else:
        if metric == "cosine":
            points = normalize(points)
            queries = points if is_own else normalize(_dense(queries))
        found = _among_dense(points, _dense(queries), wanted, workers)
        if metric == "cosine":  # of two unit vectors
            found = Neighbours(found.indices, np.square(found.distances) / 2)
    indices, distances = found
    if is_own:  # a point need not come first among its duplicates, or be there at all
        distances = np.where(indices == np.arange(len(indices))[:, None], np.inf, distances)
    order = np.argsort(distances, axis=1, kind="stable")[:, :count]
    return Neighbours(*(np.take_along_axis(each, order, 1) for each in (indices, distances)))


def _dense(X: Any) -> Array:
    dense: Array = X if isinstance(X, np.ndarray) else X.toarray()
    return dense


def _least_stored(D: scipy.sparse.csr_array, count: int) -> Neighbours:
    """Return the least values that each row stores, zeros among them."""
    rows = by_edge(D, np.arange(D.shape[0]))
    ranks = np.arange(D.nnz) - D.indptr[rows]
    is_sorted = ((np.diff(D.data) >= 0) | (ranks[1:] == 0)).all()
    order = np.arange(D.nnz) if is_sorted else np.lexsort((D.data, rows))
    kept = ranks < count
    found = Neighbours(
        np.zeros((D.shape[0], count), np.int32), np.full((D.shape[0], count), np.inf)
    )
    places, order = (rows[kept], ranks[kept]), order[kept]
    found.indices[places], found.distances[places] = D.indices[order], D.data[order]
    return found


def _among_sparse(points: Any, queries: Any, count: int, metric: str, workers: int) -> Neighbours:
    if metric == "cosine":  # rows that share no column are no neighbours
        product = spgemm(normalize(queries), normalize(points).T, top_k=count, workers=workers)
        gaps = 1 - product.data
        product.data = np.where(gaps > 8 * np.finfo(gaps.dtype).eps, gaps, 0)
        return _least_stored(product, count)
    indices = _exact(points, queries, count, workers)
    differences = (points[column] - queries for column in indices.T)
    squares = np.column_stack([each.multiply(each).sum(1) for each in differences])
    return Neighbours(indices, np.sqrt(np.asarray(squares)))


def _among_dense(points: Array, queries: Array, count: int, workers: int) -> Neighbours:
    # The searches subtract squared lengths, which would lose the digits of points far from 0.
    centre = points.mean(0, np.float64).astype(points.dtype)
    moved = points - centre
    scale = 1 / max(float(moved.max()), -float(moved.min()), float(np.finfo(points.dtype).tiny))
    moved *= scale
    asked = moved if queries is points else ((queries - centre) * scale).astype(points.dtype)
    features = points.shape[1]
    if features <= _TREE_FEATURES or len(points) * len(queries) * (features + 32) <= _EXACT_WORK:
        indices = _exact(moved, asked, count, workers)
    else:
        indices = _approximate(moved, asked, count, workers)
    distances, step = np.empty(indices.shape), _CHUNK_ELEMENTS // (count * features) + 1
    for first in range(0, len(asked), step):
        part = slice(first, first + step)
        away = moved.take(indices[part], 0)
        away -= asked[part, None]
        distances[part] = np.einsum("ijk,ijk->ij", away, away)
    distances[indices < 0] = np.inf
    return Neighbours(np.maximum(indices, 0), np.sqrt(distances) / scale)


def _exact(points: Any, queries: Any, count: int, workers: int) -> Array:
    """Search in fixed batches of one thread each, since scikit-learn's threads decide its ties."""
    search = NearestNeighbors(n_neighbors=count).fit(points)

    def batch(first: int) -> Any:
        with one_thread("openmp"):
            return search.kneighbors(queries[first : first + _BATCH], return_distance=False)

    with one_thread("blas"), ThreadPoolExecutor(workers) as pool:
        return np.vstack(list(pool.map(batch, range(0, queries.shape[0], _BATCH))))


def _approximate(points: Array, queries: Array, count: int, workers: int) -> Array:
    faiss = require("faiss", "UMAP on this many points", extra="estimators")
    with threadpoolctl.threadpool_limits(workers, "openmp"):
        return _in_inverted_file(faiss, points, queries, count)


def _in_inverted_file(faiss: Any, points: Array, queries: Array, count: int) -> Array:
    """Search as many of the file's lists as a sample of the queries needs."""
    points, queries = (np.ascontiguousarray(each, np.float32) for each in (points, queries))
    lists = math.isqrt(len(points))
    index = faiss.index_factory(points.shape[1], f"IVF{lists},Flat")
    index.cp.niter, index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 8, 48, 1
    index.train(points)
    index.add(points)
    sample = queries[np.random.default_rng(0).choice(len(queries), _SAMPLE)]
    index.nprobe = lists
    furthest = index.search(sample, count)[0][:, -1:]
    index.nprobe = 1
    while index.nprobe < lists and (index.search(sample, count)[0] <= furthest).mean() < _RECALL:
        index.nprobe = math.ceil(1.3 * index.nprobe)
    indices: Array = index.search(queries, count)[1]
    return indices
