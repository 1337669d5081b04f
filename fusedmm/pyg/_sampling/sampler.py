"""Samples the neighbourhoods of seed vertices, hop by hop, as PyG's loaders expect.

A homogeneous graph is treated as one whose only type of vertex and of edge is None.
"""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput
from torch_geometric.sampler.base import NumNeighbors, SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from fusedmm._core.aliases import Array
from fusedmm._core.tensors import constant_array, empty_in_torch, shared_tensor
from fusedmm._kernels.graph.sampling import Places

from .relations import Relation, attribute, whole_times

NodeType = str | None
EdgeType = tuple[str, str, str] | None
Drawn = tuple[Array, Array, Array]  # the places of the edges' sources and targets, and their ids

_NONE = np.empty(0, np.int64)


def ends_of(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


def node_counts(data: Data | HeteroData) -> dict[NodeType, int]:
    """Return how many vertices there are of each type."""
    if not isinstance(data, Data | HeteroData):
        raise TypeError(f"data is a {type(data).__name__}; expected a Data or a HeteroData")
    stores = {None: data} if isinstance(data, Data) else dict(data.node_items())
    counts = {kind: store.num_nodes for kind, store in stores.items()}
    ends = (kind for each in getattr(data, "edge_types", [None]) for kind in ends_of(each))
    for kind in (*counts, *ends):
        if counts.get(kind) is None:
            raise ValueError(f"data{'' if kind is None else [kind]} has no x and no num_nodes")
    return {kind: int(count) for kind, count in counts.items()}


def check_seeds(seeds: Array, count: int, name: str) -> None:
    if len(outside := seeds[(seeds < 0) | (seeds >= count)]):
        raise ValueError(f"{name} has {outside[0]}; expected 0 <= index < {count}")


def _fan_outs(per_hop: Any) -> list[int]:
    try:
        counts = [operator.index(count) for count in per_hop]
    except TypeError:
        raise TypeError(
            f"num_neighbors is {per_hop!r}; expected a list with an integer for each hop"
        ) from None
    if any(not -1 <= count < 2**31 for count in counts):
        raise ValueError(f"num_neighbors is {counts}; expected counts, or -1 for all neighbours")
    return counts


def _joined(parts: list[Array]) -> Any:
    whole = empty_in_torch((sum(map(len, parts)),), _NONE.dtype)
    return shared_tensor(np.concatenate([_NONE, *parts], out=whole))


class _Vertices:
    """A batch's vertices of one type, in the order in which they were reached.

    Under disjoint sampling, each seed's subgraph owns its vertices, and a vertex's name counts the
    whole graph once for each earlier subgraph.
    """

    def __init__(self, count: int, seeds: Array, owners: Array | None, subgraphs: int) -> None:
        self._count, self._is_disjoint = max(count, 1), owners is not None
        self._places = Places(count * subgraphs)
        self._places.number(self._names(seeds.copy(), owners), keeps_repeats=True)
        self.by_hop: list[int] = []

    def _names(self, vertices: Array, owners: Array | None) -> Array:
        return vertices if owners is None else vertices + owners * self._count

    def places_of(self, vertices: Array, owners: Array | None = None) -> Array:
        """Return the places of these vertices, whose array may be overwritten."""
        return self._places.number(self._names(vertices, owners))

    def since(self, start: int) -> tuple[Array, Array | None]:
        """Return the vertices from this place on, and their owners."""
        names = self._places.names()[start:]
        if not self._is_disjoint:
            return names, None
        owners = names // self._count
        return names - owners * self._count, owners

    def end_hop(self) -> tuple[int, Array, Array | None]:
        """Return the first place of the vertices that are new, and those with their owners."""
        start = sum(self.by_hop)
        vertices, owners = self.since(start)
        self.by_hop.append(len(vertices))
        return start, vertices, owners


class Sampler(BaseSampler):  # type: ignore[misc]
    """Draws the neighbourhoods of a loader's batches. Its attributes are named as PyG's are."""

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Any,
        replace: bool,
        subgraph_type: SubgraphType | str,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
        generator: torch.Generator | None,
    ) -> None:
        self._counts, self.is_hetero = node_counts(data), isinstance(data, HeteroData)
        if temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                f"temporal_strategy is {temporal_strategy!r}; expected 'uniform' or 'last'"
            )
        if time_attr is not None and weight_attr is not None:
            raise ValueError("weight_attr and time_attr are both given; expected one at most")
        self.subgraph_type, self.is_temporal = SubgraphType(subgraph_type), time_attr is not None
        self.disjoint, self._generator = disjoint or self.is_temporal, generator
        if self.disjoint and self.subgraph_type is SubgraphType.induced:
            raise ValueError(
                "subgraph_type is 'induced'; expected another, as sampling is disjoint"
            )
        stores = dict(data.edge_items()) if self.is_hetero else {None: data.stores[0]}
        self._relations: dict[EdgeType, Relation] = {}
        for kind, store in stores.items():
            sources, targets = (self._counts[end] for end in ends_of(kind))
            self._relations[kind] = Relation(store, sources, targets, bool(replace))
        self.num_nodes = self._counts if self.is_hetero else self._counts[None]
        self.num_neighbors = num_neighbors
        self._node_times: dict[NodeType, Array] = {}
        if time_attr is not None:
            self._sort_by_time(data, stores, time_attr, temporal_strategy == "last")
        if weight_attr is not None:
            if not (weights := self._per_edge(stores, weight_attr)):
                raise ValueError(f"weight_attr is {weight_attr!r}, which is no tensor of data")
            for kind, each in weights.items():
                self._relations[kind].weigh(each, weight_attr)

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, given: Any) -> None:
        if not isinstance(given, NumNeighbors):
            given = NumNeighbors(dict(given) if isinstance(given, Mapping) else _fan_outs(given))
        kinds = list(self._relations)
        values = given.get_values(kinds) if self.is_hetero else {None: given.get_values()}
        self._num_neighbors = given
        self._fan_outs = {kind: _fan_outs(values[kind]) for kind in kinds}

    def _per_edge(self, stores: dict[EdgeType, Any], name: str) -> dict[EdgeType, Array]:
        return {
            kind: attribute(store, name, self._relations[kind].edge_count)
            for kind, store in stores.items()
            if name in store
        }

    def _sort_by_time(
        self, data: Data | HeteroData, stores: dict[EdgeType, Any], name: str, takes_last: bool
    ) -> None:
        """Use the times of the vertices or of the edges. A type that has none is always there."""
        if self.is_hetero:
            timed = {kind: store for kind, store in data.node_items() if name in store}
        else:
            timed, stores = ({None: data}, {}) if data.is_node_attr(name) else ({}, stores)
        edge_times = self._per_edge(stores, name)
        if bool(timed) == bool(edge_times):
            fault = "both vertices and edges have" if timed else "is no tensor of data"
            raise ValueError(f"time_attr is {name!r}, which {fault}")
        for node_type, store in timed.items():
            times = attribute(store, name, self._counts[node_type])
            self._node_times[node_type] = whole_times(times, f"data.{name}")
        for kind, relation in self._relations.items():
            found = self._node_times.get(ends_of(kind)[0], edge_times.get(kind))
            if found is not None:
                relation.sort_by_time(whole_times(found, f"data.{name}"), bool(timed), takes_last)

    def sample_from_nodes(self, inputs: Any, **ignored: Any) -> Any:
        return self._finished(node_sample(inputs, self._sample))

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None) -> Any:
        times = {kind: torch.from_numpy(each) for kind, each in self._node_times.items()}
        node_time = times if self.is_hetero else times.get(None)
        return self._finished(
            edge_sample(
                inputs, self._sample, self.num_nodes, self.disjoint, node_time, neg_sampling
            )
        )

    def _finished(self, output: Any) -> Any:
        is_mirrored = self.subgraph_type is SubgraphType.bidirectional
        return output.to_bidirectional() if is_mirrored else output

    def _sample(self, seed: Any, seed_time: Any) -> SamplerOutput | HeteroSamplerOutput:
        """Sample from the seeds and their times, which come by type if the graph has types."""
        if not self.is_hetero:
            seed, seed_time = {None: seed}, {None: seed_time}
        seeds = {kind: constant_array(each).astype(np.int64) for kind, each in seed.items()}
        vertices = self._start(seeds)
        drawn = self._hops(vertices, self._deadlines(seeds, seed_time or {}))
        reached = {kind: each.since(0) for kind, each in vertices.items()}
        fields: dict[str, dict[Any, Any]] = {
            "node": {kind: shared_tensor(nodes) for kind, (nodes, _) in reached.items()}
        }
        if self.disjoint:
            fields["batch"] = {
                kind: shared_tensor(owners)
                for kind, (_, owners) in reached.items()
                if owners is not None
            }
        if self.subgraph_type is SubgraphType.induced:
            drawn = {kind: [self._induced(kind, vertices, reached)] for kind in drawn}
        else:
            fields["num_sampled_nodes"] = {kind: each.by_hop for kind, each in vertices.items()}
            fields["num_sampled_edges"] = {
                kind: [len(ids) for _, _, ids in hops] for kind, hops in drawn.items()
            }
        for place, name in enumerate(("row", "col", "edge")):
            fields[name] = {
                kind: _joined([hop[place] for hop in hops]) for kind, hops in drawn.items()
            }
        if self.is_hetero:
            return HeteroSamplerOutput(**fields)
        return SamplerOutput(**{name: by_type[None] for name, by_type in fields.items()})

    def _start(self, seeds: dict[NodeType, Array]) -> dict[NodeType, _Vertices]:
        """Place the seeds. Their subgraphs are numbered through all types, in the seeds' order."""
        owners, subgraphs = {}, 0
        for kind, each in seeds.items():
            check_seeds(each, self._counts[kind], "a batch of seeds")
            owners[kind] = np.arange(subgraphs, subgraphs := subgraphs + len(each))
        return {
            kind: _Vertices(count, seeds.get(kind, _NONE), owners.get(kind, _NONE), subgraphs)
            if self.disjoint
            else _Vertices(count, seeds.get(kind, _NONE), None, 1)
            for kind, count in self._counts.items()
        }

    def _deadlines(
        self, seeds: dict[NodeType, Array], given: dict[NodeType, Tensor | None]
    ) -> Array | None:
        """Return the latest time that each subgraph's edges may have, or None without times."""
        if not self.is_temporal:
            return None
        deadlines = []
        for kind, each in seeds.items():
            if (times := given.get(kind)) is not None:
                deadlines.append(whole_times(constant_array(times), "the seeds' time"))
            elif kind in self._node_times:
                deadlines.append(self._node_times[kind][each])
            else:
                raise ValueError("time_attr gives the seeds no times; expected input_time as well")
        return np.concatenate(deadlines)

    def _new_seed(self) -> int:
        """Draw a seed from the loader's generator, or in a worker from the global one.

        A worker has only a copy of the loader's generator, but a global one that is its own.
        """
        generator = None if torch.utils.data.get_worker_info() else self._generator
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))

    def _hops(
        self, vertices: dict[NodeType, _Vertices], deadlines: Array | None
    ) -> dict[EdgeType, list[Drawn]]:
        """Return each relation's edges by hop, and add the vertices that they reach."""
        drawn: dict[EdgeType, list[Drawn]] = {kind: [] for kind in self._relations}
        frontiers = {kind: each.end_hop() for kind, each in vertices.items()}
        seed = self._new_seed()
        for fan_outs in zip(*self._fan_outs.values(), strict=True):
            for (kind, relation), most in zip(self._relations.items(), fan_outs, strict=True):
                source_type, target_type = ends_of(kind)
                start, frontier, owners = frontiers[target_type]
                if not (most and len(frontier)):
                    drawn[kind].append((_NONE, _NONE, _NONE))
                    continue
                latest = None if deadlines is None else deadlines[owners]
                sources, targets, ids = relation.draw(frontier, most, seed := seed + 1, latest)
                owners = None if owners is None else owners[targets]
                targets += start
                drawn[kind].append((vertices[source_type].places_of(sources, owners), targets, ids))
            frontiers = {kind: each.end_hop() for kind, each in vertices.items()}
        return drawn

    def _induced(
        self,
        kind: EdgeType,
        vertices: dict[NodeType, _Vertices],
        reached: dict[NodeType, tuple[Array, Array | None]],
    ) -> Drawn:
        """Return all of a relation's edges between the vertices that were reached."""
        source_type, target_type = ends_of(kind)
        sources, targets, ids = self._relations[kind].draw(reached[target_type][0], -1, 0)
        sources = vertices[source_type].places_of(sources)
        is_inside = sources < len(reached[source_type][0])
        return sources[is_inside], targets[is_inside], ids[is_inside]
