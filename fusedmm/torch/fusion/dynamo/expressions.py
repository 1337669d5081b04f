"""Builds the expression of a stretch, once it is known which index is which side."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import EDGE, Node
from fusedmm._ir.indexing import subscript
from fusedmm._ir.operations import Op

from ..frame import KINDS
from .calls import Call
from .steps import CallFrame, Index, Operands, Statistic, Step

REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}


class Expressions:
    """The nodes of some steps. A gather by an index that has no side reads a shared table."""

    def __init__(
        self,
        sides: Mapping[Index, int],
        stored: Container[Step] = (),
        scatters: Mapping[Call, Step] | None = None,
    ) -> None:
        """A gather from one of the `scatters`, by its own index, becomes that scatter's node."""
        self.operands, self.nodes = Operands(), dict[Step, Any]()
        self._sides, self._stored, self._scatters = sides, stored, scatters or {}

    def _read(self, reader: Step, call: Call) -> Any:
        for step in reader.deferred:
            if step.call is call and step not in self._stored:
                return self.node(step)
        return self._per_edge(call)

    def _per_edge(self, call: Call) -> Node:
        return self.operands.tensor(call, call.shape[1:], EDGE)

    def _gathered(self, step: Step) -> Node:
        assert step.gather is not None and step.index is not None  # noqa: PT018
        table, scatter = step.gather.table, self._scatters.get(step.gather.table)
        if scatter is not None and scatter.index == step.index:
            return self.node(scatter)  # type: ignore[no-any-return]
        if step.index in self._sides:
            return self.operands.tensor(table, table.shape[1:], self._sides[step.index])
        whole = self.operands.tensor(table, table.shape, ir.SHARED)
        position = ir.reshape(self._per_edge(step.index.call), ())
        return subscript(whole, [position])

    def statistic(self, step: Step, place: int) -> Node:
        """Return the leaf of a batch norm's mean, scale or bias."""
        call = step.call
        return self.operands.add(Statistic(call, place), call.shape[1:], call.dtype, ir.SHARED)

    def _normalised(self, step: Step) -> Node:
        mean, scale, bias = (self.statistic(step, place) for place in range(3))
        centred = ir.apply(Op.SUBTRACT, self._read(step, step.deferred[0].call), mean)
        return ir.apply(Op.ADD, ir.apply(Op.MULTIPLY, centred, scale), bias)

    def _built(self, step: Step) -> Any:
        if step.norm is not None:
            return self._normalised(step)
        if step.gather is not None:
            return self._gathered(step)
        if step.scatter is not None:
            return ir.scatter(
                self._read(step, step.scatter.source), REDUCTIONS[step.scatter.reduce]
            )
        if step.constant is not None:
            return ir.constant(step.constant, step.call.shape[1:], KINDS[step.call.dtype])
        if step.is_softmax:
            return ir.softmax(self._read(step, step.deferred[0].call))
        if step.part is not None:
            whole = step.deferred[0]
            return (
                self._per_edge(step.call) if whole in self._stored else self.node(whole)[step.part]
            )
        return CallFrame(step, self.operands, lambda call: self._read(step, call)).result()

    def node(self, step: Step) -> Any:
        """Return the step's node, or a tuple of nodes if it has several results."""
        if step not in self.nodes:
            # From the earliest, so that a long chain of steps needs no deep recursion.
            for each in region_of(step, self._stored):
                if each not in self.nodes:
                    self.nodes[each] = self._built(each)
        return self.nodes[step]


def region_of(last: Step, stored: Container[Step]) -> list[Step]:
    """Return the steps that are computed on the way to this one and this one itself, in order."""
    found, pending = {last}, [last]
    while pending:
        for step in pending.pop().deferred:
            if step not in found and step not in stored:
                found.add(step)
                pending.append(step)
    return sorted(found, key=lambda step: step.call.position)


class Stretch(NamedTuple):
    """The steps that one run of the fusion compiler stands in for. The last gives the result."""

    steps: list[Step]
    rows: Index
    columns: Index | None

    @property
    def last(self) -> Step:
        return self.steps[-1]

    @property
    def sides(self) -> dict[Index, int]:
        ends = {self.rows: ir.ROW, self.columns: ir.COLUMN}
        return {index: side for index, side in ends.items() if index is not None}
