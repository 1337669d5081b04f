"""The tensor functions that message passing is made of: gathers and scatters.

Indexing by an end of the edges gives a deferred tensor, and a scatter by the targets runs a kernel.
The two scatters of a softmax stay in the expression instead, where `as_softmax` finds them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import COLUMN, EDGE, ROW, Kind, Node
from fusedmm._ir.indexing import subscript
from fusedmm._ir.kernels import leaves_of
from fusedmm._ir.operations import Op
from fusedmm._ir.patterns import NEGLIGIBLE, softmax_scores
from fusedmm._ir.unsupported import Unsupported
from fusedmm.torch import _compat
from fusedmm.torch._interpreter import Edges
from fusedmm.torch._rules import FIRST_EXTREMES, look_up

from .batch_norm import BatchNorm, moments_about
from .deferred import Deferred, Scatter, Term
from .frame import KINDS, AllEdges, is_ordinary
from .recording import Recording
from .tally import Need
from .writes import call_watched, name_of

HANDLERS: dict[Any, Callable[..., Any]] = {}

_REDUCTIONS = {"sum": "sum", "amax": "max", "amin": "min"}


def _handles(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        for owner in (_compat.builtins, Tensor):
            HANDLERS.update(
                {getattr(owner, n): handler for n in names.split() if hasattr(owner, n)}
            )
        return handler

    return register


def _role_of(value: Any) -> str:
    return value.term.role if isinstance(value, Deferred) else ""


def _axis_of(tensor: Tensor, dim: Any) -> int:
    if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim:
        raise Unsupported
    return dim % tensor.ndim


def _end(recording: Any, row: int) -> Any:
    edge_index = recording.aggregator.edge_index
    recording.watch(edge_index)
    leaf = recording.leaves.add(values := edge_index[row], (), values.dtype, EDGE)
    recording.ends[leaf] = ROW if row == recording.aggregator.target_row else COLUMN
    return recording.deferred(Term(leaf, values.dtype, value=values, is_free=True))


def _side_of(recording: Recording, index: Any, axis: int = 0) -> int | None:
    """Return the end of each edge that the index repeats along that axis, if it does."""
    if isinstance(index, Deferred):
        node = index.term.node
        if index.recorder is not recording or node is None or index.term.axis != axis:
            return None
        return recording.ends.get(node.args[0] if node.op is Op.VIEW else node)
    ends = recording.aggregator.edge_index[recording.aggregator.target_row]
    layout = enumerate(zip(index.shape, index.stride(), strict=True))
    moving = {(k, n, step) for k, (n, step) in layout if n > 1 and step}
    is_same = (index.data_ptr(), index.dtype) == (ends.data_ptr(), ends.dtype)
    return ROW if is_same and moving == {(axis, len(ends), ends.stride(0))} else None


def _looked_up(recording: Recording, function: Any, table: Tensor, index: Deferred) -> Node:
    """Return the row of a table that an integer of each edge picks, such as its type."""
    frame = AllEdges(recording)
    whole, position = frame.whole(table), frame.node(index)
    if not whole.size:
        raise Unsupported
    counts_from_end = function is operator.getitem
    return subscript(whole, [position]) if counts_from_end else look_up(whole, position)


def _gathered(recording: Recording, function: Any, table: Any, index: Any, axis: int) -> Deferred:
    """Defer ``function(table, index)``, which picks along an axis by an integer of each edge."""
    is_integer = isinstance(index, Deferred) and KINDS[index.dtype] is Kind.INTEGER
    if not is_integer or index.ndim != 1 or not table.ndim:
        raise Unsupported
    side, is_pending = _side_of(recording, index), _role_of(table) in ("top", "total")
    if side is None:
        if isinstance(table, Deferred) or axis:
            raise Unsupported
        table = recording.hold(table)
        node = _looked_up(recording, function, table, index)
    elif is_pending and side == ROW and table.recorder is recording and not axis:
        node = table.term.scatter.node
    else:
        if isinstance(table, Deferred):
            table = table.recorder.stored(table.term, Need("indexing"))
        if not is_ordinary(table) or not table.numel():
            raise Unsupported("it gathers from no ordinary CPU tensor")
        recording.aggregator.check_range(side, table.shape[axis])
        table = recording.hold(table)
        rows = table.movedim(axis, 0) if axis else table
        node = recording.leaves.add(rows, tuple(rows.shape[1:]), table.dtype, side)
        recording.aggregator.lengths[leaves_of(node)[0]] = table.shape[axis]
    if table.requires_grad and not torch.is_grad_enabled():
        node = AllEdges(recording).detached(node)
    term = Term.of(node, table.dtype, function, (table, index))
    term.is_gathered, term.axis = True, axis
    return recording.deferred(term)


@_handles("index_select")
def _(recording: Recording, function: Any, input: Any, dim: int, index: Any) -> Deferred:
    def selected(table: Tensor, places: Tensor) -> Tensor:
        return table.index_select(dim, places)

    return _gathered(recording, selected, input, index, _axis_of(input, dim))


@_handles("__getitem__")
def _(recording: Recording, function: Any, input: Any, key: Any) -> Any:
    if _role_of(input) == "graph" and type(key) is int:
        return _end(input.recorder, range(2)[key])
    index = key[0] if type(key) is tuple and len(key) == 1 else key  # as PyTorch 2.6 passes it
    return _gathered(recording, operator.getitem, input, index, 0)


@_handles("unbind")
def _(recording: Recording, function: Any, input: Any, dim: int = 0) -> Any:
    if _role_of(input) != "graph" or dim:
        raise Unsupported
    return _end(recording, 0), _end(recording, 1)


@_handles("max min")
def _(
    recording: Recording, function: Any, input: Any, dim: Any = None, keepdim: Any = False
) -> Any:
    """Defer an extreme along a dim. Its indices are computed only if something reads them."""
    if type(dim) is not int:
        raise Unsupported
    name, arguments = name_of(function), (input, dim, keepdim)
    values = recording.traced(FIRST_EXTREMES[name], function, arguments, {})
    places = Term.of(None, torch.int64, function, arguments)
    values.term.part, places.part = 0, 1
    both = values, recording.deferred(places, values.shape)
    return getattr(torch.return_types, name)(both)


def _idle_dropout(
    recording: Recording, function: Any, input: Any, p: Any = 0.5, training: bool = True, **_: Any
) -> Any:
    if training and p != 0:
        raise Unsupported
    return input  # the very tensor, as in PyTorch


HANDLERS[torch.nn.functional.dropout] = _idle_dropout


def _batch_norm(recording: Recording, function: Any, *arguments: Any, **options: Any) -> Any:
    """Defer a batch norm in training, after a pass for its statistics."""
    values, *_ = norm = BatchNorm(*arguments, **options)
    if not isinstance(values, Deferred) or values.recorder is not recording:
        raise Unsupported
    if values.term.node is None or values.term.value is not None or values.term.axis:
        raise Unsupported
    is_plain = all(map(is_ordinary, norm.tensors)) and norm.is_plain_training()
    if not is_plain or torch.is_autocast_enabled("cpu"):
        raise Unsupported

    def moments(centre: Tensor) -> Tensor:
        frame = AllEdges(recording)
        node = moments_about(frame.node(values), frame.whole(recording.hold(centre)))
        return recording.fused(node, recording.aggregator.length(ROW, node), values.dtype)

    mean, scale, bias = norm.fitted(moments, recording.edges, recording.device)
    return (values - mean) * scale + bias


HANDLERS[torch.nn.functional.batch_norm] = _batch_norm


@_handles("expand_as")
def _(recording: Recording, function: Any, input: Any, other: Any) -> Any:
    return input.expand(other.shape)  # which leaves `other` deferred


@_handles("new_zeros new_ones new_empty new_full new_tensor")
def _(recording: Recording, function: Any, like: Deferred, *sizes: Any, **options: Any) -> Any:
    """Make a new tensor without computing the values of `like`."""
    blank = torch.empty(0, dtype=like.dtype, device=recording.device)
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    is_plain = shape and not options and all(type(n) is int and n > 0 for n in shape)
    term = Term.of(None, like.dtype, function, (blank, *sizes))
    if is_plain and function is Tensor.new_ones and shape[0] == recording.edges:
        term.node, term.is_gathered = ir.constant(1, tuple(shape[1:]), KINDS[like.dtype]), True
    elif is_plain and function is Tensor.new_zeros:
        term.role = "zeros"
    else:
        return function(blank, *sizes, **options)
    return recording.deferred(term, shape)


def _is_blank(out: Any) -> bool:
    return _role_of(out) == "zeros" and out.term.value is None


@_handles("scatter_add scatter_add_")
def _(recording: Recording, function: Any, out: Any, dim: int, index: Any, src: Any) -> Any:
    if not isinstance(src, Tensor) or index.shape != src.shape:
        raise Unsupported
    return _scattered(recording, function, out, dim, index, src, "sum")


@_handles("index_add index_add_")
def _(recording: Recording, function: Any, out: Any, dim: int, index: Any, source: Any) -> Any:
    if index.ndim != 1 or _axis_of(source, dim):
        raise Unsupported
    return _scattered(recording, function, out, dim, index, source, "sum")


@_handles("scatter_reduce scatter_reduce_")
def _(
    recording: Recording,
    function: Any,
    out: Any,
    dim: int,
    index: Any,
    src: Any,
    reduce: str,
    include_self: bool = True,
) -> Any:
    is_plain = reduce == "sum" if include_self else _is_blank(out)
    if index.shape != src.shape or reduce not in _REDUCTIONS or not is_plain:
        raise Unsupported(
            f"it reduces by {reduce}", advice="a sum, mean, maximum or minimum is fused"
        )
    return _scattered(recording, function, out, dim, index, src, _REDUCTIONS[reduce])


def _scattered(
    recording: Recording, function: Any, out: Any, dim: int, index: Any, src: Any, how: str
) -> Any:
    axis = _axis_of(src, dim)
    if _side_of(recording, index, axis) != ROW:
        raise Unsupported(
            "it does not reduce by the edges' targets", advice="pass `index` as it is given"
        )
    if not isinstance(src, Deferred) or src.term.node is None or src.recorder is not recording:
        raise Unsupported
    row_shape = *out.shape[:axis], *out.shape[axis + 1 :]
    if src.term.is_stored or out.dtype != src.dtype or row_shape != src.term.node.shape:
        raise Unsupported
    if not src.is_floating_point():
        raise Unsupported("its messages are integers")
    node, rows = AllEdges(recording).node(src, axis), out.shape[axis]
    recording.aggregator.check_range(ROW, rows)
    is_blank, in_place = _is_blank(out), name_of(function).endswith("_")
    if is_blank and in_place and not axis and (role := _role_in_softmax(node, how)):
        ends = recording.aggregator.edge_index[recording.aggregator.target_row]
        term = Term.of(None, out.dtype, functools.partial(_part, how, rows), (src, ends))
        term.role, term.scatter = role, Scatter(ir.scatter(node, how), rows)
        term.has_gradient &= node.op is not Op.DETACH
        return recording.assign(out, term)
    if src.term.is_free:
        raise Unsupported
    found = recording.fused(ir.scatter(node, how), rows, out.dtype)
    found = found.movedim(0, axis).contiguous() if axis else found
    if not is_blank:
        return call_watched(Tensor.add_, (out, found), {}) if in_place else out + found
    if in_place:
        recording.assign(out, Term(None, out.dtype, value=found))
    return found


def _role_in_softmax(message: Node, how: str) -> Literal["", "top", "total"]:
    """Return which of a softmax's two scatters this may be, if any."""
    if how == "max" and message.op is Op.DETACH:
        return "top"
    return "total" if how == "sum" and softmax_scores(message) is not None else ""


def _part(how: str, rows: int, values: Tensor, targets: Tensor) -> Tensor:
    """Compute a softmax's top or total, where the layer's steps are no softmax or are replayed."""
    return Edges(targets.long(), targets, rows).reduced(values, how)


@_handles("add __add__")
def _(recording: Recording, function: Any, input: Any, other: Any) -> Deferred:
    if _role_of(input) != "total" or type(other) is not float or abs(other) > NEGLIGIBLE:
        raise Unsupported
    if input.requires_grad and not torch.is_grad_enabled():
        raise Unsupported
    term = Term.of(None, input.dtype, function, (input, other))
    term.role, term.scatter = "total", input.term.scatter
    padded: Deferred = input.recorder.deferred(term, input.shape)
    return padded
