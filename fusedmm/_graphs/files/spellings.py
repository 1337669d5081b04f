"""Ids that may not be what they seem: one name spelt in two ways, and marks of a missing value."""

import re
import unicodedata

import numpy as np

from .edges import Edges
from .options import Account, Options

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")
_UNSEEN = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_SIGNS = (".0\n", ".00\n", "  ", ":\n", ";\n", ",\n")  # that ASCII ids may have two spellings
_WHOLE_NUMBER = re.compile(r"-?\d+\.0+")


def tidied(edges: Edges, options: Options, account: Account) -> Edges:
    joined = "\n".join(["", *edges.nodes, ""])
    marks = [
        m for m in (MISSING if options.missing is None else options.missing) if f"\n{m}\n" in joined
    ]
    if options.missing is None:
        for mark in marks:
            # One edge in and one out is the life of an ordinary node, such as Namibia.
            if (edges.ends == edges.nodes.index(mark)).sum(0).tolist() != [1, 1] or _are_numbers(
                edges.nodes
            ):
                guess = f"{mark!r} was read as a node, but could mark a missing value"
                account.doubt(
                    guess, "missing", "to it to leave out its edges, or to nothing to keep it"
                )
    elif marks:
        is_lost = np.isin(edges.ends, [edges.nodes.index(mark) for mark in marks]).any(1)
        account.count(int(is_lost.sum()), "edge", "with a missing node left out")
        edges = edges.only(np.asarray(~is_lost))
    could_differ = not joined.isascii() or any(sign in joined for sign in _SIGNS)
    if options.merge_ids is False or not could_differ:
        return edges

    first: dict[str, int] = {}
    same = [first.setdefault(_plain(node), number) for number, node in enumerate(edges.nodes)]
    if len(first) < len(same) and options.merge_ids:
        account.count(len(same) - len(first), "other spelling", "merged")
        return edges.renumbered(np.array(same, np.int32)[edges.ends])
    if len(first) < len(same):
        other = next(number for number, earlier in enumerate(same) if earlier != number)
        pair = edges.nodes[same[other]], edges.nodes[other]
        account.doubt("{!a} and {!a} were read as two nodes".format(*pair), "merge_ids")
    return edges


def _are_numbers(nodes: list[str]) -> bool:
    return all(node.isdecimal() or node in MISSING for node in nodes[:100])


def _plain(name: str) -> str:
    if not name.isascii():
        name = unicodedata.normalize("NFC", _UNSEEN.sub("", name))
    name = " ".join(name.split()).rstrip(":;,")
    return name.partition(".")[0] if name.endswith("0") and _WHOLE_NUMBER.fullmatch(name) else name
