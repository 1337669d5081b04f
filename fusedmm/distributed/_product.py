"""A sum with constant values, whose local block is multiplied while the remote rows travel."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedmm._core.aliases import Array
from fusedmm._core.sparse import from_coordinates
from fusedmm._ops.products import SpMM
from fusedmm._planning.state import PlanState
from fusedmm.torch._operators import apply

from ._halo import Halo, description


class Blocks(NamedTuple):
    local: PlanState
    remote: PlanState  # with only the rows that read a remote one
    border: Tensor  # those rows


def blocks_of(state: PlanState, values: Array) -> Blocks:
    """Split a rank's matrix into the block that reads its own rows, and the remote block."""
    (count, width), (rows, columns) = state.shape, state.coordinates()
    is_local = columns < count
    border, border_rows = np.unique(rows[~is_local], return_inverse=True)
    local = from_coordinates((count, count), rows[is_local], columns[is_local], values[is_local])
    shape = len(border), width - count
    remote = from_coordinates(shape, border_rows, columns[~is_local] - count, values[~is_local])
    return Blocks(
        PlanState.copy_of(local), PlanState.copy_of(remote), torch.from_numpy(border).long()
    )


def _times(A: PlanState, X: Tensor) -> Tensor:
    return apply(SpMM(), A, A.shape[0], X, None)


def product(
    halo: Halo, blocks: Blocks, is_transposed: bool, X: Tensor, undone: int | None = None
) -> Tensor:
    """Multiply the rank's matrix, or its transpose, by X. `undone` is as for `description`."""
    halo.agree(description(X, undone))
    return _Product.apply(halo, blocks, is_transposed, X)  # type: ignore[no-any-return, no-untyped-call]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, halo: Halo, blocks: Blocks, is_transposed: bool, X: Tensor) -> Tensor:
        ctx.forward_call, X = (halo, blocks, is_transposed, halo.exchanges), X.detach()
        sent_rows, border = halo.sent_rows(X.device), blocks.border.to(X.device)
        if is_transposed:
            wait = halo.start(_times(blocks.remote.transposed(), X.index_select(0, border)), True)
            local = _times(blocks.local.transposed(), X)
            return local.index_add_(0, sent_rows, wait().to(X.device))
        wait = halo.start(X.index_select(0, sent_rows), False)
        local = _times(blocks.local, X)
        return local.index_add_(0, border, _times(blocks.remote, wait().to(X.device)))

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> tuple[None, None, None, Tensor]:
        halo, blocks, is_transposed, number = ctx.forward_call
        return None, None, None, product(halo, blocks, not is_transposed, G, number)
