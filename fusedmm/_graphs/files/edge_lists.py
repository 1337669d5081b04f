"""Checks an edge list's parsed lines, and names the first bad one."""

import csv
import io
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from fusedmm._core.aliases import Array

from .dialect import Columns, records, sample
from .tables import read_table


class Edges(NamedTuple):
    ends: Array  # (edges, 2): numbers in order of first appearance
    weights: Array | None
    nodes: list[str]


class _BadRow(Exception):
    """Holds a row of the parsed table, counted from 0, and what is wrong with it."""


def parse_edges(text: str, delimiter: str, columns: Columns, decimal: str | None) -> Edges:
    """`text` has no comments left."""
    first_line = columns.header_line + 1 if columns.header_line else sample(text, delimiter)[0][0]
    try:
        return _parse(text, delimiter, columns, decimal, first_line)
    except _BadRow as error:
        row, fault = error.args
        raise ValueError(f"line {_line_of(text, delimiter, first_line, row)} {fault}") from None
    except pd.errors.ParserError as error:
        raise ValueError(_unparsable_line(text, delimiter, columns) or str(error).strip()) from None


def _parse(
    text: str, delimiter: str, columns: Columns, decimal: str | None, first_line: int
) -> Edges:
    start = 0
    for _ in range(first_line - 1):
        start = text.find("\n", start) + 1 or len(text)
    table = read_table(text, start, delimiter, columns, decimal)
    ends, nodes = _strip(table.ends, table.nodes)
    _refuse(table.is_too_long, _too_long(columns))
    is_edge = None
    if "" in nodes:
        is_empty = ends == nodes.index("")
        is_edge = ~(is_empty[:, 0] & is_empty[:, 1])
        if table.weights is not None:
            is_edge |= ~pd.isna(table.weights)
        _refuse(is_edge & (is_empty[:, 0] | is_empty[:, 1]), "lacks a node; expected two")
    if "\n" in "".join(nodes):
        is_broken = np.array(["\n" in node for node in nodes])
        _refuse(
            is_broken[ends[:, 0]] | is_broken[ends[:, 1]],
            "has a quote that stays open past its end",
        )
    weights = None if table.weights is None else _weights(table.weights, is_edge, decimal)
    if is_edge is not None:
        empty = nodes.index("")
        ends, weights = ends[is_edge], None if weights is None else weights[is_edge]
        ends -= ends > empty
        del nodes[empty]
    return Edges(ends, weights, nodes)


def _strip(ends: Array, nodes: list[str]) -> tuple[Array, list[str]]:
    if not any(blank in "".join(nodes) for blank in " \t"):
        return ends, nodes
    numbers, names = pd.factorize(np.array([node.strip(" \t") for node in nodes], object))
    return numbers.astype(np.int32)[ends], names.tolist()


def _weights(column: Array, is_edge: Array | None, decimal: str | None) -> Array:
    numbers = column
    if column.dtype == object:
        words = pd.Series(column, dtype=object).fillna("").astype(str).str.strip()
        has_comma = words.str.contains(",", regex=False).to_numpy()
        if decimal is None and has_comma.any():
            could_be_thousands = words[has_comma].str.fullmatch(
                r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
            )
            if could_be_thousands.all():
                row = int(has_comma.argmax())
                raise _BadRow(
                    row,
                    f"has the weight {words[row]!r}, whose comma could mark decimals or thousands; "
                    "set decimal (--decimal) to ',' or '.'",
                )
        if decimal == ",":
            words = words.str.replace(r"(?<=\d)\.(?=\d{3}(?:[.,]|$))", "", regex=True)  # thousands
        words = words.str.replace(",", "" if decimal == "." else ".", regex=False)
        numbers = pd.to_numeric(words, errors="coerce").to_numpy(np.float64)
    with np.errstate(over="ignore"):
        weights: Array = numbers.astype(np.float32)
    is_bad = ~np.isfinite(weights) if is_edge is None else ~np.isfinite(weights) & is_edge
    if is_bad.any():
        row = int(is_bad.argmax())
        given = "no weight" if pd.isna(column[row]) else f"the weight {str(column[row])!r:.60}"
        raise _BadRow(
            row,
            f"has {given}; expected a number that float32 holds. To read only the nodes, set "
            "columns (--columns) to those two",
        )
    return weights


def _too_long(columns: Columns) -> str:
    return (
        f"has more than {columns.width} fields; quote names that hold the delimiter, or set "
        "columns (--columns) to those that count"
    )


def _refuse(is_bad: Array, fault: str) -> None:
    if is_bad.any():
        raise _BadRow(int(is_bad.argmax()), fault)


def _line_of(text: str, delimiter: str, first_line: int, row: int) -> int:
    if '"' not in text:
        return first_line + row
    lines = itertools.islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)  # a field may span lines
    for _ in itertools.islice(reader, row):
        pass
    return first_line + reader.line_num


def _unparsable_line(text: str, delimiter: str, columns: Columns) -> str | None:
    """pandas counts lines in its own way, so look for the fault again."""
    for number, fields in records(io.StringIO(text + "\n"), delimiter):
        if "\n" in fields[-1]:
            return f"line {number} has a quote that stays open past its end"
        if columns.width is not None and len(fields) > columns.width:
            return f"line {number} {_too_long(columns)}"
    return None
