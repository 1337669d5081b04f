"""How a plan reaches an operator, which takes only tensors and numbers.

A handle is a tensor that names a graph and keeps it alive. To torch.compile it is an input like any
other, so one compiled model serves every plan. Operators also derive graphs, such as the transpose,
from handles; each is made on first use and kept with the graph that it comes from.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedmm._api import plan as plans
from fusedmm._ops.operation import Operation
from fusedmm._planning.state import PlanState, state_named

from ._plain import is_eager, is_transforming


class Distributed:
    """One rank's rows of a graph, as the layers below `fusedmm.distributed` see them."""

    is_in_use = False  # until this process has one, no call needs to look for it
    vertices: Tensor
    vertex_count: int
    state: PlanState  # its columns are the rank's own vertices, and then the remote ones
    has_values: bool  # on any rank, other than ones

    def apply(self, op: Operation, length: int, operands: Sequence[Any]) -> Tensor:
        raise NotImplementedError

    def derived(self, transform: str, dtype: torch.dtype) -> "Distributed":
        raise NotImplementedError

    def extended(self, own: Any, name: str, dim: int = 0) -> Tensor:
        """Fetch the remote rows, and return a row for each of the state's columns."""
        raise NotImplementedError

    def returned(self, extended: Tensor) -> Tensor:
        """Add the remote rows to their owners'. This is the transpose of `extended`."""
        raise NotImplementedError

    def check_model_of(self, layer: Any) -> None:
        """Refuse a layer's call from a model whose norms would see only this rank."""
        raise NotImplementedError

    def own_draws(self) -> Any:
        """Return a context in which this rank's random numbers differ from the others'."""
        raise NotImplementedError

    def run_layer(self, layer: Any, forward: Any, arguments: Any, options: Any) -> Any:
        """Call ``forward(layer, ...)`` for a message-passing layer that was given this graph."""
        raise NotImplementedError

    def run_model(self, forward: Any, arguments: Any, options: Any) -> Any:
        """Call the `forward` of a module that holds layers, and was given this graph."""
        raise NotImplementedError

    def noted(self, result: Tensor) -> Tensor:
        """Return the result of an operation, which has a row for each own vertex or edge."""
        raise NotImplementedError

    def summed(self, own: Tensor) -> Tensor:
        """Return the sum over all ranks, with a gradient."""
        raise NotImplementedError

    def highest(self, number: float) -> float:
        """Return the maximum over all ranks."""
        raise NotImplementedError


Handle = Tensor | PlanState | Distributed  # the state itself, wherever no operator stands between
Transform = Callable[[PlanState, torch.dtype], PlanState]

TRANSFORMS: dict[str, Transform] = {}


class Matrix(NamedTuple):
    """A handle, with the sizes that tracing cannot read from it."""

    handle: Any  # where no operator will run, the state itself
    rows: int
    columns: int
    edges: int


def matrix_of(plan: plans.Plan) -> Matrix:
    is_direct = is_eager(()) or is_transforming()
    handle = plans.state_of(plan) if is_direct else torch.from_numpy(plans.handle_of(plan))
    return Matrix(handle, plan.shape[0], plan.shape[1], plan.nnz)


def state_behind(handle: Handle) -> PlanState:
    if isinstance(handle, Distributed):
        return handle.state
    return handle if isinstance(handle, PlanState) else state_named(int(handle.item()))


def handle_of(graph: PlanState) -> Tensor:
    return torch.from_numpy(graph.new_handle())


def as_handle(handle: Handle) -> Tensor:
    return handle if isinstance(handle, Tensor) else handle_of(state_behind(handle))


def derived(handle: Handle, transform: str, dtype: torch.dtype = torch.float32) -> Handle:
    """Return the handle of a transformed graph. `dtype` is for any values that it computes."""
    if isinstance(handle, Distributed):
        return handle.derived(transform, dtype)
    if not isinstance(handle, PlanState):
        return derive(handle, transform, dtype)  # type: ignore[no-any-return]
    if transform == "transposed":
        return handle.transposed()
    return handle.kept((transform, dtype), lambda: TRANSFORMS[transform](handle, dtype))


@torch.library.custom_op("fusedmm::derive", mutates_args=())
def derive(handle: Tensor, transform: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return as_handle(derived(state_behind(handle), transform, dtype))


@derive.register_fake
def _(handle: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(handle)


@torch.library.custom_op("fusedmm::stored_values", mutates_args=())
def stored_values(handle: Tensor, edges: int, dtype: torch.dtype) -> Tensor:
    return torch.tensor(state_behind(handle).data, dtype=dtype)


@stored_values.register_fake
def _(handle: Tensor, edges: int, dtype: torch.dtype) -> Tensor:
    return handle.new_empty(edges, dtype=dtype)


def _over_row_lengths(graph: Any, dtype: torch.dtype, is_weighted: bool) -> PlanState:
    real = np.dtype("f8" if dtype == torch.float64 else "f4")
    if graph.is_on_device:
        return graph.over_row_lengths(is_weighted, real)  # type: ignore[no-any-return]
    lengths = np.diff(graph.indptr)[graph.coordinates()[0]]
    return graph.with_values(((graph.data if is_weighted else 1.0) / lengths).astype(real))  # type: ignore[no-any-return]


# A mean is a sum over one of these.
TRANSFORMS["values over row lengths"] = lambda g, dtype: _over_row_lengths(g, dtype, True)
TRANSFORMS["ones over row lengths"] = lambda g, dtype: _over_row_lengths(g, dtype, False)
