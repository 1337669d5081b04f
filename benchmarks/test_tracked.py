"""The cases that regression.py tracks, which need no data.

A kernel runs beside the limit loop, and a whole job beside the same job on the SciPy matrix.
"""

import functools

import families
import ml_dtypes
import numpy as np
import pytest
import threadpoolctl
from jobs import JOBS

import fusedmm as fm
from fusedmm._bench.inputs import power_law_graph, random_inputs
from fusedmm._bench.works import limit_call, our_calls
from fusedmm._core import timing

# Name: vertices, edges drawn, width, threads.
GRAPHS = {"short rows": (20_000, 60_000, 32, 1), "long rows": (6_000, 150_000, 128, 2)}


def tracked_calls(inputs):
    A, X = inputs.A, inputs.X
    halved, heads = X.astype(ml_dtypes.bfloat16), X.reshape(len(X), 4, -1)
    values = np.ones((A.nnz, 4), np.float32)
    fused = functools.partial(fm.fusedmm, A, X, X)
    return {
        **our_calls(inputs),
        "spmm bfloat16": lambda: fm.spmm(A, halved),
        "spmm heads": lambda: fm.spmm(A, heads, values=values),
        "student_t": lambda: fused("student_t"),
        "any message": lambda: fused(fm.Pattern("add", "dot", "relu", "add_vec", "max")),
    }


@pytest.fixture(params=GRAPHS)
def graph(request):
    vertices, edges, width, threads = GRAPHS[request.param]
    inputs = random_inputs(power_law_graph(vertices, edges, skew=0.5), width)
    with threadpoolctl.threadpool_limits(threads, "openmp"):
        yield request.param, tracked_calls(inputs), limit_call(inputs)


@pytest.mark.parametrize("work", tracked_calls(random_inputs(power_law_graph(2, 1, 0), 4)))
def test_beside_the_limit(race, graph, work, monkeypatch):
    name, calls, limit = graph
    monkeypatch.setattr(timing, "_TURN_S", 0.01)  # many short turns follow the machine's drift
    race(work, name, calls[work], {"limit": limit}, turns=41)


@pytest.mark.parametrize("job", JOBS)
def test_beside_scipy(race, job):
    matrix_from, solve = JOBS[job]
    A = matrix_from(families.nearest(20_000, 12, is_sorted=True).astype(np.float64))
    race(job, "nearest neighbours", lambda: solve(fm.plan(A)), {"SciPy": lambda: solve(A)}, turns=9)


# The weakest kinds of case in sweep.py, each as a matrix and a width.
FORMATS = {
    "CSC": (lambda A: A.tocsc(), 1),
    "CSC, narrow": (lambda A: A.tocsc(), 3),
    "COO": (lambda A: A.tocoo(), 1),
    "BSR": (lambda A: families.with_unknowns(A[:1000], 6).tobsr((6, 6)), 1),
    "DIA": (lambda A: A.todia(), 1),
    "complex": (lambda A: A * 1j, 1),
    "int8": (lambda A: A.astype(np.int8), 1),
    "narrow": (lambda A: A.astype(np.float32), 2),
    "narrow, on blocks": (lambda A: families.with_unknowns(A[:4000], 3).astype(np.float32), 7),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_beside_scipy(race, name):
    converted, width = FORMATS[name]
    A = converted(families.stencil(40, 40, 40))
    X = np.ones((A.shape[1], width)[: 1 + (width > 1)], A.dtype)
    race(name, "grid", lambda: fm.spmm(A, X), {"SciPy": lambda: A @ X}, turns=9)


STRUCTURES = {
    "diagonals": lambda: families.stencil(30, 30, 30).todia(),
    "panels": lambda: families.with_unknowns(families.stencil(12, 12, 12), 4),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_sparse_product_beside_scipy(race, name):
    A = STRUCTURES[name]()
    race(f"spgemm, {name}", "grid", lambda: fm.spgemm(A, A), {"SciPy": lambda: A @ A}, turns=9)
