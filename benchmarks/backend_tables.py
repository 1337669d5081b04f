"""The tables of the back end of ``torch.compile``."""

from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, costs, inverted, over, table


def step_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Model", "fusedmm, ms", "Eager", "Inductor"]
    for case in cases(runs, "back end"):
        found = (case["ratios"].get(peer) for peer in ("eager", "Inductor"))
        figures = ("" if ratio is None else f"{ratio:.1f}" for ratio in found)
        yield [case["case"], f"{case['seconds'] * 1e3:.0f}", *figures]


def first_step_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Model", "First step, s", "Second step", "First in a later process", "Second"]
    for case in cases(runs, "first steps"):
        yield [case["case"], *(f"{seconds:.1f}" for seconds in (*case["first"], *case["later"]))]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    large = inverted(over(runs, "layer under the back end", "fuse"))
    small = inverted(over(runs, "molecule under the back end", "fuse"))
    rows = {
        "a step on tolokers": large,
        f"the {sum(x > 1.15 for x in large.values())} layers that lose over 15% there": {
            name: x for name, x in large.items() if x > 1.15
        },
        "inference on one molecule": small,
    }
    return {
        "backend": [table(step_rows(runs))],
        "backend-first": [table(first_step_rows(runs))],
        "backend-layers": [costs(rows)],
    }
