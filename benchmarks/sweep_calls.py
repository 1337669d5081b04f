"""Each public function through each interface, with the call that a user would otherwise write.

That is SciPy's where it has one, and otherwise PyTorch's. PyTorch's kernels take only CSR, so its
time includes SciPy's conversion where ours includes one too.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import fusedmm as fm
import fusedmm.torch as ft

Call = Callable[[], Any]
PRODUCTS = ("spmv", "spmm", "spgemm")


class Operands(NamedTuple):
    A: Any
    X: Any  # has a row for each of A's rows
    Y: Any  # and for each of its columns


def product_calls(function: str, interface: str, operands: Operands) -> tuple[Call, Call]:
    """Return our call and SciPy's."""
    A, X, Y = operands
    if function == "spgemm":
        Y = A if A.shape[0] == A.shape[1] else A.T.asformat(A.format)
    if interface == "matrix":
        return functools.partial(getattr(fm, function), A, Y), lambda: A @ Y
    M = fm.accelerate(A) if interface == "accelerate" else fm.plan(A)
    if interface == "P.T":
        ours, theirs = M.T, A.T
        return lambda: ours @ X, lambda: theirs @ X
    if interface == "X @ P":
        left = np.array(X.T, order="C" if X.flags.c_contiguous else "F")
        return lambda: left @ M, lambda: left @ A
    return lambda: M @ Y, lambda: A @ Y


def _tensor(A: Any) -> torch.Tensor:
    A = A.tocsr()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that sparse tensors are in beta
        arrays = map(torch.from_numpy, (A.indptr, A.indices, A.data))
        return torch.sparse_csr_tensor(*arrays, A.shape, check_invariants=False)


def _with_values(A: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    places = A.crow_indices(), A.col_indices()
    return torch.sparse_csr_tensor(*places, values, A.shape, check_invariants=False)


def _dots(A: torch.Tensor, X: torch.Tensor, Y: torch.Tensor) -> torch.Tensor:
    return torch.sparse.sampled_addmm(A, X, Y.T, beta=0).values()


def _softmax(A: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    starts = A.crow_indices()
    reduced = functools.partial(torch.segment_reduce, offsets=starts, unsafe=True)
    spread = functools.partial(torch.repeat_interleave, repeats=starts.diff())
    powers = (scores - spread(reduced(scores, "max"))).exp_()
    return powers.div_(spread(reduced(powers, "sum")))


def _differences(A: torch.Tensor, X: torch.Tensor, Y: torch.Tensor) -> torch.Tensor:
    own = X.repeat_interleave(A.crow_indices().diff(), 0)
    return Y.index_select(0, A.col_indices()).sub_(own)


def _summed(A: torch.Tensor, messages: torch.Tensor) -> torch.Tensor:
    return torch.segment_reduce(messages, "sum", offsets=A.crow_indices(), unsafe=True)


def _distance(x: Any, y: Any) -> Any:
    return abs(y - x).sum(-1)


def _gap(x: Any, y: Any) -> Any:
    return abs(y - x)


def _edge_function(library: Any, name: str, fn: Any, A: Any, X: Any, Y: Any) -> Any:
    return getattr(library, name)(A, fn, fm.rows(X), fm.cols(Y))


# Ours takes the library, A, X, Y and a score for each edge. PyTorch's takes the last four.
OTHERS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "spmm": (lambda f, A, X, Y, s: f.spmm(A, Y), lambda A, X, Y, s: A @ Y),
    "spmm mean": (
        lambda f, A, X, Y, s: f.spmm(A, Y, reduce="mean"),
        lambda A, X, Y, s: torch.sparse.mm(A, Y, "mean"),
    ),
    "spmm max": (
        lambda f, A, X, Y, s: f.spmm(A, Y, reduce="max"),
        lambda A, X, Y, s: torch.sparse.mm(A, Y, "amax"),
    ),
    "edge_dot": (lambda f, A, X, Y, s: f.edge_dot(A, X, Y), lambda A, X, Y, s: _dots(A, X, Y)),
    "sddmm": (
        lambda f, A, X, Y, s: f.sddmm(A, X, Y).data,
        lambda A, X, Y, s: _dots(A, X, Y).mul_(A.values()),
    ),
    "fusedmm": (
        lambda f, A, X, Y, s: f.fusedmm(A, X, Y, "sigmoid"),
        lambda A, X, Y, s: _with_values(A, _dots(A, X, Y).sigmoid_().mul_(A.values())) @ Y,
    ),
    "edge_softmax": (lambda f, A, X, Y, s: f.edge_softmax(A, s), lambda A, X, Y, s: _softmax(A, s)),
    "attention": (
        lambda f, A, X, Y, s: f.attention(A, X, Y, Y, scale=1.0),
        lambda A, X, Y, s: _with_values(A, _softmax(A, _dots(A, X, Y))) @ Y,
    ),
    "aggregate": (
        lambda f, A, X, Y, s: _edge_function(f, "aggregate", _gap, A, X, Y),
        lambda A, X, Y, s: _summed(A, _differences(A, X, Y).abs_()),
    ),
    "edgewise": (
        lambda f, A, X, Y, s: _edge_function(f, "edgewise", _distance, A, X, Y),
        lambda A, X, Y, s: _differences(A, X, Y).abs_().sum(-1),
    ),
}
PER_EDGE = ("edge_dot", "sddmm", "edge_softmax", "edgewise")


def other_calls(function: str, interface: str, operands: Operands) -> tuple[Call, Call]:
    """Return our call and PyTorch's."""
    (ours, theirs), A = OTHERS[function], operands.A
    arrays = *operands[1:], np.ones(A.tocsr().nnz, A.dtype)
    tensors, tensor = [torch.from_numpy(array) for array in arrays], _tensor(A)
    if interface == "matrix" and A.format != "csr":
        return lambda: ours(fm, A, *arrays), lambda: theirs(_tensor(A), *tensors)
    M = A if interface == "matrix" else fm.plan(A)
    mine = (ft, M, *tensors) if interface == "torch" else (fm, M, *arrays)
    return lambda: ours(*mine), lambda: theirs(tensor, *tensors)
