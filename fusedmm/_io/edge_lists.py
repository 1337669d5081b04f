"""Reads a table of text as edges: decides on its form from a sample, and then reads all of it."""

import dataclasses
import re

import numpy as np

from . import dense_tables, header
from .attributes import Attributes
from .collecting import Collector
from .columns import Columns, find_columns
from .comments import KONECT_HEADER, MarkedLines, say_directed
from .edges import Edges
from .matrices import Matrix
from .numbers import Numbers, with_numbers
from .options import Account, Options, setting
from .tables import Record, Table, Text


def read_table(text: Text, options: Options, account: Account) -> Edges | Matrix:
    """Read a table of text as a list of edges, or as a matrix of cells if it is one."""
    attributes = Attributes.found_in(text, options, account)
    if attributes:
        text, delimiter = attributes.as_weights, options.delimiter or attributes.delimiter
        options = dataclasses.replace(options, columns=(0, 1, 2), header=False, delimiter=delimiter)
    table = Table(text, options.delimiter, options.comments)
    if not table.sample:
        hint = ", only comments; see comments (--comments)" if table.opening else ""
        raise ValueError(f"it has no edges{hint}")
    account.note(table.describe())
    comments = [line.lstrip(table.marks).strip() for _, line in table.opening]
    konect = KONECT_HEADER.fullmatch(comments[0]) if comments else None
    is_open = not (options.format or options.columns or konect or options.header is not None)
    if options.format == "table" or (is_open and dense_tables.is_dense_table(table, account)):
        account.note("a matrix of cells")
        return with_numbers(lambda n: dense_tables.read_cells(table, n, options), options.decimal)

    wanted = [column for column in options.columns or () if isinstance(column, str)]
    above = header.find_header(table, options.header, wanted, account)
    _check_first_edge(table.sample[above.lines :], above.names)
    body = [record.fields for record in table.sample[above.lines :]]
    columns = find_columns(above.names, body, options, account, konect is not None)
    if attributes:
        columns = dataclasses.replace(columns, width=3)
    account.note(attributes.describe() if attributes else columns.describe())
    # In these, each line is one more edge, whichever way round it stands.
    if konect and re.match("positive|multi", konect[2] or "") and not options.duplicates:
        options = dataclasses.replace(options, duplicates="sum")
    last_header_line = table.sample[above.lines - 1].line if above.lines else 0
    if above.names and not above.lines:
        last_header_line = table.opening[-1][0]

    def read(numbers: Numbers) -> tuple[Edges, int, MarkedLines]:
        marked = MarkedLines(table, columns, body, above.lines > 0, options.comments is None)
        collector = Collector(table, columns, last_header_line, marked.is_edge, numbers, options)
        return *collector.collect(), marked

    edges, opening, marked = with_numbers(read, options.decimal)
    if not edges.nodes:
        raise ValueError("it has no edges")
    marked.skipped += len(table.opening) if last_header_line else 0
    edges, opening = marked.settled(edges, opening, account)
    if above.has_counts:
        header.check_counts(edges, table.sample[0])
    elif above.lines and columns.names and columns.weight is None:
        edges = _with_repeated_header_judged(edges, columns, options, account)
    elif options.header is None and not (above.lines or columns.names or opening or konect):
        edges = header.judge_first_edge(edges, table.sample[0], account)

    if attributes and not attributes.has_weights and options.duplicates != "sum":
        edges.weights = None
    if edges.is_arc is None:
        edges.is_arc = konect[1] == "asym" if konect else say_directed(comments) or None
    if options.directed or (konect and konect[1] == "bip" and options.bipartite is False):
        edges.is_arc = options.directed
    if columns.names:
        edges.sides = columns.names[columns.source], columns.names[columns.target]
    edges.is_bipartite = konect is not None and konect[1] == "bip"
    edges.duplicates = options.duplicates
    return edges


def _check_first_edge(body: list[Record], names: list[str]) -> None:
    if not body and not names:
        raise ValueError("it has no edges")
    for line, fields, _ in body[:1]:
        if len(fields) < 2 and len(names) < 2:
            raise ValueError(
                f"line {line} has one field, {fields[0]!r:.60}; expected two nodes, or "
                f"{setting('delimiter')} or format (--format)"
            )
        if re.fullmatch(r"[(\[{][^)\]}]*", fields[0]) and fields[-1].endswith((")", "]", "}")):
            raise ValueError(f"line {line} has its fields in brackets; expected them bare")


def _with_repeated_header_judged(
    edges: Edges, columns: Columns, options: Options, account: Account
) -> Edges:
    """Judge an edge between the header's two names, as files have that were joined."""
    names = [columns.names[columns.source], columns.names[columns.target]]
    if not all(name in edges.nodes for name in names):
        return edges
    ends = [edges.nodes.index(name) for name in names]
    is_header = (edges.ends == ends).all(1)
    if np.isin(edges.ends[~is_header], ends).any():
        return edges
    if len(edges.nodes) > 2 and sum(not node.isdecimal() for node in edges.nodes) == 2:
        account.count(int(is_header.sum()), "repeated header", "skipped")
        return edges.only(~is_header)
    if options.missing is None:
        guess = f"the edge from {names[0]!r} to {names[1]!r} could be the header again"
        account.doubt(guess, "missing", "to those names to leave it out, or to nothing to keep it")
    return edges
