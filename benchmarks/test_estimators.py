"""UMAP beside umap-learn, and ALS beside implicit."""

import statistics
import subprocess
import sys
import time

import numpy as np
import pictures
import points
import pytest
import scipy.sparse
import suite
import threadpoolctl
from peak_memory import with_peak_bytes

import fusedmm as fm
from fusedmm.estimators import ALS, UMAP

pytestmark = pytest.mark.filterwarnings("ignore")  # the peers' own


def in_turns(calls, turns):
    """Return each call's median seconds and its last result. All have been warmed up."""
    seconds, results = {name: [] for name in calls}, {}
    for _ in range(turns):
        for name, call in calls.items():
            start = time.perf_counter()
            results[name] = call()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}, results


@pytest.mark.parametrize("name", points.SETS)
def test_umap(benchmark, name):
    umap = pytest.importorskip("umap")
    X, classes = points.points(name)
    fastest = umap.UMAP(compatibility_layout=False)
    for model in (umap.UMAP(), fastest, UMAP()):
        model.fit(X[:20_000])  # which compiles
    fits = {
        "fusedmm": lambda: UMAP(random_state=0).fit_transform(X),
        "fastest": lambda: fastest.fit_transform(X),
        "default": lambda: umap.UMAP().fit_transform(X),
        "layout": lambda: fm.layout(fastest.graph_, model="umap", rng=0),
        "optimiser": lambda: fastest._fit_embed_data(
            X, None, "recursive", np.random.RandomState(0)
        ),
    }
    seconds, places = benchmark.pedantic(in_turns, (fits, 5 if len(X) < 10**5 else 1))
    places["student_t"] = fm.layout(fastest.graph_, model="student_t", rng=0)
    scores = {
        kind: [pictures.accuracy(Y, classes), pictures.recall(Y, X), pictures.fill(Y)]
        for kind, Y in places.items()
        if kind not in ("layout", "optimiser")
    }
    ratios = {peer: seconds[peer] / seconds["fusedmm"] for peer in ("fastest", "default")}
    benchmark.extra_info.update(
        work="umap",
        case=name,
        seconds=seconds["fusedmm"],
        ratios=ratios | {"optimiser": seconds["optimiser"] / seconds["layout"]},
        scores=scores,
    )


def test_the_first_fit(benchmark, tmp_path):
    np.save(tmp_path / "X.npy", points.points("newsgroups")[0])
    code = "import numpy, fusedmm.estimators as e; e.UMAP().fit(numpy.load('X.npy'))"
    command = [sys.executable, "-c", code]
    benchmark.pedantic(subprocess.run, (command,), {"cwd": tmp_path, "check": True}, rounds=5)
    benchmark.extra_info.update(
        work="first fit", case="newsgroups", seconds=benchmark.stats["median"]
    )


def test_growth(benchmark):
    rng = np.random.default_rng(0)
    graphs = {
        f"{count:,}": UMAP(n_epochs=0, init="random").fit(rng.random((count, 4), np.float32)).graph_
        for count in (10**5, 10**6)
    }
    calls = {name: lambda A=A: fm.layout(A, model="umap", rng=0) for name, A in graphs.items()}
    peak, A = with_peak_bytes(calls["1,000,000"])[1], graphs["1,000,000"]
    benchmark.extra_info.update(
        work="umap's growth",
        case="a cube",
        times=benchmark.pedantic(in_turns, (calls, 3))[0],
        memory=peak / sum(array.nbytes for array in (A.data, A.indices, A.indptr)),
    )


def held_out(R):
    """Split off a fifth of the entries."""
    is_held = np.random.default_rng(0).random(R.nnz) < 0.2
    parts = [R.copy(), R.copy()]
    for part, is_dropped in zip(parts, (is_held, ~is_held), strict=True):
        part.data[is_dropped] = 0
        part.eliminate_zeros()
    return parts


def recall(items, held):
    hits = np.take_along_axis(held.toarray() > 0, items, 1).sum(1)
    counts = np.diff(held.indptr)
    return float((hits[counts > 0] / counts[counts > 0]).mean())


@pytest.mark.parametrize("factors", [32, 64, 128])
@pytest.mark.parametrize("name", ["amazon-book", "newsgroups"])
def test_als(benchmark, name, factors):
    peer = pytest.importorskip("implicit.cpu.als")
    R, held = held_out(scipy.sparse.csr_matrix(suite.graph(name), dtype=np.float32))

    def theirs(iterations=15):
        with threadpoolctl.threadpool_limits(1, "blas"):  # as it asks
            model = peer.AlternatingLeastSquares(factors, iterations=iterations, random_state=0)
            model.fit(R, show_progress=False)
        return model

    calls = {"fusedmm": lambda: ALS(factors, random_state=0).fit(R), "implicit": theirs}
    theirs(1), calls["fusedmm"]()
    seconds, models = benchmark.pedantic(in_turns, (calls, 3))
    users = np.random.default_rng(0).choice(R.shape[0], 3000, replace=False)
    found = (
        models["fusedmm"].recommend(R[users], 20)[0],
        models["implicit"].recommend(users, R[users], 20)[0],
    )
    benchmark.extra_info.update(
        work="als",
        case=f"{name}, {factors}",
        seconds=seconds["fusedmm"],
        ratios={"implicit": seconds["implicit"] / seconds["fusedmm"]},
        recalls=[recall(items, held[users]) for items in found],
    )
