"""What separates a table's fields, and which of its lines are comments."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

SPACES = " "  # as a delimiter: any run of spaces and tabs
MARKS = "#%"  # that open a comment, by default
SAMPLE_LINES = 200

Record = tuple[int, list[str]]  # a line's number, and its fields

_EXCEL_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n)', re.IGNORECASE)
_TRAILING_COMMENT = re.compile(r'[ \t]#[ \t][^\n"]*$', re.MULTILINE)
_VISIBLE = re.compile(r"\S")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?")


def declared_delimiter(text: str) -> tuple[str | None, str]:
    """Return the delimiter of Excel's first line, sep=X, and the text with that line left empty."""
    match = _EXCEL_DELIMITER.match(text)
    return (match[1], text[match.end() :]) if match else (None, text)


def opening_comments(text: str, marks: str) -> list[str]:
    lines = (line.strip() for line in io.StringIO(text[: 2**20]) if line.strip())
    return list(itertools.takewhile(lambda line: line[0] in marks, lines))


def without_comments(text: str, marks: str, replace: Callable[[str], str] = lambda _: "") -> str:
    """Empty each comment line, or pass it through `replace`, so that lines keep their numbers."""
    if not any(mark in text for mark in marks):
        return text
    comment = re.compile(rf"\n[ \t]*([{re.escape(marks)}][^\n]*)")
    return comment.sub(lambda match: "\n" + replace(match[1]), "\n" + text)[1:]


def without_trailing_comments(text: str, marks: str, delimiter: str) -> str:
    """Remove the comments at the ends of lines whose fields are separated by spaces.

    Under any other delimiter, a # between spaces may be part of a name.
    """
    has_any = delimiter == SPACES and "#" in marks and "#" in text
    return _TRAILING_COMMENT.sub("", text) if has_any else text


def records(lines: Iterable[str], delimiter: str, first: int = 1) -> Iterator[Record]:
    """Yield the line number and fields of each record that is not blank.

    Empty fields at a record's end are dropped.
    """
    if delimiter == SPACES:
        lines = (line.replace("\t", " ").lstrip(" ") for line in lines)
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), first
    try:
        for raw in reader:
            fields = [field.strip(" \t") for field in raw]
            while fields and not fields[-1]:
                fields.pop()
            if fields:
                yield number, fields
            number = reader.line_num + first
    except csv.Error as error:
        raise ValueError(
            f"line {number} cannot be read, as if a quote were open: {error}"
        ) from None


def sample(text: str, delimiter: str) -> list[Record]:
    """Return the first records of the text."""
    first = _VISIBLE.search(text)
    start = text.rfind("\n", 0, first.start()) + 1 if first else len(text)
    end = text.find("\n", start + 2**16) + 1 or len(text)
    parsed = records(io.StringIO(text[start:end]), delimiter, 1 + text.count("\n", 0, start))
    return list(itertools.islice(parsed, SAMPLE_LINES))


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def checked_delimiter(name: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": SPACES}.get(name, name)
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise ValueError(f"delimiter is {name!r}; expected one ASCII character, 'tab' or 'space'")
    return delimiter


def find_delimiter(text: str) -> str:
    """Return the first of tab, semicolon and comma that splits most lines, or else spaces."""
    by_spaces = [fields for _, fields in sample(text, SPACES)]
    for delimiter in "\t;,":
        lines = [fields for _, fields in sample(text, delimiter)]
        split = [fields for fields in lines if sum(map(bool, fields)) > 1]
        if 2 * len(split) < len(lines) or not split:
            continue
        if delimiter == "\t":  # people mix tabs with spaces, and align columns by repeating them
            has_names = any(" " in field for fields in split for field in fields)
            all_numbers = all(is_number(field) for fields in by_spaces[1:] for field in fields)
            is_ragged = len(split) < len(lines) or all("" in fields[:2] for fields in split[1:])
            if has_names and all_numbers and len(lines) > 1:
                return SPACES
            if is_ragged and not has_names and len(set(map(len, by_spaces))) == 1:
                return SPACES
        elif all(
            len(f) > 2 and delimiter not in f[0] + f[1] and is_number(f[2]) for f in by_spaces
        ):
            raise ValueError(
                f"its fields could be separated by spaces or by {delimiter!r}; "
                "set delimiter (--delimiter) to one of them"
            )
        return delimiter
    return SPACES
