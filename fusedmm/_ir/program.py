"""Cuts a graph into passes, so that what depends on one vertex is computed once for it."""

import enum
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import real_dtype

from . import expression as ir
from .expression import COLUMN, EDGE, ROW, SHARED, Kind, Node
from .gradients import Adjoint, add_to, depending_on, propagate
from .operations import Op
from .passes import Pass, Result, changed_results, roots_of
from .products import Reuse

# A term that costs no more for each element is cheaper to redo than to write and read back.
_CHEAP = 3
# A transposed pass finds an edge's stored values in no order, so they must save far more.
_FEW, _COSTLY = 8, 32


class Over(enum.Enum):
    """Says what a pass walks, and which side each operand is on there."""

    ROWS = (SHARED, EDGE, EDGE, EDGE, "rows")
    COLUMNS = (SHARED, EDGE, EDGE, EDGE, "columns")
    EDGES = (SHARED, ROW, COLUMN, EDGE)
    TRANSPOSE = (SHARED, COLUMN, ROW, EDGE)


_VERTICES = {ROW: Over.ROWS, COLUMN: Over.COLUMNS}


class Step(NamedTuple):
    """A pass, with the nodes whose arrays it reads and writes. Shared ones come from NumPy."""

    over: Over
    work: Pass
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


class Backward(NamedTuple):
    steps: list[Step]
    gradients: dict[Node, Node]  # for each leaf that has one


def highest(
    roots: Sequence[Node], ends: Container[Node], is_wanted: Callable[[Node], bool]
) -> list[Node]:
    """Return the wanted nodes that can be reached without passing another, or an end."""
    order = ir.in_order(roots, ends)
    reached, found = set(roots), []
    for node in reversed(order):
        if node in reached and node not in ends:
            if is_wanted(node):
                found.append(node)
            else:
                reached.update(node.args)
    return found[::-1]


def _is_spread(node: Node) -> bool:
    return node.op is Op.CONSTANT or (node.op is Op.VIEW and node.detail.repeats)


def _worth_handing_on(
    first: list[Node], second: list[Node], stored: set[Node], room: int
) -> list[Node]:
    """Return an edge's costly values that the first pass has, or nearly, and the second needs.

    These are a few numbers, such as softmax weights, or else at most `room` of them.
    """
    in_first = set(ir.in_order(first, stored))

    def cost(nodes: list[Node]) -> int:
        return sum(ir.cost(node) for node in nodes if node.side == EDGE and node not in stored)

    def is_worth_it(node: Node) -> bool:
        is_new = node.side == EDGE and node.op not in (Op.VIEW, Op.INPUT, Op.EDGE_ID)
        if not is_new or node.kind is not Kind.REAL or node.size > max(_FEW, room):
            return False
        below = ir.in_order([node], stored)
        is_there = node in in_first or node in second
        return is_there and cost([n for n in below if n in in_first]) > _COSTLY * node.size

    nodes = highest(second, stored, is_worth_it)
    if sum(node.size for node in nodes if node.size > _FEW) > 2 * room:
        return _worth_handing_on(first, second, stored, 0)
    return nodes


def storage(node: Node, element: DType) -> DType:
    """Return the dtype in which passes read an operand, or a node that was computed before."""
    given = node.detail.dtype if node.op is Op.INPUT and node.side != SHARED else None
    if node.kind is Kind.INTEGER:
        return np.dtype(np.int64) if given is None else np.dtype(given.type)
    return element if given is not None and given == element else real_dtype(element)


class Program:
    """The passes of one call, and on demand those of its gradients.

    The roots have been through `save_multiplications`. `lower` adapts a pass's roots to the back
    end, and leaves the stored nodes alone.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        how: str,
        element: DType,
        reuse: Reuse,
        keeps_residual: bool,
        lower: Callable[[list[Node], set[Node]], dict[Node, Node]],
    ) -> None:
        self.how, self.element, self._reuse, self._lower = how, element, reuse, lower
        *score, self.value = self._roots = list(roots)
        self.score = score[0] if score else None
        side = EDGE if how == "edges" else ROW
        self.result = ir.leaf("result", element, self.value.shape, Kind.REAL, side)
        self.result_gradient = ir.leaf("gradient", element, self.value.shape, Kind.REAL, side)
        self.counts = ir.leaf("counts", real_dtype(element), (), Kind.REAL, ROW)
        self.residual = None
        if keeps_residual and how in ("max", "min", "softmax"):
            shape = self.value.shape if self.score is None else (2, *self.score.shape)
            self.residual = ir.leaf("residual", real_dtype(element), shape, Kind.REAL, ROW)

        checks = tuple(node for node in ir.in_order(self._roots) if node.op is Op.INDEX)
        results = {self.result: Result(how, self.value, self.score)}
        self.stored: set[Node] = set()
        self.steps = self._vertex_steps(roots_of(list(results.values()), checks), self.stored)
        self.steps.append(self._step(Over.EDGES, results, self.stored, checks))

    def _vertex_steps(self, roots: list[Node], stored: set[Node]) -> list[Step]:
        """Compute the costly terms of one vertex, and add them to `stored`."""

        def is_worth_storing(node: Node) -> bool:
            if not self._reuse.on(node.side) or node.kind is not Kind.REAL or node.op is Op.VIEW:
                return False
            below = [n for n in ir.in_order([node], stored) if n not in stored and n.side != SHARED]
            return sum(map(ir.cost, below)) > _CHEAP * node.size

        terms, steps = highest(roots, stored, is_worth_storing), []
        for side, over in _VERTICES.items():
            if results := {term: Result("edges", term) for term in terms if term.side == side}:
                steps.append(self._step(over, results, stored))
        stored.update(terms)
        return steps

    def _step(
        self,
        over: Over,
        results: dict[Node, Result],
        stored: set[Node],
        checks: tuple[Node, ...] = (),
    ) -> Step:
        lowered = self._lower(roots_of(list(results.values()), checks), stored)
        own = changed_results(list(results.values()), lowered)
        checks = tuple(lowered[check] for check in checks)
        roots = roots_of(own, checks)
        shared = highest(roots, stored, lambda n: n.side == SHARED and not _is_spread(n))
        ends = stored.union(shared)
        inputs = [node for node in ir.in_order(roots, ends) if node in ends or node.op is Op.INPUT]
        leaves = {
            node: ir.leaf(
                k, storage(node, self.element), node.shape, node.kind, over.value[node.side]
            )
            for k, node in enumerate(inputs)
        }
        renamed = ir.rebuild(roots, lambda node: node, leaves)
        is_last = self.result in results
        work = Pass(
            tuple(leaves.values()),
            changed_results(own, renamed),
            tuple(renamed[check] for check in checks),
            self.element,
            self.element if is_last else real_dtype(self.element),
            is_last and self.residual is not None,
        )
        return Step(over, work, tuple(inputs), tuple(results))

    def _seeds(self) -> dict[Adjoint, Node]:
        """Return the adjoints that the result's gradient gives one edge's value and score."""
        d, value, residual = self.result_gradient, self.value, self.residual
        if self.how == "mean":
            d = ir.apply(Op.DIVIDE, d, self.counts)
        if residual is None:
            return {Adjoint(value): d}
        if self.score is None:
            won = ir.apply(Op.SAME_BITS, residual, ir.edge_id())
            return {Adjoint(value): ir.apply(Op.WHERE, won, d, ir.constant(0))}
        score = self.score
        top, inverse = (ir.reshape(ir.section(residual, 0, k, k + 1), score.shape) for k in (0, 1))
        weight = ir.apply(Op.MULTIPLY, ir.apply(Op.EXP, ir.apply(Op.SUBTRACT, score, top)), inverse)
        own, mean = (
            ir.reduce(
                Op.SUM, ir.apply(Op.MULTIPLY, d, z), range(len(score.shape), len(value.shape))
            )
            for z in (value, self.result)
        )
        seeds = {Adjoint(value): ir.apply(Op.MULTIPLY, ir.spread(weight, value.shape), d)}
        add_to(
            seeds, Adjoint(score), ir.apply(Op.MULTIPLY, weight, ir.apply(Op.SUBTRACT, own, mean))
        )
        return seeds

    def backward(self, wanted: Container[Node]) -> Backward:
        """Plan the passes over the edges and then the vertices. NumPy does what is shared."""
        live, stored = depending_on(wanted, self._roots), set(self.stored)
        sums: dict[Adjoint, Node] = {}

        def results_for(adjoints: dict[Adjoint, Node], how: str) -> dict[Node, Result]:
            """Give each adjoint a leaf to be stored in, which then stands for it in `sums`."""
            results = {}
            for key, adjoint in adjoints.items():
                node = key.node
                name = ir.leaf(
                    (key, adjoint), real_dtype(self.element), node.shape, Kind.REAL, node.side
                )
                rows = math.prod(node.shape[:1]) if key.position else 1
                results[name] = Result(how if node.side else "total", adjoint, key.position, rows)
                add_to(sums, Adjoint(node), name)
            return results

        on_edges = propagate(self._seeds(), live, lambda n: n in stored or n.side == SHARED)
        by_side = [
            results_for({k: a for k, a in on_edges.items() if k.node.side == side}, how)
            for side, how in ((SHARED, "total"), (ROW, "sum"), (COLUMN, "sum"), (EDGE, "edges"))
        ]
        passes = {Over.EDGES: by_side[ROW], Over.TRANSPOSE: by_side[COLUMN]}
        either = Over.TRANSPOSE if by_side[COLUMN] and not by_side[ROW] else Over.EDGES
        passes[either] |= by_side[EDGE] | by_side[SHARED]
        every = [result for results in passes.values() for result in results.values()]
        steps = self._vertex_steps(roots_of(every, ()), stored)
        first, second = (roots_of(list(results.values()), ()) for results in passes.values())
        # Where edges have wide values anyway, a few more arrays like those change memory little.
        arrays = [self.result, *(n for n in ir.in_order(self._roots) if n.op is Op.INPUT)]
        room = max((node.size for node in arrays if node.side == EDGE), default=0)
        handed = _worth_handing_on(first, second, stored, room)
        passes[Over.EDGES] |= {node: Result("edges", node) for node in handed}
        for over, results in passes.items():
            steps += [self._step(over, results, stored)] if results else []
            stored.update(handed)

        for side, over in _VERTICES.items():
            if any(key.node.side == side and key.node.args for key in sums):
                seeds = {key: sums.pop(key) for key in list(sums) if key.node.side == side}
                on_vertices = propagate(seeds, live, lambda node: node.side == SHARED)
                steps.append(self._step(over, results_for(on_vertices, "edges"), stored))
        gradients = propagate(sums, live, lambda node: False)
        return Backward(steps, {key.node: gradient for key, gradient in gradients.items()})
