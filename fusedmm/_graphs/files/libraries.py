"""The formats that NetworkX and pandas read."""

import contextlib
import dataclasses
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd

from fusedmm._core.extras import require

from . import dialect
from .edge_lists import read_table
from .edges import Edges
from .frames import frame_edges, networkx_edges, with_text_labels
from .matrices import Matrix
from .options import Account, Options
from .sources import Content, chosen_member
from .text import Piece, pieces


@contextlib.contextmanager
def _through(module: str, kind: str) -> Iterator[Any]:
    """Yield an optional library, and turn whatever its reader raises into a `ValueError`."""
    library = require(module, f"reading {kind}", extra="formats")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and attributes that are not read
            yield library
    except MemoryError:
        raise
    except Exception as error:  # these readers raise whatever a damaged file leads them to
        raise ValueError(f"cannot be read as {kind}: {error or type(error).__name__}") from error


def read_graphml(content: Content, options: Options, account: Account) -> Edges:
    with content.stream() as file, _through("networkx", "GraphML") as networkx:
        graph = networkx.read_graphml(file, force_multigraph=True)
    return with_text_labels(networkx_edges(graph, options, account))


def read_gexf(content: Content, options: Options, account: Account) -> Edges:
    with content.stream() as file, _through("networkx", "GEXF") as networkx:
        graph = networkx.read_gexf(file)
    return _by_label(graph, options, account)


def read_gml(content: Content, options: Options, account: Account) -> Edges:
    text = "".join(piece.text for piece in pieces(content, options.encoding))
    if not re.search(r"\bmultigraph\s+1", text):  # or NetworkX refuses a repeated edge
        text = re.sub(r"\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    with _through("networkx", "GML") as networkx:
        graph = networkx.parse_gml(text, label="id")
    return _by_label(graph, options, account)


def _by_label(graph: Any, options: Options, account: Account) -> Edges:
    """Return the graph's edges. Nodes go by their labels if those are distinct, or else by id."""
    edges = networkx_edges(graph, options, account)
    labels = [label for _, label in graph.nodes(data="label")]
    if None not in labels and len(set(map(str, labels))) == len(labels):
        edges.nodes = list(map(str, labels))
    return with_text_labels(edges)


def read_adjlist(content: Content, options: Options, account: Account) -> Edges:
    marks = "#" if options.comments is None else options.comments
    text = "".join(piece.text for piece in pieces(content, options.encoding))
    text = dialect.without_comments(text, marks)
    if re.search(r"\s\{.*\}\n", text[: 2**16]):
        raise ValueError("its lines end in attributes; expected a node and its neighbours on each")
    delimiter = options.delimiter or next((mark for mark in ",;" if mark in text[: 2**16]), " ")
    delimiter = dialect.checked_delimiter(delimiter)
    rows = dialect.records(
        io.StringIO(dialect.without_trailing_comments(text, marks, delimiter)), delimiter
    )
    with _through("networkx", "an adjacency list") as networkx:
        lines = ("\1".join(filter(None, fields)) for _, fields in rows)  # names may hold spaces
        graph = networkx.parse_adjlist(lines, "\0", "\1", networkx.MultiDiGraph)
    edges = networkx_edges(graph, options, account)
    edges.is_arc = None
    return edges


def read_parquet(content: Content, options: Options, account: Account) -> Edges:
    with content.stream() as file, _through("pyarrow", "Parquet"):
        frame = pd.read_parquet(file)
    return with_text_labels(frame_edges(frame, options, account))


def read_excel(content: Content, options: Options, account: Account) -> Edges | Matrix:
    """Read a sheet as tab-separated text, so that titles and headers follow the same rules."""
    engine = "openpyxl" if content.head.startswith(b"PK") else "xlrd"
    with content.stream() as file, _through(engine, "Excel"):
        sheets = pd.read_excel(
            file, None, header=None, dtype=object, na_filter=False, engine=engine
        )
    filled = [name for name, sheet in sheets.items() if sheet.size]
    named = [name for name in filled if re.search("edge|link", name, re.IGNORECASE)]
    name = chosen_member(list(sheets), named or filled, options.member)
    account.note(f"sheet {name!r}")
    sheet = sheets[name].loc[:, (sheets[name] != "").any()]
    text = sheet.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    return read_table(iter([Piece(1, text)]), dataclasses.replace(options, delimiter="\t"), account)
