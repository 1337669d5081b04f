"""reorder: a numbering of the vertices that keeps neighbours together."""

from typing import NamedTuple

import numpy as np

from fusedmm._core.aliases import Array, Limit, SciPySparse
from fusedmm._core.conversion import Snapshot, checked_sparse
from fusedmm._core.memory import check_fits, sized_by
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import thread_limit
from fusedmm._kernels import group_by_row, structure
from fusedmm._kernels.graph import communities

_BYTES_PER_VERTEX = 48  # at least, however few the edges
_LIMIT = 2**30  # of vertices and of edges, which with their mirrors are counted in int32
_LEAST_SHRINKING = 0.9


class Level(NamedTuple):
    """An undirected graph, each of whose vertices stands for some of the matrix's."""

    indptr: Array
    indices: Array  # with a few spare ones to prefetch
    weights: Array | None  # the edges that each stands for; None for one
    volumes: Array  # the sum of the degrees that each vertex stands for


@sized_by("A")
def reorder(A: SciPySparse | Snapshot, *, workers: int | None = None) -> Array:
    """Return an order of the vertices in which products with the matrix stay in cache.

    Renumber the matrix and its features once, as ``A[order][:, order]`` and ``X[order]``. The
    vertices of a community come together, and so do communities that many edges join. This pays
    for meshes and clustered graphs whose numbering is arbitrary, and gains little on others.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (n, n)
        Only the stored positions count: not their values, order or direction. It must have under
        2**30 rows and entries.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray of int64, shape (n,)
        A permutation: ``order[k]`` is the vertex that comes k-th. ``np.argsort(order)`` is the
        way back.

    Examples
    --------
    Two triangles, one of the even vertices and one of the odd:

    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> A = sp.csr_array(np.kron(np.ones((3, 3)), np.eye(2)))
    >>> fm.reorder(A) % 2
    array([0, 0, 0, 1, 1, 1])
    """
    limit = thread_limit(workers)
    sparse = checked_sparse(A, "A", limit)
    if sparse.shape[0] != sparse.shape[1]:
        raise ValueError(f"A has shape {sparse.shape}; expected a square matrix")
    if max(sparse.nnz, sparse.shape[0]) >= _LIMIT:
        raise ValueError(
            f"A has {sparse.shape[0]:,} rows and {sparse.nnz:,} entries; "
            "expected under 2**30 of each"
        )
    if sparse.nnz == 0:
        return np.arange(sparse.shape[0], dtype=np.int64)
    check_fits(_BYTES_PER_VERTEX * sparse.shape[0], {"A": sparse})
    return _order_of(_undirected(sparse, limit), limit).astype(np.int64)


def _undirected(A: Sparse, limit: Limit) -> Level:
    def transposed(M: Sparse) -> Sparse:
        """Transpose M with int32 indices, which leaves each row sorted."""
        indptr, indices = (array.astype(np.int32, copy=False) for array in (M.indptr, M.indices))
        return Sparse(M.shape, M.nnz, indptr, indices, M.data).transposed(limit)

    T = transposed(A)
    indptr, indices = communities.undirected(transposed(T), T)
    return Level(indptr, indices, None, np.diff(indptr))


def _by_label(labels: Array, count: int, limit: Limit) -> Array:
    """Return the stable argsort of labels that lie below `count`."""
    grouped = group_by_row(count, labels, labels, False, limit)
    assert grouped is not None
    return grouped[2]


def _numbered(labels: Array) -> tuple[Array, int]:
    """Renumber the labels from 0 without gaps, and return them with their count."""
    is_used = np.zeros(len(labels), bool)
    is_used[labels] = True
    numbers = np.cumsum(is_used, dtype=np.int32)
    return numbers[labels] - np.int32(1), int(numbers[-1])


def _order_of(graph: Level, limit: Limit) -> Array:
    """Order the communities, as the vertices of a smaller graph; then walk through each."""
    vertices = len(graph.volumes)
    most = _LEAST_SHRINKING * vertices
    # The unknowns of one node of a mesh must stay neighbours, for the kernels' panels.
    is_finest = graph.weights is None
    labels, count = _numbered(communities.twins(graph)) if is_finest else (graph.volumes, vertices)
    if count > most:
        labels, count = _numbered(communities.communities(graph))
    if count == vertices:
        return structure.cluster_order(graph.indptr, graph.indices)

    edges = communities.contracted(graph, labels, _by_label(labels, count, limit), count)
    coarse = Level(*edges, np.bincount(labels, graph.volumes).astype(np.int32))
    ranks = np.empty(count, np.int32)
    ranks[_order_of(coarse, limit)] = np.arange(count, dtype=np.int32)
    walk = structure.cluster_order(*communities.inner_edges(graph, labels))
    order: Array = walk[_by_label(ranks[labels[walk]], count, limit)]
    return order
