"""The commands embed and layout."""

import argparse
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import scipy.sparse

from fusedmm._core.extras import require
from fusedmm._graphs.embedding import classes
from fusedmm._graphs.embedding.functions import MODELS, embed, layout
from fusedmm._graphs.files import vector_files
from fusedmm._graphs.files.access import check_writable, replacing

from .reading import add_reading_options, read

_SETTINGS: dict[str, tuple[type, str]] = {
    "dim": (int, "the length of each vector"),
    "model": (str, ", ".join(MODELS) + "; for embed also spectral, the fastest"),
    "epochs": (int, "how often each node moves"),
    "batch_size": (int, "nodes that move at once"),
    "negatives": (int, "random nodes that repel each batch"),
    "learning_rate": (float, "for student_t and sigmoid"),
    "walk_length": (int, "use random walks of this many steps as neighbourhoods"),
    "init": (str, "spectral, to start from the graph's eigenvectors"),
    "workers": (int, "the most threads; the result does not depend on it"),
}


def _add_command(
    commands: Any, function: Callable[..., object], summary: str, output: str, labels: str
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        function.__name__, help=summary, description=summary.capitalize() + "."
    )
    parser.add_argument(
        "graph", type=Path, metavar="GRAPH", help="an edge list, Matrix Market or SciPy .npz file"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help=output)
    parser.add_argument(
        "--labels", type=Path, metavar="FILE", help=f"each node's class, as text or .npy: {labels}"
    )
    for name, parameter in inspect.signature(function).parameters.items():
        if name in _SETTINGS:
            kind, meaning = _SETTINGS[name]
            default = "" if parameter.default is None else f" (default: {parameter.default})"
            flag = "--" + name.replace("_", "-")
            parser.add_argument(flag, type=kind, default=parameter.default, help=meaning + default)
    parser.add_argument(
        "--weighted",
        action=argparse.BooleanOptionalAction,
        help="use the edges' weights (default: only under --model spectral)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random numbers (default: 0)")
    add_reading_options(parser)
    return parser


def add_commands(commands: Any) -> None:
    _add_command(
        commands,
        embed,
        "give each node of a graph a vector",
        "word2vec text (.txt, .emb, .vec), .csv or .npz",
        "report how well the vectors predict it",
    ).set_defaults(run=_embed)
    _add_command(
        commands, layout, "draw a graph", ".png, .svg or .csv", "colour the nodes by it"
    ).set_defaults(run=_layout)


def _note(text: str) -> None:
    print(f"fusedmm: {text}", file=sys.stderr)


def _output_kind(given: argparse.Namespace, suffixes: Sequence[str]) -> str:
    suffix: str = given.output.suffix.lower()
    check_writable(given.output, [path for path in (given.graph, given.labels) if path])
    if suffix not in suffixes:
        known = ", ".join(filter(None, suffixes))
        raise ValueError(f"{given.output} has the extension {suffix!r}; expected one of {known}")
    return suffix.removeprefix(".")


def _inputs(
    given: argparse.Namespace,
) -> tuple[scipy.sparse.csr_array, list[str], classes.Classes | None]:
    A, nodes = read(given.graph, given, is_graph=True)
    known = (
        None if given.labels is None else classes.read_classes(given.labels, nodes, given.encoding)
    )
    if known and known.strangers:
        _note(f"{given.labels}: left out {known.strangers:,} lines whose node the graph lacks")
    return A, nodes, known


def _settings(given: argparse.Namespace, A: scipy.sparse.csr_array) -> dict[str, Any]:
    if given.seed < 0:
        raise ValueError(f"--seed is {given.seed}; expected 0 or more")
    chosen = {name: value for name, value in vars(given).items() if name in _SETTINGS}
    weighted = given.model == "spectral" if given.weighted is None else given.weighted
    if A.nnz and weighted and not A.data.min() >= 0:
        raise ValueError(
            f"{given.graph} has the weight {A.data.min()}; expected none under 0, or --no-weighted"
        )
    if A.nnz and not weighted and given.weighted is None and A.data.min() != A.data.max():
        _note("the edges have weights, which are not used; --weighted uses them")
    return chosen | {"weighted": weighted, "rng": given.seed, "progress": sys.stderr.isatty()}


def _report(given: argparse.Namespace, A: scipy.sparse.csr_array) -> None:
    print(f"wrote {given.output}: {A.shape[0]:,} nodes, from {A.nnz:,} stored edges", flush=True)


def _embed(given: argparse.Namespace) -> None:
    kind = _output_kind(given, (".csv", ".npz", *vector_files.WORD2VEC_SUFFIXES))
    if given.labels:
        require("sklearn", "--labels", extra="score")
    A, nodes, known = _inputs(given)
    if known:
        classes.check_scorable(known)
    words = nodes if kind in ("csv", "npz") else vector_files.as_words(nodes)
    if words != nodes:
        _note("word2vec text gets _ for each space in a label; .csv and .npz keep the spaces")

    Z = embed(A, **_settings(given, A))
    with replacing(given.output) as file:
        if kind == "csv":
            vector_files.write_csv(file, {"node": nodes}, [f"z{k}" for k in range(given.dim)], Z)
        elif kind == "npz":
            vector_files.write_npz(file, nodes, Z)
        else:
            vector_files.write_word2vec(file, words, Z)
    _report(given, A)
    if known:
        print("micro-F1 {:.3f}, macro-F1 {:.3f}".format(*classes.f1_scores(Z, known)))


def _layout(given: argparse.Namespace) -> None:
    kind = _output_kind(given, (".png", ".svg", ".csv"))
    if kind != "csv":
        require("matplotlib", "a picture", extra="plot")
    A, nodes, known = _inputs(given)

    xy = layout(A, **_settings(given, A))
    with replacing(given.output) as file:
        if kind == "csv":
            texts = {"node": nodes} | ({"class": known.joined(len(nodes))} if known else {})
            vector_files.write_csv(file, texts, ["x", "y"], xy)
        else:
            from fusedmm._graphs.drawing import write_picture

            write_picture(file, kind, A, xy, nodes, known)
    _report(given, A)
