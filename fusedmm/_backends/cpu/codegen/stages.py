"""A stage is one nest of loops over a block of edges. This chooses its axes and its lanes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fusedmm._core.aliases import DType
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import Kind, Node
from fusedmm._ir.views import Shape, View

from .target import Target

ACROSS_EDGES = -1  # in place of an axis: each lane is an edge
_LANE_SUM_COST = 4


class Place(NamedTuple):
    """Where a node's elements lie for each edge of a block.

    `source` is "scratch", with a byte offset as `number`, "scores" or "weights" of the softmax,
    or how operand `number` is read: "shared", "row", "column", "edge", "value" or "id".
    """

    source: str
    number: int
    dtype: DType
    layout: View
    edge_stride: int = 0
    moves: tuple[tuple["Place", int], ...] = ()  # an integer, and the stride that it moves by

    @property
    def is_same_for_all_edges(self) -> bool:
        return self.source == "shared" and not self.moves


class Stage(NamedTuple):
    """Computes the last of `nodes`, reduces it, and hands it to `sink`.

    `sink` is "store", "total", "check", "zero", "softmax" or a row reduction. All places have the
    stage's shape; the output's strides are 0 along the reduced axes.
    """

    sink: str
    nodes: tuple[Node, ...]
    reads: dict[Node, Place]
    output: Place
    reduction: str = "sum"
    reduced: Shape = ()
    lane_axis: int = ACROSS_EDGES

    @property
    def shape(self) -> Shape:
        return self.output.layout.shape

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.reduced]

    @property
    def arithmetic(self) -> int:
        return sum(ir.COSTS.get(node.op, 0) for node in self.nodes if node not in self.reads)

    @property
    def is_on_integers(self) -> bool:
        return (
            is_on_integers(self.nodes[-1])
            if self.nodes[-1] not in self.reads
            else (self.nodes[-1].kind is Kind.INTEGER)
        )

    def with_layouts(self, layouts: Iterable[View]) -> "Stage":
        output, *reads = (
            place._replace(layout=layout)
            for place, layout in zip((self.output, *self.reads.values()), layouts, strict=True)
        )
        return self._replace(output=output, reads=dict(zip(self.reads, reads, strict=True)))


def is_on_integers(node: Node) -> bool:
    """Return whether the node works on integers, which get scalar stages of their own."""
    takes_integers = node.op in ir.COSTS and node.args[-1].kind is Kind.INTEGER
    return node.kind is Kind.INTEGER or takes_integers


def with_fewest_axes(stage: Stage) -> Stage:
    """Merge neighbouring axes that every place runs through evenly. One axis always stays."""
    layouts = [place.layout for place in (stage.output, *stage.reads.values())]
    lengths: list[int] = []
    axes: list[int] = []  # the innermost of each run
    for axis, length in enumerate(stage.shape):
        if length == 1:
            continue
        if (
            axes
            and (axes[-1] in stage.reduced) == (axis in stage.reduced)
            and all(layout.strides[axes[-1]] == layout.strides[axis] * length for layout in layouts)
        ):
            lengths[-1] *= length
            axes[-1] = axis
        else:
            lengths.append(length)
            axes.append(axis)
    merged = (
        layout.only(axes)._replace(shape=tuple(lengths))
        if axes
        else View((1,), (0,), layout.offset)
        for layout in layouts
    )
    reduced = tuple(k for k, axis in enumerate(axes) if axis in stage.reduced)
    return stage.with_layouts(merged)._replace(reduced=reduced)


def _cost_of_lanes(stage: Stage, axis: int, target: Target) -> float:
    """Estimate an edge's cost with the lanes along this axis, in additions of a vector.

    A load that is not contiguous takes one for each lane.
    """
    size, places = math.prod(stage.shape), stage.reads.values()
    if axis == ACROSS_EDGES:
        loads = sum(
            1 if (p.edge_stride == 1 and not p.moves) or p.is_same_for_all_edges else target.lanes
            for p in places
        )
        return size / target.lanes * (stage.arithmetic + loads + 1)
    length = stage.shape[axis]
    loads = sum(
        1 if p.layout.strides[axis] in (0, 1) else min(length, target.lanes) for p in places
    )
    cost = size // length * target.vectors_in(length) * (stage.arithmetic + loads + 1)
    if axis in stage.reduced:
        cost += _LANE_SUM_COST * math.prod(stage.shape[k] for k in stage.kept)
    return cost


def best_lane_axis(stage: Stage, target: Target) -> int:
    """Return the axis that is cheapest to lay across the lanes, which may be the edges."""
    axes = [*stage.kept[-1:], *stage.reduced[::-1], ACROSS_EDGES]
    return min(axes, key=lambda axis: _cost_of_lanes(stage, axis, target))
