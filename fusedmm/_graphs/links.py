"""A caller's matrix as each method wants it: its weights checked, its edges made undirected."""

import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array
from fusedmm._core.forks import between_forks
from fusedmm._core.sparse import Sparse

Links = scipy.sparse.csr_array
_LIMIT = 2**30  # of vertices and of edges, which with their mirrors are counted in int32
_LIGHTEST = 1e-12  # of the heaviest, so that sums and quotients stay within float32


def weighted_edges(A: Sparse) -> Links:
    """Return a float32 copy without loops or edges of weight 0, scaled so the heaviest weighs 1."""
    if A.data.dtype.kind == "c":
        raise TypeError(f"A has dtype {A.data.dtype}; expected real weights, or weighted=False")
    weights = A.data_by_row()[: A.nnz].astype(np.float64)
    is_sound = (weights >= 0) & (weights < np.inf)
    if not is_sound.all():
        edge = is_sound.argmin()
        row = np.searchsorted(A.indptr, edge, side="right") - 1
        raise ValueError(
            f"A has the weight {weights[edge]} at row {row}, column {A.indices[edge]}; "
            "expected weights that are finite and not negative, or weighted=False"
        )
    rows = np.arange(A.shape[0], dtype=A.indices.dtype)
    weights[A.indices[: A.nnz] == np.repeat(rows, np.diff(A.indptr))] = 0
    is_edge = weights > 0
    weights /= weights.max(initial=0) or 1
    np.maximum(weights, _LIGHTEST, out=weights, where=is_edge)
    edges = Links((weights.astype(np.float32), A.indices[: A.nnz].copy(), A.indptr.copy()), A.shape)
    edges.eliminate_zeros()
    return edges


def undirected(A: Sparse, weighted: bool) -> Links:
    """Return the graph as a symmetric, sorted matrix with no loops, and weights of mean 1.

    Duplicates add up, as in SciPy; of an edge's two directions the heavier counts.
    """
    if max(A.nnz, A.shape[0]) >= _LIMIT:
        raise ValueError(
            f"A has {A.shape[0]:,} rows and {A.nnz:,} entries; expected under 2**30 of each"
        )
    if weighted:
        links = weighted_edges(A)
    else:
        links = Links((np.ones(A.nnz, bool), A.indices[: A.nnz].copy(), A.indptr.copy()), A.shape)
    links.sum_duplicates()
    links = without_loops(links)
    mirror = links.T.tocsr()
    if np.array_equal(links.indptr, mirror.indptr) and np.array_equal(
        links.indices, mirror.indices
    ):
        np.maximum(links.data, mirror.data, out=links.data)  # in half the memory of SciPy's
    else:
        links = links.maximum(mirror)
    links.data = links.data.astype(np.float32, copy=False)
    links.data /= links.data.mean(dtype=np.float64) if links.nnz else 1
    return with_int32(links)


def with_int32(links: Links) -> Links:
    indices, indptr = (
        array.astype(np.int32, copy=False) for array in (links.indices, links.indptr)
    )
    return Links((links.data, indices, indptr), links.shape)


def without_loops(links: Links) -> Links:
    """Remove the loops in place, and return the matrix."""
    links.data[by_edge(links, np.arange(links.shape[0], dtype=np.int32)) == links.indices] = 0
    links.eliminate_zeros()
    return links


def contracted(links: Links, clusters: Array, count: int) -> Links:
    """Return the graph of the vertices' clusters, in which the edges between two add up."""
    ends = by_edge(links, clusters), clusters[links.indices]
    return without_loops(with_int32(Links((links.data, ends), (count, count))))


def without_isolated(links: Links) -> tuple[Links, Array]:
    """Return the graph of the vertices that have an edge, and their numbers in `links`."""
    has_edges = np.diff(links.indptr) > 0
    connected = np.flatnonzero(has_edges)
    if len(connected) < links.shape[0]:
        numbers = np.cumsum(has_edges, dtype=np.int32) - np.int32(1)
        indptr = links.indptr[np.append(connected, -1)]
        links = Links(
            (links.data, numbers[links.indices], indptr), (len(connected), len(connected))
        )
    return links, connected


def components(links: Links) -> Array:
    """Return the number of each vertex's connected component."""
    with between_forks():  # here, to keep `import fusedmm` light
        from scipy.sparse.csgraph import connected_components

    # For a symmetric matrix the strong components are the components, and need no transpose.
    labels: Array = connected_components(links, connection="strong")[1]
    return labels


def by_edge(links: Links, of_rows: Array) -> Array:
    """Repeat each row's value for each of its edges."""
    return np.repeat(of_rows, np.diff(links.indptr))
