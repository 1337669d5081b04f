"""The tables that compare the embedding models, and the layouts."""

from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, table

MODELS = ("spectral", "ProNE", "ProNE, length 1.5", "student_t", "full pull", "walks", "sigmoid")


def score_rows(runs: Sequence[Any], title: str, key: str, digits: int) -> Iterator[list[str]]:
    yield [title, *(case["case"] for case in cases(runs, "scores, spectral"))]
    for model in MODELS:
        yield [model, *(f"{case[key]:.{digits}f}" for case in cases(runs, f"scores, {model}"))]


def spectral_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Graph", "Seconds", "Times as fast as ProNE", "Memory over the result's"]
    for case in cases(runs, "spectral"):
        yield [case["case"], f"{case['seconds']:.3f}", f"{case['ratios']['ProNE']:.1f}", ""]
    for case in cases(runs, "spectral alone"):
        yield [case["case"], f"{case['seconds']:.1f}", "", f"{case['memory']:.1f}"]


def layout_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield [
        "Graph",
        "Vertices",
        "Seconds",
        "Times as fast",
        "Stress",
        "sfdp's",
        "Neighbours",
        "sfdp's",
    ]
    for case in cases(runs, "layout"):
        pairs = zip(case["worst"], case["sfdp"], strict=True)
        times = f"{case['seconds']:.2f}", f"{case['ratios']['sfdp']:.1f}"
        scores = (f"{score:.3f}" for pair in pairs for score in pair)
        yield [case["case"], f"{case['vertices']:,}", *times, *scores]


def growth_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Seconds, by vertices", *(case["case"] for case in cases(runs, "growth, layout, grid"))]
    for work in ("layout, grid", "layout, social", "spectral, grid", "spectral, social"):
        yield [work, *(f"{case['seconds']:.2f}" for case in cases(runs, f"growth, {work}"))]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    scores = ("Micro-F1", "f1", 3), ("Link prediction, AUC", "auc", 3), ("Seconds", "seconds", 2)
    return {
        "quality": [table(score_rows(runs, *score)) for score in scores],
        "spectral": [table(spectral_rows(runs))],
        "layouts": [table(layout_rows(runs))],
        "scaling": [table(growth_rows(runs))],
    }
