"""Writes the graph in which each selected stretch is one call."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch import fx

from fusedmm._ir.expression import Node
from fusedmm._ir.kernels import leaves_of

from ..batch_norm import moments_about
from .analysis import read_for_shape
from .calls import Call, Size
from .execution import Combiner, Fitter, Planner, StretchRunner, check_index, new_seed, with_shape
from .expressions import Expressions, Stretch
from .selection import Selection
from .steps import Index, Seed, Statistic, Step


class Rewriting:
    """Makes `module`, the new graph, and has the runner of each stretch by its last call."""

    def __init__(
        self, original: fx.GraphModule, selection: Selection, wrap: Callable[[Any], Any]
    ) -> None:
        """`wrap` decorates each of our own functions that the graph calls."""
        self._selection, self._analysis, self._wrap = selection, selection.analysis, wrap
        self._graph = fx.Graph()
        self._nodes: dict[Call | Seed | Statistic, fx.Node] = {}
        self._plans: dict[tuple[Index, Index | None], fx.Node] = {}
        self.runners: dict[Call, StretchRunner] = {}
        calls = self._analysis.calls
        outside = [*(call for call in calls if call.is_input), *calls[-1].inputs.values()]
        self._shared = set(self._analysis.last_writes).union(*(call.storages for call in outside))
        for call in calls:
            if call in selection.norms:
                self._fit(selection.norms[call])
            if call in selection.stretches:
                self._nodes[call] = self._fused(selection.stretches[call])
            elif call in selection.needed:
                self._nodes[call] = self._copied(call)
        self.module = fx.GraphModule(original, self._graph)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        def fused(*given: Any) -> Any:  # FX can name a function, but not any callable
            return function(*given)

        return self._graph.call_function(self._wrap(fused), arguments)

    def _length(self, length: Size) -> Any:
        if not isinstance(length, sympy.Expr):
            return length
        call, axis = self._analysis.lengths[length]
        node = self._nodes[call]
        return node if axis is None else self._graph.call_method("size", (node, axis))

    def _copied(self, call: Call) -> fx.Node:
        step = self._analysis.steps.get(call)

        def argument(node: fx.Node) -> fx.Node:
            given = call.inputs[node]
            if given not in self._nodes:
                assert given is read_for_shape(call)
                shape = list(map(self._length, given.shape))
                return self._graph.call_function(
                    with_shape, (shape, given.dtype, given.example.device)
                )
            if step is not None and self._must_keep(given, step):
                return self._graph.call_method("clone", (self._nodes[given],))
            return self._nodes[given]

        return self._graph.node_copy(call.node, argument)

    def _must_keep(self, given: Call, step: Step) -> bool:
        """Return whether a step would overwrite a tensor that a stretch may read afterwards."""
        is_overwritten = step.is_in_place and not step.scatter and given is step.call.arguments[0]
        return is_overwritten and len(self._analysis.readers[given]) > 1

    def _plan(self, rows: Index, columns: Index | None) -> tuple[fx.Node, bool]:
        """Return the node of a plan between these ends, and whether it has them the other way."""
        if columns is not None and (columns, rows) in self._plans:
            return self._plans[columns, rows], True
        if (rows, columns) not in self._plans:
            ends, steps = [rows] if columns is None else [rows, columns], self._analysis.steps
            uses = [[step for step in steps.values() if step.index == end] for end in ends]
            probes = [
                [use.probe for step in own if (use := step.gather or step.scatter)] for own in uses
            ]
            inputs = [call for call in self._nodes if isinstance(call, Call) and call.is_input]
            holder = next((self._nodes[call] for call in inputs if call.is_parameter), None)
            lengths = [self._length(end.length) for end in ends]
            indices = [self._nodes[end.call] for end in ends]
            self._plans[rows, columns] = self._call(Planner(probes), holder, lengths, *indices)
        return self._plans[rows, columns], False

    def _operand(self, given: Call | Seed | Statistic | sympy.Expr) -> Any:
        if isinstance(given, Seed) and given not in self._nodes:
            self._nodes[given] = self._call(new_seed)
        return self._length(given) if isinstance(given, sympy.Expr) else self._nodes[given]

    def _runner(
        self, stretch: Stretch, root: Node, given: dict[Node, Any]
    ) -> tuple[StretchRunner, fx.Node, list[Any]]:
        """Return an expression's runner, the node of its plan, and what its operands stand for."""
        read = {leaf: given[leaf] for leaf in given if leaf in leaves_of(root)}
        numbers = {leaf: n for leaf, n in read.items() if isinstance(n, int | float)}
        is_private = {
            leaf: not isinstance(each, Call) or each.storages.isdisjoint(self._shared)
            for leaf, each in read.items()
            if leaf not in numbers
        }
        plan, is_transposed = self._plan(stretch.rows, self._selection.partner(stretch))
        for step in stretch.steps:
            if step.gather and step.index and step.index not in stretch.sides:
                check = functools.partial(check_index, step.gather.probe)
                self._call(check, self._nodes[step.index.call], step.index.length)
        runner = StretchRunner(root, stretch.last.call.dtype, numbers, is_private, is_transposed)
        return runner, plan, [read[leaf] for leaf in is_private]

    def _fit(self, stretch: Stretch) -> None:
        """Add the pass that finds a batch norm's statistics."""
        step, expressions = stretch.last, Expressions(stretch.sides, self._selection.stored)
        assert step.norm is not None
        values = expressions.node(step.deferred[0])
        root = moments_about(values, expressions.statistic(step, 0))
        # The centre is the last operand, and the fitter passes it.
        runner, plan, (*operands, _) = self._runner(stretch, root, expressions.operands.given)
        tensors = [each and self._nodes[each] for each in step.norm[1:5]]
        fitter = Fitter(runner, step.norm)
        fitted = self._call(fitter, plan, tensors, *map(self._operand, operands))
        for place in range(3):
            part = self._graph.call_function(operator.getitem, (fitted, place))
            self._nodes[Statistic(step.call, place)] = part

    def _fused(self, stretch: Stretch) -> fx.Node:
        last, expressions = stretch.last, Expressions(stretch.sides, self._selection.stored)
        root = expressions.node(last)
        runner, plan, operands = self._runner(stretch, root, expressions.operands.given)
        self.runners[last.call] = runner
        result = self._call(runner, plan, *map(self._operand, operands))
        if (scatter := last.scatter) is None or last.is_bare_reduction:
            return result
        reduction = scatter.reduce, scatter.include_self
        combiner = Combiner(*reduction, last.is_in_place, runner.is_transposed)
        out = None if last.starts_blank else self._nodes[scatter.table]
        return self._call(combiner, plan, result, out)
