"""Works out what one of PyTorch's functions does to the axis that the ranks share out.

The answers follow from a call's arguments and not from its lengths, wherever that is possible, so
that all ranks come to the same one.
"""

import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedmm.torch import _compat

from ._counts import Count

MIXED = -1  # in place of an axis: each element of the result depends on several vertices or edges

_DIM_NAMES = ("dim", "dims", "axis")
_RESHAPING = {"view", "reshape", "expand", "broadcast_to"}
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "inner", "addmm", "baddbmm"}
# Their dim is no axis that they combine elements along.
_STRUCTURAL = {
    *("cat", "concat", "concatenate", "stack", "unsqueeze", "squeeze", "flatten", "unflatten"),
    *("repeat_interleave", "index_select", "gather", "index_fill", "index_copy"),
}
# They keep only their first axis apart, and only if the input has at least so many.
_BATCHED = {
    "group_norm": 2,
    "instance_norm": 3,
    "local_response_norm": 3,
    "interpolate": 3,
    "conv1d": 3,
    "conv2d": 4,
    "conv3d": 5,
    "conv_transpose1d": 3,
    "conv_transpose2d": 4,
}


@functools.lru_cache(maxsize=1024)
def _dim_parameters(function: Any, name: str) -> tuple[tuple[int, Any], ...]:
    """Return the position and the default of the function's ``dim``, for each of its overloads."""
    if isinstance(function, types.FunctionType):
        listed = enumerate(inspect.signature(function).parameters.values())
        return tuple((k, each.default) for k, each in listed if each.name in _DIM_NAMES)
    return tuple(
        (k, argument.default_value)
        for parameters in _compat.overloads_of(name)
        for k, argument in enumerate(parameters)
        if argument.name in _DIM_NAMES
    )


def _are_axes(given: Any) -> bool:
    listed = given if isinstance(given, Sequence) else [given]
    return bool(listed) and all(type(each) is int for each in listed)


def dims_of(function: Any, name: str, arguments: Any, options: Any) -> list[int]:
    """Return the axes that a call names, or names by default."""
    parameters = _dim_parameters(function, name)
    candidates = [options.get(key) for key in _DIM_NAMES]
    if name == "flip":
        candidates.append(arguments[1:])
    candidates += [arguments[k] for k, _ in parameters if k < len(arguments)]
    candidates += [default for _, default in parameters]
    dims = next(filter(_are_axes, candidates), ())
    return list(dims) if isinstance(dims, Sequence) else [dims]


def _listed(sizes: Sequence[Any]) -> Sequence[Any]:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def axis_of_count(sizes: Sequence[Any]) -> int | None:
    """Return the axis whose size is a rank's count, among the sizes of a new tensor."""
    axes = [k for k, size in enumerate(_listed(sizes)) if isinstance(size, Count)]
    return MIXED if len(axes) > 1 else axes[0] if axes else None


def by_length(tensor: Tensor, axis: int, result: Tensor) -> int:
    """Return the result's axis that is as long as the tensor's, preferring the same place."""
    from_end = axis + result.ndim - tensor.ndim
    likely = (from_end, axis) if result.ndim > tensor.ndim else (axis, from_end)
    for k in (*likely, *range(result.ndim)):
        if 0 <= k < result.ndim and result.shape[k] == tensor.shape[axis]:
            return k
    return MIXED


def _after_product(factors: Sequence[Tensor], tensor: Tensor, axis: int, result: Tensor) -> int:
    left, right = factors
    is_summed = (tensor is left and axis == left.ndim - 1) or (
        tensor is right and axis == max(right.ndim - 2, 0)
    )
    if is_summed:
        return MIXED
    lost = 1 if (right if tensor is left else left).ndim == 1 and axis < tensor.ndim - 1 else 0
    return min(axis + max(result.ndim + lost - tensor.ndim, 0), result.ndim - 1)


def _after_einsum(arguments: Any, tensor: Tensor, axis: int, result: Tensor) -> int:
    equation, operands = arguments[0], _listed(arguments[1:])
    if not isinstance(equation, str) or "." in equation or "->" not in equation:
        return by_length(tensor, axis, result)
    inputs, output = equation.replace(" ", "").split("->")
    pairs = zip(inputs.split(","), operands, strict=True)
    letter, *others = {letters[axis] for letters, operand in pairs if operand is tensor}
    return MIXED if others else output.find(letter)


def _after_indexing(key: Any, tensor: Tensor, axis: int, result: Tensor) -> int:
    parts = list(key) if type(key) is tuple else [key]
    widths = [p.ndim if isinstance(p, Tensor) and p.dtype is torch.bool else 1 for p in parts]
    spare = tensor.ndim - sum(w for p, w in zip(parts, widths, strict=True) if p is not None) + 1
    before = after = 0
    for part, width in zip(parts, widths, strict=True):
        width = 0 if part is None else spare if part is ... else width
        if before + width > axis:
            if type(part) is int or (type(part) is slice and not _takes_all(part)):
                return MIXED  # it picks vertices by their place on this rank
            return after + axis - before if part is ... else min(after, result.ndim - 1)
        before += width
        after += width if part is ... else type(part) is not int
    return min(after + axis - before, result.ndim - 1)


def _takes_all(part: slice) -> bool:
    bounds = (part.start, part.stop)
    return part.step in (None, 1) and all(not n or isinstance(n, Count) for n in bounds)


def _after_moving(name: str, rest: Any, options: Any, rank: int, axis: int) -> int:
    """Return where a transposition puts the axis, by trying it on a tensor with no memory."""
    marked = torch.empty([2 if k == axis else 1 for k in range(rank)], device="meta")
    moved = getattr(marked, name)
    return tuple((moved(*rest, **options) if callable(moved) else moved).shape).index(2)


def _mixes(name: str, arguments: Any, options: Any, tensor: Tensor, axis: int) -> bool:
    """Return whether a layer with no ``dim`` works along that axis of the tensor."""
    if name == "linear":
        return axis == tensor.ndim - 1 if tensor is arguments[0] else True
    if name in ("layer_norm", "rms_norm"):
        return axis >= tensor.ndim - len(arguments[1])
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return tensor is arguments[0] and axis != (0 if arguments[-1] is True else 1)
    is_key = any(tensor is each for each in arguments[1:3])
    if name == "multi_head_attention_forward":
        return is_key and axis == 0
    if name == "scaled_dot_product_attention":
        return is_key and axis >= tensor.ndim - 2
    if name == "cdist":
        return tensor is arguments[1] and axis >= tensor.ndim - 2
    if name in _BATCHED:
        return axis != 0 or tensor.ndim < _BATCHED[name]
    if "pool" in name:
        return axis == tensor.ndim - 1
    if name == "roll":  # which flattens the tensor, unless it is given axes
        return len(arguments) < 3 and "dims" not in options
    return name in ("tril", "triu", "cov", "corrcoef") and axis >= tensor.ndim - 2


def axis_after(
    function: Any,
    name: str,
    arguments: Any,
    options: Any,
    tensor: Tensor,
    axis: int,
    result: Tensor,
) -> int:
    """Return where that axis of one of a call's tensors is in its result, or `MIXED`."""
    if not result.ndim or _mixes(name, arguments, options, tensor, axis):
        return MIXED
    first, rest = arguments[0] if arguments else None, arguments[1:]
    if name in _PRODUCTS:
        factors = [each for each in arguments if isinstance(each, Tensor)][-2:]
        if len(factors) == 2 and any(tensor is factor for factor in factors):
            return _after_product(factors, tensor, axis, result)
    elif name == "einsum":
        return _after_einsum(arguments, tensor, axis, result)
    elif name == "getitem" and tensor is first:
        return _after_indexing(rest[0], tensor, axis, result)
    elif name in ("t", "T", "mT", "transpose", "swapaxes", "permute", "movedim", "moveaxis"):
        return _after_moving(name, rest, options, tensor.ndim, axis)
    elif name in _RESHAPING and rest and tensor is first:
        sizes = list(_listed(rest))
        if (counted := axis_of_count(sizes)) is not None:
            return counted
        if name in ("view", "reshape") and -1 in sizes and (axis or sizes[0] == -1):
            return (
                sizes.index(-1) if sizes[0] == -1 or 1 in sizes else by_length(tensor, axis, result)
            )
    dims = dims_of(function, name, arguments, options)
    if name in ("unsqueeze", "stack"):
        return axis + ((dims or [0])[0] % result.ndim <= axis)
    named = {dim % tensor.ndim for dim in dims}
    if axis in named and name not in _STRUCTURAL:
        return MIXED
    if named and result.ndim < tensor.ndim and name not in _STRUCTURAL:
        return axis - sum(dim < axis for dim in named)
    if name in _STRUCTURAL and result.ndim == tensor.ndim:
        return axis
    if name in ("flatten", "ravel", "repeat", "tile") and by_length(tensor, axis, result) == MIXED:
        return min(axis, result.ndim - 1)
    return by_length(tensor, axis, result)
