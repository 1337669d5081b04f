"""Parses one piece of an edge list with pandas, and names its first bad line.

Ids are never read as numbers. They stay bytes of a fixed width until they have been numbered, so
that only the distinct ones become strings.
"""

import csv
import io
import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fusedmm._core.aliases import Array

from .columns import Columns
from .commas import Commas
from .dialect import SPACES, records
from .edges import weight_fault
from .options import setting
from .text import Piece

_ID_DTYPES = ("S8", "S16", "S32", "S64", object)  # longer ids cost less as Python strings
_OPEN_QUOTE = "has a quote that stays open past its end"


class Rows(NamedTuple):
    """The parsed lines of one piece, without the blank ones."""

    ids: Array  # (rows, 2)
    weights: Array | None
    is_arc: Array | None


class _BadRow(Exception):
    """Holds a row of the parsed piece, counted from 0, and what is wrong with it."""


class Parser:
    """Parses the pieces of one edge list, which it may do on several threads at once."""

    def __init__(self, delimiter: str, columns: Columns, decimal: str | None) -> None:
        self.delimiter, self.columns, self.commas = delimiter, columns, Commas(decimal)
        places = columns.source, columns.target, columns.weight or 0, columns.direction or 0
        self.count = columns.width or max(places) + 1
        self.widest = 0  # among _ID_DTYPES, so far

    def parse(self, piece: Piece) -> Rows:
        """Parse a piece, or raise a `ValueError` that names its first bad line."""
        try:
            return self._checked(piece)
        except _BadRow as error:
            row, fault = error.args
            raise ValueError(f"line {self._line_of(piece, row)} {fault}") from None
        except pd.errors.ParserError as error:
            raise ValueError(self._unparsable_line(piece) or str(error).strip()) from None

    def _checked(self, piece: Piece) -> Rows:
        columns, lines = self.columns, piece.text.encode()
        ids, fields = self._split(lines)
        for spare in fields[self.count :]:
            _refuse(spare != b"", self._too_long())
        if b'"' in lines:
            _refuse(_holds(ids, "\n"), _OPEN_QUOTE)
        if b'"' in lines or (
            self.delimiter != SPACES
            and b" " in lines.replace(b"\t", b"" if self.delimiter == "\t" else b" ")
        ):
            ids = _stripped(ids)
        is_empty = ids == "" if ids.dtype == object else ids.view(np.uint8)[:, :: ids.itemsize] == 0
        raw_weights = None if columns.weight is None else fields[columns.weight]
        is_edge = np.ones(len(ids), bool)
        if has_blanks := is_empty.any():
            is_edge = ~(is_empty[:, 0] & is_empty[:, 1])
            is_edge |= raw_weights is not None and ~pd.isna(raw_weights)
            _refuse(is_edge & (is_empty[:, 0] | is_empty[:, 1]), "lacks a node; expected two")
        weights = None if raw_weights is None else self._weights(piece, raw_weights, is_edge)
        is_arc = (
            None if columns.direction is None else np.isin(fields[columns.direction], (b"D", b"d"))
        )
        if has_blanks:
            return Rows(ids[is_edge], *(a if a is None else a[is_edge] for a in (weights, is_arc)))
        return Rows(ids, weights, is_arc)

    def _split(self, lines: bytes) -> tuple[Array, list[Array]]:
        """Return the ids, in the narrowest dtype that holds them, and all the columns."""
        for widest in range(self.widest, len(_ID_DTYPES)):
            dtype = _ID_DTYPES[widest]
            try:
                fields = self._fields(self.count, lines, dtype)
            except pd.errors.ParserError:
                fields = self._fields(self.count + self._spare_fields(lines), lines, dtype)
            ends = fields[self.columns.source], fields[self.columns.target]
            ids = np.column_stack(ends).astype(dtype, copy=False)
            if dtype is object or not ids.view(np.uint8)[:, ids.itemsize - 1 :: ids.itemsize].any():
                break
        self.widest = max(self.widest, widest)
        return ids, fields

    def _fields(self, count: int, lines: bytes, id_dtype: Any) -> list[Array]:
        columns = self.columns
        dtypes = dict.fromkeys(range(count), "S1") | dict.fromkeys(
            (columns.source, columns.target), id_dtype
        )
        weight = [] if columns.weight is None else [columns.weight]
        # pandas has special rules for a first line, so it gets a made-up one.
        content = (self.delimiter.join("0" * count) + "\n").encode() + lines

        def read(weight_dtype: type) -> list[Array]:
            frame = pd.read_csv(
                io.BytesIO(content),
                sep=r"\s+" if self.delimiter == SPACES else self.delimiter,
                header=None,
                usecols=range(count) if columns.width is None else None,
                dtype=dtypes | dict.fromkeys(weight, weight_dtype),
                keep_default_na=False,
                na_values={place: [""] for place in weight},
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
            return [frame[place].to_numpy()[1:] for place in range(count)]

        try:
            return read(object if self.commas.decimal == "," else np.float64)
        except ValueError:
            return read(object)

    def _spare_fields(self, lines: bytes) -> int:
        """Count the most delimiters that end a line, as spreadsheets leave them."""
        mark, spare = self.delimiter.encode(), 0
        if self.delimiter != SPACES and self.columns.width is not None:
            while spare < 256 and mark * (spare + 1) + b"\n" in lines:
                spare += 1
        return spare

    def _weights(self, piece: Piece, raw_weights: Array, is_edge: Array) -> Array:
        numbers = raw_weights
        if raw_weights.dtype == object:
            numbers = self.commas.numbers(raw_weights, lambda row: self._line_of(piece, row))
        with np.errstate(over="ignore"):
            weights: Array = numbers.astype(np.float32)
        is_bad = ~np.isfinite(weights) & is_edge
        if is_bad.any():
            row = int(is_bad.argmax())
            raise _BadRow(row, f"has {weight_fault(raw_weights[row])}")
        return weights

    def _too_long(self) -> str:
        return (
            f"has more than {self.columns.width} fields; quote names that hold the delimiter, "
            f"{setting('columns')} to those that count, or format (--format) if it is no edge list"
        )

    def _line_of(self, piece: Piece, row: int) -> int:
        if '"' not in piece.text:
            return piece.line + row
        reader = csv.reader(
            io.StringIO(piece.text), delimiter=self.delimiter, skipinitialspace=True
        )
        for _ in itertools.islice(reader, row):  # a field may span lines
            pass
        return piece.line + reader.line_num

    def _unparsable_line(self, piece: Piece) -> str | None:
        """Find and describe the line that pandas refused, as it counts lines in its own way."""
        for number, fields in records(io.StringIO(piece.text), self.delimiter, piece.line):
            if "\n" in fields[-1]:
                return f"line {number} {_OPEN_QUOTE}"
            if self.columns.width is not None and len(fields) > self.columns.width:
                return f"line {number} {self._too_long()}"
        return None


def _holds(ids: Array, character: str) -> Array:
    """Return, for each row, whether either of its ids holds the character."""
    if ids.dtype == object:
        return np.array([character in u + v for u, v in ids.tolist()], bool)
    is_it = ids.view(np.uint8) == ord(character)
    return is_it.any(1) if is_it.any() else np.zeros(len(ids), bool)


def _stripped(ids: Array) -> Array:
    if ids.dtype == object:
        return np.array([name.strip(" \t") for name in ids.ravel()], object).reshape(-1, 2)
    letters = ids.view(np.uint8).ravel()
    is_blank = (letters == ord(" ")) | (letters == ord("\t"))
    if is_blank[:: ids.itemsize].any() or (is_blank[:-1] & (letters[1:] == 0)).any():
        return np.char.strip(ids, b" \t").astype(ids.dtype)
    return ids


def _refuse(is_bad: Array, fault: str) -> None:
    if is_bad.any():
        raise _BadRow(int(is_bad.argmax()), fault)
