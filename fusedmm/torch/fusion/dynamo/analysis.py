"""Finds the calls of a graph that could be deferred: gathers, work on each edge, and scatters.

It follows the graph in order. A call can be deferred if a rule covers it, and its value stays
available to later calls until something writes to a tensor that it was made from, or changes a
mode such as autograd's. From then on, later calls read it as a stored tensor.
"""

import collections
import contextlib
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import EDGE, Kind, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.patterns import NEGLIGIBLE, as_softmax
from fusedmm._ir.unsupported import Unsupported
from fusedmm.torch import _compat
from fusedmm.torch._rules import IN_PLACE, RULES

from ..batch_norm import BatchNorm
from ..frame import KINDS
from ..tally import NO_RULE
from ..writes import name_of, written_by
from .calls import Call, Meta, Size
from .expressions import Expressions, region_of
from .indexing import Gather, Scatter, indexing_in
from .steps import CallFrame, Index, Operands, Step, is_alike, width_of

_MOST_VALUES = 2**16  # for one edge
# PyTorch's backward pass would read the later values, which no kernel knows of.
_CHANGES_DATA = Unsupported("the graph changes a tensor's data in place, unseen by autograd")
_ZEROS = {torch.zeros, torch.zeros_like, Tensor.new_zeros}
_ONES = {torch.ones, torch.ones_like, Tensor.new_ones}
_NEW = ("zeros", "ones", "empty", "full")
# The place of the argument of which these read only the shape and the dtype.
_READ_FOR_SHAPE = {
    **dict.fromkeys([Tensor.size, Tensor.dim, Tensor.numel, Tensor.new_tensor], 0),
    **{getattr(Tensor, f"new_{name}"): 0 for name in _NEW},
    **{getattr(torch, f"{name}_like"): 0 for name in _NEW},
    **dict.fromkeys([Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, Tensor.type_as], 1),
}


def read_for_shape(call: Call) -> Call | None:
    """Return the argument whose values the call does not read, if it has one."""
    place = _READ_FOR_SHAPE.get(call.function, len(call.arguments))
    given = call.arguments[place] if place < len(call.arguments) else None
    is_lone = isinstance(given, Call) and given.is_tensor and call.arguments.count(given) == 1
    keeps_strides = is_lone and name_of(call.function).endswith("_like")
    return given if is_lone and (not keeps_strides or given.example.is_contiguous) else None  # type: ignore[union-attr]


def edge_counts(calls: list[Call]) -> set[Size]:
    """Return the lengths of the index tensors of all the gathers and scatters."""
    found = filter(None, map(indexing_in, calls))
    return {n for each in found if not isinstance(n := each.index.shape[0], int) or n > 1}


def bound(calls: Iterable[Call]) -> list[Call]:
    """Bind each call to those that made its arguments, and return them."""
    by_node = {call.node: call for call in calls}
    for call in by_node.values():
        call.bind(by_node.__getitem__)
    return list(by_node.values())


def _is_plain_factory(call: Call, functions: set[Any]) -> bool:
    is_trained = call.options.get("requires_grad") or call.options.get("out") is not None
    return call.function in functions and call.is_tensor and not is_trained


class Analysis:
    """The steps among a graph's calls, and what else must be known to move their work."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls, self._counts = calls, edge_counts(bound(calls))
        self.steps: dict[Call, Step] = {}
        self.optional: set[Call] = set()  # calls that need not run unless something reads them
        self.obstacles: dict[
            Step, tuple[Call, Unsupported]
        ] = {}  # its first reader that is no step
        self.lengths: dict[Size, tuple[Call, int | None]] = {}  # where each can first be read
        self.last_writes: dict[int, int] = {}  # the position of the last write to each storage
        self.changed_inputs: set[Call] = set()
        self.obstacle: Unsupported | None = None  # to fusing anything
        self._unversioned: set[int] = set()  # the storages whose `data` has been taken
        self._available: dict[Call, Step] = {}
        self._current: dict[fx.Node, Call] = {}
        self._blanks: set[Call] = set()
        self._scatters: dict[Call, Step] = {}  # the calls whose results still are such scatters
        self._views: collections.Counter[int] = collections.Counter()  # of each storage
        self.readers: dict[Call, list[Call]] = collections.defaultdict(list)
        for call in calls:
            call.inputs.clear()
            self._current[call.node] = call
            call.bind(self._current.__getitem__)
            self._follow(call)

    def is_known(self, length: Size, position: int) -> bool:
        """Return whether a length can be read before that position of the graph."""
        return isinstance(length, int) or (
            length in self.lengths and self.lengths[length][0].position < position
        )

    def _follow(self, call: Call) -> None:
        step, why = None, NO_RULE
        try:
            step = self._step_of(call)
        except Unsupported as unsupported:
            why = Unsupported(unsupported.reason, advice=unsupported.advice)
        for given in call.inputs.values():
            self.readers[given].append(call)
            if given is not read_for_shape(call):
                self._blanks.discard(given)
                if step is None and given in self._available:
                    self.obstacles.setdefault(self._available[given], (call, why))
        if step is not None:
            self.steps[call] = step
        if step is None or step.scatter is not None:
            self._note_stored(call, step)
        else:
            if step.norm is not None:
                self._note_effects(call)
            self._available[call] = step
        if step is not None and (step.is_in_place and (step.starts_blank or not step.scatter)):
            self._redirect(call.arguments[0], call)
        else:
            self._views.update(call.storages)

    def _redirect(self, target: Call, call: Call) -> None:
        """Have all that follows read the call's result, in place of the tensor that it changed."""
        self._current.update({n: call for n, each in self._current.items() if each is target})

    def _note_stored(self, call: Call, step: Step | None) -> None:
        if call.is_tensor:
            for axis, length in enumerate(call.shape):
                if step is None and not _is_plain_factory(call, _ZEROS):
                    self.lengths.setdefault(length, (call, axis))
        elif isinstance(call.example, sympy.Expr):
            self.lengths.setdefault(call.example, (call, None))
        if _is_plain_factory(call, _ZEROS) and call.example.is_contiguous:
            self._blanks.add(call)
            self.optional.add(call)
        if step is not None and step.starts_blank:
            self._scatters[call] = step
        elif self._is_padded_total(call):
            self._scatters[call] = self._scatters[call.arguments[0]]
        elif not call.is_input and call.node.op != "output":
            self._note_effects(call)

    def _is_padded_total(self, call: Call) -> bool:
        if call.function not in (Tensor.__add__, Tensor.add, torch.add) or call.options:
            return False
        total, padding = call.arguments[:2]
        is_tiny = isinstance(padding, float) and abs(padding) <= NEGLIGIBLE
        return is_tiny and total in self._scatters and self._scatters[total].scatter.reduce == "sum"  # type: ignore[union-attr]

    def _note_effects(self, call: Call) -> None:
        if _compat.is_data_read(call.function):  # whose result shares its storage, as a view's does
            self._unversioned |= call.storages
            return
        written: list[Call] = written_by(call.function, call.arguments, call.options, Call)
        storages = {storage for each in written for storage in each.storages}
        if storages & self._unversioned:
            self.obstacle = _CHANGES_DATA
        if call.function is not F.batch_norm:
            self.changed_inputs.update(c for c in self._inputs() if c.storages & storages)
        name = name_of(call.function)
        is_check = "assert" in name or "check" in name or name == "__setitem__"
        changes_mode = call.example is None and not call.storages and not is_check
        self.last_writes.update(dict.fromkeys(storages, call.position))
        if storages or changes_mode:
            for known in (self._available, self._scatters):
                for earlier, step in list(known.items()):
                    if changes_mode or storages & (step.storages | earlier.storages):
                        del known[earlier]

    def _inputs(self) -> list[Call]:
        return [call for call in self.calls if call.is_input and call.is_tensor]

    # Making a step of a call

    def _step_of(self, call: Call) -> Step | None:
        if found := indexing_in(call):
            step = (
                self._gather(call, found)
                if isinstance(found, Gather)
                else self._scatter(call, found)
            )
        elif call.function is operator.getitem and call.arguments[0] in self._available:
            step = self._part(call)
        else:
            step = self._norm(call) or self._edgewise(call)
        if step is not None:
            if not self.is_known(step.edges, call.position):
                return None
            step.storages = call.storages.union(
                *(each.storages for each in step.stored), *(each.storages for each in step.deferred)
            )
        return step

    def _new_step(self, call: Call, example: Meta) -> Step:
        if not all(type(length) is int for length in example.shape[1:]):
            raise Unsupported("its width is as variable as a number of vertices or edges")
        if not 0 < width_of(example) <= _MOST_VALUES:
            raise Unsupported("it has no values for an edge, or very many")
        return Step(call, example.shape[0], width_of(example))

    def _index(self, found: Gather | Scatter) -> Index:
        """Return the end of the edges that a gather's or a scatter's index repeats."""
        call = found.index
        while call.ndim > 1 and call in self._available:
            step = self._available[call]
            (call,) = [each.call for each in step.deferred] or step.stored
        if call.shape[1:].count(1) < call.ndim - 1:
            raise Unsupported("its index is not the same along each row")
        (storage,) = call.storages
        key: Hashable = storage, self.last_writes.get(storage), call.example.place[:2], call.dtype
        return Index((key, call.shape[0]), found.table.shape[0], call)

    def _gather(self, call: Call, gather: Gather) -> Step | None:
        if call.shape[0] not in self._counts:
            return None
        step = self._new_step(call, call.example)
        step.gather, step.index, step.dtype = gather, self._index(gather), call.dtype
        step.stored = [gather.table, step.index.call]
        return step if self.is_known(step.index.length, call.position) else None

    def _scatter(self, call: Call, scatter: Scatter) -> Step | None:
        if scatter.source.shape[0] not in self._counts:
            return None
        step = self._new_step(call, scatter.source.example)
        step.scatter, step.index, step.dtype = scatter, self._index(scatter), call.dtype
        step.is_in_place = name_of(call.function).endswith("_")
        step.starts_blank, step.stored = scatter.table in self._blanks, [step.index.call]
        self._read(step, scatter.source)
        return step if self.is_known(step.index.length, call.position) else None

    def _read(self, step: Step, call: Call) -> None:
        """Note that the step reads a tensor with a row for each edge."""
        known = self._available.get(call)
        if known is None and call not in step.stored:
            step.stored.append(call)
        elif known is not None and known not in step.deferred:
            step.deferred.append(known)

    def _part(self, call: Call) -> Step | None:
        whole, part = self._available[call.arguments[0]], call.arguments[1]
        if not isinstance(part, int) or not call.is_tensor:
            return None
        step = self._new_step(call, call.example)
        step.deferred, step.part, step.is_view, step.dtype = [whole], part, True, whole.dtype
        return step

    def _norm(self, call: Call) -> Step | None:
        """Return the step for a batch norm over all edges of values that need not be stored."""
        if call.function is not F.batch_norm or not call.is_tensor:
            return None
        norm = BatchNorm(*call.arguments, **call.options)
        values = self._available.get(norm.input)
        if values is None or not all(each.is_tensor for each in norm.tensors):
            return None
        if not norm.is_plain_training() or not values.dtype == call.dtype == norm.input.dtype:
            return None
        step = self._new_step(call, call.example)
        step.norm, step.deferred, step.stored = norm, [values], norm.tensors
        step.dtype, step.cost = call.dtype, 3 * step.size
        return step

    def _edgewise(self, call: Call) -> Step | None:
        """Return the step for a call that works on each edge by itself, if a rule covers it."""
        examples = [call.example] if call.is_tensor else call.example
        if not isinstance(examples, tuple | list) or not examples:
            return None
        if not all(isinstance(each, Meta) and each.shape for each in examples):
            raise _across_or_no_rule(call)
        if call.is_input or examples[0].shape[0] not in self._counts:
            raise _across_or_no_rule(call)
        step = self._new_step(call, examples[0])
        if _is_plain_factory(call, _ONES):
            step.constant, step.dtype = 1, call.dtype if step.is_real else None
            return step if step.is_real else None
        step.function = IN_PLACE.get(call.function, call.function)
        step.is_in_place = step.function is not call.function or bool(call.options.get("inplace"))
        if step.function not in RULES:
            return None
        if step.is_in_place:
            target = self._available.get(call.arguments[0])
            if target is None or target.is_view or any(self._views[s] > 1 for s in call.storages):
                raise Unsupported("it changes a stored tensor, or one that has a view")
        else:
            step.is_view = any(call.storages & each.storages for each in call.inputs.values())
        self._trace(step, examples)
        is_integer = KINDS[examples[0].dtype] is Kind.INTEGER
        is_spread = (
            call.is_tensor and call.ndim > 1 and (step.is_view or call.function is Tensor.repeat)
        )
        if is_integer and not (is_spread and len(step.deferred + step.stored) == 1):
            return None
        return self._as_softmax(step) or step

    def _trace(self, step: Step, examples: Any) -> None:
        """Apply the step's rule to its arguments alone, to see that it can, and what it costs."""
        operands, dtypes = Operands(), set[torch.dtype | None]()

        def per_edge(call: Call) -> Node:
            self._read(step, call)
            dtypes.add(self._available[call].dtype if call in self._available else None)
            return operands.tensor(call, call.shape[1:], EDGE)

        try:
            found = CallFrame(step, operands, per_edge).result()
        except Unsupported:
            raise
        except (TypeError, ValueError, IndexError, AttributeError):  # as from a symbol for an int
            raise Unsupported("its arguments are unusual") from None
        nodes = [found] if isinstance(found, Node) else list(found)
        pairs = zip(nodes, examples, strict=False)
        if len(nodes) != len(examples) or not all(is_alike(*pair, step.edges) for pair in pairs):
            raise Unsupported("it works across the edges")
        for leaf, given in operands.given.items():
            if isinstance(given, Call):
                step.stored += [given] if leaf.side == ir.SHARED else []
                dtypes.add(given.dtype if given.ndim and given.dtype.is_floating_point else None)
            elif isinstance(given, sympy.Expr):
                if not self.is_known(given, step.call.position):
                    raise Unsupported("it reads a number that the graph does not name")
                step.symbols.append(given)
        dtypes.add(examples[0].dtype if examples[0].dtype.is_floating_point else None)
        if len(dtypes := dtypes - {None}) > 1:
            raise Unsupported("it computes in two precisions")
        own = [node for node in ir.in_order(nodes) if node.side]
        step.dtype, step.cost = next(iter(dtypes), None), sum(map(ir.cost, own))

    def _as_softmax(self, quotient: Step) -> Step | None:
        """Return one step for a softmax over each row's edges, if this is that softmax's last."""
        total = quotient.deferred[-1] if len(quotient.deferred) == 2 else None
        if total is None or total.gather is None or total.gather.table not in self._scatters:
            return None
        assert total.index is not None
        scatters = {call: step for call, step in self._scatters.items() if step.is_bare_reduction}
        expressions = Expressions(_EveryIndex(), (), scatters)
        with contextlib.suppress(Unsupported):
            node = as_softmax(expressions.node(quotient))
            if node.op is not Op.SOFTMAX:
                return None
            earlier = region_of(quotient, ())
            scores = [step for step in earlier if expressions.nodes[step] is node.args[0]]
            between = self._between(scores[0].call, quotient.call) if scores else None
            indices = {self.steps[c].index for c in between or () if c in self.steps} - {None}
            if between is None or indices != {total.index}:
                return None
            self.optional |= between
            quotient.deferred, quotient.stored = scores[:1], [total.index.call]
            quotient.is_softmax, quotient.index = True, total.index
            quotient.cost, quotient.storages = 8 * ir.COSTS[Op.EXP] * quotient.size, total.storages
            return quotient
        return None

    def _between(self, first: Call, last: Call) -> set[Call] | None:
        """Return the tensors on the ways from one call to another, if nothing else reads them."""
        after = {first}
        for call in self.calls[first.position + 1 : last.position]:
            if call.storages and not after.isdisjoint(call.inputs.values()):
                after.add(call)
        between, pending = set[Call](), [last]
        while pending:
            reached = (after & set(pending.pop().inputs.values())) - between - {first}
            between |= reached
            pending += reached
        own = {call.node for call in (*between, last)}
        readers = {user for call in between for user in call.node.users} - own
        values = [self.calls[k] for k, c in enumerate(self.calls) if c.node in readers]
        return None if any(c.storages or c.example is None for c in values) else between


class _EveryIndex(dict[Index, int]):
    """Gives every index the same side, for an expression that is only looked at."""

    def __contains__(self, index: object) -> bool:
        return True

    def __missing__(self, index: Index) -> int:
        return ir.COLUMN


def _across_or_no_rule(call: Call) -> Unsupported:
    return Unsupported("it works across the edges") if call.function in RULES else NO_RULE
