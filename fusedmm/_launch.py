"""Brings checked operands into the form that the kernels read, and runs one."""

from collections.abc import Callable

import numpy as np

from ._dtypes import FLOAT32
from ._kernels import driver, kernels_for
from ._pattern import Pattern
from ._sparse import Sparse, changed_meanwhile
from ._typing import Array, DType


def _plain_rows(features: Array, dtype: DType) -> Array:
    if features.dtype == dtype and driver.has_plain_rows(features):
        return features
    copy = driver.empty(features.shape, dtype)
    copy[...] = features
    return copy


def _readable(values: Array) -> Array:
    if values.dtype.type is np.longdouble:  # only 16-bit features get here with these
        return values.astype(FLOAT32)
    if values.dtype.isnative and values.flags.aligned:
        return values
    return values.astype(values.dtype.newbyteorder("="))


def launch(
    kernel: str,
    A: Sparse,
    pattern: Pattern,
    X: Array,
    Y: Array,
    values: Array | None,
    heads: int,
    element: DType,
    out: Array,
    thread_limit: Callable[[], int],
    indices_copy: Array | None = None,
) -> Array:
    """Fill `out` by the ROWS or EDGES kernel. Pass X as Y, or Y as X, if no stage reads that."""
    if X.size == 0 or Y.size == 0 or A.nnz == 0:
        A.check()
        out[...] = 0
        if indices_copy is not None:
            indices_copy[...] = A.indices
        return out
    if A.by_row is not None and kernel == "ROWS" and (values is None or values is A.data):
        A = A.by_row
        values = None if values is None else A.data

    y = _plain_rows(Y, element)
    x = y if X is Y else _plain_rows(X, element)
    target = out if driver.has_plain_rows(out) else driver.empty(out.shape, out.dtype)
    if not driver.run(
        getattr(kernels_for(element), kernel),
        A,
        pattern._codes,
        x if pattern._reads_x else None,
        y if pattern._reads_y else None,
        None if values is None else _readable(values),
        target,
        heads,
        thread_limit,
        indices_copy,
    ):
        A.check()
        raise changed_meanwhile()
    if target is not out:
        out[...] = target
    return out
