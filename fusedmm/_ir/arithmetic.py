"""NumPy's element-wise functions and matrix products on nodes, with NumPy's promotions."""

import functools

import numpy as np

from . import expression as ir
from .expression import SHARED, Kind, Node
from .operations import Op
from .unsupported import untraceable

_REAL_ONLY = {"divide", "sqrt", "exp", "log", "log1p", "tanh", "sin", "cos", "expit", "erf"}
_ANY_NUMBER = {
    "add",
    "subtract",
    "multiply",
    "negative",
    "absolute",
    "sign",
    "maximum",
    "minimum",
    "floor_divide",
    "remainder",
    "less",
    "less_equal",
    "equal",
    "not_equal",
}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_ON_BOOLS = {
    "add": "logical_or",
    "maximum": "logical_or",
    "bitwise_or": "logical_or",
    "multiply": "logical_and",
    "minimum": "logical_and",
    "bitwise_and": "logical_and",
    "not_equal": "logical_xor",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
_LOGICAL = {"logical_and", "logical_or", "logical_xor", "logical_not"}
_OTHERS = {"positive", "square", "reciprocal", "fabs", "power", "matmul", "where"}

UFUNCS = frozenset({*_REAL_ONLY, *_ANY_NUMBER, *_MIRRORED, *_ON_BOOLS, *_LOGICAL, *_OTHERS})


def as_real(node: Node) -> Node:
    """Convert a node to real values.

    A count of comparisons is rebuilt in floating point, where it is exact and can run in vectors.
    """
    if node.kind is not Kind.INTEGER or node.side == SHARED:
        return ir.cast(node, Kind.REAL)
    below = ir.in_order([node], {n for n in ir.in_order([node]) if n.kind is not Kind.INTEGER})
    counts = [n for n in below if n.kind is Kind.INTEGER and n.side != SHARED]
    if any(
        n.op not in (Op.CAST, Op.VIEW, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.SUM) for n in counts
    ):
        return ir.cast(node, Kind.REAL)
    real = {n: ir.cast(n, Kind.REAL) for n in below}
    for n in counts:
        args = [real[arg] for arg in n.args]
        if n.op is Op.VIEW:
            real[n] = ir.view(args[0], n.detail)
        elif n.op is Op.SUM:
            real[n] = ir.reduce(Op.SUM, args[0], n.detail)
        elif n.op is not Op.CAST:
            real[n] = ir.apply(n.op, *args)
    return real[node]


def promoted(*nodes: Node, least: Kind = Kind.BOOL) -> list[Node]:
    """Convert the nodes to their common kind, which is at least `least`."""
    kind = max(least, *(node.kind for node in nodes))
    return [as_real(node) if kind is Kind.REAL else ir.cast(node, kind) for node in nodes]


def _logical(name: str, *args: Node) -> Node:
    tests = [ir.cast(arg, Kind.BOOL) for arg in args]
    if name != "logical_xor":
        return ir.apply(Op(name), *tests)
    return _where(tests[0], ir.apply(Op.LOGICAL_NOT, tests[1]), tests[1])


def _where(condition: Node, *choices: Node) -> Node:
    test, (first, second) = ir.cast(condition, Kind.BOOL), promoted(*choices)
    if first.kind is not Kind.BOOL:
        return ir.apply(Op.WHERE, test, first, second)
    otherwise = ir.apply(Op.LOGICAL_AND, ir.apply(Op.LOGICAL_NOT, test), second)
    return ir.apply(Op.LOGICAL_OR, ir.apply(Op.LOGICAL_AND, test, first), otherwise)


@functools.lru_cache(maxsize=4096)
def ufunc(name: str, *args: Node) -> Node:
    """Apply the NumPy ufunc of this name to nodes, with NumPy's broadcasting and promotion."""
    if name == "matmul":
        return matmul(*args)
    try:
        np.broadcast_shapes(*(arg.shape for arg in args))
    except ValueError:
        shapes = " and ".join(str(arg.shape) for arg in args)
        raise ValueError(f"fn applies {name} to shapes {shapes}, which do not broadcast") from None
    if name in _ON_BOOLS and all(arg.kind is Kind.BOOL for arg in args):
        name = _ON_BOOLS[name]
    if name in _LOGICAL:
        return _logical(name, *args)
    if name in _MIRRORED:
        name, args = _MIRRORED[name], args[::-1]
    if name in _ANY_NUMBER:
        return ir.apply(Op(name), *promoted(*args, least=Kind.INTEGER))
    if name in _REAL_ONLY or name == "power":
        return ir.apply(Op(name), *map(as_real, args))
    if name == "where":
        return _where(*args)
    if name == "positive":
        return args[0]
    if name == "square":
        return ufunc("multiply", *args, *args)
    if name == "fabs":
        return ir.apply(Op.ABSOLUTE, as_real(args[0]))
    if name == "reciprocal" and args[0].kind is Kind.REAL:
        return ir.apply(Op.DIVIDE, ir.constant(1), *args)
    raise untraceable(
        f"applies {name} to {args[0].kind.name.lower()} values",
        "use &, |, ^ and ~ on comparisons only, and 1 / x for a reciprocal",
    )


def has_short_form(exponent: float) -> bool:
    """Return whether `fixed_power` can raise to this exponent."""
    return abs(exponent) == 0.5 or exponent in range(-8, 9)


@functools.lru_cache(maxsize=256, typed=True)
def fixed_power(base: Node, exponent: float) -> Node:
    """Raise to an exponent that `has_short_form`, by multiplications or a square root."""
    is_whole = isinstance(exponent, int) and exponent >= 0
    (base,) = promoted(base, least=Kind.INTEGER if is_whole else Kind.REAL)
    if exponent < 0:
        return fixed_power(ir.apply(Op.DIVIDE, ir.constant(1), base), -exponent)
    if exponent == 0.5:
        return ir.apply(Op.SQRT, base)
    if exponent == 0:
        return ir.constant(1, base.shape, base.kind)
    half = fixed_power(base, int(exponent) // 2)
    square = ir.apply(Op.MULTIPLY, half, half)
    return ir.apply(Op.MULTIPLY, square, base) if exponent % 2 else square


def _is_shared_matrix(node: Node) -> bool:
    return node.side == SHARED and len(node.shape) <= 2 and node.kind is Kind.REAL


def _is_chosen_matrix(node: Node) -> bool:
    return node.op is Op.TAKE and len(node.shape) == 2 and node.args[0].side == SHARED


def _is_one_vector(node: Node) -> bool:
    return node.side != SHARED and node.size == node.shape[-1] and node.kind is Kind.REAL


def swap_last_axes(node: Node) -> Node:
    rank = len(node.shape)
    return node if rank < 2 else ir.transpose(node, (*range(rank - 2), rank - 1, rank - 2))


def matmul(left: Node, right: Node) -> Node:
    """Return ``left @ right``, as a product node where one side is a shared matrix."""
    mismatch = ValueError(f"fn multiplies shapes {left.shape} @ {right.shape}, which do not match")
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-2:][0]:
        raise mismatch
    left, right = promoted(left, right, least=Kind.INTEGER)
    if _is_shared_matrix(right):
        if len(right.shape) == 2:
            return ir.product(left, right)
        return ir.reshape(ir.product(left, ir.reshape(right, (right.size, 1))), left.shape[:-1])
    if _is_shared_matrix(left):
        flipped = matmul(swap_last_axes(right), swap_last_axes(left))
        return swap_last_axes(flipped) if min(len(left.shape), len(right.shape)) > 1 else flipped
    if _is_one_vector(left) and _is_chosen_matrix(right):
        chosen = ir.chosen_product(ir.reshape(left, (left.size,)), *right.args)
        return ir.reshape(chosen, (*left.shape[:-1], chosen.size))
    if _is_chosen_matrix(left) and len(right.shape) <= 2 and _is_one_vector(swap_last_axes(right)):
        matrices, position = swap_last_axes(left.args[0]), left.args[1]
        chosen = ir.chosen_product(ir.reshape(right, (right.size,)), matrices, position)
        return ir.reshape(chosen, (chosen.size, *right.shape[1:]))
    if len(right.shape) > 1:
        if len(left.shape) > 1:
            right = ir.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
        left, from_end = ir.reshape(left, (*left.shape, 1)), 2
    else:
        from_end = 1
    try:
        terms = ir.apply(Op.MULTIPLY, left, right)
    except ValueError:
        raise mismatch from None
    return ir.reduce(Op.SUM, terms, [len(terms.shape) - from_end])
