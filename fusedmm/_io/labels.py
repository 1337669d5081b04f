"""The classes that a file gives the nodes."""

import dataclasses
import re
from typing import Any

import numpy as np

from fusedmm._core.aliases import Array

from . import vocabulary
from .columns import chosen_places, counts_rows, with_row_names
from .numbers import is_number
from .options import Account, setting
from .sources import opened
from .spellings import plain
from .tables import OPEN_QUOTE, SPACES, Record, Rows, Table, cells
from .text import pieces

_NODE_NAMES = ("node", "nodeid", "id", "vertex", "name", "label")
# The likeliest first. Gephi's Label is a node's name, beside its modularity_class.
_CLASS_NAMES = ("class", "category", "group", "community", "cluster", "partition", "label", "type")
_NO_CLASS = ("-1", "-1.0", "nan", "NA", "")


@dataclasses.dataclass(frozen=True)
class Classes:
    """Node `nodes[k]` is in class `classes[k]`. A node may be in several, or in none."""

    names: list[str]
    nodes: Array
    classes: Array
    strangers: int = 0  # lines about nodes that the graph lacks

    def joined(self, count: int) -> list[str]:
        """Return the classes of each of that many nodes, with semicolons between them."""
        names: list[list[str]] = [[] for _ in range(count)]
        for node, number in zip(self.nodes, self.classes, strict=True):
            names[node].append(self.names[number])
        return [";".join(of_node) for of_node in names]


def read_classes(
    source: Any, nodes: list[str], encoding: str, column: str | int | None = None
) -> Classes:
    """Read the nodes' classes from a text or .npy file."""
    with opened(source, None, Account()) as content:
        if content.head.startswith(b"\x93NUMPY"):
            try:
                classes = _from_array(np.load(content.rewound()), nodes)
            except EOFError as error:
                raise ValueError(f"the .npy file is damaged: {error}") from error
        else:
            table = Table(lambda: pieces(content, encoding), None, None)
            classes = _from_table(table, nodes, column)
        if not len(classes.nodes):
            raise ValueError("it gives no node of the graph a class")
        return classes


def _grouped(pairs: list[tuple[int, str]], strangers: int = 0) -> Classes:
    names = sorted({name for _, name in pairs}, key=lambda n: (len(n) if n.isdecimal() else 0, n))
    numbers = {name: number for number, name in enumerate(names)}
    table = np.array([(node, numbers[name]) for node, name in dict.fromkeys(pairs)], np.int64)
    nodes, classes = table.reshape(-1, 2).T
    return Classes(names, nodes, classes, strangers)


def _rows_by_id(count: int, nodes: list[str]) -> list[int]:
    """Return the row that belongs to each node, for classes that come without ids."""
    for first in (0, 1):
        rows = {str(first + row): row for row in range(count)}
        if all(node in rows for node in nodes):
            return [rows[node] for node in nodes]
    raise ValueError(
        f"it has {count:,} rows and no ids, which needs nodes numbered from 0 or 1 up to that; "
        "expected a node and its class on each line"
    )


def _from_array(array: Array, nodes: list[str]) -> Classes:
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        members, classes = np.nonzero(array[_rows_by_id(len(array), nodes)])
        return _grouped(list(zip(members.tolist(), map(str, classes.tolist()), strict=True)))
    if array.ndim == 0 or array.size != len(array):
        raise ValueError(
            f"it has shape {array.shape}; expected a class for each node, or 0s and 1s"
        )
    names = map(str, array.ravel()[_rows_by_id(len(array), nodes)].tolist())
    return _grouped([pair for pair in enumerate(names) if pair[1] not in _NO_CLASS])


def _from_table(text: Table, nodes: list[str], column: str | int | None) -> Classes:
    rows = {node: row for row, node in enumerate(nodes)}
    lines = [line for line in text.records() if not line.is_marked or line.fields[0] in rows]
    if lines and lines[0].fields[0].lower() == "*vertices":  # Pajek's partition, in its order
        return _from_partition([line.fields[0] for line in lines[1:]], nodes)
    starts = {line.fields[0] for line in lines}
    if text.delimiter == SPACES and not any(map(is_number, starts)) and "1" in rows:
        lines = [
            Record(line.line, [" ".join(line.fields)]) for line in lines
        ]  # classes with spaces
    for number, fields, _ in lines:
        if any("\n" in field for field in fields):
            raise ValueError(f"line {number} {OPEN_QUOTE}")
    table = [line.fields for line in lines]
    if all(len(fields) == 1 for fields in table):
        return _from_array(np.array(_one_column(lines, nodes), str), nodes)

    if others := {field for fields in table for field in fields} - rows.keys():
        spelt = {plain(node): row for node, row in rows.items()}  # other spellings count
        rows |= {field: spelt[plain(field)] for field in others if plain(field) in spelt}
    names, body = _header_and_body(table, rows, column)
    node_place = _node_place(names, body, rows)
    places = _class_places(names, body, node_place, column)
    ids = cells(body, node_place)
    if (
        names
        and vocabulary.is_row_names(names[node_place])
        and counts_rows(ids)
        and len(ids) == len(nodes)
    ):
        rows = {ids[row]: node for node, row in enumerate(_rows_by_id(len(ids), nodes))}
    known = [fields for fields in body if len(fields) > node_place and fields[node_place] in rows]
    if places is None:  # a column of 0s and 1s for each class
        pairs = [
            (f, name)
            for f in known
            for p, name in enumerate(names)
            if p != node_place and f[p : p + 1] == ["1"]
        ]
    else:
        pairs = [(f, name) for f in known for name in f[places] if name not in ("", "NA")]
    return _grouped([(rows[f[node_place]], name) for f, name in pairs], len(body) - len(known))


def _from_partition(classes: list[str], nodes: list[str]) -> Classes:
    if len(classes) != len(nodes):
        raise ValueError(f"it has {len(classes):,} vertices; expected the graph's {len(nodes):,}")
    if all(node.isdecimal() for node in nodes):
        return _from_array(np.array(classes), nodes)
    return _grouped(list(enumerate(classes)))


def _one_column(lines: list[Record], nodes: list[str]) -> list[str]:
    """Return the class in each row of a file with one column, without any header."""
    by_line = {number: fields[0] for number, fields, _ in lines}
    column = list(by_line.values())
    spaced = [
        by_line.get(k, "") for k in range(min(by_line, default=1), max(by_line, default=0) + 1)
    ]
    if len(column) <= len(nodes) and len(spaced) <= len(nodes) + 1:
        column = spaced  # a blank line is a node without a class
    is_spare = len(column) == len(nodes) + 1
    if len(column) < 2 or column[0] in column[1:]:
        return column[is_spare and column[0] == "0" and "0" in nodes :]  # pandas' header
    if is_number(column[0]):
        return column[is_spare and "0" in nodes :]  # or it is the row of an absent node 0
    are_numbers = all(map(is_number, column[1:]))
    is_named = len(column) != len(nodes) and _class_place(column[:1]) is not None
    return column[is_spare or are_numbers or is_named :]


def _class_place(names: list[str]) -> int | None:
    """Return the position of the name that most likely heads the classes, if any does."""
    names = [re.sub(r"(?:e?s|id|name)$", "", vocabulary.plain_name(name)) for name in names]
    kinds = (kind.removesuffix("s") for kind in _CLASS_NAMES)
    places = (
        p for kind in kinds for p, name in enumerate(names) if name.endswith((kind, kind + "s"))
    )
    return next(places, None)


def _header_and_body(table: Rows, rows: dict[str, int], column: object) -> tuple[list[str], Rows]:
    """Split a table into its header, which may be empty, and its body.

    A header stands above the first node's line, and has known names or words found nowhere else.
    """
    first = next((k for k, fields in enumerate(table) if not rows.keys().isdisjoint(fields[:3])), 0)
    for k, names in enumerate(table[: max(first, 1)]):
        body = table[k + 1 :]
        widths = {len(fields) for fields in body}
        is_short = with_row_names(names, body) is not names
        is_named = (
            _class_place(names) is not None or vocabulary.place_of(_NODE_NAMES, names) is not None
        )
        is_apart = (
            k < first
            and widths == {len(names)}
            and {f for fields in body for f in fields}.isdisjoint(names)
        )
        is_header = is_named or is_apart or not names[0] or isinstance(column, str)
        if names[0] not in rows and (is_short or (is_header and len(names) > 1)):
            return ["", *names] if is_short else names, body
    return [], table


def _is_label(name: str) -> bool:
    return vocabulary.plain_name(name) == "label"


def _node_place(names: list[str], body: Rows, rows: dict[str, int]) -> int:
    """Return the column with the most of the graph's nodes.

    Row names count only if no other has half.
    """

    def merit(place: int) -> tuple[bool, bool, int]:
        count = len(rows.keys() & cells(body, place))
        is_named = vocabulary.plain_name(names[place]) in _NODE_NAMES[:-1]
        has_most = 2 * count > min(len(rows), len(body))
        return has_most and is_named, has_most and not vocabulary.is_row_names(names[place]), count

    places = [p for p in range(len(names)) if p != _class_place(names) or _is_label(names[p])]
    return 0 if len(names) == 2 and not names[0] else max(places, key=merit, default=0)


def _class_places(
    names: list[str], body: Rows, node_place: int, column: str | int | None
) -> slice | None:
    """Return the columns that name the classes, or None if each class has a column of 0s and 1s."""
    if column is not None:
        (place,) = chosen_places([column], names, max(map(len, [names, *body])))
        return slice(place, place + 1)
    if len(names) <= 2:
        return slice(0, 1) if node_place else slice(1, None)
    others = [
        p
        for p, name in enumerate(names)
        if p != node_place and not (p == 0 and vocabulary.is_row_names(name))
    ]
    if len(others) > 1 and all(set(cells(body, p)) <= {"0", "1"} for p in others):
        return None
    if len(others) > 1:  # a column with a value for each node holds names
        others = [
            p for p in others if len(set(cells(body, p))) < len(body) or not _is_label(names[p])
        ]
    named = 0 if len(others) == 1 else _class_place([names[p] for p in others])
    if named is None:
        raise ValueError(
            f"none of its columns {names} is named as classes are; {setting('label_column')}"
        )
    return slice(others[named], others[named] + 1)
