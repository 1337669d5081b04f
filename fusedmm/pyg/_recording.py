"""Follows a layer's own code on deferred tensors.

A function that has a rule gives a deferred tensor, and one that has a handler may run a kernel. Any
other gets real tensors. Those are computed by the very calls that were recorded, so the result is
always that of the layer's code.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import ROW, Kind, Node
from fusedmm.torch._rules import PRODUCTS, RULES, VIEWS, canonical

from ._aggregator import Aggregator
from ._deferred import Declined, Deferred, Term, Unfusable, mapped
from ._frame import AllEdges, Leaves, is_ordinary
from ._outcome import Tally

_NARROW = 16  # so many attention weights for each edge are computed by a kernel, and stored
_IN_PLACE = {
    getattr(Tensor, own): getattr(Tensor, other)
    for own, other in [
        *((f"{name}_", name) for name in dir(Tensor) if hasattr(Tensor, f"{name}_")),
        *((f"__i{name}__", f"__{name}__") for name in ("add", "sub", "mul", "truediv", "pow")),
    ]
    if getattr(Tensor, other) in RULES and RULES[getattr(Tensor, other)] not in VIEWS
} | {torch.relu_: torch.relu, F.leaky_relu_: F.leaky_relu, F.elu_: F.elu}
_ASSIGNMENTS = {"__setitem__", *(f"__i{name[2:]}" for name in dir(int) if name.startswith("__"))}
# After one of these, only the real tensors behave as the layer expects.
_REVEALING = {"register_hook", "retain_grad", "backward", "grad", "data", "numpy", "__set__"}
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def changed_by(function: Any, arguments: Any, options: Any) -> Any:
    """The argument that the call changes in place, if any."""
    name = name_of(function)
    is_marked = name.endswith("_") and not name.startswith("_")
    changes = arguments and (is_marked or name in _ASSIGNMENTS or options.get("inplace"))
    return arguments[0] if changes else options.get("out")


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Recording:
    """Of the steps of one layer's call on one ``edge_index``.

    A handler takes the recording, the function, and then the function's own arguments.
    """

    def __init__(
        self, aggregator: Aggregator, tally: Tally, handlers: Mapping[Any, Callable[..., Any]]
    ) -> None:
        self.aggregator, self.leaves = aggregator, Leaves()
        self.edges = aggregator.edge_index.shape[1]
        self.ends: dict[Node, int] = {}  # the leaves that are an end of each edge, with its side
        self._tally, self._handlers = tally, handlers
        self._began_with_gradient, self.is_closed = torch.is_grad_enabled(), False
        self._hooks = _saving_hooks(False)
        self._watched: dict[int, tuple[Tensor, int]] = {}
        self._made: list[weakref.ref[Deferred]] = []

    def deferred(self, term: Term, is_trained: bool, shape: Any = None) -> Deferred:
        if term.node is not None:
            shape = *term.node.shape[: term.axis], self.edges, *term.node.shape[term.axis :]
        found = Deferred(self, term, shape, is_trained and torch.is_grad_enabled())
        self._made.append(found.aliases[0])
        return found

    def graph(self) -> Deferred:
        edge_index = self.aggregator.edge_index
        term = Term(None, edge_index.dtype, value=edge_index, is_free=True, role="graph")
        return self.deferred(term, False, edge_index.shape)

    def per_edge(self, given: Any) -> Any:
        """Deferred if it has a row for each edge, so that what is made from it is not stored."""
        if not is_ordinary(given) or given.shape[:1] != (self.edges,) or not given.numel():
            return given
        term = Term(AllEdges(self).node(given), given.dtype, value=given, is_free=True)
        return self.deferred(term, given.requires_grad)

    def needs_gradient(self) -> bool:
        return self._began_with_gradient

    def give_up(self, reason: str) -> Unfusable:
        self._tally.refusal = self._tally.refusal or reason
        return Unfusable(reason)

    def watch(self, tensor: Tensor) -> None:
        if id(tensor) not in self._watched:
            self._watched[id(tensor)] = tensor, _version(tensor)

    def _check_unchanged(self) -> None:
        if any(_version(tensor) != version for tensor, version in self._watched.values()):
            raise self.give_up("changes a tensor in place while its edges' values depend on it")

    def _alive(self) -> list[Deferred]:
        return [each for each in (made() for made in self._made) if each is not None]

    def stop_deferring(self, user: str) -> None:
        """Compute all that can still be reached. From here on, the layer's code runs as it is."""
        for each in self._alive():
            self.stored(each.term, user)
        self.close()

    def before_change(self, tensor: Tensor) -> None:
        memory = tensor.untyped_storage().data_ptr()
        if any(each.untyped_storage().data_ptr() == memory for each, _ in self._watched.values()):
            self.stop_deferring("a change in place")

    def finish(self) -> None:
        """Turn the deferred tensors that the layer has kept or returned into real ones."""
        kept = self._alive()
        values = [self.stored(each.term, "the layer, which keeps them") for each in kept]
        self._made.clear()
        for each in kept:
            each.aliases.clear()
        for each, value in zip(kept, values, strict=True):
            try:
                torch.utils.swap_tensors(each, value.view_as(value))  # type: ignore[no-untyped-call]
            except RuntimeError:  # something else refers to it, so it goes on standing in
                continue

    def close(self) -> None:
        self.is_closed = True
        self._watched.clear()
        self.leaves = Leaves()  # a softmax's terms refer back to the recording
        self.aggregator.forget()

    def call(self, function: Any, arguments: Any, options: Any) -> Any:
        if self._began_with_gradient and not torch._C._is_fwd_grad_enabled():
            raise self.give_up("hands its edges' values to an autograd Function")
        if self.is_closed:
            return self._eagerly(function, arguments, options, "")
        if self._began_with_gradient and _saving_hooks(False) != self._hooks:
            raise self.give_up("checkpoints a part of its message")
        ways, why = [self._handlers[function]] if function in self._handlers else [], ""
        if function in _IN_PLACE or options.get("inplace"):
            ways.append(Recording._in_place)
        elif function in RULES:
            ways.append(Recording._by_rule)
        for way in ways:
            try:
                return way(self, function, *arguments, **options)
            except (TypeError, ValueError, IndexError, ArithmeticError) as error:
                # The real call follows, and raises if the fault is the layer's.
                is_ours = isinstance(error, Declined) or str(error).startswith("fn ")
                why = str(error) if is_ours else ""
        return self._eagerly(function, arguments, options, why)

    def _eagerly(self, function: Any, arguments: Any, options: Any, why: str) -> Any:
        changed, name = changed_by(function, arguments, options), name_of(function)
        user, per_edge = name + (f" ({why.removeprefix('fn ')})" if why else ""), []
        if name in _REVEALING:
            self.stop_deferring(name)
        elif isinstance(changed, Deferred) and changed.term.node is not None:
            changed.recorder.stop_deferring("a change in place")
        elif isinstance(changed, Deferred):
            self.before_change(changed.recorder.stored(changed.term, user))

        def real(each: Deferred) -> Tensor:
            value = each.recorder.stored(each.term, user)
            if each.term.node is not None and not self.is_closed:
                each.recorder.watch(value)
                per_edge.append(value)
            return value

        result = function(*mapped(real, Deferred, arguments), **mapped(real, Deferred, options))
        is_new = isinstance(result, Tensor) and result.is_floating_point() and result._base is None
        if per_edge and is_new and result.shape[:1] == (self.edges,) and changed is None:
            self._tally.add_stored(result.numel() // self.edges, user)
        return result

    def _by_rule(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return self.traced(RULES[function], function, arguments, options)

    def traced(self, rule: Any, function: Any, arguments: Any, options: Any) -> Any:
        frame = AllEdges(self)
        found = rule(frame, *arguments, **canonical(options))
        if all(each.term.is_stored for each in frame.tensors if isinstance(each, Deferred)):
            raise Declined
        is_trained = any(each.requires_grad for each in frame.tensors)
        first = arguments[0] if rule in VIEWS and isinstance(arguments[0], Deferred) else None

        def deferred(node: Node, part: int | None) -> Deferred:
            if not node.size:
                raise Declined("its result is empty")
            term = Term.of(
                node, frame.dtype_of(node, rule in PRODUCTS), function, arguments, options
            )
            term.part, term.axis = part, frame.edge_axis
            result = self.deferred(
                term, is_trained and node.kind is Kind.REAL and node.op != "detach"
            )
            if first is not None:
                term.is_free, term.is_gathered = first.term.is_free, first.term.is_gathered
                first.aliases += result.aliases
                result.aliases = first.aliases
            return result

        if isinstance(found, Node):
            return deferred(found, None)
        return tuple(deferred(node, part) for part, node in enumerate(found))

    def _in_place(self, function: Any, target: Any, /, *others: Any, **options: Any) -> Deferred:
        """The tensor gets a new term, if nothing else could see the change."""
        function = _IN_PLACE.get(function, function)
        if not isinstance(target, Deferred) or target.term.node is None or function not in RULES:
            raise Declined("it changes a stored tensor")
        if target.requires_grad and not torch.is_grad_enabled():
            raise Declined("it changes a tensor behind its gradient's back")
        is_seen = target.term.is_free or target.term.value is not None
        if is_seen or sum(alias() is not None for alias in target.aliases) > 1:
            raise Declined("it changes a view")
        options.pop("inplace", None)
        found = self._by_rule(function, target, *others, **options)
        if (found.shape, found.dtype) != (target.shape, target.dtype):
            raise Declined("it changes a shape or a dtype")
        target.become(found.term, found.requires_grad)
        return target

    def fused(self, node: Node, how: str, rows: int, dtype: torch.dtype) -> Tensor:
        if self.is_closed:
            raise Declined
        self._check_unchanged()
        return self.aggregator.run(node, how, rows, dtype, self._given)

    def _given(self, leaf: Node) -> Any:
        given = self.leaves.given[leaf]
        if isinstance(given, Term):
            self.watch(given := self.stored(given, "softmax"))
        return given

    def stored(self, term: Term, user: str) -> Tensor:
        """The term's value, which `user` needs."""
        if term.value is None:
            self._check_unchanged()
            with term.modes():
                found = self._by_kernel(term)
                term.value = self._replayed(term, user) if found is None else found
            term.function = term.arguments = term.options = None  # so that their memory can go
            term.role = ""  # its value may change now
        return term.value

    def _by_kernel(self, term: Term) -> Tensor | None:
        """For a narrow softmax; and for dropout that a kernel has drawn, to draw it alike."""
        node = term.node
        if not node or node.kind is not Kind.REAL or term.is_free or term.axis or self.is_closed:
            return None
        ops = {each.op for each in ir.in_order([node])}
        if ("draw" in ops and self.aggregator.has_run) or (
            "softmax" in ops and node.size <= _NARROW
        ):
            try:
                return self.fused(node, "edges", self.aggregator.length(ROW, node), term.dtype)
            except Declined:
                pass
        return None

    def _replayed(self, term: Term, user: str) -> Tensor:
        if term.node is not None and not term.is_free and term.node.kind is Kind.REAL:
            self._tally.add_stored(term.node.size, user)
        arguments, options = mapped(
            lambda each: self.stored(each, user), Term, (term.arguments, term.options or {})
        )
        found = term.function(*arguments, **options)
        if term.function in (F.dropout, torch.dropout) and found is not arguments[0]:
            self.aggregator.has_drawn = True
        result: Tensor = found if term.part is None else found[term.part]
        return result
