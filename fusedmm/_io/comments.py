"""Tells a comment from an edge that starts with # or %, and reads what comments say."""

import re

import numpy as np

from .columns import Columns
from .edges import Edges
from .header import numeric_places
from .numbers import is_number
from .options import Account
from .tables import SPACES, Block, Rows, Table

KONECT_HEADER = re.compile(r"(sym|asym|bip)\b(?:[ \t]+(\w+))?(?:[ \t]+\w+)?")
_DIRECTED = re.compile(r"(?<!not )(?<!non[- ])(?<![\w-])directed\b(?!\W*(?:false|no|0)\b)", re.I)
_MOST_NOTED = 1000


def say_directed(comments: list[str]) -> bool:
    """Return whether the comments call the graph directed, and never undirected."""
    return any(map(_DIRECTED.search, comments)) and "undirected" not in " ".join(comments).lower()


class MarkedLines:
    """Keeps each marked line that has an edge's fields, unless the caller has named the marks."""

    def __init__(
        self, table: Table, columns: Columns, body: Rows, has_header: bool, may_be_edges: bool
    ) -> None:
        self.columns, self.may_be_edges, self.has_header = columns, may_be_edges, has_header
        self.is_spaced, self.marks = table.delimiter == SPACES, table.marks
        first_line = table.head.text.partition("\n")[0]
        self.pads_fields = self.is_spaced or table.delimiter + " " in first_line
        self.has_numeric_ids = 0 in numeric_places(body)
        self.skipped, self.kept = 0, list[list[str]]()

    def is_edge(self, block: Block, number: int) -> bool:
        fields = block.record(number).fields
        if is_edge := self.may_be_edges and self._fits(fields):
            # A sentence has a space after its comma.
            second = block.bounds[block.firsts[number] + 1, 0]
            is_edge = self.pads_fields or block.text[second - 1] != ord(" ")
        if is_edge and len(self.kept) < _MOST_NOTED:
            self.kept.append(fields)
        self.skipped += not is_edge
        return is_edge

    def _fits(self, fields: list[str]) -> bool:
        columns, rest = self.columns, fields[0][1:]
        if not columns.least_fields <= len(fields) <= (columns.width or len(fields)):
            return False
        if not rest.strip(self.marks) or rest[0] in self.marks or fields == columns.names:
            return False
        if " " in rest and not (self.has_header and not self.is_spaced) and rest[0] == " ":
            return False
        if self.has_numeric_ids and (is_number(rest.strip()) or not is_number(fields[1])):
            return False  # an edge that was taken out, or words
        return columns.weight is None or is_number(fields[columns.weight])

    def settled(self, edges: Edges, opening: int, account: Account) -> tuple[Edges, int]:
        """Drop the opening edges that share no node with any other, as comments.

        Return the edges, and how many of the opening ones are left.
        """
        if opening:
            counts = np.bincount(edges.ends.ravel())
            is_kept = np.ones(len(edges.ends), bool)
            is_kept[:opening] = (counts[edges.ends[:opening]] > 1).any(1)
            lone = set(np.flatnonzero(~is_kept).tolist())
            self.kept = [fields for k, fields in enumerate(self.kept) if k not in lone]
            self.skipped, opening = self.skipped + len(lone), opening - len(lone)
            edges = edges.only(is_kept) if lone else edges
        account.count(self.skipped, "comment", "skipped")
        if doubtful := self._doubtful(edges):
            guess = f"a line that starts with {doubtful!r:.60} was read as an edge"
            account.doubt(f"{guess}, but could be a comment", "comments", "to '' or to '#%'")
        return edges, opening

    def _doubtful(self, edges: Edges) -> str | None:
        """Return the first field of a kept line that nothing else in the file bears out."""
        if not self.kept:
            return None
        targets = {edges.nodes[node] for node in np.unique(edges.ends[:, 1]).tolist()}
        marks, nodes = {name[:1] for name in targets}, set(edges.nodes)
        for first, *_ in self.kept:
            is_usual = self.has_header and not self.is_spaced and not first.startswith("# ")
            is_taken_out = first[1:].strip() in nodes
            if first not in targets and (is_taken_out or not (is_usual or first[0] in marks)):
                return first
        return None
