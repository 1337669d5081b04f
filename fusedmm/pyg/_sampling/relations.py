"""The edges of one type, arranged by target so that a vertex's neighbours can be drawn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedmm._core.aliases import Array
from fusedmm._core.tensors import constant_array
from fusedmm._kernels.graph.sampling import draw_edges, running_sums
from fusedmm.torch._arrays import threads
from fusedmm.torch._matrices import new_graph


def attribute(store: Any, name: str, length: int) -> Array:
    """Return a store's tensor that has a number for each of its vertices or edges."""
    if not isinstance(tensor := store[name], Tensor):
        raise TypeError(f"data.{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.shape != (length,):
        raise ValueError(f"data.{name} has shape {tuple(tensor.shape)}; expected ({length},)")
    return constant_array(tensor.cpu())


def whole_times(times: Array, name: str) -> Array:
    if times.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {times.dtype}; expected integers")
    return times.astype(np.int64)


class Relation:
    """Draws from the edges of one store, uniformly unless they are given times or weights."""

    def __init__(self, store: Any, sources: int, targets: int, replaces: bool) -> None:
        if "edge_index" not in store and ("adj_t" in store or "adj" in store):
            raise ValueError("data has no edge_index; expected one, and no adjacency in its place")
        edge_index = store.get("edge_index", torch.empty(2, 0, dtype=torch.int64))
        if not isinstance(edge_index, Tensor):
            raise TypeError(f"edge_index is a {type(edge_index).__name__}; expected a tensor")
        graph = new_graph(edge_index.as_subclass(Tensor).cpu(), sources, targets)
        self._indptr, self._indices, self._edge_ids = graph.indptr, graph.indices, graph.edge_ids
        self._options: dict[str, Any] = {"replaces": replaces}
        self.edge_count = graph.nnz

    def _by_target(self, per_edge: Array) -> Array:
        return per_edge if self._edge_ids is None else per_edge[self._edge_ids]

    def sort_by_time(self, times: Array, are_sources: bool, takes_last: bool) -> None:
        """Keep to edges up to a deadline from now on, by their own times or their sources'."""
        times = times[self._indices] if are_sources else self._by_target(times)
        targets = np.repeat(np.arange(len(self._indptr) - 1), np.diff(self._indptr))
        order = np.lexsort((times, targets))
        self._indices = self._indices[order]
        self._edge_ids = order if self._edge_ids is None else self._edge_ids[order]
        self._options |= {"times": times[order], "takes_last": takes_last}

    def weigh(self, edge_weights: Array, name: str) -> None:
        weights = self._by_target(edge_weights.astype(np.float64))
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"data.{name} has a negative or non-finite weight")
        self._options["weights"] = weights
        if self._options["replaces"]:  # by row, or large rows would swallow the small ones' digits
            self._options["running"] = running_sums(self._indptr, weights)

    def draw(
        self, targets: Array, most: int, seed: int, deadlines: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Return each drawn edge's source, the place of its target in `targets`, and its id."""
        edges = self._indptr, self._indices, self._edge_ids
        return draw_edges(
            *edges, targets, most, seed, threads(), deadlines=deadlines, **self._options
        )
