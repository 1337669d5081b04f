"""NumPy's square brackets on a node."""

import math
from collections.abc import Sequence
from types import EllipsisType

from . import expression as ir
from .expression import Kind, Node
from .operations import Op
from .unsupported import untraceable
from .views import contiguous, strided

Key = int | slice | EllipsisType | Node | None


def _pick(node: Node, axes: list[int], positions: list[Node]) -> Node:
    """Index those axes by traced integers."""
    others = [axis for axis in range(len(node.shape)) if axis not in axes]
    lengths = [node.shape[axis] for axis in axes]
    if 0 in lengths:
        raise IndexError(f"fn indexes an empty axis of an array of shape {node.shape}")
    front = ir.transpose(node, axes + others)
    flat = None
    for length, position in zip(lengths, positions, strict=True):
        within = ir.apply(Op.INDEX, position, detail=length)
        if flat is not None:
            before = ir.apply(Op.MULTIPLY, flat, ir.constant(length, (), Kind.INTEGER))
            within = ir.apply(Op.ADD, before, within)
        flat = within
    assert flat is not None
    return ir.take(ir.reshape(front, (math.prod(lengths), *front.shape[len(axes) :])), flat)


def _pick_each(node: Node, axis: int, positions: Node) -> Node:
    """Index one axis by a traced array of integers."""
    before, after = node.shape[:axis], node.shape[axis + 1 :]
    flat = ir.reshape(positions, (positions.size,))
    parts = [
        ir.reshape(_pick(node, [axis], [subscript(flat, [k])]), (*before, 1, *after))
        for k in range(positions.size)
    ]
    shape = (*before, *positions.shape, *after)
    return ir.reshape(ir.concatenate(parts, axis), shape) if parts else ir.constant(0, shape)


def subscript(node: Node, keys: Sequence[Key]) -> Node:
    """Return ``node[keys]``, by NumPy's rules. A key may be a traced integer."""
    spare = len(node.shape) - sum(key is not None and key is not ... for key in keys)
    if spare < 0 or sum(key is ... for key in keys) > 1:
        raise IndexError(f"fn gives too many indices for an array of shape {node.shape}")
    at = next((k for k, key in enumerate(keys) if key is ...), len(keys))
    old_axes = zip(node.shape, contiguous(node.shape).strides, strict=True)
    shape: list[int] = []
    strides, offset, traced = [], 0, {}
    for key in (*keys[:at], *[slice(None)] * spare, *keys[at + 1 :]):
        length, stride = (1, 0) if key is None else next(old_axes)
        if isinstance(key, int):
            if not -length <= key < length:
                raise IndexError(f"fn takes index {key} of an axis of length {length}")
            offset += key % length * stride
            continue
        if isinstance(key, Node):
            traced[len(shape)] = key
        taken = range(length)[key] if isinstance(key, slice) else range(length)
        offset += taken.start * stride
        shape.append(len(taken))
        strides.append(taken.step * stride)
    node = ir.view(node, strided(tuple(shape), tuple(strides), offset))

    if any(position.kind is not Kind.INTEGER for position in traced.values()):
        raise untraceable("indexes by a mask or a float", "for a mask, use np.where")
    if not any(position.shape for position in traced.values()):
        return _pick(node, list(traced), list(traced.values())) if traced else node
    if sum(isinstance(key, int | Node) for key in keys) > 1:
        raise untraceable(
            "combines an array of indices with another index", "index in two steps, as x[i][k]"
        )
    return _pick_each(node, *traced.popitem())
