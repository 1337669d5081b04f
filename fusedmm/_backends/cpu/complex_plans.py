"""Runs a plan's complex products on the real kernels, and so on its formats.

A complex feature is two real ones. Complex values take two products, one for each part.
"""

import numpy as np

from fusedmm._core.aliases import Array, Limit
from fusedmm._core.dtypes import name_of
from fusedmm._core.pattern import SPMM_PATTERNS
from fusedmm._kernels import driver
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import Strategy, Work, family_of

from .aggregation import rows
from .arrays import plain_rows
from .candidates import CPU

_LEAST_EDGES = 2**17  # below that, a prepared executable saves more
_LEAST_BLOCKED_BYTES = 128  # of a row of features


def suits_real_kernels(A: PlanState, out: Array) -> bool:
    """Return whether they are faster. Only blocks of columns repay two passes over the edges."""
    if out.dtype.char not in "FD" or A.nnz < _LEAST_EDGES or not out.size:
        return False
    if A.data.dtype.kind != "c":
        return True
    width = out.size // len(out)
    if width * out.itemsize < _LEAST_BLOCKED_BYTES:
        return False
    work = Work(family_of(True, False), 2 * width, name_of(out.real.dtype), True)
    choice = A.choice_for(CPU, work)
    return isinstance(choice, Strategy) and bool(choice.column_block)


def _as_reals(array: Array) -> Array:
    return array.reshape(len(array), -1).view(array.real.dtype)


def _parts(A: PlanState) -> list[PlanState]:
    """Return plans of the real and the imaginary parts, whose formats then hold their values."""
    return [A.with_values(part) for part in (A.data.real, A.data.imag)]


def multiply_as_reals(A: PlanState, X: Array, out: Array, limit: Limit) -> None:
    """Set `out`, which is complex and has plain rows, to ``A @ X``."""
    x, pattern = _as_reals(plain_rows(X, out.dtype, limit)), SPMM_PATTERNS["sum"]
    if A.data.dtype.kind != "c":
        rows(A, pattern, None, x, A.data, _as_reals(out), limit)
        return
    other = driver.empty(out.shape, out.dtype)
    for part, target in zip(A.kept("parts", lambda: _parts(A)), (out, other), strict=True):
        rows(part, pattern, None, x, part.data, _as_reals(target), limit)
    with np.errstate(all="ignore"):
        out.real -= other.imag
        out.imag += other.real
