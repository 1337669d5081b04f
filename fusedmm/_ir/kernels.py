"""The names of the leaves that a lowered expression has, beside its operands."""

import functools
from typing import Literal, NamedTuple

from fusedmm._core.dtypes import FLOAT32

from . import expression as ir
from .expression import EDGE, ROW, Kind, Node
from .operations import Op
from .views import Shape

DEGREES = ir.leaf("degrees", FLOAT32, (), Kind.REAL, ROW)


class Kernel(NamedTuple):
    """A prebuilt kernel, or a "function" that is compiled. Its result is a leaf of this name.

    A "typed" one takes a type for each edge, a matrix for each type, and a lowered scatter. It runs
    that scatter with a row for each (type, row) pair, and sums each row's products.
    """

    kind: Literal["spmm", "attention", "edge_softmax", "function", "typed"]
    how: str  # a row reduction, or "edges"
    operands: tuple[Node | None, ...]
    roots: tuple[Node, ...] = ()  # of a function, in terms of its operands

    def result(self, shape: Shape) -> Node:
        """Return the leaf that stands for the kernel's result."""
        return ir.leaf(self, FLOAT32, shape, Kind.REAL, EDGE if self.how == "edges" else ROW)


class Number(NamedTuple):
    """The name of a leaf that is a Python number."""

    place: int
    is_moderate: bool  # so that its reciprocal neither overflows nor loses digits


class Detached(NamedTuple):
    """The name of a leaf that has another's values, but no gradient."""

    leaf: Node


@functools.lru_cache(maxsize=1024)
def leaves_of(node: Node) -> tuple[Node, ...]:
    """Return the inputs that a node reads."""
    return tuple(leaf for leaf in ir.in_order([node]) if leaf.op is Op.INPUT)


def kernels_in(node: Node) -> list[Kernel]:
    """Return the kernels whose results a node reads, and those whose results they read."""
    direct = [name for leaf in leaves_of(node) if isinstance(name := leaf.detail.name, Kernel)]
    operands = (operand for kernel in direct for operand in kernel.operands if operand)
    return direct + [kernel for operand in operands for kernel in kernels_in(operand)]
