"""Groups a pass's nodes into stages. What passes between two stages lies in a block's scratch."""

import math

import numpy as np

from fusedmm._core.dtypes import real_dtype
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import EDGE, Kind, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.passes import Pass, Result, changed_results, roots_of
from fusedmm._ir.views import Shape, View, compose, contiguous, strided

from .lowering import sink_views
from .stages import ACROSS_EDGES, Place, Stage, best_lane_axis, is_on_integers, with_fewest_axes
from .target import Target

SPARE_EDGES = 16  # as in edge_stages.h
CACHE_LINE = 64
_MOST_EDGES = 256  # as in block.pxi
_SOURCES = ("shared", "row", "column", "edge")
_INT64 = np.dtype(np.int64)
_BLOCK_BYTES = 65536


def _weighted(result: Result) -> Result:
    """Rewrite a softmax's result as a sum of weighted values, and drop any other's reshape."""
    if result.how != "softmax" or result.extra is None:
        return result._replace(node=ir.without_reshape(result.node))
    weights = ir.spread(ir.softmax(result.extra), result.node.shape)
    return Result("sum", ir.apply(Op.MULTIPLY, weights, result.node))


def _is_cheap_to_repeat(node: Node) -> bool:
    return ir.COSTS[node.op] == 1 and not any(arg.op in ir.COSTS for arg in node.args)


def _buffered_nodes(order: list[Node], results: tuple[Result, ...]) -> set[Node]:
    """Return the element-wise nodes that get a stage and a buffer of their own."""
    users: dict[Node, set[object]] = {node: set() for node in order}  # the stages that need each
    buffered = set()
    for k, result in enumerate(results):
        users[result.node].add(k)
        if result.extra is not None:
            buffered.add(result.extra)
        if is_on_integers(result.node):
            buffered.add(result.node)
    for node in reversed(order):
        if node.op in ir.COSTS and len(users[node]) > 1 and not _is_cheap_to_repeat(node):
            buffered.add(node)
        is_inline = node.op in ir.COSTS and node not in buffered
        for k, arg in enumerate(node.args):
            users[arg] |= (
                users[node] if is_inline else {(node, k) if node.op is Op.ASSEMBLE else node}
            )
            if node.op in (Op.VIEW, Op.TAKE) or is_on_integers(arg) != is_on_integers(node):
                buffered.add(arg)
    return {node for node in buffered if node.op in ir.COSTS or node.op is Op.CONSTANT}


class Fusion:
    """The stages of a pass, in order."""

    def __init__(self, work: Pass, target: Target) -> None:
        self.work, self.target, self.real = work, target, real_dtype(work.element)
        self.stages: list[Stage] = []
        self.scratch_bytes = self.total_reals = self.heads = 0
        self._places: dict[Node, Place] = {}

        results = tuple(map(_weighted, work.results))
        results = changed_results(results, sink_views(roots_of(results, ())))
        self.order = ir.in_order(
            [*roots_of(results, ()), *(check.args[0] for check in work.checks)]
        )
        buffered = _buffered_nodes(self.order, results)
        self.block_edges = self._block_edges(buffered)
        self.capacity = self.block_edges + SPARE_EDGES
        for node in self.order:
            if node in buffered or (node.op not in ir.COSTS and node.op is not Op.CONSTANT):
                self._places[node] = self._place(node)
        for check in work.checks:
            length = Place("length", check.detail, _INT64, View((), ()))
            self._add(self._stage("check", check.args[0], length), 0)
        for k, result in enumerate(results):
            self._add_result(result, len(work.inputs) + k)

    def _block_edges(self, buffered: set[Node]) -> int:
        """Choose a block size at which one stage's output is still in cache for the next."""
        held = [n for n in self.order if n in buffered or n.op in (Op.SUM, Op.MAX, Op.ASSEMBLE)]
        gathered = [leaf for leaf in self.work.inputs if leaf.side & ir.COLUMN]
        edges = _BLOCK_BYTES // (sum(n.size for n in held + gathered) * self.real.itemsize + 1)
        # Multiples of 48 suit both the lanes and a matrix product's tile.
        return min(edges // 48 * 48, _MOST_EDGES // 48 * 48) or max(edges // 16 * 16, 16)

    def reserve(self, size: int) -> int:
        """Reserve this many bytes of scratch, and return their offset."""
        offset = self.scratch_bytes
        self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE
        return offset

    def _buffer(self, shape: Shape, kind: Kind, edges_are_inner: bool) -> Place:
        dtype, size = _INT64 if kind is Kind.INTEGER else self.real, math.prod(shape)
        offset = self.reserve(self.capacity * size * dtype.itemsize)
        if edges_are_inner:
            return Place("scratch", offset, dtype, contiguous(shape, self.capacity), 1)
        return Place("scratch", offset, dtype, contiguous(shape), size)

    def _stage(self, sink: str, root: Node, output: Place, reduction: Node | None = None) -> Stage:
        nodes = tuple(ir.in_order([root], self._places))
        reads = {node: self._places[node] for node in nodes if node in self._places}
        stage = Stage(sink, nodes, reads, output)
        if reduction is not None:
            kept = iter(output.layout.strides)
            strides = tuple(
                0 if k in reduction.detail else next(kept) for k in range(len(root.shape))
            )
            output = output._replace(layout=View(root.shape, strides))
            stage = Stage(sink, nodes, reads, output, reduction.op.value, reduction.detail)
        return with_fewest_axes(stage)

    def _add(self, stage: Stage, lane_axis: int) -> None:
        self.stages.append(stage._replace(lane_axis=lane_axis))

    def _trial(self, root: Node, reduction: Node | None = None) -> Stage:
        """Return the stage that would store into a new buffer, with its best lanes."""
        anywhere = Place("scratch", 0, self.real, contiguous((reduction or root).shape))
        stage = self._stage("store", root, anywhere, reduction)
        return stage._replace(lane_axis=best_lane_axis(stage, self.target))

    def _stored(self, root: Node, reduction: Node | None = None) -> Place:
        """Add a stage that stores a node, or its reduction, in a new buffer, and return that."""
        node, trial = reduction or root, self._trial(root, reduction)
        edges_are_inner = trial.lane_axis == ACROSS_EDGES
        if trial.lane_axis in trial.reduced:  # the lanes of several sums are added up together
            last = trial.shape[trial.kept[-1]] if trial.kept else 1
            edges_are_inner = last % self.target.lanes != 0
        place = self._buffer(node.shape, node.kind, edges_are_inner)
        self._add(self._stage("store", root, place, reduction), trial.lane_axis)
        return place

    def _add_into(self, sink: str, root: Node, output: Place) -> None:
        """Add a stage whose output is laid out already, which limits the choice of its lanes."""
        prefers_edges = self._trial(root).lane_axis == ACROSS_EDGES
        if prefers_edges and output.edge_stride == 1:
            self._add(self._stage(sink, root, output), ACROSS_EDGES)
            return
        if prefers_edges and root not in self._places:
            self._places[root] = self._stored(root)
        stage = self._stage(sink, root, output)
        self._add(stage, len(stage.shape) - 1)

    def _place(self, node: Node) -> Place:
        whole = contiguous(node.shape)
        if node.op is Op.INPUT:
            number, dtype = node.detail
            if node.side == EDGE and node.size == 1 and dtype == self.real:
                return Place("value", number, dtype, whole, 1)
            return Place(_SOURCES[node.side], number, dtype, whole)
        if node.op is Op.EDGE_ID:
            return Place("id", 0, self.real, whole, 1)
        if node.op is Op.VIEW:
            inner = self._places[node.args[0]]
            if not compose(node.detail, inner.layout):
                inner = self._stored(node.args[0])
            return inner._replace(layout=compose(node.detail, inner.layout) or whole)
        if node.op is Op.TAKE:
            inner, position = (self._places[arg] for arg in node.args)
            moves = (*inner.moves, (position, inner.layout.strides[0]))
            return inner._replace(
                layout=inner.layout.only(range(1, len(inner.layout.shape))), moves=moves
            )
        if node.op is Op.ASSEMBLE:
            return self._assembled(node)
        if node.op is Op.SOFTMAX:
            return self._normalised(node.args[0])
        return (
            self._stored(node.args[0], node) if node.op in (Op.SUM, Op.MAX) else self._stored(node)
        )

    def _assembled(self, node: Node) -> Place:
        place = self._buffer(node.shape, node.kind, False)
        if sum(part.size for part in node.args) < node.size:
            self.stages.append(Stage("zero", (), {}, place))
        for part, layout in zip(node.args, node.detail, strict=True):
            self._add_into("store", part, place._replace(layout=layout))
        return place

    def _normalised(self, scores: Node) -> Place:
        self.heads, lanes = scores.size, self.target.lanes
        slots = 1 << (self.heads - 1).bit_length()  # as slots_for in tables.pxi
        if self.heads > min(lanes, 8):
            slots = self.target.vectors_in(self.heads) * lanes
        table = Place("scores", 0, self.real, contiguous(scores.shape), slots)
        self._add_into("store", scores, table)
        self.stages.append(Stage("softmax", (), {}, table))
        return table._replace(source="weights")

    def _add_result(self, result: Result, operand: int) -> None:
        layout = contiguous(result.node.shape)
        if result.how == "edges":
            self._add_into("store", result.node, Place("edge", operand, self.work.written, layout))
        elif result.how == "total":
            layout = strided(layout.shape, layout.strides, self.total_reals)
            moves = (
                () if result.extra is None else ((self._places[result.extra], result.node.size),)
            )
            self._add_into("total", result.node, Place("totals", 0, self.real, layout, 0, moves))
            self.total_reals += result.rows * result.node.size
        else:
            self._add_into(
                result.how, result.node, Place("row", operand, self.work.written, layout)
            )
