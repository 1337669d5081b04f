"""Rewrites that save multiplications. Each changes the rounding, as the manual says."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import expression as ir
from .expression import COLUMN, EDGE, ROW, SHARED, Node
from .views import contiguous, strided

_GATHER_COST = 3  # of adding in one element of a vertex's product, in multiplications
_MOST_TERMS = 16


class Reuse(NamedTuple):
    """At least how many edges read each row and each column. 0 is less than one on average."""

    rows: int
    columns: int

    @classmethod
    def of(cls, shape: tuple[int, int], edges: int) -> "Reuse":
        # In coarse steps, so that graphs of about the same density share a program.
        steps = (1024, 256, 64, 16, 4, 1, 0)
        return cls(*(next(k for k in steps if edges >= k * count) for count in shape))

    def on(self, side: int) -> int:
        return self.rows if side == ROW else self.columns if side == COLUMN else 0


def _number_in(node: Node) -> Node | None:
    """The one number that a node repeats, if it does."""
    if node.op == "view" and node.args[0].size == 1 and node.size > 1:
        return ir.reshape(node.args[0], ())
    return None


class _Term(NamedTuple):
    """``factor * (vector @ weights)``"""

    factor: Node
    vector: Node
    weights: Node


def _last_axis_starts(node: Node) -> list[int] | None:
    """Where each part starts, if the node concatenates along its last axis."""
    if node.op != "assemble" or sum(part.size for part in node.args) != node.size:
        return None
    strides = contiguous(node.shape).strides
    for shape, own_strides, _ in node.detail:
        if shape[:-1] != node.shape[:-1] or own_strides != strided(shape, strides).strides:
            return None
    return [layout.offset for layout in node.detail]


def _of_parts(node: Node) -> Node:
    """A view of whole vectors, taken of the parts that they are joined or added from."""
    (inner,), (shape, strides, offset) = node.args, node.detail
    width = shape[-1]
    is_whole = inner.shape[-1:] == (width,) and strides[-1] == 1
    if not is_whole or any(step % width for step in (*strides[:-1], offset)):
        return node

    def of(part: Node) -> Node:
        own = part.shape[-1]
        steps = [step // width * own for step in strides[:-1]]
        return ir.view(part, strided((*shape[:-1], own), (*steps, 1), offset // width * own))

    if _last_axis_starts(inner):
        return ir.concatenate([of(part) for part in inner.args], len(shape) - 1)
    if inner.op == "product":
        return ir.product(of(inner.args[0]), inner.args[1])
    return ir.apply(inner.op, *map(of, inner.args)) if inner.op in ("add", "subtract") else node


def _split(term: _Term) -> Iterator[_Term]:
    """Terms that add up to this one, by one step of linearity; none if there is no such step."""
    factor, vector, weights = term
    vector = _of_parts(vector) if vector.op == "view" else vector
    if vector.op == "product" and vector.args[0].shape[-1] <= vector.shape[-1]:
        yield _Term(factor, vector.args[0], ir.product(vector.args[1], weights))
    elif vector.op in ("add", "subtract", "negative"):
        *first, last = vector.args
        yield from (_Term(factor, arg, weights) for arg in first)
        yield _Term(factor, last, weights if vector.op == "add" else ir.apply("negative", weights))
    elif vector.op in ("multiply", "divide") and (number := _number_in(vector.args[1])):
        yield _Term(ir.apply(vector.op, factor, number), vector.args[0], weights)
    elif vector.op == "multiply" and (number := _number_in(vector.args[0])):
        yield _Term(ir.apply("multiply", factor, number), vector.args[1], weights)
    elif starts := _last_axis_starts(vector):
        for part, start in zip(vector.args, starts, strict=True):
            yield _Term(factor, part, ir.section(weights, 0, start, start + part.shape[-1]))


def _terms(node: Node) -> list[_Term] | None:
    pending = [_Term(ir.constant(1), *node.args)]
    merged: dict[tuple[Node, Node], Node] = {}
    for _ in range(4 * _MOST_TERMS):
        if not pending:
            return [_Term(*pair, weights) for pair, weights in merged.items()]
        factor, vector, weights = term = pending.pop()
        if vector.side == EDGE and (parts := list(_split(term))):
            pending += reversed(parts)
        elif (factor, vector) in merged:
            merged[factor, vector] = ir.apply("add", merged[factor, vector], weights)
        else:
            merged[factor, vector] = weights
    return None


def _pushed(node: Node, reuse: Reuse) -> Node:
    terms = _terms(node)
    if terms is None:
        return node
    work = sum(
        term.vector.shape[-1] / (reuse.on(term.vector.side) or 1) + _GATHER_COST
        for term in terms
        if term.vector.side != SHARED
    )
    if work - _GATHER_COST >= node.args[0].shape[-1]:
        return node
    by_side: dict[int, Node] = {}
    for term in terms:
        part = ir.apply("multiply", term.factor, ir.product(term.vector, term.weights))
        side = ROW if part.side == SHARED else part.side
        by_side[side] = ir.apply("add", by_side[side], part) if side in by_side else part
    total, *others = by_side.values()
    for other in others:
        total = ir.apply("add", total, other)
    return total


def _chosen(node: Node, reuse: Reuse) -> Node:
    """With few matrices, each vertex multiplies by them all, and an edge picks one result."""
    vector, matrices, position = node.args
    count, inner, outer = matrices.shape
    if node.side == EDGE and 2 * count <= reuse.on(vector.side):
        side_by_side = ir.reshape(ir.transpose(matrices, (1, 0, 2)), (inner, count * outer))
        return ir.take(ir.reshape(ir.product(vector, side_by_side), (count, outer)), position)
    terms = ir.apply("multiply", ir.reshape(vector, (inner, 1)), ir.take(matrices, position))
    return ir.reduce("sum", terms, [0])


def gather_factors(node: Node) -> Node:
    """``a * (b * vector)`` as ``(a * b) * vector``, where `a` and `b` are repeated along it."""
    if node.op != "multiply":
        return node
    for outer, inner in (node.args, node.args[::-1]):
        if inner.op == "multiply" and outer.op == "view" and outer.detail.repeats:
            for other, vector in (inner.args, inner.args[::-1]):
                if other.op == "view" and other.detail == outer.detail:
                    numbers = [ir.reshape(n.args[0], (n.args[0].size,)) for n in (outer, other)]
                    if numbers[0].size == numbers[1].size:
                        factor = ir.view(ir.apply("multiply", *numbers), outer.detail)
                        return ir.apply("multiply", factor, vector)
    return node


def save_multiplications(roots: Sequence[Node], reuse: Reuse) -> list[Node]:
    def change(node: Node) -> Node:
        if node.op == "chosen_product":
            return _chosen(node, reuse)
        if node.side != EDGE:
            return node
        return _pushed(node, reuse) if node.op == "product" else gather_factors(node)

    changed = ir.rebuild(roots, change)
    return [changed[root] for root in roots]
