"""Decides whether a prebuilt kernel can take a layer's features and graph, and plans that graph."""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from fusedmm._api.plan import Plan, state_of
from fusedmm.torch import _compat, _plain
from fusedmm.torch._arrays import FEATURE_DTYPES
from fusedmm.torch._handles import Distributed, Matrix, derived
from fusedmm.torch._matrices import as_matrix, graph_of, plan_edges
from fusedmm.torch._plain import is_eager
from fusedmm.torch.fusion.tally import PREBUILT

from ._adjacency import Graph, edge_index_of
from ._outcome import OUTCOME
from ._stock import has_step_hooks, reduction_of

Features: TypeAlias = Tensor | tuple[Tensor, Tensor | None]
Size: TypeAlias = tuple[int | None, int | None] | None

_DEVICES = ("cpu", "cuda")
_PLANS = (Plan, Distributed)  # no union, which PyTorch 2.6 cannot compile


def has_kernel(
    layer: MessagePassing, x: Features, graph: Graph, reductions: tuple[str, ...]
) -> bool:
    """Return whether a prebuilt kernel gives this call's result, with no hook passed by."""
    sides = [side for side in as_pair(x) if side is not None]
    return (
        not layer.explain
        and not _plain.is_needed()
        and not has_step_hooks(layer)
        and reduction_of(layer) in reductions
        and (layer.flow == "source_to_target" or _is_reversible(x, graph))
        and layer.node_dim in (0, -2)
        and all([_is_plain(side) for side in sides])  # noqa: C419
        and _can_plan(graph)
    )


def planned(
    layer: MessagePassing, x: Features, graph: Graph, size: Size = None, reads_values: bool = False
) -> tuple[Matrix, Tensor | None]:
    """Return the matrix whose rows receive the messages, and its values unless constant."""
    if not torch.compiler.is_compiling():
        layer.__dict__[OUTCOME] = PREBUILT
    if isinstance(graph, Distributed):
        graph.check_model_of(layer)
    counts = [None if side is None else side.shape[0] for side in as_pair(x)]
    if isinstance(graph, EdgeIndex):
        size, graph = graph.sparse_size(), graph.as_tensor()
    if is_edge_list(graph) and isinstance(graph, Tensor):
        stated = size or (None, None)
        sources: Any = counts[0] if stated[0] is None else stated[0]
        targets = counts[1] if stated[1] is None else stated[1]
        targets = sources if targets is None else targets
        handle = (graph_of if is_eager([graph]) else plan_edges)(graph, sources, targets)
        matrix, values = Matrix(handle, targets, sources, graph.shape[1]), None
    else:
        matrix, values = as_matrix(graph, reads_values)
    sizes = matrix.columns, matrix.rows
    for count, expected, role in zip(counts, sizes, ("source", "target"), strict=True):
        if count is not None and count != expected:
            raise ValueError(f"x has {count} {role} nodes; expected the graph's {expected}")
    if layer.flow == "target_to_source":
        matrix = matrix._replace(handle=derived(matrix.handle, "transposed"))
    return matrix, values


def _can_plan(graph: object) -> bool:
    if isinstance(graph, _PLANS):
        return True
    if not isinstance(graph, Tensor) or graph.device.type not in _DEVICES or graph.ndim != 2:
        return False
    if graph.layout == torch.strided:
        return True
    if graph.dense_dim():
        return False
    if graph.layout == torch.sparse_coo:  # PyG merges duplicates in some layers, but not in all
        return graph.is_coalesced() or _compat.stored_count(
            graph.detach().coalesce()
        ) == _compat.stored_count(graph)
    return graph.layout == torch.sparse_csr


def _is_reversible(x: Features, graph: Graph) -> bool:
    return isinstance(x, Tensor) and isinstance(graph, (Plan, Tensor)) and is_edge_list(graph)


def _is_plain(features: Tensor) -> bool:
    return (
        features.ndim == 2 and features.device.type in _DEVICES and features.dtype in FEATURE_DTYPES
    )


def as_pair(x: Features) -> tuple[Tensor, Tensor | None]:
    return (x, x) if isinstance(x, Tensor) else (x[0], x[1])


def is_edge_list(graph: Graph) -> bool:
    """Return whether PyG's rules for an ``edge_index`` apply to the graph, as they do to a plan.

    PyG has other rules for an adjacency.
    """
    return isinstance(graph, _PLANS) or graph.layout == torch.strided


def for_pyg(graph: Graph, x: Features) -> Tensor | Distributed:
    """Return the graph in a form that PyG's own code takes."""
    if not isinstance(graph, Plan):
        return graph
    return edge_index_of(state_of(graph)).to(as_pair(x)[0].device)


def weights_for_pyg(graph: Graph, x: Tensor) -> Tensor | None:
    """Return the values of a plan or a distributed graph as edge weights, or None if all are 1."""
    if isinstance(graph, Distributed) and graph.has_values:
        return torch.tensor(graph.state.data, dtype=x.dtype, device=x.device)
    if not isinstance(graph, Plan) or (graph.data == 1).all():
        return None
    return torch.tensor(graph.data, dtype=x.dtype, device=x.device)


def size_for_pyg(graph: Graph, size: Size) -> Size:
    return (graph.shape[1], graph.shape[0]) if isinstance(graph, Plan) and size is None else size
