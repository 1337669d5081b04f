"""The body of one C function. A value is defined once, in the outermost loop that knows it."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Value(NamedTuple):
    text: str
    depth: int = 0  # of the innermost loop that it depends on
    is_mask: bool = False

    def __str__(self) -> str:
        return self.text


class Code:
    def __init__(self) -> None:
        self._lines: list[list[str]] = [[]]
        self._defined: list[dict[tuple[str, str], str]] = [{}]
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self._lines) - 1

    def line(self, text: str, depth: int = -1) -> None:
        """Add a line. With a depth, it goes before any loop that is still open there."""
        self._lines[depth].append(text)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def let(self, c_type: str, expression: str, depth: int, stem: str = "v") -> Value:
        """A constant. It goes before any loop that is still open at that depth."""
        key = c_type, expression
        if key not in self._defined[depth]:
            name = self._defined[depth][key] = self.name(stem)
            self._lines[depth].append(f"{c_type} const {name} = {expression};")
        return Value(self._defined[depth][key], depth, c_type == "fm_bits")

    def variable(self, c_type: str, initial: str, stem: str) -> str:
        name = self.name(stem)
        self.line(f"{c_type} {name} = {initial};")
        return name

    @contextlib.contextmanager
    def block(self, header: str = "") -> Iterator[int]:
        self._lines.append([])
        self._defined.append({})
        yield self.depth
        self._defined.pop()
        body = [f"    {line}" for line in self._lines.pop()]
        self._lines[-1] += [f"{header} {{".lstrip(), *body, "}"]

    def __str__(self) -> str:
        return "\n".join(self._lines[0])
