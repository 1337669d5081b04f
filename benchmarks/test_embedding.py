"""The training loop's speed and memory, and read_graph's speed."""

import functools
import importlib

import numpy as np
import pytest
import suite
from peak_memory import with_peak_bytes

import fusedmm as fm
from fusedmm._bench.inputs import power_law_graph
from fusedmm._bench.peers import installed_peers
from fusedmm._core.timing import fastest

# Every neighbour pulls in full, as in the peers' loops.
force2vec_embed = functools.partial(fm.embed, model="student_t", walk_length=0, rng=0)


def timed_epochs(A):
    """A call of enough epochs that drawing the start, which is timed too, weighs little."""
    epochs = max(50, 5_000_000 // A.nnz)
    return functools.partial(force2vec_embed, A, epochs=epochs), epochs


@pytest.mark.parametrize("peer", ["PyTorch", "DGL"])
@pytest.mark.parametrize("name", ["cora", "pubmed"])
def test_an_epoch_beside_a_loop(race, request, name, peer):
    if peer not in installed_peers() or peer not in (request.config.getoption("--peers") or [peer]):
        pytest.skip(f"{peer} is not installed, or not chosen")
    force2vec, A = importlib.import_module("force2vec"), suite.graph(name)
    start, ways = force2vec_embed(A, epochs=0), force2vec.WAYS[peer]
    for way in ways:  # the draws differ, so compare the attraction
        loop = force2vec.Loop(way, A, start, negatives=0)
        loop.epoch()
        np.testing.assert_allclose(loop.Z, force2vec_embed(A, epochs=1, negatives=0), atol=1e-5)
    theirs = fastest({way.__name__: force2vec.Loop(way, A, start).epoch for way in ways})
    ours, epochs = timed_epochs(A)
    race("epoch", name, ours, {peer: theirs}, turns=9, shares=epochs)


@pytest.mark.parametrize("name", ["pubmed", "blogcatalog"])
def test_a_pair_beside_the_kernel(race, benchmark, name):
    A = suite.graph(name)
    (ours, epochs), Z = timed_epochs(A), force2vec_embed(A, epochs=20)
    kernels_worth = epochs * (A.nnz + 5 * len(Z)) / A.nnz
    kernel = functools.partial(fm.fusedmm, A, Z, Z, "student_t")
    race("pair", name, ours, {"kernel": kernel}, turns=9, shares=kernels_worth)
    benchmark.extra_info["seconds"] /= A.nnz


@pytest.mark.parametrize("part", [8, 4, 2, 1])
def test_growth(benchmark, part):
    full = suite.GENERATED["sparse-social"]
    A = power_law_graph(full["vertices"] // part, full["edges"] // part, full["skew"])
    embedding_bytes, peak = with_peak_bytes(lambda: force2vec_embed(A, epochs=1).nbytes)
    benchmark.pedantic(force2vec_embed, (A,), {"epochs": 20}, rounds=3)
    graph_bytes = A.data.nbytes + A.indices.nbytes + A.indptr.nbytes
    benchmark.extra_info.update(
        work="growth",
        case=f"{A.shape[0]:,}",
        seconds=benchmark.stats["median"] / 20,
        pairs=A.nnz + 5 * A.shape[0],
        memory=(peak + graph_bytes) / (embedding_bytes + graph_bytes),
    )


@pytest.mark.parametrize("kind", ["integers", "weighted CSV", "names"])
def test_reading_ten_million_edges(race, tmp_path, kind):
    pandas, rng = importlib.import_module("pandas"), np.random.default_rng(0)
    ends = rng.integers(1_000_000, size=(10_000_000, 2))
    line = {"integers": "%d\t%d\n", "weighted CSV": "%d,%d,0.%d\n", "names": "user_%d user_%d\n"}[
        kind
    ]
    fields = np.column_stack([ends, ends.sum(1) % 1000])[:, : line.count("%")]
    path = tmp_path / "edges.txt"
    with path.open("w", encoding="utf-8") as file:
        for part in np.split(fields, 100):
            file.write(line * len(part) % tuple(part.ravel().tolist()))
    separator = {"integers": "\t", "weighted CSV": ",", "names": " "}[kind]
    theirs = functools.partial(pandas.read_csv, path, sep=separator, header=None)
    race("reading", kind, functools.partial(fm.read_graph, path), {"pandas": theirs})
    path.unlink()
