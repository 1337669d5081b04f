"""A real GPU if FUSEDMM_TEST_GPU is set, and otherwise the shim. The same tests run on both."""

import importlib
import os

import numpy as np
import pytest
import scipy.sparse as sp
from per_edge import is_marked, marked_like, unmarked

IS_REAL = bool(os.environ.get("FUSEDMM_TEST_GPU"))
cupy = importlib.import_module("cupy") if IS_REAL else importlib.import_module("shim").install()
if os.environ.get("FUSEDMM_TEST_GPU") == "unpooled":
    cupy.cuda.set_allocator(None)
cupy_sparse = importlib.import_module("cupyx.scipy.sparse")
needs_shim = pytest.mark.skipif(IS_REAL, reason="looks inside the shim")


def up(given):
    """Arrays and matrices go to the GPU as they are: unsorted, and with their duplicates."""
    if is_marked(given):
        return marked_like(given, up(unmarked(given)))
    if sp.issparse(given):
        places = [(up(given.row), up(given.col))] if given.format == "coo" else []
        places = places or [up(given.indices), up(given.indptr)]
        kind = getattr(cupy_sparse, f"{given.format}_matrix")
        return kind((up(given.data), *places), shape=given.shape)
    return cupy.asarray(given) if isinstance(given, np.ndarray) else given


def on_gpu(function, *args, **kwargs):
    """Call it with every array on the GPU, and fetch the result."""
    return function(*map(up, args), **{name: up(each) for name, each in kwargs.items()}).get()
