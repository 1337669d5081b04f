"""The tensor functions that message passing is made of: gathers, scatters, and PyG's softmax.

Indexing by an end of the edges gives a deferred tensor, and a scatter by the targets runs a kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import COLUMN, EDGE, ROW, Kind, Node
from fusedmm._ir.indexing import subscript
from fusedmm.torch._rules import RULES

from ._deferred import Declined, Deferred, Term
from ._frame import KINDS, AllEdges, is_ordinary
from ._lowering import leaves_of
from ._recording import Recording, changed_by, name_of

HANDLERS: dict[Any, Callable[..., Any]] = {}

_NEGLIGIBLE = 1e-16  # beside a softmax's total, which is at least 1
_REDUCTIONS = {"sum": "sum", "amax": "max", "amin": "min"}


def _handles(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        for owner in (torch._C._VariableFunctions, Tensor):  # PyG wraps some of torch's own names
            HANDLERS.update(
                {getattr(owner, n): handler for n in names.split() if hasattr(owner, n)}
            )
        return handler

    return register


def _role_of(value: Any) -> str:
    return value.term.role if isinstance(value, Deferred) else ""


def _end(recording: Any, row: int) -> Any:
    edge_index = recording.aggregator.edge_index
    recording.watch(edge_index)
    leaf = recording.leaves.add(values := edge_index[row], (), values.dtype, EDGE)
    recording.ends[leaf] = ROW if row == recording.aggregator.target_row else COLUMN
    return recording.deferred(Term(leaf, values.dtype, value=values, is_free=True), False)


def _side_of(recording: Recording, index: Any, axis: int = 0) -> int | None:
    """If the index repeats one end of each edge, along that axis."""
    if isinstance(index, Deferred):
        node = index.term.node
        if index.recorder is not recording or node is None or index.term.axis != axis:
            return None
        return recording.ends.get(node.args[0] if node.op == "view" else node)
    ends = recording.aggregator.edge_index[recording.aggregator.target_row]
    layout = enumerate(zip(index.shape, index.stride(), strict=True))
    moving = {(k, n, step) for k, (n, step) in layout if n > 1 and step}
    is_same = (index.data_ptr(), index.dtype) == (ends.data_ptr(), ends.dtype)
    return ROW if is_same and moving == {(axis, len(ends), ends.stride(0))} else None


def _gathered(
    recording: Recording, function: Any, arguments: Any, table: Any, index: Any, axis: int = 0
) -> Deferred:
    """``table[index]`` along an axis, for an integer of each edge."""
    if not isinstance(index, Deferred) or index.ndim != 1 or KINDS[index.dtype] is not Kind.INTEGER:
        raise Declined
    side, is_pending = _side_of(recording, index), _role_of(table) in ("top", "total")
    if side is None:
        if isinstance(table, Deferred) or axis:
            raise Declined
        frame = AllEdges(recording)
        node = subscript(frame.whole(table), [frame.node(index)])
    elif is_pending and side == ROW and table.recorder is recording and not axis:
        node = recording.leaves.add(table.term, tuple(table.shape[1:]), table.dtype, ROW)
    else:
        read = (
            table.recorder.stored(table.term, "indexing") if isinstance(table, Deferred) else table
        )
        if not is_ordinary(read) or not read.numel():
            raise Declined("it gathers from no ordinary CPU tensor")
        recording.watch(read)
        read = read.detach() if read.requires_grad and not torch.is_grad_enabled() else read
        read = read.movedim(axis, 0) if axis else read
        node = recording.leaves.add(read, tuple(read.shape[1:]), table.dtype, side)
    if side is not None:
        recording.aggregator.lengths[leaves_of(node)[0]] = table.shape[axis]
    term = Term.of(node, table.dtype, function, arguments)
    term.is_gathered, term.axis = True, axis
    return recording.deferred(term, table.requires_grad)


@_handles("index_select")
def _(recording: Recording, function: Any, input: Any, dim: int, index: Any) -> Deferred:
    return _gathered(recording, function, (input, dim, index), input, index, range(input.ndim)[dim])


@_handles("__getitem__")
def _(recording: Recording, function: Any, input: Any, key: Any) -> Any:
    if _role_of(input) == "graph" and type(key) is int:
        return _end(input.recorder, range(2)[key])
    index = key[0] if type(key) is tuple and len(key) == 1 else key  # as PyTorch 2.6 passes it
    return _gathered(recording, function, (input, key), input, index)


@_handles("unbind")
def _(recording: Recording, function: Any, input: Any, dim: int = 0) -> Any:
    if _role_of(input) != "graph" or dim:
        raise Declined
    return _end(recording, 0), _end(recording, 1)


@_handles("max min")
def _(
    recording: Recording, function: Any, input: Any, dim: Any = None, keepdim: Any = False
) -> Any:
    """Along a dim. The indices are computed only if something reads them."""
    if type(dim) is not int:
        raise Declined
    name, arguments = name_of(function), (input, dim, keepdim)
    values = recording.traced(RULES[getattr(torch, f"a{name}")], function, arguments, {})
    places = Term.of(None, torch.int64, function, arguments)
    values.term.part, places.part = 0, 1
    both = values, recording.deferred(places, False, values.shape)
    return getattr(torch.return_types, name)(both)


def _idle_dropout(
    recording: Recording, function: Any, input: Any, p: Any = 0.5, training: bool = True, **_: Any
) -> Any:
    if training and p != 0:
        raise Declined
    return input  # the very tensor, as in PyTorch


HANDLERS[torch.nn.functional.dropout] = _idle_dropout


@_handles("expand_as")
def _(recording: Recording, function: Any, input: Any, other: Any) -> Any:
    return input.expand(other.shape)  # which leaves `other` deferred


@_handles("new_zeros new_ones new_empty new_full new_tensor")
def _(recording: Recording, function: Any, like: Deferred, *sizes: Any, **options: Any) -> Any:
    """None of these reads the values of `like`."""
    blank = torch.empty(0, dtype=like.dtype, device="cpu")
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    is_plain = shape and not options and all(type(n) is int and n > 0 for n in shape)
    term = Term.of(None, like.dtype, function, (blank, *sizes))
    if is_plain and function is Tensor.new_ones and shape[0] == recording.edges:
        term.node, term.is_gathered = ir.constant(1, tuple(shape[1:]), KINDS[like.dtype]), True
    elif is_plain and function is Tensor.new_zeros:
        term.role = "zeros"
    else:
        return function(blank, *sizes, **options)
    return recording.deferred(term, False, shape)


def _is_blank(out: Any) -> bool:
    return _role_of(out) == "zeros" and out.term.value is None


@_handles("scatter_add scatter_add_")
def _(recording: Recording, function: Any, out: Any, dim: int, index: Any, src: Any) -> Any:
    if index.shape != src.shape:
        raise Declined
    return _scattered(recording, function, out, dim, index, src, "sum")


@_handles("index_add index_add_")
def _(recording: Recording, function: Any, out: Any, dim: int, index: Any, source: Any) -> Any:
    if index.ndim != 1 or range(source.ndim)[dim]:
        raise Declined
    return _scattered(recording, function, out, dim, index, source, "sum")


@_handles("scatter_reduce scatter_reduce_")
def _(
    recording: Recording, function: Any, out: Any, dim: int, index: Any, src: Any, reduce: str,
    include_self: bool = True,
) -> Any:  # fmt: skip
    is_plain = reduce == "sum" if include_self else _is_blank(out)
    if index.shape != src.shape or reduce not in _REDUCTIONS or not is_plain:
        raise Declined(f"it reduces by {reduce}")
    return _scattered(recording, function, out, dim, index, src, _REDUCTIONS[reduce])


def _scattered(
    recording: Recording, function: Any, out: Any, dim: int, index: Any, src: Any, how: str
) -> Any:
    axis = range(src.ndim)[dim]
    if _side_of(recording, index, axis) != ROW:
        raise Declined("it does not reduce by the edges' targets")
    if not isinstance(src, Deferred) or src.term.node is None or src.recorder is not recording:
        raise Declined
    row_shape = *out.shape[:axis], *out.shape[axis + 1 :]
    if src.term.is_stored or out.dtype != src.dtype or row_shape != src.term.node.shape:
        raise Declined
    if not src.is_floating_point():
        raise Declined("its messages are integers")
    node, rows = AllEdges(recording).node(src, axis), out.shape[axis]
    is_blank, in_place = _is_blank(out), changed_by(function, [out], {}) is out
    if is_blank and in_place and not axis and (role := _role_in_softmax(recording, node, how)):
        term = Term.of(
            None, out.dtype, functools.partial(_part, recording, src.term, node, how, rows)
        )
        term.role, term.subject = role, node
        out.become(term, src.requires_grad and torch.is_grad_enabled())
        return out
    if src.term.is_free:
        raise Declined
    found = recording.fused(node, how, rows, out.dtype)
    found = found.movedim(0, axis).contiguous() if axis else found
    if not is_blank:
        if in_place and not isinstance(out, Deferred):
            recording.before_change(out)
        return out.add_(found) if in_place else out + found
    if in_place:
        out.become(Term(None, out.dtype, value=found), found.requires_grad)
    return found


# PyG's softmax is plain tensor code: a top, a total and a quotient. These recognise its steps, and
# run none of them.


def _unmarked(node: Node) -> Node:
    return node.args[0] if node.op == "detach" else node


def _subject(recording: Recording, leaf: Node, role: str) -> Node | None:
    """Of the softmax's part that the leaf gathers."""
    term = recording.leaves.given.get(_unmarked(leaf))
    return term.subject if isinstance(term, Term) and term.role == role else None


def _role_in_softmax(recording: Recording, node: Node, how: str) -> str:
    if how == "max":
        return "top" if node.op == "detach" else ""
    if how != "sum" or node.op != "exp" or node.args[0].op != "subtract":
        return ""
    score, top = node.args[0].args
    subject = _subject(recording, top, "top")
    return "total" if subject and _unmarked(subject) is _unmarked(score) else ""


def _part(recording: Recording, source: Term, node: Node, how: str, rows: int) -> Tensor:
    """Needed only where the layer's steps turn out to be no softmax, or are replayed."""
    if source.value is None and not source.is_free:
        try:
            return recording.fused(node, how, rows, source.dtype)
        except Declined:
            pass
    values, aggregator = recording.stored(source, "softmax"), recording.aggregator
    index = aggregator.edge_index[aggregator.target_row].long().view(-1, *[1] * len(node.shape))
    return values.new_zeros(rows, *node.shape).scatter_reduce(
        0, index.expand_as(values), values, "sum" if how == "sum" else "amax", include_self=False
    )


@_handles("add __add__")
def _(recording: Recording, function: Any, input: Any, other: Any) -> Deferred:
    if _role_of(input) != "total" or type(other) is not float or abs(other) > _NEGLIGIBLE:
        raise Declined
    term = Term.of(None, input.dtype, function, (input, other))
    term.role, term.subject = "total", input.term.subject
    return recording.deferred(term, input.requires_grad, input.shape)


@_handles("div true_divide __truediv__")
def _(recording: Recording, function: Any, input: Any, other: Any) -> Any:
    nodes = [each.term.node for each in (input, other) if isinstance(each, Deferred)]
    if len(nodes) < 2 or not nodes[1] or input.recorder is not other.recorder:
        raise Declined
    if (power := _subject(recording, nodes[1], "total")) is None or power is not nodes[0]:
        raise Declined

    def rule(at: AllEdges, *pair: Deferred) -> Node:
        at.aligned(*pair)  # for their dtype
        return ir.softmax(power.args[0].args[0])

    return recording.traced(rule, function, (input, other), {})
