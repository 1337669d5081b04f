"""fusedmm beside itself: other patterns, widths, dtypes and thread counts, and small calls."""

import functools

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
import suite
from peak_memory import with_peak_bytes

import fusedmm as fm
from fusedmm._bench.inputs import Inputs, random_inputs
from fusedmm._bench.works import our_calls

# A typical combination and one of the slowest, for each path through the kernels.
PATTERNS = {
    "student_t": "student_t",
    "linlog": "linlog",
    "add,none,relu,none,sum": fm.Pattern("add", "none", "relu", "none", "sum"),
    "min,none,leaky_relu,add_vec,min": fm.Pattern("min", "none", "leaky_relu", "add_vec", "min"),
    "min,dot,linlog,mul_vec,min": fm.Pattern("min", "dot", "linlog", "mul_vec", "min"),
    "mul,none,sigmoid,mul_col,sum": fm.Pattern("mul", "none", "sigmoid", "mul_col", "sum"),
    "min,none,linlog,mul_col,min": fm.Pattern("min", "none", "linlog", "mul_col", "min"),
}

each_graph = pytest.mark.parametrize("name", suite.GRAPHS)
each_width = pytest.mark.parametrize("width", suite.WIDTHS)


@each_width
@each_graph
def test_patterns(race, name, width):
    inputs = random_inputs(suite.graph(name), width)
    call = functools.partial(fm.fusedmm, inputs.A, inputs.X, inputs.Y)
    others = {label: functools.partial(call, pattern) for label, pattern in PATTERNS.items()}
    race("patterns", f"{name}, {width}", functools.partial(call, "sigmoid"), others)


@each_width
@each_graph
def test_attention(race, name, width):
    inputs = random_inputs(suite.graph(name), width)
    A, X, V, calls = inputs.A, inputs.X, inputs.Y.copy(), our_calls(inputs)
    X8, V8 = X.reshape(len(X), 8, -1), V.reshape(len(V), 8, -1)
    others = {
        "one head": calls["attention"],
        "one head, V apart": lambda: fm.attention(A, X, X, V),
        "eight heads, V apart": lambda: fm.attention(A, X8, X8, V8),
    }
    race("attention variants", f"{name}, {width}", calls["sigmoid"], others)


@pytest.mark.parametrize("work", ["spmm", "sddmm", "sigmoid"])
@each_graph
def test_width_100(race, name, work):
    narrow, wide = (our_calls(random_inputs(suite.graph(name), d))[work] for d in (100, 128))
    race("d = 100", f"{name}, {work}", narrow, {"d = 128": wide})


@pytest.mark.parametrize("work", ["spmm", "sigmoid"])
@each_width
@pytest.mark.parametrize("name", suite.GENERATED)
def test_bfloat16(race, name, width, work):
    inputs = random_inputs(suite.graph(name), width)
    X = inputs.X.astype(ml_dtypes.bfloat16)
    halved = our_calls(Inputs(inputs.A, X, X))[work]
    race(f"bfloat16 {work}", f"{name}, {width}", halved, {"float32": our_calls(inputs)[work]})


def hub_graph():
    """One row holds 90% of the edges."""
    rng, vertices = np.random.default_rng(0), 2_000_000
    rows = np.concatenate([np.zeros(1_800_000, int), rng.integers(1, 20_000, 200_000)])
    entries = np.ones(vertices, np.float32), (rows, rng.permutation(vertices))
    return sp.coo_array(entries, (20_000, vertices)).tocsr()


@pytest.mark.parametrize("pattern", ["gcn", "sigmoid"])
@each_width
@pytest.mark.parametrize("name", [*suite.GRAPHS, "hub"])
def test_two_threads(race, name, width, pattern):
    inputs = random_inputs(hub_graph() if name == "hub" else suite.graph(name), width)
    call = functools.partial(fm.fusedmm, inputs.A, inputs.X, inputs.Y, pattern)
    race(
        "two threads, hub" if name == "hub" else "two threads",
        f"{name}, {width}, {pattern}",
        functools.partial(call, workers=2),
        {"one thread": functools.partial(call, workers=1)},
    )


@pytest.mark.parametrize("work", ["spmm", "sigmoid"])
def test_a_small_plan(race, work):
    inputs = random_inputs(sp.csr_array(sp.random(25, 25, 100 / 25**2, random_state=0)), 32)
    planned = our_calls(Inputs(fm.plan(inputs.A), inputs.X, inputs.Y))[work]
    race("100 edges", work, planned, {"SciPy": lambda: inputs.A @ inputs.Y}, turns=15)


@pytest.mark.parametrize("pattern", ["sigmoid", "mul,none,sigmoid,mul_col,sum"])
def test_memory(benchmark, pattern):
    inputs = random_inputs(suite.graph("dense-social"), 128)
    arguments = inputs.A, inputs.X, inputs.Y, PATTERNS.get(pattern, pattern)
    result, peak = with_peak_bytes(lambda: benchmark.pedantic(fm.fusedmm, arguments))
    benchmark.extra_info.update(
        work="memory",
        case=pattern,
        extra_bytes=peak - result.nbytes,
        message_bytes=inputs.A.nnz * inputs.Y[0].nbytes,
    )
