"""The tables of the manual's page on plans and sparse products."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, costs, over, speed_ups, table

KINDS = ("blocks", "tiles", "both", "reordering", "prefetch", "panels", "slices", "diagonals")


def plain_seconds(case: Any) -> float:
    return case["seconds"] * case["ratios"]["plain"]


def planning_in_calls(runs: Sequence[Any]) -> dict[str, float]:
    products = {case["case"]: case for case in cases(runs, "tuned spmm")}
    return {
        name: case["planning"] / plain_seconds(products[f"{name.split(',')[0]}, 128"])
        for name, case in products.items()
    } | {case["case"]: case["planning"] / case["spmm"] for case in cases(runs, "tuned spmv")}


def summaries(runs: Sequence[Any]) -> list[str]:
    spmm, spmv = (functools.partial(over, runs, f"tuned {work}") for work in ("spmm", "spmv"))
    peers = "SciPy", "MKL", "GraphBLAS"
    faster = {
        "``spmm`` on a SciPy matrix as the C loop": spmm("C loop", ours="plain"),
        "``spmm`` on a plan as the C loop": spmm("C loop", ours="planned"),
        "``spmm`` on a plan as MKL": spmm("MKL", ours="planned"),
        "``spmm`` on a plan as prepared MKL": spmm("prepared MKL", ours="planned"),
        "``spmv`` on a SciPy matrix as the fastest peer": spmv(*peers, ours="plain"),
        "``spmv`` on a plan as the fastest peer": spmv(*peers, ours="planned"),
        "``spmv`` on a plan as prepared MKL": spmv("prepared MKL", ours="planned"),
        "``spgemm`` as the fastest peer": over(runs, "spgemm", *peers),
        "``top_k=10`` as sparse_dot_topn": over(runs, "top_k", "sparse_dot_topn"),
        "converting CSC as SciPy's ``tocsr``": over(runs, "conversion", "SciPy"),
    }
    planned = spmm("planned") | spmv("planned") | over(runs, "tuned fused", "planned")
    longer = {
        "a call on a plan as on a tuned plan": planned,
        "planning as one ``spmm`` at d = 128": planning_in_calls(runs),
    }
    return [speed_ups(faster), costs(longer)]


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
        yield [case["case"], f"{float(format(case['seconds'] * 1e3, '.3g')):,g}", *ratios]


def strategy_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Matrix, d", *KINDS]
    for case in cases(runs, "strategies"):
        gains = (case["gains"].get(kind) for kind in KINDS)
        yield [case["case"], *("" if gain is None else f"{gain:.2f}" for gain in gains)]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    return {
        "planner": summaries(runs),
        "tuned": [
            f".. rubric:: {title}\n\n{table(tuned_rows(runs, f'tuned {work}'))}"
            for work, title in (("spmm", "spmm"), ("spmv", "spmv"), ("fused", "dense-social, 128"))
        ],
        "strategies": [table(strategy_rows(runs))],
        "spgemm": [table(ratio_rows(runs, "spgemm")), table(ratio_rows(runs, "top_k", "top_k=10"))],
        "gcn-epoch": [table(ratio_rows(runs, "gcn epoch", "Tuned"))],
    }
