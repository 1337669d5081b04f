"""Works out from a table's first lines what separates its fields, and which columns to read."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

SPACES = " "  # as a delimiter: any run of spaces and tabs

_SAMPLE_LINES = 200
_COMMENT = re.compile(r"\n[ \t]*[#%][^\n]*")
_TRAILING_COMMENT = re.compile(r'[ \t]#[ \t][^\n"]*$', re.MULTILINE)
_LEADING_COMMENTS = re.compile(r"(?:[ \t]*(?:[#%][^\n]*)?\n)*")
_VISIBLE = re.compile(r"\S")
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")

# A header's names, without case or punctuation, the likeliest first.
_END_NAMES = {
    "source": "target", "src": "dst", "from": "to", "origin": "destination", "start": "end",
    "sender": "receiver", "head": "tail", "citing": "cited", "out": "in",
}  # fmt: skip
_DECORATIONS = ("{}", "{}id", "{}node", "{}nodeid", "{}name", "{}vertex", "node{}", "id{}")
_NUMBERED = ("node", "vertex", "id", "nodeid", "protein", "gene", "user", "name")
_SOURCES = [form.format(name) for form in _DECORATIONS for name in _END_NAMES]
_SOURCES += [name + end for name in _NUMBERED for end in "1a"]
_TARGET_NAMES = (*_END_NAMES.values(), "dest", "tgt", "recipient")
_TARGETS = [form.format(name) for form in _DECORATIONS for name in _TARGET_NAMES]
_TARGETS += [name + end for name in _NUMBERED for end in "2b"]
_WEIGHTS = (
    "weight", "weights", "edgeweight", "w", "wt", "value", "strength", "score", "rating", "count",
    "cost", "distance",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Columns:
    """Places within a line, counted from 0."""

    source: int
    target: int
    weight: int | None
    width: int | None  # more fields than this make a line bad; None allows any number
    header_line: int  # 0 for none


def split_comments(text: str) -> tuple[list[str], str]:
    """The comments that open the text, and the text with every comment line left empty."""
    opening = _LEADING_COMMENTS.match(text)
    head = opening.group() if opening else ""
    body = text[len(head) :]
    if "#" in body or "%" in body:
        body = _COMMENT.sub("\n", "\n" + body)[1:]
    comments = [line.strip().lstrip("#%").strip() for line in head.split("\n") if line.strip()]
    return comments, "\n" * head.count("\n") + body


def without_trailing_comments(text: str, delimiter: str) -> str:
    """Under any other delimiter, a # between spaces may be part of a name."""
    return _TRAILING_COMMENT.sub("", text) if delimiter == SPACES and "#" in text else text


def records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with its line's number and no empty fields at its end."""
    if delimiter == SPACES:
        lines = (line.replace("\t", " ").lstrip(" ") for line in lines)
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for raw in reader:
            fields = [field.strip(" \t") for field in raw]
            while fields and not fields[-1]:
                fields.pop()
            if fields:
                yield number, fields
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {number} cannot be read, as if a quote were open: {error}"
        ) from None


def sample(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    first = _VISIBLE.search(text)
    end = text.find("\n", (first.start() if first else 0) + 2**16)
    lines = io.StringIO(text if end < 0 else text[:end])
    return list(itertools.islice(records(lines, delimiter), _SAMPLE_LINES))


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def checked_delimiter(given: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": SPACES}.get(given, given)
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise ValueError(f"delimiter is {given!r}; expected one ASCII character, 'tab' or 'space'")
    return delimiter


def find_delimiter(text: str) -> str:
    """The first of tab, semicolon and comma that splits most lines, or else spaces."""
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


def plain_name(field: str) -> str:
    return re.sub(r"[\W_]", "", field).casefold()


def place_of(names: Sequence[str], fields: Sequence[str]) -> int | None:
    plain = [plain_name(field) for field in fields]
    return next((plain.index(name) for name in names if name in plain), None)


def _names_both_ends(fields: Sequence[str]) -> bool:
    return place_of(_SOURCES, fields) is not None and place_of(_TARGETS, fields) is not None


def _is_header(number: int, first: list[str], rest: list[list[str]]) -> bool:
    ambiguous = f"line {number} could be a header or an edge; set header (--header or --no-header)"
    ids = {field for fields in rest for field in fields[:2]}
    recurs = not ids.isdisjoint(first[:2])
    if _names_both_ends(first) and not (len(first) == 3 and is_number(first[2])):
        if recurs and len(first) == 2 and not first[0][-1].isdigit():
            raise ValueError(ambiguous)
        return not recurs or len(first) > 2
    if place_of(_WEIGHTS[:1], first) is not None and not recurs and not any(map(is_number, first)):
        return True
    if not rest or recurs or any(map(is_number, first)) or len(first) < 2:
        return False
    if len(first) > 2:  # words over a column of numbers
        return any(len(fields) == len(first) and any(map(is_number, fields)) for fields in rest)
    if all(map(is_number, ids)) and len(rest) == 1:
        raise ValueError(ambiguous)
    return all(map(is_number, ids))


def _chosen(columns: Sequence[str | int], names: list[str], width: int) -> list[int]:
    places = []
    for column in columns:
        place = place_of([plain_name(column)], names) if isinstance(column, str) else column
        place = names.index(column) if isinstance(column, str) and column in names else place
        if place is None or not 0 <= place < width:
            known = f"one of {names} or " if names else ""
            raise ValueError(f"it has no column {column!r}; expected {known}0 to {width - 1}")
        places.append(place)
    if len(set(places)) < len(places):
        raise ValueError(f"columns is {tuple(columns)}; expected no column twice")
    return places


def find_columns(
    text: str,
    comments: list[str],
    delimiter: str,
    header: bool | None,
    columns: Sequence[str | int] | None,
    has_timestamps: bool,
) -> Columns:
    (number, first), *others = sample(text, delimiter)
    if len(first) < 2:
        raise ValueError(f"line {number} has one field, {first[0]!r:.60}; expected two nodes")
    if header is None and columns is not None:
        header = True if any(isinstance(column, str) for column in columns) else None
    if header is None:
        header = _is_header(number, first, [fields for _, fields in others])
    names, width = first if header else [], len(first)
    for _, fields in records(comments[-1:] if not header else [], delimiter):
        names = fields if len(fields) == width and _names_both_ends(fields) else []
    header_line = number if header else 0

    if columns is not None:
        source, target, *weight = _chosen(columns, names, width)
        return Columns(source, target, weight[0] if weight else None, None, header_line)
    ends = place_of(_SOURCES, names), place_of(_TARGETS, names)
    if ends[0] is not None and ends[1] is not None:
        return Columns(ends[0], ends[1], place_of(_WEIGHTS, names), width, header_line)
    if (
        (width > 3 and not has_timestamps)
        or "" in names[:2]
        or place_of(_WEIGHTS, names[:2]) is not None
    ):
        raise ValueError(
            f"line {number} has {width} fields, {first!r:.100}, and no names that mark the two "
            "nodes; set columns (--columns), or delimiter (--delimiter) if it was split wrongly"
        )
    third = place_of(_WEIGHTS, names) if names else 2 if width > 2 else None
    return Columns(0, 1, third, width, header_line)
