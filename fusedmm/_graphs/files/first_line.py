"""What only the whole of an edge list can tell about its first line."""

import numpy as np

from .dialect import Record
from .edges import Edges
from .options import Account, setting

_ENOUGH = 10  # edges or nodes, for a pattern among them to be no accident


def check_counts(edges: Edges, first: Record, account: Account) -> None:
    """Of a line that was skipped, since it is as wide as no edge."""
    (line, fields), lines = first, len(edges.ends) + edges.repeats
    counts = list(map(int, fields))
    if not {lines, lines / 2} & set(counts) and (len(counts) > 1 or counts[0] < len(edges.nodes)):
        raise ValueError(
            f"line {line} has {len(fields)} fields, unlike the others, and does not count the "
            f"{lines:,} edges or their nodes; {setting('header')} to skip it"
        )
    account.note(f"counts on line {line}")


def without_false_edge(edges: Edges, first: Record, account: Account) -> Edges:
    """Of a line that was read as an edge, but may be counts or a header of unknown names."""
    line, fields = first
    own = set(edges.ends[0].tolist())
    recurring = sum(bool((edges.ends[1:] == node).any()) for node in own)
    lines, nodes = len(edges.ends) + edges.repeats - 1, len(edges.nodes) - len(own) + recurring
    if all(map(str.isdecimal, fields)) and _counts(list(map(int, fields)), lines, nodes):
        kind, is_sure = "counts", recurring == 0 and str(nodes) in fields
        is_likely = is_sure or lines >= _ENOUGH
    elif recurring == 0 and len(own) == len(fields) == 2 and nodes < 2 * lines:
        others = {_shape(node) for node in edges.nodes[2:1000]}
        kind, is_likely = "a header", others.isdisjoint(map(_shape, fields))
        is_sure = is_likely and nodes >= _ENOUGH
        if not is_likely and any(map(str.isdigit, "".join(fields))):
            return edges
    else:
        return edges
    if not is_likely:
        account.doubt(f"line {line} was read as an edge, but could be {kind}", "header")
        return edges
    if not is_sure:
        account.doubt(f"line {line} was skipped as {kind}, but could be an edge", "header")
    account.note(f"{kind} on line {line}")
    return edges.only(slice(1, None))


def without_repeated_header(edges: Edges, names: list[str], account: Account) -> Edges:
    """Files that were joined have it again."""
    if not all(name in edges.nodes for name in names):
        return edges
    is_header = (edges.ends == [edges.nodes.index(name) for name in names]).all(1)
    account.count(int(is_header.sum()), "repeated header", "skipped")
    return edges.only(np.logical_not(is_header)) if is_header.any() else edges


def _counts(numbers: list[int], lines: int, nodes: int) -> bool:
    """Nodes, perhaps twice, and edges. Some nodes may have no edge, and an edge two lines."""
    *sizes, edges = numbers
    if lines < 2 or len(set(sizes)) > 1:
        return False
    is_reversed = numbers == [lines, nodes]
    return is_reversed or (lines in (edges, 2 * edges) and nodes <= sizes[0] <= 2 * nodes)


def _shape(name: str) -> tuple[bool, ...]:
    return len(name) > 1, *(
        any(map(test, name)) for test in (str.isdigit, str.isupper, str.isspace)
    )
