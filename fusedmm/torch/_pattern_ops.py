"""The operators behind fusedmm. A pattern travels as its members' names, joined by spaces."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedmm._backends.cpu.gradients import pattern_gradients
from fusedmm._backends.cpu.launch import launch
from fusedmm._core.dense import as_features, check_same_width
from fusedmm._core.pattern import NAMED_PATTERNS, Pattern
from fusedmm._kernels import driver
from fusedmm._ops.stages import any_pattern_gradients

from ._arrays import (
    array,
    fake_gradients,
    in_their_places,
    refuse_second_derivative,
    tensor,
    threads,
)
from ._handles import state_behind
from ._product_ops import weights_for


@functools.cache
def _parse(stages: str) -> Pattern:
    return Pattern(*stages.split())


@torch.library.custom_op("fusedmm::fusedmm", mutates_args=())
def fusedmm(
    handle: Tensor, X: Tensor | None, Y: Tensor, values: Tensor | None, weighted: bool,
    stages: str, rows: int,
) -> Tensor:  # fmt: skip
    A, pattern = state_behind(handle), _parse(stages)
    x = y = as_features(array(Y), "Y", A, 1, (2,))
    if X is not None or pattern.reads_x:
        x = as_features(array(X), "X", A, 0, (2,))
        check_same_width(x, y)
    out = driver.empty((A.shape[0], y.shape[1]), y.dtype)
    launch("ROWS", A, pattern, x, y, weights_for(A, weighted, values), 1, y.dtype, out, threads())
    return tensor(out)


@fusedmm.register_fake
def _(
    handle: Tensor, X: Any, Y: Tensor, values: Any, weighted: bool, stages: str, rows: int
) -> Tensor:
    return Y.new_empty(rows, *Y.shape[1:])


@torch.library.custom_op("fusedmm::fusedmm_backward", mutates_args=())
def fusedmm_backward(
    handle: Tensor, G: Tensor, X: Tensor | None, Y: Tensor, values: Tensor | None, weighted: bool,
    stages: str, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    graph, pattern = state_behind(handle), _parse(stages)
    weights = weights_for(graph, weighted, values)
    if X is None or pattern not in NAMED_PATTERNS.values():
        operands = array(X), array(Y), weights
        arrays = any_pattern_gradients(graph, pattern, array(G), operands, wanted, threads())
        dtypes = [
            t.dtype
            for t, wants in zip((X, Y, values), wanted, strict=True)
            if wants and t is not None
        ]
        return [tensor(found).to(dtype) for found, dtype in zip(arrays, dtypes, strict=True)]
    wants_x, wants_y, wants_values = wanted
    parts = pattern_gradients(
        graph, pattern, array(G), array(X), array(Y), weights,
        wants_x, wants_y, wants_values, threads(),
    )  # fmt: skip
    found = [
        tensor(first) if second is None else tensor(first).add_(tensor(second))
        for first, second in (parts[0:2], parts[2:4])
        if first is not None
    ]
    if values is not None and parts.values is not None:
        found.append(tensor(parts.values).to(values.dtype))
    return found


@fusedmm_backward.register_fake
def _(
    handle: Tensor, G: Tensor, X: Tensor | None, Y: Tensor, values: Tensor | None, weighted: bool,
    stages: str, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    return fake_gradients((X, Y, values), wanted)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.handle, X, Y, values, ctx.weighted, ctx.stages, _ = inputs
    ctx.save_for_backward(X, Y, values)


def _backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[1:4])
    found = fusedmm_backward(ctx.handle, G, *ctx.saved_tensors, ctx.weighted, ctx.stages, wanted)
    return None, *in_their_places(found, wanted), None, None, None


fusedmm.register_autograd(_backward, setup_context=_keep)
refuse_second_derivative(fusedmm_backward, "fusedmm")
