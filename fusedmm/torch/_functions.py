"""The public functions: they check types, settle the dtype, and call an operator.

torch.compile traces this file, so the shapes are checked in the operators.
"""

from typing import Any

import torch
from torch import Tensor

from fusedmm._core.dense import as_number, check_flag
from fusedmm._core.pattern import AOp, MOp, Pattern, ROp, SOp, VOp, as_pattern, spmm_pattern

from . import _attention_ops, _gpu, _pattern_ops, _product_ops
from ._arrays import FEATURE_DTYPES, dense_tensor, on_gpu, wants_gradient
from ._handles import Matrix
from ._matrices import as_matrix


def _features(**named: object) -> list[Tensor]:
    """In the one dtype that they promote to."""
    tensors = [dense_tensor(given, name) for name, given in named.items()]
    dtype = tensors[0].dtype
    for name, given in zip(named, tensors, strict=True):
        if given.dtype not in FEATURE_DTYPES:
            raise TypeError(
                f"{name} has dtype {given.dtype}; expected float16, bfloat16, float32 or float64"
            )
        dtype = torch.promote_types(dtype, given.dtype)
    return [given.to(dtype) for given in tensors]


def _reals(given: object, name: str) -> Tensor | None:
    """An optional operand that the kernels convert as they read it."""
    if given is None:
        return None
    values = dense_tensor(given, name)
    if values.is_complex() or (values.is_floating_point() and values.dtype not in FEATURE_DTYPES):
        raise TypeError(f"{name} has dtype {values.dtype}; expected real numbers of 16 to 64 bits")
    return values


def _check_together(A: Any, features: object) -> None:
    if isinstance(A, Tensor) and isinstance(features, Tensor):
        on_gpu(A, features)


def _matrix_for(A: Any, features: object) -> Matrix:
    _check_together(A, features)
    return as_matrix(A)[0]


def _weighted_matrix(
    A: Any, features: object, weighted: bool, values: Tensor | None, aop: AOp
) -> tuple[Matrix, Tensor | None]:
    check_flag(weighted, "weighted")
    _check_together(A, features)
    matrix, own_values = as_matrix(A, weighted and values is None, aop is AOp.SUM)
    return matrix, _reals(own_values, "A") if values is None else _reals(values, "values")


def aggregate_cols(
    handle: Tensor, rows: int, X: Tensor, values: Tensor | None, weighted: bool, reduce: str
) -> Tensor:
    result: Tensor
    if on_gpu(X, values):
        result = _gpu.spmm(handle, X, values, weighted, reduce)
    elif reduce in ("max", "min") and wants_gradient(X, values):
        result, _ = _product_ops.spmm_extreme(handle, X, values, weighted, reduce, rows)
    else:
        result = _product_ops.spmm(handle, X, values, weighted, reduce, rows)
    return result


def dot_ends(handle: Tensor, X: Tensor, Y: Tensor, edges: int) -> Tensor:
    is_on_gpu = on_gpu(X, Y)
    result: Tensor = (_gpu.edge_dot if is_on_gpu else _product_ops.edge_dot)(handle, X, Y, edges)
    return result


def spmm(
    A: Any,
    X: Tensor,
    *,
    reduce: str | AOp = "sum",
    weighted: bool = True,
    values: Tensor | None = None,
) -> Tensor:
    """`fusedmm.spmm`, differentiable in `X` and the edge values.

    ``"sum"`` and ``"mean"`` have derivatives of every order. Under ``"max"`` and ``"min"``, the
    first stored edge wins a tie and takes the whole gradient.

    Examples
    --------
    >>> import torch, fusedmm.torch as ft
    >>> P = ft.from_edge_index(torch.tensor([[0, 1], [2, 2]]))
    >>> X = torch.tensor([[1.0], [2.0], [4.0]], requires_grad=True)
    >>> ft.spmm(P, X, reduce="max").sum().backward()
    >>> X.grad.T
    tensor([[0., 1., 0.]])
    """
    aop = spmm_pattern(reduce).aop
    matrix, values = _weighted_matrix(A, X, weighted, values, aop)
    (X,) = _features(X=X)
    return aggregate_cols(matrix.handle, matrix.rows, X, values, bool(weighted), aop.value)


def edge_dot(A: Any, X: Tensor, Y: Tensor) -> Tensor:
    """`fusedmm.edge_dot`, with derivatives of every order in `X` and `Y`."""
    matrix, (X, Y) = _matrix_for(A, X), _features(X=X, Y=Y)
    return dot_ends(matrix.handle, X, Y, matrix.edges)


def fusedmm(
    A: Any,
    X: Tensor | None,
    Y: Tensor,
    pattern: Pattern | str,
    *,
    weighted: bool = True,
    values: Tensor | None = None,
) -> Tensor:
    """`fusedmm.fusedmm`, differentiable in `X`, `Y` and the edge values.

    The named patterns have prebuilt gradients, and so do those that `spmm` runs. That of any other
    is generated and compiled, as for `aggregate`.
    """
    stages = as_pattern(pattern)
    matrix, values = _weighted_matrix(A, Y, weighted, values, stages.aop)
    reads_x = stages.vop is not VOp.COL or stages.rop is ROp.DOT
    if reads_x:
        X, Y = _features(X=X, Y=Y)
    else:
        (Y,) = _features(Y=Y)
        if X is not None and dense_tensor(X, "X").shape != (matrix.rows, *Y.shape[1:]):
            expected = (matrix.rows, *Y.shape[1:])
            raise ValueError(f"X has shape {tuple(X.shape)}; expected {expected} or None")
        X = None
    handle, rows, weighted = matrix.handle, matrix.rows, bool(weighted)
    is_spmm = not reads_x and stages.sop is SOp.IDENTITY and stages.mop is MOp.NONE
    if (
        is_spmm
        and Y.ndim == 2
        and Y.shape[0] == matrix.columns
        and (values is None or values.ndim == 1)
    ):
        return aggregate_cols(handle, rows, Y, values, weighted, stages.aop.value)
    if on_gpu(X, Y, values):
        return _gpu.fusedmm(handle, X, Y, values, weighted, stages)
    names = stages.names
    result: Tensor = _pattern_ops.fusedmm(handle, X, Y, values, weighted, names, rows)
    return result


def edge_softmax(A: Any, scores: Tensor) -> Tensor:
    """`fusedmm.edge_softmax`, differentiable in `scores`."""
    handle, (scores,) = _matrix_for(A, scores).handle, _features(scores=scores)
    result: Tensor = (_gpu if on_gpu(scores) else _attention_ops).edge_softmax(handle, scores)
    return result


def attend(
    handle: Tensor, Q: Tensor, K: Tensor, V: Tensor, att: Tensor | None, bias: Tensor | None,
    additive: bool, constant: float | None, dropout: float,
) -> Tensor:  # fmt: skip
    Q, K, V = _features(Q=Q, K=K, V=V)
    att, bias = _reals(att, "att"), _reals(bias, "bias")
    dropout = as_number(dropout, "dropout")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}; expected a probability from 0 to 1")
    if on_gpu(Q, K, V, att, bias):
        return _gpu.attention(handle, Q, K, V, att, bias, additive, constant, dropout)
    seed = torch.randint(2**62, (), device="cpu") if dropout else None
    result: Tensor = _attention_ops.attention(
        handle, Q, K, V, att, bias, seed, additive, constant, dropout,
        wants_gradient(Q, K, V, att, bias),
    )[0]  # fmt: skip
    return result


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
