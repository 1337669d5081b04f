"""METIS, DIMACS, SIF and Pajek, which have a vertex or an edge on each line.

NetworkX has a reader for Pajek, but it takes *Edges after *Arcs for arcs, and skips *Edgeslist.
"""

import array
import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from .edges import Edges
from .matrices import check_size
from .options import Account, Options
from .sources import Content
from .text import lines, pieces

_PAJEK_VERTEX = re.compile(r'\s*(\d+)\s*(?:"([^"]*)"|(\S+))?')
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _Lines:
    """Gathers edges between numbered vertices, and puts the line's number on any error."""

    def __init__(self, content: Content, options: Options, kind: str) -> None:
        self.numbered_lines, self.kind = lines(pieces(content, options.encoding)), kind
        self.line = self.vertices = 0
        self.ends, self.weights, self.arcs = array.array("i"), array.array("f"), array.array("b")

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

    def add(self, u: int, v: int, weight: str | float, is_arc: bool) -> None:
        if not (0 < u <= self.vertices and 0 < v <= self.vertices):
            raise ValueError(f"it joins {u} and {v}; expected vertices from 1 to {self.vertices}")
        if not math.fabs(number := float(weight)) <= _FLOAT32_MAX:
            raise ValueError(f"it has the weight {weight}; expected a number that float32 holds")
        self.ends.extend((u - 1, v - 1))
        self.weights.append(number)
        self.arcs.append(is_arc)

    def edges(self, account: Account, nodes: list[str] | None = None) -> Edges:
        check_size(self.vertices, len(self.arcs))
        weights = np.array(self.weights, np.float32)
        account.note("no weights" if (weights == 1).all() else "with weights")
        nodes = list(map(str, range(1, self.vertices + 1))) if nodes is None else nodes
        return Edges(
            np.array(self.ends, np.int32).reshape(-1, 2), weights, nodes, np.array(self.arcs, bool)
        )


def read_metis(content: Content, options: Options, account: Account) -> Edges:
    """Read a METIS file, in which each line lists one vertex's neighbours."""
    file = _Lines(content, options, "METIS")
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
            weights: Iterable[str] = (
                fields[skipped + 1 :: 2] if has_weights else ["1"] * len(fields[skipped:])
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
    file, claimed = _Lines(content, options, "DIMACS"), 0
    with file.naming_faults():
        for kind, *fields in filter(None, map(str.split, file.without("cn"))):
            if kind == "p":
                file.vertices, claimed = int(fields[1]), int(fields[2])
                continue
            fields = fields if kind in "ae" else [kind, *fields]
            if len(fields) > 3:
                raise ValueError("it has several numbers; expected one weight at most")
            file.add(int(fields[0]), int(fields[1]), (fields[2:] or "1")[0], kind == "a")
    if claimed not in (count := len(file.arcs), 2 * count, count / 2):
        raise ValueError(f"its p line claims {claimed:,} edges, but it has {count:,}")
    return file.edges(account)


def read_sif(content: Content, options: Options, account: Account) -> Edges:
    """Read a SIF file, whose lines have a node, a kind of edge, and the nodes at the other ends.

    Tabs separate the fields if there are any.
    """
    file, numbers = _Lines(content, options, "SIF"), dict[str, int]()
    delimiter = "\t" if b"\t" in content.head else None
    with file.naming_faults():
        for text in file.without(options.comments or ""):
            fields = [field.strip() for field in text.split(delimiter) if field.strip()]
            if len(fields) == 2:
                raise ValueError("it has two fields; expected a node, a kind of edge and a node")
            ends = [numbers.setdefault(name, len(numbers) + 1) for name in fields[:1] + fields[2:]]
            file.vertices = len(numbers)
            for other in ends[1:]:
                file.add(ends[0], other, 1, False)
    edges = file.edges(account, list(numbers))
    edges.is_arc = None
    return edges


def read_pajek(content: Content, options: Options, account: Account) -> Edges:
    """Read a Pajek file that holds one network."""
    file, labels, section, row = _Lines(content, options, "Pajek"), {}, "", 0
    with file.naming_faults():
        for text in filter(str.strip, file.without("%")):
            fields = text.split()
            if fields[0].startswith("*"):
                section, row = fields[0][1:].lower(), 0
                if section not in (
                    "network",
                    "vertices",
                    "arcs",
                    "edges",
                    "arcslist",
                    "edgeslist",
                    "matrix",
                ) or (section == "vertices" and file.vertices):
                    raise ValueError(
                        f"it starts {fields[0]}; expected one network and nothing else"
                    )
                file.vertices = int(fields[1]) if section == "vertices" else file.vertices
            elif section == "vertices" and (match := _PAJEK_VERTEX.match(text)):
                labels[int(match[1])] = match[2] or match[3] or match[1]
            elif section in ("arcs", "edges"):
                weight = fields[2] if fields[2:] and not fields[2].isalpha() else 1
                file.add(int(fields[0]), int(fields[1]), weight, section == "arcs")
            elif section.endswith("list"):
                for other in fields[1:]:
                    file.add(int(fields[0]), int(other), 1, section == "arcslist")
            elif section == "matrix" and len(fields) == file.vertices:
                row += 1
                for column, weight in itertools.compress(enumerate(fields, 1), map(float, fields)):
                    file.add(row, column, weight, True)
            else:
                raise ValueError("it is no vertex, edge or whole row of a matrix")
    edges = file.edges(account)
    names = [labels.get(number, node) for number, node in enumerate(edges.nodes, 1)]
    edges.nodes = names if len(set(names)) == len(names) else edges.nodes
    return edges
