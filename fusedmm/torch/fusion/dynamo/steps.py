"""What each call that works on the edges does, and how the rules turn it into a node."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import sympy
import torch

from fusedmm._core.dtypes import FLOAT32, INT64
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import SHARED, Kind, Node
from fusedmm._ir.kernels import Number
from fusedmm._ir.unsupported import Unsupported
from fusedmm.torch._rules import RULES, call_rule

from ..batch_norm import BatchNorm
from ..edges_first import EdgesFirst, across_edges
from ..frame import KINDS, Leaves
from .calls import Call, Size
from .indexing import Gather, Scatter


class Index(NamedTuple):
    """An end of the edges: a tensor with an integer for each edge, and the rows that it spans."""

    key: Hashable  # which is the same for two calls that give the same tensor
    length: Size
    call: Call

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self[:2] == other[:2]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:2])


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """A call whose result has a row for each edge and need not be stored, or else a scatter."""

    call: Call
    edges: Size
    size: int  # of its values for one edge
    deferred: list["Step"] = dataclasses.field(default_factory=list)  # the steps that it reads
    stored: list[Call] = dataclasses.field(default_factory=list)  # all else that it reads
    symbols: list[sympy.Expr] = dataclasses.field(
        default_factory=list
    )  # the numbers that may change
    dtype: torch.dtype | None = None  # in which its real numbers are computed
    cost: int = 0  # for one edge, in additions
    is_view: bool = False
    is_in_place: bool = False
    index: Index | None = None  # of a gather, a scatter or a softmax
    gather: Gather | None = None
    scatter: Scatter | None = None
    starts_blank: bool = False  # whether a scatter's table is zeros that nothing else reads
    is_softmax: bool = False  # of its one deferred step
    norm: BatchNorm | None = None  # over all edges, of its one deferred step
    part: int | None = None  # of its one deferred step's several results
    constant: int | None = None
    function: Any = None  # that has a rule, and does not work in place
    storages: frozenset[int] = frozenset()  # a write to any of these changes what it stands for

    @property
    def is_bare_reduction(self) -> bool:
        """Whether a scatter's result is its rows' sums or extremes, with 0 for an empty row."""
        if self.scatter is None or not self.starts_blank or self.scatter.reduce == "mean":
            return False
        return self.scatter.reduce == "sum" or not self.scatter.include_self

    @property
    def is_real(self) -> bool:
        return self.call.is_tensor and self.call.dtype.is_floating_point


class Seed(NamedTuple):
    """The operand that is the seed of a dropout."""

    call: Call


class Statistic(NamedTuple):
    """The operand that is a batch norm's mean, scale or bias, by its place among those."""

    call: Call
    place: int


class Operands(Leaves):
    """Leaves that stand for calls, symbols and seeds, whose values come when the graph runs."""

    def tensor(self, call: Call, shape: tuple[Size, ...], side: int) -> Node:
        if not all(type(length) is int for length in shape):
            raise Unsupported("the length of a tensor that all edges share may change")
        return self.add(call, shape, call.dtype, side)

    def symbol(self, name: sympy.Expr | Seed) -> Node:
        is_whole = isinstance(name, sympy.Expr) and bool(name.is_integer)
        dtype, kind = (INT64, Kind.INTEGER) if is_whole else (FLOAT32, Kind.REAL)
        leaf = ir.leaf(Number(len(self.given), False), dtype, (), kind, SHARED)
        self.given[leaf] = name
        return leaf


class CallFrame(EdgesFirst):
    """Reads the arguments of one call. `per_edge` gives the node of a tensor on the edges."""

    def __init__(self, step: Step, operands: Operands, per_edge: Callable[[Call], Node]) -> None:
        self._step, self._edges = step, step.edges
        self._operands, self._per_edge = operands, per_edge

    def is_per_edge(self, value: object) -> bool:
        return isinstance(value, Call) and value.is_tensor and value.shape[:1] == (self._edges,)

    def node(self, value: Any) -> Node:
        if not self.is_per_edge(value):
            raise across_edges()
        return self._per_edge(value)

    def whole(self, value: Any) -> Node:
        if type(value) in (bool, int, float):
            return self._operands.number(value)
        if isinstance(value, sympy.Expr):
            return self._operands.symbol(value)
        if not isinstance(value, Call) or not value.is_tensor:
            raise Unsupported("it reads something that is no ordinary CPU tensor")
        return self._operands.tensor(value, value.shape, SHARED)

    def aligned(self, *values: Any) -> list[Node]:
        rank = max(each.ndim for each in values if isinstance(each, Call) and each.is_tensor)

        def read(value: Any) -> Node:
            if not isinstance(value, Call) or not value.is_tensor or value.ndim < rank:
                return self.whole(value)
            if value.shape[0] == 1:
                return ir.reshape(self.whole(value), value.shape[1:])
            return self.node(value)

        return list(map(read, values))

    def seed(self) -> Node:
        return self._operands.symbol(Seed(self._step.call))

    def result(self) -> Any:
        """Return the node, or the tuple of nodes, that the step's rule gives."""
        call = self._step.call
        options = {name: value for name, value in call.options.items() if name != "inplace"}
        return call_rule(RULES[self._step.function], (self, *call.arguments), options)


def width_of(example: Any) -> int:
    """Return the number of values in one row of a tensor."""
    return int(math.prod(example.shape[1:]))


def is_alike(node: Node, example: Any, edges: Size) -> bool:
    """Return whether the node is one edge's row of a tensor that Dynamo described thus."""
    return bool(example.shape == (edges, *node.shape) and KINDS[example.dtype] is node.kind)
