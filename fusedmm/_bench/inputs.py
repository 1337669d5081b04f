"""Matrices and features to time the kernels on."""

import dataclasses

import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array


def power_law_graph(
    vertices: int, edges: int, skew: float, seed: int = 0
) -> scipy.sparse.csr_array:
    """Draw both ends of each edge in proportion to ``rank ** -skew``; shuffle and symmetrise."""
    rng = np.random.default_rng(seed)
    popularity = np.arange(1, vertices + 1) ** -skew
    ranks = rng.choice(vertices, size=(2, edges), p=popularity / popularity.sum())
    ends = rng.permutation(vertices).astype(np.int32)[ranks]
    coordinates = ends.ravel(), ends[::-1].ravel()
    entries = np.ones(2 * edges, np.float32), coordinates
    return scipy.sparse.coo_array(entries, (vertices, vertices)).tocsr()


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The float32 operands of a benchmark, as NumPy and SciPy objects. Y is X if A is square."""

    A: scipy.sparse.csr_array
    X: Array
    Y: Array


def random_inputs(structure: scipy.sparse.csr_array, width: int) -> Inputs:
    """Draw random values on this structure, and features whose dot products have variance 1."""
    rng = np.random.default_rng(0)
    A = structure.astype(bool)
    A.sum_duplicates()  # some peers need the canonical form
    A.data = rng.random(A.nnz, np.float32)

    def features(rows: int) -> Array:
        drawn = rng.standard_normal((rows, width), np.float32)
        drawn *= width**-0.25
        return drawn

    Y = features(A.shape[1])
    return Inputs(A, Y if A.shape[0] == A.shape[1] else features(A.shape[0]), Y)


def least_bytes(structure: scipy.sparse.csr_array, width: int) -> int:
    """Return the size of the neighbours' features and of one result."""
    return 4 * width * sum(structure.shape)
