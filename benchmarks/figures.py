"""Finds figures among the runs in results.json, and lays them out."""

import statistics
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


def over(runs: Sequence[Any], work: str, *others: str, ours: str = "") -> dict[str, float]:
    """The fastest other's time over that of the timed call, or of another of `ours`."""
    found = [ratios(runs, work, other) for other in others]
    own = ratios(runs, work, ours)
    return {case: min(each[case] for each in found) / own.get(case, 1) for case in found[0]}


def inverted(figures: dict[str, float]) -> dict[str, float]:
    return {case: 1 / figure for case, figure in figures.items()}


def summary(text: str, figures: dict[str, float], is_cost: bool = False) -> list[str]:
    """The mean and the worst case. A cost is worst where it is largest."""
    worst = (max if is_cost else min)(figures, key=figures.__getitem__)
    spread = f"{figures[worst]:.2f} ({worst})" if len(figures) > 1 else ""
    return [text, f"{statistics.geometric_mean(figures.values()):.2f}", spread]


def speed_ups(rows: dict[str, dict[str, float]]) -> str:
    lines = (summary(text, figures) for text, figures in rows.items())
    return table([["Times as fast", "Mean", "Worst case"], *lines])


def costs(rows: dict[str, dict[str, float]]) -> str:
    lines = (summary(text, figures, is_cost=True) for text, figures in rows.items())
    return table([["Times as long", "Mean", "Worst case"], *lines])


def table(lazy_rows: Iterable[Sequence[str]]) -> str:
    rows = list(lazy_rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["=" * width for width in widths]
    lines = [rule, rows[0], rule, *rows[1:], rule]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)
