"""What a back end is asked to run: a traced function, and all else that its program depends on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from fusedmm._core.aliases import DType

from .expression import Node
from .products import Reuse, save_multiplications
from .program import Program

Arrays = dict[Node, Any]  # NumPy's, or those of a device


def _unchanged(roots: list[Node], stored: set[Node]) -> dict[Node, Node]:
    return {node: node for node in roots}


class Request(NamedTuple):
    roots: tuple[Node, ...]
    how: str  # a row reduction, or "edges"
    element: DType
    reuse: Reuse
    keeps_residual: bool  # for the gradients
    splits_sums: bool = False  # whether the operands allow it: see cancellation.py

    def program(
        self, lower: Callable[[list[Node], set[Node]], dict[Node, Node]] = _unchanged
    ) -> Program:
        roots = save_multiplications(self.roots, self.reuse, self.splits_sums).roots
        return Program(roots, self.how, self.element, self.reuse, self.keeps_residual, lower)

    def kept_from(self, result: Any, residual: Any) -> Arrays | None:
        """Return what the backward pass reads of the forward one, or None if it needs more."""
        program = _plain_program(self)
        if program.stored or (program.residual is not None and residual is None):
            return None
        return (
            {} if program.residual is None else {program.residual: residual, program.result: result}
        )

    def possibly_stored(self) -> tuple[Node, ...]:
        """Return the result and the nodes that are stored, whether or not sums are split."""
        nodes = [_plain_program(self).result]
        for splits_sums in (True, False):
            program = _plain_program(self._replace(splits_sums=splits_sums))
            nodes += [] if program.residual is None else [program.residual]
            nodes += [node for step in program.steps[:-1] for node in step.outputs]
        return tuple(dict.fromkeys(nodes))

    def stores(self, node: Node) -> bool:
        """Return whether the forward pass fills this node's array."""
        program = _plain_program(self)
        return node in program.stored or node in (program.residual, program.result)


_plain_program = functools.lru_cache(maxsize=256)(Request.program)
