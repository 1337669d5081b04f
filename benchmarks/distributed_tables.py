"""The tables of the manual's page on several machines, and its model of an epoch."""

from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, table

BYTES_A_ROW = 2 * 4 * (128 + 4 + 16 + 1)  # of the GAT in ranks.py: there and back, in float32
EDGES, CORES, BITS_A_SECOND = 1e9, 16, 25e9


def modelled(compute_seconds: float, rows: float, bits_a_second: float) -> float:
    return compute_seconds + 8 * rows * BYTES_A_ROW / bits_a_second


def alone(case: Any) -> float:
    return case["seconds"] * case["ratios"]["one process"]


def partition_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield [
        "Graph",
        '``"order"``',
        "Its seconds",
        '``"metis"``',
        "Plain METIS",
        "Its imbalance",
        "Random",
    ]
    for case in cases(runs, "partition"):
        order, metis, plain, random = (f"{rows:,}" for rows in case["rows"].values())
        imbalance = f"{case['edge_balance']['plain METIS']:.2f}"
        yield [case["case"], order, f"{case['seconds']:.1f}", metis, plain, imbalance, random]


def epoch_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield [
        "Model",
        "One process, s",
        "Two ranks, s",
        "Times as fast",
        "Memory of one of four ranks",
    ]
    for case in cases(runs, "ranks"):
        figures = alone(case), case["seconds"], case["ratios"]["one process"], case["memory"]
        yield [case["case"], *(f"{figure:.2f}" for figure in figures)]


def link_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Link", "Rows received", "Modelled, s", "Measured, s"]
    for case in cases(runs, "slow link"):
        seconds = modelled(alone(case) / 2, case["rows"], case["rate"]), case["seconds"]
        yield [
            f"{case['rate'] / 1e6:.0f} Mbit/s",
            f"{case['rows']:,}",
            *(f"{s:.2f}" for s in seconds),
        ]


def model_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield [
        "Machines",
        "GB each",
        "Compute, s",
        "Epoch, partitioned, s",
        "Epoch, split at random, s",
    ]
    (gat,) = (case for case in cases(runs, "ranks") if case["case"] == "GAT")
    for case in cases(runs, "model"):
        share = EDGES / case["edges"] / int(case["case"])
        compute = alone(gat) * share / CORES
        epochs = (modelled(compute, rows * EDGES, BITS_A_SECOND) for rows in case["rows_per_edge"])
        yield [
            case["case"],
            f"{gat['bytes'] * share / 1e9:.0f}",
            *(f"{s:.1f}" for s in (compute, *epochs)),
        ]


def dask_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["``P @ X``", "Seconds", "Times as fast as SciPy blocks"]
    for case in cases(runs, "dask"):
        yield [case["case"], f"{case['seconds']:.3f}", f"{case['ratios']['SciPy blocks']:.2f}"]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    makers = {
        "partitions": partition_rows,
        "ranks": epoch_rows,
        "link": link_rows,
        "machines": model_rows,
        "dask": dask_rows,
    }
    return {name: [table(rows(runs))] for name, rows in makers.items()}
