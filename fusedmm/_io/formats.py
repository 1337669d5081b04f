"""Lists the formats, and picks a file's by the caller's word, its first bytes, or its ending."""

import re
from collections.abc import Callable
from typing import NamedTuple

from . import libraries, line_formats, matrix_files, pajek, xml_formats
from .edge_lists import read_table
from .edges import Edges
from .matrices import Matrix
from .options import Account, Options, setting
from .sources import Content
from .text import pieces

Reader = Callable[[Content, Options, Account], Edges | Matrix]


class Format(NamedTuple):
    title: str
    read: Reader
    endings: tuple[str, ...] = ()  # those that no edge list has
    start: bytes | None = None


def _read_text(content: Content, options: Options, account: Account) -> Edges | Matrix:
    return read_table(lambda: pieces(content, options.encoding), options, account)


_XML = rb"(?:<[?!][^>]*>\s*)*<"
_REST = rb"[^\n]*\n\s*"  # of a line
FORMATS = {
    "edgelist": Format("text", _read_text),
    "table": Format("text", _read_text),
    "mtx": Format(
        "Matrix Market", matrix_files.read_matrix_market, (".mtx",), rb"%+\s*(?i:MatrixMarket)"
    ),
    "npz": Format("a SciPy matrix", matrix_files.read_npz, (".npz",)),
    "mat": Format("MATLAB", matrix_files.read_mat, (), rb"MATLAB \d\.\d MAT-file"),
    "graphml": Format("GraphML", xml_formats.read_graphml, (".graphml",), _XML + b"graphml"),
    "gexf": Format("GEXF", xml_formats.read_gexf, (".gexf",), _XML + b"gexf"),
    "gml": Format(
        "GML", libraries.read_gml, (".gml",), rb"(?:(?:Creator|Version|#)%s)*graph\s*\[" % _REST
    ),
    "pajek": Format(  # a title may come first
        "Pajek",
        pajek.read_pajek,
        (".paj",),
        rb"(?s:.*?\n)??[ \t]*\*(?i:vertices[ \t]+\d+[ \t\d]*\n|network\b.*\s+[*%])",
    ),
    "lgl": Format("LGL", line_formats.read_lgl, (".lgl",)),
    "adjlist": Format("an adjacency list", line_formats.read_adjlist, (".adjlist",)),
    "metis": Format("METIS", line_formats.read_metis, (".metis", ".chaco")),
    "dimacs": Format(
        "DIMACS",
        line_formats.read_dimacs,
        (".dimacs",),
        rb"(?:c%s)*p[ \t]+[a-z]+(?:[ \t]+\d+){2}" % _REST,
    ),
    "sif": Format("SIF", line_formats.read_sif, (".sif",)),
    "parquet": Format("Parquet", libraries.read_parquet, (".parquet",), b"PAR1\x15"),
    "excel": Format("Excel", libraries.read_excel, (".xlsx",), b"\xd0\xcf\x11\xe0"),
}
_UNREAD = {
    "Graphviz": rb"(?:strict\s+)?(?:di)?graph\b[^\n{]*\n?\{\s*[^\s}']",
    "JSON": rb"\{\s*\"|\[\s*(?:\{|\[\s*[\"\d])",
    "UCINET's DL": rb"(?i:dl[\s,]+(?:n|nr|nc|nm|format)\s*=|dl\s+n\s+\d)",
    "XML or HTML": rb"<\?xml|<!(?i:doctype)|<html",
}


def read_content(content: Content, options: Options, account: Account) -> Edges | Matrix:
    """Read a file in the format that the caller names, or else in the one detected."""
    name = options.format or _detected_format(content)
    if name not in FORMATS:
        raise ValueError(f"format is {name!r}; expected one of {', '.join(FORMATS)}")
    if name == "edgelist" and not options.format and content.ending == ".graph":
        return _metis_or_edge_list(content, options, account)
    account.note(FORMATS[name].title)
    return FORMATS[name].read(content, options, account)


def _detected_format(content: Content) -> str:
    """Return the name of the format that the file's first bytes or its ending show."""
    head = content.head[: 2**16].removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n").lstrip()
    by_start = (name for name, form in FORMATS.items() if form.start and re.match(form.start, head))
    by_ending = (name for name, form in FORMATS.items() if content.ending in form.endings)
    if name := next(by_start, None) or next(by_ending, None):
        return name
    for kind, start in _UNREAD.items():
        if re.match(start, head):
            raise ValueError(f"it is {kind}, which is not read; {setting('format')} if it is not")
    if content.ending == ".dl" and head[:2].lower() == b"dl":
        raise ValueError(f"it is UCINET's DL, which is not read; {setting('format')} if it is not")
    if content.ending == ".mat" and b"\0" in head:  # version 4 has no mark
        return "mat"
    return "adjlist" if content.ending == ".adj" and not _is_even(head) else "edgelist"


def _is_even(head: bytes) -> bool:
    """Return whether its lines could all be edges."""
    widths = [
        len(line.split()) for line in head.splitlines()[:-1] if line.lstrip()[:1] not in b"#%"
    ]
    return len(set(widths)) < 2 and max(widths, default=0) < 4


def _metis_or_edge_list(content: Content, options: Options, account: Account) -> Edges | Matrix:
    """Read a .graph file as METIS, or failing that as an edge list. Both get that ending."""

    def read_as(name: str) -> Edges | Matrix:
        attempt = Account([FORMATS[name].title])
        graph = FORMATS[name].read(content, options, attempt)
        account.facts += attempt.facts
        account.doubts += attempt.doubts
        return graph

    try:
        return read_as("metis")
    except ValueError as error:
        try:
            return read_as("edgelist")
        except ValueError as other:
            raise ValueError(f"{error}; and as an edge list, {other}") from None
