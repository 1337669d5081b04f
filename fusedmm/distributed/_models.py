"""Runs a fused model's call on one rank, so that it gives one process's result or an error."""

import contextlib
import dataclasses
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedmm.torch import _compat
from fusedmm.torch._handles import Distributed

from . import _draws
from ._counts import is_local, one_rank_error, within
from ._norms import WholeBatches, is_whole, spans_vertices
from ._tracking import Mark, Tracking

if TYPE_CHECKING:
    from ._graph import DistributedGraph


class _Thread(threading.local):
    tracking: Tracking | None = None


_thread = _Thread()


def current_tracking() -> Tracking | None:
    """Return what follows the model's call that this thread is in, if it is in one."""
    return _thread.tracking


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, dict):
        yield from _tensors_in(list(value.values()))
    elif hasattr(type(value), "to_dict"):  # such as PyG's Data
        yield from _tensors_in(value.to_dict())
    elif isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(value):
        yield from _tensors_in(getattr(value, "__dict__", None))


def mark_by_length(tracking: Tracking, graph: Distributed, values: object) -> None:
    """Mark the tensors that have an axis as long as this rank's vertices or edges."""
    lengths = graph.vertex_count, graph.state.nnz
    for tensor in _tensors_in(values):
        if tracking.mark_of(tensor) is None:
            # A last axis holds features, which may be as many by chance.
            axes = [k for k, n in enumerate(tensor.shape[:-1] or tensor.shape) if n in lengths]
            if axes:
                tracking.mark(tensor, Mark(axes[0]))


def _tables_of(model: object) -> list[Tensor]:
    """Return the model's parameters that may have a row for each vertex, as an embedding has."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [
        parameter
        for module in modules
        if isinstance(module, torch.nn.Embedding) or not type(module).__module__.startswith("torch")
        if not hasattr(module, "propagate")
        for parameter in module.parameters(recurse=False)
        if not torch.nn.parameter.is_lazy(parameter) and parameter.ndim > 1
    ]


def _check_scalars(tracking: Tracking, graph: "DistributedGraph") -> None:
    """Refuse numbers that differ between ranks, as those do that Python derives from a length."""
    numbers = tracking.scalar_count, tracking.scalar_digest
    lowest = [-n for n in (*numbers, tracking.may_use_length)]
    count, digest, *negated = graph.highest_of([*numbers, *lowest])
    if negated[2]:
        raise one_rank_error("a formula with the length of a tensor")
    if count == -negated[0] and digest != -negated[1]:
        raise one_rank_error("a formula with a number that differs between the ranks")


def check_norms_are_whole(layer: torch.nn.Module) -> None:
    """Refuse a layer's call from a model whose norms would see only this rank."""
    frame: Any = None if _thread.tracking or is_whole() or is_local() else sys._getframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        model = frame.f_locals.get("self") if is_method else None
        if isinstance(model, torch.nn.Module) and model is not layer:
            modules = set(model.modules())
            if layer in modules and any(map(spans_vertices, _between_layers(model))):
                raise ValueError(
                    f"the norms of {type(model).__name__} would see only this rank's vertices; "
                    "expected fuse(model) and a call of model(...) with the graph among its "
                    "arguments, or the call inside `with G.whole_batches():`"
                )
        frame = frame.f_back


def _between_layers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in model.children():
        if not hasattr(child, "propagate"):
            yield child
            yield from _between_layers(child)


@contextlib.contextmanager
def _tracked(graph: "DistributedGraph", seed: int) -> Iterator[Tracking]:
    if _thread.tracking is not None:
        yield _thread.tracking
        return
    _thread.tracking = tracking = Tracking(graph.vertex_count, graph.state.nnz, seed + 2**20)
    tracking.mark(graph.vertices, Mark(0))
    tracking.mark(graph.edges, Mark(0))
    try:
        with within("is_in_model"), tracking:
            yield tracking
    finally:
        _thread.tracking = None
    if not _compat.is_in_backward():  # a checkpoint has passed this check before
        _check_scalars(tracking, graph)


@contextlib.contextmanager
def following(graph: "DistributedGraph", values: object) -> Iterator[Tracking]:
    """Follow a call with these arguments, which draws random numbers of this rank's own."""
    seed = _draws.new_seed()
    with _draws.seeded(seed + graph.rank), _tracked(graph, seed) as tracking:
        mark_by_length(tracking, graph, values)
        yield tracking


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_model(
    graph: "DistributedGraph",
    forward: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """Call the `forward` of a module that holds fused layers."""
    values = arguments, options, _tables_of(getattr(forward, "__self__", None))
    with following(graph, values), WholeBatches(graph):
        return forward(*arguments, **options)
