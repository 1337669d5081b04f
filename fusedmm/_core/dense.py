"""Checks dense operands and outputs."""

from collections.abc import Iterable
from typing import cast

import numpy as np
import scipy.sparse

from .aliases import Array, DType
from .conversion import Snapshot
from .devices import DeviceArray, library_of
from .dtypes import is_number
from .sparse import Sparse
from .tensors import dense_array, refuse_gradient


def as_dense(operand: object, name: str) -> Array:
    """Return an operand as an array of numbers, or raise an error that calls it `name`."""
    if type(operand) is np.ndarray:
        array = operand
    elif type(operand) is DeviceArray:
        return cast(Array, operand)  # the checks read only its shape and dtype
    elif scipy.sparse.issparse(operand) or isinstance(operand, Snapshot):
        raise TypeError(
            f"{name} is sparse ({type(operand).__name__}); expected a dense array, such as a SciPy "
            "matrix's .toarray() or .data. For a product of two of them, use spgemm"
        )
    else:
        refuse_gradient(operand, name)
        try:
            array = (
                dense_array(operand, name)
                if library_of(operand) == "torch"
                else np.asarray(operand)
            )
        except ValueError as error:
            raise ValueError(f"{name} cannot be read as an array: {error}") from error
    if not is_number(array.dtype):
        what = "is None" if operand is None else f"has dtype {array.dtype}"
        raise TypeError(f"{name} {what}; expected an array of NumPy numbers or bfloat16")
    return array


_AXES = {1: "({},)", 2: "({}, d)", 3: "({}, h, d)"}


def as_features(operand: object, name: str, A: Sparse, axis: int, ndims: tuple[int, ...]) -> Array:
    """Check and return an operand with a row for each of A's rows (axis 0) or columns (axis 1)."""
    array = operand if type(operand) is np.ndarray else as_dense(operand, name)
    if array.ndim not in ndims or array.shape[0] != A.shape[axis]:
        expected = " or ".join(_AXES[ndim].format(A.shape[axis]) for ndim in ndims)
        raise ValueError(f"{name} has shape {array.shape}; expected {expected}, as A is {A.shape}")
    return array


def check_same_width(X: Array, Y: Array) -> None:
    if X.shape[1:] != Y.shape[1:]:
        raise ValueError(
            f"Y has shape {Y.shape}; expected {Y.shape[:1] + X.shape[1:]}, as X is {X.shape}"
        )


def check_flag(flag: object, name: str) -> None:
    if flag is not True and not isinstance(flag, (bool, int, np.bool_)):
        raise TypeError(f"{name} is of type {type(flag).__name__}; expected True or False")


def edge_values(
    A: Sparse, weighted: bool, values: object = None, heads: int | None = None
) -> Array | None:
    """Return the values that a call multiplies by, in edge order; `heads` allows a second axis."""
    check_flag(weighted, "weighted")
    if values is None:
        return A.data if weighted else None
    if not weighted:
        raise ValueError("values was given with weighted=False; expected only one of the two")
    array = per_edge(values, "values", A, heads)
    return array.view() if array is A.data else array  # or it would pass for the stored values


def per_edge(operand: object, name: str, A: Sparse, heads: int | None) -> Array:
    """Check and return an operand with a value for each edge, or for each edge and head."""
    array = as_dense(operand, name)
    shapes = [(A.nnz,)] if heads is None else [(A.nnz,), (A.nnz, heads)]
    if array.shape not in shapes:
        raise ValueError(
            f"{name} has shape {array.shape}; expected {' or '.join(map(str, shapes))}, "
            "one for each stored entry of A"
        )
    return array


def heads_of(values: Array | None) -> int:
    return values.shape[1] if values is not None and values.ndim == 2 else 1


def as_number(value: object, name: str) -> float:
    if not isinstance(value, (int, float, np.integer, np.floating)):  # PyTorch 2.6 traces no `|`
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a real number")
    return float(value)


def as_count(value: object, name: str, least: int) -> int:
    """Check and return an integer argument that must be at least `least`."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not least <= int(value) < 2**63:
        raise ValueError(f"{name} is {value}; expected at least {least}, and under 2**63")
    return int(value)


def check_out(
    out: object,
    shape: tuple[int, ...],
    dtype: DType,
    A: Sparse,
    inputs: Iterable[tuple[str, Array]],
) -> None:
    """Check that `out` can take the result, and shares no memory with the inputs."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out is of type {type(out).__name__}; expected a NumPy array")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}; expected {shape}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}; expected {dtype}, the result's")
    if overlaps_itself(out):
        raise ValueError("out has elements that share memory; expected a place for each")
    if not out.flags.writeable:
        raise ValueError("out is read-only; expected a writeable array")
    for name, array in (*inputs, *(("A", array) for array in A.callers_arrays())):
        if np.shares_memory(out, array):
            raise ValueError(f"out overlaps {name}; expected memory of its own")


def overlaps_itself(array: Array) -> bool:
    """Return whether the strides may let two of the array's elements share memory."""
    if array.flags.c_contiguous or array.flags.f_contiguous:
        return False
    span = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False
