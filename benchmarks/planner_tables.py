"""The tables of the manual's page on plans and sparse products."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, table, verdict

KINDS = ("blocks", "tiles", "both", "reordering", "prefetch", "panels", "slices", "diagonals")


def summary(
    text: str, figures: dict[str, float], goal: float | None = None, is_cost: bool = False
) -> list[str]:
    mean = statistics.geometric_mean(figures.values())
    worst = (max if is_cost else min)(figures, key=figures.__getitem__)
    spread = f"{figures[worst]:.2f} ({worst})" if len(figures) > 1 else ""
    return [text, f"{mean:.2f}", spread, verdict(mean, goal, is_cost)]


def over(runs: Sequence[Any], work: str, *peers: str, ours: str = "") -> dict[str, float]:
    """The fastest peer's time over ours, or over that of another of our calls."""
    return {
        case["case"]: min(case["ratios"][peer] for peer in peers) / case["ratios"].get(ours, 1)
        for case in cases(runs, work)
    }


def plain_seconds(case: Any) -> float:
    return case["seconds"] * case["ratios"]["plain"]


def planning_in_calls(runs: Sequence[Any]) -> dict[str, float]:
    products = {case["case"]: case for case in cases(runs, "tuned spmm")}
    return {
        name: case["planning"] / plain_seconds(products[f"{name.split(',')[0]}, 128"])
        for name, case in products.items()
    } | {case["case"]: case["planning"] / case["spmm"] for case in cases(runs, "tuned spmv")}


def target_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    spmm, fused = over(runs, "tuned spmm", "MKL"), over(runs, "tuned fused", "plain")
    planned = [over(runs, f"tuned {work}", "planned") for work in ("spmm", "spmv", "fused")]
    yield ["Figure", "Mean", "Worst case", "Target"]
    yield summary("tuned ``spmm`` over MKL", spmm, 1.5)
    yield summary("the same, dense-social, 128", {"": spmm["dense-social, 128"]}, 2)
    yield summary("tuned ``spmm`` over prepared MKL", over(runs, "tuned spmm", "prepared MKL"))
    for work, goal in (("sigmoid", 1.7), ("attention", 1.7), ("sddmm", None)):
        yield summary(f"tuned {work} over unplanned, dense-social, 128", {"": fused[work]}, goal)
    yield summary("``plan``: time over ``tune``'s", planned[0] | planned[1] | planned[2], 1.1, True)
    yield summary("planning, in plain ``spmm`` calls at d = 128", planning_in_calls(runs), 20, True)
    plain = over(runs, "tuned spmv", "SciPy", "MKL", ours="plain")
    yield summary("plain ``spmv`` over the faster of SciPy and MKL", plain, 1.4)
    yield summary("tuned ``spmv`` over SciPy", over(runs, "tuned spmv", "SciPy"), 2)
    yield summary(
        "tuned ``spmv`` over prepared MKL", over(runs, "tuned spmv", "prepared MKL"), 1.15
    )
    fastest = over(runs, "spgemm", "SciPy", "MKL", "GraphBLAS")
    yield summary("``spgemm`` over the fastest peer", fastest, 1.5)
    yield summary("``top_k=10`` over sparse_dot_topn", over(runs, "top_k", "sparse_dot_topn"), 1.3)
    yield summary("CSC to CSR over SciPy's ``tocsr``", over(runs, "conversion", "SciPy"))


def tuned_rows(runs: Sequence[Any], work: str) -> Iterator[list[str]]:
    others = list(cases(runs, work)[0]["ratios"])
    yield ["Case", "Choice", "Tuned, ms", *others, "Planning, ms", "Pays after"]
    for case in cases(runs, work):
        ratios = case["ratios"]
        saved = case["seconds"] * (ratios["plain"] - ratios["planned"])
        gains = saved > 0 and not case["tuned"].startswith("plain")
        yield [
            case["case"],
            case["tuned"].removesuffix(" columns"),
            f"{case['seconds'] * 1e3:.3g}",
            *(f"{ratios[other]:.2f}" for other in others),
            f"{case['planning'] * 1e3:,.1f}",
            f"{math.ceil(case['planning'] / saved)} calls" if gains else "",
        ]


def ratio_rows(runs: Sequence[Any], work: str, ours: str = "fusedmm") -> Iterator[list[str]]:
    others = list(cases(runs, work)[0]["ratios"])
    yield ["Matrix", f"{ours}, ms", *others]
    for case in cases(runs, work):
        ratios = (f"{case['ratios'][other]:.2f}" for other in others)
        yield [case["case"], f"{case['seconds'] * 1e3:,.1f}", *ratios]


def strategy_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Matrix, d", *KINDS]
    for case in cases(runs, "strategies"):
        gains = (case["gains"].get(kind) for kind in KINDS)
        yield [case["case"], *("" if gain is None else f"{gain:.2f}" for gain in gains)]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    return {
        "planner-targets": [table(target_rows(runs))],
        "tuned": [
            f".. rubric:: {title}\n\n{table(tuned_rows(runs, f'tuned {work}'))}"
            for work, title in (("spmm", "spmm"), ("spmv", "spmv"), ("fused", "dense-social, 128"))
        ],
        "strategies": [table(strategy_rows(runs))],
        "spgemm": [table(ratio_rows(runs, "spgemm")), table(ratio_rows(runs, "top_k", "top_k=10"))],
        "gcn-epoch": [table(ratio_rows(runs, "gcn epoch", "Tuned"))],
    }
