"""Brings checked operands into the form that the kernels read, and runs one."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.dtypes import FLOAT32, name_of, real_dtype, result_dtype
from fusedmm._core.pattern import SPMM_PATTERNS, AOp, Pattern, ROp
from fusedmm._core.sparse import Sparse, changed_meanwhile
from fusedmm._kernels import driver, kernels_for
from fusedmm._planning.layouts import Part
from fusedmm._planning.outcomes import Problem
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import Work, family_of
from fusedmm._planning.structure import Layout

from .candidates import CPU

_Maybe = TypeVar("_Maybe", Array, Array | None)

_PRODUCT = SPMM_PATTERNS["sum"].codes
_BY_ROW = ("ROWS", "VECTOR")  # these need no edge's id but to find its value
_FAMILIES = {"VECTOR": "vector", "ROWS": "sum", "EDGES": "dots", "ATTENTION": "attention"}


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


def _is_vector(y: Array) -> bool:
    return y.size == len(y) < 2**31 and y.itemsize > 2


def _tile_of(array: _Maybe, tile: slice) -> _Maybe:
    return None if array is None else array.reshape(len(array), -1)[:, tile]


@dataclasses.dataclass(slots=True)
class _Call:
    """A kernel with operands that it can read."""

    kernel: str
    pattern: Pattern
    x: Array | None
    y: Array | None
    values: Array | None
    heads: int
    element: DType
    out: Array | None
    extras: Extras | None

    def work(self, is_product: bool) -> Work | None:
        """None if no layout serves it."""
        y, extras, pattern = self.y, self.extras, self.pattern
        if y is None or (family := _FAMILIES.get(self.kernel)) is None:
            return None
        width = y.size // len(y)
        if self.kernel == "ROWS":
            is_featurewise = pattern.rop is ROp.NONE and self.heads == 1
            family = family_of(is_featurewise, pattern.aop in (AOp.MAX, AOp.MIN))
        elif extras is not None and extras.y is not None and extras.y is not y:
            width += extras.y.size // len(y)
        return Work(family, width, name_of(self.element), is_product)

    def pieces(self, layout: Layout) -> Iterator[tuple["_Call", Part]]:
        """The calls that together do this one, in order."""
        assert self.y is not None
        extras, tile = self.extras, layout.strategy.feature_tile
        if extras is not None and extras.notes is None and len(layout.parts) > 1:
            notes = driver.empty((layout.parts[0].shape[0], 2, self.heads), self.element)
            extras = dataclasses.replace(extras, notes=notes)
        for first in range(0, self.y.size // len(self.y), tile) if tile else (0,):
            x, y, out = self.x, self.y, self.out
            if tile:
                features = slice(first, first + tile)
                x, y, out = _tile_of(x, features), _tile_of(y, features), _tile_of(out, features)
            for part in layout.parts:
                more = extras
                if extras is not None and extras.y is not None:
                    more = dataclasses.replace(extras, y=extras.y[part.columns])
                operands = x, y[part.columns], self.values, self.heads, self.element, out, more
                yield _Call(part.kernel or self.kernel, self.pattern, *operands), part

    def run_written(self, A: PlanState, limit: Limit) -> bool:
        """Return whether a kernel was written for this call."""
        x, y, element = self.x, self.y, self.element
        is_covered = self.kernel in _BY_ROW and self.extras is None and element.itemsize > 2
        if not is_covered or y is None or self.out is None:
            return False
        problem = Problem(self.pattern, y.size // len(y), name_of(element), self.values is not None)
        if kernel := A.written_for(CPU, problem):
            kernel.fill(y if x is None else x, y, self.out, limit)
        return kernel is not None

    def run(
        self, A: Sparse | Part, limit: Limit, indices_copy: Array | None,
        prefetch: int | None = None, repeats: driver.Repeats | None = None,
    ) -> bool:  # fmt: skip
        kernels = kernels_for(self.element)
        kernel, inner = getattr(kernels, self.kernel), None
        if type(A) is Part:
            kernel, inner = kernels.PLACED if A.is_placed else kernel, kernel
        least_cost = driver.STREAMING_TASK_COSTS.get(self.kernel, 0)
        return driver.run(
            kernel, A, self.pattern.codes, self.x, self.y, self.values, self.out, self.heads,
            limit, indices_copy, self.extras, inner, 0 if least_cost else prefetch, least_cost,
            repeats,
        )  # fmt: skip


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
    thread_limit: Limit,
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

    y = plain_rows(Y, element)
    x = y if X is Y else plain_rows(X, element)
    is_own = values is A.data
    is_product = kernel == "ROWS" and heads == 1 and pattern.codes == _PRODUCT
    if is_product and y is not None and _is_vector(y):
        kernel, y = "VECTOR", np.ascontiguousarray(y)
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
    x, y = x if pattern.reads_x else None, y if pattern.reads_y else None
    call = _Call(kernel, pattern, x, y, _readable(values), heads, element, target, prepared)

    state = A if isinstance(A, PlanState) else None
    may_be_written = state and state.may_be_written and (is_own or values is None)
    if state and may_be_written and call.run_written(state, thread_limit):
        deliver(target, out)
        return

    work = None if state is None else call.work(is_product and is_own)
    repeats = None
    if state and work and work.is_product and not may_be_written and element.itemsize > 2:
        # PyTorch's calls cast the values to the features' dtype, and NumPy's would not.
        repeats = state.repeats if result_dtype((element,), A.data.dtype) == element else None
    if state and work and (layout := state.layout_for(CPU, work, thread_limit)):
        if layout.strategy.column_block or layout.strategy.feature_tile:
            repeats = None
        if indices_copy is not None:
            indices_copy[...] = A.indices
        for piece, part in call.pieces(layout):
            if is_own and values is not None and kernel in _BY_ROW:
                part, piece.values = state.values_for(part, work, thread_limit)
            is_sound = piece.run(part, thread_limit, None, layout.strategy.prefetch, repeats)
            assert is_sound, "a plan's structure has been checked"
    else:
        if state and kernel in _BY_ROW and (values is None or is_own):
            A = state.by_row(thread_limit)
            call.values = _readable(A.data) if is_own else None
        if not call.run(A, thread_limit, indices_copy, None, repeats):
            A.check()
            raise changed_meanwhile()
    deliver(target, out)
    if extras is not None and prepared is not None:
        deliver(prepared.out, extras.out)
        deliver(prepared.edge_out, extras.edge_out)
