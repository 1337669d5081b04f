"""A multilevel force layout (Walshaw, 2003; Hu, 2005): coarsen, place, and refine level by level.

Each component is laid out by itself, about the origin.
"""

import dataclasses
import math

import numpy as np
from scipy.sparse.csgraph import dijkstra

from fusedmm._api.aggregation import fusedmm, spmm
from fusedmm._core.aliases import Array
from fusedmm._core.pattern import NAMED_PATTERNS, MOp
from fusedmm._core.progress import Advance, progress_bar
from fusedmm._core.threads import thread_limit
from fusedmm._graphs.links import Links, without_isolated
from fusedmm._kernels import graph_kernels

from .coarsening import Level, finest, hierarchy
from .packing import standardised

_REPULSION = 900  # enough that edges are long, and the 1/s in their pull counts for little
_COARSE_EPOCHS, _COARSE_DRAG = 100, 0.1  # drag is the share of its speed that a vertex loses
_RELAXATIONS = 15  # the finest level's epochs, times its drag
_TRIES = 8
_TRIED_WORK = 7500  # of the largest level that is tried; or a 30th of the finest's, if more
_STRESS_SOURCES = 24


def places(
    links: Links,
    model: str,
    epochs: int | None,
    start: Array | None,
    generator: np.random.Generator,
    progress: bool,
    workers: int | None,
) -> Array:
    """Return a force layout of the graph. With a `start`, only the finest level moves."""
    result = np.zeros((links.shape[0], 2), np.float32)
    links, connected = without_isolated(links)
    if len(connected) == 0:
        return result
    whole = finest(links)
    levels = _with_tries(whole, generator) if start is None else [whole]
    plan = [(level, *_pace(level, whole, level is levels[-1], epochs)) for level in levels]
    xy = np.zeros((0, 2)) if start is None else standardised(start[connected], generator)
    moves = sum(count * len(level.masses) for level, count, _ in plan)
    with progress_bar(progress, moves, "move") as advance:
        for level, count, drag in plan:
            if start is None:
                xy = _parted(level, level.inherited(xy), generator, workers)
            xy = _relaxed(level, xy, model, count, drag, advance, workers)
            if level.copies > 1:
                xy = _best_try(level, xy, generator)
    result[connected] = xy
    return result


def _with_tries(whole: Level, generator: np.random.Generator) -> list[Level]:
    """Return the levels, with the coarse ones repeated so that they are placed several times.

    A fold that forms at a coarse level would stay, so the best of those tries is taken.
    """
    levels = hierarchy(whole, generator)
    cheap = sum(level.work <= max(_TRIED_WORK, whole.work / 30) for level in levels)
    if cheap == 0:
        return levels
    return hierarchy(levels[cheap - 1].repeated(_TRIES), generator) + levels[cheap:]


def _pace(level: Level, whole: Level, is_finest: bool, epochs: int | None) -> tuple[int, float]:
    """Return the level's epochs and drag.

    A graph of few edges is floppy, and needs longer to settle.
    """
    if not is_finest:
        count = round(_COARSE_EPOCHS * min(max(math.sqrt(whole.work / level.work), 1), 2))
        return count, _COARSE_DRAG
    drag = min(max((whole.links.nnz / len(whole.masses) - 1) / 21, 0.05), 0.22)
    return round(_RELAXATIONS / drag) if epochs is None else epochs, drag


def _parted(level: Level, xy: Array, generator: np.random.Generator, workers: int | None) -> Array:
    """Separate the vertices that had one parent, toward their neighbours and a bit at random."""
    links = level.links
    xy += (spmm(links, xy, workers=workers) / links.sum(axis=1)[:, None] - xy) / 4
    gaps = np.hypot(*(spmm(links, xy, reduce="max", weighted=False, workers=workers) - xy).T)
    usual = level.means(gaps)
    xy += generator.normal(0, 0.1, xy.shape) * np.where(usual > 0, usual, 100)[:, None]
    return xy


def _relaxed(
    level: Level,
    xy: Array,
    model: str,
    epochs: int,
    drag: float,
    advance: Advance,
    workers: int | None,
) -> Array:
    """Move a level's vertices under the model's forces for this many epochs."""
    kernels, sizes = graph_kernels("forces"), np.bincount(level.components)
    repulsion = kernels.Repulsion(
        np.argsort(level.components, kind="stable").astype(np.int32),
        sizes[sizes > 0],
        level.masses * np.float32(math.sqrt(_REPULSION)),
        thread_limit(workers),
    )
    # Summing x, y and 1 by the model's factors gives both the pull and its stiffness.
    attraction = dataclasses.replace(NAMED_PATTERNS[model], mop=MOp.MUL_COL)
    points, pulls = np.zeros((2, len(xy), 4), np.float32)
    points[:, :2], points[:, 2] = level.centred(xy), 1
    xy, velocities = points[:, :2], np.zeros((len(xy), 2), np.float32)

    def measure() -> None:
        fusedmm(level.links, points, points, attraction, out=pulls, workers=workers)
        repulsion.measure(points)

    # A component would take long to grow to its size, at which the two virials are equal.
    for _ in range(2):
        measure()
        inward = level.sums(np.einsum("ij,ij->i", pulls[:, 2:3] * xy - pulls[:, :2], xy))
        outward = level.sums(np.einsum("ij,ij->i", repulsion.pushes[:, :2], xy))
        is_measured = (inward > 0) & (outward > 0)
        xy *= np.divide(outward, inward, out=np.ones(len(xy)), where=is_measured)[:, None] ** 0.25
    for epoch in range(epochs):
        measure()
        momentum = 1 - drag if epoch < epochs - 5 else 0.5
        kernels.move(points, velocities, pulls, repulsion.pushes, momentum)
        advance(len(xy))
    return xy


def _best_try(level: Level, xy: Array, generator: np.random.Generator) -> Array:
    """Return, for each component, the try whose distances are closest to the graph's."""
    count = len(xy) // level.copies
    links, masses = level.links[:count, :count], level.masses[:count]
    points = (xy[:, 0] + 1j * xy[:, 1]).reshape(-1, count)
    moments = np.zeros((3, *points.shape))
    for _ in range(_STRESS_SOURCES):
        order = np.argsort(generator.exponential(size=count) / masses)
        sources = order[np.unique(level.components[order], return_index=True)[1]]
        hops, _, source = dijkstra(
            links, indices=sources, unweighted=True, min_only=True, return_predecessors=True
        )
        ratios = np.abs(points - points[:, source]) / np.maximum(hops, 1)
        moments += masses * (hops > 0) * np.array([np.ones_like(ratios), ratios, ratios**2])
    pairs, sums, squares = (level.sums(moment.ravel()) for moment in moments)
    fits = (sums**2 / np.maximum(pairs * squares, 1e-30)).reshape(-1, count)  # one less the stress
    best: Array = xy.reshape(-1, count, 2)[fits.argmax(0), np.arange(count)]
    return best


def eigenmap(
    links: Links, component: Array, dim: int, generator: np.random.Generator, workers: int | None
) -> Array:
    """Approximate the smoothest eigenvectors by power iteration on each level (Koren, 2002)."""
    result = np.zeros((links.shape[0], dim), np.float32)
    links, connected = without_isolated(links)
    places = np.zeros((0, dim))
    whole = Level(links, np.ones(len(connected), np.float32), component[connected])
    for level in hierarchy(whole, generator) if len(connected) else ():
        links = level.links
        half_steps = (0.5 / links.sum(axis=1, dtype=np.float64)).astype(np.float32)[:, None]
        places, half_steps = level.inherited(places), half_steps.repeat(dim, 1)
        places += generator.standard_normal(places.shape, np.float32) / 100
        for _ in range(5):
            for _ in range(10):
                pulled = spmm(links, places, workers=workers)
                pulled *= half_steps
                places *= 0.5
                places += pulled
            places = level.centred(places)
            for k, axis in enumerate(places.T):
                for earlier in places.T[:k]:
                    axis -= earlier * level.means(earlier * axis)
                axis /= np.sqrt(level.means(axis * axis)) + 1e-9
            places = places.astype(np.float32)
    result[connected] = places
    return result
