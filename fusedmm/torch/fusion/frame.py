"""How a rule reads deferred tensors, and the ordinary ones beside them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedmm._core.dtypes import FLOAT32, INT64
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import EDGE, SHARED, Kind, Node
from fusedmm._ir.kernels import Number
from fusedmm._ir.unsupported import Unsupported
from fusedmm._ir.views import Shape
from fusedmm.torch._arrays import FEATURE_DTYPES, is_fused_where

from .deferred import Deferred
from .edges_first import EdgesFirst, across_edges
from .tally import Need

KINDS = {
    **dict.fromkeys(FEATURE_DTYPES, Kind.REAL),
    **dict.fromkeys([torch.int64, torch.int32], Kind.INTEGER),
    torch.bool: Kind.BOOL,
}
_MODERATE = 2.0**14  # float16 holds the reciprocals of numbers up to this


def is_ordinary(value: Any) -> bool:
    """Return whether the value is a plain dense tensor that fused kernels can read."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and is_fused_where(value)
        and value.layout == torch.strided
        and value.dtype in KINDS
    )


class Leaves:
    """The tensors and numbers that a recording reads. Leaves are numbered as they come."""

    def __init__(self) -> None:
        self.given: dict[Node, Any] = {}
        self._nodes: dict[Any, Node] = {}

    def add(self, given: Any, shape: Shape, dtype: torch.dtype, side: int) -> Node:
        key = id(given), side
        if key not in self._nodes:
            kind = max(KINDS[dtype], Kind.INTEGER)
            leaf = ir.leaf(
                len(self.given), FLOAT32 if kind is Kind.REAL else INT64, shape, kind, side
            )
            self.given[leaf], self._nodes[key] = given, ir.cast(leaf, KINDS[dtype])
        return self._nodes[key]

    def number(self, number: float) -> Node:
        kind = {bool: Kind.BOOL, int: Kind.INTEGER}.get(type(number), Kind.REAL)
        if number == 1 or (number == 0 and math.copysign(1, number) > 0):
            return ir.constant(int(number), (), kind)
        dtype = FLOAT32 if kind is Kind.REAL else INT64
        name = Number(len(self.given), 1 / _MODERATE < abs(number) < _MODERATE)
        leaf = ir.leaf(name, dtype, (), kind, SHARED)
        self.given[leaf] = number
        return leaf


class AllEdges(EdgesFirst):
    """A frame that notes the tensors that a rule reads, from which the result's dtype follows."""

    def __init__(self, recording: Any) -> None:
        self._recording, self._edges = recording, recording.edges
        self._leaves: Leaves = recording.leaves
        self._has_gradient = torch.is_grad_enabled()
        self.tensors: list[Tensor] = []

    def is_per_edge(self, value: object) -> bool:
        return isinstance(value, Deferred)

    def _read(self, value: Any) -> Any:
        """Return a deferred tensor only if it has a node of this recording.

        The recording already holds the ordinary tensors among a call's arguments.
        """
        if isinstance(value, Deferred):
            if value.recorder is self._recording and value.term.node is not None:
                self.tensors.append(value)
                return value
            value = self._recording.hold(value.recorder.stored(value.term, Need("another step")))
        if not is_ordinary(value):
            raise Unsupported(f"it reads a {type(value).__name__} that is no ordinary CPU tensor")
        self.tensors.append(value)
        return value

    def _stored(self, value: Tensor, axis: int) -> Node:
        if value.shape[axis : axis + 1] != (self._edges,):
            raise across_edges()
        value = value.movedim(axis, 0) if axis else value
        return self._leaves.add(value, tuple(value.shape[1:]), value.dtype, EDGE)

    def stored_node(self, term: Any) -> Node:
        """Return the leaf that reads a term's stored value."""
        self._recording.watch(term.value)
        return self._stored(term.value, term.axis)

    def node(self, value: Any, axis: int = 0) -> Node:
        value = self._read(value)
        if not isinstance(value, Deferred):
            return self._stored(value, axis)
        term: Any = value.term
        if term.axis != axis:
            raise Unsupported("the edges are not its first axis")
        node: Node = self.stored_node(term) if term.is_stored else term.node
        return self.detached(node) if value.requires_grad and not self._has_gradient else node

    def whole(self, value: Any) -> Node:
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) in (bool, int, float):
            return self._leaves.number(value)
        if isinstance(value := self._read(value), Deferred):
            raise across_edges()
        return self._leaves.add(value, tuple(value.shape), value.dtype, SHARED)

    def aligned(self, *values: Any) -> list[Node]:
        tensors = [value for value in values if isinstance(value, Tensor)]
        rank = max(each.ndim for each in tensors)
        own = (t for t in tensors if isinstance(t, Deferred) and t.term.node is not None)
        from_end = next((each.ndim - each.term.axis for each in own), rank)
        self.edge_axis = rank - from_end

        def read(value: Any) -> Node:
            if not isinstance(value, Tensor) or (axis := value.ndim - from_end) < 0:
                return self.whole(value)
            if value.shape[axis] != 1:
                return self.node(value, axis)
            return ir.reshape(self.whole(value), (*value.shape[:axis], *value.shape[axis + 1 :]))

        return list(map(read, values))

    def dtype_of(self, node: Node, is_product: bool) -> torch.dtype:
        """Return the result's dtype. A tensor without axes counts if no other is of its kind."""
        if node.kind is Kind.BOOL:
            return torch.bool
        alike = [each for each in self.tensors if KINDS[each.dtype] is node.kind]
        dtypes = {each.dtype for each in alike if each.ndim} or {each.dtype for each in alike}
        if is_product and node.kind is Kind.REAL:
            if torch.is_autocast_enabled("cpu") and torch.float64 not in dtypes:
                return torch.get_autocast_dtype("cpu")
            if len({each.dtype for each in self.tensors}) > 1:
                raise Unsupported("it multiplies different dtypes")
        if self.dtype is not None:
            if self.dtype is torch.float64 and dtypes - {torch.float64}:
                raise Unsupported(
                    "it computes in two precisions", advice="convert the features beforehand"
                )
            return self.dtype
        found = dtypes.pop() if dtypes else None
        for dtype in dtypes:
            found = torch.promote_types(found, dtype)  # type: ignore[arg-type]
        return found or (torch.get_default_dtype() if node.kind is Kind.REAL else torch.int64)
