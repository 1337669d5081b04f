"""Takes over a layer's steps on the instance, and decides for each call who runs it."""

import copy
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from fusedmm._api.plan import Plan
from fusedmm.torch import _compat, _plain
from fusedmm.torch._handles import Distributed
from fusedmm.torch.fusion.deferred import mapped
from fusedmm.torch.fusion.tally import Outcome

from . import _adjacency, _costs, _prebuilt, _relational
from ._call import Call, current_lookup, edge_count, graph_among, running
from ._holders import distributed_in, entry_points, holders_of
from ._outcome import NOT_CALLED, OUTCOME, TOO_SMALL, layers_of
from ._transforms import with_cached_transforms

_Model = TypeVar("_Model", bound=torch.nn.Module)

STEPS = ("propagate", "edge_updater")
_COPIERS = ("__prepare_scriptable__", "_replicate_for_data_parallel")
_REFUSAL = "_fusedmm_refusal"  # the layer's attribute
_PICKLE_VERSION = 1

_IN_ONE_GRAPH: Outcome = False, "PyTorch is compiling or exporting it as one graph"


def run_fused(
    layer: MessagePassing, function: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    """Call `function` as a method, with the layer's steps fused as far as they can be."""
    _put_on(layer, *STEPS)  # PyG replaces them whenever it starts or stops explaining
    function = types.MethodType(with_cached_transforms(function, current_lookup), layer)
    passed = *arguments, *options.values()
    if isinstance(graph := graph_among(passed), Plan):
        edge_index = _adjacency.edges_of_plan(graph)
        arguments, options = mapped(lambda _: edge_index, Plan, (arguments, options))
        graph = edge_index
    refusal = vars(layer).get(_REFUSAL, "")
    if _compat.MISSING:
        refusal = f"this PyTorch has no {_compat.MISSING[0]}; upgrade fusedmm"
    elif _plain.is_needed() or _compat.dispatch_modes():
        refusal = "a transform of PyTorch's is running, such as vmap, jvp or tracing"
    elif layer.explain:
        refusal = "PyG is explaining it"
    call = Call(layer, graph, refusal)
    result = call.run(function, arguments, options)
    # A checkpoint repeats this call in the backward pass, and needs it to run alike.
    if call.tally.refusal and _compat.saving_hooks() is None:
        vars(layer)[_REFUSAL] = call.tally.refusal
    return result


_run_outside_the_graph = torch.compiler.disable(run_fused)  # type: ignore[no-untyped-call]


def forward_fused(
    layer: MessagePassing,
    forward: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """Run a layer's `forward`. It is unbound, as PyTorch looks a bound one up after a break."""
    passed = (*arguments, *options.values()) if options else arguments
    graph = graph_among(passed)
    if isinstance(graph, Distributed):
        _put_on(layer, *STEPS)
        return graph.run_layer(layer, forward, arguments, options)
    is_list = isinstance(graph, Tensor) and graph.layout == torch.strided
    is_eager = not torch.compiler.is_compiling() and not _compat.MISSING
    if is_eager and (steps := _prebuilt.for_stock_call(layer, forward, arguments, options)):
        return steps.run(forward)
    if is_eager and _relational.applies(layer, forward, graph):
        forward = _relational.forward
    elif is_list and _costs.is_small(layer, graph.shape[1], passed, _costs.result_width(layer)):
        if getattr(layer, OUTCOME, None) != TOO_SMALL:
            setattr(layer, OUTCOME, TOO_SMALL)
            if not torch.compiler.is_compiling():
                _take_off(vars(layer), *STEPS)  # they would cost some microseconds at each call
        return forward(layer, *arguments, **options)
    if not torch.compiler.is_compiling():
        return run_fused(layer, forward, *arguments, **options)
    if torch.compiler.is_dynamo_compiling() and _compat.may_break_graph():
        return _run_outside_the_graph(layer, forward, *arguments, **options)
    setattr(layer, OUTCOME, _IN_ONE_GRAPH)
    return forward(layer, *arguments, **options)


class FusedMethod:
    """Replaces a method on one instance. `earlier` is the attribute that it displaced, if any."""

    def __init__(self, layer: MessagePassing, name: str, earlier: Any = None) -> None:
        self.__self__, self.__name__, self.earlier = layer, name, earlier

    @property
    def __wrapped__(self) -> Any:
        layer = self.__self__
        return self.earlier or getattr(type(layer), self.__name__).__get__(layer)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> object:
        """Look like a function to code that inspects a method, as ``torch.export`` does."""
        if name not in ("__code__", "__annotations__", "__globals__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class _Forward(FusedMethod):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        layer = self.__self__
        # On a small graph each microsecond shows, so the usual call is settled here.
        was_small = layer.__dict__.get(OUTCOME) == TOO_SMALL and self.earlier is None
        if was_small and len(arguments) > 1 and _is_tiny(layer, arguments[1]):
            return type(layer).forward(layer, *arguments, **options)
        forward = type(layer).forward if self.earlier is None else _earlier_forward
        return forward_fused(layer, forward, arguments, options)


class _ModelMethod(FusedMethod):
    """Replaces a method of a module that holds layers, so that its work can see all ranks."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model = self.__self__
        if Distributed.is_in_use and (graph := self._graph(arguments, options)):
            return graph.run_model(self.__wrapped__, arguments, options)
        if self.earlier is not None:
            return self.earlier(*arguments, **options)
        return getattr(type(model), self.__name__)(model, *arguments, **options)

    def _graph(
        self, arguments: tuple[object, ...], options: dict[str, object]
    ) -> Distributed | None:
        if self.__name__ == "forward":
            return distributed_in([arguments, options, vars(self.__self__)])
        # Another method that gets a whole batch is a training step, whose loss is one rank's.
        passed = *arguments, *options.values()
        return next((value for value in passed if isinstance(value, Distributed)), None)


def _earlier_forward(layer: MessagePassing, /, *arguments: Any, **options: Any) -> Any:
    return vars(layer)["forward"].earlier(*arguments, **options)


def _named_step(layer: MessagePassing, name: str, /, *arguments: Any, **options: Any) -> Any:
    return getattr(layer, name)(*arguments, **options)


class _Step(FusedMethod):
    def __call__(self, edge_index: Any, *rest: Any, **options: Any) -> Any:
        layer, call = self.__self__, None if torch.compiler.is_compiling() else running.call
        if call is not None and call.layer is layer:
            return call.step(self.__name__, self.__wrapped__, edge_index, *rest, **options)
        if isinstance(edge_index, Distributed):
            arguments = self.__name__, edge_index, *rest
            return edge_index.run_layer(layer, _named_step, arguments, options)
        if not torch.compiler.is_compiling() and running.ranks is not None:
            return running.ranks.step(self, edge_index, *rest, **options)
        if torch.compiler.is_compiling():  # PyTorch 2.6 cannot trace the binding of a method
            if self.earlier is not None:
                return self.earlier(edge_index, *rest, **options)
            return getattr(type(layer), self.__name__)(layer, edge_index, *rest, **options)
        if _is_tiny(layer, edge_index) or _costs.is_small(
            layer, edge_count(edge_index), options, _costs.result_width(layer)
        ):
            layer.__dict__[OUTCOME] = TOO_SMALL
            return self.__wrapped__(edge_index, *rest, **options)
        return run_fused(layer, _named_step, self.__name__, edge_index, *rest, **options)


class _Copier(FusedMethod):
    """Makes copies unfused, for TorchScript and DataParallel, or they would call the original."""

    def __call__(self) -> Any:
        twin = unfused_copy(self.__self__)
        return getattr(twin, self.__name__)() if hasattr(twin, self.__name__) else twin


class _Reducer(FusedMethod):
    """Pickles or copies a layer with its plain state, and fuses it again once that is set."""

    def __call__(self, protocol: int) -> Any:
        layer = self.__self__
        state = dict(layer.__getstate__() if hasattr(layer, "__getstate__") else vars(layer))
        names = [name for name, value in state.items() if isinstance(value, FusedMethod)]
        _take_off(state, *names)
        return _restored, (_PICKLE_VERSION, type(layer), names), state


_METHODS = {"forward": _Forward, "__reduce_ex__": _Reducer, **dict.fromkeys(_COPIERS, _Copier)}


def _is_tiny(layer: MessagePassing, graph: object) -> bool:
    """Return whether the graph is an ``edge_index`` too small to fuse at any width."""
    if type(graph) is not Tensor or graph.dtype is not torch.int64 or _costs.is_forced(layer):
        return False
    shape = graph.shape
    return len(shape) == 2 and shape[0] == 2 and shape[1] < _costs.LEAST_EDGES


def _put_on(layer: MessagePassing, *names: str) -> None:
    """Replace these methods, and those that copy the layer, by fused ones on the instance."""
    attributes = vars(layer)
    for name in (*names, *_COPIERS, "__reduce_ex__"):
        if not isinstance(attributes.get(name), FusedMethod):
            is_own = isinstance(layer, MessagePassing) or name in (*_COPIERS, "__reduce_ex__")
            kind = _METHODS.get(name, _Step) if is_own else _ModelMethod
            attributes[name] = kind(layer, name, attributes.get(name))


def _restored(version: int, kind: Any, names: list[str]) -> object:
    """Return an empty layer that fuses these methods once pickle has set its state."""
    if version > _PICKLE_VERSION:
        raise ValueError(f"the model was fused by a later fusedmm, in format {version}; upgrade it")
    layer = kind.__new__(kind)

    def set_state(state: dict[str, Any]) -> None:
        del vars(layer)["__setstate__"]
        layer.__setstate__(state)
        _put_on(layer, *names)

    vars(layer)["__setstate__"] = set_state
    return layer


def _take_off(attributes: dict[str, Any], *names: str) -> None:
    """Remove these fused methods from a layer's attributes, and put back what they displaced."""
    for name in names:
        if isinstance(method := attributes.get(name), FusedMethod):
            attributes.pop(name, None)
            attributes.update({name: method.earlier} if method.earlier else {})


def _restore(layer: MessagePassing) -> None:
    _take_off(vars(layer), *vars(layer))
    for name in (OUTCOME, _REFUSAL, _costs.FORCED):
        vars(layer).pop(name, None)


def unfused_copy(layer: MessagePassing) -> MessagePassing:
    """Return a copy of the layer that is not fused, and shares its parameters."""
    twin = copy.copy(layer)
    _compat.detach_children(twin)  # TorchScript replaces them
    _restore(twin)
    return twin


def fuse(model: _Model, force: bool = False) -> _Model:
    """Fuse every message-passing layer of a model, PyG's or your own, in place.

    The parameters, ``state_dict``, results and gradients stay as they were, apart from rounding,
    dropout's draws and the gradient of tied maxima. A call that cannot be fused, or that would not
    gain by it, runs PyG's code, and `report` says why. No class and no other instance is changed.

    Parameters
    ----------
    model : torch.nn.Module
        A whole model, or one layer.
    force : bool
        Whether to fuse whatever can be fused, even where PyG's code is faster. It is for tests,
        whose graphs are small.

    Returns
    -------
    torch.nn.Module
        The same model.
    """
    if not (layers := layers_of(model)):
        advice = 'use torch.compile(model, backend="fusedmm"), which fuses plain PyTorch'
        warnings.warn(f"the model has no MessagePassing layer; {advice}", stacklevel=2)
    for _, layer in layers:
        attributes = vars(layer)
        attributes[_costs.FORCED] = bool(force)
        is_ours = (getattr(type(layer).forward, "__module__", None) or "").startswith(
            f"{__package__}."
        )
        if not is_ours and not isinstance(attributes.get("forward"), FusedMethod):
            _put_on(layer, "forward", *STEPS)
            attributes[OUTCOME] = NOT_CALLED
    for module in holders_of(model):
        _put_on(module, *entry_points(module))
    return model


def unfuse(model: _Model) -> _Model:
    """Undo `fuse` in place, and return the model."""
    for module in (*holders_of(model), *(layer for _, layer in layers_of(model))):
        _restore(module)
    return model
