"""The commands embed and layout."""

import argparse
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import scipy.sparse

from fusedmm._core.aliases import Array
from fusedmm._core.extras import require
from fusedmm._graphs.embedding import classes
from fusedmm._graphs.embedding.functions import (
    EMBEDDING_MODELS,
    TRAINING_DEFAULTS,
    embed,
    embedding_model,
)
from fusedmm._graphs.embedding.layouts import LAYOUT_MODELS, layout
from fusedmm._io import labels, vector_files
from fusedmm._io.writing import check_writable, replacing

from .reading import GRAPH_HELP, add_reading_options, name_or_place, note, path_or_dash, read

_SETTINGS: dict[str, tuple[type, str]] = {
    "dim": (int, "the length of each vector"),
    "model": (str, ", ".join(LAYOUT_MODELS)),
    "epochs": (int, "how often each node moves"),
    "batch_size": (int, "nodes that move at once"),
    "negatives": (int, "random nodes that repel each batch"),
    "learning_rate": (float, "for student_t and sigmoid"),
    "walk_length": (int, "use random walks of this many steps as neighbourhoods"),
    "min_dist": (float, "for umap, about how close nodes may come"),
    "spread": (float, "for umap, the scale of the distances"),
    "init": (str, "spectral, to start from the graph's eigenvectors"),
    "workers": (int, "the most threads; the result does not depend on it"),
}


_EMBED_HELP = {
    name: f"{_SETTINGS[name][1]} (default: {default})"
    for name, default in TRAINING_DEFAULTS.items()
} | {
    "model": f"{', '.join(EMBEDDING_MODELS)} (default: spectral, or student_t if --init or one of "
    "the next five options is given)",
    "walk_length": f"{_SETTINGS['walk_length'][1]}; with 0, every neighbour pulls in full "
    "(default: the neighbours, whose total pull student_t bounds)",
}


def _add_command(
    commands: Any,
    function: Callable[..., object],
    summary: str,
    output: str,
    use: str,
    help_overrides: Mapping[str, str],
) -> argparse.ArgumentParser:
    """Add a command with an option for each of the function's settings, and return its parser."""
    parser: argparse.ArgumentParser = commands.add_parser(
        function.__name__, help=summary, description=summary.capitalize() + "."
    )
    parser.add_argument("graph", type=path_or_dash, metavar="GRAPH", help=GRAPH_HELP)
    parser.add_argument(
        "-o", "--output", type=path_or_dash, required=True, metavar="OUT", help=output
    )
    parser.add_argument(
        "--labels",
        type=path_or_dash,
        metavar="FILE",
        help=f"each node's class, as text or .npy: {use}",
    )
    parser.add_argument(
        "--label-column",
        type=name_or_place,
        metavar="NAME",
        help="the classes' column in that file",
    )
    for name, parameter in inspect.signature(function).parameters.items():
        if name in _SETTINGS:
            kind, meaning = _SETTINGS[name]
            default = "" if parameter.default is None else f" (default: {parameter.default})"
            flag, text = "--" + name.replace("_", "-"), help_overrides.get(name, meaning + default)
            parser.add_argument(flag, type=kind, default=parameter.default, help=text)
    parser.add_argument(
        "--weighted",
        action=argparse.BooleanOptionalAction,
        help="use the edges' weights (default: only the spectral and umap models do)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random numbers (default: 0)")
    add_reading_options(parser)
    return parser


def add_commands(commands: Any) -> None:
    """Add the commands ``embed`` and ``layout``."""
    _add_command(
        commands,
        embed,
        "give each node of a graph a vector",
        "word2vec text (.txt, .emb, .vec or -), .csv or .npz",
        "report how well the vectors predict it",
        _EMBED_HELP,
    ).set_defaults(run=_embed)
    _add_command(
        commands,
        layout,
        "draw a graph",
        ".png, .svg, or .csv or -",
        "colour the nodes by it",
        {"dim": "2, or 3 for umap or student_t in a .csv (default: 2)"},
    ).set_defaults(run=_layout)


def _output_kind(options: argparse.Namespace, suffixes: Sequence[str]) -> str:
    """Check the output's path, and return its format. Standard output gets the last suffix's."""
    if options.graph == options.labels == "-":
        raise ValueError("the graph and --labels are both -; expected a file for one of them")
    if options.output == "-":
        return suffixes[-1].removeprefix(".")
    suffix: str = options.output.suffix.lower()
    check_writable(
        options.output,
        [path for path in (options.graph, options.labels) if isinstance(path, Path)],
    )
    if suffix not in suffixes:
        known = ", ".join(filter(None, suffixes))
        raise ValueError(f"{options.output} has the extension {suffix!r}; expected one of {known}")
    return suffix.removeprefix(".")


@contextlib.contextmanager
def _output(options: argparse.Namespace) -> Iterator[BinaryIO]:
    """Open the output, which replaces an existing file only once it is complete."""
    if options.output == "-":
        yield sys.stdout.buffer
        sys.stdout.flush()
    else:
        with replacing(options.output) as file:
            yield file


def _reports(options: argparse.Namespace) -> TextIO:
    """Return the stream for messages, which must not be the one that takes the output."""
    return sys.stderr if options.output == "-" else sys.stdout


def _inputs(
    options: argparse.Namespace,
) -> tuple[scipy.sparse.csr_array, list[str], labels.Classes | None]:
    """Read the graph, and return its matrix, its nodes' labels and their classes, if any."""
    A, nodes = read(options.graph, options, True, _reports(options))
    if options.labels is None:
        return A, nodes, None
    known = labels.read_classes(options.labels, nodes, options.encoding, options.label_column)
    if known.strangers:
        note(f"{options.labels}: left out {known.strangers:,} lines whose node the graph lacks")
    return A, nodes, known


def _settings(options: argparse.Namespace, A: scipy.sparse.csr_array) -> dict[str, Any]:
    """Check the options, and return them as keyword arguments for `embed` or `layout`."""
    if options.seed < 0:
        raise ValueError(f"--seed is {options.seed}; expected 0 or more")
    chosen = {name: value for name, value in vars(options).items() if name in _SETTINGS}
    weighted = options.weighted
    if weighted is None:
        weighted = options.model in ("spectral", "umap")
    if A.nnz and weighted and not A.data.min() >= 0:
        raise ValueError(
            f"{options.graph} has the weight {A.data.min()}; "
            "expected none under 0, or --no-weighted"
        )
    if A.nnz and not weighted and options.weighted is None and A.data.min() != A.data.max():
        note("the edges have weights, which are not used; --weighted uses them")
    return chosen | {"weighted": weighted, "rng": options.seed, "progress": sys.stderr.isatty()}


def _write_csv(file: BinaryIO, texts: dict[str, list[str]], names: list[str], Z: Array) -> None:
    vector_files.write_csv(file, texts, names, Z)
    if guarded := [t for column in texts.values() for t in column if vector_files.is_formula(t)]:
        note(
            f"the CSV has ' before {len(guarded):,} label(s), such as {guarded[0]!r:.60}, which a "
            "spreadsheet would run as a formula; take it off before you join on them"
        )


def _report(options: argparse.Namespace, A: scipy.sparse.csr_array) -> None:
    line = f"wrote {options.output}: {A.shape[0]:,} nodes, from {A.nnz:,} stored edges"
    print(line, file=_reports(options), flush=True)


def _embed(options: argparse.Namespace) -> None:
    kind = _output_kind(options, (".csv", ".npz", *vector_files.WORD2VEC_SUFFIXES))
    options.model = embedding_model(options.model, options.init, vars(options))
    if options.labels:
        require("sklearn", "--labels", extra="score")
    A, nodes, known = _inputs(options)
    if known:
        classes.check_scorable(known)
    words = nodes if kind in ("csv", "npz") else vector_files.as_words(nodes)
    if words != nodes:
        note("word2vec text gets _ for each space in a label; .csv and .npz keep the spaces")

    Z = embed(A, **_settings(options, A))
    with _output(options) as file:
        if kind == "csv":
            _write_csv(file, {"node": nodes}, [f"z{k}" for k in range(options.dim)], Z)
        elif kind == "npz":
            vector_files.write_npz(file, nodes, Z)
        else:
            vector_files.write_word2vec(file, words, Z)
    _report(options, A)
    if known:
        print(
            "micro-F1 {:.3f}, macro-F1 {:.3f}".format(*classes.f1_scores(Z, known)),
            file=_reports(options),
        )


def _layout(options: argparse.Namespace) -> None:
    kind = _output_kind(options, (".png", ".svg", ".csv"))
    if kind != "csv":
        if options.dim != 2:
            raise ValueError(f"--dim is {options.dim}; expected 2 for a picture, or a .csv output")
        require("matplotlib", "a picture", extra="plot")
    A, nodes, known = _inputs(options)

    xy = layout(A, **_settings(options, A))
    with _output(options) as file:
        if kind == "csv":
            texts = {"node": nodes} | ({"class": known.joined(len(nodes))} if known else {})
            _write_csv(file, texts, ["x", "y", "z"][: options.dim], xy)
        else:
            from fusedmm._graphs.drawing import write_picture

            if lacking := write_picture(file, kind, A, xy, nodes, known):
                note(f"warning: the font lacks {lacking!r:.60}, shown as boxes; an .svg keeps them")
    _report(options, A)
