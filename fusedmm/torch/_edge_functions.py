"""`aggregate` and `edgewise` on tensors, which trace a function and apply its edge program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedmm._api.edge_functions import Operand, row_reduction, unmarked
from fusedmm._api.plan import Plan
from fusedmm._backends.lookup import backend_for
from fusedmm._core.dtypes import FLOAT32
from fusedmm._core.pattern import AOp
from fusedmm._core.schedule import Schedule, as_schedule
from fusedmm._ir.call import traced
from fusedmm._ir.expression import COLUMN, SHARED
from fusedmm._ir.products import Reuse
from fusedmm._ops.edge_function import EdgeFunction
from fusedmm._ops.operation import Policy
from fusedmm._planning.state import PlanState

from . import _compat, _edge_capture, _plain
from ._arrays import on_gpu, threads
from ._edge_programs import program_of
from ._functions import filled
from ._handles import Distributed, matrix_of, state_behind
from ._matrices import as_matrix
from ._operators import apply
from ._tracers import TensorTracer


def _traced_and_applied(
    function: EdgeFunction, A: object, state: PlanState, operands: Sequence[object]
) -> Tensor:
    """Trace the function and apply its program. `A` is the matrix as the caller gave it."""
    fn, marked, how = function.fn, list(zip(function.sides, operands, strict=True)), function.how
    if _plain.is_needed():
        with _plain.constants():
            trace, roots = traced(state, fn, marked, how, _plain.ShapeReader().dense, TensorTracer)
    else:
        backend = backend_for([A, *operands], threads(), Policy.TORCH)
        with backend.working():
            trace, roots = traced(state, fn, marked, how, backend.dense, TensorTracer)
            if backend.device.gpu is not None and not any(
                isinstance(each, Tensor) and on_gpu(each) for each in trace.given.values()
            ):  # the tensors say where a program runs, so it gets an empty one on the GPU
                array = backend.empty((0,), FLOAT32)
                trace.operand(backend.handed(array), array, SHARED)
    reuse = Reuse.of(state.shape, state.nnz)
    op, tensors = program_of(roots, how, trace.given, trace.arrays, reuse, function.schedule)
    return apply(op, state, state.nnz if how == "edges" else state.shape[0], *tensors)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graph(
    A: Any,
    fn: Callable[..., Any],
    operands: Sequence[object],
    how: str,
    schedule: Schedule | None,
    empty: float,
) -> Tensor:
    """Run a call where Dynamo does not look."""
    function, bare = unmarked(fn, operands, how, schedule)
    matrix = as_matrix(A)[0]
    if isinstance(A, Plan) and torch.compiler.is_compiling() and not _plain.is_needed():
        marked = list(zip(function.sides, bare, strict=True))  # torch.export's tensors are fake
        return filled(
            _edge_capture.applied_by_shapes(matrix, fn, marked, how, schedule), matrix, empty
        )
    state = state_behind(matrix.handle)
    if not isinstance(A, Distributed):
        return filled(_traced_and_applied(function, A, state, bare), matrix, empty)
    pairs = enumerate(zip(function.sides, bare, strict=True))
    extended = [A.extended(a, f"operand {k}") if side == COLUMN else a for k, (side, a) in pairs]
    with A.own_draws():
        return A.noted(filled(_traced_and_applied(function, A, state, extended), matrix, empty))


def _subgraph(
    A: Plan, fn: Callable[..., Any], operands: Sequence[object], how: str, schedule: Schedule | None
) -> Tensor:
    marked = [(x.side, x.given) if isinstance(x, Operand) else (SHARED, x) for x in operands]
    return _edge_capture.recorded(matrix_of(A), fn, marked, how, as_schedule(schedule))


def _in_place_of(subgraph: Callable[..., Any]) -> Callable[..., Any]:
    """Return what runs for `_subgraph`, which is still itself if Dynamo could not record it."""
    if isinstance(subgraph, torch.fx.GraphModule):
        return _edge_capture.replaying(subgraph)
    return functools.partial(_outside_graph, empty=0.0)


def _run(
    A: Any,
    fn: Callable[..., Any],
    operands: Sequence[object],
    how: str,
    schedule: Schedule | None,
    empty: float = 0.0,
) -> Tensor:
    result: Tensor
    if torch.compiler.is_dynamo_compiling() and _can_be_recorded(A, operands):
        result = _compat.wrap_subgraph(_in_place_of, _subgraph, A, fn, operands, how, schedule)
        return filled(result, matrix_of(A), empty)
    result = _outside_graph(A, fn, operands, how, schedule, empty)
    return result


def _can_be_recorded(A: object, operands: Sequence[object]) -> bool:
    arrays = [isinstance(x.given, Tensor | np.ndarray) for x in operands if isinstance(x, Operand)]
    is_supported = _compat.wrap_subgraph is not None and not _plain.is_needed()
    return is_supported and isinstance(A, Plan) and all(arrays)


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


def edgewise(
    A: Any, fn: Callable[..., Any], *operands: Any, schedule: Schedule | None = None
) -> Tensor:
    """`fusedmm.edgewise`, differentiable in every floating tensor that `fn` is given or holds."""
    return _run(A, fn, operands, "edges", schedule)
