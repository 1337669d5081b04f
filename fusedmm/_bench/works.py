"""The work that is timed, as fusedmm does it, and the limit on its speed."""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from fusedmm._api.aggregation import fusedmm, spmm
from fusedmm._api.attention import attention
from fusedmm._api.sampling import sddmm
from fusedmm._core.aliases import Array
from fusedmm._core.conversion import as_sparse
from fusedmm._core.threads import default_threads
from fusedmm._core.timing import Timed, fastest
from fusedmm._kernels import driver, kernels_for

from .inputs import Inputs

_LIMIT_DISTANCES = (0, 4, 8, 16, 32, 64)


def our_calls(inputs: Inputs) -> dict[str, Timed]:
    """Return the public calls to time, on a SciPy matrix so that checks and allocation count."""
    A, X, Y = inputs.A, inputs.X, inputs.Y
    return {
        "spmm": lambda: spmm(A, Y),
        "spmm max": lambda: spmm(A, Y, reduce="max"),
        "sddmm": lambda: sddmm(A, X, Y, weighted=False),
        "sigmoid": lambda: fusedmm(A, X, Y, "sigmoid"),
        "attention": lambda: attention(A, X, Y, Y),
    }


def limit_call(inputs: Inputs) -> Timed:
    """Return a loop that only loads each edge's neighbour row, at its best prefetch distance."""
    sparse = as_sparse(inputs.A)
    sparse.check()
    load_rows = functools.partial(
        driver.run_limit, kernels_for(inputs.Y.dtype).LIMIT, sparse, inputs.Y, default_threads
    )
    return fastest({str(edges): functools.partial(load_rows, edges) for edges in _LIMIT_DISTANCES})


def _numbers(result: Any) -> Array:
    return np.asarray(result.data if isinstance(result, scipy.sparse.csr_array) else result)


def check_agreement(work: str, peer: str, ours: object, theirs: object) -> None:
    """Raise unless every row, or every edge, agrees to within float32's rounding of a long sum."""
    mine = _numbers(ours)
    other = _numbers(theirs).reshape(mine.shape)
    error = np.abs(mine - other).reshape(len(mine), -1).max(axis=1)
    scale = np.abs(mine).reshape(len(mine), -1).max(axis=1) + 1
    if not (error <= 1e-3 * scale).all():
        raise ArithmeticError(f"{work}: fusedmm and {peer} differ by up to {error.max():.3g}")
