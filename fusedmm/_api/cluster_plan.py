"""The plan of a Dask array, whose blocks stay planned on the workers."""

import concurrent.futures
import operator
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from fusedmm._core.aliases import Array
from fusedmm._core.dense import as_dense
from fusedmm._dispatch import execute
from fusedmm._dispatch.row_blocks import Block, row_blocks_of, task_threads
from fusedmm._ops.products import SpMM

from .aggregation import spmm
from .spgemm import spgemm

_SMALL_BYTES = 2**20  # such an operand travels with its task, which saves a round trip
_TRIES = 3


def _times(block: Block, X: Array, is_transposed: bool, blocks: int) -> Array:
    limit = task_threads(None, blocks)
    A = block.state.transposed(limit) if is_transposed else block.state
    product: Array = execute(SpMM(), A, (X, None), limit)
    return product


class ClusterPlan(LinearOperator):
    """``P @ X`` is a NumPy array for a NumPy `X`, and a lazy Dask array for a Dask or sparse one."""

    def __init__(self, A: Any) -> None:
        self._row_blocks = matrix = row_blocks_of(A)
        matrix.blocks = list(dask.persist(*matrix.blocks))  # Dask can make a lost one again
        columns = dask.delayed(operator.attrgetter("columns"))
        self._columns = dask.compute(*map(columns, matrix.blocks))
        super().__init__(matrix.dtype, matrix.shape)  # type: ignore[call-arg]

    def __matmul__(self, other: Any) -> Any:
        return self.dot(other)

    def dot(self, x: Any) -> Any:
        if scipy.sparse.issparse(x._meta if isinstance(x, da.Array) else x):  # noqa: SLF001
            return spgemm(self, x)  # type: ignore[arg-type]
        return spmm(self, x) if isinstance(x, da.Array) else super().dot(x)  # type: ignore[arg-type]

    def _matmat(self, X: Any) -> Array:
        X = as_dense(X, "X")
        parts = [X if len(rows) == len(X) else X.take(rows, 0) for rows in self._columns]
        return np.concatenate(self._products(parts, False))

    def _rmatmat(self, X: Any) -> Array:
        X = as_dense(X, "X").conj()
        parts = self._products([X[rows] for rows in self._row_blocks.ranges], True)
        total = np.zeros((self.shape[1], *X.shape[1:]), parts[0].dtype)
        for columns, part in zip(self._columns, parts, strict=True):
            total[columns] += part
        return total.conj()

    _matvec, _rmatvec = _matmat, _rmatmat

    def _products(self, parts: list[Array], is_transposed: bool) -> list[Array]:
        blocks = self._row_blocks.blocks
        if not (futures := _futures_of(blocks)):
            times = dask.delayed(_times, pure=False)
            pairs = zip(blocks, parts, strict=True)
            return list(dask.compute(*(times(*pair, is_transposed, len(blocks)) for pair in pairs)))
        for _ in range(_TRIES - 1):
            try:
                return _on_cluster(futures, parts, is_transposed)
            except (concurrent.futures.CancelledError, OSError):  # a worker died with its operand
                continue
        return _on_cluster(futures, parts, is_transposed)


def _futures_of(blocks: list[Any]) -> list[Any]:
    """Empty under one of Dask's local schedulers."""
    found = [block.dask[block.key] for block in blocks]
    return found if all(hasattr(each, "client") for each in found) else []


def _on_cluster(blocks: list[Any], parts: list[Array], is_transposed: bool) -> list[Array]:
    client, results = blocks[0].client, []
    is_large = max(part.nbytes for part in parts) > _SMALL_BYTES
    holders = client.who_has(blocks) if is_large else {}
    for block, part in zip(blocks, parts, strict=True):
        workers = list(holders.get(block.key, ()))[:1] or None
        given = client.scatter([part], workers, direct=True, hash=False)[0] if is_large else part
        results.append(client.submit(_times, block, given, is_transposed, len(blocks), pure=False))
    return list(client.gather(results, direct=is_large))
