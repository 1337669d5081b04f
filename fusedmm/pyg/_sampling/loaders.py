"""Mini-batches of sampled neighbourhoods, for graphs that are too large for a whole pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_geometric.loader
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import get_edge_label_index

from fusedmm._core.tensors import constant_array
from fusedmm.torch._matrices import check_range, edge_array

from .sampler import Sampler, check_seeds, ends_of, node_counts


def _checked_nodes(data: Data | HeteroData, input_nodes: Any) -> Any:
    """Return ``input_nodes`` with its seeds as a tensor, since PyG would round any others."""
    counts, kind, seeds = node_counts(data), None, input_nodes
    if isinstance(data, HeteroData):
        is_pair = isinstance(input_nodes, tuple | list) and len(input_nodes) == 2
        kind, seeds = input_nodes if is_pair else (input_nodes, None)
        if not (isinstance(kind, str) and kind in counts):
            raise ValueError(
                f"input_nodes is {input_nodes!r:.60}; expected one of the types {list(counts)}, "
                "or a pair of a type and its seeds"
            )
    if seeds is None:
        return input_nodes
    array = constant_array(seeds.cpu()) if isinstance(seeds, Tensor) else np.asarray(seeds)
    if array.size and array.dtype.kind not in "biu":
        raise TypeError(f"input_nodes has dtype {array.dtype}; expected integers or a mask")
    is_mask = array.dtype == bool
    if array.ndim != 1 or (is_mask and len(array) != counts[kind]):
        expected = f"({counts[kind]},) for a mask" if is_mask else "one dimension"
        raise ValueError(f"input_nodes has shape {array.shape}; expected {expected}")
    if not is_mask:
        check_seeds(array, counts[kind], "input_nodes")
    seeds = torch.from_numpy(array.astype(bool if is_mask else np.int64))
    return seeds if kind is None else (kind, seeds)


def _check_edges(data: Data | HeteroData, edge_label_index: Any) -> None:
    counts = node_counts(data)
    if isinstance(data, HeteroData) and not isinstance(edge_label_index, tuple | list):
        raise TypeError(
            f"edge_label_index is a {type(edge_label_index).__name__}; expected an edge type, or "
            "a pair of a type and its edges"
        )
    kind, edges = get_edge_label_index(data, edge_label_index)
    if not isinstance(edges, Tensor):
        raise TypeError(f"edge_label_index is a {type(edges).__name__}; expected a tensor")
    sources, targets = (counts.get(end, 0) for end in ends_of(kind))
    ends = edge_array(edges.as_subclass(Tensor).cpu(), "edge_label_index")
    check_range(ends, sources, targets, "edge_label_index")


class NeighborLoader(torch_geometric.loader.NeighborLoader):  # type: ignore[misc]
    """PyG's `NeighborLoader`, with a faster sampler that needs neither pyg-lib nor torch-sparse.

    It has PyG's arguments and gives PyG's batches. The draws follow `torch.manual_seed`, or the
    ``generator`` if one is given, whatever the number of threads. Sampling runs on PyTorch's
    threads, so ``num_workers`` is rarely needed.

    Parameters
    ----------
    data : torch_geometric.data.Data or HeteroData
        With its edges as ``edge_index``.
    num_neighbors : list of int, or a dict of them by edge type
        How many neighbours to draw for each vertex in each hop; -1 takes all.
    input_nodes : integers or a mask, optional
        The seeds. For a `HeteroData`, give a type of vertex, or a pair of a type and its seeds.
    **kwargs
        Those of `torch.utils.data.DataLoader`, such as ``batch_size`` and ``shuffle``. All other
        arguments have PyG's meaning. Times must be integers, and ``time_attr`` cannot be combined
        with ``weight_attr``.
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[..., Any] | None = None,
        transform_sampler_output: Callable[..., Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        input_nodes = _checked_nodes(data, input_nodes)
        sampler = neighbor_sampler or Sampler(
            data,
            num_neighbors,
            replace,
            subgraph_type if directed else "induced",
            disjoint,
            temporal_strategy,
            time_attr,
            weight_attr,
            kwargs.get("generator"),
        )
        super().__init__(
            data,
            num_neighbors,
            input_nodes,
            input_time,
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            **kwargs,
        )


class LinkNeighborLoader(torch_geometric.loader.LinkNeighborLoader):  # type: ignore[misc]
    """PyG's `LinkNeighborLoader`, on the sampler of our `NeighborLoader`.

    Each batch holds some of the edges in ``edge_label_index``, and the neighbourhoods of their
    ends. The arguments and the batches are PyG's, and the limits are `NeighborLoader`'s.

    Parameters
    ----------
    data : torch_geometric.data.Data or HeteroData
        With its edges as ``edge_index``.
    num_neighbors : list of int, or a dict of them by edge type
        How many neighbours to draw for each vertex in each hop; -1 takes all.
    edge_label_index : Tensor of shape (2, edges), optional
        The edges to predict, by default the graph's. For a `HeteroData`, give a type of edge, or a
        pair of a type and its edges.
    neg_sampling : "binary", "triplet" or torch_geometric.sampler.NegativeSampling, optional
        The negatives that are added to each batch. PyG draws them from PyTorch's global generator,
        and does not check that they are absent from the graph.
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[..., Any] | None = None,
        transform_sampler_output: Callable[..., Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        _check_edges(data, edge_label_index)
        sampler = neighbor_sampler or Sampler(
            data,
            num_neighbors,
            replace,
            subgraph_type if directed else "induced",
            disjoint,
            temporal_strategy,
            time_attr,
            weight_attr,
            kwargs.get("generator"),
        )
        super().__init__(
            data,
            num_neighbors,
            edge_label_index,
            edge_label,
            edge_label_time,
            neg_sampling=neg_sampling,
            neg_sampling_ratio=neg_sampling_ratio,
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            **kwargs,
        )
