"""Evaluates nodes with NumPy. Every array has a leading axis: the edges, or 1 if it is shared."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from fusedmm._core.aliases import Array, DType

from . import expression as ir
from .expression import Kind, Node
from .operations import Op
from .views import View

SEEDS = 2**23  # so that any real holds one exactly


def uniform(ids: Any, seeds: Any, places: Any) -> Any:
    """Compute ``dropout_draw`` of draws.pxd times `SEEDS`, on arrays or tensors of int64."""
    word = ids
    for term in (seeds, places):
        word = word + term * 0x9E3779B9 & 0xFFFFFFFF
        word = (word ^ word >> 16) * 0x85EBCA6B & 0xFFFFFFFF
        word = (word ^ word >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
        word = word ^ word >> 16
    return word >> 9


def _draw(ids: Array, seeds: Array, places: Array) -> Array:
    words = ids.view(f"i{ids.itemsize}"), seeds, places
    return (uniform(*(word.astype(np.int64) for word in words)) / SEEDS).astype(ids.dtype)  # type: ignore[no-any-return]


_ELEMENT_WISE: dict[Op, Callable[..., Any]] = {
    **{
        op: getattr(np, op.value) for op in ir.COSTS if isinstance(vars(np).get(op.value), np.ufunc)
    },
    Op.WHERE: np.where,
    Op.ERF: lambda a: scipy.special.erf(a),
    Op.DRAW: _draw,
    Op.ROOT: np.sqrt,
    Op.EXPIT: lambda a: 1 / (1 + np.exp(-a)),  # importing scipy.special would slow every start
}
_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)


def _laid_out(whole: Array, layout: View) -> Array:
    """View each edge's part of a contiguous array through this layout."""
    size = whole.itemsize
    strides = (whole.size // len(whole) * size, *(stride * size for stride in layout.strides))
    return np.ndarray(
        (len(whole), *layout.shape), whole.dtype, whole, layout.offset * size, strides
    )


def _compute(node: Node, args: list[Array], real: DType) -> Any:
    op, dtype = node.op, (_BOOL, _INT64, real)[node.kind]
    if op in _ELEMENT_WISE:
        return _ELEMENT_WISE[op](*args)
    if op is Op.CONSTANT:
        shape = (1, *node.shape)
        return np.ndarray(shape, dtype, np.array(node.detail, dtype), 0, [0] * len(shape))
    if op is Op.COUNTING:
        return np.arange(node.size)[None]
    if op is Op.CAST:
        return args[0].astype(dtype)
    if op is Op.PACKED:
        return np.ascontiguousarray(args[0])
    if op is Op.VIEW:
        return _laid_out(np.ascontiguousarray(args[0]), node.detail)
    if op in (Op.SUM, Op.MAX):
        return getattr(args[0], op.value)(tuple(axis + 1 for axis in node.detail))
    if op is Op.PRODUCT:  # not by BLAS, whose threads are not the caller's to limit
        return np.einsum("...k,kn->...n", args[0], args[1][0])
    if op is Op.ASSEMBLE:
        whole = np.zeros((max(map(len, args)), *node.shape), dtype)
        for part, layout in zip(args, node.detail, strict=True):
            _laid_out(whole, layout)[...] = part
        return whole
    if op is Op.INDEX:
        return np.where(args[0] < 0, args[0] + node.detail, args[0]).clip(0, node.detail - 1)
    if op is Op.TAKE:
        return args[0][np.arange(len(args[0])), args[1]]
    assert op is Op.SAME_BITS
    return args[0].view(f"i{real.itemsize}") == args[1].view(f"i{real.itemsize}")


def compute_each(nodes: list[Node], known: dict[Node, Array], real: DType) -> None:
    """Compute the nodes in order into `known`, where each must find its arguments."""
    with np.errstate(all="ignore"):
        for node in nodes:
            if node not in known:
                known[node] = _compute(node, [known[arg] for arg in node.args], real)


def evaluate(root: Node, known: dict[Node, Array], real: DType) -> Array:
    """Return a node's values. `known` has the leaves, and gains the nodes that are computed."""
    if root not in known:
        compute_each(ir.in_order([root], known), known, real)
    return known[root]


def widened(array: Array, kind: Kind, real: DType) -> Array:
    """Convert stored values to the dtype that they are computed in."""
    if array.dtype.names:  # PyTorch's bfloat16, as bits
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(_INT64 if kind is Kind.INTEGER else real, copy=False)


def narrowed(array: Array, element: DType) -> Array:
    """Round computed values to the dtype that they are stored in."""
    if not element.names:
        with np.errstate(all="ignore"):
            return array.astype(element, copy=False)
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    rounded: Array = np.where(array != array, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return rounded.astype(np.uint16).view(element)
