"""What a matrix's structure says about its cost. Each feature takes linear time, or is sampled."""

import hashlib

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.caching import cached_property
from fusedmm._kernels import slices, structure

CACHE_LINE = 64
_SAMPLES = 4096


def structure_digest(shape: tuple[int, int], indptr: Array, indices: Array) -> str:
    digest = hashlib.sha256(np.array(shape, np.int64).data)
    for places in (indptr, indices):
        digest.update(np.ascontiguousarray(places, np.int32 if shape[1] < 2**31 else np.int64).data)
    return digest.hexdigest()


class Features:
    """These describe a checked matrix. All but the row lengths need int32 indices and an edge."""

    def __init__(self, shape: tuple[int, int], indptr: Array, indices: Array) -> None:
        self.rows, self.columns = shape
        self.edges, self.indptr, self.indices = len(indices), indptr, indices
        self._reuse: dict[tuple[int, bool], tuple[Array, Array]] = {}

    @property
    def allow_formats(self) -> bool:
        """Return whether formats can be built. That takes a number for each column, used or not."""
        is_compact = self.columns < 64 * self.edges + 1024
        return self.edges > 0 and is_compact and self.indices.dtype == np.int32

    @cached_property
    def digest(self) -> str:
        return structure_digest((self.rows, self.columns), self.indptr, self.indices)

    @property
    def lengths(self) -> Array:
        return np.diff(self.indptr)

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @cached_property
    def length_changes(self) -> float:
        """Return the share of rows whose count of 8-edge steps differs from the row before."""
        steps = (self.lengths + 7) >> 3
        return float(np.count_nonzero(steps[1:] != steps[:-1])) / self.rows

    @cached_property
    def is_sorted(self) -> bool:
        return structure.is_sorted(self.indptr, self.indices)

    @cached_property
    def repeats(self) -> Array:
        return structure.repeated_rows(self.indptr, self.indices)

    @cached_property
    def repeated_share(self) -> float:
        """Return the share of edges in rows that have the same columns as the row before."""
        return float(self.lengths[self.repeats.view(bool)].sum()) / self.edges

    @cached_property
    def order(self) -> Array:
        return structure.cluster_order(self.indptr, self.indices)

    def miss_ratio(self, row_bytes: int, cache_bytes: float, reorders: bool = False) -> float:
        """Return the share of edges whose neighbour has left an LRU cache, in repeated calls.

        A row leaves after as many edges as it takes to touch a cache's worth of distinct rows.
        """
        if self.columns * row_bytes <= cache_bytes:
            return 0.0
        shift = max(CACHE_LINE // row_bytes, 1).bit_length() - 1
        if (shift, reorders) not in self._reuse:
            order = self.order if reorders else None
            thinning = min((min(self.columns >> shift, self.edges) // _SAMPLES).bit_length(), 8)
            counts = structure.reuse_times(
                self.indptr, self.indices, order, self.columns, shift, thinning
            )
            seen, counts[-1] = counts[-1], 0
            # From the long times down: a hub, which is followed or not by chance, has short ones.
            later = np.minimum(np.append(np.cumsum(counts[::-1])[::-1], 0) / self.edges, 1)
            distinct = np.cumsum([1, *((later[1:] + later[:-1]) / 2 * 2.0 ** np.arange(32))])
            self._reuse[shift, reorders] = distinct * seen / distinct[-1], later
        distinct, later = self._reuse[shift, reorders]
        return float(np.interp(cache_bytes / (row_bytes << shift), distinct, later))

    @cached_property
    def slice_padding(self) -> float:
        """Return the empty slots for each edge, in slices of 8 rows."""
        return slices.slice_padding(self.indptr, self.indices, 8, self.rows // _SAMPLES | 1)

    @cached_property
    def diagonal_padding(self) -> float:
        """Return the empty slots for each edge, in sliced diagonals of 8 rows."""
        every = min(self.edges // 1024, self.rows // 256) | 1
        return slices.diagonal_padding(self.indptr, self.indices, 8, every)

    def _sampled_edges(self) -> tuple[Array, Array]:
        edges = np.random.default_rng(0).integers(0, self.edges, _SAMPLES, np.int32)
        return np.searchsorted(self.indptr, edges, "right") - 1, self.indices[edges]

    @property
    def bandwidth(self) -> int:
        """Return the distance from the diagonal, in columns, within which 9 edges in 10 lie."""
        rows, columns = self._sampled_edges()
        return int(np.quantile(abs(columns - rows * (self.columns / self.rows)), 0.9))

    @property
    def block_occupancy(self) -> float:
        """Return how full the 4 × 4 blocks are that hold any edge."""
        edges = blocks = 0
        for first in np.unique(self._sampled_edges()[0][:256] // 4 * 4):
            columns = self.indices[self.indptr[first] : self.indptr[min(first + 4, self.rows)]]
            edges, blocks = edges + len(columns), blocks + len(np.unique(columns // 4))
        return min(edges / (16 * blocks), 1)

    @property
    def used_columns(self) -> int:
        return int(np.count_nonzero(np.bincount(self.indices)))

    @property
    def products(self) -> int:
        """Count the intermediate products of A @ A, or of A @ A.T if A is not square."""
        counts = np.bincount(self.indices, minlength=self.columns)
        return int(counts @ (self.lengths if self.rows == self.columns else counts))
