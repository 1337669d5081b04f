"""The tables of UMAP and ALS."""

from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, table

_KINDS = {
    "fusedmm": "UMAP",
    "student_t": "``student_t``",
    "fastest": "umap-learn, fastest",
    "default": "umap-learn, default",
}


def speed_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Points", "Our fit, s", "Default fit", "Fastest fit", "Fastest optimiser"]
    for case in cases(runs, "umap"):
        ratios = (case["ratios"][peer] for peer in ("default", "fastest", "optimiser"))
        yield [case["case"], f"{case['seconds']:.2f}", *(f"{ratio:.1f}" for ratio in ratios)]


def score_rows(runs: Sequence[Any], title: str, place: int, form: str) -> Iterator[list[str]]:
    found = cases(runs, "umap")
    yield [title, *(case["case"] for case in found)]
    for kind, name in _KINDS.items():
        yield [name, *(format(case["scores"][kind][place], form) for case in found)]


def scale_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    ((first,), (growth,)) = cases(runs, "first fit"), cases(runs, "umap's growth")
    yield ["Work", "Figure"]
    yield ["A new process that imports and fits newsgroups", f"{first['seconds']:.1f} s"]
    for count, seconds in growth["times"].items():
        yield [f"``layout`` of the graph of {count} points", f"{seconds:.2f} s"]
    yield ["The larger one's extra memory, over its graph's", f"{growth['memory']:.1f}"]


def als_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Matrix, factors", "Our fit, s", "Times as fast", "Recall@20", "implicit's"]
    for case in cases(runs, "als"):
        times = f"{case['seconds']:.2f}", f"{case['ratios']['implicit']:.1f}"
        yield [case["case"], *times, *(f"{recall:.4f}" for recall in case["recalls"])]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    scores = ("Accuracy", 0, ".3f"), ("Recall", 1, ".3f"), ("Fill", 2, ",")
    return {
        "umap": [table(speed_rows(runs))],
        "umap-scores": [table(score_rows(runs, *score)) for score in scores],
        "umap-scale": [table(scale_rows(runs))],
        "als": [table(als_rows(runs))],
    }
