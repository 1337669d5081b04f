"""NetworkX's edge lists, whose lines end in a dictionary: x y {'weight': 2}. None is evaluated."""

import ast
import re
import warnings

from .columns import weight_among
from .dialect import SAMPLE_LINES, is_number
from .options import Account, Options
from .text import Piece

_LINE = re.compile(r"^([^{\n]*[^{\s,;])([ \t,;|])(\{.*\})[ \t]*$", re.MULTILINE)
_LONE_NUMBER = re.compile(r"\{'(\w+)': ([-+.\de]+)\}")
_TUPLE = re.compile(r"\([^()]*\)")


def delimiter_before_attributes(text: str) -> str | None:
    """Return the delimiter before the dictionaries, if the first lines all end in one."""
    lines = text[: 2**16].lstrip().split("\n")[:-1][:SAMPLE_LINES]
    ends = [_LINE.match(line) for line in lines if line.strip()]
    delimiters = [end[2] for end in ends if end and (end[3] == "{}" or ":" in end[3])]
    return delimiters[0] if ends and len(delimiters) == len(ends) else None


def weight_key(head: Piece, options: Options, account: Account) -> str | None:
    """Return the attribute that holds the weight, or None if the caller wants no weights."""
    if options.columns is not None:
        key = options.columns[2:]
        if key and isinstance(key[0], str) and key[0] not in head.text:
            raise ValueError(f"its first edges have no attribute {key[0]!r}")
        return None if not key else key[0] if isinstance(key[0], str) else "weight"
    values: dict[str, str] = {}
    for match in _LINE.finditer(head.text, 0, 2**16):
        values |= _values(match[3]) or {}
    numeric = [place for place, value in enumerate(values.values()) if is_number(value)]
    place = weight_among(list(values), numeric, account)
    return "weight" if place is None else list(values)[place]


def with_weights(piece: Piece, key: str | None) -> Piece:
    """Replace each dictionary by its weight, as a third field.

    An edge that lacks the key weighs 1.
    """

    def plain(match: re.Match[str]) -> str:
        ends, delimiter, dictionary = match.groups()
        if (values := _values(dictionary)) is None:
            line = piece.line + piece.text.count("\n", 0, match.start())
            raise ValueError(f"line {line} ends in {dictionary!r:.60}; expected a dictionary")
        if ends.startswith("("):  # the nodes of NetworkX's grids
            ends = _TUPLE.sub(r'"\g<0>"', ends)
        return f"{ends}{delimiter}{values.get(key or '', '1')}"

    return Piece(piece.line, _LINE.sub(plain, piece.text))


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
