"""Where a neighbour embedding starts, and how its components are set apart afterwards."""

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.threads import thread_limit
from fusedmm._graphs.links import Links, components

from . import multilevel
from .neighbours import Curve, optimised
from .packing import frames, pack_components, standardised

_START_RADIUS = 4  # in spreads
_SPECTRAL_AXES = 4  # the others start at random, and small


def by_component(
    links: Links,
    component: Array,
    start: Array | None,
    dim: int,
    curve: Curve,
    epochs: int,
    generator: np.random.Generator,
    progress: bool,
    workers: int | None,
) -> Array:
    """Embed each component by itself, about the origin, from `start` or else from its spectrum."""
    if start is None:
        start = generator.normal(0, 0.1, (links.shape[0], dim)).astype(np.float32)
        axes = min(dim, _SPECTRAL_AXES)
        start[:, :axes] = multilevel.eigenmap(links, component, axes, generator, workers)
    centres, radii = frames(start, component)
    start = (start - centres) / np.where(radii, radii, 1) + generator.normal(0, 1e-3, start.shape)
    # An eigenvector may lie on a few vertices, which would then start too far out to come back.
    start = np.arcsinh(2 * start)
    start /= np.maximum(frames(start, component)[1], 0.1)
    start = (start * (_START_RADIUS * curve.spread)).astype(np.float32)
    del centres, radii
    limit = thread_limit(workers)
    return optimised(links, start, component, curve, epochs, generator, progress, limit)


def new_picture(
    links: Links,
    start: Array | None,
    dim: int,
    curve: Curve,
    epochs: int,
    generator: np.random.Generator,
    progress: bool,
    workers: int | None,
) -> Array:
    """Embed the components, and set them side by side with room between them."""
    component = components(links)
    places = by_component(links, component, start, dim, curve, epochs, generator, progress, workers)
    return pack_components(places, component, 2 * curve.spread)


def continued_picture(
    links: Links,
    start: Array,
    curve: Curve,
    epochs: int,
    generator: np.random.Generator,
    progress: bool,
    workers: int | None,
) -> Array:
    """Embed the whole graph from a start of any scale. Its components repel each other."""
    start = standardised(start, generator) * np.float32(_START_RADIUS * curve.spread)
    whole, limit = np.zeros(len(start), np.int32), thread_limit(workers)
    return optimised(links, start, whole, curve, epochs, generator, progress, limit)
