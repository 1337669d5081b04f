"""The expression graph: typed nodes, each a small array that belongs to one edge.

Nodes are interned, so common terms are shared and equal graphs are the same object. The arguments
of an element-wise node all have its shape: broadcasting, like slicing, is a "view".
"""

import enum
import functools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedmm._core.aliases import DType
from fusedmm._core.system import at_fork

from .operations import Op
from .views import Shape, View, compose, contiguous, strided

# What a node depends on. The bits combine: a row's term with a column's is an edge's.
SHARED, ROW, COLUMN, EDGE = range(4)


class Kind(enum.IntEnum):
    BOOL = 0
    INTEGER = 1
    REAL = 2


# The element-wise operations, and about how many additions each costs.
COSTS = {
    **dict.fromkeys([Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.NEGATIVE, Op.ABSOLUTE, Op.SIGN], 1),
    **dict.fromkeys(
        [Op.MAXIMUM, Op.MINIMUM, Op.WHERE, Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL], 1
    ),
    **dict.fromkeys([Op.LOGICAL_AND, Op.LOGICAL_OR, Op.LOGICAL_NOT], 1),
    Op.CAST: 1,
    Op.INDEX: 1,
    Op.SAME_BITS: 1,
    **dict.fromkeys([Op.DIVIDE, Op.SQRT], 4),
    Op.ROOT: 4,
    **dict.fromkeys([Op.EXP, Op.LOG, Op.LOG1P, Op.TANH, Op.SIN, Op.COS, Op.EXPIT, Op.ERF], 16),
    Op.DRAW: 16,
    **dict.fromkeys([Op.POWER, Op.FLOOR_DIVIDE, Op.REMAINDER], 40),
}
# The detail of a maximum or minimum that shares a tie even with a constant, where others give
# the derivative 0, as relu does.
SHARES_TIES = "shares ties"
_TESTS = {Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL, Op.SAME_BITS}


class Node:
    """One operation and its arguments. `side` says what its value depends on."""

    __slots__ = ("__weakref__", "args", "detail", "kind", "op", "shape", "side", "size")

    op: Op
    args: tuple["Node", ...]
    detail: Any
    shape: Shape
    size: int
    kind: Kind
    side: int

    def with_args(self, args: Sequence["Node"], shape: Shape | None = None) -> "Node":
        shape = self.shape if shape is None else shape
        return _node(self.op, tuple(args), self.detail, shape, self.kind, self.side)


_interned: "weakref.WeakValueDictionary[Hashable, Node]" = weakref.WeakValueDictionary()
_interning = threading.RLock()
at_fork(
    before=_interning.acquire,
    after_in_parent=_interning.release,
    after_in_child=_interning.release,
)


def _node(
    op: Op, args: tuple[Node, ...], detail: Any, shape: Shape, kind: Kind, side: int = SHARED
) -> Node:
    """Return the interned node with these fields."""
    if args:
        if 0 in shape:  # so that no pass ever meets an empty array
            return constant(0, shape, kind)
        sides = [arg.side for arg in args]
        side = ROW if op is Op.SCATTER else functools.reduce(operator.or_, sides)
    key = op, args, detail, shape, kind, side
    node = _interned.get(key)
    if node is None:
        node = Node()
        node.op, node.args, node.detail, node.shape, node.kind, node.side = key
        node.size = math.prod(shape)
        with _interning:  # of two threads that make the same node, both must get the first's
            node = _interned.setdefault(key, node)
    return node


def node_from(
    op: Op, args: tuple[Node, ...], detail: Any, shape: Shape, kind: Kind, side: int
) -> Node:
    """Return the node that has exactly these fields, which were taken from another node."""
    return _node(op, args, detail, shape, kind, side)


class Input(NamedTuple):
    name: Hashable
    dtype: DType  # that its array has


def leaf(name: Hashable, dtype: DType, shape: Shape, kind: Kind, side: int) -> Node:
    """Return an input node, whose array is supplied when the expression runs."""
    return _node(Op.INPUT, (), Input(name, dtype), shape, kind, side)


def edge_id() -> Node:
    return _node(Op.EDGE_ID, (), None, (), Kind.REAL, EDGE)


def constant(value: float, shape: Shape = (), kind: Kind = Kind.REAL) -> Node:
    return _node(Op.CONSTANT, (), value, shape, kind)


def counting(length: int) -> Node:
    """Return the node for ``arange(length)``."""
    return _node(Op.COUNTING, (), None, (length,), Kind.INTEGER)


def is_constant(node: Node, value: float) -> bool:
    return node.op is Op.CONSTANT and bool(node.detail == value)


def view(node: Node, layout: View) -> Node:
    """Return a strided view of a node, merged with the node's own view where that is possible."""
    if node.op is Op.CONSTANT:
        return constant(node.detail, layout.shape, node.kind)
    if node.op is Op.VIEW and (composed := compose(layout, node.detail)):
        node, layout = node.args[0], composed
    if layout == contiguous(node.shape):
        return node
    return _node(Op.VIEW, (node,), layout, layout.shape, node.kind)


def reshape(node: Node, shape: Shape) -> Node:
    return view(node, contiguous(shape))


def without_reshape(node: Node) -> Node:
    """Return the argument of a mere reshape, and any other node as it is."""
    is_reshape = node.op is Op.VIEW and node.detail == contiguous(node.shape)
    return node.args[0] if is_reshape and node.size == node.args[0].size else node


def transpose(node: Node, axes: Sequence[int]) -> Node:
    return view(node, contiguous(node.shape).only(list(axes)))


def section(node: Node, axis: int, start: int, stop: int) -> Node:
    """Return the slice of a node from `start` to `stop` along one axis."""
    shape, strides, _ = contiguous(node.shape)
    shape = (*shape[:axis], stop - start, *shape[axis + 1 :])
    return view(node, strided(shape, strides, start * strides[axis]))


def broadcast(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    strides = (0,) * (len(shape) - len(node.shape)) + contiguous(node.shape).strides
    return view(node, View(shape, strides))


def spread(node: Node, shape: Shape) -> Node:
    """Broadcast a node whose shape is the leading part of this one."""
    return broadcast(reshape(node, node.shape + (1,) * (len(shape) - len(node.shape))), shape)


def apply(op: Op, *args: Node, detail: Hashable = None) -> Node:
    """Apply an element-wise operation to arguments that have the right kinds already."""
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    kind = Kind.BOOL if op in _TESTS else args[-1].kind
    args = tuple(broadcast(arg, shape) for arg in args)
    if op is Op.MULTIPLY and is_constant(args[0], 1):
        return args[1]
    if op in (Op.MULTIPLY, Op.DIVIDE) and is_constant(args[1], 1):
        return args[0]
    if op is Op.NEGATIVE and args[0].op is Op.NEGATIVE:
        return args[0].args[0]
    return _node(op, args, detail, shape, kind)


def cast(node: Node, kind: Kind) -> Node:
    if node.kind == kind:
        return node
    if node.op is Op.CONSTANT:
        return constant(node.detail, node.shape, kind)
    if kind == Kind.BOOL:
        return apply(Op.NOT_EQUAL, node, constant(0, (), node.kind))
    if node.op is Op.CAST:
        return cast(node.args[0], kind)
    return _node(Op.CAST, (node,), None, node.shape, kind)


def reduce(op: Op, node: Node, axes: Iterable[int]) -> Node:
    """Return the sum or the maximum of a node over these axes, which are dropped."""
    dropped = set(axes)
    shape = tuple(n for axis, n in enumerate(node.shape) if axis not in dropped)
    if node.size == 0:
        return constant(0, shape, node.kind)
    if node.size == math.prod(shape):
        return reshape(node, shape)
    return _node(op, (node,), tuple(sorted(dropped)), shape, node.kind)


def product(node: Node, weights: Node) -> Node:
    """Return ``node @ weights``, where all edges share the matrix."""
    shape = (*node.shape[:-1], weights.shape[1])
    if node.size == 0:
        return constant(0, shape)
    return _node(Op.PRODUCT, (node, weights), None, shape, Kind.REAL)


def chosen_product(vector: Node, matrices: Node, position: Node) -> Node:
    """Return ``vector @ matrices[position]``, as a node that `products` later rewrites."""
    return _node(
        Op.CHOSEN_PRODUCT, (vector, matrices, position), None, matrices.shape[2:], Kind.REAL
    )


def assemble(parts: Sequence[Node], layouts: Sequence[View], shape: Shape) -> Node:
    """Return zeros of this shape, with each part written where its layout says.

    None may overlap.
    """
    return _node(Op.ASSEMBLE, tuple(parts), tuple(layouts), shape, parts[0].kind)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0].shape
    shape = (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])
    parts = [part for part in parts if part.size] or parts[:1]
    if len(parts) == 1:
        return reshape(parts[0], shape)
    strides, layouts, start = contiguous(shape).strides, [], 0
    for part in parts:
        layouts.append(strided(part.shape, strides, start * strides[axis]))
        start += part.shape[axis]
    return assemble(parts, layouts, shape)


def packed(node: Node) -> Node:
    """Return a contiguous copy of a shared node, which later views cannot undo."""
    return _node(Op.PACKED, (node,), None, node.shape, node.kind)


def take(node: Node, position: Node) -> Node:
    """Return ``node[position]``, for an integer that is in range."""
    return _node(Op.TAKE, (node, position), None, node.shape[1:], node.kind)


def scatter(message: Node, how: str) -> Node:
    """Return the "sum", "max" or "min" of a message over a row's edges, or 0 if it has none."""
    return _node(Op.SCATTER, (message,), how, message.shape, message.kind)


def softmax(scores: Node) -> Node:
    """Return the softmax of the scores over each row's edges."""
    return _node(Op.SOFTMAX, (scores, edge_id()), None, scores.shape, Kind.REAL)


def draws(seed: Node, shape: Shape) -> Node:
    """Return random numbers from 0 to 1, which are the same in every pass."""
    places = reshape(cast(counting(math.prod(shape)), Kind.REAL), shape)
    return apply(Op.DRAW, edge_id(), seed, places)


def in_order(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """Return the roots and all below them, down to `ends`. A node comes after its arguments."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_ready = stack.pop()
        if node in done:
            continue
        if is_ready or node in ends:
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(done)


def rebuild(
    roots: Iterable[Node], change: Callable[[Node], Node], ends: dict[Node, Node] | None = None
) -> dict[Node, Node]:
    """Map each node to its `change`, from the leaves up. `ends` gives some in advance."""
    changed = dict(ends or {})
    for node in in_order(roots, changed):
        if node not in changed:
            changed[node] = change(node.with_args([changed[arg] for arg in node.args]))
    return changed


def cost(node: Node) -> int:
    """Estimate the cost of this node without its arguments, in additions of one element."""
    if node.op is Op.PRODUCT:
        return node.args[0].size * node.shape[-1]
    if node.op in (Op.SUM, Op.MAX):
        return node.args[0].size + 4 * node.size
    return node.size * COSTS.get(node.op, int(node.op is Op.ASSEMBLE))
