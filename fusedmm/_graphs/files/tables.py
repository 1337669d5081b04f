"""Parses an edge list's lines with pandas, piece by piece on several threads.

Ids are never read as numbers. They stay bytes of a fixed width until they have been numbered, so
that only the distinct ones become strings.
"""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fusedmm._core.aliases import Array
from fusedmm._core.threads import default_threads
from fusedmm._kernels._edges import Numbering

from .dialect import SPACES, Columns

_PIECE_CHARACTERS = 2**21
_ID_BYTES = (8, 16, 32, 64)  # longer ids cost less as Python strings


class Table(NamedTuple):
    """A row for each line, blank ones too."""

    ends: Array  # (rows, 2): numbers in order of first appearance
    nodes: list[str]
    weights: Array | None  # float64, or str if some are no plain numbers; NaN where absent
    is_too_long: Array


class _Piece(NamedTuple):
    ids: Array
    weights: Array | None
    is_too_long: Array


def read_table(
    text: str, start: int, delimiter: str, columns: Columns, decimal: str | None
) -> Table:
    """The lines from that character on."""
    reader = _Reader(text, delimiter, columns, decimal)
    try:
        return reader.read(list(_cuts(text, start)))
    except pd.errors.ParserError:
        if '"' not in text:
            raise
        return reader.read([slice(start, None)])  # a cut may have fallen inside quotes


def _cuts(text: str, start: int) -> Iterator[slice]:
    while True:
        end = text.find("\n", start + _PIECE_CHARACTERS) + 1 or len(text)
        yield slice(start, end)
        if end == len(text):
            return
        start = end


class _Reader:
    def __init__(self, text: str, delimiter: str, columns: Columns, decimal: str | None) -> None:
        self.weight_dtype = object if decimal == "," else np.float64
        self.text, self.delimiter, self.columns = text, delimiter, columns
        self.count = columns.width or max(columns.source, columns.target, columns.weight or 0) + 1

    def read(self, cuts: list[slice]) -> Table:
        with ThreadPoolExecutor(default_threads()) as pool:
            for size in _ID_BYTES:
                if table := self._with_ids_of(size, cuts, pool):
                    return table
            pieces = list(pool.map(lambda cut: self._parse(cut, object), cuts))
        table = _joined(pieces, [])
        numbers, names = pd.factorize(table.ends.ravel())
        return table._replace(ends=numbers.astype(np.int32).reshape(-1, 2), nodes=names.tolist())

    def _with_ids_of(self, size: int, cuts: list[slice], pool: ThreadPoolExecutor) -> Table | None:
        """None if an id needs more bytes."""
        numbering, pieces = Numbering(size // 8), []
        for piece in pool.map(lambda cut: self._parse(cut, f"S{size}"), cuts):
            if piece.ids.view(np.uint8)[:, size - 1 :: size].any():
                return None
            numbers = numbering.number(piece.ids.view(np.uint64).reshape(-1, size // 8))
            pieces.append(piece._replace(ids=numbers))
        letters = numbering.names().view(np.uint8)
        is_kept = letters != 0
        is_kept[:, -1] = True  # one zero after each name
        return _joined(pieces, letters[is_kept].tobytes().decode().split("\0")[:-1])

    def _parse(self, cut: slice, id_dtype: Any) -> _Piece:
        lines = self.text[cut].encode()
        try:
            return self._parse_as(self.count, lines, id_dtype)
        except pd.errors.ParserError:
            return self._parse_as(self.count + self._spare_fields(lines), lines, id_dtype)

    def _parse_as(self, count: int, lines: bytes, id_dtype: Any) -> _Piece:
        columns = self.columns
        dtypes = dict.fromkeys(range(count), "S1") | {
            columns.source: id_dtype,
            columns.target: id_dtype,
        }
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
            fields = read(self.weight_dtype)
        except ValueError:
            fields = read(object)
        is_too_long = np.zeros(len(fields[0]), bool)
        for spare in fields[self.count :]:
            is_too_long |= spare != b""
        ids = np.column_stack([fields[columns.source], fields[columns.target]]).astype(
            id_dtype, copy=False
        )
        return _Piece(ids, fields[weight[0]] if weight else None, is_too_long)

    def _spare_fields(self, lines: bytes) -> int:
        """Lines may end in delimiters, as spreadsheets leave them."""
        mark, spare = self.delimiter.encode(), 0
        if self.delimiter != SPACES and self.columns.width is not None:
            ended = lines + b"\n"
            while spare < 256 and mark * (spare + 1) + b"\n" in ended:
                spare += 1
        return spare


def _joined(pieces: list[_Piece], nodes: list[str]) -> Table:
    ids, weights, is_too_long = zip(*pieces, strict=True)
    all_weights = None if weights[0] is None else np.concatenate(weights)
    return Table(
        np.concatenate(ids).reshape(-1, 2), nodes, all_weights, np.concatenate(is_too_long)
    )
