"""One walk over a matrix's edges: what it reads, and what it does with each result."""

import dataclasses
from typing import NamedTuple

from fusedmm._core.aliases import DType
from fusedmm._core.caching import cached_property

from .expression import Node

ROW_REDUCTIONS = ("sum", "mean", "max", "min", "softmax")


class Result(NamedTuple):
    """One result of a pass, and how its values on the edges are combined.

    `how` is a row reduction, "edges" to keep each edge's value, or "total" for one sum of all.
    `extra` is the softmax's score, or the row of the total that an edge adds to, out of `rows`.
    """

    how: str
    node: Node
    extra: Node | None = None
    rows: int = 1


@dataclasses.dataclass(frozen=True)
class Pass:
    """One walk over the edges, in which input k is a leaf whose name is k."""

    inputs: tuple[Node, ...]
    results: tuple[Result, ...]
    checks: tuple[Node, ...]  # "index" nodes that must be in range on every edge
    element: DType  # that features are stored in
    written: DType  # that results are
    keeps_residual: bool = False  # each element's winner; each head's top score and inverse total

    @cached_property
    def roots(self) -> list[Node]:
        return roots_of(self.results, self.checks)


def roots_of(results: "tuple[Result, ...] | list[Result]", checks: tuple[Node, ...]) -> list[Node]:
    nodes = [node for result in results for node in (result.node, result.extra) if node is not None]
    return [*nodes, *checks]


def changed_results(
    results: "tuple[Result, ...] | list[Result]", changed: dict[Node, Node]
) -> tuple[Result, ...]:
    return tuple(
        result._replace(node=changed[result.node], extra=result.extra and changed[result.extra])
        for result in results
    )
