"""Where a layout lies as a whole: its components side by side, and its centre and size."""

import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array


def pack_components(xy: Array, links: scipy.sparse.csr_array) -> Array:
    """Move each component as a whole onto shelves, the tallest first, in about a square."""
    from scipy.sparse.csgraph import connected_components  # here, to keep `import fusedmm` light

    if len(xy) == 0:
        return xy
    count, component = connected_components(links, directed=False)
    low, high = np.full((count, 2), np.inf), np.full((count, 2), -np.inf)
    for axis in range(2):
        np.minimum.at(low[:, axis], component, xy[:, axis].astype(np.float64))
        np.maximum.at(high[:, axis], component, xy[:, axis].astype(np.float64))
    members = np.bincount(component)
    largest = members.argmax()
    gap = (high - low)[largest].max() / np.sqrt(members[largest]) or 1
    sizes = high - low + gap
    widest, side = sizes[:, 0].max(), np.sqrt(sizes.prod(1).sum())
    shelf_width = widest if side < 1.4 * widest else 1.1 * side

    corners = np.empty((count, 2))
    left = top = bottom = 0.0
    order = np.argsort(-sizes[:, 1], kind="stable")
    for number, (width, height) in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if left + width > shelf_width:
            left, top = 0, bottom
        corners[number] = left, top - height
        left, bottom = left + width, min(bottom, top - height)
    packed = xy + (corners - low)[component]
    result: Array = (packed - packed.mean(0)).astype(np.float32)
    return result


def _frame(xy: Array) -> tuple[Array, float]:
    """The centre, and the root mean square of the distances from it."""
    count = max(len(xy), 1)
    centre = xy.sum(0, dtype=np.float64) / count
    return centre, float(np.sqrt(np.square(xy - centre).sum() / count)) or 1


def standardised(xy: Array, generator: np.random.Generator) -> Array:
    """Centred, of size 1, and shaken a little: no force parts two vertices at one place."""
    centre, size = _frame(xy)
    shaken = (xy - centre) / size + generator.normal(0, 1e-4, xy.shape)
    result: Array = shaken.astype(np.float32)
    return result


def in_frame_of(given: Array, xy: Array) -> Array:
    (centre, size), (own_centre, own_size) = _frame(given), _frame(xy)
    result: Array = ((xy - own_centre) * (size / own_size) + centre).astype(np.float32)
    return result
