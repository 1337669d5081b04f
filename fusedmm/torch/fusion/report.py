"""The table that tells users what was fused, and why the rest was not."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Record(NamedTuple):
    name: str
    fused: bool | None
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Sequence[Record]):
    """Records that print as a table. Each has a kind, and `_titles` heads the first two columns."""

    _records: tuple[Record, ...]
    _kinds: tuple[str, ...]
    _titles: tuple[str, str]

    def __getitem__(self, place: Any) -> Any:
        return self._records[place]

    def __len__(self) -> int:
        return len(self._records)

    def _rows(self) -> Iterator[tuple[str, ...]]:
        yield *self._titles, "fused", "reason"
        for (name, fused, reason), kind in zip(self._records, self._kinds, strict=True):
            yield name, kind, {True: "yes", False: "no", None: "-"}[fused], reason

    def __repr__(self) -> str:
        rows = list(self._rows())
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
