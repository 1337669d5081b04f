"""Rewrites for the C back end, whose loops know sums of products but no matrix product."""

import collections
import math

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import SHARED, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.views import compose, contiguous, strided

from .target import Target


def _as_sum(node: Node, target: Target) -> Node:
    vector, weights = node.args
    (inner, outer), count = weights.shape, math.prod(vector.shape[:-1])
    if outer < min(target.lanes, inner):  # too few to fill a vector: a dot product for each
        columns = ir.packed(ir.transpose(weights, (1, 0)))
        terms = ir.apply(Op.MULTIPLY, ir.reshape(vector, (count, 1, inner)), columns)
        return ir.reshape(ir.reduce(Op.SUM, terms, [2]), node.shape)

    # Each register tile reads one contiguous panel of the weights.
    width = min(target.even_tile(outer, target.panel_vectors), outer)
    panels = -(-outer // width)
    padded = inner, panels * width
    if padded != weights.shape:
        weights = ir.assemble([weights], [strided(weights.shape, (padded[1], 1))], padded)
    weights = ir.transpose(ir.reshape(weights, (inner, panels, width)), (1, 0, 2))
    terms = ir.apply(Op.MULTIPLY, ir.reshape(vector, (count, 1, inner, 1)), ir.packed(weights))
    sums = ir.reshape(ir.reduce(Op.SUM, terms, [2]), (count, padded[1]))
    return ir.reshape(ir.section(sums, 1, 0, outer), node.shape)


def lower_products(target: Target, roots: list[Node], stored: set[Node]) -> dict[Node, Node]:
    """Map each node to one in which matrix products are sums of element-wise products."""

    def change(node: Node) -> Node:
        return _as_sum(node, target) if node.op is Op.PRODUCT and node.side != SHARED else node

    return ir.rebuild(roots, change, {node: node for node in stored})


def sink_views(roots: list[Node]) -> dict[Node, Node]:
    """Move slices and reshapes to an operation's arguments, so that they cut no loop in two."""
    changed = {root: root for root in roots}
    for _ in range(8):  # a level at a time; a view that is left costs only a buffer
        current = list(changed.values())
        order = ir.in_order(current)
        uses = collections.Counter([*current, *(arg for node in order for arg in set(node.args))])

        def change(node: Node, uses: collections.Counter[Node] = uses) -> Node:
            if node.op is not Op.VIEW or node.detail.repeats:
                return node
            inner = node.args[0]
            if inner.op not in ir.COSTS or inner.op in (Op.CAST, Op.INDEX) or uses[inner] != 1:
                return node
            layouts = [a.detail if a.op is Op.VIEW else contiguous(a.shape) for a in inner.args]
            if not all(compose(node.detail, layout) for layout in layouts):
                return node
            return ir.apply(inner.op, *(ir.view(arg, node.detail) for arg in inner.args))

        step = ir.rebuild(current, change)
        if all(step[node] is node for node in current):
            break
        changed = {root: step[node] for root, node in changed.items()}
    return changed
