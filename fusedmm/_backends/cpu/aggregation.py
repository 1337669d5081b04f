"""Chooses and launches the variant of the five stages that aggregates by row."""

from typing import NamedTuple, TypeAlias

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.dense import heads_of
from fusedmm._core.dtypes import FLOAT32, FLOAT64, name_of
from fusedmm._core.pattern import NAMED_PATTERNS, SPMM_PATTERNS, AOp, Pattern, ROp
from fusedmm._core.sparse import Sparse
from fusedmm._kernels import Kernel, driver
from fusedmm._planning.outcomes import Problem
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import Work, family_of
from fusedmm._planning.structure import Format

from .arrays import plain_rows, readable
from .candidates import CPU
from .launch import Launch
from .written import Converted

Recorder: TypeAlias = driver.Executable | None  # that is to record a call's one launch
_PRODUCT = SPMM_PATTERNS["sum"].codes
_WIDENING = {pattern.codes for pattern in (*SPMM_PATTERNS.values(), *NAMED_PATTERNS.values())}
_REUSE = 48  # edges per column, from which blocks of columns can repay a wider copy


def reading(
    kernel: Kernel,
    A: Sparse,
    element: DType,
    X: Array | None,
    Y: Array | None,
    may_widen: bool,
    limit: Limit,
) -> Launch:
    """Return a launch on these features, which may widen float32 to float64 as it loads them.

    A vector is copied for its own kernel, and so are features that a plan's format may reuse.
    """
    widens = (
        may_widen
        and element == FLOAT64
        and all(a is None or (a.dtype == FLOAT32 and a.size > len(a)) for a in (X, Y))
        and not (isinstance(A, PlanState) and (A.may_be_written or A.nnz > _REUSE * A.shape[1]))
    )
    y = plain_rows(Y, FLOAT32 if widens else element, limit)
    x = y if X is Y else plain_rows(X, FLOAT32 if widens else element, limit)
    return Launch(kernel, element, x=x, y=y, widens=widens)


class _Variant(NamedTuple):
    """This says how an aggregation runs: by a written kernel, on a format, or else on CSR."""

    kernel: Kernel
    written: Converted | None = None
    sparse_format: Format | None = None
    work: Work | None = None  # that the format was chosen for


_CSR_ROWS, _CSR_VECTOR = _Variant("ROWS"), _Variant("VECTOR")


def _choose_variant(A: Sparse, launch: Launch, uses_stored_values: bool, limit: Limit) -> _Variant:
    """Choose the variant of spmm or fusedmm. Prepared executables only repeat this choice."""
    y, pattern = launch.y, launch.pattern
    if y is None or launch.widens or not (A.nnz and y.size):
        return _CSR_ROWS
    width, is_half = y.size // len(y), y.itemsize == 2
    is_sum = launch.heads == 1 and pattern.codes == _PRODUCT
    is_vector = is_sum and width == 1 and len(y) < 2**31 and not is_half
    on_csr = _CSR_VECTOR if is_vector else _CSR_ROWS
    if not isinstance(A, PlanState):
        return on_csr
    kernel, dtype = on_csr.kernel, name_of(launch.element)
    if A.may_be_written and (uses_stored_values or launch.values is None) and not is_half:
        problem = Problem(pattern, width, dtype, uses_stored_values)
        if written := A.written_for(CPU, problem):
            return _Variant(kernel, written)
    is_featurewise = pattern.rop is ROp.NONE and launch.heads == 1
    family = family_of(is_featurewise, pattern.aop is AOp.MAX or pattern.aop is AOp.MIN)
    work = Work("vector" if is_vector else family, width, dtype, is_sum and uses_stored_values)
    return _Variant(kernel, None, A.format_for(CPU, work, limit), work)


def rows(
    A: Sparse,
    pattern: Pattern,
    X: Array | None,
    Y: Array | None,
    values: Array | None,
    out: Array,
    limit: Limit,
    executable: Recorder = None,
) -> None:
    """Aggregate the pattern's messages by row into `out`. An operand that is not read is None."""
    heads, uses_stored_values = heads_of(values), values is A.data
    may_widen = heads == 1 and pattern.codes in _WIDENING
    launch = reading("ROWS", A, out.dtype, X, Y, may_widen, limit)
    launch.values, launch.out, launch.heads = readable(values), out, heads
    launch.pattern, launch.executable = pattern, executable
    launch.kernel, written, sparse_format, work = _choose_variant(
        A, launch, uses_stored_values, limit
    )
    if launch.kernel == "VECTOR":
        launch.y = np.ascontiguousarray(launch.y)
    if written is not None:
        assert launch.y is not None
        written.fill(launch.y if launch.x is None else launch.x, launch.y, out, limit)
    elif sparse_format is not None:
        assert isinstance(A, PlanState)
        assert work is not None
        for piece, part in launch.pieces(sparse_format):
            if uses_stored_values:
                part, piece.values = A.values_for(part, work, limit)
            piece.run_part(part, sparse_format, limit)
    elif isinstance(A, PlanState) and (uses_stored_values or values is None):
        matrix = A.by_row(limit)  # which needs no edge ids
        if uses_stored_values:
            launch.values = readable(matrix.data)
        launch.run(matrix, limit)
    else:
        launch.run(A, limit)
