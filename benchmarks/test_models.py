"""The embedding models beside ProNE: their scores, and the spectral model's time and memory."""

import functools

import prone
import pytest
import suite
from peak_memory import with_peak_bytes
from pictures import link_prediction

import fusedmm as fm
from fusedmm._graphs.embedding.classes import f1_scores
from fusedmm._io.labels import read_classes

LABELLED = ("blogcatalog", "ppi", "wikipedia", "cora", "citeseer", "pubmed")
embed = functools.partial(fm.embed, rng=0)
spectral = functools.partial(embed, model="spectral")
MODELS = {
    "spectral": spectral,
    "ProNE": prone.embed,
    "ProNE, length 1.5": lambda A: 1.5 * prone.embed(A),
    "student_t": functools.partial(embed, model="student_t"),
    "full pull": functools.partial(embed, walk_length=0),
    "walks": functools.partial(embed, walk_length=3, negatives=10, learning_rate=0.01, epochs=2200),
    "sigmoid": functools.partial(embed, model="sigmoid"),
}


@pytest.mark.parametrize("name", LABELLED)
@pytest.mark.parametrize("model", MODELS)
def test_scores(benchmark, model, name):
    A = suite.graph(name)
    nodes = list(map(str, range(A.shape[0])))
    classes = read_classes(suite.data_file(f"{name}.labels.npy"), nodes, "utf-8")
    auc = link_prediction(A, MODELS[model], model == "sigmoid")
    Z = benchmark.pedantic(MODELS[model], (A,))
    benchmark.extra_info.update(
        work=f"scores, {model}",
        case=name,
        seconds=benchmark.stats["median"],
        f1=f1_scores(Z, classes)[0],
        auc=auc,
    )


@pytest.mark.parametrize("name", [*LABELLED, "dblp-2010"])
def test_beside_prone(race, name):
    A = suite.graph(name)
    race("spectral", name, lambda: spectral(A), {"ProNE": lambda: prone.embed(A)})


def test_a_million_vertices(benchmark):
    A = suite.graph("sparse-social")
    size, peak = with_peak_bytes(lambda: spectral(A).nbytes)
    benchmark.pedantic(spectral, (A,), rounds=3)
    benchmark.extra_info.update(
        work="spectral alone",
        case="sparse-social",
        seconds=benchmark.stats["median"],
        memory=peak / size,
    )
