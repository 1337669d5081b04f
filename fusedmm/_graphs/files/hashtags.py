"""Tells a comment from an edge whose first node starts with # or %."""

from .columns import Columns
from .dialect import SPACES, is_number, records
from .heading import Table, numeric_places
from .options import Account

_MOST_NOTED = 1000


class Comments:
    """Called on each line that starts with a mark; returns what is to be read of it.

    Such a line may be an edge if it has an edge's fields, and no space in the first. It is read as
    one below the header of a delimited file, which has no comments as a rule. Elsewhere it is
    skipped, with a doubt.
    """

    def __init__(
        self, delimiter: str, columns: Columns, body: Table, may_be_edges: bool, has_header: bool
    ) -> None:
        self.delimiter, self.columns, self.may_be_edges = delimiter, columns, may_be_edges
        self.has_numeric_ids = columns.source in numeric_places(body)
        self.reads_edges = has_header and delimiter != SPACES
        self.skipped = 0
        self.unclear: list[list[str]] = []

    def __call__(self, line: str) -> str:
        fields = self.as_edge(line)
        if fields and len(self.unclear) < _MOST_NOTED:
            self.unclear.append(fields)
        if fields and self.reads_edges:
            return line
        self.skipped += 1
        return ""

    def as_edge(self, line: str) -> list[str]:
        """Return the line's fields if it could be an edge, and otherwise an empty list."""
        if not self.may_be_edges or line[1:2] in " \t#%" or len(line) > 2**16:
            return []
        (_, fields), columns = next(records([line], self.delimiter)), self.columns
        least = max(columns.source, columns.target, columns.weight or 0) + 1
        if not least <= len(fields) <= (columns.width or len(fields)) or " " in fields[0]:
            return []
        if self.has_numeric_ids and (is_number(fields[0][1:]) or not is_number(fields[1])):
            return []  # an edge that was taken out, or words
        return fields if columns.weight is None or is_number(fields[columns.weight]) else []

    def report(self, opening: list[str], nodes: list[str], account: Account) -> None:
        """Count the skipped comments, and record a doubt about a line that could be either."""
        account.count(self.skipped + len(opening), "comment", "skipped")
        above = [
            fields
            for fields in map(self.as_edge, opening)
            if fields and fields != self.columns.names
        ]
        known = set(nodes) if above or self.unclear else set()
        skipped = [fields for fields in above if not known.isdisjoint(fields[:2])]
        skipped += [] if self.reads_edges else self.unclear
        if skipped:
            guess = f"a line that starts with {skipped[0][0]!r:.60} was skipped as a comment"
            account.doubt(f"{guess}, but could be an edge", "comments", "to '' or to '#%'")
        elif read := [fields[0] for fields in self.unclear if fields[0][1:] in known]:
            guess = f"a line that starts with {read[0]!r:.60} was read as an edge"
            account.doubt(f"{guess}, but could be a comment", "comments", "to '' or to '#%'")
