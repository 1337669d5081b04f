"""The tables of the sweep, and of the formats, numbers and widths."""

import collections
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, costs, inverted, over, speed_ups, table

_SLACK = 5e-6  # seconds


def _grouped(figures: dict[str, float]) -> dict[str, list[float]]:
    """Group the cases by their function, their interface and their format."""
    groups: list[dict[str, list[float]]] = [collections.defaultdict(list) for _ in range(3)]
    for name, figure in figures.items():
        function, interface, layout = (part for part in name.split(", ")[:3])
        keys = f"``{function.split()[0]}``", f"through {interface}", f"on {layout[:3].upper()}"
        for group, key in zip(groups, keys, strict=True):
            group[key].append(figure)
    return {"all": list(figures.values())} | {k: g[k] for g in groups for k in sorted(g)}


def summary_rows(large: dict[str, float]) -> Iterator[list[str]]:
    yield ["Times as fast", "Cases", "Mean", "Worst", "Cases under 1"]
    for name, found in _grouped(large).items():
        figures = f"{statistics.geometric_mean(found):.1f}", f"{min(found):.2f}"
        yield [name, str(len(found)), *figures, str(sum(figure < 1 for figure in found))]


def worst_rows(large: dict[str, float]) -> Iterator[list[str]]:
    yield ["The slowest large cases", "Times as fast"]
    for name in sorted(large, key=large.__getitem__)[:8]:
        yield [name, f"{large[name]:.2f}"]


def small_rows(small: dict[str, float]) -> Iterator[list[str]]:
    yield ["Small cases", "Cases", "Over 5 µs slower", "Most µs slower"]
    for name, found in _grouped(small).items():
        if (slower := sum(seconds > _SLACK for seconds in found)) or name == "all":
            yield [name, str(len(found)), str(slower), f"{max(found) * 1e6:.0f}"]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    (swept,) = cases(runs, "sweep")
    gains = {
        **{
            f"``A @ X`` on {name.upper()}, as SciPy": over(runs, f"product on {name}", "SciPy")
            for name in ("csc", "coo", "bsr")
        },
        **{
            f"complex ``{work}``, as SciPy": over(runs, f"complex {work}", "SciPy")
            for work in ("P @ z", "rmatvec", "lsqr")
        },
        "complex ``spgemm``, as SciPy": over(runs, "spgemm of complex128", "SciPy"),
        "``spmv``, as the faster of SciPy and MKL": over(runs, "spmv on CSR", "SciPy", "MKL"),
        "``spmm`` at widths 2 to 7, as SciPy": over(runs, "narrow spmm", "SciPy"),
        "``spmm`` at widths 2 to 7, as MKL": over(runs, "narrow spmm", "MKL"),
        '"sigmoid" at widths 48 and 128, as PyTorch': over(
            runs, "sigmoid at other widths", "PyTorch"
        ),
    }
    integers = {
        f"``spgemm`` of {dtype}, as float64": inverted(over(runs, f"spgemm of {dtype}", "float64"))
        for dtype in ("int64", "int32", "bool")
    }
    return {
        "sweep": [table(summary_rows(swept["large"])), table(worst_rows(swept["large"]))],
        "sweep-small": [table(small_rows(swept["small"]))],
        "formats": [speed_ups(gains), costs(integers)],
    }
