"""Moves a slice of a vector below the work that made it, so that only its part is computed.

A layer often takes one wide product for each edge, and splits it among several sums.
"""

import functools

from . import expression as ir
from .expression import EDGE, Node
from .operations import Op
from .views import places_of


def _is_vector(node: Node) -> bool:
    return node.shape[-1:] == (node.size,)


def _part(node: Node, start: int, stop: int, known: dict[Node, Node]) -> Node:
    """Return the elements of a vector from `start` to `stop`, with one axis."""
    if node not in known:
        inner = ir.without_reshape(node)
        if inner.side != EDGE or not _is_vector(inner):
            part = ir.section(ir.reshape(node, (node.size,)), 0, start, stop)
        elif inner.op is Op.PRODUCT:
            vector, weights = inner.args
            part = ir.product(
                ir.reshape(vector, (vector.size,)), ir.section(weights, 1, start, stop)
            )
        elif inner.op in ir.COSTS:
            part = inner.with_args(
                [_part(a, start, stop, known) for a in inner.args], (stop - start,)
            )
        else:
            part = ir.section(ir.reshape(node, (node.size,)), 0, start, stop)
        known[node] = part
    return known[node]


def _sliced_early(node: Node) -> Node:
    if node.op is not Op.VIEW or node.side != EDGE or not _is_vector(whole := node.args[0]):
        return node
    places = places_of(node.detail)
    start, stop = int(places.min()), int(places.max()) + 1
    has_product = any(n.op is Op.PRODUCT and n.side == EDGE for n in ir.in_order([whole]))
    if stop - start == whole.size or stop - start < 2 or not has_product:
        return node
    layout = node.detail._replace(offset=node.detail.offset - start)
    return ir.view(_part(whole, start, stop, {}), layout)


@functools.lru_cache(maxsize=512)
def with_early_slices(root: Node) -> Node:
    """Return the root with each slice of a product on edges taken of that product's weights."""
    return ir.rebuild([root], _sliced_early)[root]
