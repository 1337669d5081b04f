"""NumPy's functions, other than the element-wise ones, on nodes.

A handler takes the function that turns any value into a node, then NumPy's own arguments.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import name_of

from . import expression as ir
from .arithmetic import as_real, matmul, promoted, ufunc
from .expression import Kind, Node
from .operations import Op
from .unsupported import Unsupported, untraceable
from .views import Shape

Lift = Callable[[object], Node]

_INSTEAD = {
    "einsum": "use @, or multiply with broadcasting and sum over an axis",
    "tensordot": "use @, or multiply with broadcasting and sum over an axis",
    "var": "write ((x - x.mean()) ** 2).mean()",
    "std": "write np.sqrt(((x - x.mean()) ** 2).mean())",
    "log2": "write np.log(x) / np.log(2)",
    "log10": "write np.log(x) / np.log(10)",
    "expm1": "write np.exp(x) - 1",
    "logaddexp": "write np.maximum(a, b) + np.log1p(np.exp(-abs(a - b)))",
    "isnan": "write x != x",
    "item": "use the value as it is",
    "add.reduce": "use np.sum",
    "maximum.reduce": "use np.max",
}


def unsupported(name: str) -> Unsupported:
    """Return the error for a function that cannot be traced, with what to write instead."""
    instead = _INSTEAD.get(name, "apply it to the operand before the call, or write it")
    if name not in _INSTEAD:
        instead += " with arithmetic, np.where, np.sum, @ and the others that the manual lists"
    return untraceable(f"uses {name}", instead)


def _integers(value: Any) -> Shape:
    return tuple(map(operator.index, value if isinstance(value, Sequence) else [value]))


def _axes(axis: Any, rank: int) -> Shape:
    axes = tuple(range(rank)) if axis is None else _integers(axis)
    if any(not -rank <= one < rank for one in axes) or len({k % rank for k in axes}) < len(axes):
        raise ValueError(f"fn gives axis {axis} for an array of {rank} dimensions")
    return tuple(one % rank for one in axes)


def convert(node: Node, source: DType, target: DType) -> Node:
    """Convert values of the dtype `source`. An expression can neither round nor wrap around."""
    if target.kind == "b":
        return ir.cast(node, Kind.BOOL)
    is_same = name_of(source) == name_of(target)
    if target.kind in "fV":
        least_size = max(source.itemsize, 4) if node.kind is Kind.REAL else 4
        if is_same or node.kind is Kind.BOOL or target.itemsize >= least_size:
            return as_real(node)
    elif target.kind in "iu" and node.kind is not Kind.REAL and np.can_cast(source, target):
        return ir.cast(node, Kind.INTEGER)
    raise untraceable(
        f"converts a value from {name_of(source)} to {name_of(target)}",
        "convert the operand before the call, or pass integers as an operand of their own",
    )


@functools.lru_cache(maxsize=1024)
def reduced(name: str, node: Node, axes: Shape, keepdims: bool) -> Node:
    """Apply the NumPy reduction of this name over these axes."""
    count = math.prod(node.shape[axis] for axis in axes)
    (number,) = promoted(node, least=Kind.INTEGER)
    if name in ("max", "min") and count == 0:
        raise ValueError(f"fn takes the {name} of no elements")
    if name == "mean":
        result = ir.apply(Op.DIVIDE, ir.reduce(Op.SUM, as_real(node), axes), ir.constant(count))
    elif name == "min":
        result = ir.apply(Op.NEGATIVE, ir.reduce(Op.MAX, ir.apply(Op.NEGATIVE, number), axes))
    elif name == "any":
        result = ir.cast(ir.reduce(Op.SUM, as_real(ir.cast(node, Kind.BOOL)), axes), Kind.BOOL)
    elif name == "all":
        result = ufunc("logical_not", reduced("any", ufunc("logical_not", node), axes, False))
    else:
        result = ir.reduce(Op(name), number, axes)
    if name in ("max", "min"):
        result = ir.cast(result, node.kind)
    full_rank = tuple(1 if axis in axes else n for axis, n in enumerate(node.shape))
    return ir.reshape(result, full_rank) if keepdims else result


def _reduction(name: str) -> Callable[..., Node]:
    def handle(lift: Lift, a: object, axis: Any = None, *, keepdims: bool = False) -> Node:
        node = lift(a)
        if not node.shape and axis in (0, -1):  # NumPy lets these pass
            axis = None
        return reduced(name, node, _axes(axis, len(node.shape)), bool(keepdims))

    return handle


def _norm(lift: Lift, x: object, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    node = as_real(lift(x))
    axes = _axes(axis, len(node.shape))
    if ord not in ((None, 1, 2, np.inf) if len(axes) == 1 else (None, "fro")):
        raise TypeError(
            f"fn takes a norm with ord={ord!r} over {len(axes)} axes, which cannot be traced; "
            "expected ord 1, 2 or np.inf over one axis, or write it with abs, ** and sum"
        )
    return norm(node, ord, axes, bool(keepdims))


def norm(node: Node, order: Any, axes: Shape, keepdims: bool) -> Node:
    """Return the norm over these axes, which is Euclidean unless the order is 1 or infinity."""
    if order in (1, np.inf):
        return reduced("sum" if order == 1 else "max", ufunc("absolute", node), axes, keepdims)
    return ir.apply(Op.ROOT, reduced("sum", ufunc("square", node), axes, keepdims))


def _where(lift: Lift, condition: object, x: object, y: object) -> Node:
    return ufunc("where", lift(condition), lift(x), lift(y))


def _clip(
    lift: Lift,
    a: object,
    a_min: object = None,
    a_max: object = None,
    *,
    min: object = None,
    max: object = None,
) -> Node:
    node = lift(a)
    for name, bounds in (("maximum", (a_min, min)), ("minimum", (a_max, max))):
        for bound in bounds:
            node = node if bound is None else ufunc(name, node, lift(bound))
    return node


def _dot(lift: Lift, a: object, b: object) -> Node:
    left, right = lift(a), lift(b)
    if not left.shape or not right.shape:
        return ufunc("multiply", left, right)
    if len(right.shape) > 2:  # unlike @, dot pairs every matrix of one stack with all the other's
        rows = ir.reshape(left, (*left.shape[:-1], *[1] * (len(right.shape) - 1), left.shape[-1]))
        shape = (*left.shape[:-1], *right.shape[:-2], right.shape[-1])
        return ir.reshape(matmul(rows, right), shape)
    return ufunc("matmul", left, right)


def _outer(lift: Lift, a: object, b: object) -> Node:
    left = lift(a)
    return ufunc("multiply", ir.reshape(left, (left.size, 1)), _ravel(lift, b))


def _reshape(lift: Lift, a: object, shape: Any) -> Node:
    return reshaped(lift(a), _integers(shape))


@functools.lru_cache(maxsize=1024)
def reshaped(node: Node, wanted: Shape) -> Node:
    known = math.prod(n for n in wanted if n != -1)
    shape = tuple(node.size // known if n == -1 and known else n for n in wanted)
    if wanted.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != node.size:
        raise ValueError(f"fn reshapes an array of shape {node.shape} to {wanted}")
    return ir.reshape(node, shape)


def _ravel(lift: Lift, a: object) -> Node:
    return _reshape(lift, a, lift(a).size)


def _transpose(lift: Lift, a: object, axes: Any = None) -> Node:
    node = lift(a)
    order = _axes(axes, len(node.shape))
    if len(order) != len(node.shape):
        raise ValueError(f"fn transposes an array of shape {node.shape} by axes {axes}")
    return ir.transpose(node, order[::-1] if axes is None else order)


def _swapaxes(lift: Lift, a: object, axis1: int, axis2: int) -> Node:
    node = lift(a)
    order = list(range(len(node.shape)))
    (first,), (second,) = _axes(axis1, len(order)), _axes(axis2, len(order))
    order[first], order[second] = second, first
    return ir.transpose(node, order)


def _with_axes(node: Node, axis: Any) -> Node:
    rank = len(node.shape) + len(_integers(axis))
    new, old = _axes(axis, rank), iter(node.shape)
    return ir.reshape(node, tuple(1 if k in new else next(old) for k in range(rank)))


def _squeeze(lift: Lift, a: object, axis: Any = None) -> Node:
    node = lift(a)
    axes = _axes(axis, len(node.shape))
    lengths = [n for k, n in enumerate(node.shape) if k not in axes or (axis is None and n != 1)]
    return reshaped(node, tuple(lengths))


def _broadcast_to(lift: Lift, array: object, shape: Any) -> Node:
    node, wanted = lift(array), _integers(shape)
    if np.broadcast_shapes(node.shape, wanted) != wanted:
        raise ValueError(f"fn broadcasts an array of shape {node.shape} to {wanted}")
    return ir.broadcast(node, wanted)


@functools.lru_cache(maxsize=1024)
def joined(parts: tuple[Node, ...], axis: int) -> Node:
    """Concatenate nodes along an axis, after checking their shapes and promoting their kinds."""
    (axis,) = _axes(axis, len(parts[0].shape))
    rests = {(len(part.shape), *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
    if len(rests) > 1:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"fn joins shapes {shapes}; expected them to differ on axis {axis} only")
    return ir.concatenate(promoted(*parts), axis)


def _concatenate(lift: Lift, arrays: Any, axis: int | None = 0) -> Node:
    parts = tuple(_ravel(lift, part) if axis is None else lift(part) for part in arrays)
    return joined(parts, 0 if axis is None else operator.index(axis))


def _stack(lift: Lift, arrays: Any, axis: int = 0) -> Node:
    return joined(tuple(_with_axes(lift(part), axis) for part in arrays), operator.index(axis))


def _hstack(lift: Lift, tup: Any) -> Node:
    parts = tuple(node if node.shape else _with_axes(node, 0) for node in map(lift, tup))
    return joined(parts, 0 if len(parts[0].shape) == 1 else 1)


def _split(lift: Lift, ary: object, indices_or_sections: Any, axis: int = 0) -> list[Node]:
    node = lift(ary)
    (axis,) = _axes(axis, len(node.shape))
    lengths = map(len, np.split(np.empty((node.shape[axis], 0)), indices_or_sections))
    cuts = list(itertools.accumulate(lengths, initial=0))
    if cuts[-1] != node.shape[axis]:
        raise ValueError(f"fn splits at {indices_or_sections}; expected increasing places")
    return [ir.section(node, axis, start, stop) for start, stop in itertools.pairwise(cuts)]


def _filled(value: int) -> Callable[..., Node]:
    return lambda lift, a: ir.constant(value, lift(a).shape, lift(a).kind)


VIEWS: dict[Any, Callable[..., Any]] = {
    np.reshape: _reshape,
    np.ravel: _ravel,
    np.transpose: _transpose,
    np.swapaxes: _swapaxes,
    np.expand_dims: lambda lift, a, axis: _with_axes(lift(a), axis),
    np.squeeze: _squeeze,
    np.broadcast_to: _broadcast_to,
}
HANDLERS: dict[Any, Callable[..., Any]] = {
    **VIEWS,
    **{getattr(np, name): _reduction(name) for name in ("sum", "mean", "max", "min", "any", "all")},
    np.amax: _reduction("max"),
    np.amin: _reduction("min"),
    np.linalg.norm: _norm,
    np.where: _where,
    np.clip: _clip,
    np.dot: _dot,
    np.outer: _outer,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.hstack: _hstack,
    np.split: _split,
    np.zeros_like: _filled(0),
    np.ones_like: _filled(1),
    np.copy: lambda lift, a: lift(a),
    np.shape: lambda lift, a: lift(a).shape,
    np.ndim: lambda lift, a: len(lift(a).shape),
    np.size: lambda lift, a: lift(a).size,
}
