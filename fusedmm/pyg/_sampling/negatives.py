"""Draws pairs of vertices that are no edges, for training link predictors."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedmm._core.aliases import Array
from fusedmm._core.memory import check_fits
from fusedmm._core.tensors import empty_in_torch, shared_tensor
from fusedmm._kernels.graph.negatives import AbsentPairs, Pairs
from fusedmm.torch._arrays import threads
from fusedmm.torch._graph_cache import cache_of
from fusedmm.torch._matrices import check_range, edge_array, graph_size


def _absent_pairs(ends: Array, num_nodes: Any, pairs: Pairs) -> AbsentPairs:
    sources, targets = graph_size(ends, num_nodes, "num_nodes")
    if sources * targets >= 2**62:
        raise ValueError(f"num_nodes gives {sources * targets} pairs; expected under 2**62")
    check_range(ends, sources, targets)
    return AbsentPairs(np.ascontiguousarray(ends, np.int64), sources, targets, pairs)


def _wanted(num_neg_samples: Any, edges: int) -> int:
    if num_neg_samples is None:
        return edges
    if not 0 <= num_neg_samples < float("inf"):
        raise ValueError(f"num_neg_samples is {num_neg_samples}; expected a count or a ratio")
    if isinstance(num_neg_samples, float | np.floating):
        return int(num_neg_samples * edges)
    return operator.index(num_neg_samples)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def negative_sampling(
    edge_index: Tensor,
    num_nodes: int | tuple[int, int] | None = None,
    num_neg_samples: float | None = None,
    method: str = "sparse",
    force_undirected: bool = False,
) -> Tensor:
    """Draw distinct pairs of vertices, uniformly from those that are no edges of the graph.

    It replaces `torch_geometric.utils.negative_sampling`. The draws follow `torch.manual_seed`,
    whatever the number of threads. The edges are sorted once, and kept while ``edge_index`` lives.

    Parameters
    ----------
    edge_index : Tensor of integers, shape (2, edges)
        The graph's edges.
    num_nodes : int or (int, int), optional
        The number of vertices, by default the largest index plus 1. A pair of numbers makes the
        graph bipartite. In any other graph, no vertex is paired with itself.
    num_neg_samples : int or float, optional
        How many to draw, by default as many as there are edges. A float is a ratio to that number.
        If fewer pairs are absent, the result has them all.
    method : {"sparse", "dense"}
        It chooses PyG's algorithm, and makes no difference here.
    force_undirected : bool
        Whether the second half of the result mirrors the first. Neither direction is then an edge.
        It is ignored for a bipartite graph.

    Returns
    -------
    Tensor of int64, shape (2, drawn)

    Examples
    --------
    >>> import torch, fusedmm.pyg
    >>> fusedmm.pyg.negative_sampling(torch.tensor([[0, 0, 1], [0, 1, 1]]), (2, 2)).tolist()
    [[1], [0]]
    """
    if not isinstance(edge_index, Tensor):
        raise TypeError(f"edge_index is a {type(edge_index).__name__}; expected a tensor")
    if method not in ("sparse", "dense"):
        raise ValueError(f"method is {method!r}; expected 'sparse' or 'dense'")
    if np.asarray(num_nodes).ndim:
        pairs = Pairs.BIPARTITE
    else:
        pairs = Pairs.UNDIRECTED if force_undirected else Pairs.DIRECTED
    plain = edge_index.as_subclass(Tensor)
    cache = cache_of(edge_index, [edge_index if type(edge_index) is Tensor else plain])
    key = "absent pairs", pairs, str(np.asarray(num_nodes).tolist())
    if (absent := cache.get(key)) is None:
        absent = _absent_pairs(edge_array(plain.cpu()), num_nodes, pairs)
        cache.put(key, absent, edge_index.size(1))
    wanted = _wanted(num_neg_samples, edge_index.size(1))
    copies = 2 if pairs == Pairs.UNDIRECTED else 1
    count = copies * min(wanted // copies, absent.count)
    check_fits(16 * count, {"num_neg_samples": wanted})
    ends = empty_in_torch((2, count), np.dtype(np.int64))
    absent.draw(ends, int(torch.randint(2**62, (), device="cpu")), threads())
    drawn: Tensor = shared_tensor(ends).to(edge_index.device)
    return drawn
