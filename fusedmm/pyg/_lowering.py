"""Rewrites the aggregation of a message as work on vertices around as few kernels as will do.

The result is an expression for one row. A leaf whose name is a `Kernel` stands for its result.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedmm._core.dtypes import FLOAT32
from fusedmm._ir import expression as ir
from fusedmm._ir.cancellation import Split
from fusedmm._ir.expression import COLUMN, EDGE, ROW, SHARED, Kind, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.products import Reuse, save_multiplications
from fusedmm._ir.program import highest
from fusedmm._ir.views import Shape
from fusedmm.torch._interpreter import places_of

DEGREES = ir.leaf("degrees", FLOAT32, (), Kind.REAL, ROW)
_ONE, _ZERO = ir.constant(1), ir.constant(0)
_add, _multiply = (functools.partial(ir.apply, op) for op in (Op.ADD, Op.MULTIPLY))


class Kernel(NamedTuple):
    """`kind` is "spmm", "attention", "edge_softmax" or, for one that is compiled, "function"."""

    kind: str
    how: str
    operands: tuple[Node | None, ...]
    roots: tuple[Node, ...] = ()  # of a function, in terms of its operands


class Number(NamedTuple):
    """The name of a leaf that is a Python number."""

    place: int
    is_moderate: bool  # so that its reciprocal neither overflows nor loses digits


class Detached(NamedTuple):
    """The name of a leaf that has another's values, but no gradient."""

    leaf: Node


def _result(kernel: Kernel, shape: Shape) -> Node:
    return ir.leaf(kernel, FLOAT32, shape, Kind.REAL, EDGE if kernel.how == "edges" else ROW)


def _has(node: Node, op: Op) -> bool:
    return any(each.op == op for each in ir.in_order([node]))


def _flat(node: Node) -> Node:
    return ir.reshape(node, (node.size,))


def _product_of(factors: Sequence[Node], shape: Shape) -> Node:
    return functools.reduce(_multiply, factors, ir.constant(1, shape))


def _unless_empty(node: Node) -> Node:
    """0 in a row without edges, where a product with 0 might be NaN."""
    has_edges = ir.spread(ir.apply(Op.LESS, _ZERO, DEGREES), node.shape)
    return ir.apply(Op.WHERE, has_edges, node, _ZERO)


def _has_reciprocal(node: Node) -> bool:
    """Return whether dividing by the node is known to be multiplying by its reciprocal."""
    number = _number(node)
    if number.op is Op.INPUT:
        return isinstance(number.detail.name, Number) and number.detail.name.is_moderate
    return number.op is Op.CONSTANT and number.detail != 0


def _factors(node: Node) -> list[Node]:
    """Nodes of its shape whose product it is."""
    if node.side != EDGE:
        return [node]
    if node.op is Op.MULTIPLY:
        return [*_factors(node.args[0]), *_factors(node.args[1])]
    if node.op is Op.DIVIDE and _has_reciprocal(node.args[1]):
        return [*_factors(node.args[0]), ir.apply(Op.DIVIDE, _ONE, node.args[1])]
    if node.op is Op.VIEW:
        return [ir.view(factor, node.detail) for factor in _factors(node.args[0])]
    return [node]


def _by_head(factor: Node) -> Node | None:
    """The node whose elements each cover one of the equal parts of the factor, in order."""
    if factor.op is not Op.VIEW:
        return factor
    (base,) = factor.args
    run, rest = divmod(factor.size, base.size)
    is_spread = not rest and np.array_equal(places_of(factor.detail), np.arange(factor.size) // run)
    return base if is_spread else None


def _dropout_of(node: Node) -> tuple[Node, Node] | None:
    """The seed and the probability, if the node is the factor that dropout multiplies by."""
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
    """The row's term, the column's and the slope of ``leaky_relu(row + column)``."""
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


def _attention_operands(score: Node) -> tuple[Node | None, ...] | None:
    """Q, K, att and the slope, if a prebuilt kernel computes the score."""
    heads = score.size
    if terms := _leaky_terms(ir.without_reshape(score)):
        return _flat(terms[0]), _flat(terms[1]), None, terms[2]
    factors = _factors(_flat(score))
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
    parts = _factors(ir.reshape(summed, shape))
    sides = [[part for part in parts if part.side == side] for side in range(4)]
    if sides[ROW] and sides[COLUMN] and not sides[EDGE]:
        queries = _product_of([*sides[ROW], *sides[SHARED], *scales], shape)
        return queries, _product_of(sides[COLUMN], shape), None, None
    is_weighed = len(parts) == 2 and sides[SHARED] and sides[EDGE] and not scales
    if is_weighed and (terms := _leaky_terms(ir.without_reshape(sides[EDGE][0]))):
        queries, keys = (ir.reshape(term, shape) for term in terms[:2])
        return queries, keys, sides[SHARED][0], terms[2]
    return None


class _Lowering(NamedTuple):
    reuse: Reuse
    splits_sums: bool
    splits: list[Split]  # the sums that have been taken apart

    def function(self, how: str, *roots: Node) -> Node:
        """A compiled kernel. Dense products on vertices are left to PyTorch, which has BLAS."""

        def weighed(node: Node) -> Node:
            return self.weights(node.args[0]) if node.op is Op.SOFTMAX else node

        changed = ir.rebuild(roots, weighed)
        roots = tuple(changed[root] for root in roots)

        def is_hoisted(node: Node) -> bool:
            is_spread = node.op is Op.VIEW and node.detail.repeats
            return bool(self.reuse.on(node.side)) and not is_spread and _has(node, Op.PRODUCT)

        hoisted = highest(roots, (), lambda node: node.kind is Kind.REAL and is_hoisted(node))
        operands = [n for n in ir.in_order(roots, hoisted) if n.op is Op.INPUT or n in hoisted]
        return _result(Kernel("function", how, tuple(operands), roots), roots[-1].shape)

    def weights(self, score: Node) -> Node:
        """The softmax for each edge, which is stored."""
        scores = _flat(score) if _is_stored(score) else self.function("edges", _flat(score))
        return ir.reshape(
            _result(Kernel("edge_softmax", "edges", (scores,)), (score.size,)), score.shape
        )

    def total(self, node: Node) -> Node:
        """Whatever is linear moves out of the sum."""
        if node.side in (SHARED, ROW):
            total = _multiply(ir.spread(DEGREES, node.shape), node)
            return _unless_empty(total) if node.side else total
        if ir.without_reshape(node) is not node:
            return ir.reshape(self.total(ir.without_reshape(node)), node.shape)
        if node.op is Op.PRODUCT and (self.reuse.rows or node.side == COLUMN):
            return ir.product(self.total(node.args[0]), node.args[1])
        if node.op is Op.ADD and any(arg.side in (SHARED, ROW) for arg in node.args):
            # A product has rounded its term already, in PyG's code too.
            is_rounded = any(map(_ends_in_product, node.args))
            if is_rounded or self.splits_sums:
                self.splits.extend([] if is_rounded else [Split.of(node)])
                return _add(*map(self.total, node.args))
        is_by_row = node.op is Op.DIVIDE and node.args[1].side in (SHARED, ROW)
        if is_by_row and not _has_reciprocal(node.args[1]):
            return _unless_empty(ir.apply(Op.DIVIDE, self.total(node.args[0]), node.args[1]))
        factors = _factors(node)
        outer = [factor for factor in factors if factor.side in (SHARED, ROW)]
        inner = [factor for factor in factors if factor.side not in (SHARED, ROW)]
        found = self._attended(inner) or _weighted_sum(inner)
        if found is None:
            return self.function("sum", node)
        total = _product_of([ir.reshape(found, node.shape), *outer], node.shape)
        return _unless_empty(total) if any(factor.side for factor in outer) else total

    def _attended(self, factors: list[Node]) -> Node | None:
        bases = list(map(_by_head, factors))
        softmaxes = [k for k, base in enumerate(bases) if base and base.op is Op.SOFTMAX]
        if len(softmaxes) != 1:
            return None
        score = bases.pop(softmaxes[0]).args[0]  # type: ignore[union-attr]
        shape = score.size, factors[0].size // score.size
        values = [ir.reshape(f, shape) for k, f in enumerate(factors) if k != softmaxes[0]]
        drops = [_dropout_of(base) if base and base.size == score.size else None for base in bases]
        kept = [value for value, drop in zip(values, drops, strict=True) if not drop]
        is_plain = kept and len(values) - len(kept) <= 1 and all(v.side == COLUMN for v in kept)
        if is_plain and (scoring := _attention_operands(score)):
            operands = *scoring, _product_of(kept, shape), *next(filter(None, drops), (None, None))
            return _result(Kernel("attention", "softmax", operands), shape)
        return self.function("softmax", _flat(score), _product_of(values, shape))

    def extreme(self, node: Node, how: str) -> Node:
        if ir.without_reshape(node) is not node:
            return ir.reshape(self.extreme(ir.without_reshape(node), how), node.shape)
        if node.side == COLUMN:
            kernel = Kernel("spmm", how, (_flat(node), None))
            return ir.reshape(_result(kernel, (node.size,)), node.shape)
        if _is_shifted_column(node):  # rounding keeps the order, so this is exact
            shift, shifted = sorted(node.args, key=lambda term: term.side)
            return _add(self.extreme(shifted, how), _unless_empty(shift))
        return self.function(how, node)


def _is_shifted_column(node: Node) -> bool:
    """Return whether the node adds terms that a row's edges share to a term of the column."""
    if node.op is not Op.ADD:
        return False
    shift, shifted = sorted(node.args, key=lambda term: term.side)
    return shift.side in (SHARED, ROW) and (shifted.side == COLUMN or _is_shifted_column(shifted))


def _ends_in_product(node: Node) -> bool:
    if node.op in (Op.ADD, Op.VIEW):
        return any(map(_ends_in_product, node.args))
    return node.op is Op.PRODUCT


def _is_stored(node: Node) -> bool:
    """Does it follow from stored edge values, by steps that are no wider than it is?"""
    return all(
        each.side == SHARED or (each.side == EDGE and each.size <= node.size)
        for each in ir.in_order([node])
    ) and not _has(node, Op.EDGE_ID)


def _weighted_sum(factors: list[Node]) -> Node | None:
    """By spmm, if all but the column's factors are a stored number for each edge and head."""
    size = factors[0].size
    columns = [factor for factor in factors if factor.side == COLUMN]
    bases = [_by_head(factor) for factor in factors if factor.side != COLUMN]
    weights = [_flat(base) for base in bases if base and _is_stored(base)]
    heads = max((weight.size for weight in weights), default=1)
    if not columns or len(weights) < len(bases) or heads == size > 1:
        return None
    if any(weight.size not in (1, heads) for weight in weights):
        return None
    shape = (size,) if heads == 1 else (heads, size // heads)
    features = _product_of([ir.reshape(factor, shape) for factor in columns], shape)
    values = ir.reshape(_product_of(weights, (heads,)), shape[:-1]) if weights else None
    return _result(Kernel("spmm", "sum", (features, values)), shape)


def _without_marks(root: Node) -> Node:
    def detached(node: Node) -> Node:
        if node.op is not Op.INPUT or node.kind is not Kind.REAL:
            return node
        if isinstance(node.detail.name, Number | Detached):
            return node
        return ir.leaf(Detached(node), FLOAT32, node.shape, node.kind, node.side)

    def change(node: Node) -> Node:
        return ir.rebuild(node.args, detached)[node.args[0]] if node.op is Op.DETACH else node

    return ir.rebuild([root], change)[root]


class Lowered(NamedTuple):
    root: Node
    is_compiled: bool
    multiplications: int  # in dense products, for each edge
    splits: tuple[Split, ...]  # which are right only if `would_cancel` clears them


@functools.lru_cache(maxsize=1024)
def leaves_of(node: Node) -> tuple[Node, ...]:
    return tuple(each for each in ir.in_order([node]) if each.op is Op.INPUT)


def _kernels_in(node: Node) -> list[Kernel]:
    names: list[Any] = [leaf.detail.name for leaf in leaves_of(node)]
    own = [name for name in names if isinstance(name, Kernel)]
    return own + [k for kernel in own for x in kernel.operands if x for k in _kernels_in(x)]


def multiplications_in(roots: Sequence[Node], sides: Sequence[int] = (EDGE,)) -> int:
    """For each edge, in matrix products. One whose matrix differs by edge is a sum of products."""
    return sum(
        ir.cost(node) if node.op is Op.PRODUCT else math.prod(node.args[1].shape[1:])
        for node in ir.in_order(roots)
        if node.side in sides and node.op in (Op.PRODUCT, Op.CHOSEN_PRODUCT)
    )


@functools.lru_cache(maxsize=512)
def lowered(message: Node, how: str, reuse: Reuse, splits_sums: bool) -> Lowered:
    """`how` is "sum", "max", "min", or "edges" for the message itself."""
    (node,), splits = save_multiplications((_without_marks(message),), reuse, splits_sums)
    lowering = _Lowering(reuse, splits_sums, list(splits))
    if how == "edges":
        is_weights = ir.without_reshape(node).op is Op.SOFTMAX
        root = (
            lowering.weights(ir.without_reshape(node).args[0])
            if is_weights
            else lowering.function(how, node)
        )
        root = ir.reshape(root, node.shape)
    else:
        root = lowering.total(node) if how == "sum" else lowering.extreme(node, how)
    functions = [kernel for kernel in _kernels_in(root) if kernel.kind == "function"]
    work = sum(multiplications_in(kernel.roots) for kernel in functions)
    return Lowered(root, bool(functions), work, tuple(lowering.splits))
