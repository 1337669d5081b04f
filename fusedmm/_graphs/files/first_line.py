"""What only the whole of an edge list can tell about its first line."""

import re

import numpy as np

from .dialect import Record
from .edges import Edges
from .options import Account, setting

_ENOUGH = 10  # edges or nodes, for a pattern among them to be no accident


def check_counts(edges: Edges, first: Record, account: Account) -> None:
    """Check that a first line, skipped for being as wide as no edge, counts the edges or nodes."""
    (line, fields), lines = first, len(edges.ends) + edges.repeats
    counts = list(map(int, fields))
    if not {lines, lines / 2} & set(counts) and (len(counts) > 1 or counts[0] < len(edges.nodes)):
        raise ValueError(
            f"line {line} has {len(fields)} fields, unlike the others, and does not count the "
            f"{lines:,} edges or their nodes; {setting('header')} to skip it"
        )
    account.note(f"counts on line {line}")


def without_false_edge(edges: Edges, first: Record, account: Account) -> Edges:
    """Drop the first edge if its line was really counts, or a header of unknown names."""
    line, fields = first
    first_ends = set(edges.ends[0].tolist())
    recurring = sum(bool((edges.ends[1:] == node).any()) for node in first_ends)
    lines, nodes = (
        len(edges.ends) + edges.repeats - 1,
        len(edges.nodes) - len(first_ends) + recurring,
    )
    if all(map(str.isdecimal, fields)) and _counts(list(map(int, fields)), lines, nodes):
        kind, is_sure = "counts", recurring == 0 and str(nodes) in fields
        is_likely = is_sure or lines >= _ENOUGH
    elif (
        recurring == 0
        and lines
        and len(first_ends) == 2
        and (verdict := _as_header(fields, edges, nodes < 2 * lines))
    ):
        kind, is_likely, is_sure = "a header", verdict != "possible", verdict == "sure"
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
    """Drop the edges that repeat the header, as in files that were joined."""
    if not all(name in edges.nodes for name in names):
        return edges
    is_header = (edges.ends == [edges.nodes.index(name) for name in names]).all(1)
    account.count(int(is_header.sum()), "repeated header", "skipped")
    return edges.only(np.logical_not(is_header)) if is_header.any() else edges


def _counts(numbers: list[int], lines: int, nodes: int) -> bool:
    """Return whether the numbers count the nodes, perhaps twice, and the edges.

    In a long file, some of the nodes counted may have no edge.
    """
    *sizes, edges = numbers
    if lines < 2 or len(set(sizes)) > 1:
        return False
    if lines < _ENOUGH:
        return (sizes[0], edges) == (nodes, lines)
    return numbers == [lines, nodes] or (
        lines in (edges, 2 * edges) and nodes <= sizes[0] <= 2 * nodes
    )


def _as_header(fields: list[str], edges: Edges, others_share_nodes: bool) -> str:
    """Judge whether a line whose nodes never come again is a header.

    The answer is "sure", "likely", "possible" or an empty string.
    """
    others = edges.nodes[2:1000]
    stem = fields[0][:-1]
    is_numbered = any(
        fields == [f"{stem}{first + k}" for k in range(len(fields))] for first in (0, 1)
    )
    if is_numbered and not any(re.fullmatch(re.escape(stem) + r"\d+", node) for node in others):
        return "sure" if stem else "likely"  # R's V1 and V2, or pandas' 0 and 1
    if len(fields) > 2:
        return ""
    is_unlike = {_shape(node) for node in others}.isdisjoint(map(_shape, fields))
    if not all(re.fullmatch(r"[^\W\d](?:[^\W\d]|[ .-])*", field) for field in fields):
        return "possible" if is_unlike and others_share_nodes else ""
    if is_unlike:
        are_codes = len(others) >= _ENOUGH and all(re.search(r"\d", node) for node in others)
        return "sure" if are_codes else "likely"
    return "possible" if others_share_nodes or (len(others) > 2 and len(stem) > 1) else ""


def _shape(name: str) -> tuple[bool, ...]:
    return len(name) > 1, *(
        any(map(test, name)) for test in (str.isdigit, str.isupper, str.isspace)
    )
