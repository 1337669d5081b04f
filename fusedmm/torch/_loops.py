"""Self-loops and GCN's normalisation, as PyG defines them.

For constant values they are transforms, which run once for each plan. For values that come with the
call they are tensor operations, which have gradients.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fusedmm._core.sparse import from_coordinates
from fusedmm._core.tensors import shared_array
from fusedmm._ops.products import EdgeDot, SpMM
from fusedmm._planning.state import PlanState

from ._handles import (
    TRANSFORMS,
    Distributed,
    Handle,
    handle_of,
    state_behind,
    stored_values,
)
from ._operators import apply


def _with_loops(
    graph: PlanState, dtype: torch.dtype, replaces: bool, fill: float, has_values: bool = False
) -> PlanState:
    """Append a loop on each node to the edges. One that replaces a loop keeps that one's value.

    `has_values` says that a part of a graph is weighted, although its own values may all be 1.
    """
    A: Any = graph
    if A.is_on_device and replaces:
        return A.with_loops_replaced()  # type: ignore[no-any-return]
    rows, columns = A.coordinates()
    data, nodes = A.data, np.arange(min(A.shape), dtype=rows.dtype)
    if replaces and not has_values and (data == 1).all():
        fill = 1  # PyG ignores `improved` for an edge_index without weights
    loops = np.full(len(nodes), fill, np.result_type(data, np.float32))
    is_loop = rows == columns
    if replaces and is_loop.any():
        loops[rows[is_loop]] = data[is_loop]
        rows, columns, data = rows[~is_loop], columns[~is_loop], data[~is_loop]
    rows, columns, data = map(np.concatenate, ((rows, nodes), (columns, nodes), (data, loops)))
    looped = from_coordinates(A.shape, rows, columns, data)
    return PlanState.copy_of(looped, graph.choices.inherited())


def loop_transform(replaces: bool, improved: bool = False) -> str:
    return ("loops replaced" if replaces else "loops added") + (", improved" if improved else "")


for _replaces in (False, True):
    for _improved in (False, True):
        TRANSFORMS[loop_transform(_replaces, _improved)] = functools.partial(
            _with_loops, replaces=_replaces, fill=1 + _improved
        )


def _loops_in(A: Any, device: torch.device) -> list[Tensor]:
    """Find the edges that are no loops, those that are, their nodes, and each one's last loop."""
    with torch.inference_mode(False):  # so that training can use them too
        if A.is_on_device:
            with A.caller.working():
                rows, columns = map(from_dlpack, A.matrix.coordinates())
        else:
            rows, columns = (torch.tensor(each, device="cpu") for each in A.coordinates())
        others, loops = (torch.nonzero(each)[:, 0] for each in (rows != columns, rows == columns))
        nodes = rows[loops].long()
        last = loops.new_zeros(A.shape[0]).scatter_reduce_(0, nodes, loops, "amax")
        return [numbers.to(device) for numbers in (others, loops, nodes, last[nodes])]


@torch.library.custom_op(
    "fusedmm::find_loops", mutates_args=(), schema="(Tensor handle) -> Tensor[]"
)
def _find_loops(handle: Tensor) -> list[Tensor]:
    return _loops_in(state_behind(handle), handle.device)


@_find_loops.register_fake
def _(handle: Tensor) -> list[Tensor]:
    context: Any = torch.library.get_ctx()
    others, loops = context.new_dynamic_size(), context.new_dynamic_size()
    return [handle.new_empty(size) for size in (others, loops, loops, loops)]


def values_with_loops(
    handle: Handle, values: Tensor, nodes: int, replaces: bool, improved: bool
) -> Tensor:
    """Return the edge values for the graph with loops that these options derive."""
    filled = values.new_full((nodes,), 2 if improved else 1)
    if not replaces:
        return torch.cat([values, filled])
    if isinstance(handle, Tensor):
        found = [numbers.to(values.device) for numbers in _find_loops(handle)]
    else:
        A = state_behind(handle)
        found = A.kept(("loops", values.device), lambda: _loops_in(A, values.device))
    others, loops, looped_nodes, last_loops = found
    # index_put takes duplicates in no set order, so each brings the value of its node's last loop.
    # As in PyG, all of them get the gradient.
    own = values.index_select(0, loops)
    kept = values.detach().index_select(0, last_loops) + (own - own.detach())
    filled = filled.index_put((looped_nodes,), kept)
    return torch.cat([values.index_select(0, others), filled])


def normalised(handle: Handle, values: Tensor, nodes: int) -> Tensor:
    """Divide each value by the square roots of its two ends' weighted in-degrees."""
    scales = apply(SpMM(), handle, nodes, values.new_ones(nodes, 1), values).pow(-0.5)
    scales = scales.masked_fill(scales == float("inf"), 0)
    return values * apply(EdgeDot(), handle, values.shape[0], scales, scales)


def normalised_graph(graph: PlanState | Distributed, dtype: torch.dtype) -> PlanState:
    A: Any = state_behind(graph)
    if A.is_on_device:
        given = from_dlpack(A.matrix.data.array).to(dtype)
        return A.with_device_values(lambda: normalised(A, given, A.shape[0]))  # type: ignore[no-any-return]
    own = handle_of(A)
    handle = graph if isinstance(graph, Distributed) else own
    values = normalised(handle, stored_values(own, A.nnz, dtype), A.shape[0])
    return state_behind(graph).with_values(shared_array(values))


TRANSFORMS["normalised"] = normalised_graph
