"""Recognises the shapes of expression that prebuilt kernels compute, such as attention's."""

import functools
from collections.abc import Sequence

import numpy as np

from . import expression as ir
from .expression import COLUMN, EDGE, ROW, SHARED, Node
from .kernels import Number
from .operations import Op
from .views import Shape, places_of

NEGLIGIBLE = 1e-16  # beside a softmax's total, which is at least 1
_ONE, _ZERO = ir.constant(1), ir.constant(0)
_multiply = functools.partial(ir.apply, Op.MULTIPLY)


def _without_detach(node: Node) -> Node:
    return node.args[0] if node.op is Op.DETACH else node


def softmax_scores(powers: Node) -> Node | None:
    """Return `s`, if the node is ``exp(s - m)`` and `m` is each row's detached maximum of `s`."""
    if powers.op is not Op.EXP or powers.args[0].op is not Op.SUBTRACT:
        return None
    scores, top = powers.args[0].args
    top = _without_detach(top)
    if top.op is not Op.SCATTER or top.detail != "max" or top.args[0].op is not Op.DETACH:
        return None
    return scores if top.args[0].args[0] is _without_detach(scores) else None


def as_softmax(node: Node) -> Node:
    """Return a softmax for the quotient that spells one out, and any other node as it is."""
    if node.op is not Op.DIVIDE:
        return node
    powers, total = node.args
    if total is not ir.scatter(powers, "sum") or (scores := softmax_scores(powers)) is None:
        return node
    return ir.softmax(scores)


def flat(node: Node) -> Node:
    return ir.reshape(node, (node.size,))


def product_of(factors: Sequence[Node], shape: Shape) -> Node:
    return functools.reduce(_multiply, factors, ir.constant(1, shape))


def has_reciprocal(node: Node) -> bool:
    """Return whether dividing by the node is known to be multiplying by its reciprocal."""
    number = _number(node)
    if number.op is Op.INPUT:
        return isinstance(number.detail.name, Number) and number.detail.name.is_moderate
    return number.op is Op.CONSTANT and number.detail != 0


def factors_of(node: Node) -> list[Node]:
    """Return nodes of the same shape whose product the node is."""
    if node.side != EDGE:
        return [node]
    if node.op is Op.MULTIPLY:
        return [*factors_of(node.args[0]), *factors_of(node.args[1])]
    if node.op is Op.DIVIDE and has_reciprocal(node.args[1]):
        return [*factors_of(node.args[0]), ir.apply(Op.DIVIDE, _ONE, node.args[1])]
    if node.op is Op.VIEW:
        return [ir.view(factor, node.detail) for factor in factors_of(node.args[0])]
    return [node]


def by_head(factor: Node) -> Node | None:
    """Return the node whose elements each cover one of the equal parts of the factor, in order."""
    if factor.op is not Op.VIEW:
        return factor
    (base,) = factor.args
    run, rest = divmod(factor.size, base.size)
    is_spread = not rest and np.array_equal(places_of(factor.detail), np.arange(factor.size) // run)
    return base if is_spread else None


def dropout_of(node: Node) -> tuple[Node, Node] | None:
    """Return the seed and the probability, if the node is the factor that dropout multiplies by."""
    if node.op is not Op.WHERE or node.args[0].op is not Op.LESS:
        return None
    draw, probability = node.args[0].args
    return (_number(draw.args[1]), _number(probability)) if draw.op is Op.DRAW else None


def _number(node: Node) -> Node:
    """Return what a view or a constant repeats, and any other node as it is."""
    if node.op is Op.VIEW:
        return node.args[0]
    return ir.constant(node.detail) if node.op is Op.CONSTANT else node


def _leaky_terms(node: Node) -> tuple[Node, Node, Node] | None:
    """Return the row's term, the column's and the slope of ``leaky_relu(row + column)``."""
    if node.op is not Op.WHERE or node.args[2].op is not Op.MULTIPLY:
        return None
    test, inner, scaled = node.args
    slope = _number(scaled.args[1]) if scaled.args[1].op in (Op.VIEW, Op.INPUT) else node
    if test is not ir.apply(Op.LESS, _ZERO, inner) or scaled.args[0] is not inner:
        return None
    if slope.op is not Op.INPUT or not isinstance(slope.detail.name, Number):
        return None
    terms = sorted(ir.without_reshape(inner).args, key=lambda term: term.side)
    if ir.without_reshape(inner).op is not Op.ADD or [term.side for term in terms] != [ROW, COLUMN]:
        return None
    return terms[0], terms[1], slope


def attention_operands(score: Node) -> tuple[Node | None, ...] | None:
    """Return Q, K, att and the slope, if a prebuilt kernel computes the score."""
    heads = score.size
    if terms := _leaky_terms(ir.without_reshape(score)):
        return flat(terms[0]), flat(terms[1]), None, terms[2]
    factors = factors_of(flat(score))
    scales = [ir.reshape(f, (heads, 1)) for f in factors if f.side in (SHARED, ROW)]
    total, *others = [ir.without_reshape(f) for f in factors if f.side not in (SHARED, ROW)] or [
        _ONE
    ]
    if others or total.op is not Op.SUM or total.size != heads:
        return None
    (summed,) = total.args
    if total.detail != tuple(range(len(total.shape), len(summed.shape))):
        return None
    shape = heads, summed.size // heads
    parts = factors_of(ir.reshape(summed, shape))
    sides = [[part for part in parts if part.side == side] for side in range(4)]
    if sides[ROW] and sides[COLUMN] and not sides[EDGE]:
        queries = product_of([*sides[ROW], *sides[SHARED], *scales], shape)
        return queries, product_of(sides[COLUMN], shape), None, None
    is_weighed = len(parts) == 2 and sides[SHARED] and sides[EDGE] and not scales
    if is_weighed and (terms := _leaky_terms(ir.without_reshape(sides[EDGE][0]))):
        queries, keys = (ir.reshape(term, shape) for term in terms[:2])
        return queries, keys, sides[SHARED][0], terms[2]
    return None
