"""Checks the arguments that embed and layout share."""

from typing import Any, Literal

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.conversion import as_sparse
from fusedmm._core.dense import as_dense
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import thread_limit


def checked_model(model: object, known: tuple[str, ...]) -> str:
    if not isinstance(model, str) or model not in known:
        raise (ValueError if isinstance(model, str) else TypeError)(
            f"model is {model!r}; expected one of {', '.join(map(repr, known))}"
        )
    return model


def checked_start(init: object, shape: tuple[int, int]) -> Array | Literal["spectral"] | None:
    """Check `init`, and return it as a float32 array, "spectral" or None."""
    if init is None:
        return None
    if isinstance(init, str):
        if init != "spectral":
            raise ValueError(f"init is {init!r}; expected 'spectral' or an array")
        return "spectral"
    array = as_dense(init, "init")
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise TypeError(f"init has dtype {array.dtype}; expected real numbers")
    if array.shape != shape:
        raise ValueError(f"init has shape {array.shape}; expected {shape}")
    with np.errstate(over="ignore"):
        start = array.astype(np.float32, copy=False)
    if not np.isfinite(start).all():
        wrong = array[~np.isfinite(start)][0]
        raise ValueError(f"init holds {wrong}; expected numbers that are finite in float32")
    return start


def checked_generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng is {rng!r}; expected a seed from 0 up, or a Generator") from None


def checked_square(A: object, workers: int | None) -> Sparse:
    sparse = as_sparse(A, thread_limit(workers))
    if sparse.shape[0] != sparse.shape[1]:
        raise ValueError(f"A has shape {sparse.shape}; expected a square matrix")
    sparse.check()
    return sparse
