"""Graphs in forms other than a plain ``edge_index``, as the steps of a fused layer take them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import to_edge_index

from fusedmm._api.plan import Plan, state_of
from fusedmm._planning.state import PlanState
from fusedmm.torch import _compat
from fusedmm.torch._functions import spmm
from fusedmm.torch._handles import Distributed
from fusedmm.torch.fusion.frame import is_ordinary
from fusedmm.torch.fusion.graphs import GraphLookup
from fusedmm.torch.fusion.tally import Tally

Graph: TypeAlias = Tensor | Plan | Distributed  # a tensor is an edge_index or an adjacency

_VALUE_NAMES = ("edge_weight", "edge_attr", "edge_type")  # PyG's, for an adjacency's values


def objection(graph: Tensor) -> str:
    """Return why a sparse adjacency cannot be fused, or an empty string."""
    if graph.layout == torch.strided:
        return ""
    if graph.layout not in (torch.sparse_csr, torch.sparse_coo) or graph.dense_dim():
        return "the adjacency is no CSR or COO matrix of numbers"
    if (
        graph.ndim != 2
        or _compat.stored_count(graph) < 2
        or (graph.is_sparse and not graph.is_coalesced())
    ):
        return "the adjacency is not coalesced, or has hardly an edge"
    return ""


def edge_index_of(state: PlanState) -> Tensor:
    """Return a plan's edges as an ``edge_index``, whose sources are the columns."""
    return torch.from_numpy(np.stack(state.coordinates()[::-1], dtype=np.int64))


def edges_of_plan(plan: Plan) -> Tensor:
    """Return the ``edge_index`` of a plan of ones. It is kept, so that it is planned once."""

    def build() -> Tensor:
        if not (plan.data == 1).all():
            raise ValueError(
                "PyG's code would ignore the plan's values; expected a plan of ones, and the "
                "values as the layer's edge_weight"
            )
        with torch.inference_mode(False):
            return edge_index_of(state_of(plan))

    return state_of(plan).kept("edge_index", build)


def _sources_and_targets(adjacency: Tensor) -> Tensor:
    edge_index: Tensor = to_edge_index(adjacency.detach())[0].flip(0)
    return edge_index


def as_edge_list(
    layer: MessagePassing,
    step: str,
    graph: Tensor,
    rest: tuple[object, ...],
    options: dict[str, Any],
    graphs: GraphLookup,
) -> tuple[Tensor, dict[str, Any]] | None:
    """Return an ``edge_index`` and options with which the step does what it would on `graph`."""
    if type(graph) is Tensor and graph.layout == torch.strided:
        return graph, options
    if rest:
        return None
    if isinstance(graph, EdgeIndex):
        if layer.fuse and graph.is_sorted_by_col and layer.flow != "source_to_target":
            return None  # PyG's own product ignores the flow
        return graph.as_tensor(), options | {"size": graph.sparse_size()}
    parts = ["message", "aggregate", "update"] if step == "propagate" else ["edge_update"]
    names = layer.inspector.get_flat_param_names(parts)
    if "adj_t" in names or "edge_index" in names or layer.flow != "source_to_target":
        return None
    options = options | {"size": (graph.shape[1], graph.shape[0])}
    name = next((name for name in _VALUE_NAMES if name in names), "edge_attr")
    if name != "edge_attr" and options.get(name) is None:
        options[name] = graph.values()
    return graphs.transformed(_sources_and_targets, graph), options


class FusedProducts(TorchFunctionMode):
    """A context in which the product of ``message_and_aggregate`` runs on fusedmm's `spmm`."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is torch.sparse.mm and not options:
            A, X, *reduce = arguments
            is_plain = is_ordinary(X) and X.ndim == 2 and X.is_floating_point()
            if is_plain and A.dtype == X.dtype and A.layout != torch.strided and not objection(A):
                self._tally.add_fused(X.shape[1], False)
                return spmm(A, X, reduce=(*reduce, "sum")[0].removeprefix("a"))
        return function(*arguments, **(options or {}))
