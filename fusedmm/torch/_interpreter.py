"""Runs an edge function's expression in plain PyTorch, which every transform understands.

It stores each value for every edge. As in the NumPy interpreter, a tensor's first axis is the
edges, or has length 1 if all share it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import Kind, Node
from fusedmm._ir.interpreter import SEEDS, uniform
from fusedmm._ir.operations import Op
from fusedmm._ir.request import Request
from fusedmm._ir.views import places_of

_NAMES = {
    Op.SUBTRACT: "sub",
    Op.MULTIPLY: "mul",
    Op.DIVIDE: "div",
    Op.NEGATIVE: "neg",
    Op.ABSOLUTE: "abs",
    Op.LESS: "lt",
    Op.LESS_EQUAL: "le",
    Op.EQUAL: "eq",
    Op.NOT_EQUAL: "ne",
    Op.POWER: "pow",
    Op.EXPIT: "sigmoid",
}


class Edges(NamedTuple):
    """Each edge's row and column, in edge order. While tracing, `length` may be a tensor."""

    rows: Tensor
    columns: Tensor
    length: Any  # the number of rows

    def by_row(self, values: Tensor, how: str, start: float = 0) -> Tensor:
        places = self.rows.reshape(-1, *[1] * (values.ndim - 1)).expand_as(values)
        found = values.new_full((self.length, *values.shape[1:]), start)
        if how == "sum":
            return found.scatter_add(0, places, values)
        # The TorchScript exporter to ONNX would lose the shape.
        return found.scatter_reduce(0, places, values, how).reshape_as(found)

    def reduced(self, values: Tensor, how: str) -> Tensor:
        """Return each row's "sum", "max" or "min", which is 0 for a row without edges."""
        if how == "sum":
            return self.by_row(values, how)
        places = self.rows.reshape(-1, *[1] * (values.ndim - 1)).expand_as(values)
        zeros = values.new_zeros(self.length, *values.shape[1:])
        return zeros.scatter_reduce(0, places, values, f"a{how}", include_self=False)

    def lengths(self) -> Tensor:
        return self.by_row(torch.ones_like(self.rows), "sum")


def edge_ids(bits: Tensor) -> Tensor:
    """Return the edges' ids that a fused maximum stored as the bits of reals."""
    if bits.element_size() == 8:
        return bits.view(torch.int64)
    return bits.view(torch.int32).long() % 2**32


def _picked(flat: Tensor, places: Any, node: Node) -> Tensor:
    return flat.index_select(1, torch.tensor(places, device=flat.device)).reshape(-1, *node.shape)


def compute(node: Node, args: list[Tensor], edges: Edges, dtype: torch.dtype) -> Tensor:
    op, device = node.op, edges.rows.device
    if op is Op.CONSTANT:
        return torch.full((1, *node.shape), node.detail, dtype=dtype, device=device)
    if op is Op.COUNTING:
        return torch.arange(node.size, device=device)[None]
    if op is Op.EDGE_ID:
        return torch.arange(edges.rows.shape[0], device=device)
    first = args[0]
    if op is Op.DRAW:
        drawn: Tensor = uniform(*(each.long() for each in args)) / SEEDS
        return drawn.to(dtype)
    if op is Op.SAME_BITS:  # of a row's winning edge and an edge's id
        return edge_ids(first) == args[1]
    if op is Op.CAST:
        return first.to(dtype)
    if op is Op.VIEW:
        if ir.without_reshape(node) is not node:
            return first.reshape(-1, *node.shape)
        return _picked(first.reshape(-1, node.args[0].size), places_of(node.detail), node)
    if op is Op.ASSEMBLE:
        sources, start = np.zeros(node.size, np.int64), 1  # 0 is a column of zeros
        length = edges.rows.shape[0] if node.side else 1
        parts = [first.new_zeros(length, 1)]
        for part, arg, view in zip(args, node.args, node.detail, strict=True):
            sources[places_of(view)], start = np.arange(start, start + arg.size), start + arg.size
            parts.append(part.reshape(-1, arg.size).expand(length, arg.size))
        return _picked(torch.cat(parts, 1), sources, node)
    if op in (Op.SUM, Op.MAX):
        reduce: Callable[..., Tensor] = torch.sum if op is Op.SUM else torch.amax
        return reduce(first, [axis + 1 for axis in node.detail])
    if op is Op.PRODUCT:
        return first @ args[1][0]
    if op is Op.INDEX:  # indexing counts from the end, and checks the range, by itself
        return first
    if op in (Op.TAKE, Op.CHOSEN_PRODUCT):
        whole, position = args[-2:]
        own = torch.arange(whole.shape[0], device=device)
        taken = whole[own, position] if node.args[-2].side else whole[0][position]
        return taken if op is Op.TAKE else (first[:, None] @ taken)[:, 0]
    if op is Op.ROOT:  # whose derivative at 0 counts as 0
        return torch.where(first != 0, torch.where(first != 0, first, 1).sqrt(), 0)
    if op is Op.DETACH:
        return first.detach()
    if op is Op.SCATTER:
        messages = first.expand(edges.rows.shape[0], *node.shape)
        return edges.reduced(messages, node.detail)[edges.rows]
    if op is Op.SOFTMAX:
        return _softmax(first.expand(edges.rows.shape[0], *node.shape), edges)
    if op is Op.SIGN:  # PyTorch's own gives 0 for NaN
        return torch.where(first.isnan(), first.detach(), first.sign())
    is_rectifier = op in (Op.MAXIMUM, Op.MINIMUM) and node.detail != ir.SHARES_TIES
    if is_rectifier and Op.CONSTANT in (node.args[0].op, node.args[1].op):
        fixed, other = args if node.args[0].op is Op.CONSTANT else args[::-1]  # it takes a tie
        return torch.where(other <= fixed if op is Op.MAXIMUM else other >= fixed, fixed, other)
    result: Tensor = getattr(torch, _NAMES.get(op, op.value))(*args)
    return result


def _extreme(values: Tensor, edges: Edges, how: str, winners: Tensor | None) -> Tensor:
    """Return each row's maximum or minimum from its first best edge, which gets the gradient."""
    count = values.shape[0]
    if winners is None:
        signed = values.detach() if how == "max" else -values.detach()
        is_best = (signed == edges.by_row(signed, "amax", -torch.inf)[edges.rows]) | signed.isnan()
        ids = torch.arange(count, device=values.device).reshape(-1, *[1] * (values.ndim - 1))
        winners = edges.by_row(torch.where(is_best, ids - count, 0), "amin") + count
    else:
        lengths = edges.lengths().reshape(-1, *[1] * (values.ndim - 1))
        winners = torch.where(lengths > 0, winners, count)
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])]).gather(0, winners)


def _softmax(scores: Tensor, edges: Edges) -> Tensor:
    top = edges.by_row(scores.detach(), "amax", -torch.inf)
    powers = (scores - torch.where(top == -torch.inf, 0, top)[edges.rows]).exp()
    totals = edges.by_row(powers, "sum")
    return powers / torch.where(totals == 0, 1, totals)[edges.rows]


def run(
    request: Request, leaves: dict[Node, Tensor], edges: Edges, winners: Tensor | None = None
) -> Tensor:
    """Run a request in PyTorch, and return a result of at least 32 bits.

    `winners` are the edges that a fused maximum chose.
    """
    real = torch.float64 if request.element.itemsize == 8 else torch.float32
    dtypes = {Kind.BOOL: torch.bool, Kind.INTEGER: torch.int64, Kind.REAL: real}
    known: dict[Node, Tensor] = {}
    for node in ir.in_order(request.roots):
        if node.op is Op.INPUT:
            whole = leaves[node].to(edges.rows.device, dtypes[node.kind])
            places = (None, edges.rows, edges.columns)
            known[node] = whole if node.side == ir.EDGE else whole[places[node.side]]
        else:
            known[node] = compute(node, [known[a] for a in node.args], edges, dtypes[node.kind])
    *scores, values = (known[n].expand(edges.rows.shape[0], *n.shape) for n in request.roots)
    if request.how == "edges":
        return values.clone()
    if request.how == "softmax":
        weights = _softmax(scores[0], edges)
        return edges.by_row(weights[(..., *[None] * (values.ndim - weights.ndim))] * values, "sum")
    if request.how in ("max", "min"):
        return _extreme(values, edges, request.how, winners)
    sums = edges.by_row(values, "sum")
    if request.how == "sum":
        return sums
    return sums / edges.lengths().clamp(min=1).reshape(-1, *[1] * (values.ndim - 1))
