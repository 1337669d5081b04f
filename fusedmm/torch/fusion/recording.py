"""Follows a layer's own code on deferred tensors.

A function that has a rule gives a deferred tensor, and one that has a handler may run a kernel. Any
other gets real tensors. Those are computed by the very calls that were recorded, so the result is
always that of the layer's code, which runs once.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import ROW, Kind, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.patterns import as_softmax
from fusedmm._ir.unsupported import Unsupported
from fusedmm.torch import _compat
from fusedmm.torch._rules import IN_PLACE, PRODUCTS, RULES, VIEWS, call_rule

from .aggregator import Aggregator, has_draws
from .bypasses import Bypasses
from .deferred import Deferred, Term, mapped
from .frame import AllEdges, Leaves, is_ordinary
from .history import Formula, History, Revealed, autograd_context, on_new_thread
from .inputs import Inputs
from .tally import NO_RULE, Need, Tally
from .writes import add_watcher, call_watched, name_of, written_by

_NARROW = 16  # so many attention weights for each edge are computed by a kernel, and stored
_HOOKING = {"register_hook", "retain_grad"}
# After one of these, only the real tensors behave as the layer expects.
_REVEALING = {*_HOOKING, "backward", "grad", "data", "numpy"}
_A_WRITE = Need("a change in place", "another tensor could see it", "make a new tensor instead")
_KEEPER = Need("the layer, which keeps or returns them")


class Recording:
    """The deferred tensors of one layer's call on one ``edge_index``.

    A handler takes the recording, the function, and then the function's own arguments.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        tally: Tally,
        handlers: Mapping[Any, Callable[..., Any]],
        is_trusted: bool,
        kept_by_layer: Callable[[], list[Deferred]],
    ) -> None:
        self.aggregator, self.leaves, self._inputs = aggregator, Leaves(), Inputs(is_trusted)
        self.edges, self.device = aggregator.edge_index.shape[1], aggregator.edge_index.device
        self.ends: dict[Node, int] = {}  # the leaves that are an end of each edge, with its side
        self.is_closed = False
        self._tally, self._handlers, self._is_trusted = tally, handlers, is_trusted
        self._context, self._has_gradient = autograd_context(), torch.is_grad_enabled()
        self._made: list[weakref.ref[Deferred]] = []
        self._kept_by_layer, self._bypasses = kept_by_layer, Bypasses()
        self._kept: dict[Node, Node] = {}  # the leaves that read those tensors' values
        self._replays_all = False
        add_watcher(self)

    # Making deferred tensors

    def deferred(self, term: Term, shape: Any = None) -> Deferred:
        """Make a tensor for the term. One without a node needs its shape."""
        if term.node is not None:
            shape = *term.node.shape[: term.axis], self.edges, *term.node.shape[term.axis :]
        tensor = Deferred(self, term, shape)
        if not self._is_trusted:  # so that C code gets an error, and not a null pointer
            _compat.forbid_address(tensor)
        self._made.append(tensor.aliases[0])
        return self.assign(tensor, term)

    def assign(self, tensor: Deferred, term: Term) -> Deferred:
        """Make the tensor stand for a term, and give it that term's history."""
        tensor.term, tensor.formula = term, None
        if term.value is not None:
            self._link_to_value(tensor)
        elif torch.is_grad_enabled() and (term.node or term.scatter):
            formula = self._formula(term)
            if trained := formula.trained():
                tensor.formula, self._has_gradient = formula, True
                if not self._is_trusted:
                    History.apply(tensor, formula, *trained)  # type: ignore[no-untyped-call]
                    tensor.histories = tensor.own_history(), None
        return tensor

    def _formula(self, term: Term) -> Formula:
        aggregator = self.aggregator
        return Formula(term, self.leaves.given, aggregator.edge_index, aggregator.target_row)

    def _link_to_value(self, tensor: Deferred) -> None:
        value: Any = tensor.term.value
        if value.requires_grad and not (self._is_trusted or torch.is_inference_mode_enabled()):
            with torch.enable_grad():
                History.apply(tensor, None, value)  # type: ignore[no-untyped-call]
        tensor.formula, tensor.histories = None, (tensor.own_history(), value.grad_fn)

    def graph(self) -> Deferred:
        edge_index = self.aggregator.edge_index
        term = Term(None, edge_index.dtype, value=edge_index, is_free=True, role="graph")
        return self.deferred(term, edge_index.shape)

    def per_edge(self, given: Any) -> Any:
        """Defer a tensor with a row for each edge, so that what is made from it is not stored."""
        if isinstance(given, Deferred) or not is_ordinary(given):
            return given
        if given.shape[:1] != (self.edges,) or not given.numel():
            return given
        self.watch(given)
        node = AllEdges(self).node(given)
        return self.deferred(Term(node, given.dtype, value=given, is_free=True))

    # The ordinary tensors that deferred ones depend on

    def hold(self, tensor: Any) -> Any:
        """Return a tensor whose values stay as this one's are now, for as long as they matter."""
        return self._inputs.hold(tensor) if is_ordinary(tensor) else tensor

    def watch(self, tensor: Tensor) -> None:
        """Stop deferring before the tensor changes."""
        self._inputs.watch(tensor)

    def is_snapshot(self, tensor: Tensor) -> bool:
        return self._inputs.is_snapshot(tensor)

    def before_write(self, tensor: Tensor) -> None:
        if self._inputs.shares_memory(tensor):
            self.stop_deferring(_A_WRITE)

    def after_write(self) -> None:
        if self.is_closed and not self._foreign_code():
            for each in self._alive():
                if each.term.value.grad_fn is not each.histories[1]:  # type: ignore[union-attr]
                    self._link_to_value(each)

    # Ending

    def _alive(self) -> list[Deferred]:
        return [each for each in map(_compat.referent, self._made) if each is not None]

    def stop_deferring(self, need: Need) -> None:
        """Compute all that can still be reached. From here on, the layer's code runs as it is."""
        if self.is_closed:
            return
        if reason := self._foreign_code():
            self._give_up(reason)
            return
        self._replays_all = True  # a kernel would skip tensors that the layer is about to touch
        for each in self._alive():
            self._computed(each.term, need)
            self._link_to_value(each)
        self.close()

    def _foreign_code(self) -> str:
        """Return how the layer has left the state that the recording began in, if it has."""
        context = autograd_context()
        if context == self._context:
            return ""
        return next(reason for reason, state in context.items() if state != self._context[reason])

    def _give_up(self, reason: str) -> None:
        """Stop deferring within code that has already noted the deferred tensors' histories."""

        def compute_all() -> None:
            self.aggregator.draws_by_seed = True  # as a formula does
            for each in self._alive():
                if each.formula is not None:
                    each.formula.freeze()
                each.histories = each.histories[0], self._computed(each.term, Need(reason)).grad_fn

        if self._is_trusted and any(each.requires_grad for each in self._alive()):
            raise RuntimeError(f"a library's layer {reason}, unlike any known one; unfuse it")
        if self._has_gradient:
            self._tally.refusal = self._tally.refusal or reason
        self._tally.skipped = reason
        on_new_thread(compute_all)
        self.close()

    def _make_real(self, tensor: Any) -> bool:
        """Turn a deferred tensor into a view of its value, unless autograd has saved it."""
        value = self._real(tensor, _KEEPER)
        for references in (self._made, tensor.aliases):
            references[:] = [each for each in references if _compat.referent(each) is not tensor]
        if _compat.reference_count(tensor) > 1 or weakref.getweakrefs(tensor):
            return False
        with torch.set_grad_enabled(value.requires_grad):
            torch.utils.swap_tensors(tensor, value.view_as(value))  # type: ignore[no-untyped-call]
        return True

    def _store_kept(self) -> None:
        """Make real what the layer keeps anyway, so that all its gradient passes through it."""
        for each in self._kept_by_layer():
            is_own = isinstance(each, Deferred) and each.recorder is self and not self.is_closed
            term: Any = each.term if is_own and each.requires_grad else None
            if term and term.node and term.value is None and not term.is_free:
                with _compat.no_torch_function():
                    is_real = self._make_real(each)
                term.value, term.is_gathered = each if is_real else term.value, False
                self._kept[term.node] = AllEdges(self).stored_node(term)

    def finish(self) -> None:
        """Turn the deferred tensors that the layer has kept or returned into real ones."""
        for each, was_used in [(each, each.term.value is not None) for each in self._alive()]:
            term = each.term
            if self._make_real(each):
                self._bypasses.refuse_later_hooks(term, each, was_used)
        self._bypasses = Bypasses()

    def close(self) -> None:
        self.is_closed = True
        self._inputs.forget()
        self.leaves = Leaves()
        self.aggregator.forget()

    # Following a call

    def call(self, function: Any, arguments: Any, options: Any) -> Any:
        """Defer a call of one of PyTorch's functions if a rule shows how, or else make it."""
        if not (self.is_closed or self._is_trusted) and (reason := self._foreign_code()):
            self._give_up(reason)
        ways, why = [self._handlers[function]] if function in self._handlers else [], NO_RULE
        if function in IN_PLACE or options.get("inplace"):
            ways.append(Recording._in_place)
        elif function in RULES:
            ways.append(Recording._by_rule)
        for way in ways:
            if self.is_closed:
                break
            try:
                return call_rule(way, (self, function, *arguments), options)
            except Unsupported as unsupported:
                if unsupported.reason or why is NO_RULE:
                    # Without its traceback, which would keep the deferred tensors alive.
                    why = Unsupported(unsupported.reason, advice=unsupported.advice)
            except (TypeError, ValueError, IndexError):
                # If the mistake is the layer's, PyTorch's own error says so in the user's terms.
                self._eagerly(function, arguments, options, why)
                raise
        return self._eagerly(function, arguments, options, why)

    def dispatch(self, function: Any, arguments: Any, options: Any) -> Any:
        """Run an operator for code that is not Python. Autograd has recorded it already."""

        def plain(each: Deferred) -> Tensor:
            recorder: Any = each.recorder
            if not recorder.is_closed:
                recorder._give_up("hands its edges' values to code that is not Python")
            return each.term.value.detach()  # type: ignore[union-attr]

        return function(*mapped(plain, Deferred, arguments), **mapped(plain, Deferred, options))

    def _real(self, tensor: Deferred, need: Need) -> Tensor:
        value = self.stored(tensor.term, need)
        if self.is_closed and tensor.own_history() is not tensor.histories[0]:
            if self._foreign_code():
                return value
            with torch.enable_grad():  # code that is not Python has changed the tensor in place
                value = tensor.term.value = Revealed.apply(tensor)  # type: ignore[no-untyped-call]
            tensor.histories = tensor.own_history(), value.grad_fn
        return value

    def _eagerly(self, function: Any, arguments: Any, options: Any, why: Unsupported) -> Any:
        name, written = name_of(function), written_by(function, arguments, options)
        if not (written or name in _REVEALING):
            self._store_kept()
        need, given = Need.of_call(name, why), list[Any]()
        mapped(given.append, Deferred, (arguments, options))
        if name in _REVEALING:
            for each in given:
                if name in _HOOKING:
                    each.recorder._bypasses.refuse_hook(each.term)
                each.recorder.stop_deferring(Need(name, "it needs the real tensor"))
        for target in written:
            if isinstance(target, Deferred) and target.term.node is not None:
                target.recorder.stop_deferring(_A_WRITE)

        def real(each: Any) -> Tensor:
            value: Tensor = each.recorder._real(each, need)
            if each.term.node is not None and not each.recorder.is_closed:
                each.recorder.watch(value)
            return value

        real_arguments, real_options = mapped(real, Deferred, (arguments, options))
        result = call_watched(function, real_arguments, real_options)
        if written:
            is_marked = self._foreign_code()  # an autograd Function must return what it changed
            return next((t for t in given if is_marked and t.term.value is result), result)
        is_new = (
            isinstance(result, Tensor)
            and result.is_floating_point()
            and _compat.base_of(result) is result
        )
        is_per_edge = is_new and result.shape[:1] == (self.edges,) and not self.is_closed
        if is_per_edge and any(each.term.node is not None for each in given):
            self._tally.add_stored(result.numel() // self.edges, need)
        return result

    def _by_rule(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return self.traced(RULES[function], function, arguments, options)

    def traced(self, rule: Any, function: Any, arguments: Any, options: Any) -> Any:
        """Return the deferred results of a rule, which stands for that call of `function`."""
        frame = AllEdges(self)
        arguments, options = (mapped(self.hold, Tensor, part) for part in (arguments, options))
        found = call_rule(rule, (frame, *arguments), options)
        if all(each.term.is_stored for each in frame.tensors if isinstance(each, Deferred)):
            raise Unsupported
        first = arguments[0] if rule in VIEWS and isinstance(arguments[0], Deferred) else None

        def deferred(node: Node, part: int | None) -> Deferred:
            if not node.size:
                raise Unsupported("its result is empty")
            dtype = frame.dtype_of(node, rule in PRODUCTS)
            term = Term.of(node, dtype, function, arguments, options)
            term.part, term.axis = part, frame.edge_axis
            result = self.deferred(term)
            if first is not None:
                term.is_free, term.is_gathered = first.term.is_free, first.term.is_gathered
                term.is_view = True
                first.aliases += result.aliases
                result.aliases = first.aliases
            return result

        if isinstance(found, Node):
            return deferred(as_softmax(found), None)
        return tuple(deferred(node, part) for part, node in enumerate(found))

    def _in_place(self, function: Any, target: Any, /, *others: Any, **options: Any) -> Deferred:
        """Give the tensor a new term, if nothing else could see the change."""
        function = IN_PLACE.get(function, function)
        if not isinstance(target, Deferred) or target.term.node is None or function not in RULES:
            raise Unsupported("it changes a stored tensor")
        if target.requires_grad and not torch.is_grad_enabled():
            raise Unsupported("it changes a tensor behind its gradient's back")
        is_seen = target.term.is_free or target.term.value is not None
        if is_seen or sum(_compat.referent(alias) is not None for alias in target.aliases) > 1:
            raise Unsupported("it changes a view")
        options.pop("inplace", None)
        found = self._by_rule(function, target, *others, **options)
        if (found.shape, found.dtype) != (target.shape, target.dtype):
            raise Unsupported("it changes a shape or a dtype")
        return self.assign(target, found.term)

    # Computing values

    def fused(self, node: Node, rows: int, dtype: torch.dtype) -> Tensor:
        """Run the kernels of a scatter, or of any other node for each edge."""
        self._inputs.check_unchanged()
        if node.op is Op.SCATTER:
            self._store_kept()
        if self.is_closed:
            raise Unsupported
        node = ir.rebuild([node], lambda each: each, self._kept)[node] if self._kept else node
        result = self.aggregator.run(node, rows, dtype, self)
        self._bypasses.add(node, result)
        return result

    def given(self, leaf: Node) -> Tensor | float:
        """Return the leaf's tensor or number."""
        given: Tensor | float = self.leaves.given[leaf]
        return given

    def stored(self, term: Term, need: Need) -> Tensor:
        """Return the term's value, which is computed for that need if it has none yet."""
        if term.value is None and (reason := self._foreign_code()):
            self._give_up(reason)
        value = self._computed(term, need)
        if self.aggregator.draws_by_pytorch:  # no kernel or formula can repeat that mask
            self.stop_deferring(need)
        return value

    def _computed(self, term: Term, need: Need) -> Tensor:
        if term.value is None:
            self._inputs.check_unchanged()
            with term.modes():
                found = self._by_kernel(term)
                term.value = self._replayed(term, need) if found is None else found
            term.function = term.arguments = term.options = None  # so that their memory can go
            term.role = ""  # its value may change now
        return term.value

    def _by_kernel(self, term: Term) -> Tensor | None:
        """Return a softmax's part or its few weights, if a kernel can compute them."""
        try:
            if term.scatter is not None and not self._replays_all:
                source = term.arguments[0]
                is_pending = source.node is not None and source.value is None and not source.is_free
                return self.fused(*term.scatter, term.dtype) if is_pending else None
            if term.node is not None and self._is_cheaper_fused(term, term.node):
                rows = self.aggregator.length(ROW, term.node)
                return self.fused(term.node, rows, term.dtype)
        except Unsupported:
            pass
        return None

    def _is_cheaper_fused(self, term: Term, node: Node) -> bool:
        if node.kind is not Kind.REAL or node.op is Op.SCATTER or term.is_view or term.axis:
            return False
        if self.aggregator.draws_by_seed and has_draws(node):
            return True
        is_narrow = node.size <= _NARROW and not self._replays_all
        return is_narrow and any(each.op is Op.SOFTMAX for each in ir.in_order([node]))

    def _replayed(self, term: Term, need: Need) -> Tensor:
        if term.node is not None and not term.is_free and term.node.kind is Kind.REAL:
            self._tally.add_stored(term.node.size, need)
        is_dropout = term.function in (F.dropout, torch.dropout)
        if is_dropout and self.aggregator.draws_by_seed:
            return self._formula(term)()
        arguments, options = mapped(
            lambda each: self._computed(each, need), Term, (term.arguments, term.options or {})
        )
        found = term.function(*arguments, **options)
        self.aggregator.draws_by_pytorch |= is_dropout and found is not arguments[0]
        result: Tensor = found if term.part is None else found[term.part]
        return result
