"""Follows what a layer does with its edges' sources, on one rank's part of a graph.

A rank has only some of a source's edges, and numbers the remote sources past its own vertices. So
a gather or a sum by source needs an exchange, and any other use is refused unless it is harmless.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusedmm.torch._handles import Distributed

_JOINS = {"cat", "concat", "concatenate", "hstack", "stack", "vstack"}
SAME_IDS = _JOINS | {
    "__getitem__",
    "broadcast_to",
    "clone",
    "contiguous",
    "cpu",
    "cuda",
    "detach",
    "expand",
    "flatten",
    "index_select",
    "long",
    "masked_select",
    "repeat",
    "reshape",
    "squeeze",
    "to",
    "unsqueeze",
    "view",
}
# These ask about the tensor, check its range, or find the loops.
_HARMLESS = {
    "__get__",
    "__len__",
    "__repr__",
    "dim",
    "is_contiguous",
    "is_floating_point",
    "numel",
    "size",
    "max",
    "min",
    "__eq__",
    "__ne__",
    "eq",
    "ne",
}
_SIGNS = {"__ge__", "__lt__", "ge", "lt"}  # beside 0
_SUMS = {"scatter_add", "scatter_add_", "index_add", "index_add_"}
_GATHERED = "a tensor that is indexed by source"


def is_edge_index(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int64 and value.shape[:-1] == (2,)


def _first_of(index: Any) -> Any:
    return index[0] if type(index) is tuple and index else index


class Sources:
    """The tensors that hold the edges' sources, within one call of a layer."""

    def __init__(self, graph: Distributed) -> None:
        self.graph = graph
        self._known: Any = WeakIdKeyDictionary()

    def add(self, sources: Tensor) -> None:
        self._known[sources] = True

    def are_in(self, value: Any) -> bool:
        if type(value) in (list, tuple):
            return any(map(self.are_in, value))
        return isinstance(value, Tensor) and value in self._known

    def notice(self, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        """Record a call's result as sources, if it is the first row of an ``edge_index``."""
        first, *rest = arguments
        if name == "unbind" and rest in ([], [0]) and is_edge_index(first):
            self.add(result[0])
        elif name == "__getitem__" and is_edge_index(first):
            row = _first_of(rest[0])
            if type(row) is int and row in (0, -2):
                self.add(result)

    def call(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        can_exchange: bool,
    ) -> Any:
        """Run a call that has sources among its arguments, with an exchange if it needs one.

        Raise `ValueError` if it cannot be followed across ranks.
        """
        name, (first, *rest) = getattr(function, "__name__", ""), arguments
        is_indexed = name in ("__getitem__", "index_select") and self.are_in(rest)
        if (name in SAME_IDS or name.endswith("_as")) and self.are_in(first) and not is_indexed:
            result = function(*arguments, **options)
            if not (name in _JOINS and is_edge_index(result)):  # whose rows are noticed anew
                self.add(result)
            return result
        is_template = name.startswith("new_") or name.endswith(("_like", "_as"))
        is_sign = name in _SIGNS and type(rest[0]) is int and rest[0] == 0
        if name in _HARMLESS or is_template or is_sign:
            return function(*arguments, **options)
        if can_exchange and rest and not self.are_in(first):
            by_rows = self.are_in(_first_of(rest[0]))
            if name == "__getitem__" and by_rows:
                return self.graph.extended(first, _GATHERED)[rest[0]]
            # As the loops' weights are set. A remote source would be out of range.
            if name == "__setitem__" and by_rows and len(first) == self.graph.vertex_count:
                return function(*arguments)
            if name == "index_select" and self.are_in(rest[1:2]):
                return function(self.graph.extended(first, _GATHERED, rest[0]), *rest)
            if name in _SUMS and self.are_in(rest[1:2]):
                return self._sum(name, *arguments, **options)
        raise ValueError(f"{name} on the edges' sources cannot be followed across ranks")

    def _sum(self, name: str, total: Tensor, dim: int, *rest: Any, **options: Any) -> Tensor:
        """Sum by source, and send the sums of the remote sources to their owners."""
        if total.shape[dim] != self.graph.vertex_count:
            raise ValueError(
                f"a sum by source has {total.shape[dim]} rows; expected one for each of this "
                f"rank's {self.graph.vertex_count} vertices"
            )
        shape = list(total.shape)
        shape[dim] = self.graph.state.shape[1]
        partial = getattr(total.new_zeros(shape), name)(dim, *rest, **options)
        sums = self.graph.returned(partial.movedim(dim, 0)).movedim(0, dim)
        return total.add_(sums) if name.endswith("_") else total + sums
