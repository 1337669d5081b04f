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
        """Return the node of a value that may differ from edge to edge."""
        raise NotImplementedError

    def whole(self, value: Any) -> Node:
        """Return the node of a number or of weights, which all edges share."""
        return self.node(value)

    def aligned(self, *values: Any) -> list[Node]:
        """Return the nodes of values that broadcast against each other."""
        return list(map(self.node, values))

    def multiplied(self, left: Any, right: Any) -> Node:
        return arithmetic.ufunc("matmul", self.node(left), self.node(right))

    def letters(self, inputs: list[str], output: str, values: Any) -> tuple[list[Any], str]:
        """Return each einsum operand's letters and node, and the result's letters."""
        return list(zip(inputs, map(self.node, values), strict=True)), output

    def axis(self, dim: Any, rank: int) -> int:
        """Convert a ``dim`` to an axis of a node that has `rank` axes."""
        if not -max(rank, 1) <= operator.index(dim) < max(rank, 1):
            raise ValueError(f"fn gives dim {dim} for a tensor of {rank} dimensions")
        return int(dim % max(rank, 1))

    def axes(self, dims: Any, rank: int) -> Shape:
        if is_every_axis(dims):
            return tuple(range(rank))
        listed = dims if isinstance(dims, Sequence) else [dims]
        return tuple(self.axis(dim, rank) for dim in listed)[:rank]

    def shape(self, sizes: Sequence[Any]) -> Shape:
        """Return the shape of the node for a tensor of these sizes."""
        return tuple(map(operator.index, sizes))

    def reshaped(self, node: Node, sizes: Sequence[Any]) -> Node:
        """Return the node of a tensor that is viewed with these sizes."""
        return functions.reshaped(node, self.shape(sizes))

    def keys(self, parts: tuple[Any, ...], rank: int) -> list[Key]:
        raise NotImplementedError

    def seed(self) -> Node:
        """Draw a seed from PyTorch's generator.

        It is never 0 or 1, which would become constants and compile again.
        """
        return self.whole(float(torch.randint(2, SEEDS, (), device="cpu")))

    def detached(self, node: Node) -> Node:
        """Mark a node as having no gradient, until the lowering moves the mark to its leaves."""
        return node if node.op is Op.DETACH else ir.apply(Op.DETACH, node)
