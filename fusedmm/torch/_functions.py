"""The public functions: they check types, settle the dtype, and apply an operation.

torch.compile traces this file, so the shapes are checked in the operators.
"""

from typing import Any

import torch
from torch import Tensor

from fusedmm._core.dense import as_number, check_flag
from fusedmm._core.pattern import SPMM_PATTERNS, AOp, Pattern, as_pattern, as_reduction
from fusedmm._ops.attention import Attention
from fusedmm._ops.operation import Operation
from fusedmm._ops.products import EdgeDot, SpMM
from fusedmm._ops.softmax import EdgeSoftmax
from fusedmm._ops.stages import FusedMM

from ._arrays import FEATURE_DTYPES, dense_tensor, on_gpu
from ._handles import Distributed, Handle, Matrix, state_behind
from ._matrices import as_matrix
from ._operators import apply
from ._plain import edges_of, is_transforming


def _call(op: Operation, handle: Handle, length: int, *operands: Any) -> Tensor:
    """Promote the features that are read to one dtype, and apply the operation."""
    dtype, is_read = None, [op.reads(name) for name in op.names]
    for k, (name, given) in enumerate(zip(op.names, operands, strict=True)):
        if k < op.features and is_read[k]:
            if dense_tensor(given, name).dtype not in FEATURE_DTYPES:
                raise TypeError(
                    f"{name} has dtype {given.dtype}; "
                    "expected float16, bfloat16, float32 or float64"
                )
            dtype = given.dtype if dtype is None else torch.promote_types(dtype, given.dtype)
        elif given is not None:
            is_real = (
                dense_tensor(given, name).dtype in FEATURE_DTYPES or not given.is_floating_point()
            )
            if given.is_complex() or not is_real:
                raise TypeError(
                    f"{name} has dtype {given.dtype}; expected real numbers of 16 to 64 bits"
                )
    cast = [
        t.to(dtype) if k < op.features and is_read[k] and t.dtype != dtype else t
        for k, t in enumerate(operands)
    ]
    return apply(op, handle, length, *cast)


def filled(result: Tensor, matrix: Matrix, empty: float) -> Tensor:
    """Return the result with `empty` in the rows that have no edges."""
    if (number := as_number(empty, "empty")) == 0:
        return result
    if is_transforming():  # the number of columns may follow a trace's input
        is_empty = edges_of(state_behind(matrix.handle), result.device).lengths() == 0
    else:
        ones = torch.ones(1, device=result.device).expand(matrix.columns)
        is_empty = apply(SpMM(False), matrix.handle, matrix.rows, ones, None) == 0
    filler = torch.full((), number, dtype=torch.float64).to(result.dtype)
    return torch.where(is_empty.reshape(-1, *[1] * (result.ndim - 1)), filler, result)


def _check_together(A: Any, features: object) -> None:
    if isinstance(A, Tensor) and isinstance(features, Tensor) and A.device != features.device:
        raise ValueError(
            f"the operands are on {A.device} and {features.device}; expected all on one device"
        )


def _matrix_for(A: Any, features: object) -> Matrix:
    _check_together(A, features)
    return as_matrix(A)[0]


def _weighted_matrix(
    A: Any, features: object, weighted: bool, values: Tensor | None, reduce: str
) -> tuple[Matrix, Tensor | None]:
    check_flag(weighted, "weighted")
    _check_together(A, features)
    matrix, own_values = as_matrix(A, weighted and values is None, reduce == "sum")
    return matrix, own_values if values is None else values


def spmm(
    A: Any,
    X: Tensor,
    *,
    reduce: str | AOp = "sum",
    weighted: bool = True,
    values: Tensor | None = None,
    empty: float = 0.0,
) -> Tensor:
    """`fusedmm.spmm`, differentiable in `X` and the edge values.

    Under ``"max"`` and ``"min"``, the first stored edge wins a tie and takes the whole gradient.

    Examples
    --------
    >>> import torch, fusedmm.torch as ft
    >>> P = ft.from_edge_index(torch.tensor([[0, 1], [2, 2]]))
    >>> X = torch.tensor([[1.0], [2.0], [4.0]], requires_grad=True)
    >>> ft.spmm(P, X, reduce="max").sum().backward()
    >>> X.grad.T
    tensor([[0., 1., 0.]])
    """
    name = as_reduction(reduce)
    matrix, values = _weighted_matrix(A, X, weighted, values, name)
    result = _call(SpMM(bool(weighted), name), matrix.handle, matrix.rows, X, values)
    return filled(result, matrix, empty)


def edge_dot(A: Any, X: Tensor, Y: Tensor) -> Tensor:
    """`fusedmm.edge_dot`, differentiable in `X` and `Y`."""
    matrix = _matrix_for(A, X)
    return _call(EdgeDot(), matrix.handle, matrix.edges, X, Y)


def fusedmm(
    A: Any,
    X: Tensor | None,
    Y: Tensor,
    pattern: Pattern | str,
    *,
    weighted: bool = True,
    values: Tensor | None = None,
    empty: float = 0.0,
) -> Tensor:
    """`fusedmm.fusedmm`, differentiable in `X`, `Y` and the edge values.

    The named patterns have prebuilt gradients, and so do those that `spmm` runs. That of any other
    is generated and compiled, as for `aggregate`.
    """
    stages = as_pattern(pattern)
    reduce = stages.aop.value
    matrix, values = _weighted_matrix(A, Y, weighted, values, reduce)
    if X is not None and not stages.reads_x:
        X = dense_tensor(X, "X").detach()
    is_spmm = (
        stages.names == SPMM_PATTERNS[reduce].names
        and dense_tensor(Y, "Y").ndim == 2
        and Y.dtype in FEATURE_DTYPES
        and Y.shape[0] == matrix.columns
        and (X is None or X.shape == (matrix.rows, Y.shape[1]))
        and (values is None or dense_tensor(values, "values").ndim == 1)
    )
    if is_spmm:  # which has more fused derivatives
        result = _call(SpMM(bool(weighted), reduce), matrix.handle, matrix.rows, Y, values)
    else:
        result = _call(FusedMM(bool(weighted), stages), matrix.handle, matrix.rows, X, Y, values)
    return filled(result, matrix, empty)


def edge_softmax(A: Any, scores: Tensor) -> Tensor:
    """`fusedmm.edge_softmax`, differentiable in `scores`."""
    matrix = _matrix_for(A, scores)
    return _call(EdgeSoftmax(), matrix.handle, matrix.edges, scores)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _draw_kept(handle: Handle, V: Tensor, dropout: float) -> Tensor:
    shape = state_behind(handle).nnz, *V.shape[1:-1]
    return torch.rand(shape, device=V.device) >= dropout


def _drawn(handle: Handle, V: Tensor, dropout: float) -> tuple[Tensor | None, Tensor | None]:
    """Return the seed of attention's dropout, or else its mask."""
    if on_gpu(dense_tensor(V, "V")) or is_transforming():
        return None, _draw_kept(handle, V, dropout)
    return torch.randint(2**62, (), device="cpu"), None


def attend(
    handle: Handle,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    att: Tensor | None,
    bias: Tensor | None,
    additive: bool,
    constant: float | None,
    dropout: float,
) -> Tensor:
    dropout = as_number(dropout, "dropout")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}; expected a probability from 0 to 1")
    seed = kept = None
    if dropout and isinstance(handle, Distributed):
        with handle.own_draws():
            seed, kept = _drawn(handle, V, dropout)
    elif dropout:
        seed, kept = _drawn(handle, V, dropout)
    rows = Q.shape[0] if dense_tensor(Q, "Q").ndim else 0
    return _call(
        Attention(additive, constant, dropout), handle, rows, Q, K, V, att, bias, seed, kept
    )


def attention(
    A: Any,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`fusedmm.attention`, differentiable in `Q`, `K`, `V` and `bias`.

    `dropout` is the probability that a softmax weight is set to 0; the others are scaled up to
    match. It applies whenever it isn't 0, and follows `torch.manual_seed`. The backward pass reads
    the result, so don't change that in place.
    """
    factor = None if scale is None else as_number(scale, "scale")
    return attend(_matrix_for(A, V).handle, Q, K, V, None, bias, False, factor, dropout)


def additive_attention(
    A: Any,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    *,
    att: Tensor | None = None,
    negative_slope: float = 0.2,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`fusedmm.additive_attention`, differentiable in `Q`, `K`, `V`, `att` and `bias`.

    `dropout` is as in `attention`. The backward pass reads the result, so don't change that in
    place.
    """
    slope = as_number(negative_slope, "negative_slope")
    return attend(_matrix_for(A, V).handle, Q, K, V, att, bias, True, slope, dropout)
