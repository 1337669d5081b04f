"""Which of a table's columns hold the two nodes, the weight and the direction.

In order: the caller's choice; the columns whose names mark the ends; two that share ids; the first
two after any row names.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from . import vocabulary
from .header import numeric_places
from .numbers import is_number
from .options import Account, Options, setting
from .tables import Rows, cells

_ENOUGH_ROWS = 10  # for a first column that counts them to be no accident
_FIGURE = re.compile(r"[-+]?\d[-+\d.,:/ TZ]*|")  # a number, a date or a time
_DATE = re.compile(r"(?:\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{2,4})(?:[ T][\d:.]+.*)?")
# Dates as 20240131, and Unix times since 1980 in seconds or in smaller units.
_TIMES = [(19000101, 21001231)] + [(3e8 * 1e3**k, 4.2e9 * 1e3**k) for k in range(4)]


@dataclasses.dataclass(frozen=True)
class Columns:
    """The positions of a table's columns within a line, counted from 0."""

    source: int
    target: int
    weight: int | None
    width: int | None  # more fields than this make a line bad; None allows any number
    names: list[str]
    direction: int | None = None  # Gephi's Type: Directed or Undirected

    @property
    def least_fields(self) -> int:
        return max(self.source, self.target, self.weight or 0) + 1

    def name(self, place: int) -> str:
        return repr(self.names[place]) if place < len(self.names) else str(place)

    def describe(self) -> str:
        weights = "no weights" if self.weight is None else f"weights in {self.name(self.weight)}"
        return f"nodes in columns {self.name(self.source)} and {self.name(self.target)}, {weights}"


def counts_rows(column: list[str]) -> bool:
    """Return whether the column counts up from 0 or 1."""
    return any(column == [str(first + k) for k in range(len(column))] for first in (0, 1))


def with_row_names(names: list[str], body: Rows) -> list[str]:
    """Return the header, with an empty name in front if the rows have names.

    R's write.table leaves its row names out of the header, which is then one field short. They are
    distinct numbers in any order, as they stay with rows that are sorted or filtered.
    """
    first = cells(body, 0)
    is_short = bool(names and body) and all(len(fields) == len(names) + 1 for fields in body)
    are_names = all(map(str.isdecimal, first)) and len(set(first)) == len(first)
    return ["", *names] if is_short and are_names else names


def find_columns(
    names: list[str], body: Rows, options: Options, account: Account, is_konect: bool = False
) -> Columns:
    """Decide which columns hold the nodes, the weight and the direction. `names` may be empty."""
    header, names = names, with_row_names(names, body)
    width = len(names) or len(body[0])
    direction = vocabulary.place_of(["type"], names)
    marks = {cell.casefold() for cell in cells(body, direction)} if direction is not None else set()
    if not marks - {""} or not marks <= {"directed", "undirected", "mutual", ""}:
        direction = None
    if options.columns is not None:
        source, target, *weights = chosen_places(options.columns, names, width)
        return Columns(source, target, weights[0] if weights else None, None, names, direction)
    if not names:
        return Columns(0, 1, _unnamed_weight(body, is_konect, account), width, names)

    first = _after_row_names(names, body)
    ends = _named_ends(names, body, first, account) or _likely_ends(names, body, first, account)
    if names is not header and _share_ids(body, *ends) <= _share_ids(body, 0, 1):
        guess = "the header is one field short, so column 0 was taken for row names"
        account.doubt(guess, "columns")
    others = {
        p: cells(body, p) for p in range(first or _numbers_rows(body, 0), width) if p not in ends
    }
    numbers = {
        p: sum(map(is_number, column)) for p, column in others.items() if not _are_times(column)
    }
    numeric = [p for p, count in numbers.items() if 2 * count >= sum(map(bool, others[p])) > 0]
    whole = [p for p in numeric if numbers[p] == len(body)]
    return Columns(*ends, weight_among(names, numeric, whole, account), width, names, direction)


def weight_among(
    names: Sequence[str], numeric: Sequence[int], whole: Sequence[int], account: Account
) -> int | None:
    """Return the weight's position. `whole` are the `numeric` columns that have no gap or word."""
    ranks = {place: vocabulary.weight_rank(name) for place, name in enumerate(names)}
    ranked = sorted((r, p) for p, r in ranks.items() if r == 0 or (r is not None and p in numeric))
    if ranked and (len(ranked) == 1 or ranked[0][0] < ranked[1][0]):
        return ranked[0][1]
    unused = [place for place in numeric if vocabulary.could_be_weight(names[place])]
    is_taken = len(unused) == 1 and unused[0] in whole
    if unused:
        fate = "read as the weights" if is_taken else "left out, so every edge weighs 1"
        guess = f"the numbers under {names[unused[-1]]!r} were {fate}"
        account.doubt(guess, "columns", "to the two nodes' and any weight's")
    return unused[0] if is_taken else None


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


def _numbers_rows(body: Rows, place: int) -> bool:
    """Return whether the column counts the rows, and is not the start of a path's edges."""
    column = cells(body, place)
    return len(body) > 1 and counts_rows(column) and column[1:] != cells(body, place + 1)[:-1]


def _share_ids(body: Rows, one: int, other: int) -> bool:
    return not set(cells(body, one)).isdisjoint(cells(body, other))


def _after_row_names(names: list[str], body: Rows) -> int:
    """Return the position of the first column after any row names, which is 0 or 1."""
    others = [name for name in names[1:] if vocabulary.weight_rank(name) is None]
    if len(others) < 2 or not vocabulary.is_row_names(names[0]) or names[1] == "Y":
        return 0
    first = cells(body, 0)
    return int(not names[0] or len(set(first)) == len(first))


def _named_ends(
    names: list[str], body: Rows, first: int, account: Account
) -> tuple[int, int] | None:
    """Return the columns whose names mark an edge's two ends, if there are any.

    The first two columns compete with named ones further on, which may hold times.
    """
    ends, leading = vocabulary.named_ends(names), (first, first + 1)
    if ends is None or min(ends) < first + 2:
        return ends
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


def _likely_ends(names: list[str], body: Rows, first: int, account: Account) -> tuple[int, int]:
    """Return the nodes' columns where no names mark them as the ends."""
    places = [
        p for p in range(first, len(names)) if names[p] and vocabulary.could_be_node(names[p])
    ]
    if len(names) - first == 2 and all(vocabulary.weight_rank(n) is None for n in names[first:]):
        places = [first, first + 1]
    if len(places) < 2:
        raise _unmarked(names)
    leading, numeric = (places[0], places[1]), numeric_places(body)
    if len(places) == 2 or vocabulary.sides(names[places[0]], names[places[1]]):
        return leading
    is_counter = _numbers_rows(body, places[0])
    if _share_ids(body, *leading) and not is_counter:
        return leading
    # A column of weights shares small numbers with one of ids by chance.
    sharing = [
        (one, other)
        for one, other in itertools.combinations(places, 2)
        if _share_ids(body, one, other) and (is_counter or other not in numeric)
    ]
    sharing = [pair for pair in sharing if places[0] not in pair] if is_counter else sharing
    if len(sharing) == 1:
        ends = sharing[0]
        if ends[0] in numeric or not set(places) - set(ends) <= set(numeric):
            taken = [names[place] for place in ends]
            account.doubt(f"the nodes were taken from {taken}, which share ids", "columns")
        return ends
    if set(places[2:]) <= set(numeric) and len(places) == 3:
        return leading
    raise _unmarked(names)


def _unmarked(fields: list[str]) -> ValueError:
    return ValueError(
        f"it has {len(fields)} fields, {fields!r:.100}, and no names that mark the two nodes; "
        f"{setting('columns')}, or delimiter (--delimiter) if it was split wrongly"
    )


def _unnamed_weight(body: Rows, is_konect: bool, account: Account) -> int | None:
    """Return the third column unless it holds times. Only times may follow it."""
    width, third = len(body[0]), cells(body, 2)
    if is_konect or width < 3:
        return 2 if width > 2 else None
    if width > 4 or (width == 4 and not _are_times(cells(body, 3))):
        raise _unmarked(body[0])
    if _are_times(third):
        return None
    if all(re.fullmatch(r"(?:19|20)\d\d", cell) for cell in third):
        guess = "column 2 was read as weights, but looks like years"
        account.doubt(guess, "columns", "to 0,1 or 0,1,2")
    elif len(body) >= _ENOUGH_ROWS and _numbers_rows(body, 0) and _share_ids(body, 1, 2):
        account.doubt("column 0 was read as nodes, but could be row numbers", "columns")
    return 2


def _are_times(column: list[str]) -> bool:
    if not column or not all(re.fullmatch(r"\d{8,19}(?:\.\d+)?", cell) for cell in column):
        return bool(column) and all(map(_DATE.fullmatch, column))
    numbers = list(map(float, column))
    are_dates = all(re.fullmatch(r"\d{4}(?:0\d|1[012])[0-3]\d", cell) for cell in column)
    ranges = _TIMES[not are_dates :]
    return any(low <= min(numbers) and max(numbers) <= high for low, high in ranges)
