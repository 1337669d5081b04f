"""Alternating least squares on a checked matrix of confidences. factors.pyx has the model."""

import math
from typing import Any

import numpy as np

from fusedmm._core.aliases import Array, Limit
from fusedmm._core.progress import progress_bar
from fusedmm._core.sparse import Sparse
from fusedmm._kernels import driver, graph_kernels

from ._pools import one_thread

_STEPS = 3  # of conjugate gradients, from the last iteration's factors
_MOST_TASKS = 64
_LEAST_TASK = 2000  # entries
_MOST_GRAM_BYTES = 2**23  # of all tasks together, unless that leaves under 8


def _padded(factors: Array) -> Array:
    """Return a copy whose rows are whole cache lines, and start on one."""
    (count, rank), line = factors.shape, 64 // factors.itemsize
    width = -(-rank // line) * line
    # driver.empty aligns only an array that is not small.
    padded = driver.empty((max(count, 256), width), factors.dtype)[:count]
    padded[:, :rank], padded[:, rank:] = factors, 0
    return padded


class _Side:
    """The factors of the users or of the items, and the tasks that their rows are cut into."""

    def __init__(self, factors: Array, indptr: Array | None, limit: Limit) -> None:
        self.rank, self.factors, self.limit = factors.shape[1], _padded(factors), limit
        count, width = self.factors.shape
        # To turn a row and add it to the Gram matrix costs as much as a few entries.
        costs = np.arange(count + 1) * (4 + width // 8) + (0 if indptr is None else indptr)
        room = max(_MOST_GRAM_BYTES // (width * width * factors.itemsize), 8)
        tasks = min(costs[-1] // _LEAST_TASK + 1, _MOST_TASKS, room)
        self.cuts = np.unique(costs.searchsorted(np.linspace(0, costs[-1], tasks + 1)))
        self.cuts = self.cuts.astype(np.int64)

    def run(self, basis: Array | None, system: Any = None, sums_gram: bool = False) -> Any:
        """Multiply the factors by `basis`, and solve them. Return their Gram matrix if asked."""
        dtype, width, grams = self.factors.dtype, self.factors.shape[1], None
        if basis is not None:
            basis = _padded(np.pad(basis, [(0, width - self.rank), (0, 0)]).astype(dtype))
        if sums_gram:
            grams = driver.empty((len(self.cuts) - 1, width, width), dtype)
        kernels = graph_kernels("factors", dtype.name)
        kernels.run_pass(self.factors, self.cuts, basis, grams, system, self.limit)
        return None if grams is None else grams.sum(0, np.float64)[: self.rank, : self.rank]

    def system(self, C: Sparse, diagonal: Array, steps: int, tolerance: float) -> tuple[Any, ...]:
        """Return the equations of the other side, whose rows are those of `C`."""
        return C, self.factors, _padded(diagonal[None].astype(C.data.dtype)), steps, tolerance


def _eigenbasis(gram: Array, regularization: float) -> tuple[Array, Array]:
    if not np.isfinite(gram).all():
        raise ValueError(
            "the factors have overflowed; expected smaller confidences, or values in float64"
        )
    squares, basis = np.linalg.eigh(gram, "U")
    return np.maximum(squares, 0) + regularization, basis


def fitted_items(
    C: Sparse,
    users: Array,
    items: Array,
    regularization: float,
    iterations: int,
    progress: bool,
    limit: Limit,
) -> Array:
    """Improve these factors of the rows and columns of `C` in turn, and return the columns'."""
    flipped = C.transposed(limit)
    data = flipped.data_by_row(limit)
    flipped = Sparse(flipped.shape, C.nnz, flipped.indptr, flipped.indices, data)
    by_user, by_item = _Side(users, C.indptr, limit), _Side(items, flipped.indptr, limit)
    turns = (by_user, by_item, C), (by_item, by_user, flipped)
    with one_thread("blas"), progress_bar(progress, iterations, "iteration") as advance:
        gram, turned_by = by_item.run(None, None, True), np.eye(by_item.rank)
        for _ in range(iterations):
            for solved, fixed, matrix in turns:
                diagonal, basis = _eigenbasis(gram, regularization)
                # With no regularization, an axis that has only rounding errors would blow up.
                diagonal = np.maximum(diagonal, 16 * np.finfo(users.dtype).eps * diagonal.max())
                fixed.run(basis)
                gram = solved.run(basis, fixed.system(matrix, diagonal, _STEPS, 0), True)
                turned_by = turned_by @ basis
            advance(1)
        _eigenbasis(gram, regularization)  # which refuses an overflow
    by_item.run(turned_by.T)
    return by_item.factors[:, : by_item.rank].copy()


class FixedItems:
    """This solves any users' equations to the dtype's precision, for one set of items' factors.

    It scales the basis so that the shared part of the equations is the identity. They then take few
    steps.
    """

    def __init__(self, items: Array, regularization: float, limit: Limit) -> None:
        self._side, self._limit = _Side(items, None, limit), limit
        with one_thread("blas"):
            diagonal, basis = _eigenbasis(self._side.run(None, None, True), regularization)
        self._precision = float(np.finfo(items.dtype).eps)
        # Along an axis on which the items have only rounding errors, the users' factors are 0.
        is_spanned = diagonal > self._precision * diagonal.max()
        self._basis = basis * is_spanned / np.sqrt(np.where(is_spanned, diagonal, 1))
        self._side.run(self._basis)

    def users(self, C: Sparse) -> Array:
        rank = self._side.rank
        side = _Side(np.zeros((C.shape[0], rank), C.data.dtype), C.indptr, self._limit)
        tolerance = math.pow(self._precision, 1.5)
        side.run(None, self._side.system(C, np.ones(rank), 4 * rank + 20, tolerance))
        side.run(self._basis.T)
        return np.ascontiguousarray(side.factors[:, :rank])
