"""How the rules for PyTorch's functions read their arguments."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from fusedmm._ir import arithmetic, functions
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import Node
from fusedmm._ir.indexing import Key
from fusedmm._ir.interpreter import SEEDS
from fusedmm._ir.operations import Op
from fusedmm._ir.views import Shape


def is_every_axis(dims: Any) -> bool:
    """Return whether a reduction's ``dim`` names no axis, which means all of them."""
    return dims is None or (isinstance(dims, Sequence) and not dims)


class Frame:
    """The arguments of one call. Here, they are what one edge sees.

    In a layer's ``message`` they have the edges as their first axis, which a subclass takes off.
    """

    dtype: torch.dtype | None = None  # of the result, where a rule asks for one

    def node(self, value: Any) -> Node:
        """Of a value that may differ from edge to edge."""
        raise NotImplementedError

    def whole(self, value: Any) -> Node:
        """Of a number, or of weights."""
        return self.node(value)

    def aligned(self, *values: Any) -> list[Node]:
        """Of values that broadcast against each other."""
        return list(map(self.node, values))

    def multiplied(self, left: Any, right: Any) -> Node:
        return arithmetic.ufunc("matmul", self.node(left), self.node(right))

    def letters(self, inputs: list[str], output: str, values: Any) -> tuple[list[Any], str]:
        """Each operand of an einsum as its node with that node's letters; and the result's."""
        return list(zip(inputs, map(self.node, values), strict=True)), output

    def axis(self, dim: Any, rank: int) -> int:
        """`rank` is that of a node."""
        if not -max(rank, 1) <= operator.index(dim) < max(rank, 1):
            raise ValueError(f"fn gives dim {dim} for a tensor of {rank} dimensions")
        return int(dim % max(rank, 1))

    def axes(self, dims: Any, rank: int) -> Shape:
        if is_every_axis(dims):
            return tuple(range(rank))
        listed = dims if isinstance(dims, Sequence) else [dims]
        return tuple(self.axis(dim, rank) for dim in listed)[:rank]

    def shape(self, sizes: Sequence[Any]) -> Shape:
        """The node's, for a tensor of these sizes."""
        return tuple(map(operator.index, sizes))

    def reshaped(self, node: Node, sizes: Sequence[Any]) -> Node:
        """Return the node of a tensor that is viewed with these sizes."""
        return functions.reshaped(node, self.shape(sizes))

    def keys(self, parts: tuple[Any, ...], rank: int) -> list[Key]:
        raise NotImplementedError

    def seed(self) -> Node:
        """A new one from PyTorch's generator. 0 and 1 would be constants, and compile again."""
        return self.whole(float(torch.randint(2, SEEDS, (), device="cpu")))

    def detached(self, node: Node) -> Node:
        """The mark lasts until the lowering has put constants below it."""
        return node if node.op is Op.DETACH else ir.apply(Op.DETACH, node)
