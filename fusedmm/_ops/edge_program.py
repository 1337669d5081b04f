"""An edge function that has been traced, as an operation on tensors."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedmm._core.aliases import DType
from fusedmm._core.schedule import Schedule
from fusedmm._ir.call import Call, check_length, read_leaves
from fusedmm._ir.expression import Node
from fusedmm._ir.products import Reuse
from fusedmm._ir.request import Arrays, Request
from fusedmm._ir.tangents import tangent_of
from fusedmm._ir.tracing import CONSTANT_IN_FN

from .operation import Job, Operation, Reader, Shape


class Intermediates(NamedTuple):
    """What an edge program's forward pass stored for its backward pass.

    These are the costly terms of single vertices, and the winning edges of a maximum or the
    statistics of a softmax. Which terms there are follows from the request. A custom operator
    returns only tensors, so there the request is None, and is worked out again.
    """

    request: Request | None
    nodes: Sequence[Node]
    tensors: Sequence[Any]


@dataclasses.dataclass(eq=False)
class EdgeProgram(Operation):
    """Computes the roots on each edge and reduces them. It has one operand for each leaf."""

    name = "edge_program"

    roots: tuple[Node, ...]  # the message, or the score and the message of a softmax
    how: str  # a row reduction, or "edges"
    leaves: tuple[Node, ...]  # the roots need not read them all
    element: DType
    reuse: Reuse
    constants: Arrays  # of the leaves that are no tensors
    schedule: Schedule | None = None

    def bind(self, reader: Reader, given: Any, operands: Sequence[Any]) -> Job:
        A, arrays, read = reader.matrix(given), self.constants.copy(), read_leaves(self.roots)
        by_tensor: dict[int, Any] = {}  # so that one tensor on both sides is one array
        for leaf, tensor in zip(self.leaves, operands, strict=True):
            if leaf in read:
                if id(tensor) not in by_tensor:
                    by_tensor[id(tensor)] = reader.dense(tensor, CONSTANT_IN_FN)
                arrays[leaf] = by_tensor[id(tensor)]
            check_length(A, leaf.detail.name, leaf.side, tensor.shape)
        call = Call(A, self.roots, self.how, arrays, self.reuse)
        return Job(self, A, list(arrays.values()), self.element, call.shape, (given,), call)

    def row_shape(self, *operands: Any) -> Shape:
        return self.roots[-1].shape

    def has_residual(self, *operands: Any) -> bool:
        return True

    def tangent(self, is_moving: Sequence[bool]) -> "EdgeProgram":
        """Return the program of this one's derivative in some direction: see tangents.py.

        Its operands are this one's and then a direction for each that moves. A last one may follow:
        the winning edges of a maximum or minimum, or the result of a softmax.
        """
        moving = tuple(leaf for leaf, moves in zip(self.leaves, is_moving, strict=True) if moves)
        first_name = 1 + max(leaf.detail.name for leaf in (*self.leaves, *self.constants))
        roots, how, directions, of_rows = tangent_of(
            self.roots, self.how, moving, self.element, first_name
        )
        leaves = (*self.leaves, *directions, *([of_rows] if of_rows else []))
        constants = {n: array for n, array in self.constants.items() if n in read_leaves(roots)}
        return EdgeProgram(roots, how, leaves, self.element, self.reuse, constants, self.schedule)

    def possible_intermediates(self) -> tuple[Node, ...]:
        """Return the result's node, and then all that the forward pass may store."""
        return Request(self.roots, self.how, self.element, self.reuse, True).possibly_stored()
