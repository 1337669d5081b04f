"""A neighbour embedding, as UMAP's: readies the vertices for the compiled epochs, and runs them."""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np

from fusedmm._core.aliases import Array, Limit
from fusedmm._core.dense import as_number
from fusedmm._core.dtypes import FLOAT32
from fusedmm._core.forks import between_forks
from fusedmm._core.progress import progress_bar
from fusedmm._graphs.links import Links
from fusedmm._kernels import graph_kernels

_REPULSION = 4.0  # of a vertex's negatives together, where its edges pull by 1
_FULL_GROUP = 1000  # vertices; fewer repel less, or they would take far more room each
_MEMORY, _SQUARE_MEMORY = 0.5, 0.9  # Adam's
# A zero before each bit of a byte, so that two of them interleave to a place on a Z-shaped curve.
_SPACED_BITS = np.array([int(f"{byte:b}", 4) for byte in range(256)], np.int64)


@dataclasses.dataclass(frozen=True)
class Curve:
    """Two points at a distance of `spread` times d are alike by 1 / (1 + a * d ** (2 * b))."""

    a: float = 1.0
    b: float = 1.0
    spread: float = 1.0


STUDENT_T = Curve()


def umap_curve(min_dist: object, spread: object) -> Curve:
    """Return the curve that is about 1 up to `min_dist`, and then decays over `spread`."""
    least, scale = as_number(min_dist, "min_dist"), as_number(spread, "spread")
    if not 1e-30 < scale < 1e30:
        raise ValueError(f"spread is {spread}; expected a number between 1e-30 and 1e30")
    if not 0 <= least <= scale:
        raise ValueError(f"min_dist is {min_dist}; expected from 0 to spread, which is {spread}")
    return Curve(*_fitted(least / scale), scale)


@functools.lru_cache
def _fitted(min_dist: float) -> tuple[float, float]:
    with between_forks():
        from scipy.optimize import leastsq  # here, to keep `import fusedmm` light

    distances = np.linspace(0, 3, 300)[1:]
    wanted = np.exp(np.minimum(min_dist - distances, 0))

    def errors(curve: Array) -> Array:
        found: Array = 1 / (1 + curve[0] * distances ** (2 * curve[1]))
        return found - wanted

    a, b = leastsq(errors, [1.0, 1.0])[0]
    return float(a), float(b)


def usual_epochs(vertices: int) -> int:
    return 500 if vertices <= 50_000 else 300


def optimised(
    links: Links,
    start: Array,
    groups: Array,
    curve: Curve,
    epochs: int,
    generator: np.random.Generator,
    progress: bool,
    limit: Limit,
) -> Array:
    """Return the vertices' places after the epochs. Only those of one group repel each other."""
    order = _ordered(links, start, groups)
    numbers = np.empty_like(order)
    numbers[order] = np.arange(len(order))
    counts = np.bincount(groups)
    firsts, sizes = (np.repeat(each, counts) for each in (counts.cumsum() - counts, counts))
    repulsions = _REPULSION * np.sqrt(np.minimum(sizes / min(counts.max(), _FULL_GROUP), 1))
    descent = graph_kernels("neighbours").Epochs(
        links,
        order,
        numbers,
        _rows(start[order] / curve.spread),
        _whole_slices(firsts, np.int32, "edge"),
        _whole_slices(sizes, np.int32, "edge"),
        _whole_slices(repulsions, np.float32),
        False,
        (curve.a, curve.b),
        limit,
    )
    _descend(descent, epochs, generator, progress)
    places: Array = descent.places[numbers, : start.shape[1]] * np.float32(curve.spread)
    return places


def placed_among(
    fixed: Array, links: Links, start: Array, curve: Curve, epochs: int, limit: Limit
) -> Array:
    """Return the places of new points, each of which depends on nothing but its own row."""
    moving = _rows(start / curve.spread)
    count = len(moving)
    descent = graph_kernels("neighbours").Epochs(
        links,
        np.arange(len(start), dtype=np.int32),
        np.arange(count, count + len(fixed), dtype=np.int32),
        _rows(np.vstack([moving[:, : start.shape[1]], fixed / curve.spread])),
        np.full(count, count, np.int32),
        np.full(count, len(fixed), np.int32),
        np.full(count, _REPULSION, np.float32),
        True,
        (curve.a, curve.b),
        limit,
    )
    _descend(descent, epochs, np.random.default_rng(0), False)
    places: Array = descent.places[: len(start), : start.shape[1]] * np.float32(curve.spread)
    return places


def _descend(descent: Any, epochs: int, generator: np.random.Generator, progress: bool) -> None:
    with progress_bar(progress, epochs, "epoch") as advance:
        for epoch in range(epochs):
            # Both means start at 0, so the first epochs weigh their own forces more.
            memories = (min(most, epoch / (epoch + 1)) for most in (_MEMORY, _SQUARE_MEMORY))
            rate = 1 - epoch / epochs
            descent.advance(int(generator.integers(2**63)), rate, *memories)
            advance(1)


def _ordered(links: Links, start: Array, groups: Array) -> Array:
    """Order each group so that a slice's rows are about equally long, and neighbours lie near."""
    lengths = np.log(np.diff(links.indptr) + 1.0) // math.log(1.2)
    keys = (groups.astype(np.int64) * 128 + lengths.astype(np.int64)) << 16
    for shift, axis in enumerate(start.T[:2]):
        low, high = float(axis.min()), float(axis.max())
        keys |= _SPACED_BITS[((axis - low) * (255 / (high - low or 1))).astype(np.uint8)] << shift
    return np.argsort(keys, kind="stable").astype(np.int32)


def _whole_slices(
    values: Array, dtype: type, mode: Literal["constant", "edge"] = "constant"
) -> Array:
    spare = -len(values) % graph_kernels("neighbours").SLICE_VERTICES
    return np.pad(values.astype(dtype), [(0, spare)] + [(0, 0)] * (values.ndim - 1), mode)


def _rows(places: Array) -> Array:
    """Pad the places to whole slices, and to a width that the kernel takes."""
    count, dim = places.shape
    width = 2 if dim <= 2 else -(-dim // 4) * 4
    if (count + 16) * width >= 2**31:
        raise ValueError(
            f"there are {count:,} points in {dim} dimensions; expected under 2**31 coordinates"
        )
    return np.ascontiguousarray(
        np.pad(_whole_slices(places, FLOAT32.type), [(0, 0), (0, width - dim)])
    )
