"""The performance page's charts, drawn from results.json when the manual is built."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import FormatStrFormatter

STYLES = {
    "SciPy": ("s", "tab:green"),
    "MKL": ("o", "tab:blue"),
    "PyTorch": ("^", "tab:red"),
    "DGL": ("D", "tab:purple"),
    "limit": ("|", "black"),
}


def _chart(work: str) -> None:
    runs = json.loads(Path("results.json").read_text(encoding="utf-8"))
    ratios: dict[str, dict[str, float]] = {}
    for case in (case for run in runs for case in run["cases"] if case["work"] == work):
        ratios[case["case"]] = case["ratios"] | ratios.get(case["case"], {})

    _, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    for peer, (marker, colour) in STYLES.items():
        if all(peer in found for found in ratios.values()):
            times = [found[peer] for found in ratios.values()]
            axes.plot(times, list(ratios), marker, color=colour, label=peer)
    axes.axvline(1, color="tab:orange", label="fusedmm")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g×"))
    axes.set(title=work, xlabel="time over fusedmm's (further right is slower)", ylabel="graph, d")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def spmm() -> None:
    _chart("spmm")


def sigmoid() -> None:
    _chart("sigmoid")
