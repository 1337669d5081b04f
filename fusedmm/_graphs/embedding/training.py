"""Starts Force2Vec's compiled loop, and comes back to it until the epochs are done."""

import dataclasses
import math
from typing import Any

import numpy as np

from fusedmm._core.aliases import Array, Limit
from fusedmm._core.dtypes import FLOAT32
from fusedmm._core.pattern import NAMED_PATTERNS
from fusedmm._core.sparse import Sparse, changed_meanwhile
from fusedmm._kernels import driver, kernels_for

_SLICE_SECONDS = 0.1  # between looks at Ctrl-C and the progress bar
_DRAWN_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    dim: int
    model: str
    epochs: int
    batch_size: int
    negatives: int
    walk_length: int = 0
    step: float
    decay: float  # of the step, in each epoch
    has_set_steps: bool  # a vertex moves by `step`, not by `step` times its force
    full_force: float = 0  # but a force under this moves it by that much less
    repulsion: float = 1  # the weight of each negative


def train(A: Sparse, settings: Settings, rng: Any, progress: bool, limit: Limit) -> Array:
    """`A` is square and checked."""
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng is {rng!r}; expected a seed from 0 up, or a Generator") from None
    Z = _start(A.shape[0], settings.dim, settings.model, generator)
    if len(Z) == 0:
        return Z
    attraction = "one_minus_sigmoid" if settings.model == "sigmoid" else settings.model
    training = driver.Training(
        kernels_for(FLOAT32),
        A,
        _walk_starts(A, settings.walk_length) if settings.walk_length else None,
        NAMED_PATTERNS[attraction].codes,
        Z,
        settings,
        int(generator.integers(2**63)),
        limit,
    )
    _run(training, settings.epochs, progress)
    if not math.isfinite(Z.min()) or not math.isfinite(Z.max()):
        raise ValueError(
            f"learning_rate is {settings.step}, at which training diverged; expected a lower one"
        )
    return Z


def _start(vertices: int, dim: int, model: str, generator: np.random.Generator) -> Array:
    # Dot products must start near 0: the sigmoid's gradient is too weak to clear away more noise.
    reach = 0.1 / dim if model == "sigmoid" else 1
    Z = driver.empty((vertices, dim), FLOAT32)
    for first in range(0, Z.size, _DRAWN_AT_ONCE):  # in parts, so that Ctrl-C gets through
        part = Z.reshape(-1)[first : first + _DRAWN_AT_ONCE]
        generator.random(dtype=np.float32, out=part)
        part -= 0.5
        part *= 2 * reach
    return Z


def _walk_starts(A: Sparse, walk_length: int) -> Array:
    if walk_length * A.shape[0] >= 2**60:
        raise ValueError(f"walk_length is {walk_length}; expected one that an epoch could finish")
    starts = np.zeros(A.shape[0] + 1, np.int64)
    np.cumsum(A.indptr[1:] > A.indptr[:-1], out=starts[1:])
    starts *= walk_length
    return starts


def _run(training: driver.Training, epochs: int, progress: bool) -> None:
    def advance() -> None:
        if not training.advance(epochs, _SLICE_SECONDS):
            raise changed_meanwhile()

    if progress:
        from tqdm import tqdm  # here, to keep `import fusedmm` light

        with tqdm(total=epochs, unit="epoch") as bar:
            while training.epoch < epochs:
                advance()
                bar.update(training.epoch - bar.n)
    while training.epoch < epochs:
        advance()
