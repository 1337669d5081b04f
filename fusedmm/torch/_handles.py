"""How a plan reaches an operator, which takes only tensors and numbers.

A handle is a tensor that names a graph and keeps it alive. To torch.compile it is an input like any
other, so one compiled model serves every plan. Operators also derive graphs, such as the transpose,
from handles; each is made on first use and kept with the graph that it comes from.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedmm._api import plan as plans
from fusedmm._core.aliases import Array
from fusedmm._planning.state import PlanState, state_named

from ._plain import is_transforming

Handle = Tensor | PlanState  # the state itself, wherever no operator stands between
Recipe = Callable[[PlanState, torch.dtype], PlanState]

RECIPES: dict[str, Recipe] = {}


class Matrix(NamedTuple):
    """A handle, with the sizes that tracing cannot read from it."""

    handle: Any  # where the plain form will run, the state itself
    rows: int
    columns: int
    edges: int


def matrix_of(plan: plans.Plan) -> Matrix:
    handle = plans.state_of(plan) if is_transforming() else torch.from_numpy(plans.handle_of(plan))
    return Matrix(handle, plan.shape[0], plan.shape[1], plan.nnz)


def state_behind(handle: Handle) -> PlanState:
    return handle if isinstance(handle, PlanState) else state_named(int(handle.item()))


def handle_of(graph: PlanState) -> Tensor:
    return torch.from_numpy(graph.new_handle())


def as_handle(handle: Handle) -> Tensor:
    return handle_of(handle) if isinstance(handle, PlanState) else handle


def derived(handle: Handle, recipe: str, dtype: torch.dtype = torch.float32) -> Handle:
    """`dtype` is for the values, where the recipe computes any."""
    if not isinstance(handle, PlanState):
        return derive(handle, recipe, dtype)  # type: ignore[no-any-return]
    if recipe == "transposed":
        return handle.transposed()
    return handle.kept((recipe, dtype), lambda: RECIPES[recipe](handle, dtype))


@torch.library.custom_op("fusedmm::derive", mutates_args=())
def derive(handle: Tensor, recipe: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return as_handle(derived(state_behind(handle), recipe, dtype))


@derive.register_fake
def _(handle: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(handle)


@torch.library.custom_op("fusedmm::stored_values", mutates_args=())
def stored_values(handle: Tensor, edges: int, dtype: torch.dtype) -> Tensor:
    return torch.tensor(state_behind(handle).data, dtype=dtype)


@stored_values.register_fake
def _(handle: Tensor, edges: int, dtype: torch.dtype) -> Tensor:
    return handle.new_empty(edges, dtype=dtype)


def _over_row_lengths(graph: PlanState, values: Array | float, dtype: torch.dtype) -> PlanState:
    lengths = np.diff(graph.indptr)[graph.coordinates()[0]]
    return graph.with_values((values / lengths).astype("f8" if dtype == torch.float64 else "f4"))


# A mean is a sum over one of these.
RECIPES["values over row lengths"] = lambda g, dtype: _over_row_lengths(g, g.data, dtype)
RECIPES["ones over row lengths"] = lambda g, dtype: _over_row_lengths(g, 1.0, dtype)
