"""One call of a fused layer, which hands each step either deferred tensors or its own."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from fusedmm._api.plan import Plan
from fusedmm.torch import _compat
from fusedmm.torch._arrays import is_fused_where
from fusedmm.torch._handles import Distributed
from fusedmm.torch.fusion.aggregator import Aggregator
from fusedmm.torch.fusion.deferred import Deferred, mapped
from fusedmm.torch.fusion.graphs import GraphLookup
from fusedmm.torch.fusion.handlers import HANDLERS
from fusedmm.torch.fusion.recording import Recording
from fusedmm.torch.fusion.tally import Need, Tally
from fusedmm.torch.fusion.writes import watching

from . import _adjacency, _costs
from ._outcome import OUTCOME, TOO_SMALL
from ._transforms import lookup_for

_INDEX_DTYPES = (torch.int64, torch.int32)


class _Running(threading.local):
    call: "Call | None" = None
    ranks: Any = None  # takes the steps of a layer whose graph is distributed


running = _Running()


def current_lookup() -> GraphLookup | None:
    return running.call.graphs if running.call else None


def graph_among(arguments: Iterable[Any]) -> Any:
    """Return the first ``edge_index``, adjacency or plan. Of a dict's graphs it is the largest."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            is_integer = argument.dtype in _INDEX_DTYPES
            if (is_integer and argument.shape[:-1] == (2,)) or argument.layout != torch.strided:
                return argument
        elif isinstance(argument, Plan | Distributed):
            return argument
        elif type(argument) is dict:
            graphs = [graph_among([value]) for value in argument.values()]
            if graphs := [graph for graph in graphs if graph is not None]:
                return max(graphs, key=edge_count)
    return None


def edge_count(graph: object) -> int:
    """Return the graph's number of edges, or a huge number if that cannot be told."""
    if not isinstance(graph, Tensor) or graph.ndim != 2:
        return graph.nnz if isinstance(graph, Plan) else sys.maxsize
    return graph.shape[1] if graph.layout == torch.strided else _compat.stored_count(graph)


def _has_deferred(options: dict[str, Any]) -> bool:
    return any(isinstance(value, Deferred) for value in options.values())


class Call:
    """One call of a layer, within which its steps are recorded."""

    def __init__(self, layer: MessagePassing, graph: Tensor | None, skipped: str = "") -> None:
        self.layer, self.tally, self.is_off = layer, Tally(skipped=skipped), bool(skipped)
        self.graphs = None if graph is None or skipped else lookup_for(layer, graph)
        self._recordings: list[Recording] = []
        self._returns_weights = False

    def run(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Call the layer's function, finish its recordings, and note the outcome on the layer."""
        outer, running.call = running.call, self
        # PyG's layers take the flag as their last argument.
        flag = options.get("return_attention_weights", arguments[-1] if arguments else None)
        self._returns_weights = isinstance(flag, bool)
        try:
            with contextlib.nullcontext() if self.is_off else watching():
                result = function(*arguments, **options)
            with _compat.no_torch_function():
                for recording in self._recordings:
                    recording.finish()
        finally:
            running.call = outer
            for recording in self._recordings:
                recording.close()
            self._recordings.clear()  # they refer back to this call
        vars(self.layer)[OUTCOME] = self.tally.outcome()
        if isinstance(result, Tensor) or (graphs := self.graphs) is None:
            return result
        return mapped(
            lambda tensor: tensor.clone() if graphs.is_lent(tensor) else tensor, Tensor, result
        )

    def _objection(self, graph: Tensor, options: dict[str, Any]) -> str:
        """Return why this step should run PyG's code, or an empty string."""
        width = 0 if self.layer.fuse else _costs.result_width(self.layer)  # a sum shows its own
        if _costs.is_small(self.layer, edge_count(graph), options, width) and not _has_deferred(
            options
        ):
            return TOO_SMALL[1]
        if type(graph) not in (Tensor, EdgeIndex):
            return f"the graph is a {type(graph).__name__}"
        if not is_fused_where(graph):
            return "the graph is not on the CPU"
        if graph.layout == torch.strided and graph_among([graph]) is None:
            return "edge_index has a shape or a dtype that is not PyG's"
        return _adjacency.objection(graph)

    def step(
        self, name: str, step: Callable[..., Any], graph: Tensor, /, *rest: Any, **options: Any
    ) -> Any:
        """Run ``propagate`` or ``edge_updater``, on deferred tensors if it can be fused."""
        if self.is_off or (reason := self._objection(graph, options)):
            self.tally.skipped = self.tally.skipped if self.is_off else reason
            return step(graph, *rest, **options)
        layer, self.graphs = self.layer, self.graphs or lookup_for(self.layer, graph)
        if graph.layout != torch.strided and name == "propagate" and layer.fuse:
            with _adjacency.FusedProducts(self.tally):
                return step(graph, *rest, **options)
        if (
            listed := _adjacency.as_edge_list(layer, name, graph, rest, options, self.graphs)
        ) is None:
            self.tally.skipped = "it reads the adjacency itself"
            return step(graph, *rest, **options)
        edge_index, options = listed
        with _compat.no_torch_function():  # our own looks at the tensors are no writes
            recording = self._recording(edge_index, options)
            options = {key: recording.per_edge(value) for key, value in options.items()}
        result = step(recording.graph(), *rest, **options)
        if isinstance(result, Deferred) and (name == "propagate" or self._returns_weights):
            with _compat.no_torch_function():
                return result.recorder.stored(result.term, Need("the layer's result"))
        return result

    def _kept_by_layer(self) -> list[Deferred]:
        """Return the deferred tensors in the layer's attributes. PyG's own clear theirs again."""
        deferred: list[Deferred] = []
        if self._returns_weights or not (self.graphs and self.graphs.is_trusted):
            mapped(deferred.append, Deferred, vars(self.layer))
        return deferred

    def _recording(self, edge_index: Tensor, options: dict[str, Any]) -> Recording:
        """Return the recording that a step's operands come from, as in attention, or a new one."""
        for value in options.values():
            earlier: Any = value.recorder if isinstance(value, Deferred) else None
            is_open = earlier in self._recordings and not earlier.is_closed
            if is_open and earlier.aggregator.edge_index.is_set_to(edge_index):
                return earlier  # type: ignore[no-any-return]
        assert self.graphs is not None
        target_row = int(self.layer.flow == "source_to_target")
        aggregator = Aggregator(edge_index, target_row, self.graphs, self.tally)
        self._recordings.append(
            Recording(aggregator, self.tally, HANDLERS, self.graphs.is_trusted, self._kept_by_layer)
        )
        return self._recordings[-1]
