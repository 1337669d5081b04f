"""Rewrites for the C back end, whose loops know sums of products but no matrix product."""

import collections
import math

from . import graph as g
from .graph import SHARED, Node
from .layouts import compose, contiguous, strided
from .target import Target


def _as_sum(node: Node, target: Target) -> Node:
    vector, weights = node.args
    (inner, outer), count = weights.shape, math.prod(vector.shape[:-1])
    if outer < min(target.lanes, inner):  # too few to fill a vector: a dot product for each
        columns = g.packed(g.transpose(weights, (1, 0)))
        terms = g.apply("multiply", g.reshape(vector, (count, 1, inner)), columns)
        return g.reshape(g.reduce("sum", terms, [2]), node.shape)

    # Each register tile reads one contiguous panel of the weights.
    width = min(target.even_tile(outer, target.panel_vectors), outer)
    panels = -(-outer // width)
    padded = inner, panels * width
    if padded != weights.shape:
        weights = g.assemble([weights], [strided(weights.shape, (padded[1], 1))], padded)
    weights = g.transpose(g.reshape(weights, (inner, panels, width)), (1, 0, 2))
    terms = g.apply("multiply", g.reshape(vector, (count, 1, inner, 1)), g.packed(weights))
    sums = g.reshape(g.reduce("sum", terms, [2]), (count, padded[1]))
    return g.reshape(g.section(sums, 1, 0, outer), node.shape)


def lower_products(target: Target, roots: list[Node], stored: set[Node]) -> dict[Node, Node]:
    def change(node: Node) -> Node:
        return _as_sum(node, target) if node.op == "product" and node.side != SHARED else node

    return g.rebuild(roots, change, {node: node for node in stored})


def sink_views(roots: list[Node]) -> dict[Node, Node]:
    """Take slices and reshapes of the arguments, so that they don't cut a loop in two."""
    changed = {root: root for root in roots}
    for _ in range(8):  # a level at a time; a view that is left costs only a buffer
        current = list(changed.values())
        order = g.in_order(current)
        uses = collections.Counter([*current, *(arg for node in order for arg in set(node.args))])

        def change(node: Node, uses: collections.Counter[Node] = uses) -> Node:
            if node.op != "view" or node.detail.repeats:
                return node
            inner = node.args[0]
            if inner.op not in g.COSTS or inner.op in ("cast", "index") or uses[inner] != 1:
                return node
            layouts = [a.detail if a.op == "view" else contiguous(a.shape) for a in inner.args]
            if not all(compose(node.detail, layout) for layout in layouts):
                return node
            return g.apply(inner.op, *(g.view(arg, node.detail) for arg in inner.args))

        step = g.rebuild(current, change)
        if all(step[node] is node for node in current):
            break
        changed = {root: step[node] for root, node in changed.items()}
    return changed
