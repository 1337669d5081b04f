"""The tables of the manual's page on whole programs."""

from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, inverted, over, summary, table
from jobs import JOBS

SETTINGS = ("between BLAS calls", "busy process", "thread pool", "process pool")


def grid_rows(corner: str, columns: dict[str, dict[str, float]]) -> Iterator[list[str]]:
    yield [corner, *columns]
    for case in next(iter(columns.values())):
        yield [case, *(f"{figures[case]:.2f}" for figures in columns.values())]
    yield ["**Mean**", *(summary("", figures)[1] for figures in columns.values())]


def reorder_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Graph, d", "Shuffled", "RCM", "``reorder``", "Its cost, in products"]
    for case in cases(runs, "reorder"):
        ratios = case["ratios"]
        times = (each / ratios["original"] for each in (ratios["shuffled"], ratios["RCM"], 1))
        cost = case["reordering"] / (case["seconds"] * ratios["original"])
        yield [case["case"], *(f"{time:.2f}" for time in times), f"{cost:.0f}"]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    sharing = {name: inverted(over(runs, name, "workers=1")) for name in SETTINGS}
    return {
        "solvers": [table(grid_rows("Matrix", {job: over(runs, job, "SciPy") for job in JOBS}))],
        "sharing": [table(grid_rows("Kernel, matrix", sharing))],
        "reorder": [table(reorder_rows(runs))],
    }
