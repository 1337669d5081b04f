"""Edge functions beside the built-ins and PyTorch, and what compiling and calling them costs."""

import functools
import json
import os
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import suite
from peak_memory import with_peak_bytes
from scipy.special import expit

import fusedmm as fm
from fusedmm._bench.inputs import random_inputs
from fusedmm._core.timing import Contender, fastest

EXAMPLE = Path(__file__).parent.parent / "examples" / "edge_functions.py"
gallery = runpy.run_path(str(EXAMPLE))["gallery"]
NAMES = list(gallery(scipy.sparse.eye_array(1)))
each_of_three = pytest.mark.parametrize("name", ["mlp", "gated_gcn", "gine"])


def assert_agree(ours, theirs):
    assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize("width", suite.WIDTHS)
@pytest.mark.parametrize("graph", suite.GRAPHS)
@pytest.mark.parametrize("work", ["sigmoid", "attention"])
def test_beside_a_built_in(race, work, graph, width):
    inputs = random_inputs(suite.graph(graph), width)
    A, X = inputs.A, inputs.X
    if work == "sigmoid":
        built_in = functools.partial(fm.fusedmm, A, X, X, "sigmoid")
        arguments, reduce = (lambda a, x, y: a * expit(x @ y) * y, fm.edges(A.data)), "sum"
    else:
        built_in = functools.partial(fm.attention, A, X, X, X)
        arguments, reduce = (lambda q, k: (q @ k * width**-0.5, k),), "softmax"

    def ours():
        return fm.aggregate(A, *arguments, fm.rows(X), fm.cols(X), reduce=reduce)

    assert_agree(ours(), built_in())
    race(f"{work} as a function", f"{graph}, {width}", ours, {"built-in": built_in})


def on_tensors(name, requires_grad):
    """Our call and each of PyTorch's, on the same tensors; and those tensors."""
    torch, scatter = pytest.importorskip("torch"), pytest.importorskip("scatter")
    import fusedmm.torch as ft

    A = suite.graph("blogcatalog")
    entry, tensors = gallery(A, 128)[name](), {}

    def as_tensor(operand):
        given = getattr(operand, "given", operand)
        tensor = tensors.setdefault(id(given), torch.tensor(given, requires_grad=requires_grad))
        return tensor if given is operand else type(operand)(operand.side, tensor)

    entry = entry._replace(operands=tuple(map(as_tensor, entry.operands)))
    arguments = *scatter.ends(A), *tensors.values()
    ways = [functools.partial(way, *arguments) for way in scatter.WAYS[name]]
    compiled = [functools.partial(torch.compile(way), *arguments) for way in scatter.WAYS[name]]
    peers = {"PyTorch": ways, "torch.compile": compiled}
    return functools.partial(entry, A, ft), peers, list(tensors.values())


@each_of_three
def test_forward(race, name):
    ours, peers, _ = on_tensors(name, False)
    peers = {peer: fastest(dict(enumerate(ways))) for peer, ways in peers.items()}
    for theirs in peers.values():
        assert_agree(ours(), theirs())
    race("function forward", name, ours, peers)


@each_of_three
def test_forward_and_backward(race, name):
    torch = pytest.importorskip("torch")
    forward, peers, tensors = on_tensors(name, True)
    G = torch.randn_like(forward())

    def step(call):
        return lambda: torch.autograd.grad(call(), tensors, G)

    peers = {peer: fastest(dict(enumerate(map(step, ways)))) for peer, ways in peers.items()}
    for theirs in peers.values():
        for found, wanted in zip(step(forward)(), theirs(), strict=True):
            # Near-ties under max, and signs next to 0, may fall the other way.
            assert (found - wanted).norm() <= 1e-2 * wanted.norm()
    race("function step", name, step(forward), peers)


_FIRST_CALL = """
import json, runpy, sys, time, scipy.sparse
A = scipy.sparse.random_array((20, 20), density=0.25, format="csr", random_state=0)
entry = runpy.run_path(sys.argv[1])["gallery"](A, 128)[sys.argv[2]]()
start = time.perf_counter()
entry(A)
print(time.perf_counter() - start)
"""


@pytest.mark.parametrize("name", NAMES)
def test_the_gallery(benchmark, name, tmp_path):
    def in_a_new_process(cache):
        command = sys.executable, "-c", _FIRST_CALL, EXAMPLE, name
        environment = os.environ | {"FUSEDMM_CACHE_DIR": str(tmp_path / cache)}
        return json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))

    def median_seconds(call):
        contender = Contender(call)
        for _ in range(5):
            contender.take_turn()
        return contender.median

    def measure():
        pairs = [[in_a_new_process(str(k)) for _ in range(2)] for k in range(5)]
        first, later = map(statistics.median, zip(*pairs, strict=True))
        tiny = scipy.sparse.random_array((20, 20), density=0.25, format="csr", random_state=0)
        call = median_seconds(functools.partial(gallery(tiny, 16)[name](), tiny))
        A = suite.graph("blogcatalog")
        entry = gallery(A, 128)[name]()
        seconds = median_seconds(lambda: entry(A))
        result_bytes, peak = with_peak_bytes(lambda: entry(A).nbytes)
        return {
            "first": first,
            "later": later,
            "call": call,
            "seconds": seconds,
            "extra_bytes": peak - result_bytes,
        }

    benchmark.extra_info.update(work="gallery", case=name, **benchmark.pedantic(measure))


@pytest.mark.parametrize("name", ["gcn", "mlp"])
@pytest.mark.parametrize("graph", ["blogcatalog", "dense-social"])
def test_feature_tiles(race, graph, name):
    A = suite.graph(graph)
    entry = gallery(A, 128)[name]()
    tiled = {
        str(tile): functools.partial(entry, A, schedule=fm.Schedule(feature_tile=tile))
        for tile in (16, 32, 64)
    }
    for call in tiled.values():
        assert_agree(call(), entry(A))
    race("feature tiles", f"{name}, {graph}", lambda: entry(A), tiled)
