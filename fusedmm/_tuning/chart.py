"""Draws a matrix's sparsity pattern, and the candidates' times against the limit."""

from typing import BinaryIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from fusedmm._api.report import Candidate
from fusedmm._planning.features import Features

_CELLS = 256


def _draw_pattern(axes: Axes, F: Features) -> None:
    height, width = min(F.rows, _CELLS), min(F.columns, _CELLS)
    starts = F.indptr[np.arange(height + 1) * F.rows // height]
    bands = np.split(F.indices, starts[1:-1])
    counts = [np.bincount(b.astype(np.int64) * width // F.columns, minlength=width) for b in bands]
    scale = LogNorm(0.2, float(np.max(counts)))  # from below 1, so that a lone edge shows
    axes.imshow(
        np.ma.masked_equal(counts, 0),
        "Blues",
        scale,
        aspect="auto",
        interpolation="nearest",
        extent=(0, F.columns, F.rows, 0),
    )
    axes.set(title=f"{F.edges:,} edges", xlabel="column", ylabel="row", box_aspect=1)
    axes.locator_params(nbins=4)


def _draw_times(axes: Axes, candidates: list[Candidate], limit: float) -> None:
    places = np.arange(len(candidates))
    measured = [1e3 * (candidate.measured or np.nan) for candidate in candidates]
    predicted = [1e3 * (candidate.predicted or np.nan) for candidate in candidates]
    colours = ["tab:orange" if candidate.is_chosen else "tab:blue" for candidate in candidates]
    axes.barh(places, measured, color=colours, label="measured")
    axes.plot(predicted, places, "kd", label="predicted")
    axes.axvline(1e3 * limit, color="tab:red", label="only loading the neighbours, in CSR's order")
    names = [
        f"{candidate.strategy}{' (chosen)' if candidate.is_chosen else ''}"
        for candidate in candidates
    ]
    axes.set_yticks(places, names)
    axes.set(xlabel="ms for one call", xlim=(0, None), ylim=(len(candidates) - 0.4, -0.6))


def draw(
    file: BinaryIO, kind: str, F: Features, title: str, candidates: list[Candidate], limit: float
) -> None:
    """Write a picture of the sparsity pattern and the candidates' times, in the format `kind`."""
    figure = Figure((12, max(5, 1.5 + 0.28 * len(candidates))), layout="constrained")
    pattern, times = figure.subplots(1, 2)
    _draw_pattern(pattern, F)
    _draw_times(times, candidates, limit)
    times.set_title(title)
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    figure.savefig(file, format=kind, dpi=120)
