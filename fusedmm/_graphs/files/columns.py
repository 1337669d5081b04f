"""Which of a table's columns hold the two nodes, the weight and the direction.

In order: the caller's choice; the columns whose names mark the ends; the first two after any row
names.
"""

import dataclasses
import re
from collections.abc import Sequence

from . import vocabulary
from .dialect import is_number
from .heading import Table, numeric_places
from .options import Account, Options, setting

_ENOUGH_ROWS = 10  # for a first column that counts them to be no accident
_FIGURE = re.compile(r"[-+]?\d[-+\d.,:/ TZ]*|")  # a number, a date or a time
# Years, dates as 20240131, and Unix times since 1980 in seconds or in smaller units.
_TIMES = [(1900, 2100), (19000101, 21001231)] + [(3e8 * 1e3**k, 4.2e9 * 1e3**k) for k in range(4)]


@dataclasses.dataclass(frozen=True)
class Columns:
    """The positions of a table's columns within a line, counted from 0."""

    source: int
    target: int
    weight: int | None
    width: int | None  # more fields than this make a line bad; None allows any number
    names: list[str]
    direction: int | None = None  # Gephi's Type: Directed or Undirected

    def name(self, place: int) -> str:
        return repr(self.names[place]) if place < len(self.names) else str(place)

    def describe(self) -> str:
        weights = "no weights" if self.weight is None else f"weights in {self.name(self.weight)}"
        return f"nodes in columns {self.name(self.source)} and {self.name(self.target)}, {weights}"


def cells(table: Table, place: int) -> list[str]:
    return [fields[place] for fields in table if len(fields) > place]


def counts_rows(column: list[str]) -> bool:
    """Return whether the column counts up from 0 or 1."""
    return any(column == [str(first + k) for k in range(len(column))] for first in (0, 1))


def are_row_names(column: list[str]) -> bool:
    """Return whether the column could be R's row names.

    Those are distinct numbers in any order, as they stay with rows that are sorted or filtered.
    """
    return all(map(str.isdecimal, column)) and len(set(column)) == len(column)


def with_row_names(names: list[str], body: Table) -> list[str]:
    """Return the header, with an empty name in front if the rows have names.

    R's write.table leaves its row names out of the header, which is then one field short.
    """
    is_short = bool(names and body) and all(len(fields) == len(names) + 1 for fields in body)
    return ["", *names] if is_short and are_row_names(cells(body, 0)) else names


def find_columns(
    names: list[str], body: Table, options: Options, account: Account, has_times: bool = False
) -> Columns:
    """Decide which columns hold the nodes, the weight and the direction.

    `names` may be empty. With `has_times`, a fourth column is known to hold no node.
    """
    header, names = names, with_row_names(names, body)
    width = len(names) or len(body[0])
    direction = vocabulary.place_of(["type"], names)
    marks = {cell.casefold() for cell in cells(body, direction)} if direction is not None else set()
    if not marks - {""} or not marks <= {"directed", "undirected", ""}:
        direction = None
    if options.columns is not None:
        source, target, *weights = chosen_places(options.columns, names, width)
        return Columns(source, target, weights[0] if weights else None, None, names, direction)

    ends = _named_ends(names, body, account) or _leading_ends(
        names, body, width, has_times, account
    )
    if names is not header and _share_ids(body, *ends) <= _share_ids(body, 0, 1):
        account.doubt(
            "the header is one field short, so column 0 was taken for row names", "columns"
        )
    if names:
        numeric = [place for place in numeric_places(body) if place not in ends]
        numeric = numeric[_after_row_names(names, body) and numeric[:1] == [0] :]
        weight = weight_among(names, numeric, account)
    else:
        weight = 2 if width > 2 else None
        if weight and not has_times and _are_times(cells(body, weight)):
            account.doubt(
                "column 2 was read as weights, but looks like times", "columns", "to 0,1 or 0,1,2"
            )
    return Columns(*ends, weight, width, names, direction)


def weight_among(names: Sequence[str], numeric: Sequence[int], account: Account) -> int | None:
    """Return the position of the weight's column, with a doubt if a likely one is left out."""
    weight = vocabulary.place_of(vocabulary.WEIGHTS, names)
    unused = [names[p] for p in numeric if p < len(names) and vocabulary.could_be_weight(names[p])]
    if weight is None and unused:
        guess = f"the column {unused[-1]!r} was left out, so every edge weighs 1"
        account.doubt(guess, "columns", "to the two nodes' and any weight's")
    return weight


def chosen_places(columns: Sequence[str | int], names: list[str], width: int) -> list[int]:
    """Return the positions of the columns that the caller chose by name or by number."""
    places = []
    for column in columns:
        place: str | int | None = column
        if isinstance(column, str):
            plain = vocabulary.plain_name(column)
            place = names.index(column) if column in names else vocabulary.place_of([plain], names)
        if not isinstance(place, int) or not 0 <= place < width:
            known = f"one of {names} or " if names else ""
            raise ValueError(f"it has no column {column!r}; expected {known}0 to {width - 1}")
        places.append(place)
    if len(set(places)) < len(places):
        raise ValueError(f"columns is {tuple(columns)}; expected no column twice")
    return places


def _share_ids(body: Table, one: int, other: int) -> bool:
    return not set(cells(body, one)).isdisjoint(cells(body, other))


def _after_row_names(names: list[str], body: Table) -> int:
    """Return the position of the first column after any row names, which is 0 or 1."""
    others = [name for name in names[1:] if vocabulary.plain_name(name) not in vocabulary.WEIGHTS]
    if len(others) < 2 or not vocabulary.is_row_names(names[0]) or names[1] == "Y":
        return 0
    first = cells(body, 0)
    return int(not names[0] or len(set(first)) == len(first))


def _named_ends(names: list[str], body: Table, account: Account) -> tuple[int, int] | None:
    """Return the columns whose names mark an edge's two ends, if there are any.

    The first two columns compete with named ones further on, which may hold times.
    """
    ends, first = vocabulary.named_ends(names), _after_row_names(names, body)
    if ends is None or min(ends) < first + 2:
        return ends
    leading = first, first + 1
    if vocabulary.is_sure(names[ends[0]]):
        if not vocabulary.named_ends(names[first : first + 2]):
            return ends
    else:
        are_figures = [all(map(_FIGURE.fullmatch, cells(body, p))) for p in (*leading, ends[0])]
        lead = _share_ids(body, *leading) - _share_ids(body, *ends)
        if lead > 0 or are_figures == [False, False, True]:
            ends, leading = leading, ends
        elif lead < 0 or not are_figures[2]:
            return ends
    taken, other = ([names[place] for place in pair] for pair in (ends, leading))
    account.doubt(f"the nodes were taken from the columns {taken}, and not {other}", "columns")
    return ends


def _leading_ends(
    names: list[str], body: Table, width: int, has_times: bool, account: Account
) -> tuple[int, int]:
    """Return the nodes' columns where no names mark them: as a rule, the first two."""
    first = _after_row_names(names, body)
    leading, shares = names[first : first + 2], _share_ids(body, first, first + 1)
    has_weight = vocabulary.place_of(vocabulary.WEIGHTS, names[first + 2 : first + 3]) is not None
    if (
        (width - first > 3 and not (has_times or has_weight or (names and shares)))
        or "" in leading
        or len(leading) == 1
        or vocabulary.place_of(vocabulary.WEIGHTS, leading) is not None
    ):
        raise ValueError(
            f"it has {width} fields, {names or body[0]!r:.100}, and no names that mark the two "
            f"nodes; {setting('columns')}, or delimiter (--delimiter) if it was split wrongly"
        )
    if first or has_times or has_weight or not _share_ids(body, 1, 2):
        return first, first + 1
    if (
        names
        and not shares
        and not (vocabulary.could_be_weight(names[0]) and 2 in numeric_places(body))
    ):
        account.doubt(f"the nodes were taken from {names[1:3]}, which share ids", "columns")
        return 1, 2
    is_path = cells(body, 0)[1:] == cells(body, 1)[:-1]
    if len(body) >= (2 if names else _ENOUGH_ROWS) and counts_rows(cells(body, 0)) and not is_path:
        account.doubt("column 0 was read as nodes, but could be row numbers", "columns")
    return 0, 1


def _are_times(column: list[str]) -> bool:
    if not all(is_number(cell) and "," not in cell for cell in column):
        return False
    numbers = list(map(float, column))
    is_whole = all(number.is_integer() or number > 3e8 for number in numbers)
    return is_whole and any(low <= min(numbers) and max(numbers) <= high for low, high in _TIMES)
