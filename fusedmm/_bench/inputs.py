"""Matrices and features to time the kernels on."""

import codecs
import dataclasses
import gzip
import io
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from .._plan import plan
from .._typing import Array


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


def read_matrix(path: Path) -> scipy.sparse.csr_array:
    """A SciPy .npz or Matrix Market file as a checked CSR array."""
    name = path.name.lower()
    if not name.endswith((".npz", ".mtx", ".mtx.gz")):
        raise ValueError(f"{path}: expected a .npz, .mtx or .mtx.gz file")
    content = path.read_bytes()
    matrix: Any
    try:
        if name.endswith(".npz"):
            matrix = scipy.sparse.load_npz(io.BytesIO(content))
        else:
            text = gzip.decompress(content) if name.endswith(".gz") else content
            with warnings.catch_warnings():  # a sparse matrix or a sparse array: either will do
                warnings.filterwarnings("ignore", "The default value for `spmatrix`")
                matrix = scipy.io.mmread(io.BytesIO(text.removeprefix(codecs.BOM_UTF8)))
        dense = isinstance(matrix, np.ndarray)
        return plan(scipy.sparse.coo_array(matrix) if dense else matrix).tocsr()
    except (
        ValueError, TypeError, KeyError, OverflowError, EOFError, OSError, MemoryError,
        zipfile.BadZipFile, zlib.error,
    ) as error:  # fmt: skip
        raise ValueError(f"{path} cannot be read as a sparse matrix: {error}") from error


@dataclasses.dataclass(frozen=True)
class Inputs:
    """float32 operands, as ordinary NumPy and SciPy objects. Y is X if A is square."""

    A: scipy.sparse.csr_array
    X: Array
    Y: Array


def random_inputs(structure: scipy.sparse.csr_array, width: int) -> Inputs:
    """Random values on this structure, and features whose dot products have variance 1."""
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
