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

from .views import Shape, View, compose, contiguous, strided

# What a node depends on. The bits combine: a row's term with a column's is an edge's.
SHARED, ROW, COLUMN, EDGE = range(4)


class Kind(enum.IntEnum):
    BOOL = 0
    INTEGER = 1
    REAL = 2


# The element-wise operations, by NumPy's names, and about how many additions each costs.
COSTS = {
    **dict.fromkeys(["add", "subtract", "multiply", "negative", "absolute", "sign"], 1),
    **dict.fromkeys(["maximum", "minimum", "where", "less", "less_equal", "equal", "not_equal"], 1),
    **dict.fromkeys(["logical_and", "logical_or", "logical_not"], 1),
    "cast": 1,
    "index": 1,  # counts from the end if negative, then is clamped to the length in `detail`
    "same_bits": 1,
    **dict.fromkeys(["divide", "sqrt"], 4),
    "root": 4,  # sqrt, whose derivative at 0 counts as 0
    **dict.fromkeys(["exp", "log", "log1p", "tanh", "sin", "cos", "expit", "erf"], 16),
    "draw": 16,  # a uniform number from an edge's id, a seed and a place: see draws.pxd
    **dict.fromkeys(["power", "floor_divide", "remainder"], 40),
}
# The detail of a maximum or minimum that shares a tie even with a constant, where others give
# the derivative 0, as relu does.
SHARES_TIES = "shares ties"
_TESTS = {"less", "less_equal", "equal", "not_equal", "same_bits"}


class Node:
    __slots__ = ("__weakref__", "args", "detail", "kind", "op", "shape", "side", "size")

    op: str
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
    op: str, args: tuple[Node, ...], detail: Any, shape: Shape, kind: Kind, side: int = SHARED
) -> Node:
    if args:
        if 0 in shape:  # so that no pass ever meets an empty array
            return constant(0, shape, kind)
        side = functools.reduce(operator.or_, [arg.side for arg in args])
    key = op, args, detail, shape, kind, side
    node = _interned.get(key)
    if node is None:
        node = Node()
        node.op, node.args, node.detail, node.shape, node.kind, node.side = key
        node.size = math.prod(shape)
        with _interning:  # of two threads that make the same node, both must get the first's
            node = _interned.setdefault(key, node)
    return node


class Input(NamedTuple):
    name: Hashable
    dtype: DType  # that its array has


def leaf(name: Hashable, dtype: DType, shape: Shape, kind: Kind, side: int) -> Node:
    return _node("input", (), Input(name, dtype), shape, kind, side)


def edge_id() -> Node:
    return _node("edge_id", (), None, (), Kind.REAL, EDGE)


def constant(value: float, shape: Shape = (), kind: Kind = Kind.REAL) -> Node:
    return _node("constant", (), value, shape, kind)


def counting(length: int) -> Node:
    return _node("counting", (), None, (length,), Kind.INTEGER)


def is_constant(node: Node, value: float) -> bool:
    return node.op == "constant" and bool(node.detail == value)


def view(node: Node, layout: View) -> Node:
    if node.op == "constant":
        return constant(node.detail, layout.shape, node.kind)
    if node.op == "view" and (composed := compose(layout, node.detail)):
        node, layout = node.args[0], composed
    if layout == contiguous(node.shape):
        return node
    return _node("view", (node,), layout, layout.shape, node.kind)


def reshape(node: Node, shape: Shape) -> Node:
    return view(node, contiguous(shape))


def without_reshape(node: Node) -> Node:
    is_reshape = node.op == "view" and node.detail == contiguous(node.shape)
    return node.args[0] if is_reshape and node.size == node.args[0].size else node


def transpose(node: Node, axes: Sequence[int]) -> Node:
    return view(node, contiguous(node.shape).only(list(axes)))


def section(node: Node, axis: int, start: int, stop: int) -> Node:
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


def apply(op: str, *args: Node, detail: Hashable = None) -> Node:
    """An element-wise operation on arguments of the right kinds."""
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    kind = Kind.BOOL if op in _TESTS else args[-1].kind
    args = tuple(broadcast(arg, shape) for arg in args)
    if op == "multiply" and is_constant(args[0], 1):
        return args[1]
    if op in ("multiply", "divide") and is_constant(args[1], 1):
        return args[0]
    if op == "negative" and args[0].op == "negative":
        return args[0].args[0]
    return _node(op, args, detail, shape, kind)


def cast(node: Node, kind: Kind) -> Node:
    if node.kind == kind:
        return node
    if node.op == "constant":
        return constant(node.detail, node.shape, kind)
    if kind == Kind.BOOL:
        return apply("not_equal", node, constant(0, (), node.kind))
    if node.op == "cast":
        return cast(node.args[0], kind)
    return _node("cast", (node,), None, node.shape, kind)


def reduce(op: str, node: Node, axes: Iterable[int]) -> Node:
    """A "sum" or "max" that drops these axes."""
    dropped = set(axes)
    shape = tuple(n for axis, n in enumerate(node.shape) if axis not in dropped)
    if node.size == 0:
        return constant(0, shape, node.kind)
    if node.size == math.prod(shape):
        return reshape(node, shape)
    return _node(op, (node,), tuple(sorted(dropped)), shape, node.kind)


def product(node: Node, weights: Node) -> Node:
    """``node @ weights``, for a shared matrix."""
    shape = (*node.shape[:-1], weights.shape[1])
    if node.size == 0:
        return constant(0, shape)
    return _node("product", (node, weights), None, shape, Kind.REAL)


def chosen_product(vector: Node, matrices: Node, position: Node) -> Node:
    """``vector @ matrices[position]``. It lasts only until `products` has picked a way to do it."""
    return _node(
        "chosen_product", (vector, matrices, position), None, matrices.shape[2:], Kind.REAL
    )


def assemble(parts: Sequence[Node], layouts: Sequence[View], shape: Shape) -> Node:
    """Zeros of that shape, with each part written where its layout says. None overlap."""
    return _node("assemble", tuple(parts), tuple(layouts), shape, parts[0].kind)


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
    """A contiguous copy of a shared node, which later views cannot undo."""
    return _node("packed", (node,), None, node.shape, node.kind)


def take(node: Node, position: Node) -> Node:
    """``node[position]``, for an integer that is in range."""
    return _node("take", (node, position), None, node.shape[1:], node.kind)


def softmax(scores: Node) -> Node:
    """Normalised over the row's edges."""
    return _node("softmax", (scores, edge_id()), None, scores.shape, Kind.REAL)


def draws(seed: Node, shape: Shape) -> Node:
    """Random numbers from 0 to 1, which are the same in every pass."""
    places = reshape(cast(counting(math.prod(shape)), Kind.REAL), shape)
    return apply("draw", edge_id(), seed, places)


def in_order(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """The roots and all below them, down to `ends`. A node comes after its arguments."""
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
    """About how many additions of one element this node takes, without its arguments."""
    if node.op == "product":
        return node.args[0].size * node.shape[-1]
    if node.op in ("sum", "max"):
        return node.args[0].size + 4 * node.size
    return node.size * COSTS.get(node.op, int(node.op == "assemble"))
