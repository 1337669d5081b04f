"""The functions on CUDA tensors. All are edge functions there, whose gradients are generated.

CuPy is imported at the first call.
"""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedmm._backends.cpu.codegen.requests import Arrays, Request
from fusedmm._backends.cpu.launch import Score
from fusedmm._core.devices import DeviceArray
from fusedmm._core.pattern import SPMM_PATTERNS, Pattern
from fusedmm._ir.expression import Node
from fusedmm._ir.tracing import CONSTANT_IN_FN
from fusedmm._planning.state import PlanState

from ._arrays import wants_gradient
from ._autograd import Traced, differentiable
from ._handles import state_behind

_eager: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] = torch.compiler.disable


@functools.cache
def _cuda(name: str) -> Any:
    return importlib.import_module(f"fusedmm._backends.cuda.{name}")


class _OnGpu:
    def __init__(self, run: Any) -> None:
        self.run = run

    def forward(self, request: Request, arrays: Arrays) -> tuple[Tensor, dict[Node, Tensor]]:
        out = self.run.caller.empty(request.shape_on(self.run.A), request.element)
        kept = self.run.forward(request, arrays, out)
        return out.owner, {node: array.owner for node, array in kept.items()}

    def backward(
        self, request: Request, constants: Arrays, leaves: dict[Node, Tensor],
        kept: dict[Node, Tensor], G: Tensor, wanted: frozenset[Node],
    ) -> dict[Node, Tensor]:  # fmt: skip
        caller = self.run.caller
        with caller.working():
            # A number, or a tensor that the function holds, may be on the host.
            arrays = {n: caller.any_dense(t.detach(), CONSTANT_IN_FN) for n, t in leaves.items()}
            saved = {node: caller.view(tensor) for node, tensor in kept.items()}
            found = self.run.backward(request, constants | arrays, saved, caller.view(G), wanted)
        return {leaf: array.owner for leaf, array in found.items()}


class _Call:
    def __init__(self, graph: PlanState, caller: Any) -> None:
        self.caller, self.planner = caller, graph
        self.A = _cuda("matrices").copy_of(caller, graph)

    def run(self, A: Any, traced: Traced, is_product: bool = False) -> Tensor:
        run = _cuda("execution").Run(
            self.caller, A, self.planner, traced.request.element, is_product
        )
        return differentiable(_OnGpu(run), traced)

    def builtin(self, job: Any, features: Any = None) -> Tensor:
        """The result has the dtype of `features`, whatever that of the edges' values."""
        if features is not None:
            job = dataclasses.replace(job, element=features.dtype)
        owners = (a.owner for _, a in job.operands if isinstance(a, DeviceArray))
        request, arrays = job.traced(wants_gradient(*(t for t in owners if isinstance(t, Tensor))))
        on_gpu = {leaf: a.owner for leaf, a in arrays.items() if isinstance(a, DeviceArray)}
        tensors = {leaf: owner for leaf, owner in on_gpu.items() if isinstance(owner, Tensor)}
        return self.run(job.A, Traced(request, arrays, tensors), job.is_product)


@contextlib.contextmanager
def _calling(handle: Tensor, *tensors: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """The call, then a view of each tensor."""
    caller = _cuda("device").Caller([each for each in tensors if each is not None])
    with caller.working():
        yield (
            _Call(state_behind(handle), caller),
            *(None if t is None else caller.view(t) for t in tensors),
        )


def edge_function(graph: PlanState, on_gpu: list[Any], trace: Callable[..., Traced]) -> Tensor:
    caller = _cuda("device").Caller(on_gpu)
    with caller.working():
        call = _Call(graph, caller)
        return call.run(call.A, trace(call.A, caller.any_dense))


@_eager
def spmm(handle: Tensor, X: Tensor, values: Tensor | None, weighted: bool, reduce: str) -> Tensor:
    with _calling(handle, X, values) as (call, x, weights):
        job = _cuda("builtins").spmm(call.A, x, SPMM_PATTERNS[reduce], weighted, weights)
        result: Tensor = call.builtin(job, x)
        return result


@_eager
def edge_dot(handle: Tensor, X: Tensor, Y: Tensor, edges: int) -> Tensor:
    with _calling(handle, X, Y) as (call, x, y):
        result: Tensor = call.builtin(_cuda("builtins").edge_dot(call.A, x, y))
        return result


@_eager
def fusedmm(
    handle: Tensor, X: Tensor | None, Y: Tensor, values: Tensor | None, weighted: bool,
    pattern: Pattern,
) -> Tensor:  # fmt: skip
    with _calling(handle, X, Y, values) as (call, x, y, weights):
        job = _cuda("builtins").fusedmm(call.A, x, y, pattern, weighted, weights)
        result: Tensor = call.builtin(job, y)
        return result


@_eager
def edge_softmax(handle: Tensor, scores: Tensor) -> Tensor:
    with _calling(handle, scores) as (call, given):

        def run(job: Any, passes_gradient: bool) -> Any:
            with torch.set_grad_enabled(passes_gradient and torch.is_grad_enabled()):
                return call.caller.view(call.builtin(job))

        result: Tensor = call.builtin(_cuda("builtins").edge_softmax(call.A, given, run))
        return result


@_eager
def attention(
    handle: Tensor, Q: Tensor, K: Tensor, V: Tensor, att: Tensor | None, bias: Tensor | None,
    additive: bool, constant: float | None, dropout: float,
) -> Tensor:  # fmt: skip
    score = (
        Score.LEAKY_DOT if att is not None else Score.LEAKY_SUM if additive else Score.SCALED_DOT
    )
    kept, gain = None, 1 / (1 - dropout) if dropout < 1 else 0.0
    if dropout:
        shape = state_behind(handle).nnz, *V.shape[1:-1]
        kept = V.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout)
    with _calling(handle, Q, K, V, att, bias, kept) as (call, *operands, mask):
        job = _cuda("builtins").attention(call.A, score, *operands, constant, mask, gain)
        result: Tensor = call.builtin(job, operands[2])
        return result
