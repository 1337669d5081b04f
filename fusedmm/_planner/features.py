"""What a matrix's structure says about its cost. Each feature takes linear time, or is sampled."""

import functools
import hashlib

import numpy as np

from .._kernels import structure
from .._typing import Array

CACHE_LINE = 64
LONGEST_SLICED = 256  # a longer row would leave the other lanes idle
_SORTED_ROWS = 1024  # rows are sorted by length only this locally, to keep their neighbours' reuse
_SAMPLES = 4096


def structure_digest(shape: tuple[int, int], indptr: Array, indices: Array) -> str:
    digest = hashlib.sha256(np.array(shape, np.int64).data)
    for places in (indptr, indices):
        digest.update(np.ascontiguousarray(places, np.int32 if shape[1] < 2**31 else np.int64).data)
    return digest.hexdigest()


class Features:
    """Of a checked matrix. All but the row lengths need int32 indices and at least one edge."""

    def __init__(self, shape: tuple[int, int], indptr: Array, indices: Array) -> None:
        self.rows, self.columns = shape
        self.edges, self.indptr, self.indices = len(indices), indptr, indices
        self._reuse: dict[tuple[int, bool], tuple[Array, Array]] = {}

    @property
    def allow_layouts(self) -> bool:
        """The passes keep a number for each column, so nearly all may not be empty."""
        is_compact = self.columns < 64 * self.edges + 1024
        return self.edges > 0 and is_compact and self.indices.dtype == np.int32

    @functools.cached_property
    def digest(self) -> str:
        return structure_digest((self.rows, self.columns), self.indptr, self.indices)

    @property
    def lengths(self) -> Array:
        return np.diff(self.indptr)

    @functools.cached_property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @functools.cached_property
    def length_changes(self) -> float:
        """The share of rows that take another count of 8-edge steps than the row before."""
        return float(np.count_nonzero(np.diff((self.lengths + 7) // 8))) / self.rows

    @functools.cached_property
    def is_sorted(self) -> bool:
        return structure.is_sorted(self.indptr, self.indices)

    @functools.cached_property
    def repeats(self) -> Array:
        return structure.repeated_rows(self.indptr, self.indices)

    @functools.cached_property
    def repeated_share(self) -> float:
        """Of the edges, those in a row with the columns of the row before."""
        return float(self.lengths[self.repeats.view(bool)].sum()) / self.edges

    @functools.cached_property
    def order(self) -> Array:
        return structure.cluster_order(self.indptr, self.indices)

    def miss_ratio(self, row_bytes: int, cache_bytes: float, reorders: bool = False) -> float:
        """The share of edges whose neighbour has left an LRU cache, when calls follow each other.

        A row leaves after as many edges as it takes to touch a cache's worth of distinct rows.
        """
        shift = max(CACHE_LINE // row_bytes, 1).bit_length() - 1
        if (shift, reorders) not in self._reuse:
            order = self.order if reorders else None
            counts = structure.reuse_times(self.indptr, self.indices, order, self.columns, shift)
            seen, counts[-1] = counts[-1], 0
            later = 1 - np.concatenate([[0], np.cumsum(counts)]) / self.edges
            distinct = np.cumsum([1, *((later[1:] + later[:-1]) / 2 * 2.0 ** np.arange(32))])
            self._reuse[shift, reorders] = distinct * seen / distinct[-1], later
        distinct, later = self._reuse[shift, reorders]
        return float(np.interp(cache_bytes / (row_bytes << shift), distinct, later))

    def slices(self, height: int) -> tuple[Array, Array]:
        """Each slice's rows, longest first and -1 for none; and each slice's count of steps."""
        lengths = self.lengths
        short = np.flatnonzero(lengths <= LONGEST_SLICED).astype(np.int32)
        keys = np.full(-(-len(short) // _SORTED_ROWS) * _SORTED_ROWS, 1, np.int16)
        keys[: len(short)] = -lengths[short]
        order = np.argsort(keys.reshape(-1, _SORTED_ROWS), axis=1, kind="stable")
        order += np.arange(0, len(keys), _SORTED_ROWS)[:, None]
        rows = np.full(-(-len(short) // height) * height, -1, np.int32)
        rows[: len(short)] = short[order.ravel()[: len(short)]]
        return rows.reshape(-1, height), lengths[rows[::height]]

    @functools.cached_property
    def long_share(self) -> float:
        """Of the edges, those in rows too long for slices."""
        lengths = self.lengths
        return float(lengths[lengths > LONGEST_SLICED].sum()) / self.edges

    @functools.cached_property
    def slice_padding(self) -> float:
        """Empty slots for each edge, in slices of 8 rows."""
        return max(8 * float(self.slices(8)[1].sum()) / self.edges - 1 + self.long_share, 0)

    @functools.cached_property
    def diagonal_padding(self) -> float:
        """The same for sliced diagonals."""
        every = self.edges // (64 * _SAMPLES) | 1
        steps, _, slots = structure.find_diagonals(
            self.indptr, self.indices, self.columns, 8, every
        )
        return 8 * int(steps[-1]) / len(slots) - 1 if len(slots) else 7.0

    def _sampled_edges(self) -> tuple[Array, Array]:
        edges = np.random.default_rng(0).integers(0, self.edges, _SAMPLES, np.int32)
        return np.searchsorted(self.indptr, edges, "right") - 1, self.indices[edges]

    @property
    def bandwidth(self) -> int:
        """Nine edges in ten lie this near the diagonal, in columns."""
        rows, columns = self._sampled_edges()
        return int(np.quantile(abs(columns - rows * (self.columns / self.rows)), 0.9))

    @property
    def block_occupancy(self) -> float:
        """How full the 4 × 4 blocks are that hold any edge."""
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
        """The intermediate products of A @ A, or of A @ A.T if A is not square."""
        counts = np.bincount(self.indices, minlength=self.columns)
        return int(counts @ (self.lengths if self.rows == self.columns else counts))
