"""Reverse-mode differentiation of the graph. An adjoint is a node of its own node's shape."""

import functools
import math
from collections.abc import Callable, Container
from typing import NamedTuple

from . import expression as ir
from .arithmetic import swap_last_axes
from .expression import SHARED, Kind, Node
from .operations import Op
from .products import gather_factors
from .views import View, contiguous

_ZERO, _HALF, _ONE = ir.constant(0), ir.constant(0.5), ir.constant(1)
_add, _sub, _div, _neg, _where, _less, _equal = (
    functools.partial(ir.apply, op)
    for op in (Op.ADD, Op.SUBTRACT, Op.DIVIDE, Op.NEGATIVE, Op.WHERE, Op.LESS, Op.EQUAL)
)


def _mul(a: Node, b: Node) -> Node:
    return gather_factors(ir.apply(Op.MULTIPLY, a, b))


def _unless_zero(tested: Node, value: Node) -> Node:
    return _where(ir.cast(tested, Kind.BOOL), value, _ZERO)


def _of_extreme(d: Node, node: Node, k: int) -> Node:
    """Share a tie, as PyTorch does, unless the node is a rectifier. NaN passes the adjoint on."""
    this, other = node.args[k], node.args[1 - k]
    lower, upper = (this, other) if node.op is Op.MAXIMUM else (other, this)
    if other.op is Op.CONSTANT and node.detail != ir.SHARES_TIES:
        return _where(ir.apply(Op.LESS_EQUAL, lower, upper), _ZERO, d)
    return _where(_less(lower, upper), _ZERO, _where(_equal(this, other), _mul(d, _HALF), d))


def _of_power(d: Node, node: Node, k: int) -> Node:
    base, exponent = node.args
    if k:
        return _unless_zero(base, _mul(d, _mul(node, ir.apply(Op.LOG, base))))
    slope = _mul(exponent, ir.apply(Op.POWER, base, _sub(exponent, _ONE)))
    return _unless_zero(exponent, _mul(d, slope))


def _of_erf(d: Node, node: Node, k: int) -> Node:
    bell = ir.apply(Op.EXP, _neg(_mul(*node.args, *node.args)))
    return _mul(d, _mul(bell, ir.constant(2 / math.sqrt(math.pi))))


def _of_reduction(d: Node, node: Node, k: int) -> Node:
    (arg,) = node.args
    full_rank = tuple(1 if axis in node.detail else n for axis, n in enumerate(arg.shape))
    if node.op is Op.SUM:
        return ir.broadcast(ir.reshape(d, full_rank), arg.shape)
    # The forward pass may have kept `node`, and rounded otherwise than the pass that computes `arg`
    # again. So the winners are those of a maximum that only this pass knows.
    capped = ir.apply(Op.MINIMUM, arg, ir.reshape(node, full_rank))
    wins = _equal(capped, ir.reshape(ir.reduce(Op.MAX, capped, node.detail), full_rank))
    winners = ir.reduce(Op.SUM, ir.cast(wins, Kind.REAL), node.detail)
    return _where(wins, ir.reshape(_div(d, winners), full_rank), _ZERO)


def _of_view(d: Node, node: Node, k: int) -> Node:
    (arg,), layout = node.args, node.detail
    moving = [axis for axis, stride in enumerate(layout.strides) if stride]
    d = ir.reduce(Op.SUM, d, set(range(len(node.shape))) - set(moving))
    taken: View = layout.only(moving)
    order = sorted(range(len(moving)), key=lambda axis: -taken.strides[axis])
    if d.size == arg.size and taken.only(order) == contiguous(taken.only(order).shape):
        return ir.reshape(ir.transpose(d, order), arg.shape)
    return ir.assemble([d], [taken], arg.shape)


def _of_product(d: Node, node: Node, k: int) -> Node:
    vector, weights = node.args
    if k == 0:
        return ir.product(d, swap_last_axes(weights))
    count = math.prod(node.shape[:-1])
    left = ir.reshape(vector, (count, weights.shape[0], 1))
    right = ir.reshape(d, (count, 1, weights.shape[1]))
    if count == 1:
        return _mul(ir.reshape(left, left.shape[1:]), ir.reshape(right, right.shape[1:]))
    return ir.reduce(Op.SUM, _mul(left, right), [0])


def _of_take(d: Node, node: Node, k: int) -> Node:
    whole, position = node.args
    return _where(ir.spread(_equal(ir.counting(whole.shape[0]), position), whole.shape), d, _ZERO)


# From a node's adjoint d, the node, and k: what it adds to the adjoint of its argument k.
RULES: dict[Op, Callable[[Node, Node, int], Node]] = {
    Op.ADD: lambda d, n, k: d,
    Op.SUBTRACT: lambda d, n, k: _neg(d) if k else d,
    Op.MULTIPLY: lambda d, n, k: _mul(d, n.args[1 - k]),
    Op.DIVIDE: lambda d, n, k: _neg(_mul(_div(d, n.args[1]), n)) if k else _div(d, n.args[1]),
    Op.NEGATIVE: lambda d, n, k: _neg(d),
    Op.ABSOLUTE: lambda d, n, k: _mul(d, ir.apply(Op.SIGN, *n.args)),
    Op.SQRT: lambda d, n, k: _div(_mul(d, _HALF), n),
    Op.ROOT: lambda d, n, k: _unless_zero(n, _div(_mul(d, _HALF), n)),
    Op.EXP: lambda d, n, k: _mul(d, n),
    Op.LOG: lambda d, n, k: _div(d, *n.args),
    Op.LOG1P: lambda d, n, k: _div(d, _add(_ONE, *n.args)),
    Op.TANH: lambda d, n, k: _mul(d, _sub(_ONE, _mul(n, n))),
    Op.SIN: lambda d, n, k: _mul(d, ir.apply(Op.COS, *n.args)),
    Op.COS: lambda d, n, k: _neg(_mul(d, ir.apply(Op.SIN, *n.args))),
    Op.EXPIT: lambda d, n, k: _mul(d, _mul(n, _sub(_ONE, n))),
    Op.ERF: _of_erf,
    Op.REMAINDER: lambda d, n, k: _neg(_mul(d, ir.apply(Op.FLOOR_DIVIDE, *n.args))) if k else d,
    Op.WHERE: lambda d, n, k: _where(n.args[0], *((d, _ZERO) if k == 1 else (_ZERO, d))),
    Op.ASSEMBLE: lambda d, n, k: ir.view(d, n.detail[k]),
    Op.POWER: _of_power,
    Op.MAXIMUM: _of_extreme,
    Op.MINIMUM: _of_extreme,
    Op.SUM: _of_reduction,
    Op.MAX: _of_reduction,
    Op.VIEW: _of_view,
    Op.PRODUCT: _of_product,
    Op.TAKE: _of_take,
}


class Adjoint(NamedTuple):
    """The key of an adjoint: that of the whole node, or of ``node[position]``."""

    node: Node
    position: Node | None = None


def depending_on(wanted: Container[Node], roots: list[Node]) -> set[Node]:
    """Return the nodes through which a gradient reaches a wanted leaf."""
    live: set[Node] = set()
    for node in ir.in_order(roots):
        passes = node.op in RULES and node.kind is Kind.REAL and not live.isdisjoint(node.args)
        if passes or node in wanted:
            live.add(node)
    return live


@functools.lru_cache(maxsize=512)
def differentiable_leaves(roots: tuple[Node, ...]) -> frozenset[Node]:
    """Return the leaves that the roots read other than by a comparison or as an index.

    PyTorch gives these a gradient, even if it is zero, and gives the others None.
    """
    reached = set(roots)
    for node in reversed(ir.in_order(roots)):
        if node in reached and node.op not in (Op.DETACH, Op.DRAW):
            reached.update(arg for arg in node.args if arg.kind is Kind.REAL is node.kind)
    return frozenset(node for node in reached if node.op is Op.INPUT and node.kind is Kind.REAL)


def add_to(sums: dict[Adjoint, Node], key: Adjoint, term: Node) -> None:
    sums[key] = _add(sums[key], term) if key in sums else term


def propagate(
    seeds: dict[Adjoint, Node], live: set[Node], is_end: Callable[[Node], bool]
) -> dict[Adjoint, Node]:
    """Carry the adjoints down to the leaves, or to the first nodes that `is_end` names."""
    sums = {key: seed for key, seed in seeds.items() if key.node in live}
    for node in reversed(ir.in_order(key.node for key in sums)):
        if Adjoint(node) not in sums or not node.args or is_end(node):
            continue
        d = sums.pop(Adjoint(node))
        for k, arg in enumerate(node.args):
            if arg not in live:
                continue
            if node.op is Op.TAKE and arg.side == SHARED and is_end(arg):
                add_to(sums, Adjoint(arg, node.args[1]), d)  # touches one row of a large table
            else:
                add_to(sums, Adjoint(arg), RULES[node.op](d, node, k))
    return sums
