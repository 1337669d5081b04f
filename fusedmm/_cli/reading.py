"""The options that say how to read a graph's file, which every command shares."""

import argparse
import csv
from pathlib import Path

import scipy.sparse

from fusedmm._graphs.files.reading import read_file

_OPTIONS = ("directed", "delimiter", "header", "columns", "decimal", "encoding")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive integer")
    return int(text)


def _columns(text: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in next(csv.reader([text]), [])]


def add_reading_options(parser: argparse.ArgumentParser) -> None:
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


def read(
    path: Path, given: argparse.Namespace, is_graph: bool
) -> tuple[scipy.sparse.csr_array, list[str]]:
    A, nodes = read_file(path, is_graph=is_graph, **{name: vars(given)[name] for name in _OPTIONS})
    if is_graph and A.dtype.kind == "c":
        raise ValueError(f"{path}: the matrix is complex; expected a real one")
    return A, nodes
