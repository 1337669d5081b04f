"""SuiteSparse:GraphBLAS as a peer, with its operands converted beforehand."""

import importlib.util
from typing import Any

import scipy.sparse

from fusedmm._core.threads import default_threads
from fusedmm._core.timing import Timed


def graphblas_calls(A: scipy.sparse.csr_array, B: Any) -> dict[str, Timed]:
    """``A @ B`` for a sparse matrix or a dense vector B, if GraphBLAS is installed."""
    if importlib.util.find_spec("graphblas") is None:
        return {}
    import graphblas

    graphblas.ss.config["nthreads"] = default_threads()
    left, is_sparse = graphblas.io.from_scipy_sparse(A), scipy.sparse.issparse(B)
    right = graphblas.io.from_scipy_sparse(B) if is_sparse else graphblas.Vector.from_dense(B)
    return {"GraphBLAS": lambda: (left @ right).new()}


def from_graphblas(result: Any) -> Any:
    import graphblas

    return result.to_dense(0) if result.ndim == 1 else graphblas.io.to_scipy_sparse(result)
