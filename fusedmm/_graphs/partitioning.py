"""partition: a part for each vertex, balanced, and with few rows to exchange."""

import importlib.util

import numpy as np

from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot, checked_sparse
from fusedmm._core.dense import as_count
from fusedmm._core.extras import require
from fusedmm._core.memory import check_fits, sized_by
from fusedmm._core.threads import thread_limit
from fusedmm._kernels.graph import multilevel

from .links import Links, by_edge, contracted, undirected, without_isolated
from .reorder import reorder

_SWEEPS = 8  # on each level
_BYTES_PER_VERTEX = 72  # at least, however few the edges
_CYCLES = {"metis": 1, "order": 3}
_COARSEST, _COARSE = 4, 64  # vertices for each part


@sized_by("A", "parts")
def partition(
    A: SciPySparse | Snapshot, parts: int, *, method: str | None = None, workers: int | None = None
) -> Array:
    """Share out the vertices, so that few of the rows that a part reads belong to others.

    The parts are balanced in both vertices and stored entries, to within a few percent unless
    single rows are too long for that.

    Parameters
    ----------
    A : sparse array, sparse matrix or Plan, shape (n, n)
        Only the stored positions count. It must have under 2**30 rows and entries.
    parts : int
        How many. If there are more than vertices, some are empty.
    method : {"metis", "order"}, optional
        ``"metis"`` needs pymetis, and is the default where that is installed. ``"order"`` cuts the
        order of `reorder`. Either is then improved by moving vertices, and clusters of them.
    workers : int, optional
        The most threads to use. By default, the OpenMP limit. The result does not depend on it.

    Returns
    -------
    ndarray of int64, shape (n,)
        Each vertex's part, from 0.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> owners = fm.partition(sp.csr_array(np.kron(np.ones((3, 3)), np.eye(2))), 2)
    >>> owners == owners[0]
    array([ True, False,  True, False,  True, False])
    """
    count, sparse = as_count(parts, "parts", 1), checked_sparse(A, "A", thread_limit(workers))
    vertices = sparse.shape[0]
    if sparse.shape[1] != vertices:
        raise ValueError(f"A has shape {sparse.shape}; expected a square matrix")
    if method not in (None, *_CYCLES):
        raise ValueError(f"method is {method!r}; expected 'metis', 'order' or None")
    links = undirected(sparse, weighted=False)
    if count == 1 or count >= vertices or links.nnz == 0:
        return np.arange(vertices) * min(count, vertices) // max(vertices, 1)
    check_fits(_BYTES_PER_VERTEX * vertices, {"A": sparse})
    loads = np.column_stack([np.ones(vertices), np.diff(sparse.indptr)])
    sizes = loads * (count / loads.sum(0))
    method = method or ("metis" if importlib.util.find_spec("pymetis") else "order")
    if method == "metis":
        owners = _by_metis(links, loads.astype(np.int64), count)
    else:
        order, owners = reorder(A, workers=workers), np.empty(vertices, np.int32)
        shares = sizes[order].mean(1)
        owners[order] = np.minimum(np.cumsum(shares) - shares / 2, count - 1)
    generator = np.random.default_rng(0)
    for _ in range(_CYCLES[method]):
        _cycle(links, sizes, owners, count, generator)
    _refine(links, sizes, owners, count, (10, 300))
    return owners.astype(np.int64)


def _by_metis(links: Links, loads: Array, parts: int) -> Array:
    pymetis = require("pymetis", "method='metis'", extra="metis")
    result = pymetis.part_graph(
        parts,
        pymetis.CSRAdjacency(links.indptr.astype(np.int64), links.indices.astype(np.int64)),
        vweights=loads.ravel(),
        recursive=False,
        options=pymetis.Options(seed=0),
    )
    return np.array(result[1], np.int32)


def _refine(
    links: Links,
    sizes: Array,
    owners: Array,
    parts: int,
    price_range: tuple[float, float] | None = None,
) -> None:
    """Move vertices between parts, in place, to cut fewer edges and balance the parts.

    The price of an excess rises, but not far where vertices are too few to balance anyway.
    """
    low, high = price_range or (0.1, 1 if len(owners) < _COARSE * parts else 100)
    prices = links.data.sum(dtype=np.float64) / parts * np.geomspace(low, high, _SWEEPS)
    multilevel.refine(links.indptr, links.indices, links.data, sizes, owners, parts, prices)


def _cycle(
    links: Links, sizes: Array, owners: Array, parts: int, generator: np.random.Generator
) -> None:
    """Move pairs of vertices that share a part, and pairs of pairs, and then the vertices."""
    inner = links.copy()
    inner.data *= by_edge(links, owners) == owners[links.indices]
    inner.eliminate_zeros()
    inner, connected = without_isolated(inner)
    if len(connected) < 0.06 * len(owners) or len(owners) < _COARSEST * parts:
        _refine(links, sizes, owners, parts)
        return
    masses, order = sizes[connected].sum(1, dtype=np.float32), generator.permutation(len(connected))
    pairs, paired = multilevel.pairs(inner.indptr, inner.indices, inner.data, masses, order)
    labels = np.full(len(owners), -1, np.int32)
    labels[connected] = pairs
    count = paired + len(owners) - len(connected)
    labels[labels < 0] = np.arange(paired, count)
    coarse_sizes = np.column_stack([np.bincount(labels, column) for column in sizes.T])
    coarse_owners = np.empty(count, np.int32)
    coarse_owners[labels] = owners
    _cycle(contracted(links, labels, count), coarse_sizes, coarse_owners, parts, generator)
    owners[:] = coarse_owners[labels]
    _refine(links, sizes, owners, parts)
