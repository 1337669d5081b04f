"""NetworkX's edge lists, whose lines end in a dictionary: x y {'weight': 2}. None is evaluated."""

import ast
import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator

from .columns import weight_among
from .numbers import is_number
from .options import Account, Options
from .tables import MARKS, SAMPLE_LINES, Text
from .text import Piece

_LINE = re.compile(r"^([^{\n]*[^{\s,;])([ \t,;|])(\{.*\})[ \t]*$", re.MULTILINE)
_LONE_NUMBER = re.compile(r"\{'(\w+)': ([-+.\de]+)\}")
_TUPLE = re.compile(r"\([^()\n]*\)")


def with_tuples_quoted(text: str) -> str:
    """Make one field of each tuple, such as a node of NetworkX's grids."""
    return _TUPLE.sub(r'"\g<0>"', text)


@dataclasses.dataclass
class Attributes:
    """A text whose lines end in dictionaries, and the key in them that holds the weight."""

    text: Text
    delimiter: str
    key: str | None
    marks: str
    has_weights: bool = False  # on any line so far

    @classmethod
    def found_in(cls, text: Text, options: Options, account: Account) -> "Attributes | None":
        """Return None unless the first lines all end in a dictionary."""
        marks = MARKS if options.comments is None else options.comments
        lines = next(text(), Piece(1, "")).text[: 2**16].split("\n")[:-1]
        lines = [line for line in lines if line.strip() and line.lstrip()[0] not in marks]
        ends = [end for end in map(_LINE.match, lines) if end and (end[3] == "{}" or ":" in end[3])]
        if not ends or any(map(str.__ne__, lines[:SAMPLE_LINES], [*(e[0] for e in ends), ""])):
            return None
        values = {key: value for end in ends for key, value in (_values(end[3]) or {}).items()}
        if options.columns is None:
            numeric = [place for place, value in enumerate(values.values()) if is_number(value)]
            place = weight_among(list(values), numeric, numeric, account)
            return cls(text, ends[0][2], "weight" if place is None else list(values)[place], marks)
        key = next((k if isinstance(k, str) else "weight" for k in options.columns[2:]), None)
        if key not in (None, "weight", *values):
            raise ValueError(f"its first edges have no attribute {key!r}")
        return cls(text, ends[0][2], key, marks)

    def describe(self) -> str:
        return f"weights in the attribute {self.key!r}" if self.key else "no weights"

    def as_weights(self) -> Iterator[Piece]:
        """Yield the text with each dictionary's weight in its place, or 1 if it has none."""
        for piece in self.text():
            yield Piece(piece.line, _LINE.sub(functools.partial(self._plain, piece), piece.text))

    def _plain(self, piece: Piece, match: re.Match[str]) -> str:
        ends, delimiter, dictionary = match.groups()
        if (values := _values(dictionary)) is None:
            if ends.lstrip()[0] in self.marks:
                return match[0]
            line = piece.line + piece.text.count("\n", 0, match.start())
            raise ValueError(f"line {line} ends in {dictionary!r:.60}; expected a dictionary")
        self.has_weights |= self.key in values
        ends = with_tuples_quoted(ends) if ends.startswith("(") else ends
        return f"{ends}{delimiter}{values.get(self.key or '', '1')}"


def _values(dictionary: str) -> dict[str, str] | None:
    """Parse a dictionary into the text of its values, or return None if it is no dictionary."""
    if dictionary == "{}":
        return {}
    if lone := _LONE_NUMBER.fullmatch(dictionary):
        return {lone[1]: lone[2]}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in its strings
            tree = ast.parse(dictionary, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not isinstance(tree, ast.Dict):
        return None
    pairs = zip(tree.keys, tree.values, strict=True)
    return {str(key.value): _text(value) for key, value in pairs if isinstance(key, ast.Constant)}


def _text(value: ast.expr) -> str:
    if isinstance(value, ast.Call) and value.args and ast.unparse(value.func).startswith("np."):
        value = value.args[0]  # np.float64(2.5)
    if isinstance(value, ast.UnaryOp) and isinstance(value.op, ast.USub):
        return "-" + _text(value.operand) if isinstance(value.operand, ast.Constant) else "..."
    return re.sub(r'[\s,;|"]', "_", str(value.value)) if isinstance(value, ast.Constant) else "..."
