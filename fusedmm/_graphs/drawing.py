"""Draws a layout."""

import re
import warnings
from typing import BinaryIO

import matplotlib
import numpy as np
import scipy.sparse
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from fusedmm._core.aliases import Array
from fusedmm._io.labels import Classes

_MOST_EDGES = 100_000  # more would only darken the picture
_MOST_SHAPES = 20_000  # past this many dots or lines, an SVG holds them as an image
_MOST_NAMED_NODES = 100
_MOST_COLOURS = 20
_GREY = "#b0b0b0"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fusedmm",
    "text.parse_math": False,
    "text.usetex": False,
}


def _printable(text: str) -> str:
    """Replace the characters that cannot be printed, since XML cannot hold control characters."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def _colours(count: int, classes: Classes | None) -> tuple[Array, dict[str, Array]]:
    """Return each node's colour, which is that of its largest class, and the legend."""
    palette = matplotlib.colormaps["tab20"](np.r_[0:_MOST_COLOURS:2, 1:_MOST_COLOURS:2])
    grey = np.array(matplotlib.colors.to_rgba(_GREY))
    colours = np.tile(palette[0] if classes is None else grey, (count, 1))
    if classes is None:
        return colours, {}
    palette = np.delete(palette, [7, 17], axis=0)  # its greys
    sizes = np.bincount(classes.classes)
    largest = np.argsort(-sizes, kind="stable")[: len(palette)]
    shown = dict(zip(sorted(largest), palette, strict=False))
    for number in largest[::-1]:
        colours[classes.nodes[classes.classes == number]] = shown[number]
    legend = {classes.names[number]: colour for number, colour in shown.items()}
    return colours, legend | ({"(others)": grey} if len(sizes) > len(palette) else {})


def draw(A: scipy.sparse.csr_array, xy: Array, nodes: list[str], classes: Classes | None) -> Figure:
    """Draw the edges as lines and the nodes as dots, coloured by class."""
    figure = Figure(figsize=(9 if classes else 8, 8), layout="constrained")
    axes = figure.add_subplot(aspect="equal")
    axes.set_axis_off()

    entries = A.tocoo()
    ends = np.column_stack([entries.row, entries.col])
    if len(ends) > 2 * _MOST_EDGES:
        ends = ends[np.random.default_rng(0).integers(len(ends), size=_MOST_EDGES)]
    ends = np.unique(np.sort(ends, axis=1), axis=0)
    darkness = float(np.clip(10 / np.sqrt(len(ends) + 1), 0.02, 0.5))
    lines = LineCollection(xy[ends], colors="black", linewidths=0.4, alpha=darkness, zorder=1)  # type: ignore[arg-type]
    lines.set_rasterized(len(ends) > _MOST_SHAPES)
    axes.add_collection(lines)

    colours, legend = _colours(len(nodes), classes)
    area = float(np.clip(30_000 / max(len(nodes), 1), 0.3, 120))
    axes.scatter(
        xy[:, 0], xy[:, 1], s=area, c=colours, linewidths=0, rasterized=len(nodes) > _MOST_SHAPES
    )
    for node, place in zip(nodes, xy, strict=True) if len(nodes) <= _MOST_NAMED_NODES else ():
        label = axes.annotate(
            _printable(node), place, (6, 4), textcoords="offset points", fontsize=8
        )
        label.set_in_layout(False)
    if legend:
        dots = [axes.scatter([], [], s=40, color=colour) for colour in legend.values()]
        box = figure.legend(dots, ["?"] * len(dots), loc="outside right center", frameon=False)
        for text, name in zip(box.get_texts(), legend, strict=True):  # it would skip "_name"
            text.set_text(_printable(name if len(name) <= 40 else name[:39] + "…"))
    return figure


def write_picture(
    file: BinaryIO,
    kind: str,
    A: scipy.sparse.csr_array,
    xy: Array,
    nodes: list[str],
    classes: Classes | None,
) -> str:
    """Write the picture, and return the letters that the font lacks.

    An SVG lacks none, as it leaves the font to its viewer.
    """
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:  # type: ignore[arg-type]
        warnings.simplefilter("always")
        metadata = {"Date": None} if kind == "svg" else {}
        draw(A, xy, nodes, classes).savefig(file, format=kind, dpi=150, metadata=metadata)
    matches = (re.match(r"Glyph (\d+) .* missing from", str(warning.message)) for warning in caught)
    return (
        ""
        if kind == "svg"
        else "".join(dict.fromkeys(chr(int(match[1])) for match in matches if match))
    )
