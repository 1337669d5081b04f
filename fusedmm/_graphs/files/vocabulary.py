"""What the names in a header say. They are compared without case or punctuation."""

import re
from collections.abc import Sequence

# The likeliest come first.
_ENDS = {
    "source": "target",
    "src": "dst",
    "from": "to",
    "origin": "destination",
    "start": "end",
    "sender": "receiver",
    "head": "tail",
    "citing": "cited",
    "out": "in",
    "caller": "callee",
    "follower": "followee",
    "parent": "child",
    "ego": "alter",
}
_DECORATIONS = ("{}", "{}id", "{}node", "{}nodeid", "{}name", "{}vertex", "node{}", "id{}")
_NUMBERED = ("node", "vertex", "id", "nodeid", "protein", "gene", "user", "name")
_PAIRS = [(form.format(u), form.format(v)) for form in _DECORATIONS for u, v in _ENDS.items()]
_PAIRS += [(name + u, name + v) for name in _NUMBERED for u, v in ("12", "ab")]
_SOURCES = [source for source, _ in _PAIRS]
_TARGETS = [target for _, target in _PAIRS]
_TARGETS += [form.format(name) for form in _DECORATIONS for name in ("dest", "tgt", "recipient")]

WEIGHTS = (
    "weight",
    "weights",
    "edgeweight",
    "w",
    "wt",
    "value",
    "strength",
    "score",
    "rating",
    "count",
    "cost",
    "distance",
)
_NO_WEIGHT = re.compile(
    r".*(?:...id|time|timestamp|date|year|type|kind|label)|"
    r"id|index|key|t|ts|start|end|from|to|since|"
)
_ROW_NAMES = re.compile(r"|X|Unnamed: 0|\.\.\.1|[Ii]ndex|[Rr]ow(?:\.?names?)?")
_THINGS = re.compile(
    r"item|movie|film|product|book|song|track|artist|album|game|business|paper|article|doc|"
    r"document|page|post|tag|group|event|course|word|term|disease|drug"
)
_PEERS = re.compile(r"friend|follow|neighbo|parent|child|manager|contact|partner|other|related")


def plain_name(field: str) -> str:
    return re.sub(r"[\W_]", "", field).casefold()


def place_of(names: Sequence[str], fields: Sequence[str]) -> int | None:
    """Return the position among the fields of the first of these names that is there."""
    plain = [plain_name(field) for field in fields]
    return next((plain.index(name) for name in names if name in plain), None)


def named_ends(fields: Sequence[str]) -> tuple[int, int] | None:
    """Return the positions of the fields that name a source and a target, if there are any.

    Names that go together, such as from and to, come before a source and a target that do not.
    """
    places = {plain_name(field): place for place, field in reversed(list(enumerate(fields)))}
    pairs = [(places[u], places[v]) for u, v in _PAIRS if u in places and v in places]
    if pairs:
        leading = (pair for pair in pairs if max(pair) == 1 or is_sure(fields[pair[0]]))
        return next(leading, pairs[0])
    source, target = place_of(_SOURCES, fields), place_of(_TARGETS, fields)
    return None if source is None or target is None else (source, target)


def is_sure(source: str) -> bool:
    """Return whether this name can only be that of a source.

    Other names of a source, such as start and from, may as well be those of times.
    """
    return re.match("source|src|node|vertex", plain_name(source)) is not None


def could_be_weight(name: str) -> bool:
    return _NO_WEIGHT.fullmatch(plain_name(name)) is None


def is_row_names(name: str) -> bool:
    """Return whether R or pandas heads row names so, also after reading such a file back."""
    return _ROW_NAMES.fullmatch(name) is not None


def are_two_kinds(source: str, target: str) -> bool:
    """Return whether the names are of two kinds of thing, as userId and movieId are.

    The names user_id and friend_id are of one kind.
    """
    names = plain_name(source), plain_name(target)
    u, v = (re.sub(r"(?:id|\d)+$", "", name) for name in names)
    if named_ends(names) or u in v or v in u or _PEERS.search(u + v):
        return False
    return all(name.endswith("id") for name in names) or any(map(_THINGS.fullmatch, (u, v)))
