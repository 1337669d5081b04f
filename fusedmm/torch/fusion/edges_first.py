"""How a rule reads the axes of tensors whose first axis is the edges."""

import math
from collections.abc import Sequence
from typing import Any

from fusedmm._ir import arithmetic
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import Node
from fusedmm._ir.indexing import Key
from fusedmm._ir.unsupported import Unsupported
from fusedmm._ir.views import Shape
from fusedmm.torch._frames import Frame, is_every_axis


def across_edges() -> Unsupported:
    """Return the error for a call that mixes the values of different edges."""
    advice = "keep the edges as the first axis, and work along the others"
    return Unsupported("it works across the edges", advice=advice)


class EdgesFirst(Frame):
    """A frame that takes the edges' axis off each shape, ``dim`` and subscript."""

    _edges: object  # their number, which may be a symbol
    edge_axis = 0  # of the result

    def is_per_edge(self, value: object) -> bool:
        """Return whether the value is a tensor that is known to have a row for each edge."""
        raise NotImplementedError

    def multiplied(self, left: Any, right: Any) -> Node:
        by_matrix = self.is_per_edge(left) and not self.is_per_edge(right)
        if by_matrix and right.ndim <= 2 <= left.ndim:
            return arithmetic.ufunc("matmul", self.node(left), self.whole(right))
        if max(left.ndim, right.ndim) < 3:
            raise across_edges()
        x, y = self.aligned(left, right)
        if self.edge_axis or min(len(x.shape), len(y.shape)) < 2:
            raise across_edges()
        if len(x.shape) == len(y.shape) == 2 and x.shape[0] == 1:  # how bmm takes a vector
            return ir.reshape(
                arithmetic.ufunc("matmul", ir.reshape(x, x.shape[1:]), y), (1, y.shape[1])
            )
        return arithmetic.ufunc("matmul", x, y)

    def letters(self, inputs: list[str], output: str, values: Any) -> tuple[list[Any], str]:
        first = next(own for own, v in zip(inputs, values, strict=True) if self.is_per_edge(v))[:1]
        if not first or any(first in own[1:] for own in (*inputs, output)) or output[:1] != first:
            raise across_edges()
        pairs = zip(inputs, values, strict=True)
        return [
            (own[1:], self.node(value)) if own[:1] == first else (own, self.whole(value))
            for own, value in pairs
        ], output[1:]

    def axis(self, dim: Any, rank: int) -> int:
        if not (axis := range(rank + 1)[dim]):
            raise across_edges()
        return int(axis) - 1

    def axes(self, dims: Any, rank: int) -> Shape:
        if is_every_axis(dims):
            raise across_edges()
        return tuple(
            self.axis(dim, rank) for dim in (dims if isinstance(dims, Sequence) else [dims])
        )

    def shape(self, sizes: Sequence[Any]) -> Shape:
        if not sizes or sizes[0] not in (-1, self._edges):
            raise across_edges()
        return super().shape(sizes[1:])

    def reshaped(self, node: Node, sizes: Sequence[Any]) -> Node:
        shape = self.shape(sizes)
        if sizes[0] == -1 and math.prod(shape) != node.size:
            raise across_edges()
        return super().reshaped(node, sizes)

    def keys(self, parts: tuple[Any, ...], rank: int) -> list[Key]:
        if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            raise Unsupported("it indexes by a tensor or a list", advice="use slices and torch.cat")
        if not parts:
            return []
        if parts[0] is ... and sum(part is not None for part in parts[1:]) <= rank:
            return list(parts)
        if parts[0] != slice(None):
            raise across_edges()
        return list(parts[1:])
