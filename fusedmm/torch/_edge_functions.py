"""aggregate and edgewise on tensors. They trace at each call, so torch.compile leaves them out."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedmm._api.edge_functions import row_reduction, unmarked
from fusedmm._backends.backend import Backend
from fusedmm._backends.lookup import backend_for
from fusedmm._core.devices import DeviceArray
from fusedmm._core.pattern import AOp
from fusedmm._core.schedule import Schedule
from fusedmm._ir.expression import COLUMN, Node
from fusedmm._ir.gradients import differentiable_leaves
from fusedmm._ir.request import Request
from fusedmm._ir.tracing import CONSTANT_IN_FN
from fusedmm._ops.edge_function import EdgeFunction
from fusedmm._ops.operation import Job, Policy
from fusedmm._planning.state import PlanState

from . import _plain
from ._arrays import threads, wants_gradient
from ._functions import filled
from ._handles import Distributed, state_behind
from ._matrices import as_matrix
from ._stand_ins import TensorStandIn


def _plain_form(ctx: Any, like: Tensor) -> _plain.Function:
    """Of the forward pass that left this context, as a function of its tensors."""
    request, nodes, edges = ctx.request, ctx.leaves, _plain.edges_of(ctx.job.given[0], like.device)
    arrays = {
        n: a.array.get() if isinstance(a, DeviceArray) else a for n, a in ctx.constants.items()
    }
    constants = {leaf: _plain.as_tensor(array) for leaf, array in arrays.items()}
    return lambda *t: _plain.on_leaves(request, constants | dict(zip(nodes, t, strict=True)), edges)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, job: Job, request: Request, leaves: list[Node], *tensors: Tensor
    ) -> Any:
        assert job.call is not None
        arrays, out = job.call.arrays, backend.empty(job.shape, job.element)
        kept, result = backend.run_forward(job, request, arrays, out), backend.handed(out)
        # Tensors go through PyTorch, which frees them, and notices changes in place.
        ctx.save_for_backward(
            *tensors, *(result if a is out else backend.handed(a) for a in kept.values())
        )
        ctx.job, ctx.request = dataclasses.replace(job, operands=(), call=None), request
        ctx.leaves, ctx.read, ctx.kept = leaves, set(arrays), list(kept)
        if request.takes_notes:  # PyTorch cannot notice a change to these, so they are copied
            ctx.constants = {n: a.astype(a.dtype) for n, a in arrays.items() if n not in leaves}
        return result

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
        if _plain.is_needed(G):
            tensors, wanted = ctx.saved_tensors[: len(ctx.leaves)], ctx.needs_input_grad[4:]
            found = _plain.gradients(_plain_form(ctx, G), G, tensors, wanted)
            return None, None, None, None, *found
        return None, None, None, None, *_Backward.apply(ctx, G, *ctx.saved_tensors)  # type: ignore[no-untyped-call]


class _Backward(torch.autograd.Function):
    """A function of its own, so that it can be differentiated in its turn."""

    @staticmethod
    def forward(ctx: Any, first: Any, G: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        leaves, needed = dict(zip(first.leaves, saved, strict=False)), first.needs_input_grad[4:]
        wanted = frozenset(leaf for leaf, wants in zip(leaves, needed, strict=True) if wants)
        ctx.first, ctx.wanted = first, needed
        ctx.save_for_backward(G, *saved)
        backend = backend_for([G], threads(), Policy.TORCH)

        def view(tensor: Tensor) -> Any:  # a tensor that the function holds may be on the host
            return backend.dense(tensor.detach(), CONSTANT_IN_FN)

        with backend.working():
            arrays = first.constants | {n: view(t) for n, t in leaves.items() if n in first.read}
            kept = dict(zip(first.kept, map(view, saved[len(leaves) :]), strict=True))
            found = backend.run_backward(first.job, first.request, arrays, kept, view(G), wanted)
        return tuple(
            None if leaf not in wanted
            else backend.handed(found[leaf]).to(given.dtype) if leaf in found
            else torch.zeros_like(given)
            for leaf, given in leaves.items()
        )  # fmt: skip

    @staticmethod
    def backward(ctx: Any, *outer: Tensor | None) -> tuple[Tensor | None, ...]:
        """What the forward pass kept gets no gradient, since the plain form computes it again."""
        (G, *saved), count = ctx.saved_tensors, len(ctx.wanted)
        seeds = [each for each, wants in zip(outer, ctx.wanted, strict=True) if wants]
        function, needed = _plain_form(ctx.first, G), ctx.needs_input_grad[1 : count + 2]
        found = _plain.second_gradients(function, G, saved[:count], ctx.wanted, seeds, needed)
        return None, *found, *(None,) * (len(saved) - count)


def run(op: EdgeFunction, state: PlanState, operands: Sequence[object], A: Any = None) -> Tensor:
    """`A` is the matrix as it was given, which may be on a GPU."""
    backend = backend_for([A, *operands], threads(), Policy.TORCH)
    with backend.working():
        job = op.bind(backend, state, operands)
        assert job.call is not None
        tensors = {leaf: t for leaf, t in job.call.trace.given.items() if isinstance(t, Tensor)}
        for leaf in job.call.arrays.keys() - differentiable_leaves(job.call.roots):
            if leaf in tensors:  # one that is only compared gets None, as in PyTorch
                tensors[leaf] = tensors[leaf].detach()
        request = job.call.request(job.element, wants_gradient(*tensors.values()))
        # In a list, autograd does not see the tensors; it gets them one by one.
        result: Tensor = _Forward.apply(backend, job, request, list(tensors), *tensors.values())  # type: ignore[no-untyped-call]
    return result


def _run(
    A: Any, fn: Callable[..., Any], operands: Sequence[object], how: str, schedule: Schedule | None,
    empty: float = 0.0,
) -> Tensor:  # fmt: skip
    op, bare = unmarked(fn, operands, how, schedule)
    op.stand_in, matrix = TensorStandIn, as_matrix(A)[0]
    state = state_behind(matrix.handle)

    def result_of(bare: Sequence[object]) -> Tensor:
        result = _plain.apply(op, state, bare) if _plain.is_needed() else run(op, state, bare, A)
        return filled(result, matrix, empty)

    if not isinstance(A, Distributed):
        return result_of(bare)
    pairs = enumerate(zip(op.sides, bare, strict=True))
    extended = [A.extended(a, f"operand {k}") if side == COLUMN else a for k, (side, a) in pairs]
    with A.own_draws():
        return A.noted(result_of(extended))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def aggregate(
    A: Any,
    fn: Callable[..., Any],
    *operands: Any,
    reduce: str | AOp = "sum",
    empty: float = 0.0,
    schedule: Schedule | None = None,
) -> Tensor:
    """`fusedmm.aggregate`, differentiable in every floating tensor that `fn` is given or holds.

    `fn` may use NumPy's functions, and PyTorch's functions and small modules. Under ``"max"`` and
    ``"min"``, the first stored edge wins a tie and takes the whole gradient. The backward pass of
    ``"softmax"`` reads the result, so don't change that in place.

    Examples
    --------
    >>> import numpy as np, torch, fusedmm as fm, fusedmm.torch as ft
    >>> P = ft.from_edge_index(torch.tensor([[0, 1], [2, 2]]))
    >>> X = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    >>> ft.aggregate(P, lambda x, y: np.square(x - y), fm.rows(X), fm.cols(X)).sum().backward()
    >>> X.grad
    tensor([-6., -4., 10.])
    """
    return _run(A, fn, operands, row_reduction(reduce), schedule, empty)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def edgewise(
    A: Any, fn: Callable[..., Any], *operands: Any, schedule: Schedule | None = None
) -> Tensor:
    """`fusedmm.edgewise`, differentiable in every floating tensor that `fn` is given or holds."""
    return _run(A, fn, operands, "edges", schedule)
