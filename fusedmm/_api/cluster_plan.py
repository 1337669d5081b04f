"""The plan of a Dask array, whose blocks stay planned on the workers."""

import asyncio
import concurrent.futures
import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from fusedmm._core.aliases import Array
from fusedmm._core.conversion import Snapshot
from fusedmm._core.dense import as_dense
from fusedmm._dispatch import execute
from fusedmm._dispatch.row_blocks import Block, row_blocks_of, task_threads
from fusedmm._ops.products import SpMM

from .aggregation import spmm
from .spgemm import spgemm

_SMALL_BYTES = 2**20  # such an operand travels with its task, which saves a round trip
_TRIES, _MOST_AT_ONCE = 3, 64


def _times(block: Block, X: Array, is_transposed: bool, blocks: int) -> Array:
    limit = task_threads(None, blocks)
    A = block.state.transposed(limit) if is_transposed else block.state
    product: Array = execute(SpMM(), A, (X, None), limit)
    return product


class ClusterPlan(LinearOperator):
    """``P @ X`` is a NumPy array for a NumPy `X`, and lazy for a Dask or sparse one or a plan."""

    def __init__(self, A: Any) -> None:
        self._row_blocks = matrix = row_blocks_of(A)
        matrix.blocks = list(dask.persist(*matrix.blocks))  # Dask can make a lost one again
        columns = dask.delayed(operator.attrgetter("columns"))
        self._columns = dask.compute(*map(columns, matrix.blocks))
        super().__init__(matrix.dtype, matrix.shape)  # type: ignore[call-arg]

    def __matmul__(self, other: Any) -> Any:
        return self.dot(other)

    def dot(self, x: Any) -> Any:
        chunk = x._meta if isinstance(x, da.Array) else x  # noqa: SLF001
        if scipy.sparse.issparse(chunk) or isinstance(x, Snapshot):
            return spgemm(self, x)  # type: ignore[arg-type]
        if isinstance(x, np.ndarray) and x.ndim > 2 and len(x) == self.shape[1]:
            return self._matmat(x)
        return spmm(self, x) if isinstance(x, da.Array) else super().dot(x)  # type: ignore[arg-type]

    def _matmat(self, X: Any) -> Array:
        X, ranges = as_dense(X, "X"), self._row_blocks.ranges
        result = self._empty(self.shape[0], X)

        def multiply(k: int) -> None:
            columns = self._columns[k]
            part = X if len(columns) == len(X) else X.take(columns, 0)
            result[ranges[k]] = self._product(k, part, False)

        list(self._each_block(multiply))
        return result

    def _rmatmat(self, X: Any) -> Array:
        X, ranges = as_dense(X, "X").conj(), self._row_blocks.ranges
        total = self._empty(self.shape[1], X)
        total[...] = 0
        parts = self._each_block(lambda k: self._product(k, X[ranges[k]], True))
        for columns, part in zip(self._columns, parts, strict=True):
            total[columns] += part
        return total.conj()

    _matvec, _rmatvec = _matmat, _rmatmat

    def _empty(self, rows: int, X: Array) -> Array:
        dtype = spmm(scipy.sparse.csr_array((0, 0), dtype=self.dtype), X[:0]).dtype
        return np.empty((rows, *X.shape[1:]), dtype)

    def _each_block(self, work: Callable[[int], Any]) -> Iterator[Any]:
        """Map the work over the blocks on threads, so that transfers overlap with products."""
        with concurrent.futures.ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            yield from pool.map(work, range(len(self._columns)))

    def _product(self, k: int, part: Array, is_transposed: bool) -> Any:
        block, count = self._row_blocks.blocks[k], len(self._columns)
        held = block.dask[block.key]
        if not hasattr(held, "client"):  # under one of Dask's local schedulers
            return _times(block.compute(scheduler="sync"), part, is_transposed, count)
        for _ in range(_TRIES - 1):
            with contextlib.suppress(
                concurrent.futures.CancelledError, asyncio.TimeoutError, OSError
            ):
                return _on_cluster(held, part, is_transposed)  # its worker may die with the operand
        return _on_cluster(held, part, is_transposed)


def _on_cluster(block: Any, part: Array, is_transposed: bool) -> Any:
    client, is_large = block.client, part.nbytes > _SMALL_BYTES
    if is_large:
        holders = list(client.who_has([block]).get(block.key, ()))[:1] or None
        # Dask would wait half a minute for a holder that has just died.
        patience = {"timeout": 1} if holders else {}
        (part,) = client.scatter([part], holders, direct=True, hash=False, **patience)
    result = client.submit(_times, block, part, is_transposed, 1, pure=False)
    return client.gather(result, direct=is_large)
