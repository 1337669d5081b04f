"""Turns distances to neighbours into the edges' strengths, as in UMAP's fuzzy simplicial set."""

import functools
import math

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._graphs.links import Links, with_int32

from ._neighbours import Neighbours

_NEWTON_STEPS = 12
_LEAST_SCALE = 1e-3  # of a row's mean distance
_CHUNK_ROWS = 4096


def memberships(found: Neighbours, columns: int, n_neighbors: int, is_training: bool) -> Links:
    """Return strengths that decay with distance, and add up to log2(n_neighbors) in each row.

    In training they count from the nearest point that is no duplicate, which gets the strength 1.
    """
    strengths = np.empty(found.distances.shape, np.float32)
    for first in range(0, len(strengths), _CHUNK_ROWS):
        part = slice(first, first + _CHUNK_ROWS)
        distances = np.ascontiguousarray(found.distances[part].T, np.float64)
        strengths[part] = _strengths(distances, math.log2(n_neighbors), is_training).T
    indptr = np.arange(len(strengths) + 1) * found.indices.shape[1]
    links = Links((strengths.ravel(), found.indices.flatten(), indptr), (len(strengths), columns))
    links.eliminate_zeros()
    return with_int32(links)


def _totals(terms: Array) -> Array:
    """Add the rows in order. NumPy's sum would take another order for a lone column."""
    total: Array = functools.reduce(np.add, terms)
    return total


def _strengths(distances: Array, total: float, is_training: bool) -> Array:
    """Solve for each column's rate of decay, by Newton's method on the logarithm of its sum."""
    exists = distances < np.inf
    distances = np.where(exists, distances, 0)
    means = _totals(distances) / np.maximum(exists.sum(0), 1)
    if is_training:
        distances = np.maximum(distances - np.where(distances, distances, np.inf).min(0), 0)
    gaps = (distances / np.where(means, means, 1)).astype(np.float32)
    rates = np.zeros(len(means), np.float32)
    for _ in range(_NEWTON_STEPS):
        strengths = np.exp(np.maximum(-rates * gaps, -80)) * exists
        sums = np.maximum(_totals(strengths), 1e-30)
        slopes = np.maximum(_totals(strengths * gaps) / sums, 1e-30)
        rates = (rates + np.log(sums / np.float32(total)) / slopes).clip(0, 1 / _LEAST_SCALE)
    final: Array = np.exp(np.maximum(-rates * gaps, -80)) * exists
    return final


def fuzzy_union(links: Links) -> Links:
    """Return the symmetric graph of the chances that an edge exists in either direction."""
    links.sum_duplicates()
    flipped = links.T.tocsr()
    union = links + flipped - links.multiply(flipped)
    return with_int32(union)
