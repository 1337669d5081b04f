"""The one reader of tables: it finds what separates the fields, and splits the lines."""

import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusedmm._core.aliases import Array
from fusedmm._kernels.graph.fields import Flag, split

from .numbers import has_both_marks, is_number
from .text import MOST_LINE_CHARACTERS, Piece

SPACES = " "  # as a delimiter: any run of spaces and tabs
MARKS = "#%"  # that open a comment, by default
SAMPLE_LINES = 200
OPEN_QUOTE = "has a quote that stays open past its end"

Rows = list[list[str]]
Text = Callable[[], Iterator[Piece]]  # starts from the beginning at each call

_EXCEL_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n)', re.IGNORECASE)
_NAMES = {"\t": "tabs", " ": "spaces", ",": "commas", ";": "semicolons", "|": "bars"}


class Record(NamedTuple):
    line: int
    fields: list[str]  # without empty ones at the end
    is_marked: bool = False  # it starts as a comment does


class Block(NamedTuple):
    """The records of one piece, as fields.pyx gives them."""

    text: bytearray
    bounds: Array
    firsts: Array
    lines: Array
    flags: Array

    def record(self, number: int) -> Record:
        bounds = self.bounds[self.firsts[number] : self.firsts[number + 1]].tolist()
        fields = [self.text[start:end].decode() for start, end in bounds]
        return Record(int(self.lines[number]), fields, bool(self.flags[number] & Flag.MARKED))

    def records(self) -> Iterator[Record]:
        return map(self.record, range(len(self.lines)))


def block_of(piece: Piece, delimiter: str, marks: str = "") -> Block:
    text = bytearray(piece.text, "utf-8")
    text += bytes(8)
    return Block(text, *split(text, ord(delimiter), marks.encode(), piece.line))


class Table:
    """A text with its delimiter, the comments that open it, and a sample of its other records."""

    def __init__(self, text: Text, delimiter: str | None, marks: str | None) -> None:
        self._text, self.marks = text, MARKS if marks is None else marks
        if not self.marks.isascii():
            raise ValueError(f"comments is {marks!r}; expected ASCII characters")
        head, self.opening = self._head()
        declared = _EXCEL_DELIMITER.match(next(text(), Piece(1, "")).text)
        stated = delimiter if delimiter is not None else declared[1] if declared else None
        self.delimiter = self._found_delimiter(head) if stated is None else _checked(stated)
        self.head, self.sample = head, self._sampled(head, self.delimiter)

    def describe(self) -> str:
        return f"fields between {_NAMES.get(self.delimiter, repr(self.delimiter))}"

    def blocks(self) -> Iterator[Block]:
        for piece in self._pieces():
            block = block_of(piece, self.delimiter, self.marks)
            if len(block.lines) and block.flags[-1] & Flag.STAYS_OPEN:
                raise ValueError(f"line {block.lines[-1]} {OPEN_QUOTE}")
            yield block

    def records(self) -> Iterator[Record]:
        return (record for block in self.blocks() for record in block.records())

    def _pieces(self) -> Iterator[Piece]:
        for line, text in self._text():
            declared = _EXCEL_DELIMITER.match(text) if line == 1 else None
            yield Piece(line, text[declared.end() :] if declared else text)

    def _head(self) -> tuple[Piece, list[tuple[int, str]]]:
        """Return the first lines below the opening comments, and those with their numbers."""
        opening, size = list[tuple[int, str]](), 0
        for piece in self._pieces():
            start = 0
            for number, line in enumerate(io.StringIO(piece.text), piece.line):
                if line.strip() and line.lstrip()[0] not in self.marks:
                    end = piece.text.find("\n", start + 2**16) + 1 or len(piece.text)
                    return Piece(number, piece.text[start:end]), opening
                start += len(line)
                opening += [(number, line.strip())] if line.strip() else []
            if (size := size + start) > MOST_LINE_CHARACTERS:
                raise ValueError(f"its first {MOST_LINE_CHARACTERS:,} characters are comments")
        return Piece(1, ""), opening

    def _sampled(self, head: Piece, delimiter: str) -> list[Record]:
        records = block_of(head, delimiter, self.marks).records()
        return list(itertools.islice((r for r in records if not r.is_marked), SAMPLE_LINES))

    def _found_delimiter(self, head: Piece) -> str:
        """Return the first of tab, semicolon, comma and bar that splits most lines, or spaces."""
        by_spaces = [record.fields for record in self._sampled(head, SPACES)]
        for delimiter in "\t;,|":
            lines = [record.fields for record in self._sampled(head, delimiter)]
            parted = [fields for fields in lines if sum(map(bool, fields)) > 1]
            if 2 * len(parted) < len(lines) or not parted:
                continue
            if delimiter == "\t":
                return SPACES if _has_mixed_blanks(lines, parted, by_spaces) else delimiter
            if delimiter == "|":  # which names such as gi|123 hold too
                is_spaced = all(len(f) > 1 and "|" not in f for f in by_spaces)
                return SPACES if is_spaced and len(set(map(len, by_spaces))) == 1 else delimiter
            edges = by_spaces[len(by_spaces) > 1 and delimiter not in "".join(by_spaces[0]) :]
            if all(len(f) > 2 and delimiter not in f[0] + f[1] and is_number(f[2]) for f in edges):
                if any(has_both_marks(fields[2]) for fields in edges):
                    return SPACES
                raise ValueError(
                    f"its fields could be separated by spaces or by {delimiter!r}; "
                    "set delimiter (--delimiter) to one of them"
                )
            return delimiter
        return SPACES


def _has_mixed_blanks(lines: Rows, parted: Rows, by_spaces: Rows) -> bool:
    """Return whether tabs are mixed with spaces, or repeated to align the columns."""
    if any(" " in field for fields in parted for field in fields):
        return len(lines) > 1 and all(is_number(f) for fields in by_spaces[1:] for f in fields)
    is_ragged = len(parted) < len(lines) or all("" in fields[:2] for fields in parted[1:])
    return is_ragged and len(set(map(len, by_spaces))) == 1


def _checked(name: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": SPACES}.get(name, name)
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise ValueError(f"delimiter is {name!r}; expected one ASCII character, 'tab' or 'space'")
    return delimiter


def cells(rows: Rows, place: int) -> list[str]:
    return [fields[place] for fields in rows if len(fields) > place]
