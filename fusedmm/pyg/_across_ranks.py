"""Runs any layer's own `forward` on one rank's part of a distributed graph.

The layer gets an ``edge_index`` whose targets are the rank's vertices, and whose sources may also
be numbered past them, as the remote ones are. Its tensors keep a row for each of the rank's own,
so its self-loops and its sums by target are right as they stand. The remote rows are fetched for
each step, and for each gather by source outside the steps. A gather that is not followed here
meets an index out of range, and so cannot go wrong silently.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric.nn import MessagePassing

from fusedmm.torch._handles import Distributed
from fusedmm.torch._whole_batches import WholeBatches, trained_batch_norm

from ._deferred import mapped
from ._memory import Memory, remembering

_SAME_IDS = {
    "__getitem__", "clone", "contiguous", "expand", "expand_as", "long", "reshape", "to",
    "unsqueeze", "view", "view_as",
}  # fmt: skip
_SUMS = {"scatter_add", "scatter_add_", "index_add", "index_add_"}
# These would take a remote source's number for a vertex's, as sorting the edges does.
_MISREADING = {"__setitem__", "add", "add_", "mul", "mul_", "bincount", "embedding"}
_STEP_PARTS = {"propagate": ["message", "aggregate", "update"], "edge_updater": ["edge_update"]}


class _Running(threading.local):
    ranks: "_AcrossRanks | None" = None


_running = _Running()


def current() -> "_AcrossRanks | None":
    return _running.ranks


class _StructureMemory(Memory):
    """It keeps only what follows from the edges alone, so that all ranks recall alike."""

    def call(self, utility: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        tensors = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor)]
        if all(each is self._graph or self.is_kept(each) for each in tensors):
            return super().call(utility, *arguments, **options)
        return utility(*arguments, **options)


def _current_memory() -> Memory | None:
    return _running.ranks.memory if _running.ranks else None


def _edge_index(graph: Distributed, device: torch.device) -> Tensor:
    if graph.has_values:
        raise ValueError(
            "PyG's code would ignore the graph's values; expected a graph of ones, and the values "
            "as the layer's edge_weight"
        )

    def build() -> Tensor:
        with torch.inference_mode(False):
            ends = np.stack(graph.state.coordinates()[::-1], dtype=np.int64)
            return torch.from_numpy(ends).to(device)

    return graph.state.kept(("edge_index", device), build)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(
    layer: MessagePassing, graph: Distributed, forward: Any, arguments: Any, options: Any
) -> Any:
    tensors: list[Tensor] = []
    mapped(tensors.append, Tensor, (arguments, options))
    edge_index = _edge_index(graph, tensors[0].device if tensors else torch.device("cpu"))
    arguments, options = mapped(lambda _: edge_index, Distributed, (arguments, options))
    outer, _running.ranks = _running.ranks, _AcrossRanks(graph, edge_index)
    try:
        with _running.ranks:
            return remembering(forward, _current_memory)(layer, *arguments, **options)
    except (IndexError, RuntimeError) as error:
        if "out of" not in str(error):
            raise
        raise RuntimeError(
            f"{type(layer).__name__} reads its edges' sources in a way that cannot be followed "
            f"across ranks, or got a tensor without a row for each of this rank's vertices: {error}"
        ) from error
    finally:
        _running.ranks = outer


def _is_edge_index(given: object) -> bool:
    return isinstance(given, Tensor) and given.dtype == torch.int64 and given.shape[:-1] == (2,)


class _AcrossRanks(WholeBatches):
    def __init__(self, graph: Distributed, edge_index: Tensor) -> None:
        super().__init__(graph)
        self.edge_index = edge_index
        self.memory = _StructureMemory(edge_index)
        self._sources: Any = WeakIdKeyDictionary()

    def _are_sources(self, given: object) -> bool:
        return isinstance(given, Tensor) and given in self._sources

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name, options = getattr(function, "__name__", ""), options or {}
        if trained_batch_norm(function, arguments, options):
            if _running.ranks is not self:
                raise ValueError("a batch norm within a step cannot be followed across ranks")
            return super().__torch_function__(function, types, arguments, options)
        if _running.ranks is not self or len(arguments) == 0:
            return function(*arguments, **options)
        first, *rest = arguments
        if name == "__getitem__" and self._are_sources(rest[0]):
            return self.graph.extended(first, "a tensor that is indexed by source")[rest[0]]
        if len(rest) > 1 and self._are_sources(rest[1]):
            if name == "index_select":
                return function(
                    self.graph.extended(first, "a tensor that is indexed by source", rest[0]), *rest
                )
            if name in _SUMS:
                return self._sum_by_source(name, first, *rest, **options)
        if (
            name == "max"
            and not rest
            and not options
            and first.ndim == 1
            and first.is_floating_point()
        ):
            return self._maximum(first)
        if name in _MISREADING and any(map(self._are_sources, arguments)):
            raise ValueError(f"{name} on the edges' sources cannot be followed across ranks")
        result = function(*arguments, **options)
        if self._are_sources(first) and name in _SAME_IDS:
            self._sources[result] = True
        elif _is_edge_index(first) and not self._are_sources(first):
            if name == "unbind" and rest in ([], [0]):
                self._sources[result[0]] = True
            elif name == "__getitem__" and _picks_first_row(rest[0]):
                self._sources[result] = True
        return result

    def _sum_by_source(
        self, name: str, total: Tensor, dim: int, *rest: Any, **options: Any
    ) -> Tensor:
        if total.shape[dim] != self.graph.vertex_count:
            raise ValueError(
                f"a sum by source has {total.shape[dim]} rows; expected one for each of this "
                f"rank's {self.graph.vertex_count} vertices"
            )
        shape = list(total.shape)
        shape[dim] = self.graph.state.shape[1]
        own = getattr(total.new_zeros(shape), name)(dim, *rest, **options)
        sums = self.graph.returned(own.movedim(dim, 0)).movedim(0, dim)
        return total.add_(sums) if name.endswith("_") else total + sums

    def _maximum(self, values: Tensor) -> Tensor:
        """Of all the edges or vertices, as ChebConv takes it."""
        if values.requires_grad:
            raise ValueError("the maximum of trained values cannot be followed across ranks")
        return values.new_tensor(
            self.graph.highest(float(values.max()) if len(values) else -math.inf)
        )

    def step(self, step: Any, edge_index: Any, size: Any = None, **options: Any) -> Any:
        """As on a bipartite graph, from all the vertices that are read to the rank's own."""
        layer, graph = step.__self__, self.graph
        _running.ranks = None
        try:
            self._check(layer, edge_index)
            names = layer.inspector.get_flat_param_names(_STEP_PARTS[step.__name__])
            for name, given in options.items():
                sources, targets = (
                    given if type(given) in (tuple, list) and len(given) == 2 else (given, given)
                )
                if f"{name}_j" in names and isinstance(sources, Tensor):
                    options[name] = graph.extended(sources, name, layer.node_dim), targets
                elif f"{name}_i" in names and isinstance(targets, Tensor):
                    options[name] = None, targets
            return step(edge_index, size=graph.state.shape[::-1], **options)
        finally:
            _running.ranks = self

    def _check(self, layer: MessagePassing, edge_index: Any) -> None:
        is_wrong = layer.flow != "source_to_target" or not _is_edge_index(edge_index)
        if not is_wrong and edge_index is not self.edge_index:
            is_wrong = (
                self.graph.highest(bool((edge_index[1] >= self.graph.vertex_count).any())) > 0
            )
        if is_wrong:
            raise ValueError(
                f"{type(layer).__name__} passes messages against the edges, or on an adjacency "
                "of its own; expected a distributed graph's messages to flow from source to target"
            )


def _picks_first_row(index: object) -> bool:
    row = index[0] if type(index) is tuple and index else index
    return type(row) is int and row in (0, -2)
