"""The options that say how to read a graph's file, which every command shares."""

import argparse
import csv
import dataclasses
import sys
from pathlib import Path
from typing import TextIO

import scipy.sparse

from fusedmm._io import reading
from fusedmm._io.options import MERGINGS, Account, Options
from fusedmm._io.sources import name_of

GRAPH_HELP = "a graph's file in any ordinary format, or - for standard input"


def path_or_dash(text: str) -> Path | str:
    """Return "-" as it is, and anything else as a path. `Path` alone would turn ./- into - too."""
    return text if text == "-" else Path(text)


def note(text: str) -> None:
    """Print a message to standard error."""
    print(f"fusedmm: {text}", file=sys.stderr)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive integer")
    return int(text)


def name_or_place(text: str) -> str | int:
    """Parse a column as its position if it is a number, and otherwise as its name."""
    return int(text) if text.isdecimal() else text


def _fields(text: str) -> list[str]:
    return next(csv.reader([text]), [])


def _columns(text: str) -> list[str | int]:
    return list(map(name_or_place, _fields(text)))


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that override what is detected about a graph's file."""
    group = parser.add_argument_group("reading the graph (found out by default)")
    direction = group.add_mutually_exclusive_group()
    direction.add_argument("--directed", action="store_const", const=True, help="u v is not v u")
    direction.add_argument(
        "--undirected", action="store_const", const=False, dest="directed", help="u v is also v u"
    )
    group.add_argument("--delimiter", metavar="CHAR", help="a character, tab or space")
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="the first line names the columns"
    )
    group.add_argument(
        "--columns",
        type=_columns,
        metavar="SOURCE,TARGET[,WEIGHT]",
        help="names, or places counted from 0",
    )
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="in weights: . or ,")
    group.add_argument("--encoding", default="utf-8", help="of the text files (default: utf-8)")
    group.add_argument("--format", metavar="NAME", help="such as edgelist, table, adjlist or metis")
    group.add_argument("--member", metavar="NAME", help="the file in an archive, or the sheet")
    group.add_argument(
        "--bipartite", action=argparse.BooleanOptionalAction, help="keep the two columns' ids apart"
    )
    group.add_argument("--duplicates", choices=MERGINGS, help="the weight of a repeated edge")
    group.add_argument("--comments", metavar="CHARS", help="that open a comment; '' for none")
    group.add_argument(
        "--missing", type=_fields, metavar="ID,...", help="leave out these ids' edges"
    )
    group.add_argument(
        "--merge-ids",
        action=argparse.BooleanOptionalAction,
        help="ids such as 1 and 1.0 are one node",
    )


def read(
    source: Path | str, arguments: argparse.Namespace, is_graph: bool, report: TextIO | None = None
) -> tuple[scipy.sparse.csr_array, list[str]]:
    """Return a file's matrix and node labels, and tell `report` how the file was read."""
    options = Options(
        **{field.name: vars(arguments)[field.name] for field in dataclasses.fields(Options)}
    )
    account, name = Account(), name_of(source)
    A, nodes = reading.read(source, options, account, is_graph)
    if is_graph and A.dtype.kind == "c":
        raise ValueError(f"{name}: the matrix is complex; expected a real one")
    print(f"read {name}: {'; '.join(account.facts)}", file=report, flush=True)
    for doubt in account.doubts:
        note(f"warning: {name}: {doubt}")
    return A, nodes
