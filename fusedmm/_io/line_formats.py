"""METIS, DIMACS, SIF, LGL and adjacency lists, which have a vertex or an edge on each line."""

import array
import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from .attributes import with_tuples_quoted
from .edges import Edges
from .matrices import check_size
from .options import Account, Options
from .sources import Content
from .tables import Table
from .text import Piece, lines, pieces

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Lines:
    """Gathers edges between numbered vertices, and puts the line's number on any error."""

    def __init__(self, content: Content, options: Options, kind: str) -> None:
        self.numbered_lines, self.kind = lines(pieces(content, options.encoding)), kind
        self.line = self.vertices = 0
        self.ends, self.weights, self.arcs = array.array("i"), array.array("f"), array.array("b")
        self.numbers, self.has_weights = dict[str, int](), False

    def without(self, marks: str) -> Iterator[str]:
        for line, text in self.numbered_lines:
            self.line = line
            if not text.lstrip().startswith(tuple(marks)):
                yield text

    @contextlib.contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, OverflowError) as error:
            cause = "it has too few fields" if isinstance(error, IndexError) else error
            raise ValueError(f"line {self.line} is not {self.kind}: {cause}") from None

    def number(self, name: str) -> int:
        """Return the number of a vertex that goes by a name, counting from 1."""
        number = self.numbers.setdefault(name, len(self.numbers) + 1)
        self.vertices = len(self.numbers)
        return number

    def add(self, u: int, v: int, weight: str | None, is_arc: bool) -> None:
        self.has_weights |= weight is not None
        if not (0 < u <= self.vertices and 0 < v <= self.vertices):
            raise ValueError(f"it joins {u} and {v}; expected vertices from 1 to {self.vertices}")
        if not math.fabs(number := float(weight or 1)) <= _FLOAT32_MAX:
            raise ValueError(f"it has the weight {weight}; expected a number that float32 holds")
        self.ends.extend((u - 1, v - 1))
        self.weights.append(number)
        self.arcs.append(is_arc)

    def edges(self, account: Account) -> Edges:
        check_size(self.vertices, len(self.arcs))
        account.note("with weights" if self.has_weights else "no weights")
        return Edges(
            np.array(self.ends, np.int32).reshape(-1, 2),
            np.array(self.weights, np.float32) if self.has_weights else None,
            list(self.numbers) or list(map(str, range(1, self.vertices + 1))),
            np.array(self.arcs, bool),
        )

    def named_edges(self, account: Account) -> Edges:
        """Return the edges of a format that says nothing of their direction."""
        return dataclasses.replace(self.edges(account), is_arc=None)


def read_metis(content: Content, options: Options, account: Account) -> Edges:
    """Read a METIS file, in which each line lists one vertex's neighbours."""
    file = Lines(content, options, "METIS")
    rows, balance, vertex = (text.split() for text in file.without("%")), 0, 0
    with file.naming_faults():
        header = next(filter(None, rows), [])
        file.vertices, claimed = int(header[0]), int(header[1])
        if not re.fullmatch("[01]{1,3}", code := (header[2:] or "0")[0]) or len(header) > 4:
            raise ValueError(f"its header is {header}; expected vertices, edges and a format code")
        has_sizes, has_loads, has_weights = map(int, code.zfill(3))
        skipped = has_sizes + has_loads * int((header[3:] or "1")[0])
        for vertex, fields in enumerate(rows, 1):
            others = map(int, fields[skipped :: 1 + has_weights])
            weights: Iterable[str | None] = (
                fields[skipped + 1 :: 2] if has_weights else [None] * len(fields[skipped:])
            )
            for other, weight in zip(others, weights, strict=True):
                balance += (other - vertex) * (other * vertex + 1)
                if other >= vertex or other < 1 or vertex > file.vertices:  # each edge comes twice
                    file.add(vertex, other, weight, False)
    if balance or len(file.arcs) != claimed:
        hint = ", some at one end only" if balance else ""
        raise ValueError(
            f"it is not METIS: its header claims {claimed:,} edges, each listed at both ends, "
            f"but {vertex:,} lines list {len(file.arcs):,}{hint}"
        )
    return file.edges(account)


def read_dimacs(content: Content, options: Options, account: Account) -> Edges:
    """Read a DIMACS file, whose a lines are arcs and e lines edges.

    PACE's files leave the e out.
    """
    file, claimed = Lines(content, options, "DIMACS"), 0
    with file.naming_faults():
        for kind, *fields in filter(None, map(str.split, file.without("cn"))):
            if kind == "p":
                file.vertices, claimed = int(fields[1]), int(fields[2])
                continue
            fields = fields if kind in "ae" else [kind, *fields]
            if len(fields) > 3:
                raise ValueError("it has several numbers; expected one weight at most")
            file.add(int(fields[0]), int(fields[1]), next(iter(fields[2:]), None), kind == "a")
    if claimed not in (count := len(file.arcs), 2 * count, count / 2):
        raise ValueError(f"its p line claims {claimed:,} edges, but it has {count:,}")
    return file.edges(account)


def read_sif(content: Content, options: Options, account: Account) -> Edges:
    """Read a SIF file, whose lines have a node, a kind of edge, and the nodes at the other ends.

    Tabs separate the fields if there are any.
    """
    file = Lines(content, options, "SIF")
    delimiter = "\t" if b"\t" in content.head else None
    with file.naming_faults():
        for text in file.without(options.comments or ""):
            fields = [field.strip() for field in text.split(delimiter) if field.strip()]
            if len(fields) == 2:
                raise ValueError("it has two fields; expected a node, a kind of edge and a node")
            ends = list(map(file.number, fields[:1] + fields[2:]))
            for other in ends[1:]:
                file.add(ends[0], other, None, False)
    return file.named_edges(account)


def read_lgl(content: Content, options: Options, account: Account) -> Edges:
    """Read an LGL file, in which a line with # names a node, and those below it its neighbours."""
    file, node = Lines(content, options, "LGL"), 0
    with file.naming_faults():
        for text in filter(str.strip, file.without("")):
            if text.startswith("#"):
                node = file.number(text[1:].strip())
                continue
            name, *weight = text.split()
            if not node or len(weight) > 1:
                raise ValueError("it is no neighbour and weight below a line such as '# name'")
            file.add(node, file.number(name), next(iter(weight), None), False)
    return file.named_edges(account)


def read_adjlist(content: Content, options: Options, account: Account) -> Edges:
    """Read lines that each have a node and its neighbours, as NetworkX writes them."""
    file, marks = Lines(content, options, "an adjacency list"), options.comments
    head = next((t for t in file.without(marks or "#") if t.strip()), "")
    if re.search(rb"\s\{.*\}\r?\n", content.head):
        raise ValueError("its lines end in attributes; expected a node and its neighbours on each")

    def text() -> Iterator[Piece]:
        for line, whole in pieces(content, options.encoding):
            yield Piece(line, with_tuples_quoted(whole) if head.startswith("(") else whole)

    bare = re.sub(r"(?m)^\s*#.*" if marks is None else "$^", "", next(text(), Piece(1, "")).text)
    bare = re.sub(r'"[^"]*"', "", bare)
    delimiter = options.delimiter or next((mark for mark in ",;" if mark in bare), " ")
    for _, fields, is_comment in Table(text, delimiter, "#" if marks is None else marks).records():
        node, *others = (0,) if is_comment else map(file.number, filter(None, fields))
        for other in others:
            file.add(node, other, None, False)
    return file.named_edges(account)
