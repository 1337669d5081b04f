"""Where a layout lies as a whole: its components side by side, and its centre and size."""

import numpy as np

from fusedmm._core.aliases import Array


def pack_components(xy: Array, component: Array, margin: float = 0) -> Array:
    """Move each component as a whole onto shelves, the tallest first, in about a square.

    Each gets `margin` more room, or its own size if that is less. Shelves span two axes.
    """
    if len(xy) == 0:
        return xy
    low, high = _boxes(xy, component)
    count, dim = low.shape
    members = np.bincount(component)
    largest = members.argmax()
    gap = (high - low)[largest].max() / np.sqrt(members[largest]) or 1
    margins = np.minimum((high - low).max(1, keepdims=True), margin)
    low, high = low - margins / 2, high + margins / 2
    low[:, 2:] = (low + high)[:, 2:] / 2
    sizes = np.pad(high - low, [(0, 0), (0, 1)])[:, :2] + gap
    widest, side = sizes[:, 0].max(), np.sqrt(sizes.prod(1).sum())
    shelf_width = np.inf if dim == 1 else widest if side < 1.4 * widest else 1.1 * side

    corners = np.zeros((count, max(dim, 2)))
    left = top = bottom = 0.0
    order = np.argsort(-sizes[:, 1], kind="stable")
    for number, (width, height) in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if left + width > shelf_width:
            left, top = 0, bottom
        corners[number, :2] = left, top - height
        left, bottom = left + width, min(bottom, top - height)
    packed = xy + (corners[:, :dim] - low)[component]
    result: Array = (packed - packed.mean(0)).astype(np.float32)
    return result


def _boxes(xy: Array, component: Array) -> tuple[Array, Array]:
    """Return the lower and the upper corner of each component's bounding box."""
    shape = component.max() + 1, xy.shape[1]
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    for axis in range(xy.shape[1]):
        np.minimum.at(low[:, axis], component, xy[:, axis].astype(np.float64))
        np.maximum.at(high[:, axis], component, xy[:, axis].astype(np.float64))
    return low, high


def frames(xy: Array, component: Array) -> tuple[Array, Array]:
    """Return, for each vertex, its component's centre and root mean square radius."""
    counts = np.bincount(component)
    centres = np.column_stack([np.bincount(component, axis) / counts for axis in xy.T])[component]
    squares = np.bincount(component, np.square(xy - centres).sum(1)) / counts
    return centres, np.sqrt(squares)[component, None]


def standardised(xy: Array, generator: np.random.Generator) -> Array:
    """Centre the points, scale them to size 1, and jitter them.

    Without the jitter, no force could part two vertices at one place.
    """
    centres, sizes = frames(xy, np.zeros(len(xy), int))
    shaken = (xy - centres) / np.where(sizes, sizes, 1) + generator.normal(0, 1e-4, xy.shape)
    result: Array = shaken.astype(np.float32)
    return result


def in_frame_of(initial: Array, xy: Array, component: Array) -> Array:
    """Give each component of `xy` the centre and size that it has in `initial`.

    If the components overlapped there, the picture is moved and scaled as a whole.
    """
    low, high = _boxes(initial, component)
    areas, has_edges = (high - low).prod(1), np.bincount(component) > 1
    is_spread = (high - low).max(1)[has_edges].all()
    if not (is_spread and areas.sum() < 1.5 * (high.max(0) - low.min(0)).prod()):
        xy, component = pack_components(xy, component), np.zeros(len(xy), int)
    (centres, sizes), (new_centres, new_sizes) = frames(initial, component), frames(xy, component)
    scales = np.where(sizes, sizes, 1) / np.where(new_sizes, new_sizes, 1)
    most = np.finfo(np.float32).max
    result: Array = ((xy - new_centres) * scales + centres).clip(-most, most).astype(np.float32)
    return result
