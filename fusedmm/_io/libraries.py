"""The formats that NetworkX and pandas read."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd

from fusedmm._core.extras import require

from .edge_lists import read_table
from .edges import Edges
from .frames import by_distinct_names, frame_edges, networkx_edges, with_text_labels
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


def read_gml(content: Content, options: Options, account: Account) -> Edges:
    text = "".join(piece.text for piece in pieces(content, options.encoding))
    if not re.search(r"\bmultigraph\s+1", text):  # or NetworkX refuses a repeated edge
        text = re.sub(r"\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    with _through("networkx", "GML") as networkx:
        graph = networkx.parse_gml(text, label="id")
    edges = with_text_labels(networkx_edges(graph, options, account))
    for attribute in ("name", "label"):  # igraph's, and everybody else's
        edges = by_distinct_names(edges, [name for _, name in graph.nodes(data=attribute)])
    return edges


def read_parquet(content: Content, options: Options, account: Account) -> Edges:
    with _through("pyarrow", "Parquet"):
        frame = pd.read_parquet(content.rewound())
    return with_text_labels(frame_edges(frame, options, account))


def read_excel(content: Content, options: Options, account: Account) -> Edges | Matrix:
    """Read a sheet as tab-separated text, so that titles and headers follow the same rules."""
    engine = "openpyxl" if content.head.startswith(b"PK") else "xlrd"
    with _through(engine, "Excel"):
        sheets = pd.read_excel(
            content.rewound(), None, header=None, dtype=object, na_filter=False, engine=engine
        )
    filled = [name for name, sheet in sheets.items() if sheet.size]
    named = [name for name in filled if re.search("edge|link", name, re.IGNORECASE)]
    name = chosen_member(list(sheets), named or filled, options.member)
    account.note(f"sheet {name!r}")
    sheet = sheets[name].loc[:, (sheets[name] != "").any()]
    text = sheet.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    return read_table(
        lambda: iter([Piece(1, text)]), dataclasses.replace(options, delimiter="\t"), account
    )
