"""The spectral model: factorise the edges' mutual information, then diffuse the factors.

The two steps are ProNE's (Zhang et al., 2019). docs/embedding.rst gives the formulas.
"""

import itertools
import math

import numpy as np
import scipy.sparse

from fusedmm._api.aggregation import spmm
from fusedmm._core.aliases import Array
from fusedmm._core.dtypes import FLOAT32
from fusedmm._core.progress import Advance, progress_bar
from fusedmm._graphs.links import Links, by_edge, components, without_isolated
from fusedmm._kernels import driver

from .training import uniform

_LEAST_WIDTH = 32  # a few columns alone would all be spent on the largest hubs
_ROUNDS = 4  # of subspace iteration, with two products each
_HOPS = 2  # before the diffusion; an even number keeps what two-sided graphs have to say
_RIPPLE = 0.2  # the polynomial's relative distance from the diffusion that it stands for
_SPREAD = 0.65  # 1 keeps the principal axes' strengths, and 0 makes them all equal
_LENGTH = 1.5  # of a vector; at 1, scikit-learn's default penalty underfits


def spectral_vectors(
    links: Links,
    dim: int,
    start: Array | None,
    generator: np.random.Generator,
    progress: bool,
    workers: int | None,
) -> Array:
    """Return the spectral model's vectors, with zeros for an isolated vertex.

    If `start` is given, it is diffused in place of the factors.
    """
    vertices = links.shape[0]
    links, connected = without_isolated(links)
    if len(connected) == 0:
        return np.zeros((vertices, dim), np.float32)
    walk_length = _walk_length(links.nnz / len(connected))
    rates = _chebyshev_rates(walk_length)
    products = _HOPS + len(rates) - 1
    if start is None:
        products += 2 * _ROUNDS + 1
    with progress_bar(progress, products, "product") as advance:
        if start is None:
            width = min(max(dim, _LEAST_WIDTH), len(connected))
            X = _factors(_mutual_information(links), width, generator, advance, workers)
        else:
            X = start[connected] / (np.abs(start).max() or 1)
        X = _diffused(links, X, walk_length, rates, advance, workers)
        _set_lengths(X, 1)
        votes = _votes(links)
        X -= (np.einsum("i,ij->j", votes, X, dtype=np.float64) / votes.sum()).astype(np.float32)
        X *= np.sqrt(votes, dtype=np.float32)[:, None]
        X = _on_principal_axes(X, _SPREAD, dim)
        _set_lengths(X, _LENGTH)
    if X.shape == (vertices, dim):
        return X
    Z = np.zeros((vertices, dim), np.float32)
    Z[connected, : X.shape[1]] = X
    return Z


def _walk_length(mean_degree: float) -> float:
    """Return the mean length of the diffusion's walks.

    The fewer the edges, the further a walk must go to meet a vertex's community.
    """
    return min(max((70 / mean_degree) ** 2, 2.5), 300)


def _votes(links: Links) -> Array:
    """Return each vertex's weight in finding the centre and the principal axes.

    It grows with the component, so that thousands of tiny ones cannot outvote a large one.
    """
    component = components(links)
    sizes = np.bincount(component)
    votes: Array = sizes[component] / sizes.max()
    return votes


def _mutual_information(links: Links) -> Links:
    """Return the matrix of log(1 + an edge's weight over the weight that its degrees predict)."""
    degrees = links.sum(axis=1, dtype=np.float64)
    ratios = links.data * degrees.sum() / by_edge(links, degrees) / degrees[links.indices]
    return Links((np.log1p(ratios).astype(np.float32), links.indices, links.indptr), links.shape)


def _factors(
    F: Links, width: int, generator: np.random.Generator, advance: Advance, workers: int | None
) -> Array:
    """Return the leading eigenvectors by magnitude, as Halko, Martinsson and Tropp find them."""
    Q = uniform((F.shape[0], width), 1, generator)
    Y = spmm(F, Q, out=driver.empty(Q.shape, FLOAT32), workers=workers)
    advance(1)
    for _ in range(_ROUNDS):
        _on_principal_axes(Y, 0, width, Q)
        spmm(F, Q, out=Y, workers=workers)
        Y, Q = spmm(F, Y, out=Q, workers=workers), Y
        advance(2)
    _on_principal_axes(Y, 1 / 4, width, Q)  # Y has the eigenvalues' squares; this, their roots
    _set_lengths(Q, 1)
    return Q


def _on_principal_axes(Y: Array, spread: float, count: int, out: Array | None = None) -> Array:
    """Return the first `count` columns of U S ** spread, where U S Vᵀ is the SVD of Y."""
    squares, axes = np.linalg.eigh((Y.T @ Y).astype(np.float64))
    floor = 1e-7 * squares[-1] or 1  # below this, float32 has only noise, which must not grow
    squares, axes = np.maximum(squares[::-1][:count], floor), axes[:, ::-1][:, :count]
    scales = squares ** ((spread - 1) / 2) / squares[0] ** (spread / 2)
    if out is None:
        out = driver.empty((len(Y), len(scales)), FLOAT32)  # where blocks are kept, an idle one
    result: Array = np.matmul(Y, (axes * scales).astype(np.float32), out=out)
    return result


def _set_lengths(X: Array, length: float) -> None:
    norms = np.sqrt(np.einsum("ij,ij->i", X, X))
    X *= (length / np.where(norms > 0, norms, np.inf))[:, None]


def _chebyshev_rates(walk_length: float) -> list[float]:
    """Return the steps of Richardson's iteration for (I − aP) x = b, a being the chance to go on.

    They are the inverse roots of a Chebyshev polynomial, so their number grows only as the square
    root of the walks' length. Leja's order keeps the iterates small enough for float32.
    """
    chance = 1 - 1 / walk_length
    count = math.ceil(math.acosh(1 / _RIPPLE) / math.acosh(1 / chance))
    roots = 1 + chance * np.cos(np.pi * (np.arange(count) + 0.5) / count)
    rates, distances = [], roots.copy()
    for _ in roots:
        root = roots[distances.argmax()]
        rates.append(float(1 / root))
        distances *= np.abs(roots - root)
    return rates


def _diffused(
    links: Links,
    X: Array,
    walk_length: float,
    rates: list[float],
    advance: Advance,
    workers: int | None,
) -> Array:
    """Approximate (I − aP)⁻¹ P² X, up to a factor. X is overwritten."""
    degrees = links.sum(axis=1, dtype=np.float64)
    loops = (degrees / np.diff(links.indptr)).astype(np.float32)  # as heavy as a usual edge
    P = links + scipy.sparse.diags_array(loops, format="csr")
    P.data /= by_edge(P, (degrees + loops).astype(np.float32))
    diagonal = np.flatnonzero(P.indices == by_edge(P, np.arange(len(X), dtype=np.int32)))
    now, spare = driver.empty(X.shape, FLOAT32), driver.empty(X.shape, FLOAT32)
    for _ in range(_HOPS):
        X, now = spmm(P, X, out=now, workers=workers), X
        advance(1)
    # Each iterate is kept divided by its rate, so that a step is one product and one sum.
    now[...] = X
    for before, rate in itertools.pairwise(rates):
        values = P.data * np.float32(before * (1 - 1 / walk_length))
        values[diagonal] += before * (1 / rate - 1)
        now, spare = spmm(P, now, values=values, out=spare, workers=workers), now
        now += X
        advance(1)
    return now
