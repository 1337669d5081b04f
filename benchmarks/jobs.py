"""Whole programs that mix sparse products with dense algebra. Each takes a matrix or a plan."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg as solvers

from fusedmm._core.aliases import Array

Matrix = scipy.sparse.csr_array

ITERATIONS = 200  # at most; the grids would take thousands


def _start(*shape: int) -> Array:
    return np.random.default_rng(0).random(shape)


def _square(A: Matrix) -> Matrix:
    """A rectangular matrix becomes the graph of its rows and columns."""
    if A.shape[0] == A.shape[1]:
        return A
    return Matrix(scipy.sparse.bmat([[None, A], [A.T, None]]))


def _dominant(A: Matrix) -> Matrix:
    """A shifted Laplacian, scaled to a unit diagonal as a Jacobi preconditioner would."""
    A = A - scipy.sparse.diags(A.diagonal())
    scale = scipy.sparse.diags((1.01 * A.sum(axis=1) + 1e-3) ** -0.5)
    scaled = Matrix(scipy.sparse.identity(A.shape[0]) - scale @ A @ scale)
    scaled.sort_indices()
    return scaled


def symmetric(A: Matrix) -> Matrix:
    A = _square(A)
    return A + A.T


def positive_definite(A: Matrix) -> Matrix:
    return _dominant(symmetric(A))


def unsymmetric(A: Matrix) -> Matrix:
    return _dominant(_square(A))


def transitions(A: Matrix) -> Matrix:
    """Each column sums to 1, or is empty."""
    A = _square(A).copy()
    A.data /= A.sum(axis=0)[A.indices]
    return A


def cg(A: Any) -> Array:
    return solvers.cg(A, _start(A.shape[0]), rtol=1e-8, maxiter=ITERATIONS)[0]


def bicgstab(A: Any) -> Array:
    return solvers.bicgstab(A, _start(A.shape[0]), rtol=1e-8, maxiter=ITERATIONS)[0]


def gmres(A: Any) -> Array:
    return solvers.gmres(A, _start(A.shape[0]), rtol=1e-8, maxiter=ITERATIONS // 40)[0]


def eigsh(A: Any) -> Array:
    return solvers.eigsh(A, 6, v0=_start(A.shape[0]), tol=1e-4)[0]


def svds(A: Any) -> Array:
    return solvers.svds(A, 6, v0=_start(min(A.shape)), tol=1e-2)[1]


def lobpcg(A: Any) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that it stopped at maxiter
        return solvers.lobpcg(A, _start(A.shape[0], 6), maxiter=ITERATIONS // 10)[0]


def pagerank(A: Any) -> Array:
    ranks = np.full(A.shape[0], 1 / A.shape[0])
    for _ in range(ITERATIONS):
        before, ranks = ranks, 0.85 * (A @ ranks)
        ranks += (1 - ranks.sum()) / len(ranks)
        if np.abs(ranks - before).sum() < 1e-8:
            break
    return ranks


class Job(NamedTuple):
    matrix_from: Callable[[Matrix], Matrix]
    solve: Callable[[Any], Array]


JOBS = {
    "cg": Job(positive_definite, cg),
    "bicgstab": Job(unsymmetric, bicgstab),
    "gmres": Job(unsymmetric, gmres),
    "eigsh": Job(symmetric, eigsh),
    "svds": Job(Matrix, svds),
    "lobpcg": Job(symmetric, lobpcg),
    "PageRank": Job(transitions, pagerank),
}
