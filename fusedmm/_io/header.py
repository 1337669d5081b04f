"""Which of a table's first lines stand above its edges: a title, names, units or counts.

`RULES` are tried in order on a sample, and the first that applies decides. A line is skipped only
if it cannot be an edge like the others, or if its words are known as a header's. Any other first
line is an edge, and `judge_first_edge` says afterwards if the whole file makes that doubtful.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

from . import vocabulary
from .edges import Edges
from .numbers import is_number
from .options import Account, setting
from .spellings import MISSING
from .tables import SPACES, Record, Rows, Table, block_of
from .text import Piece

_MOST_LINES = 8
_ENOUGH = 10  # edges, for a pattern among them to be no accident


@dataclasses.dataclass(frozen=True)
class Header:
    lines: int  # of the sample
    names: list[str] = dataclasses.field(default_factory=list)
    has_counts: bool = False  # its one line is numbers, as many as no edge has


class Evidence(NamedTuple):
    """What the rules decide by."""

    rows: Rows
    last_comment: list[str]  # the fields of the one just above the rows
    is_prose: bool  # bare spaces separate the fields, so a title has as many as words
    header: bool | None  # the caller's word
    wanted: list[str]  # the names among the caller's columns


def _ids(rows: Rows) -> set[str]:
    return {field for fields in rows for field in fields[:2]}


def numeric_places(rows: Rows) -> list[int]:
    """Return the positions of the columns that hold only numbers and missing values."""
    return [
        place
        for place in range(max(map(len, rows), default=0))
        if (cells := [f[place] for f in rows if len(f) > place and f[place] not in MISSING])
        and all(map(is_number, cells))
    ]


def _by_the_callers_word(found: Evidence) -> Header | None:
    rows, comment = found.rows, found.last_comment
    if found.header is False:
        return _in_the_last_comment(found) or Header(0)
    if not (found.header or found.wanted):
        return None
    plain = {vocabulary.plain_name(name) for name in found.wanted}
    if not found.header and plain <= set(map(vocabulary.plain_name, comment)):
        return Header(0, comment)
    named = (k for k, fields in enumerate(rows[:_MOST_LINES]) if vocabulary.named_ends(fields))
    line = next(named, None)
    return Header(1, rows[0]) if line is None else Header(_below_words(rows, line + 1), rows[line])


def _by_known_names(found: Evidence) -> Header | None:
    """Find a line that names both ends, the weight or two kinds of thing, and is no edge's."""
    rows = found.rows
    for k, fields in enumerate(rows[:_MOST_LINES]):
        recurs = not _ids(rows[k + 1 :]).isdisjoint(fields[:2])
        are_words = not any(map(is_number, fields))
        if vocabulary.named_ends(fields) and not (len(fields) == 3 and is_number(fields[2])):
            is_header = not recurs or len(fields) > 2 or fields in rows[k + 1 :]
            return Header(_below_words(rows, k + 1), fields) if is_header else None
        has_weight = vocabulary.place_of(["weight"], fields) is not None
        has_kinds = len(fields) > 1 and all(map(vocabulary.is_kind, fields[:2]))
        has_kinds = has_kinds and not any(map(vocabulary.is_kind, _ids(rows[k + 1 :])))
        if are_words and not recurs and (has_weight or (has_kinds and k + 1 < len(rows))):
            return Header(_below_words(rows, k + 1), fields)
        if recurs and len(fields) == len(rows[-1]):
            break
    return None


def _by_a_writers_names(found: Evidence) -> Header | None:
    """Know the names that pandas and R make up, and the empty one above their row names."""
    first, body = found.rows[0], found.rows[1:]
    if not body:
        return None
    if len(first) > 2 and not first[0]:
        return Header(1, first)
    for stem, start in ("", 0), ("V", 1), ("X", 1), ("Var", 1), ("Column", 1), ("col", 1):
        if first == [f"{stem}{start + k}" for k in range(len(first))] and len(first) > 1:
            is_alike = any(re.fullmatch(stem + r"\d+", node) for node in _ids(body))
            return None if is_alike or len(first) != len(body[0]) else Header(1)
    return None


def _by_words_above_numbers(found: Evidence) -> Header | None:
    rows, is_prose = found.rows, found.is_prose
    if not (lines := _below_words(rows, 0)):
        return None
    above, width = rows[:lines], len(rows[lines])
    if len(rows) == 2 == width == len(rows[0]):
        raise ValueError(f"its first line could be a header or an edge; {setting('header')}")
    if len(above[-1]) == width and any(map(is_number, above[-1][:2])):
        return None  # such as "Edges 2024", which could be an edge
    fits = [f for f in above if len(f) == width or (len(f) > width and not is_prose)]
    # R leaves out the name of its row names.
    short = [f for f in above if len(f) == width - 1 > 1 and (not is_prose or f[0] == "V1")]
    return Header(lines, next(iter(fits + short), []))


def _by_counts(found: Evidence) -> Header | None:
    first, body = found.rows[0], found.rows[1:]
    are_counts = body and all(map(str.isdecimal, first)) and len(first) not in map(len, body)
    return Header(1, has_counts=True) if are_counts else None


def _in_the_last_comment(found: Evidence) -> Header | None:
    """Take the names from the comment above the edges, as in SNAP's and STRING's files."""
    names = found.last_comment
    if len(names) != len(found.rows[0]) or any(map(is_number, names)):
        return None
    ends = vocabulary.named_ends(names)
    if found.is_prose:  # where it may be a sentence, such as: edges from to
        is_header = ends and (min(ends) == 0 or vocabulary.weight_rank(names[0]) is not None)
        return Header(0, names) if is_header else None
    return Header(0, names) if ends or len(names) > 3 else None


RULES: tuple[Callable[[Evidence], Header | None], ...] = (
    _by_the_callers_word,
    _by_known_names,
    _by_a_writers_names,
    _by_words_above_numbers,
    _by_counts,
    _in_the_last_comment,
)


def find_header(table: Table, header: bool | None, wanted: list[str], account: Account) -> Header:
    """Apply the rules to a table that has a sample, and note where its header was."""
    comment = "".join(text.lstrip(table.marks) + "\n" for _, text in table.opening[-1:])
    evidence = Evidence(
        [record.fields for record in table.sample],
        next((r.fields for r in block_of(Piece(1, comment), table.delimiter).records()), []),
        table.delimiter == SPACES and not table.head.text.lstrip().startswith('"'),
        header,
        wanted,
    )
    found = next(filter(None, (rule(evidence) for rule in RULES)), Header(0))
    first, last = table.sample[0].line, table.sample[max(found.lines - 1, 0)].line
    if not found.lines:
        account.note("a header in the last comment" if found.names else "no header")
    else:
        lines = f"line {first}" if first == last else f"lines {first} to {last}"
        account.note(f"{'counts' if found.has_counts else 'a header'} on {lines}")
    return found


def _below_words(rows: Rows, known: int) -> int:
    """Count the leading lines that are titles, or have words where all below have numbers."""
    for lines in range(min(_MOST_LINES, len(rows) - 1), known, -1):
        above, body = rows[known:lines], rows[lines:]
        numeric, ids = numeric_places(body), _ids(body)
        is_chained = sum(len(set(fields[:2])) for fields in above) > len(_ids(above))
        is_few = len(above) <= max(len(body), known + 1) or len(body) > 1
        could_be_edges = (_could_be_edge(fields, len(body[0]), numeric, ids) for fields in above)
        if is_few and _has_words(above[-1], numeric) and not is_chained and not any(could_be_edges):
            return lines
    return known


def _has_words(fields: list[str], numeric: list[int]) -> bool:
    words = (fields[place] for place in numeric if place < len(fields))
    return any(not is_number(word) and word not in MISSING for word in words)


def _could_be_edge(fields: list[str], width: int, numeric: list[int], ids: set[str]) -> bool:
    has_words = _has_words(fields, numeric)
    if len(fields) != width:
        return not has_words and len(fields) > 1 and not ids.isdisjoint(fields)
    has_number = width > 2 and any(map(is_number, fields))
    return has_number or not has_words or not ids.isdisjoint(fields[:2])


def check_counts(edges: Edges, first: Record) -> None:
    """Check that a first line, skipped for being as wide as no edge, counts the edges or nodes."""
    lines, counts = len(edges.ends) + edges.repeats, list(map(int, first.fields))
    if not {lines, lines / 2} & set(counts) and (len(counts) > 1 or counts[0] < len(edges.nodes)):
        raise ValueError(
            f"line {first.line} has {len(counts)} fields, unlike the others, and does not count "
            f"the {lines:,} edges or their nodes; {setting('header')} to skip it"
        )


def judge_first_edge(edges: Edges, first: Record, account: Account) -> Edges:
    """Record a doubt if the first edge could be a header, or drop it if it counts the others."""
    fields, own = first.fields, set(edges.ends[0].tolist())
    recurs = [bool((edges.ends[1:] == node).any()) for node in edges.ends[0]]
    lines = len(edges.ends) + edges.repeats - 1
    nodes = len(edges.nodes) - len(own) + min(sum(recurs), len(own))
    kind = None
    if all(map(str.isdecimal, fields)):
        *sizes, count = numbers = list(map(int, fields))
        is_exact = (set(sizes) == {nodes} and count == lines) or numbers == [lines, nodes]
        if is_exact and lines > 1 and (not any(recurs) or (lines > nodes + 1 and not all(recurs))):
            account.note(f"counts on line {first.line}")
            return edges.only(slice(1, None))
        is_near = len(set(sizes)) == 1 and lines in (count, 2 * count) and sizes[0] >= nodes
        kind = "counts" if (is_exact and lines > 1) or (is_near and lines >= _ENOUGH) else None
    elif lines and _looks_like_names(fields, any(recurs), edges.nodes[2:1000], nodes < 2 * lines):
        kind = "a header"
    if kind:
        account.doubt(f"line {first.line} was read as an edge, but could be {kind}", "header")
    return edges


def _looks_like_names(fields: list[str], recurs: bool, others: list[str], are_joined: bool) -> bool:
    if vocabulary.named_ends(fields):
        return not fields[0][-1].isdigit()  # node1 may well be a node
    if len(others) > 1 and all(map(is_number, others)):
        return len(fields) == 2 and not all(map(is_number, fields))
    are_words = all(re.fullmatch(r"[^\W\d](?:[^\W\d]|[ .-])*", field) for field in fields)
    are_codes = all(name.isupper() for name in fields + others)  # as of genes or airports
    if recurs or are_codes or not are_words or not others:
        return False
    return are_joined or (len(others) > 2 and len(fields[0]) > 2)
