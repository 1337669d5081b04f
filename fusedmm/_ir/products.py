"""Rewrites that save multiplications. Each changes the rounding, as the manual says."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from . import expression as ir
from .cancellation import Split, terms_size
from .expression import COLUMN, EDGE, ROW, SHARED, Node
from .operations import Op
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
    """Return the one number that a node repeats, if it does."""
    if node.op is Op.VIEW and node.args[0].size == 1 and node.size > 1:
        return ir.reshape(node.args[0], ())
    return None


class _Term(NamedTuple):
    """``factor * (vector @ weights) / divisor``. A reciprocal could overflow, so none is taken."""

    factor: Node
    divisor: Node
    vector: Node
    weights: Node


def _last_axis_starts(node: Node) -> list[int] | None:
    """Return where each part starts, if the node concatenates along its last axis."""
    if node.op is not Op.ASSEMBLE or sum(part.size for part in node.args) != node.size:
        return None
    strides = contiguous(node.shape).strides
    for shape, own_strides, _ in node.detail:
        if shape[:-1] != node.shape[:-1] or own_strides != strided(shape, strides).strides:
            return None
    return [layout.offset for layout in node.detail]


def _of_parts(node: Node) -> Node:
    """Push a view of whole vectors down to the parts that they are joined or added from."""
    (inner,), (shape, strides, offset) = node.args, node.detail
    width = shape[-1]
    is_whole = inner.shape[-1:] == (width,) and strides[-1] == 1
    if not is_whole or any(step % width for step in (*strides[:-1], offset)):
        return node

    def of(part: Node) -> Node:
        part_width = part.shape[-1]
        steps = [step // width * part_width for step in strides[:-1]]
        return ir.view(
            part, strided((*shape[:-1], part_width), (*steps, 1), offset // width * part_width)
        )

    if _last_axis_starts(inner):
        return ir.concatenate([of(part) for part in inner.args], len(shape) - 1)
    if inner.op is Op.PRODUCT:
        return ir.product(of(inner.args[0]), inner.args[1])
    return ir.apply(inner.op, *map(of, inner.args)) if inner.op in (Op.ADD, Op.SUBTRACT) else node


def _is_sum(node: Node) -> bool:
    return node.op in (Op.ADD, Op.SUBTRACT)


def _has_vertex_term(total: Node) -> bool:
    """Return whether taking a sum apart could move anything off the edges."""
    return any(node.side in (ROW, COLUMN) or node.op is Op.PRODUCT for node in ir.in_order([total]))


def _split(term: _Term) -> Iterator[_Term]:
    """Yield terms that add up to this one, by one step of linearity, or none if there is none."""
    factor, divisor, vector, weights = term
    if vector.op is Op.PRODUCT and vector.args[0].shape[-1] <= vector.shape[-1]:
        yield _Term(factor, divisor, vector.args[0], ir.product(vector.args[1], weights))
    elif vector.op in (Op.ADD, Op.SUBTRACT, Op.NEGATIVE):
        *first, last = vector.args
        yield from (term._replace(vector=arg) for arg in first)
        signed = weights if vector.op is Op.ADD else ir.apply(Op.NEGATIVE, weights)
        yield _Term(factor, divisor, last, signed)
    elif vector.op is Op.DIVIDE and ir.is_constant(divisor, 1):
        if number := _number_in(vector.args[1]):
            yield _Term(factor, number, vector.args[0], weights)
    elif vector.op is Op.MULTIPLY:
        for scaled, other in (vector.args, vector.args[::-1]):
            if number := _number_in(other):
                yield _Term(ir.apply(Op.MULTIPLY, factor, number), divisor, scaled, weights)
                return
    elif starts := _last_axis_starts(vector):
        for part, start in zip(vector.args, starts, strict=True):
            rows = ir.section(weights, 0, start, start + part.shape[-1])
            yield _Term(factor, divisor, part, rows)


def _product_size(vector: Node, weights: Node) -> Node:
    """Return what each element of the vector adds to the magnitude of a product's terms."""
    row_sizes = ir.reduce(Op.SUM, ir.apply(Op.ABSOLUTE, weights), [1])
    return ir.apply(Op.MULTIPLY, ir.apply(Op.ABSOLUTE, vector), row_sizes)


def _terms(node: Node, splits_sums: bool) -> tuple[list[_Term], list[Split]] | None:
    """Return terms that add up to a product, and the sums that were taken apart for them."""
    pending = [_Term(ir.constant(1), ir.constant(1), *node.args)]
    splits: list[Split] = []
    merged: dict[tuple[Node, Node, Node], Node] = {}
    for _ in range(4 * _MOST_TERMS):
        if not pending:
            return [_Term(*key, weights) for key, weights in merged.items()], splits
        factor, divisor, vector, weights = term = pending.pop()
        opened = _of_parts(vector) if vector.op is Op.VIEW else vector
        may_split = vector.side == EDGE and (
            not _is_sum(opened) or (splits_sums and _has_vertex_term(opened))
        )
        if may_split and (parts := list(_split(term._replace(vector=opened)))):
            pending += reversed(parts)
            if _is_sum(opened):
                scale = ir.apply(Op.ABSOLUTE, ir.apply(Op.DIVIDE, factor, divisor))
                apart = ir.apply(Op.MULTIPLY, scale, _product_size(terms_size(opened), weights))
                splits.append(Split(apart, _product_size(*node.args)))
        elif (key := (factor, divisor, vector)) in merged:
            merged[key] = ir.apply(Op.ADD, merged[key], weights)
        else:
            merged[key] = weights
    return None


def _pushed(node: Node, reuse: Reuse, splits_sums: bool) -> tuple[Node, list[Split]]:
    """Move a product from the edges to the vertices, if that takes fewer multiplications."""
    if (expanded := _terms(node, splits_sums)) is None:
        return node, []
    terms, splits = expanded
    work = sum(
        term.vector.shape[-1] / (reuse.on(term.vector.side) or 1) + _GATHER_COST
        for term in terms
        if term.vector.side != SHARED
    )
    if work - _GATHER_COST >= node.args[0].shape[-1]:
        return node, []
    by_side: dict[int, Node] = {}
    for term in terms:
        part = ir.apply(Op.MULTIPLY, term.factor, ir.product(term.vector, term.weights))
        part = ir.apply(Op.DIVIDE, part, term.divisor)
        side = ROW if part.side == SHARED else part.side
        by_side[side] = ir.apply(Op.ADD, by_side[side], part) if side in by_side else part
    return functools.reduce(functools.partial(ir.apply, Op.ADD), by_side.values()), splits


def has_few_matrices(chosen: Node, reuse: Reuse) -> bool:
    """Return whether each vertex had best multiply by all of a chosen product's matrices."""
    vector, matrices, _ = chosen.args
    return chosen.side == EDGE and 2 * matrices.shape[0] <= reuse.on(vector.side)


def _chosen(node: Node, reuse: Reuse) -> Node:
    """Rewrite a product by a chosen matrix.

    With few matrices, each vertex multiplies by them all, and an edge picks one result.
    """
    vector, matrices, position = node.args
    count, inner, outer = matrices.shape
    if has_few_matrices(node, reuse):
        side_by_side = ir.reshape(ir.transpose(matrices, (1, 0, 2)), (inner, count * outer))
        return ir.take(ir.reshape(ir.product(vector, side_by_side), (count, outer)), position)
    terms = ir.apply(Op.MULTIPLY, ir.reshape(vector, (inner, 1)), ir.take(matrices, position))
    return ir.reduce(Op.SUM, terms, [0])


def gather_factors(node: Node) -> Node:
    """Rewrite ``a * (b * vector)`` as ``(a * b) * vector``, where `a` and `b` repeat along it."""
    if node.op is not Op.MULTIPLY:
        return node
    for outer, inner in (node.args, node.args[::-1]):
        if inner.op is Op.MULTIPLY and outer.op is Op.VIEW and outer.detail.repeats:
            for other, vector in (inner.args, inner.args[::-1]):
                if other.op is Op.VIEW and other.detail == outer.detail:
                    numbers = [ir.reshape(n.args[0], (n.args[0].size,)) for n in (outer, other)]
                    if numbers[0].size == numbers[1].size:
                        factor = ir.view(ir.apply(Op.MULTIPLY, *numbers), outer.detail)
                        return ir.apply(Op.MULTIPLY, factor, vector)
    return node


class Rewritten(NamedTuple):
    roots: tuple[Node, ...]
    splits: tuple[Split, ...]  # which are right only if `would_cancel` clears them


@functools.lru_cache(maxsize=512)
def save_multiplications(roots: tuple[Node, ...], reuse: Reuse, splits_sums: bool) -> Rewritten:
    """Rewrite the roots to take fewer multiplications. Sums stay whole unless `splits_sums`."""
    splits: list[Split] = []

    def change(node: Node) -> Node:
        if node.op is Op.CHOSEN_PRODUCT:
            return _chosen(node, reuse)
        if node.side != EDGE:
            return node
        if node.op is not Op.PRODUCT:
            return gather_factors(node)
        pushed, own_splits = _pushed(node, reuse, splits_sums)
        splits.extend(own_splits)
        return pushed

    changed = ir.rebuild(roots, change)
    return Rewritten(tuple(changed[root] for root in roots), tuple(splits))
