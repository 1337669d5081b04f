"""Reads a table of text: decides on its form from its first lines, and then parses all of it."""

import dataclasses
import itertools
import re
from collections.abc import Iterator

from . import attributes, dense_tables, dialect, first_line, vocabulary
from .collecting import collect
from .columns import Columns, find_columns
from .dialect import Record
from .edges import Edges
from .hashtags import Comments
from .heading import Heading, find_heading
from .matrices import Matrix
from .options import Account, Options, setting
from .tables import Parser
from .text import MOST_LINE_CHARACTERS, Piece

_KONECT_HEADER = re.compile(r"(sym|asym|bip)\b(?:[ \t]+\w+){0,2}")
_SNAP_DIRECTED = re.compile(r"directed\b.*\b(?:graph|network)\b", re.IGNORECASE)
_DELIMITERS = {"\t": "tabs", " ": "spaces", ",": "commas", ";": "semicolons"}


def read_table(pieces: Iterator[Piece], options: Options, account: Account) -> Edges | Matrix:
    """Read a table of text as a list of edges, or as a matrix of cells if it is one."""
    marks = dialect.MARKS if options.comments is None else options.comments
    declared, head = dialect.declared_delimiter(_head(pieces, marks))
    opening, text = dialect.opening_comments(head, marks), dialect.without_comments(head, marks)
    key = None
    if has_attributes := attributes.delimiter_before_attributes(text):
        declared = has_attributes
        key = attributes.weight_key(Piece(1, text), options, account)
        text = attributes.with_weights(Piece(1, text), key).text
        options = dataclasses.replace(options, columns=(0, 1, 2), header=False)
    stated = declared if options.delimiter is None else options.delimiter
    delimiter = (
        dialect.find_delimiter(text) if stated is None else dialect.checked_delimiter(stated)
    )
    rows = dialect.sample(dialect.without_trailing_comments(text, marks, delimiter), delimiter)
    if not rows:
        hint = ", only comments; see comments (--comments)" if opening else ""
        raise ValueError(f"it has no edges{hint}")
    account.note(f"fields between {_DELIMITERS.get(delimiter, repr(delimiter))}")

    def cleaned(first: int, replace: Comments | None = None) -> Iterator[Piece]:
        start = Piece(first, "".join(head.split("\n", first - 1)[first - 1 :]))
        for line, lines in itertools.chain([start], pieces):
            lines = dialect.without_comments(lines, marks, replace or (lambda _: ""))
            if has_attributes:
                lines = attributes.with_weights(Piece(line, lines), key).text
            yield Piece(line, dialect.without_trailing_comments(lines, marks, delimiter))

    notes = [comment.lstrip(marks).strip() for comment in opening]
    konect = _KONECT_HEADER.fullmatch(notes[0]) if notes else None
    table = [fields for _, fields in rows]
    is_open = not (options.format or options.columns or konect or options.header is not None)
    if options.format == "table" or (
        is_open and dense_tables.is_dense_table(table, len(text) < 2**16, account)
    ):
        account.note("a matrix of cells")
        return dense_tables.read_dense_table(
            cleaned(1), delimiter, dense_tables.margins_of(table), options
        )

    is_prose = delimiter == dialect.SPACES and not text.lstrip().startswith('"')
    heading = _heading(rows, notes, delimiter, is_prose, options, account)
    body = table[heading.lines :]
    _check_first_edge(rows[heading.lines :], heading)
    columns = find_columns(heading.names, body, options, account, konect is not None)
    if has_attributes:
        account.note(f"weights in the attribute {key!r}" if key else "no weights")
    else:
        account.note(columns.describe())
    options = _as_the_comments_say(options, konect[1] if konect else None, notes)
    comments = Comments(delimiter, columns, body, options.comments is None, heading.lines > 0)
    first = rows[heading.lines - 1][0] + 1 if heading.lines else rows[0][0]
    edges = collect(cleaned(first, comments), Parser(delimiter, columns, options.decimal), options)
    if not edges.nodes:
        raise ValueError("it has no edges")
    comments.report(opening, edges.nodes, account)
    edges = _with_first_line_settled(edges, rows[0], heading, columns, options, account)
    if edges.is_arc is None or options.directed:
        edges.is_arc = options.directed or None
    if columns.names:
        edges.sides = columns.names[columns.source], columns.names[columns.target]
    edges.is_bipartite = bool(options.bipartite)
    return edges


def _head(pieces: Iterator[Piece], marks: str) -> str:
    """Return the text of the first pieces, up to one that has more than comments."""
    head = ""
    for piece in pieces:
        head += piece.text
        if dialect.without_comments(piece.text, marks).strip():
            break
        if len(head) > MOST_LINE_CHARACTERS:
            raise ValueError(f"it has no edges in its first {MOST_LINE_CHARACTERS:,} characters")
    return head


def _heading(
    rows: list[Record],
    notes: list[str],
    delimiter: str,
    is_prose: bool,
    options: Options,
    account: Account,
) -> Heading:
    """Find the header, and note where it was.

    The last comment above the edges may be the header, as in SNAP's and STRING's files.
    """
    last = next((fields for _, fields in dialect.records(notes[-1:], delimiter)), [])
    fits = len(last) == len(rows[0][1]) and not any(map(dialect.is_number, last))
    ends = vocabulary.named_ends(last)
    if (
        ends
        and is_prose
        and min(ends)
        and vocabulary.place_of(vocabulary.WEIGHTS, last[:1]) is None
    ):
        ends = None  # a sentence, such as: edges from to
    wanted = [column for column in options.columns or () if isinstance(column, str)]
    has_wanted = all(
        vocabulary.place_of([vocabulary.plain_name(w)], last) is not None for w in wanted
    )
    header = options.header
    if wanted and header is None:
        header = not (fits and has_wanted)
    heading = find_heading(rows, is_prose, header, account)
    if heading.lines and not heading.has_counts:
        first, final = rows[0][0], rows[heading.lines - 1][0]
        account.note(
            f"a header on line {first}"
            if first == final
            else f"a header on lines {first} to {final}"
        )
    elif fits and (ends or wanted or (len(last) > 3 and delimiter != " ")):
        account.note("a header in the last comment")
        return dataclasses.replace(heading, names=last)
    elif not heading.lines:
        account.note("no header")
    return heading


def _check_first_edge(body: list[Record], heading: Heading) -> None:
    if not body and not heading.names:
        raise ValueError("it has no edges")
    for line, fields in body[:1]:
        if len(fields) < 2 and len(heading.names) < 2:
            raise ValueError(
                f"line {line} has one field, {fields[0]!r:.60}; expected two nodes, or "
                f"{setting('delimiter')} or format (--format)"
            )
        if re.fullmatch(r"[(\[{][^)\]}]*", fields[0]) and fields[-1].endswith((")", "]", "}")):
            raise ValueError(f"line {line} has its fields in brackets; expected them bare")


def _as_the_comments_say(options: Options, konect: str | None, notes: list[str]) -> Options:
    """Fill in the direction or the two sides that KONECT's or SNAP's comments declare."""
    if options.directed is not None:
        return options
    if konect == "bip" and options.bipartite is None:
        return dataclasses.replace(options, bipartite=True)
    is_directed = konect == "asym" if konect else any(map(_SNAP_DIRECTED.match, notes))
    return dataclasses.replace(options, directed=True) if is_directed else options


def _with_first_line_settled(
    edges: Edges,
    first: Record,
    heading: Heading,
    columns: Columns,
    options: Options,
    account: Account,
) -> Edges:
    """Check the first line against the whole file, and drop the edges that were really a header."""
    if heading.has_counts:
        first_line.check_counts(edges, first, account)
    elif heading.lines and columns.names:
        ends = [columns.names[columns.source], columns.names[columns.target]]
        return first_line.without_repeated_header(edges, ends, account)
    elif options.header is None and not heading.lines and not columns.names:
        return first_line.without_false_edge(edges, first, account)
    return edges
