"""layout beside Graphviz's sfdp, and how its time and the spectral model's grow."""

import functools
import math
import shutil

import numpy as np
import pictures
import pytest
import sfdp
import suite

import fusedmm as fm
from fusedmm._bench.inputs import power_law_graph

SEEDS = 10
SHAPES = {
    "grid, 100 by 100": lambda: pictures.grid(100, 100),
    "grid, 20 by 300": lambda: pictures.grid(20, 300),
    "binary tree": lambda: pictures.full_tree(16_383, 2),
    "random tree": lambda: pictures.random_tree(10_000),
    "roads": lambda: pictures.roads(10_000),
}
GROWING = {
    "grid": lambda vertices: pictures.grid(math.isqrt(vertices), math.isqrt(vertices)),
    "social": lambda vertices: power_law_graph(vertices, round(2.63 * vertices), 0.66),
}
CALLS = {"layout": fm.layout, "spectral": functools.partial(fm.embed, model="spectral")}


@pytest.mark.skipif(not shutil.which("sfdp"), reason="Graphviz is not installed")
@pytest.mark.parametrize("name", [*SHAPES, "wang4", "cora", "blogcatalog"])
def test_beside_sfdp(race, benchmark, tmp_path, name):
    A = SHAPES[name]() if name in SHAPES else abs(suite.graph(name))
    judge, theirs = pictures.Judge(A), []
    sfdp.write_dot(A, tmp_path / "graph.dot")
    peer = {"sfdp": lambda: theirs.append(sfdp.layout(tmp_path / "graph.dot", len(theirs) + 1))}
    race("layout", name, lambda: fm.layout(A, rng=0), peer)
    ours = np.array([judge(fm.layout(A, rng=seed)) for seed in range(SEEDS)])
    benchmark.extra_info.update(
        vertices=A.shape[0],
        worst=[ours[:, 0].max(), ours[:, 1].min()],
        sfdp=np.median(list(map(judge, theirs)), axis=0).tolist(),
    )


@pytest.mark.parametrize("vertices", [10_000, 100_000, 1_000_000])
@pytest.mark.parametrize("kind", GROWING)
@pytest.mark.parametrize("call", CALLS)
def test_growth(benchmark, call, kind, vertices):
    A = GROWING[kind](vertices)
    benchmark.pedantic(CALLS[call], (A,), {"rng": 0}, rounds=1 if vertices > 100_000 else 5)
    benchmark.extra_info.update(
        work=f"growth, {call}, {kind}", case=f"{vertices:,}", seconds=benchmark.stats["median"]
    )
