"""Pajek's networks, alone or in a project.

NetworkX has a reader for them, but it takes *Edges after *Arcs for arcs, and skips *Edgeslist.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

from .edges import Edges
from .frames import by_distinct_names
from .line_formats import Lines
from .options import Account, Options
from .sources import Content, chosen_member

_VERTEX = re.compile(r'\s*(\d+)\s*(?:"([^"]*)"|(\S+))?')
_NETWORK_SECTIONS = ("vertices", "arcs", "edges", "arcslist", "edgeslist", "matrix")
_OTHER_OBJECTS = ("partition", "vector", "permutation", "cluster", "hierarchy")
_NOTES = ("title", "description", "comment")


def _sections(texts: Iterable[str]) -> Iterator[tuple[str | None, str, str]]:
    """Yield each line with the name of its network, if it is in one, and its section's keyword."""
    network: str | None = ""
    section = "title"
    for text in filter(str.strip, texts):
        if text.lstrip().startswith("*"):
            keyword, *rest = text.split(None, 1)
            section = keyword[1:].lower().partition(":")[0]
            if section == "network":
                network = "".join(rest).strip()
            elif section in _OTHER_OBJECTS:
                network = None
            elif section not in _NETWORK_SECTIONS + _NOTES:
                raise ValueError(f"it starts {keyword}; expected a section of a network")
        if section in _NETWORK_SECTIONS:
            yield network, section, text


def read_pajek(content: Content, options: Options, account: Account) -> Edges:
    file = Lines(content, options, "Pajek")
    with file.naming_faults():
        starts = (
            network
            for network, section, text in _sections(file.without("%"))
            if section == "vertices" and network is not None and text.lstrip()[0] == "*"
        )
        networks = list(starts)
    wanted = chosen_member(networks, networks, options.member if networks[1:] else None)
    file, labels, row, first_mode = Lines(content, options, "Pajek"), {}, 0, 0
    with file.naming_faults():
        for network, section, text in _sections(file.without("%")):
            fields = text.split()
            if network != wanted:
                continue
            if fields[0].startswith("*"):
                row = 0
                if section == "vertices":
                    file.vertices, first_mode = int(fields[1]), int((fields[2:] or "0")[0])
            elif section == "vertices" and (match := _VERTEX.match(text)):
                labels[int(match[1])] = match[2] or match[3]
            elif section == "matrix" and len(fields) == file.vertices - first_mode:
                row += 1
                cells = enumerate(fields, first_mode + 1)
                for column, weight in itertools.compress(cells, map(float, fields)):
                    file.add(row, column, weight, not first_mode)
            elif section in ("vertices", "matrix"):
                raise ValueError("it is no vertex or whole row of a matrix")
            else:
                _add_edges(file, fields[fields[0].endswith(":") :], section)  # after any relation
    edges = file.edges(account)
    names = [labels.get(number) or node for number, node in enumerate(edges.nodes, 1)]
    return by_distinct_names(edges, names)


def _add_edges(file: Lines, fields: list[str], section: str) -> None:
    is_arc = section.startswith("arcs")
    if section.endswith("list"):
        for other in fields[1:]:
            file.add(int(fields[0]), int(other), None, is_arc)
    else:
        has_weight = fields[2:] and not (fields[2].isalpha() or fields[2].startswith("["))
        file.add(int(fields[0]), int(fields[1]), fields[2] if has_weight else None, is_arc)
