"""Mini-batches of sampled neighbourhoods, for graphs that are too large for a whole pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader

from fusedmm.torch._matrices import graph_of

from ._sampler import Sampler


class NeighborLoader(NodeLoader):  # type: ignore[misc]
    """PyG's `NeighborLoader` for a homogeneous graph, which needs neither pyg-lib nor torch-sparse.

    It has PyG's arguments and gives PyG's batches, each with its plan made. The draws follow
    `torch.manual_seed`, or the ``generator`` if one is given, whatever the number of threads.
    Sampling runs on PyTorch's threads, so ``num_workers`` is rarely needed.

    Parameters
    ----------
    data : torch_geometric.data.Data
        With an ``edge_index``.
    num_neighbors : list of int
        How many neighbours to draw for each vertex in each hop; -1 takes all.
    **kwargs
        Those of `torch.utils.data.DataLoader`, such as ``batch_size`` and ``shuffle``. All other
        arguments have PyG's meaning. Times must be integers, and ``time_attr`` cannot be combined
        with ``weight_attr``.
    """

    def __init__(
        self,
        data: Data,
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
        if input_time is not None and time_attr is None:
            raise ValueError("input_time is given; expected time_attr as well")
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
            sampler,
            input_nodes,
            input_time,
            transform,
            transform_sampler_output,
            filter_per_worker,
            **kwargs,
        )

    def filter_fn(self, out: Any) -> Any:
        """Build a batch as PyG does, and plan its graph ahead of the layers."""
        batch = super().filter_fn(out)
        edge_index = batch.get("edge_index") if isinstance(batch, Data) else None
        is_here = torch.utils.data.get_worker_info() is None  # a plan stays in its process
        if is_here and type(edge_index) is Tensor and edge_index.is_cpu:
            graph_of(edge_index, batch.num_nodes, batch.num_nodes)
        return batch
