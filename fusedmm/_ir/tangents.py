"""Forward-mode differentiation of the graph. A tangent is a node of its own node's shape.

Higher derivatives are built on it. If ``g`` is the gradient that ``G`` gives a program's operands,
then ``<v, g>`` is ``<G, t>``, where ``t`` is the program's tangent in the direction ``v``. So ``t``
and its own gradient are all the derivatives of ``g``, and ``t`` is one more edge program.
"""

import functools
from typing import NamedTuple

from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import real_dtype

from . import expression as ir
from .expression import ROW, Kind, Node
from .gradients import RULES
from .operations import Op

_ZERO, _HALF, _ONE = ir.constant(0), ir.constant(0.5), ir.constant(1)
_add, _multiply, _where = (
    functools.partial(ir.apply, op) for op in (Op.ADD, Op.MULTIPLY, Op.WHERE)
)
# These are linear in each real argument while the others stay fixed.
_MULTILINEAR = {Op.VIEW, Op.SUM, Op.TAKE, Op.PACKED, Op.PRODUCT, Op.CHOSEN_PRODUCT}


def _term(tangent: Node, node: Node, k: int) -> Node:
    """Return what the tangent of argument `k` adds to that of the node."""
    if node.op in _MULTILINEAR:
        return node.with_args([tangent if j == k else arg for j, arg in enumerate(node.args)])
    if node.op is Op.MAX:
        shares = RULES[Op.MAX](ir.constant(1, node.shape), node, k)
        return ir.reduce(Op.SUM, _multiply(shares, tangent), node.detail)
    # The branch that is not taken is differentiated too, so these two keep it finite at 0.
    if node.op is Op.ROOT:
        is_nonzero = ir.cast(node, Kind.BOOL)
        slope = ir.apply(Op.DIVIDE, _HALF, _where(is_nonzero, node, _ONE))
        return _where(is_nonzero, _multiply(tangent, slope), _ZERO)
    if node.op is Op.POWER and k == 1:
        is_nonzero = ir.cast(node.args[0], Kind.BOOL)
        slope = _multiply(node, ir.apply(Op.LOG, _where(is_nonzero, node.args[0], _ONE)))
        return _where(is_nonzero, _multiply(tangent, slope), _ZERO)
    # An element-wise operation has a diagonal Jacobian, so its rule serves both modes.
    return RULES[node.op](tangent, node, k)


def _tangents(roots: tuple[Node, ...], directions: dict[Node, Node]) -> dict[Node, Node]:
    """Return the tangent of each node that has one, given those of some leaves."""
    tangents = dict(directions)
    for node in ir.in_order(roots):
        moving = [k for k, arg in enumerate(node.args) if arg in tangents]
        is_differentiable = node.op in RULES or node.op in _MULTILINEAR
        if not moving or not is_differentiable or node.kind is not Kind.REAL:
            continue
        if node.op in (Op.ASSEMBLE, Op.WHERE):
            parts = [tangents.get(arg) or ir.constant(0, arg.shape) for arg in node.args]
            if node.op is Op.WHERE:
                parts[0] = node.args[0]
            tangents[node] = node.with_args(parts)
        else:
            terms = (_term(tangents[node.args[k]], node, k) for k in moving)
            tangents[node] = functools.reduce(_add, terms)
    return tangents


class Tangent(NamedTuple):
    """The program of another's tangent. It reads these leaves beside the other's."""

    roots: tuple[Node, ...]
    how: str
    directions: tuple[Node, ...]
    of_rows: Node | None  # the winning edges of a maximum or minimum, or the result of a softmax


@functools.lru_cache(maxsize=256)
def tangent_of(
    roots: tuple[Node, ...], how: str, moving: tuple[Node, ...], element: DType, first_name: int
) -> Tangent:
    """Differentiate a program along its `moving` leaves. New leaves count from `first_name`."""
    directions = tuple(
        ir.leaf(name, leaf.detail.dtype, leaf.shape, leaf.kind, leaf.side)
        for name, leaf in enumerate(moving, first_name)
    )
    tangents = _tangents(roots, dict(zip(moving, directions, strict=True)))
    message, name = roots[-1], first_name + len(moving)
    tangent = tangents.get(message) or ir.constant(0, message.shape)
    if how in ("max", "min"):
        winners = ir.leaf(name, real_dtype(element), message.shape, Kind.REAL, ROW)
        has_won = ir.apply(Op.SAME_BITS, winners, ir.edge_id())
        return Tangent((_where(has_won, tangent, _ZERO),), "sum", directions, winners)
    if how != "softmax" or roots[0] not in tangents:
        return Tangent((*roots[:-1], tangent), how, directions, None)
    # A higher score draws the weighted mean toward its own message.
    result = ir.leaf(name, element, message.shape, Kind.REAL, ROW)
    of_score = ir.spread(tangents[roots[0]], message.shape)
    pull = _multiply(of_score, ir.apply(Op.SUBTRACT, message, result))
    return Tangent((roots[0], _add(tangent, pull)), how, directions, result)
