"""What the caller says about a file, and what the readers say back."""

import dataclasses
from collections.abc import Collection, Sequence

MERGINGS = ("last", "sum", "max")


class GraphFileWarning(UserWarning):
    """`read_graph` made a guess that may have changed the graph.

    The message names the option that settles the matter. To refuse such files, call
    ``warnings.simplefilter("error", fm.GraphFileWarning)``.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `read_graph`. None leaves the matter to the file."""

    directed: bool | None = None
    delimiter: str | None = None
    header: bool | None = None
    columns: Sequence[str | int] | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    format: str | None = None
    member: str | None = None
    bipartite: bool | None = None
    duplicates: str | None = None
    comments: str | None = None
    missing: Collection[str] | None = None
    merge_ids: bool | None = None

    def __post_init__(self) -> None:
        self._expect(bool, "True, False or None", "directed", "header", "bipartite", "merge_ids")
        self._expect(str, "a character", "delimiter")
        self._expect(str, "a string", "encoding", "format", "member", "comments")
        self._expect(list | tuple | set | frozenset, "a list of strings", "missing")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal is {self.decimal!r}; expected '.' or ','")
        if self.duplicates not in (None, *MERGINGS):
            raise ValueError(f"duplicates is {self.duplicates!r}; expected 'last', 'sum' or 'max'")
        if (columns := self.columns) is not None:
            if not isinstance(columns, list | tuple) or not all(
                isinstance(column, str | int) for column in columns
            ):
                raise TypeError(f"columns is {columns!r}; expected a list of names or places")
            if len(columns) not in (2, 3):
                raise ValueError(
                    f"columns is {columns!r}; expected source, target and perhaps weight"
                )

    def _expect(self, kind: object, expected: str, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):  # type: ignore[arg-type]
                raise TypeError(f"{name} is {value!r}; expected {expected}")


@dataclasses.dataclass
class Account:
    """The facts of how a file was read, and the guesses that may have changed its graph."""

    facts: list[str] = dataclasses.field(default_factory=list)
    doubts: list[str] = dataclasses.field(default_factory=list)

    def note(self, fact: str) -> None:
        self.facts.append(fact)

    def count(self, number: int, thing: str, fate: str) -> None:
        if number:
            self.note(f"{number:,} {thing}{'s' if number > 1 else ''} {fate}")

    def doubt(self, guess: str, option: str, choice: str = "") -> None:
        """Record a guess, with the option that settles it."""
        self.doubts.append(f"{guess}; {setting(option)} {choice or 'to settle it'}")


def setting(option: str) -> str:
    """Return the advice to set an option, in both its Python and its command-line spelling."""
    flag = option.replace("_", "-")
    if option in ("header", "bipartite", "merge_ids"):
        return f"set {option} (--{flag} or --no-{flag})"
    return f"set {option} (--{flag})"
