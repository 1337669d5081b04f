"""Samples the neighbourhoods of seed vertices, hop by hop, as PyG's loaders expect."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from fusedmm._core.aliases import Array
from fusedmm._core.tensors import constant_array, shared_tensor
from fusedmm._kernels.graph.edges import Numbering
from fusedmm._kernels.graph.sampling import draw_edges, running_sums
from fusedmm.torch._arrays import threads
from fusedmm.torch._matrices import new_graph


def _fan_outs(num_neighbors: Any) -> list[int]:
    per_hop = num_neighbors.get_values() if hasattr(num_neighbors, "get_values") else num_neighbors
    try:
        counts = [operator.index(count) for count in per_hop]
    except TypeError:
        raise TypeError(
            f"num_neighbors is {num_neighbors!r}; expected a list with an integer for each hop"
        ) from None
    if any(not -1 <= count < 2**31 for count in counts):
        raise ValueError(f"num_neighbors is {counts}; expected counts, or -1 for all neighbours")
    return counts


def _attribute(data: Data, name: str, option: str, lengths: Sequence[int]) -> Array:
    if not isinstance(tensor := data.get(name), Tensor):
        raise ValueError(f"{option} is {name!r}, which is no tensor of data")
    if tensor.shape not in [(length,) for length in lengths]:
        expected = " or ".join(f"({length},)" for length in lengths)
        raise ValueError(f"data.{name} has shape {tuple(tensor.shape)}; expected {expected}")
    return constant_array(tensor)


def _whole_times(times: Array, name: str) -> Array:
    if times.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {times.dtype}; expected integers")
    return times.astype(np.int64)


class Sampler(BaseSampler):  # type: ignore[misc]
    """Draws the neighbourhoods of `NeighborLoader`'s batches."""

    def __init__(
        self,
        data: Data,
        num_neighbors: Any,
        replace: bool,
        subgraph_type: SubgraphType | str,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
        generator: torch.Generator | None,
    ) -> None:
        if not isinstance(data, Data):
            raise TypeError(
                f"data is a {type(data).__name__}; expected a Data. Heterogeneous graphs need "
                "PyG's own loader"
            )
        if not isinstance(data.get("edge_index"), Tensor):
            raise ValueError("data has no edge_index; expected one, and no adjacency in its place")
        if temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                f"temporal_strategy is {temporal_strategy!r}; expected 'uniform' or 'last'"
            )
        self.num_neighbors, self.subgraph_type = (
            _fan_outs(num_neighbors),
            SubgraphType(subgraph_type),
        )
        self.disjoint, self.num_nodes = disjoint or time_attr is not None, data.num_nodes
        if self.disjoint and self.subgraph_type is SubgraphType.induced:
            raise ValueError(
                "subgraph_type is 'induced'; expected another, as sampling is disjoint"
            )
        self._generator = generator
        self._node_times: Array | None = None
        self._options: dict[str, Any] = {"replaces": bool(replace)}

        graph = new_graph(data.edge_index.as_subclass(Tensor), self.num_nodes, self.num_nodes)
        self._indptr, self._indices, self._edge_ids = graph.indptr, graph.indices, graph.edge_ids
        if time_attr is not None:
            self._sort_by_time(data, time_attr)
            self._options["takes_last"] = temporal_strategy == "last"
        if weight_attr is not None:
            if time_attr is not None:
                raise ValueError("weight_attr and time_attr are both given; expected one at most")
            self._weigh(_attribute(data, weight_attr, "weight_attr", [graph.nnz]), weight_attr)

    def _ids(self, places: Array | None = None) -> Array:
        """Return the data's numbers for the edges at these places, or for all edges."""
        places = np.arange(len(self._indices)) if places is None else places
        return places if self._edge_ids is None else self._edge_ids[places].astype(np.int64)

    def _sort_by_time(self, data: Data, name: str) -> None:
        times = _attribute(data, name, "time_attr", [self.num_nodes, len(self._indices)])
        times = _whole_times(times, f"data.{name}")
        if data.is_node_attr(name):
            self._node_times = times
        times = times[self._ids() if self._node_times is None else self._indices]
        order = np.lexsort((times, np.repeat(np.arange(self.num_nodes), np.diff(self._indptr))))
        self._indices, self._edge_ids = self._indices[order], self._ids(order)
        self._options["times"] = times[order]

    def _weigh(self, edge_weights: Array, name: str) -> None:
        weights = edge_weights.astype(np.float64)[self._ids()]
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"data.{name} has a negative or non-finite weight")
        self._options["weights"] = weights
        if self._options["replaces"]:  # by row, or large rows would swallow the small ones' digits
            self._options["running"] = running_sums(self._indptr, weights)

    def _deadlines(self, inputs: NodeSamplerInput, seeds: Array) -> Array | None:
        """Return the latest time that each seed's edges may have, or None without times."""
        if "times" not in self._options:
            return None
        if inputs.time is not None:
            return _whole_times(constant_array(inputs.time), "input_time")
        if self._node_times is None:
            raise ValueError("time_attr gives the edges' times; expected input_time as well")
        return self._node_times[seeds]

    def _new_seed(self) -> int:
        """Draw a seed from the loader's generator, or in a worker from the global one.

        A worker has only a copy of the loader's generator, but a global one that is its own.
        """
        generator = None if torch.utils.data.get_worker_info() else self._generator
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))

    def sample_from_nodes(self, inputs: NodeSamplerInput, **ignored: Any) -> SamplerOutput:
        seeds, count = constant_array(inputs.node).astype(np.int64), self.num_nodes
        if len(outside := seeds[(seeds < 0) | (seeds >= count)]):
            raise ValueError(f"input_nodes has {outside[0]}; expected 0 <= index < {count}")
        deadlines = self._deadlines(inputs, seeds)
        # Under disjoint sampling, a vertex has another name in each seed's subgraph.
        names = [seeds + count * np.arange(len(seeds)) if self.disjoint else seeds]
        numbering = _Places(names[0])
        sources, lengths, edges = [_NONE], [_NONE], [_NONE]
        for most in self.num_neighbors:
            owners, frontier = np.divmod(names[-1], count) if self.disjoint else (0, names[-1])
            counts, places, neighbours = draw_edges(
                self._indptr,
                self._indices,
                frontier,
                most,
                self._new_seed(),
                threads(),
                deadlines=None if deadlines is None else deadlines[owners],
                **self._options,
            )
            if self.disjoint:
                neighbours += np.repeat(owners * count, counts)
            known = numbering.count
            sources.append(numbering.of(neighbours))
            names.append(numbering.names_from(known))
            lengths.append(counts)
            edges.append(places)
        every = np.concatenate(names)
        subgraphs, nodes = np.divmod(every, count) if self.disjoint else (None, every)
        row, counts, places = map(np.concatenate, (sources, lengths, edges))
        column = np.repeat(np.arange(len(counts)), counts)
        by_hop: Any = list(map(len, names)), list(map(len, edges[1:]))
        if self.subgraph_type is SubgraphType.induced:
            (row, column, places), by_hop = self._induced(nodes, numbering), (None, None)
        output = SamplerOutput(
            *map(shared_tensor, (nodes, row, column, self._ids(places))),
            batch=None if subgraphs is None else shared_tensor(subgraphs),
            num_sampled_nodes=by_hop[0],
            num_sampled_edges=by_hop[1],
            metadata=(inputs.input_id, inputs.time),
        )
        is_mirrored = self.subgraph_type is SubgraphType.bidirectional
        return output.to_bidirectional() if is_mirrored else output

    def sample_from_edges(self, *arguments: Any, **options: Any) -> SamplerOutput:
        raise NotImplementedError("this sampler starts from vertices; PyG's own also takes edges")

    def _induced(self, nodes: Array, numbering: "_Places") -> tuple[Array, Array, Array]:
        """Return the sources, targets and places of all the edges between these nodes."""
        counts, places, neighbours = draw_edges(
            self._indptr, self._indices, nodes, -1, 0, threads()
        )
        sources = numbering.of(neighbours)
        is_inside = sources < len(nodes)
        targets = np.repeat(np.arange(len(nodes)), counts)
        return sources[is_inside], targets[is_inside], places[is_inside]


_NONE = np.empty(0, np.int64)


class _Places:
    """Each name's place in a batch, by first appearance. A repeated seed keeps its places."""

    def __init__(self, seeds: Array) -> None:
        self._numbering = Numbering(1)
        numbers = self._numbers(seeds)
        self._repeats = len(seeds) - self.count
        self._firsts = np.unique(numbers, return_index=True)[1] if self._repeats else _NONE

    @property
    def count(self) -> int:
        return self._numbering.count

    def _numbers(self, names: Array) -> Array:
        if not len(names):
            return _NONE
        return self._numbering.number(names.view(np.uint64)[:, None]).astype(np.int64)

    def of(self, names: Array) -> Array:
        numbers = self._numbers(names)
        if not self._repeats:
            return numbers
        seeds = self._firsts.take(numbers, mode="clip")
        return np.where(numbers < len(self._firsts), seeds, numbers + self._repeats)

    def names_from(self, start: int) -> Array:
        return self._numbering.names()[start:, 0].astype(np.int64)
