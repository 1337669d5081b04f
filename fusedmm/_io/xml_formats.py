"""GraphML and GEXF, of which only the nodes, the edges, their weights and their direction count."""

import dataclasses
import re
from collections.abc import Iterator
from xml.etree import ElementTree

import numpy as np

from .edges import Edges
from .frames import attribute_weights, by_distinct_names
from .options import Account, Options
from .sources import Content

_NUMERIC_TYPES = ("int", "integer", "long", "short", "byte", "float", "double", "bigdecimal")


@dataclasses.dataclass
class _Graph:
    """What has been read so far. Both formats call these things by the same names."""

    numbers: dict[str, int] = dataclasses.field(default_factory=dict)
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # by id
    declared: list[int] = dataclasses.field(default_factory=list)
    ends: list[int] = dataclasses.field(default_factory=list)
    is_arc: list[bool] = dataclasses.field(default_factory=list)
    values: list[dict[str, object]] = dataclasses.field(default_factory=list)
    defaults: dict[str, object] = dataclasses.field(default_factory=dict)
    numeric: set[str] = dataclasses.field(default_factory=set)

    def number(self, element: ElementTree.Element, attribute: str) -> int:
        if (name := element.get(attribute)) is None:
            raise ValueError(f"it has a <{element.tag}> with no {attribute}")
        return self.numbers.setdefault(name, len(self.numbers))

    def declare(self, element: ElementTree.Element, name: str, kind: str) -> None:
        """Note an attribute of the edges."""
        self.numeric |= {name} if kind.lower() in _NUMERIC_TYPES else set()
        if default := element.findtext("default"):
            self.defaults[name] = default

    def add_edge(self, edge: ElementTree.Element, is_arc: bool, values: dict[str, object]) -> None:
        self.ends += self.number(edge, "source"), self.number(edge, "target")
        self.is_arc.append(is_arc)
        self.values.append(values)

    def edges(self, options: Options, account: Account) -> Edges:
        """Return the edges, with the nodes in the order in which they were declared."""
        order = list(dict.fromkeys([*self.declared, *range(len(self.numbers))]))
        ids, ends = list(self.numbers), np.argsort(order).astype(np.int32)[self.ends]
        weights = attribute_weights(self.values, self.defaults, self.numeric, options, account)
        edges = Edges(
            ends.reshape(-1, 2), weights, [ids[k] for k in order], np.array(self.is_arc, bool)
        )
        return by_distinct_names(edges, [self.names.get(node) for node in edges.nodes])


def _elements(content: Content, kind: str, *containers: str) -> Iterator[ElementTree.Element]:
    """Yield the containers as they open and all others as they close, without their namespaces."""
    has_root = False
    try:
        for event, element in ElementTree.iterparse(content.rewound(), ("start", "end")):
            if event == "start":
                element.tag = element.tag.rpartition("}")[2]
                if not has_root and element.tag != kind.lower():
                    raise ValueError(f"it starts with <{element.tag}>; expected <{kind.lower()}>")
                has_root = True
            if (event == "start") == (element.tag in containers):
                yield element
                if element.tag in ("node", "edge"):
                    element.clear()
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"cannot be read as {kind}: {error}") from None


def read_graphml(content: Content, options: Options, account: Account) -> Edges:
    """Read GraphML. Its nodes go by their ids, unless those are igraph's n0, n1 and so on."""
    graph, keys, is_directed = _Graph(), dict[str | None, str](), None
    for element in _elements(content, "GraphML", "graph"):
        if element.tag == "key":
            keys[element.get("id")] = name = element.get("attr.name") or element.get("id", "")
            if element.get("for", "all") in ("edge", "all"):
                graph.declare(element, name, element.get("attr.type", ""))
        elif element.tag == "graph":
            is_directed = (
                element.get("edgedefault") == "directed" if is_directed is None else is_directed
            )
        elif element.tag == "hyperedge":
            raise ValueError("it has a <hyperedge>; expected edges between two nodes")
        elif element.tag in ("node", "edge"):
            data = {keys.get(e.get("key"), ""): e.text for e in element.iterfind("data") if e.text}
            if element.tag == "edge":
                is_arc = element.get("directed", "true" if is_directed else "") in ("true", "1")
                graph.add_edge(element, is_arc, dict(data))
                continue
            graph.declared.append(graph.number(element, "id"))
            if "name" in data and re.fullmatch(r"n\d+", element.attrib["id"]):
                graph.names[element.attrib["id"]] = data["name"]
    return graph.edges(options, account)


def read_gexf(content: Content, options: Options, account: Account) -> Edges:
    graph, titles, default_type, owner = _Graph(), dict[str | None, str](), None, None
    for element in _elements(content, "GEXF", "graph", "attributes"):
        if element.tag == "graph":
            default_type = element.get("defaultedgetype")
        elif element.tag == "attributes":
            owner = element.get("class")
        elif element.tag == "attribute" and owner == "edge":
            titles[element.get("id")] = title = element.get("title", "")
            graph.declare(element, title, element.get("type", ""))
        elif element.tag == "node":
            graph.declared.append(graph.number(element, "id"))
            if (label := element.get("label")) is not None:
                graph.names[element.attrib["id"]] = label
        elif element.tag == "edge":
            values: dict[str, object] = {
                titles.get(each.get("for", each.get("id")), each.get("for", "")): each.get("value")
                for each in element.iter("attvalue")
            }
            values |= {"weight": element.get("weight")} if element.get("weight") else {}
            graph.add_edge(element, element.get("type", default_type) == "directed", values)
    return graph.edges(options, account)
