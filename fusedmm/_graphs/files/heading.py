"""Which of a table's first lines stand above its edges: a title, names, units or counts.

In order: a line that names both ends is the header; so are lines of words above columns of
numbers. What only the whole file can tell is left to first_line.py.
"""

import dataclasses

from . import vocabulary
from .dialect import Record, is_number
from .options import Account, setting
from .spellings import MISSING

_MOST_LINES = 8

Table = list[list[str]]


@dataclasses.dataclass(frozen=True)
class Heading:
    lines: int  # of the sample
    names: list[str] = dataclasses.field(default_factory=list)
    has_counts: bool = False  # its one line is numbers, as many as no edge has


def ids_of(table: Table) -> set[str]:
    return {field for fields in table for field in fields[:2]}


def numeric_places(table: Table) -> list[int]:
    """Return the positions of the columns that hold only numbers and missing values."""
    return [
        place
        for place in range(max(map(len, table), default=0))
        if (cells := [f[place] for f in table if len(f) > place and f[place] not in MISSING])
        and all(map(is_number, cells))
    ]


def find_heading(
    rows: list[Record], is_prose: bool, header: bool | None, account: Account
) -> Heading:
    """Find the lines that stand above the edges, and the columns' names among them.

    `is_prose` says that bare spaces separate the fields, so that a title has as many as words.
    """
    table = [fields for _, fields in rows]
    if header is False:
        return Heading(0)
    named = _named_line(rows, header)
    lines = 0 if named is None else named + 1
    if header:
        return Heading(_below_words(table, lines) if lines else 1, table[named or 0])
    lines = _below_words(table, lines)
    above, body = table[:lines], table[lines:]
    width, has_integer_ids = len(body[0]) if body else 0, numeric_places(body)[:2] == [0, 1]
    if lines == 0:
        return _without_words(rows, account)
    if named is None:
        if len(table) == 2 == width == len(table[0]):
            raise ValueError(_ambiguous(rows[0][0]))
        # R leaves out the name of its row names.
        fits = [len(f) == width or (len(f) > width and not is_prose) for f in above]
        is_short = [len(f) == width - 1 > 1 and (not is_prose or f[0] == "V1") for f in above]
        named = next((k for tests in (fits, is_short) for k, fit in enumerate(tests) if fit), None)
    for k, fields in enumerate(above):
        is_plain = (k == named or has_integer_ids) and not any(map(is_number, fields[:2]))
        if len(fields) == width and not is_plain and "" not in fields[:2]:
            account.doubt(f"line {rows[k][0]} was skipped, but could be an edge", "header")
    return Heading(lines, [] if named is None else table[named])


def _ambiguous(line: int) -> str:
    return f"line {line} could be a header or an edge; {setting('header')}"


def _named_line(rows: list[Record], header: bool | None) -> int | None:
    """Return the index of the line whose names mark it as the header, if there is one."""
    table = [fields for _, fields in rows]
    for k, fields in enumerate(table[:_MOST_LINES]):
        ids = ids_of(table[k + 1 :])
        recurs = not ids.isdisjoint(fields[:2])
        if vocabulary.named_ends(fields) and not (len(fields) == 3 and is_number(fields[2])):
            if recurs and fields in table[k + 1 :]:  # files that were joined
                return k
            if recurs and len(fields) == 2 and not fields[0][-1].isdigit() and header is None:
                raise ValueError(_ambiguous(rows[k][0]))
            return k if not recurs or len(fields) > 2 else None
        is_words = not any(map(is_number, fields))
        if is_words and not recurs and vocabulary.place_of(["weight"], fields) is not None:
            return k
        if k == 0 and len(fields) > 2 and not fields[0] and len(table) > 1:
            return k  # pandas' index, even above columns named 0 and 1
        if recurs and len(fields) == len(table[-1]):
            break
    return None


def _below_words(table: Table, known: int) -> int:
    """Count the leading lines that are titles, or have words where all below have numbers."""
    for lines in range(min(_MOST_LINES, len(table) - 1), known, -1):
        above, body = table[known:lines], table[lines:]
        numeric, ids, width = numeric_places(body), ids_of(body), len(body[0])

        def has_words(fields: list[str]) -> bool:
            words = (fields[p] for p in numeric if p < len(fields))  # noqa: B023
            return any(word and not is_number(word) and word not in MISSING for word in words)

        def could_be_edge(fields: list[str]) -> bool:
            if len(fields) != width:  # noqa: B023
                return not has_words(fields) and len(fields) > 1 and not ids.isdisjoint(fields)  # noqa: B023
            has_number = width > 2 and any(map(is_number, fields))  # noqa: B023
            return has_number or not has_words(fields) or not ids.isdisjoint(fields[:2])  # noqa: B023

        chained = sum(len(set(f[:2])) for f in above) > len(ids_of(above))
        is_few = len(above) <= max(len(body), known + 1) or len(body) > 1
        if is_few and has_words(above[-1]) and not chained and not any(map(could_be_edge, above)):
            return lines
    return known


def _without_words(rows: list[Record], account: Account) -> Heading:
    (line, first), body = rows[0], [fields for _, fields in rows[1:]]
    if body and all(map(str.isdecimal, first)) and len(first) not in map(len, body):
        return Heading(1, has_counts=True)
    if len(body) > 1 and all(map(is_number, ids_of(body))) and not all(map(is_number, first[:2])):
        account.doubt(f"line {line} was read as an edge, but could be a title", "header")
    return Heading(0)
