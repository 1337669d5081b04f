"""The README's chart and gains, from the runs in results.json."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from figures import over
from fusing_tables import gains_by_graph

_GAINS = re.compile(r"(?<=<!-- benchmarks/publish.py writes this part. -->\n).*(?=<!-- End)", re.S)


def times(ratio: float) -> str:
    """Format a ratio with two digits, as in 1.7× and 13×."""
    return f"{ratio:.1f}×" if round(ratio, 1) < 10 else f"{ratio:.0f}×"


def _mean(ratios: dict[str, float]) -> float:
    return statistics.geometric_mean(ratios.values())


def panels(runs: Sequence[Any]) -> dict[str, dict[str, float]]:
    """Return each peer's mean time over ours, under the title of its panel in the chart."""

    def peers(work: str, *names: str, ours: str = "") -> dict[str, float]:
        return {name: _mean(over(runs, work, name, ours=ours)) for name in names}

    return {
        "Sparse × dense (spmm)": peers("spmm", "MKL", "PyTorch", "SciPy", "DGL"),
        "Sparse × vector (spmv on a plan)": peers(
            "tuned spmv", "prepared MKL", "MKL", "GraphBLAS", "SciPy", ours="planned"
        ),
        'Score and aggregate (fusedmm with "sigmoid")': peers("sigmoid", "PyTorch", "DGL"),
        "Sparse × sparse (spgemm)": peers("spgemm", "MKL", "GraphBLAS", "SciPy"),
    }


def draw_chart(runs: Sequence[Any], path: Path) -> None:
    """Draw the kernels' times beside their peers', and save the picture as an SVG file."""
    import matplotlib.pyplot as plt  # here, so that the tests can check the figures without it

    # A fixed salt and no date keep the file the same for as long as the figures are.
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusedmm", "font.size": 10}):
        figure, grid = plt.subplots(2, 2, figsize=(9, 4), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
        for axes, (title, peers) in zip(grid.flat, panels(runs).items(), strict=True):
            ratios = dict(sorted({"fusedmm": 1.0, **peers}.items(), key=lambda item: item[1]))
            colours = ["#e8590c" if name == "fusedmm" else "#adb5bd" for name in ratios]
            bars = axes.barh(list(ratios), list(ratios.values()), height=0.7, color=colours)
            axes.bar_label(bars, [times(ratio) for ratio in ratios.values()], padding=4)
            axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
            axes.set(xticks=[], xlim=(0, 1.15 * max(ratios.values())), ylim=(4.5, -0.5))
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        figure.supxlabel(
            "Time relative to fusedmm on two cores, of which SciPy uses one. Shorter is better.",
            fontsize=10,
        )
        figure.savefig(path, metadata={"Date": None, "Creator": None})
        plt.close(figure)


def gains(runs: Sequence[Any]) -> str:
    """Return the README's one-line changes with their gains, and the footnote to them."""

    def mean(work: str, peer: str) -> str:
        return times(_mean(over(runs, work, peer)))

    def case(work: str, peer: str, name: str) -> str:
        return times(over(runs, work, peer)[name])

    layers = gains_by_graph(runs)
    by_default, without_faults = layers["blogcatalog, with page faults"], layers["blogcatalog"]
    svd = case("accelerate, newsgroups", "SciPy", "TruncatedSVD")
    join = case("join", "sp_matmul_rs", "trigrams, 0.8")
    sampled = case("sampled epoch", "PyG", "training")
    umap = case("umap", "fastest", "newsgroups")
    compiled = case("back end", "eager", "EGNN, training")
    lines = {
        "x, info = cg(fm.plan(A), b)": f"{mean('cg', 'SciPy')} SciPy, planning included",
        "TruncatedSVD(100).fit(fm.accelerate(A))": f"{svd} scikit-learn, on newsgroups",
        "fm.spgemm(A, A.T, threshold=0.8, top_k=10)": f"{join} sp_matmul_rs, on 200,000 names",
        'torch.compile(model, backend="fusedmm")': f"{compiled} PyTorch, for EGNN on molecules",
        "model = fusedmm.pyg.fuse(model)": (
            f"{times(_mean(by_default))} PyG, for a layer's training step¹"
        ),
        "from fusedmm.pyg import NeighborLoader": f"{sampled} PyG, for an epoch of fused GraphSAGE",
        "vectors = fm.embed(A)": f"{mean('spectral', 'ProNE')} ProNE, at a better F1",
        "points = fm.layout(A)": f"{mean('layout', 'sfdp')} Graphviz's sfdp, at about its stress",
        "from fusedmm.estimators import UMAP": f"{umap} umap-learn's fastest, on newsgroups",
        "from fusedmm.estimators import ALS": f"{mean('als', 'implicit')} implicit, for a fit",
    }
    width = max(map(len, lines))
    code = "".join(f"{line:{width}}  # {gain}\n" for line, gain in lines.items())
    return (
        f"```python\n{code}```\n\n"
        f"<sub>¹ The mean of {len(by_default)} kinds of layer on blogcatalog. Much of PyG's "
        "time there goes to page faults.\nWith the allocator set to keep freed memory on both "
        f"sides, the gain is {times(_mean(without_faults))}.</sub>\n"
    )


def with_gains(readme: str, runs: Sequence[Any]) -> str:
    """Return the README's text, with the part between its two markers written afresh."""
    before, after = _GAINS.split(readme)
    return before + gains(runs) + after
