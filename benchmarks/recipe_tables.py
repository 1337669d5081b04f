"""The tables of the manual's page on scikit-learn and similarity joins."""

from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, over, table
from job_tables import grid_rows
from planner_tables import ratio_rows

SIZES = (10, 1000, 30_000, 1_000_000)


def estimator_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Estimator", "newsgroups, s", "Times as fast", "amazon-book, s", "Times as fast"]
    both = (cases(runs, f"accelerate, {name}") for name in ("newsgroups", "amazon-book"))
    for pair in zip(*both, strict=True):
        figures = (f"{x:.2f}" for case in pair for x in (case["seconds"], case["ratios"]["SciPy"]))
        yield [f"``{pair[0]['case']}``", *figures]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    products = {f"{size:,} entries": over(runs, f"one product, {size}", "SciPy") for size in SIZES}
    return {
        "estimators": [table(estimator_rows(runs))],
        "products": [table(grid_rows("Product", products))],
        "joins": [table(ratio_rows(runs, "join"))],
        "triangles": [table(ratio_rows(runs, "triangles"))],
        "repeated": [table(ratio_rows(runs, "repeated", "Repeated"))],
    }
