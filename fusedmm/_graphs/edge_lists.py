"""Edge lists, through pandas' parser. Ids are never numbers: they stay bytes until they are few."""

import csv
import io
import itertools
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._typing import Array
from .dialect import SPACES, Columns, records, sample

_LONGEST_PACKED_ID = 32  # bytes; longer ids cost less as Python strings
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_TRAILING_COMMENT = re.compile(r'[ \t]#[ \t][^\n"]*$', re.MULTILINE)


class Edges(NamedTuple):
    ends: Array  # (edges, 2): numbers in order of first appearance
    weights: Array | None
    nodes: list[str]


class _BadRow(Exception):
    """Holds a row of the parsed table, counted from 0, and what is wrong with it."""


def parse_edges(text: str, delimiter: str, columns: Columns, decimal: str | None) -> Edges:
    """`text` has its comment lines emptied."""
    if delimiter == SPACES and "#" in text:
        text = _TRAILING_COMMENT.sub("", text)
    first_line = columns.header_line + 1 if columns.header_line else sample(text, delimiter)[0][0]
    try:
        return _parse(text, delimiter, columns, decimal, first_line)
    except _BadRow as error:
        row, fault = error.args
        raise ValueError(f"line {_line_of(text, delimiter, first_line, row)} {fault}") from None
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise ValueError(_unparsable_line(text, delimiter, columns) or str(error).strip()) from None


def _parse(
    text: str, delimiter: str, columns: Columns, decimal: str | None, first_line: int
) -> Edges:
    content = text.encode().split(b"\n", first_line - 1)[first_line - 1 :] or [b""]
    places = [columns.source, columns.target]
    seen = [
        fields[p]
        for n, fields in sample(text, delimiter)
        if n >= first_line
        for p in places
        if p < len(fields)
    ]
    longest = max((len(field.encode()) for field in seen), default=0)
    for size in (8, 16, _LONGEST_PACKED_ID, None):
        if size is None or size > longest:
            table = _table(content[0], delimiter, columns, size)
            numbered = _number(np.column_stack([table[place] for place in places]))
            if numbered is not None:
                break
    assert numbered is not None
    ends, nodes = _strip(*numbered)

    if columns.width is not None:
        _refuse(table[columns.width] != b"", _too_long(columns))
    is_edge = None
    if "" in nodes:
        is_empty = ends == nodes.index("")
        is_edge = ~(is_empty[:, 0] & is_empty[:, 1])
        if columns.weight is not None:
            is_edge |= ~pd.isna(table[columns.weight])
        _refuse(is_edge & (is_empty[:, 0] | is_empty[:, 1]), "lacks a node; expected two")
    if "\n" in "".join(nodes):
        is_broken = np.array(["\n" in node for node in nodes])
        _refuse(is_broken[ends].any(1), "has a quote that stays open past its end")
    weights = None
    if columns.weight is not None:
        weights = _weights(table[columns.weight], is_edge, decimal)
    if is_edge is not None:
        empty = nodes.index("")
        ends, weights = ends[is_edge], None if weights is None else weights[is_edge]
        ends -= ends > empty
        del nodes[empty]
    return Edges(ends, weights, nodes)


def _table(content: bytes, delimiter: str, columns: Columns, size: int | None) -> dict[int, Array]:
    """A row for each line, blank ones too. Ids are cut to `size` bytes."""
    places = [columns.source, columns.target, *([] if columns.weight is None else [columns.weight])]
    # One column more than a line should have, which shows those that have more.
    count = max(places) + 1 if columns.width is None else columns.width + 1
    dtypes: dict[int, Any] = dict.fromkeys(range(count), "S1")
    dtypes |= dict.fromkeys(places[:2], object if size is None else f"S{size}")

    def read(weight_dtype: type) -> dict[int, Array]:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                io.BytesIO(content or b"\n"),
                sep=r"\s+" if delimiter == SPACES else delimiter,
                header=None,
                names=range(count),
                usecols=range(count) if columns.width is None else None,
                index_col=False,
                dtype=dtypes | dict.fromkeys(places[2:], weight_dtype),
                keep_default_na=False,
                na_values={place: [""] for place in places[2:]},
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        return {place: frame[place].to_numpy() for place in range(count)}

    try:
        return read(np.float64)
    except ValueError as error:
        if len(places) == 2 or isinstance(error, pd.errors.ParserError):
            raise
        return read(object)


def _number(ids: Array) -> tuple[Array, list[str]] | None:
    """Number the ids by first appearance. None if they need more bytes than they were given."""
    if ids.dtype == object:
        numbers, names = pd.factorize(ids.ravel())
        return numbers.reshape(-1, 2), names.tolist()
    if ids.view(np.uint8)[:, ids.itemsize - 1 :: ids.itemsize].any():
        return None
    words = ids.view(np.uint64).reshape(ids.size, ids.itemsize // 8)
    keys = words[:, 0]
    for place in range(1, words.shape[1]):
        keys = keys * _ODD_MULTIPLIER
        keys ^= keys >> np.uint64(29)
        keys += words[:, place]
    numbers, distinct = pd.factorize(keys)
    names = distinct.view("S8")
    if words.shape[1] > 1:
        names = np.empty(len(distinct), ids.dtype)
        names[numbers] = ids.ravel()
        if not np.array_equal(names.take(numbers).view(np.uint64), words.ravel()):
            return None  # two ids share a key
    return numbers.reshape(-1, 2), [name.decode() for name in names.tolist()]


def _strip(ends: Array, nodes: list[str]) -> tuple[Array, list[str]]:
    stripped = [node.strip(" \t") for node in nodes]
    if stripped == nodes:
        return ends, nodes
    numbers, names = pd.factorize(np.array(stripped, object))
    return numbers[ends], names.tolist()


def _weights(column: Array, is_edge: Array | None, decimal: str | None) -> Array:
    numbers = column
    if column.dtype == object:
        words = pd.Series(column, dtype=object).fillna("").str.strip()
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
    places = (columns.source, columns.target, columns.weight or 0)
    for number, fields in records(io.StringIO(text + "\n"), delimiter):
        if "\n" in fields[-1]:
            return f"line {number} has a quote that stays open past its end"
        if columns.width is not None and len(fields) > columns.width:
            return f"line {number} {_too_long(columns)}"
        if len(fields) <= max(places):
            return f"line {number} has {len(fields)} fields; expected {max(places) + 1}"
    return None
