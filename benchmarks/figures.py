"""Finds figures among the runs in results.json, and lays them out."""

from collections.abc import Iterable, Sequence
from typing import Any


def cases(runs: Sequence[Any], work: str) -> list[Any]:
    """Each case from the first run that has it."""
    found: dict[str, Any] = {}
    for case in (case for run in runs for case in run["cases"]):
        if case["work"] == work:
            found.setdefault(case["case"], case)
    return list(found.values())


def ratios(runs: Sequence[Any], work: str, other: str) -> dict[str, float]:
    """The other's time over ours in each case, from the first run that timed both."""
    found: dict[str, float] = {}
    for case in (case for run in runs for case in run["cases"]):
        if case["work"] == work and other in case.get("ratios", ()):
            found.setdefault(case["case"], case["ratios"][other])
    return found


def verdict(figure: float, goal: float | None, is_cost: bool = False) -> str:
    if goal is None:
        return "none"
    met = figure <= goal if is_cost else figure >= goal
    return f"{'≤' if is_cost else '≥'} {goal}{'' if met else ', **missed**'}"


def table(lazy_rows: Iterable[Sequence[str]]) -> str:
    rows = list(lazy_rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["=" * width for width in widths]
    lines = [rule, rows[0], rule, *rows[1:], rule]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)
