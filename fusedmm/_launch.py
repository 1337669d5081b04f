"""Brings checked operands into the form that the kernels read, and runs one."""

import dataclasses
import enum
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ._dtypes import FLOAT32, real_dtype
from ._kernels import driver, kernels_for
from ._pattern import Pattern
from ._sparse import Sparse, changed_meanwhile
from ._typing import Array, DType

_Maybe = TypeVar("_Maybe", Array, Array | None)


def plain_rows(features: _Maybe, dtype: DType) -> _Maybe:
    if features is None or (features.dtype == dtype and driver.has_plain_rows(features)):
        return features
    copy = driver.empty(features.shape, dtype)
    copy[...] = features
    return copy


def _flat_reals(array: Array | None, element: DType) -> Array | None:
    return None if array is None else array.astype(real_dtype(element), order="C")


def _readable(values: Array | None) -> Array | None:
    if values is None:
        return None
    if values.dtype.type is np.longdouble:  # only 16-bit features get here with these
        return values.astype(FLOAT32)
    if values.dtype.isnative and values.flags.aligned:
        return values
    return values.astype(values.dtype.newbyteorder("="))


def writable(out: _Maybe) -> _Maybe:
    return out if out is None or driver.has_plain_rows(out) else driver.empty(out.shape, out.dtype)


def deliver(written: Array | None, out: Array | None) -> None:
    if written is not out and out is not None:
        out[...] = written


class Score(enum.IntEnum):
    """What attention adds to the bias. The kernels know these by number: see job.pxd."""

    NONE = 0
    SCALED_DOT = 1
    LEAKY_SUM = 2
    LEAKY_DOT = 3


@dataclasses.dataclass(slots=True, kw_only=True)
class Extras:
    """What attention and the gradients need besides. Each kernel's source says what it reads."""

    x: Array | None = None
    y: Array | None = None
    values: Array | None = None
    out: Array | None = None
    is_transposed: bool = False
    notes: Array | None = None
    edge_out: Array | None = None
    score: Score = Score.NONE
    att: Array | None = None
    scale: float = 1.0
    slope: float = 0.0
    dropout: float = 0.0
    seed: int = 0


def launch(
    kernel: str,
    A: Sparse,
    pattern: Pattern,
    X: Array | None,
    Y: Array | None,
    values: Array | None,
    heads: int,
    element: DType,
    out: Array | None,
    thread_limit: Callable[[], int],
    indices_copy: Array | None = None,
    extras: Extras | None = None,
) -> None:
    """Fill the outputs. Pass X as Y, or Y as X, if no stage reads that."""
    gathered = Y if extras is None or extras.y is None else extras.y
    if A.nnz == 0 or heads == 0 or (gathered is not None and gathered.size == 0):
        A.check()
        for result in (out,) if extras is None else (out, extras.out, extras.edge_out):
            if result is not None:
                result[...] = 0
        if indices_copy is not None:
            indices_copy[...] = A.indices
        return
    if A.by_row is not None and kernel == "ROWS" and (values is None or values is A.data):
        A = A.by_row
        values = None if values is None else A.data

    y = plain_rows(Y, element)
    x = y if X is Y else plain_rows(X, element)
    target = writable(out)
    prepared = None
    if extras is not None:
        prepared = dataclasses.replace(
            extras,
            x=x if extras.x is X else plain_rows(extras.x, element),
            y=y if extras.y is Y else plain_rows(extras.y, element),
            values=_readable(extras.values),
            out=writable(extras.out),
            edge_out=writable(extras.edge_out),
            att=_flat_reals(extras.att, element),
        )
    if not driver.run(
        getattr(kernels_for(element), kernel),
        A,
        pattern._codes,
        x if pattern._reads_x else None,
        y if pattern._reads_y else None,
        _readable(values),
        target,
        heads,
        thread_limit,
        indices_copy,
        prepared,
    ):
        A.check()
        raise changed_meanwhile()
    deliver(target, out)
    if extras is not None and prepared is not None:
        deliver(prepared.out, extras.out)
        deliver(prepared.edge_out, extras.edge_out)
