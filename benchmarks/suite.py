"""The graph and matrix suites: real ones from the folder that FUSEDMM_DATA names, two generated."""

import functools
import os
from pathlib import Path

import families
import numpy as np
import pytest
import scipy.sparse

from fusedmm._bench.inputs import power_law_graph

REAL = ("cora", "pubmed", "blogcatalog", "dblp-2010", "cnr-2000", "bcsstk32")
GENERATED = {
    "sparse-social": {"vertices": 1_138_499, "edges": 2_990_443, "skew": 0.66},
    "dense-social": {"vertices": 132_534, "edges": 10_000_000, "skew": 0.35},
}
GRAPHS = (*REAL, *GENERATED)
WIDTHS = (32, 128)
MATRICES = ("bcsstk32", "wave", "wang4", "lp_osa_60", "dblp-2010", "cnr-2000")


def data_file(name: str) -> Path:
    if not os.environ.get("FUSEDMM_DATA"):
        pytest.skip("FUSEDMM_DATA names no folder of real graphs")
    return Path(os.environ["FUSEDMM_DATA"], name)


@functools.cache
def graph(name: str) -> scipy.sparse.csr_array:
    if name in GENERATED:
        return power_law_graph(**GENERATED[name])
    if name in families.IRREGULAR:
        return families.IRREGULAR[name]()
    return scipy.sparse.csr_array(scipy.sparse.load_npz(data_file(f"{name}.npz")))


@functools.cache
def matrix(name: str) -> scipy.sparse.csr_array:
    """The structure with random float64 values, which cancel nowhere."""
    A = graph(name).astype(bool)
    A.sum_duplicates()
    A.data = np.random.default_rng(0).random(A.nnz) + 0.5
    return A
