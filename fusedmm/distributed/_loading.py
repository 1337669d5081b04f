"""The ways to a distributed graph. A fault on one rank becomes an error on all."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from fusedmm._api.plan import plan
from fusedmm._core.aliases import Array
from fusedmm._core.conversion import checked_sparse
from fusedmm._core.dense import as_count
from fusedmm._core.memory import check_fits
from fusedmm._core.threads import default_threads
from fusedmm._graphs.partitioning import partition
from fusedmm.torch import from_edge_index

from . import _shards
from ._graph import DistributedGraph
from ._halo import naming_lost_ranks

_Result = TypeVar("_Result")
_KINDS = (FileNotFoundError, OSError, TypeError, ValueError, MemoryError, RuntimeError)


def distribute(
    A: Any, owners: Any = None, group: Any = None, *, num_nodes: int | None = None
) -> DistributedGraph:
    """Return this rank's part of a graph that every rank has. Every rank of the group calls this.

    Parameters
    ----------
    A : sparse array, sparse matrix, Plan, sparse tensor or edge_index, shape (n, n)
        The same on every rank.
    owners : array_like of integers, shape (n,), optional
        Each vertex's rank in the group. By default, the first rank runs `fusedmm.partition`.
    group : torch.distributed.ProcessGroup, optional
        By default, all ranks.
    num_nodes : int, optional
        The number of vertices. An ``edge_index`` needs this or `owners`, since it does not show the
        isolated vertices after its largest index.

    Returns
    -------
    DistributedGraph
    """
    rank, ranks = _place_in(group)

    def read() -> tuple[tuple[Any, _shards.Edges, Array | None], object]:
        matrix, graph, owner_of = _read(A, owners, ranks, num_nodes)
        return (matrix, graph, owner_of), (
            graph.digest,
            None if owner_of is None else _shards.digest(owner_of),
        )

    (matrix, graph, owner_of), digests = _together(read, group)
    _check_same([pair[0] for pair in digests], "were given different graphs")
    _check_same([pair[1] for pair in digests], "were given different owners")
    if owner_of is None:
        _, partitions = _together(
            lambda: (None, None if rank else partition(matrix, ranks).astype(np.int32)), group
        )
        owner_of = partitions[0]
    cut = _shards.Cut(graph, owner_of, ranks)
    return DistributedGraph(cut.shard(rank), graph.has_values, group)


def save_shards(
    A: Any,
    folder: str | os.PathLike[str],
    parts: int,
    owners: Any = None,
    *,
    num_nodes: int | None = None,
) -> None:
    """Store a graph as one file for each rank, for `load_shard`.

    One process is enough, and it needs no process group. The folder's earlier shards hold until the
    new ones are complete. The files have a format version, and no pickle.

    Parameters
    ----------
    A, owners, num_nodes
        As for `distribute`.
    folder : str or path
        It is made if need be.
    parts : int
        The number of ranks that will load it.
    """
    count = as_count(parts, "parts", 1)
    check_fits(100 * count, {"parts": count})
    matrix, graph, owner_of = _read(A, owners, count, num_nodes)
    cut = _shards.Cut(graph, partition(matrix, count) if owner_of is None else owner_of, count)
    _shards.save(cut, Path(folder))


def load_shard(folder: str | os.PathLike[str], group: Any = None) -> DistributedGraph:
    """Load this rank's part of what `save_shards` stored. Every rank of the group calls this.

    A rank reads only ``shards.json`` and its own file, so the folder need not be shared.
    """
    rank, ranks = _place_in(group)

    def read() -> tuple[DistributedGraph, str]:
        shard, has_values, fingerprint = _shards.load(Path(folder), rank, ranks)
        return DistributedGraph(shard, has_values, group), fingerprint

    graph, fingerprints = _together(read, group)
    _check_same(fingerprints, "have shards of different graphs")
    return graph


def _place_in(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    """Return this rank's number in the group, and the group's size."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "there is no process group; expected torch.distributed.init_process_group to come first"
        )
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the group; expected only its members to call")
    return dist.get_rank(group), dist.get_world_size(group)


def _read(
    A: Any, owners: Any, parts: int, num_nodes: int | None
) -> tuple[Any, _shards.Edges, Array | None]:
    """Check the arguments, and return the matrix, its edges and the owners, if any were given."""
    owner_of = (
        None if owners is None else np.asarray(owners.cpu() if torch.is_tensor(owners) else owners)
    )
    if isinstance(A, np.ndarray) or (torch.is_tensor(A) and A.layout == torch.strided):
        size = owner_of.size if num_nodes is None and owner_of is not None else num_nodes
        if size is None:
            raise ValueError(
                "an edge_index does not show its number of vertices; expected num_nodes or owners"
            )
        check_fits(8 * as_count(size, "num_nodes", 0), {"num_nodes": size})
        A = from_edge_index(torch.as_tensor(A), size)
    elif torch.is_tensor(A):
        A = plan(A)  # type: ignore[arg-type]
    graph = _shards.Edges(checked_sparse(A, "A", default_threads))
    if num_nodes is not None and as_count(num_nodes, "num_nodes", 0) != graph.count:
        raise ValueError(f"num_nodes is {num_nodes}; expected A's {graph.count}")
    if owner_of is None:
        return A, graph, None
    if owner_of.size and owner_of.dtype.kind not in "iu":
        raise TypeError(f"owners has dtype {owner_of.dtype}; expected integers")
    if owner_of.shape != (graph.count,):
        raise ValueError(f"owners has shape {owner_of.shape}; expected ({graph.count},)")
    if len(wrong := owner_of[(owner_of < 0) | (owner_of >= parts)]):
        raise ValueError(f"owners holds {wrong[0]}; expected ranks from 0 to {parts - 1}")
    return A, graph, owner_of.astype(np.int64)


def _together(
    work: Callable[[], tuple[_Result, Any]], group: "dist.ProcessGroup | None"
) -> tuple[_Result, list[Any]]:
    """Run `work` on every rank, and return this rank's first result and every rank's second.

    An error on any rank is raised on all.
    """
    result: Any = None
    try:
        (result, shared), fault = work(), None
    except Exception as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        result, shared, fault = error, None, (kind, str(error))
    gathered: list[Any] = [None] * dist.get_world_size(group)
    with naming_lost_ranks():
        dist.all_gather_object(gathered, (fault, shared), group)
    for rank, (failure, _) in enumerate(gathered):
        if failure:
            raise failure[0](f"on rank {rank}: {failure[1]}") from (result if fault else None)
    return result, [part for _, part in gathered]


def _check_same(fingerprints: list[object], fault: str) -> None:
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise ValueError(f"ranks 0 and {rank} {fault}; expected the same on every rank")
