"""Measures the most memory that a call takes."""

import itertools
import tracemalloc
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fusedmm._kernels import driver

_Result = TypeVar("_Result")
_NEW_SIZES = itertools.count(2**29, 2**22)


def with_peak_bytes(call: Callable[[], _Result]) -> tuple[_Result, int]:
    """Return the call's result and its peak. The kernels' memory is NumPy's, which is traced."""
    # This frees the blocks that earlier calls have kept, whose reuse would not be counted.
    driver.empty((next(_NEW_SIZES),), np.dtype(np.uint8))
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
