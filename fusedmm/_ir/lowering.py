"""Lowers scatters and softmaxes to kernels, with as much work as can be moved to the vertices.

`REWRITES` has the ways to lower a scatter, in the order in which they are tried. What none of them
takes is compiled. The result is an expression for one row, whose leaves may be kernels' results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusedmm._core.dtypes import FLOAT32

from . import expression as ir
from .cancellation import Split
from .expression import COLUMN, EDGE, ROW, SHARED, Kind, Node
from .kernels import DEGREES, Detached, Kernel, Number, kernels_in
from .operations import Op
from .patterns import (
    attention_operands,
    by_head,
    dropout_of,
    factors_of,
    flat,
    has_reciprocal,
    product_of,
)
from .products import Reuse, has_few_matrices, save_multiplications
from .program import highest
from .slices import with_early_slices

_ZERO = ir.constant(0)
_LEAST_BLAS_WIDTH = 16
_PER_ROW = (SHARED, ROW)  # the sides of what all the edges of a row have alike


def _has(node: Node, op: Op) -> bool:
    return any(below.op is op for below in ir.in_order([node]))


def _unless_empty(node: Node) -> Node:
    """Return the node, but 0 in a row without edges, where a product with 0 might be NaN."""
    has_edges = ir.spread(ir.apply(Op.LESS, _ZERO, DEGREES), node.shape)
    return ir.apply(Op.WHERE, has_edges, node, _ZERO)


def _is_stored(node: Node) -> bool:
    """Return whether the node follows from stored edge values, by steps no wider than it is."""
    return not _has(node, Op.EDGE_ID) and all(
        below.side == SHARED or (below.side == EDGE and below.size <= node.size)
        for below in ir.in_order([node])
    )


class _Lowering(NamedTuple):
    reuse: Reuse
    splits_sums: bool
    splits: list[Split]  # the sums that have been taken apart
    uses_blas: bool  # for the wide products on edges

    def scatter(self, message: Node, how: str) -> Node:
        """Lower the reduction of a message over each row's edges."""
        for rewrite in REWRITES[how]:
            if (result := rewrite(self, message, how)) is not None:
                return result
        return self.function(how, message)

    def per_edge(self, message: Node) -> Node:
        """Lower a message that is stored for each edge."""
        inner = ir.without_reshape(message)
        if inner.op is Op.SOFTMAX:
            return ir.reshape(self.softmax(inner.args[0]), message.shape)
        return self.function("edges", message)

    def softmax(self, score: Node) -> Node:
        """Lower a softmax whose weights are stored for each edge."""
        scores = flat(score) if _is_stored(score) else self.function("edges", flat(score))
        weights = Kernel("edge_softmax", "edges", (scores,)).result((score.size,))
        return ir.reshape(weights, score.shape)

    def _is_left_to_blas(self, node: Node) -> bool:
        is_on_edges = node.op is Op.PRODUCT and node.side == EDGE
        return self.uses_blas and is_on_edges and min(node.args[1].shape) >= _LEAST_BLAS_WIDTH

    def _is_dense_layer(self, node: Node) -> bool:
        """Return whether the node is a stored value, or BLAS's product of one with a bias."""
        inner = ir.without_reshape(node)
        if inner.op is Op.ADD and inner.args[1].side == SHARED:
            return self._is_left_to_blas(inner.args[0])
        return self._is_left_to_blas(inner) or (inner.op is Op.INPUT and inner.side == EDGE)

    def _with_stored_operands(self, node: Node) -> Node:
        if node.op is Op.SOFTMAX:
            return self.softmax(node.args[0])
        if self._is_left_to_blas(node):
            return ir.product(self.function("edges", node.args[0]), node.args[1])
        return node

    def function(self, how: str, *roots: Node) -> Node:
        """Return a compiled kernel's result. Products on vertices are left to BLAS."""
        changed = ir.rebuild(roots, self._with_stored_operands)
        roots = tuple(changed[root] for root in roots)
        if how == "edges" and self.uses_blas and self._is_dense_layer(roots[0]):
            return roots[0]

        def is_hoisted(node: Node) -> bool:
            is_spread = node.op is Op.VIEW and node.detail.repeats
            is_reused = node.kind is Kind.REAL and self.reuse.on(node.side)
            if not is_reused or is_spread:
                return self._is_left_to_blas(node)
            # The gradient of a slice would be padded with zeros on every edge.
            is_slice = node.op is Op.VIEW and _LEAST_BLAS_WIDTH <= node.size < node.args[0].size
            return is_slice or _has(node, Op.PRODUCT)

        hoisted = highest(roots, (), is_hoisted)
        operands = [n for n in ir.in_order(roots, hoisted) if n.op is Op.INPUT or n in hoisted]
        return Kernel("function", how, tuple(operands), roots).result(roots[-1].shape)


# Each rewrite returns the lowered scatter of a message, or None if it does not apply.


def _reshaped(lowering: _Lowering, message: Node, how: str) -> Node | None:
    """Rewrite ``scatter(reshape(m))`` as ``reshape(scatter(m))``."""
    inner = ir.without_reshape(message)
    return None if inner is message else ir.reshape(lowering.scatter(inner, how), message.shape)


def _alike_on_a_row(lowering: _Lowering, message: Node, how: str) -> Node | None:
    """Rewrite ``sum(x_i)`` as ``degree * x_i``."""
    if message.side not in _PER_ROW:
        return None
    total = ir.apply(Op.MULTIPLY, ir.spread(DEGREES, message.shape), message)
    return _unless_empty(total) if message.side == ROW else total


def _product_last(lowering: _Lowering, message: Node, how: str) -> Node | None:
    """Rewrite ``sum(m @ W)`` as ``sum(m) @ W``."""
    if message.op is not Op.PRODUCT or not (lowering.reuse.rows or message.side == COLUMN):
        return None
    return ir.product(lowering.scatter(message.args[0], how), message.args[1])


def _ends_in_product(node: Node) -> bool:
    if node.op in (Op.ADD, Op.VIEW):
        return any(map(_ends_in_product, node.args))
    return node.op is Op.PRODUCT


def _term_by_term(lowering: _Lowering, message: Node, how: str) -> Node | None:
    """Rewrite ``sum(m + x_i)`` as ``sum(m) + sum(x_i)``, unless the terms cancel."""
    if message.op is not Op.ADD or not any(term.side in _PER_ROW for term in message.args):
        return None
    if not any(map(_ends_in_product, message.args)):  # which would have rounded a term already
        if not lowering.splits_sums:
            return None
        lowering.splits.append(Split.of(message))
    return ir.apply(Op.ADD, *(lowering.scatter(term, how) for term in message.args))


def _divisor_last(lowering: _Lowering, message: Node, how: str) -> Node | None:
    """Rewrite ``sum(m / x_i)`` as ``sum(m) / x_i``. A divisor with a reciprocal is a factor."""
    if message.op is not Op.DIVIDE:
        return None
    dividend, divisor = message.args
    if divisor.side not in _PER_ROW or has_reciprocal(divisor):
        return None
    return _unless_empty(ir.apply(Op.DIVIDE, lowering.scatter(dividend, how), divisor))


def _attention(lowering: _Lowering, factors: list[Node]) -> Node | None:
    """Lower ``sum(softmax(s) * dropout * v)`` to one kernel, prebuilt for the usual scores."""
    bases = list(map(by_head, factors))
    softmaxes = [(k, b.args[0]) for k, b in enumerate(bases) if b and b.op is Op.SOFTMAX]
    if len(softmaxes) != 1:
        return None
    ((place, score),) = softmaxes
    shape = score.size, factors[0].size // score.size
    others = [k for k in range(len(factors)) if k != place]
    values = {k: ir.reshape(factors[k], shape) for k in others}
    masks = {k: b for k in others if (b := bases[k]) and b.size == score.size}
    dropouts = {k: dropout for k, mask in masks.items() if (dropout := dropout_of(mask))}
    features = [value for k, value in values.items() if k not in dropouts]
    is_plain = features and len(dropouts) <= 1 and all(v.side == COLUMN for v in features)
    if is_plain and (scoring := attention_operands(score)):
        seed, probability = next(iter(dropouts.values()), (None, None))
        operands = *scoring, product_of(features, shape), seed, probability
        return Kernel("attention", "softmax", operands).result(shape)
    return lowering.function("softmax", flat(score), product_of(list(values.values()), shape))


def _weighted_sum(lowering: _Lowering, factors: list[Node]) -> Node | None:
    """Lower ``sum(w * x_j)`` to spmm, if `w` is a stored number for each edge and head."""
    size = factors[0].size
    columns = [factor for factor in factors if factor.side == COLUMN]
    bases = [by_head(factor) for factor in factors if factor.side != COLUMN]
    weights = [flat(base) for base in bases if base and _is_stored(base)]
    heads = max((weight.size for weight in weights), default=1)
    if not columns or len(weights) < len(bases) or heads == size > 1:
        return None
    if any(weight.size not in (1, heads) for weight in weights):
        return None
    shape = (size,) if heads == 1 else (heads, size // heads)
    features = product_of([ir.reshape(factor, shape) for factor in columns], shape)
    values = ir.reshape(product_of(weights, (heads,)), shape[:-1]) if weights else None
    return Kernel("spmm", "sum", (features, values)).result(shape)


_Factored = Callable[[_Lowering, list[Node]], Node | None]
Rewrite = Callable[[_Lowering, Node, str], Node | None]


def _with_factors_last(rewrite: _Factored) -> Rewrite:
    """Return a rewrite of the factors that differ along a row. The others move out of the sum."""

    def factored(lowering: _Lowering, message: Node, how: str) -> Node | None:
        factors = factors_of(message)
        outer = [factor for factor in factors if factor.side in _PER_ROW]
        inner = [factor for factor in factors if factor.side not in _PER_ROW]
        if (result := rewrite(lowering, inner)) is None:
            return None
        total = product_of([ir.reshape(result, message.shape), *outer], message.shape)
        return _unless_empty(total) if any(factor.side == ROW for factor in outer) else total

    return factored


def _extreme_of_columns(lowering: _Lowering, message: Node, how: str) -> Node | None:
    """Lower ``max(x_j)`` or ``min(x_j)`` to spmm."""
    if message.side != COLUMN:
        return None
    result = Kernel("spmm", how, (flat(message), None)).result((message.size,))
    return ir.reshape(result, message.shape)


def _is_shifted_column(node: Node) -> bool:
    if node.op is not Op.ADD:
        return False
    shift, shifted = sorted(node.args, key=lambda term: term.side)
    return shift.side in _PER_ROW and (shifted.side == COLUMN or _is_shifted_column(shifted))


def _shift_last(lowering: _Lowering, message: Node, how: str) -> Node | None:
    """Rewrite ``max(x_j + y_i)`` as ``max(x_j) + y_i``.

    It is exact, as rounding keeps the order.
    """
    if not _is_shifted_column(message):
        return None
    shift, shifted = sorted(message.args, key=lambda term: term.side)
    return ir.apply(Op.ADD, lowering.scatter(shifted, how), _unless_empty(shift))


REWRITES: dict[str, tuple[Rewrite, ...]] = {
    "sum": (
        _alike_on_a_row,
        _reshaped,
        _product_last,
        _term_by_term,
        _divisor_last,
        _with_factors_last(_attention),
        _with_factors_last(_weighted_sum),
    ),
    "max": (_reshaped, _extreme_of_columns, _shift_last),
    "min": (_reshaped, _extreme_of_columns, _shift_last),
}


def _with_detached_leaves(root: Node) -> Node:
    """Move each `detach` down to the leaves, which are all that a kernel has gradients for."""

    def detached(node: Node) -> Node:
        if node.op is not Op.INPUT or node.kind is not Kind.REAL:
            return node
        if isinstance(node.detail.name, Number | Detached):
            return node
        return ir.leaf(Detached(node), FLOAT32, node.shape, node.kind, node.side)

    def change(node: Node) -> Node:
        return ir.rebuild(node.args, detached)[node.args[0]] if node.op is Op.DETACH else node

    return ir.rebuild([root], change)[root]


def _typed_sum(message: Node, reuse: Reuse, uses_blas: bool) -> Node | None:
    """Rewrite ``sum(w * (v @ W[type]))``, so that a row multiplies once for each of its types."""
    if (inner := ir.without_reshape(message)).op is Op.ADD:
        typed = [_typed_sum(term, reuse, uses_blas) for term in inner.args]
        terms = (
            own or ir.scatter(term, "sum") for own, term in zip(typed, inner.args, strict=True)
        )
        return ir.reshape(ir.apply(Op.ADD, *terms), message.shape) if any(typed) else None
    factors = factors_of(flat(message))
    products = [f for f in factors if ir.without_reshape(f).op is Op.CHOSEN_PRODUCT]
    if len(products) != 1 or _has(message, Op.SOFTMAX) or _has(message, Op.SCATTER):
        return None
    product, others = ir.without_reshape(products[0]), [f for f in factors if f is not products[0]]
    (vector, matrices, position), numbers = product.args, list(map(by_head, others))
    types = position.args[0] if position.op is Op.INDEX else position
    if types.side != EDGE or not _is_stored(types) or _has(types, Op.INDEX):
        return None
    if min(matrices.shape[1:]) < _LEAST_BLAS_WIDTH or has_few_matrices(product, reuse):
        return None
    weights = [ir.spread(ir.reshape(n, ()), vector.shape) for n in numbers if n and n.size == 1]
    if len(weights) < len(others):
        return None
    summed = ir.scatter(product_of([*weights, vector], vector.shape), "sum")
    # Its sums stay whole, since the test for cancellation does not follow the pairs.
    on_pairs = lowered(summed, reuse._replace(rows=0), False, uses_blas).root
    kernel = Kernel("typed", "sum", (types, matrices, on_pairs))
    return ir.reshape(kernel.result(product.shape), message.shape)


def multiplications_in(roots: Sequence[Node], sides: Sequence[int] = (EDGE,)) -> int:
    """Return the multiplications for each edge in the matrix products on those sides."""
    return sum(
        ir.cost(node) if node.op is Op.PRODUCT else math.prod(node.args[1].shape[1:])
        for node in ir.in_order(roots)
        if node.side in sides and node.op in (Op.PRODUCT, Op.CHOSEN_PRODUCT)
    )


class Lowered(NamedTuple):
    root: Node
    is_compiled: bool
    uses_blas: bool  # for products on edges, whose operands and results are stored
    multiplications: int  # in the other dense products, for each edge
    splits: tuple[Split, ...]  # which are right only if `would_cancel` clears them


@functools.lru_cache(maxsize=512)
def lowered(root: Node, reuse: Reuse, splits_sums: bool, uses_blas: bool = False) -> Lowered:
    """Lower a scatter, or else a message that is to be stored for each edge."""
    plain = with_early_slices(_with_detached_leaves(root))
    if plain.op is Op.SCATTER and plain.detail == "sum":  # before its products are spelled out
        plain = _typed_sum(plain.args[0], reuse, uses_blas) or plain
    (node,), splits = save_multiplications((plain,), reuse, splits_sums)
    lowering = _Lowering(reuse, splits_sums, list(splits), uses_blas)

    def change(part: Node) -> Node:
        return lowering.scatter(part.args[0], part.detail) if part.op is Op.SCATTER else part

    node = ir.rebuild([node], change)[node]
    if root.op is not Op.SCATTER:
        node = lowering.per_edge(node)
    functions = [kernel for kernel in kernels_in(node) if kernel.kind == "function"]
    work = sum(multiplications_in(kernel.roots) for kernel in functions)
    return Lowered(node, bool(functions), uses_blas, work, tuple(lowering.splits))
