"""Runs any layer's own `forward` on one rank's part of a distributed graph.

The layer gets an ``edge_index`` whose targets are the rank's vertices, and whose sources may also
be numbered past them, as the remote ones are. Its tensors keep a row for each of the rank's own,
so its self-loops and its sums by target are right as they stand. The remote rows are fetched for
each step, and for each gather by source outside the steps.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch_geometric.nn import Aggregation, MessagePassing

from fusedmm.pyg._adjacency import edge_index_of
from fusedmm.pyg._call import running
from fusedmm.pyg._transforms import trust_in, with_cached_transforms
from fusedmm.torch._handles import Distributed
from fusedmm.torch.fusion.deferred import mapped
from fusedmm.torch.fusion.graphs import GraphLookup

from ._counts import Count
from ._models import check_norms_are_whole, current_tracking, following, mark_by_length
from ._norms import WholeBatches
from ._sources import Sources, is_edge_index
from ._tracking import Mark, Tracking

if TYPE_CHECKING:
    from ._graph import DistributedGraph

_STEP_PARTS = {"propagate": ["message", "aggregate", "update"], "edge_updater": ["edge_update"]}


class _StructureLookup(GraphLookup):
    """A look-up that caches only what follows from the edges, so that all ranks hit alike."""

    def transformed(self, transform: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        tensors = [value for value in (*arguments, *options.values()) if isinstance(value, Tensor)]
        if not all(value is self.graph or self.is_lent(value) for value in tensors):
            return transform(*arguments, **options)
        # A count is part of the key, which must not depend on how it was come by.
        arguments, options = mapped(int, Count, (arguments, options))
        result = super().transformed(transform, *arguments, **options)
        for part in result if isinstance(result, tuple) else [result]:
            if isinstance(part, Tensor) and (tracking := current_tracking()):
                tracking.mark(part, Mark(1, True) if is_edge_index(part) else Mark(0))
        return result


def _current_lookup() -> GraphLookup | None:
    return running.ranks.graphs if running.ranks else None


def _edge_index(graph: Distributed, device: torch.device) -> Tensor:
    if graph.has_values:
        raise ValueError(
            "PyG's code would ignore the graph's values; expected a graph of ones, and the values "
            "as the layer's edge_weight"
        )

    def build() -> Tensor:
        with torch.inference_mode(False):
            return edge_index_of(graph.state).to(device)

    return graph.state.kept(("edge_index", device), build)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(
    layer: MessagePassing,
    graph: "DistributedGraph",
    forward: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """Call a layer's `forward` with this rank's ``edge_index`` in the graph's place."""
    tensors: list[Tensor] = []
    mapped(tensors.append, Tensor, (arguments, options))
    edge_index = _edge_index(graph, tensors[0].device if tensors else torch.device("cpu"))
    arguments, options = mapped(lambda _: edge_index, Distributed, (arguments, options))
    check_norms_are_whole(layer)
    outer = running.ranks
    with following(graph, (arguments, options)) as tracking:
        tracking.mark(edge_index, Mark(1, True))
        running.ranks = ranks = _AcrossRanks(graph, edge_index, layer, tracking)
        try:
            with ranks:
                result = with_cached_transforms(forward, _current_lookup)(
                    layer, *arguments, **options
                )
        finally:
            running.ranks = outer
        mark_by_length(tracking, graph, result)

    def by_ids(tensor: Tensor) -> Tensor:
        """Give a step's edges global vertex ids, as when they come with attention's weights."""
        if not any(tensor is edges for edges in ranks.stepped):
            return tensor
        return graph.extended(graph.vertices.to(tensor.device), "vertices")[tensor]

    return mapped(by_ids, Tensor, result) if type(result) is tuple else result


class _AcrossRanks(WholeBatches):
    """Takes over one layer's steps and gathers, and fetches the remote rows that they read."""

    def __init__(
        self, graph: Distributed, edge_index: Tensor, layer: MessagePassing, tracking: Tracking
    ) -> None:
        super().__init__(graph)
        self._tracking = tracking
        self.edge_index = edge_index
        self.graphs = _StructureLookup(edge_index, *trust_in(layer))
        self._sources = Sources(graph)
        self.stepped: list[Tensor] = []  # each step's edges
        self._is_watching = False  # a part of a step that was handed the sources

    def check_norm(self) -> None:
        if running.ranks is not self:
            raise ValueError("a norm within a step cannot be followed across ranks")
        super().check_norm()

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        name, options = getattr(function, "__name__", ""), options or {}
        is_outside = running.ranks is self
        if not (arguments and (is_outside or self._is_watching)):
            return super().__torch_function__(function, types, arguments, options)
        if self._sources.are_in([*arguments, *options.values()]):
            return self._sources.call(function, arguments, options, is_outside)
        first, is_alone = arguments[0], len(arguments) == 1 and not options
        is_shared = isinstance(first, torch.nn.Parameter)
        is_extreme = is_outside and is_alone and name in ("max", "min") and not is_shared
        if is_extreme and first.ndim == 1 and first.is_floating_point():  # as ChebConv takes one
            return self.maximum(first) if name == "max" else -self.maximum(-first)
        result = super().__torch_function__(function, types, arguments, options)
        self._sources.notice(name, arguments, result)
        return result

    def step(self, step: Any, edge_index: Tensor, size: object = None, **options: Any) -> Any:
        """Run a step as on a bipartite graph, from all the vertices read to this rank's."""
        layer, graph, parts = step.__self__, self.graph, _STEP_PARTS[step.__name__]
        running.ranks, tracking = None, self._tracking
        was_in_step, tracking.is_in_step = tracking.is_in_step, True
        try:
            self._check(layer, edge_index)
            tracking.mark(edge_index, Mark(1, True))
            self.stepped.append(edge_index)
            names, paired = layer.inspector.get_flat_param_names(parts), dict[str, Any]()
            for name, value in options.items():
                sources, targets = (
                    value if type(value) in (tuple, list) and len(value) == 2 else (value, value)
                )
                if f"{name}_j" in names and isinstance(sources, Tensor):
                    paired[name] = graph.extended(sources, name, layer.node_dim), targets
                elif f"{name}_i" in names and isinstance(targets, Tensor):
                    paired[name] = None, targets
                elif isinstance(value, Tensor) and value.shape[:1] == edge_index.shape[1:]:
                    tracking.mark(value, tracking.mark_of(value) or Mark(0))
                for part in paired.get(name, ()):
                    if isinstance(part, Tensor):
                        tracking.mark(part, Mark(layer.node_dim % part.ndim))
            bare = {name: options[name] for name in paired if name in names}
            has_sources = self._sources.are_in(list(options.values())) or bool(
                {"edge_index", "edge_index_j"} & set(names)
                or any(map(is_edge_index, options.values()))
            )
            padding = [module for module in layer.modules() if _pads(type(module))]  # type: ignore[arg-type]
            with contextlib.ExitStack() as exits:
                for part in parts if bare or has_sources else ():
                    exits.enter_context(self._wrapping(layer, part, bare, has_sources))
                for module in padding:
                    hook = module.register_forward_pre_hook(self._padded_alike, with_kwargs=True)
                    exits.enter_context(hook)
                # A fused step would defer its sources, where they cannot be followed.
                run_step = step.__wrapped__ if has_sources or padding else step
                sizes = tuple(map(Count, graph.state.shape[::-1]))
                result = run_step(edge_index, size=sizes, **options | paired)
                mark_by_length(tracking, graph, result)
                return result
        finally:
            running.ranks, tracking.is_in_step = self, was_in_step

    @contextlib.contextmanager
    def _wrapping(
        self, layer: MessagePassing, part: str, bare: dict[str, Any], has_sources: bool
    ) -> Iterator[None]:
        """Wrap a part of the step, so that it gets `x` as passed and its use of sources is seen.

        Without this it would get the pair that `x_j` comes from.
        """
        method, earlier = getattr(layer, part), vars(layer).get(part)

        @functools.wraps(method)
        def watched(*arguments: Any, **options: Any) -> Any:
            if "edge_index_j" in options:
                self._sources.add(options["edge_index_j"])
            self._is_watching = has_sources
            try:
                return method(*arguments, **{k: bare.get(k, value) for k, value in options.items()})
            finally:
                self._is_watching = False

        vars(layer)[part] = watched
        try:
            yield
        finally:
            del vars(layer)[part]
            vars(layer).update({part: earlier} if earlier else {})

    def _padded_alike(
        self, aggregation: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Make an aggregation such as an LSTM pad its rows to the longest row of any rank."""
        if options.get("index") is None or options.get("max_num_elements") is not None:
            return None
        longest = self.graph.highest(float(torch.bincount(options["index"], minlength=1).max()))
        return arguments, options | {"max_num_elements": int(longest)}

    def _check(self, layer: MessagePassing, edge_index: Tensor) -> None:
        """Refuse a step whose messages do not flow to this rank's vertices."""
        is_wrong = layer.flow != "source_to_target" or not is_edge_index(edge_index)
        if not is_wrong and edge_index is not self.edge_index:
            is_wrong = (
                self.graph.highest(bool((edge_index[1] >= self.graph.vertex_count).any())) > 0
            )
        if is_wrong:
            raise ValueError(
                f"{type(layer).__name__} passes messages against the edges, or on an adjacency "
                "of its own; expected a distributed graph's messages to flow from source to target"
            )


@functools.cache
def _pads(kind: Any) -> bool:
    """Return whether the class is an aggregation that pads each row to the longest."""
    is_aggregation = issubclass(kind, Aggregation)
    return is_aggregation and "max_num_elements" in inspect.signature(kind.forward).parameters
