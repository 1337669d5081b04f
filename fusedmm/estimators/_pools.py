"""Limits the threads of the libraries that the estimators call."""

import contextlib
import functools
from typing import Any

import threadpoolctl


@functools.cache
def _controller() -> Any:
    return threadpoolctl.ThreadpoolController()  # to find the libraries takes milliseconds


def one_thread(api: str) -> contextlib.AbstractContextManager[object]:
    """Keep "blas" or "openmp" on one thread, where a result's bits depend on their number."""
    limiter: contextlib.AbstractContextManager[object] = _controller().limit(limits=1, user_api=api)
    return limiter
