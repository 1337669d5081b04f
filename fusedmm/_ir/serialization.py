"""Writes an expression as plain lists that JSON can hold, and reads it back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import BFLOAT16_BITS

from . import expression as ir
from .expression import Input, Kind, Node
from .operations import Op
from .views import View


def dtype_text(dtype: DType) -> str:
    """Return a name for the dtype that `dtype_from` reads."""
    return "bfloat16" if dtype == BFLOAT16_BITS else dtype.name


def dtype_from(text: str) -> DType:
    """Return the dtype that `dtype_text` named."""
    return BFLOAT16_BITS if text == "bfloat16" else np.dtype(text)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, np.dtype):
        return dtype_text(value)
    return value.item() if isinstance(value, np.generic) else value


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _detail(op: Op, detail: Any) -> Any:
    if op is Op.INPUT:
        return Input(detail[0], dtype_from(detail[1]))
    if op is Op.ASSEMBLE:
        return tuple(View(*layout) for layout in detail)
    return View(*detail) if op is Op.VIEW else detail


def as_lists(nodes: Sequence[Node]) -> list[Any]:
    """Return a row for each node at or below these, and the places of these among the rows."""
    places = {node: place for place, node in enumerate(ir.in_order(nodes))}
    rows = [
        [n.op.value, [places[a] for a in n.args], *_plain((n.detail, n.shape, n.kind, n.side))]
        for n in places
    ]
    return [rows, [places[node] for node in nodes]]


def from_lists(lists: list[Any]) -> tuple[Node, ...]:
    """Return the nodes that `as_lists` was given."""
    (rows, places), nodes = _tuples(lists), list[Node]()
    for name, args, detail, shape, kind, side in rows:
        op, below = Op(name), tuple(nodes[place] for place in args)
        nodes.append(ir.node_from(op, below, _detail(op, detail), shape, Kind(kind), side))
    return tuple(nodes[place] for place in places)
