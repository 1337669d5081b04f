"""plain_loop.c as a peer, compiled for this processor and one width."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array
from fusedmm._core.threads import default_threads
from fusedmm._core.timing import Timed


@functools.cache
def _library(width: int) -> ctypes.CDLL:
    flags = "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", f"-DWIDTH={width}"
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "plain_loop.so")
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", built], check=True)
        return ctypes.CDLL(str(built))


def plain_product(A: scipy.sparse.csr_array, X: Array) -> Timed:
    """``A @ X`` into a new array. Both are float32, and the width is a multiple of 16."""
    arrays = A.indptr.astype(np.int32), A.indices.astype(np.int32), A.data, X
    addresses = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    run, shape, threads = _library(X.shape[1]).spmm, (A.shape[0], X.shape[1]), default_threads()

    def product(kept: object = arrays) -> Array:
        out = np.empty(shape, np.float32)
        run(shape[0], *addresses, ctypes.c_void_p(out.ctypes.data), threads)
        return out

    return product
