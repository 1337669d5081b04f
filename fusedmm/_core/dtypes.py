"""Which dtype a call computes and returns."""

import functools

import numpy as np

from .aliases import DType

FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
# Carries PyTorch's bfloat16 tensors to the kernels, with no need for ml_dtypes.
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])


def is_half(dtype: DType) -> bool:
    # By name, so that ml_dtypes stays optional.
    return dtype.itemsize == 2 and (dtype.name in ("float16", "bfloat16") or dtype == BFLOAT16_BITS)


@functools.cache
def name_of(element: DType) -> str:
    return "bfloat16" if element.kind == "V" else element.name


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder()


def real_dtype(element: DType) -> DType:
    """Return the dtype that the kernels compute in, for features of this dtype."""
    return FLOAT32 if element.itemsize < 4 else element


@functools.cache
def is_number(dtype: DType) -> bool:
    # Not by kind alone: ml_dtypes' float8_e5m2 claims "f", and no kernel can read it.
    return (dtype.kind in "biufc" and issubclass(dtype.type, np.number | np.bool_)) or is_half(
        dtype
    )


@functools.cache
def has_kernel(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64) or is_half(dtype)


@functools.cache
def is_summable(dtype: DType) -> bool:
    """Return whether the products of any format and of two sparse matrices compute in it."""
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fdFD") and is_number(dtype)


def _promote(dtypes: tuple[DType, ...]) -> DType:
    """Return `np.result_type`, where bfloat16 promotes as float16 does, and both give float32."""
    halves = {native(dtype) for dtype in dtypes if is_half(dtype)}
    result = np.result_type(*(FLOAT16 if is_half(dtype) else dtype for dtype in dtypes))
    if result != FLOAT16:
        return result
    return halves.pop() if len(halves) == 1 else FLOAT32


@functools.cache
def result_dtype(features: tuple[DType, ...], *values: DType) -> DType:
    """Return the dtype that the operands promote to. Real values never widen 16-bit features."""
    promoted = _promote(features)
    if is_half(promoted) and all(dtype.kind != "c" for dtype in values):
        return promoted
    return _promote((promoted, *values))


@functools.cache
def kernel_dtype(names: tuple[str, ...], features: int, *dtypes: DType | None) -> DType:
    """Return the dtype that the kernels read features in.

    The first `features` of the dtypes are those of features, and the rest those of edge values.
    """
    read = tuple(dtype for dtype in dtypes[:features] if dtype is not None)
    result = result_dtype(read, *(dtype for dtype in dtypes[features:] if dtype is not None))
    if has_kernel(result):
        return result
    if result.kind in "biu":
        return FLOAT64
    name, culprit = next(
        (name, dtype)
        for name, dtype in zip(names, dtypes, strict=True)
        if dtype is not None and dtype.kind in "fc" and not has_kernel(np.dtype(dtype.type))
    )
    raise TypeError(
        f"{name} has dtype {culprit}; expected float16, bfloat16, float32, float64, "
        "an integer or bool"
    )
