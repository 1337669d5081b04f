"""Turn pytest-benchmark's JSON files into the manual's results.json and tables."""

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance"


class Target(NamedTuple):
    text: str
    work: str
    other: str
    goal: float | None = None
    is_cost: bool = False  # the figure is a time that should be small, not a speed-up
    inverted: bool = False  # the figure is our time over the other's
    without: str | None = None


def pattern(label: str, goal: float | None) -> Target:
    return Target(f'``{label}``: time over "sigmoid"', "patterns", label, goal, is_cost=True)


TARGETS = [
    Target("``spmm`` over MKL, cora left out", "spmm", "MKL", 1.15, without="cora"),
    Target("``spmm`` over SciPy", "spmm", "SciPy", 5),
    Target("``spmm`` over PyTorch", "spmm", "PyTorch"),
    Target("``spmm`` over DGL", "spmm", "DGL"),
    Target('``spmm(reduce="max")`` over PyTorch', "spmm max", "PyTorch", 2.5),
    Target("``sddmm`` over PyTorch", "sddmm", "PyTorch", 2),
    Target('"sigmoid" over PyTorch\'s two steps', "sigmoid", "PyTorch", 4),
    Target('"sigmoid" over DGL', "sigmoid", "DGL", 15),
    Target('"sigmoid": time over the limit', "sigmoid", "limit", 2.5, is_cost=True, inverted=True),
    pattern("student_t", 1.2),
    pattern("linlog", 2),
    pattern("add,none,relu,none,sum", 2),
    pattern("min,none,leaky_relu,add_vec,min", 2),
    pattern("min,dot,linlog,mul_vec,min", 2),
    pattern("mul,none,sigmoid,mul_col,sum", None),
    pattern("min,none,linlog,mul_col,min", None),
    Target("d = 100: time over d = 128", "d = 100", "d = 128", 1, is_cost=True, inverted=True),
    Target("bfloat16 ``spmm`` over float32", "bfloat16 spmm", "float32", 1.4),
    Target('bfloat16 "sigmoid" over float32', "bfloat16 sigmoid", "float32", 1.4),
    Target("two threads over one", "two threads", "one thread", 1.7),
    Target("the same, one row with 90% of the edges", "two threads, hub", "one thread", 1.7),
]


def read_run(path: Path) -> dict[str, Any]:
    """What the manual needs, without the host's name or paths."""
    run = json.loads(
        path.read_text(encoding="utf-8"), parse_float=lambda x: float(f"{float(x):.4g}")
    )
    cases = [case["extra_info"] for case in run["benchmarks"]]
    for case in cases:
        case.pop("paired_ratios", None)
    return {"machine": run["machine_info"]["fusedmm"], "cases": cases}


def ratios(runs: Sequence[Any], work: str, other: str) -> dict[str, float]:
    """The other's time over ours in each case, from the first run that timed both."""
    found: dict[str, float] = {}
    for case in (case for run in runs for case in run["cases"]):
        if case["work"] == work and other in case.get("ratios", ()):
            found.setdefault(case["case"], case["ratios"][other])
    return found


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["=" * width for width in widths]
    lines = [rule, rows[0], rule, *rows[1:], rule]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def target_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Figure", "Mean", "Worst case", "Target"]
    for target in TARGETS:
        figures = {
            case: 1 / ratio if target.inverted else ratio
            for case, ratio in ratios(runs, target.work, target.other).items()
            if case.split(",")[0] != target.without
        }
        mean = statistics.geometric_mean(figures.values())
        worst = (max if target.is_cost else min)(figures, key=figures.__getitem__)
        verdict = "none"
        if target.goal is not None:
            met = mean <= target.goal if target.is_cost else mean >= target.goal
            verdict = (
                f"{'≤' if target.is_cost else '≥'} {target.goal}{'' if met else ', **missed**'}"
            )
        digits = 3 if target.goal and abs(mean - target.goal) < 0.005 else 2
        yield [target.text, f"{mean:.{digits}f}", f"{figures[worst]:.2f} ({worst})", verdict]


def case_rows(runs: Sequence[Any], work: str) -> Iterator[list[str]]:
    others = {
        name: ratios(runs, work, name) for name in ("SciPy", "MKL", "PyTorch", "DGL", "limit")
    }
    others = {name: found for name, found in others.items() if found}
    yield ["Graph, d", "fusedmm, ms", *others]
    for case in runs[0]["cases"]:
        if case["work"] == work:
            figures = (f"{found[case['case']]:.2f}" for found in others.values())
            yield [case["case"], f"{case['seconds'] * 1e3:.3g}", *figures]


def overhead_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Figure", "Measured", "Beside"]
    for case in runs[0]["cases"]:
        if case["work"] == "100 edges":
            microseconds = case["seconds"] * 1e6
            scipy = f"SciPy's ``@``: {microseconds * case['ratios']['SciPy']:.1f} µs"
            yield [f"{case['case']} on a 100-edge plan", f"{microseconds:.1f} µs", scipy]
        elif case["work"] == "memory":
            yield [
                f"extra memory, ``{case['case']}``, dense-social, 128",
                f"{case['extra_bytes'] / 1e6:,.0f} MB",
                f"its messages: {case['message_bytes'] / 1e6:,.0f} MB",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the full run, then any with more peers")
    runs = [read_run(path) for path in parser.parse_args().runs]
    sections = [table(list(target_rows(runs))), table(list(overhead_rows(runs)))]
    (PAGE / "targets.txt").write_text("\n".join(sections), encoding="utf-8")
    sections = [
        f".. rubric:: {work}\n\n{table(list(case_rows(runs, work)))}"
        for work in ("spmm", "spmm max", "sddmm", "sigmoid")
    ]
    (PAGE / "cases.txt").write_text("\n".join(sections), encoding="utf-8")
    (PAGE / "results.json").write_text(json.dumps(runs, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
