"""Recognises the many ways to write a gather or a scatter along the first axis."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedmm.torch import _compat

from .calls import Call

# A probe makes the same call on a tensor with one column, so that PyTorch can refuse a bad index.
Probe = Callable[[Tensor, Tensor], object]


@dataclasses.dataclass(frozen=True)
class Gather:
    table: Call
    index: Call  # it has one axis, unless it is expanded to the result's shape
    probe: Probe
    is_expanded: bool = False


@dataclasses.dataclass(frozen=True)
class Scatter:
    table: Call  # which it adds to
    index: Call
    source: Call
    probe: Probe
    reduce: str = "sum"
    include_self: bool = True
    is_expanded: bool = False


_SPELLINGS: dict[Any, Callable[..., Gather | Scatter | None]] = {}
_REDUCTIONS = ("sum", "mean", "amax", "amin")


def _spells(names: str) -> Callable[[Any], Any]:
    def register(reader: Any) -> Any:
        for owner in (_compat.builtins, Tensor):
            _SPELLINGS.update(
                {getattr(owner, n): reader for n in names.split() if hasattr(owner, n)}
            )
        return reader

    return register


def _is_first_axis(tensor: Any, dim: Any) -> bool:
    return isinstance(tensor, Call) and tensor.is_tensor and dim in (0, -tensor.ndim)


def _column(index: Tensor) -> Tensor:
    return torch.zeros(len(index), 1)


@_spells("__getitem__")
def _(input: Any, key: Any) -> Gather | None:
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    is_whole = all(part is ... or part == slice(None) for part in rest)
    return Gather(input, first, _by_brackets) if is_whole else None


def _by_brackets(table: Tensor, index: Tensor) -> Tensor:
    return table[index]


@_spells("index_select")
def _(input: Any, dim: Any, index: Any) -> Gather | None:
    return Gather(input, index, _by_index_select) if _is_first_axis(input, dim) else None


def _by_index_select(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index)


@_spells("gather")
def _(input: Any, dim: Any, index: Any) -> Gather | None:
    return (
        Gather(input, index, _by_gather, is_expanded=True) if _is_first_axis(input, dim) else None
    )


def _by_gather(table: Tensor, index: Tensor) -> Tensor:
    return table.gather(0, index[:, None])


def _embedding(
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Gather | None:
    is_plain = padding_idx is None and max_norm is None and not (scale_grad_by_freq or sparse)
    return Gather(weight, input, _by_index_select) if is_plain else None


_SPELLINGS[F.embedding] = _embedding


@_spells("index_add index_add_")
def _(input: Any, dim: Any, index: Any, source: Any, alpha: Any = 1) -> Scatter | None:
    is_plain = alpha == 1 and _is_first_axis(input, dim)
    return Scatter(input, index, source, _by_index_add) if is_plain else None


def _by_index_add(out: Tensor, index: Tensor) -> Tensor:
    return out.index_add(0, index, _column(index))


@_spells("index_reduce index_reduce_")
def _(
    input: Any, dim: Any, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Scatter | None:
    is_plain = reduce in _REDUCTIONS and _is_first_axis(input, dim)
    return Scatter(input, index, source, _by_index_add, reduce, include_self) if is_plain else None


@_spells("index_put index_put_")
def _(input: Any, indices: Any, values: Any, accumulate: bool = False) -> Scatter | None:
    is_plain = accumulate and len(indices) == 1
    return Scatter(input, indices[0], values, _by_brackets) if is_plain else None


@_spells("scatter_add scatter_add_")
def _(input: Any, dim: Any, index: Any, src: Any) -> Scatter | None:
    scatter: Scatter | None = _scatter_reduce(input, dim, index, src, "sum")
    return scatter


@_spells("scatter_reduce scatter_reduce_")
def _scatter_reduce(
    input: Any, dim: Any, index: Any, src: Any, reduce: str, include_self: bool = True
) -> Scatter | None:
    if reduce not in _REDUCTIONS or not _is_first_axis(input, dim):
        return None
    return Scatter(input, index, src, _by_scatter_add, reduce, include_self, is_expanded=True)


def _by_scatter_add(out: Tensor, index: Tensor) -> Tensor:
    return out.scatter_add(0, index[:, None], _column(index))


def _fits(index: Call, is_expanded: bool, per_edge: Call, per_vertex: Call) -> bool:
    """Return whether the index picks whole rows of one tensor for the rows of the other."""
    if index.dtype not in (torch.int64, torch.int32) or not (per_edge.ndim and per_vertex.ndim):
        return False
    is_real = per_vertex.dtype.is_floating_point and per_edge.dtype == per_vertex.dtype
    wanted = per_edge.shape if is_expanded else per_edge.shape[:1]
    return is_real and index.shape == wanted and per_edge.shape[1:] == per_vertex.shape[1:]


def indexing_in(call: Call) -> Gather | Scatter | None:
    """Return the gather or the scatter of whole rows of real numbers that a call is, if it is."""
    if not call.is_tensor or (reader := _SPELLINGS.get(call.function)) is None:
        return None
    try:
        inspect.signature(reader).bind(*call.arguments, **call.options)
    except TypeError:
        return None
    if (found := reader(*call.arguments, **call.options)) is None:
        return None
    per_edge = call if isinstance(found, Gather) else found.source
    if not all(isinstance(t, Call) and t.is_tensor for t in (found.table, found.index, per_edge)):
        return None
    return found if _fits(found.index, found.is_expanded, per_edge, found.table) else None
