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
    "subject": "object",
    "citing": "cited",
    "out": "in",
    "caller": "callee",
    "follower": "followee",
    "parent": "child",
    "ego": "alter",
    "exporter": "importer",
    "seller": "buyer",
}
_DECORATIONS = ("{}", "{}id", "{}node", "{}nodeid", "{}name", "{}vertex", "node{}", "id{}")
_NUMBERED = ("node", "vertex", "id", "nodeid", "protein", "gene", "user", "name")
_PAIRS = [(form.format(u), form.format(v)) for form in _DECORATIONS for u, v in _ENDS.items()]
_PAIRS += [(name + u, name + v) for name in _NUMBERED for u, v in ("12", "ab")]
_SOURCES = [source for source, _ in _PAIRS]
_TARGETS = [target for _, target in _PAIRS]
_TARGETS += [form.format(name) for form in _DECORATIONS for name in ("dest", "tgt", "recipient")]

# The likeliest come first. A name may also end in one of the long ones, as combined_score does.
_WEIGHTS = """
    weight weights edgeweight w wt value strength score combinedscore rating count counts freq
    frequency n cost distance dist length capacity amount volume flow quantity similarity
    correlation confidence probability
""".split()  # noqa: SIM905
_TIME = r"(?:.*(?:time|timestamp|date|year)|t|ts|month|day|since|start|end|from|to)"
_DETAIL = r"(?:.*(?:type|kind|label)|predicate|relation|relationship|rel|interaction|index|key)"
_ROW_NAMES = re.compile(r"|X|Unnamed: 0|\.\.\.1|[Ii]ndex|[Rr]ow(?:\.?names?)?")
_PEOPLE = r"user|customer|person|member|author|actor|student|reviewer|listener|patient|gene"
_THINGS = (
    r"item|movie|film|product|book|song|track|artist|album|game|business|paper|article|doc|"
    r"document|page|post|tag|group|club|event|course|word|term|disease|drug|anime|recipe|asin|isbn"
)
_PEERS = r"friend|follow|neighbo|parent|child|manager|contact|partner|other|related|cit|ref"
_NEO4J = re.compile(
    r".*:(START_ID|END_ID)(?:\((.*)\))?|(.*):(?:int|long|float|double|string)", re.I
)


def plain_name(field: str) -> str:
    if typed := _NEO4J.fullmatch(field):
        field = typed[1] or typed[3]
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
    return re.match("source|src|node|vertex|startid", plain_name(source)) is not None


def weight_rank(name: str) -> int | None:
    """Return how likely the name is a weight's, with 0 for the likeliest, or None if it is not."""
    if (plain := plain_name(name)) in _WEIGHTS:
        return _WEIGHTS.index(plain)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.partition(":")[0]) or [""]
    is_compound = words[-1].lower() in _WEIGHTS and len(words[-1]) > 3
    return len(_WEIGHTS) if is_compound or words[0].lower() in ("num", "weight") else None


def could_be_weight(name: str) -> bool:
    return not re.fullmatch(rf"(?:...+)?id|{_TIME}|{_DETAIL}|", plain_name(name))


def could_be_node(name: str) -> bool:
    is_other = re.fullmatch(f"{_TIME}|{_DETAIL}", plain_name(name))
    return weight_rank(name) is None and not is_other


def is_row_names(name: str) -> bool:
    """Return whether R or pandas heads row names so, also after reading such a file back."""
    return _ROW_NAMES.fullmatch(name) is not None


def is_kind(name: str) -> bool:
    """Return whether the name is that of a kind of thing, as user and movieId are."""
    return bool(
        re.fullmatch(rf"(?:{_PEOPLE}|{_THINGS})s?(?:id|idx|name)?|friend", plain_name(name))
    )


def sides(source: str, target: str) -> tuple[tuple[str, str], bool] | None:
    """Return the two kinds of thing that the columns hold and whether that is sure, or else None.

    The names userId and movieId are of two kinds, and user_id and friend_id of one.
    """
    one, other = (match and match[2] for match in map(_NEO4J.fullmatch, (source, target)))
    if one and other:
        return ((one, other), True) if one != other else None
    u, v = (re.sub(r"(?:id|idx|name|\d)+$", "", plain_name(name)) for name in (source, target))
    if named_ends([source, target]) or u in v or v in u or re.search(_PEERS, f"{u} {v}"):
        return None
    things = [bool(re.fullmatch(f"(?:{_THINGS})s?", kind)) for kind in (u, v)]
    if any(things) and is_kind(source) and is_kind(target):
        return (source, target), True
    are_ids = all(plain_name(name).endswith("id") for name in (source, target))
    return ((source, target), False) if are_ids or any(things) else None
