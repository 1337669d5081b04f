"""Plans for the forms in which a PyTorch program holds a graph, kept while those don't change."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from fusedmm._api.plan import Plan, plan_on
from fusedmm._core.aliases import Array
from fusedmm._core.conversion import as_sparse, from_tensor
from fusedmm._core.memory import check_fits
from fusedmm._core.sparse import from_coordinates
from fusedmm._core.tensors import (
    check_device,
    constant_array,
    index_tensors,
    is_sparse_tensor,
    stored_values,
)
from fusedmm._planning.choosing import Choices
from fusedmm._planning.state import USUAL, PlanState
from fusedmm._planning.strategies import PLAIN
from fusedmm._planning.structure import Structure, frozen

from . import _compat, _plain
from ._arrays import on_gpu, wants_gradient
from ._graph_cache import cache_of
from ._handles import Distributed, Matrix, handle_of, matrix_of
from ._interpreter import Edges

_PLAIN = Choices(forced=PLAIN)  # such a graph may be used only once, so no format would pay


def from_edge_index(edge_index: Tensor, size: int | tuple[int, int] | None = None) -> Plan:
    """Return a plan of ones for a graph in PyG's convention.

    Messages flow from ``edge_index[0]`` to ``edge_index[1]``, so the latter is the row. Edges keep
    their order, and duplicates stay. Time is linear in the nodes plus the edges.

    Parameters
    ----------
    edge_index : Tensor of integers, shape (2, nnz)
        Each edge's source and target.
    size : int or (int, int), optional
        The number of nodes, or of sources and of targets. By default, the largest index plus 1.

    Returns
    -------
    Plan, shape (targets, sources)

    Examples
    --------
    >>> import torch, fusedmm.torch as ft
    >>> P = ft.from_edge_index(torch.tensor([[0, 1], [2, 2]]))
    >>> ft.spmm(P, torch.tensor([1.0, 2.0, 4.0]))
    tensor([0., 0., 3.])
    """
    with _plain.constants(), _compat.no_transforms():
        ends = edge_array(edge_index)
    sources, targets = graph_size(ends, size, "size")
    check_fits(4 * targets, {"size": targets})
    state = _graph_of_edges(ends, sources, targets).with_choices(USUAL)
    if _plain.is_tracing() and isinstance(edge_index, Tensor):
        columns, rows = edge_index.long()[0], edge_index.long()[1]
        counts: Any = edge_index.max() + 1 if size is None else size
        width, length = counts if isinstance(counts, Sequence) else (counts, counts)
        _plain.traced_edges[state.structure] = Edges(rows, columns, length)
        _plain.traced_edges[state.structure.transposed()] = Edges(columns, rows, width)
    return plan_on(state)


def graph_size(ends: Array, size: Any, name: str) -> tuple[int, int]:
    """Return the numbers of sources and of targets that the argument of this name gives."""
    sizes: Any = int(ends.max()) + 1 if size is None and ends.size else 0 if size is None else size
    try:
        sources, targets = map(operator.index, sizes if np.ndim(sizes) else (sizes, sizes))
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {size!r}; expected an integer or (sources, targets)") from None
    if size is not None and min(sources, targets) < 0:
        raise ValueError(f"{name} is {size!r}; expected no negative number")
    return sources, targets


def edge_array(edge_index: object, name: str = "edge_index") -> Array:
    if isinstance(edge_index, Tensor):
        if edge_index.layout != torch.strided:
            raise TypeError(f"{name} is a sparse tensor; expected a dense one, or use plan(A)")
        check_device(edge_index, name)
        edge_index = constant_array(edge_index)
    ends = np.asarray(edge_index)
    if ends.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {ends.dtype}; expected integers")
    if ends.ndim != 2 or len(ends) != 2:
        raise ValueError(f"{name} has shape {ends.shape}; expected (2, edges)")
    return ends


def check_range(ends: Array, sources: int, targets: int, name: str = "edge_index") -> None:
    for nodes, count, role in zip(ends, (sources, targets), ("source", "target"), strict=True):
        for node in (nodes.min(), nodes.max()) if len(nodes) else ():
            if not 0 <= node < count:
                raise ValueError(
                    f"{name} has {role} {node}, which is out of range; "
                    f"expected 0 <= index < {max(count, 0)}"
                )


def _graph_of_edges(ends: Array, sources: int, targets: int) -> PlanState:
    # As unsigned numbers, negative indices are too high, so one pass settles the usual case.
    if (
        ends.dtype != np.int64
        or not ends.size
        or ends.view(np.uint64).max() >= min(sources, targets)
    ):
        check_range(ends, sources, targets)
    columns, rows = ends.astype(np.int32 if max(sources, targets) < 2**31 else np.int64, order="C")
    A = from_coordinates((targets, sources), rows, columns, frozen(np.ones(len(rows), np.float32)))
    return PlanState(Structure(A, is_ours=True), A.data, _PLAIN)


def _ones(edges: int) -> Array:
    return np.broadcast_to(np.float32(1), edges)


def new_graph(edge_index: Tensor, sources: int, targets: int) -> PlanState:
    """Plan an ``edge_index`` afresh, on its GPU if it lies on one."""
    is_usual = isinstance(edge_index, Tensor) and edge_index.dtype in (torch.int32, torch.int64)
    if is_usual and on_gpu(edge_index) and edge_index.shape[:-1] == (2,) and not _plain.is_needed():
        from fusedmm._backends.cuda import device_plans  # only now, as it imports CuPy

        check = functools.partial(check_range, sources=sources, targets=targets)
        return device_plans.plan_edges(edge_index, (targets, sources), check)
    return _graph_of_edges(edge_array(edge_index), sources, targets)


def arrays_of(graph: Tensor) -> list[Tensor]:
    """Return the tensors that a graph's plan follows from. Trained values change at each step."""
    if graph.layout == torch.strided:
        return [graph]
    return [*index_tensors(graph), *([] if graph.requires_grad else [stored_values(graph)])]


def graph_of(edge_index: Tensor, sources: int, targets: int) -> PlanState:
    """Return the plan of an ``edge_index``, from the graph cache if it is there."""
    build = functools.partial(new_graph, edge_index, sources, targets)
    return cache_of(edge_index, arrays_of(edge_index)).plan((sources, targets), build)


@torch.library.custom_op("fusedmm::plan_edges", mutates_args=())
def plan_edges(edge_index: Tensor, sources: int, targets: int) -> Tensor:
    return handle_of(graph_of(edge_index, sources, targets))


@plan_edges.register_fake
def _(edge_index: Tensor, *size: int) -> Tensor:
    return edge_index.new_empty(1, dtype=torch.int64, device="cpu")


def _tensor_graph(owner: Tensor, A: Tensor) -> PlanState:
    def build() -> PlanState:
        data = _ones(len(stored)) if A.requires_grad else constant_array(stored)
        return PlanState.copy_of(from_tensor(A, data), _PLAIN)

    stored = stored_values(A)
    return cache_of(owner, arrays_of(A)).plan(A.shape, build)


def _other_graph(A: Any) -> PlanState:
    def build() -> PlanState:
        return PlanState.copy_of(as_sparse(A), _PLAIN)

    if not scipy.sparse.issparse(A) or A.format not in ("csr", "csc", "coo") or A.ndim != 2:  # type: ignore[attr-defined]
        return build()
    source: Any = A
    places = (source.row, source.col) if source.format == "coo" else (source.indptr, source.indices)
    arrays = [np.asarray(part) for part in (*places, source.data)]
    return cache_of(A, arrays).plan(source.shape, build)


def _described(graph: PlanState) -> Matrix:
    return Matrix(graph if _plain.is_transforming() else handle_of(graph), *graph.shape, graph.nnz)


def _traced(A: Tensor, reads_values: bool) -> tuple[Matrix, Tensor | None]:
    """Plan a graph whose edges and values follow the tensor, which may be a trace's input."""
    with _plain.constants():
        state = PlanState.copy_of(from_tensor(A, _ones(len(stored_values(A)))), _PLAIN)
    rows, columns = (each.long() for each in index_tensors(A))
    if not A.is_sparse:
        rows = torch.repeat_interleave(rows.diff())
    _plain.traced_edges[state.structure] = Edges(rows, columns, A.size(0))
    values = _compat.uncoalesced_values(A) if A.is_sparse and not A.is_coalesced() else A.values()
    return _described(state), values if reads_values else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _planned(A: Any, reads_values: bool, is_sum: bool) -> tuple[Matrix, Tensor | None]:
    if not is_sparse_tensor(A):
        return _described(_other_graph(A)), None
    if _plain.is_tracing():
        return _traced(A, reads_values)
    stored = stored_values(A)
    if not (reads_values and A.requires_grad):
        return _described(_tensor_graph(A, A)), None
    if not wants_gradient(A):
        return _described(_tensor_graph(A, A)), stored
    merged = A.coalesce() if A.is_sparse else A  # PyTorch has no gradient for the stored entries
    if len(merged.values()) != len(stored) and not is_sum:
        raise ValueError(
            "A requires grad and has duplicate entries, whose gradients PyTorch cannot keep apart; "
            "expected A.coalesce(), or a plan and values="
        )
    return _described(_tensor_graph(A, merged)), merged.values()


def as_matrix(
    A: Any, reads_values: bool = False, is_sum: bool = False
) -> tuple[Matrix, Tensor | None]:
    """Plan any form of graph, and return it with its values, or None in their place.

    The values are returned if they are read and the plan doesn't hold them.
    """
    if isinstance(A, Plan):
        return matrix_of(A), None
    if isinstance(A, Distributed):
        return Matrix(A, A.vertex_count, A.vertex_count, A.state.nnz), None
    planned: tuple[Matrix, Tensor | None] = _planned(A, reads_values, is_sum)
    return planned
