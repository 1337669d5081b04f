"""Starts Force2Vec's compiled loop, and comes back to it until the epochs are done."""

import dataclasses
import math

import numpy as np

from fusedmm._core.aliases import Array, Limit
from fusedmm._core.conversion import as_sparse
from fusedmm._core.dtypes import FLOAT32
from fusedmm._core.pattern import NAMED_PATTERNS
from fusedmm._core.progress import progress_bar
from fusedmm._core.sparse import Sparse, changed_meanwhile
from fusedmm._graphs.links import by_edge, weighted_edges
from fusedmm._kernels import driver, kernels_for
from fusedmm._kernels.graph.training import Training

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
    most_pull: int | None = None  # without walks, a row pulls no harder than this many edges
    step: float
    decay: float  # of the step, in each epoch
    has_set_steps: bool  # a vertex moves by `step`, not by `step` times its force


def train(
    A: Sparse,
    weighted: bool,
    start: Array | None,
    settings: Settings,
    generator: np.random.Generator,
    progress: bool,
    limit: Limit,
) -> Array:
    """`A` is square and checked."""
    if start is None:
        # Dot products must start near 0: the sigmoid's gradient cannot clear away more noise.
        reach = 0.1 / settings.dim if settings.model == "sigmoid" else 1
        Z = uniform((A.shape[0], settings.dim), reach, generator)
    else:
        Z = driver.empty(start.shape, FLOAT32)
        Z[...] = start
        if settings.epochs:
            _part_twins(Z, generator)
    if len(Z) == 0:
        return Z
    A, weights = _with_shares(A, settings.walk_length > 0) if weighted else (A, None)
    if settings.most_pull is not None:
        A, weights = _with_bounded_pull(A, weights, settings.most_pull)
    attraction = "one_minus_sigmoid" if settings.model == "sigmoid" else settings.model
    training = Training(
        kernels_for(FLOAT32),
        A,
        weights,
        _walk_starts(A, settings.walk_length) if settings.walk_length else None,
        NAMED_PATTERNS[attraction].codes,
        Z,
        settings,
        int(generator.integers(2**63)),
        limit,
    )
    with progress_bar(progress, settings.epochs, "epoch") as advance:
        while (before := training.epoch) < settings.epochs:
            if not training.advance(settings.epochs, _SLICE_SECONDS):
                raise changed_meanwhile()
            advance(training.epoch - before)
    if not math.isfinite(Z.min()) or not math.isfinite(Z.max()):
        remedy = "a lower one" if start is None else "a lower one, or smaller numbers in init"
        raise ValueError(
            f"learning_rate is {settings.step}, at which training diverged; expected {remedy}"
        )
    return Z


def uniform(shape: tuple[int, int], reach: float, generator: np.random.Generator) -> Array:
    Z = driver.empty(shape, FLOAT32)
    for first in range(0, Z.size, _DRAWN_AT_ONCE):  # in parts, so that Ctrl-C gets through
        part = Z.reshape(-1)[first : first + _DRAWN_AT_ONCE]
        generator.random(dtype=np.float32, out=part)
        part -= 0.5
        part *= 2 * reach
    return Z


def _part_twins(Z: Array, generator: np.random.Generator) -> None:
    """Vertices at one place exert no force on each other, and share their negatives."""
    factors = np.random.default_rng(0).integers(2**63, size=Z.shape[1], dtype=np.uint64)
    hashes = np.einsum("ij,j->i", Z.view(np.uint32), factors)
    is_twin = np.ones(len(Z), bool)
    is_twin[np.unique(hashes, return_index=True)[1]] = False
    reach = 1e-3 * (np.abs(Z[is_twin]).max(initial=0) or 1)
    Z[is_twin] += uniform((int(is_twin.sum()), Z.shape[1]), reach, generator)


def _with_shares(A: Sparse, has_walks: bool) -> tuple[Sparse, Array]:
    """The edges that weigh anything, and each one's weight over its row's mean.

    A vertex is then pulled as hard as without weights, so the learning rate suits any unit.
    """
    edges = weighted_edges(A)
    means = edges.sum(axis=1, dtype=np.float64) / np.maximum(np.diff(edges.indptr), 1)
    shares = edges.data / by_edge(edges, means)
    if not has_walks:
        return as_sparse(edges), shares.astype(np.float32)
    running = np.concatenate([[0], np.cumsum(shares)])
    return as_sparse(edges), running[1:] - by_edge(edges, running[edges.indptr[:-1]])


def _with_bounded_pull(A: Sparse, shares: Array | None, most: int) -> tuple[Sparse, Array | None]:
    """Scale the shares of each row of over `most` edges to add up to `most`. None is all ones."""
    degrees = np.diff(A.indptr)
    if degrees.max() <= most:
        return A, shares
    scales = np.repeat((most / np.maximum(degrees, most)).astype(np.float32), degrees)
    if shares is not None:
        scales *= shares
    return Sparse(A.shape, A.nnz, A.indptr, A.indices, scales), scales  # A may have another order


def _walk_starts(A: Sparse, walk_length: int) -> Array:
    if walk_length * A.shape[0] >= 2**60:
        raise ValueError(f"walk_length is {walk_length}; expected one that an epoch could finish")
    starts = np.zeros(A.shape[0] + 1, np.int64)
    np.cumsum(A.indptr[1:] > A.indptr[:-1], out=starts[1:])
    starts *= walk_length
    return starts
