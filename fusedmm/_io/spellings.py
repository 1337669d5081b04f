"""Ids that may not be what they seem: one name spelt in two ways, and marks of a missing value."""

import dataclasses
import decimal
import re
import unicodedata

import numpy as np

from .edges import Edges
from .options import Account, Options

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N", "")
_UNSEEN = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_SIGNS = (".0\n", ".00\n", "  ", ":\n", ";\n", ",\n", ".\n", "+")  # of two spellings in ASCII
_WHOLE_NUMBER = re.compile(r"-?\d+\.0+|\d(?:\.\d+)?e\+[01]\d")  # R writes 1e+05
_ROUNDED = re.compile(r"^\d(?:[.,]\d{1,8})?E\+\d\d$", re.MULTILINE)  # as spreadsheets save long ids
_NO_INTEGER = re.compile(r"^(?!-?\d+(?:\.0+)?$).+", re.MULTILINE)


def tidied(edges: Edges, options: Options, account: Account, may_repeat: bool = False) -> Edges:
    """Drop missing values and merge spellings as the options say, or record doubts about them.

    With `may_repeat`, two nodes may have the very same text.
    """
    joined = "\n".join(["", *edges.nodes, ""])
    if options.missing is None:
        mark = _missing_mark(edges, joined)
        if mark is not None or (mark := _word_among_integers(edges, joined)):
            guess = f"{mark!r:.60} was read as a node, but could mark a missing value"
            account.doubt(
                guess, "missing", "to it to leave out its edges, or to nothing to keep it"
            )
    elif marks := [edges.nodes.index(mark) for mark in options.missing if mark in edges.nodes]:
        is_kept = np.asarray(~np.isin(edges.ends, marks).any(1))
        account.count(int((~is_kept).sum()), "edge", "with a missing node left out")
        edges = edges.only(is_kept)
    if options.merge_ids is None and "E+" in joined and (rounded := _ROUNDED.search(joined)):
        guess = f"{rounded[0]!r} was read as one node, but could be several ids, rounded alike"
        account.doubt(guess, "merge_ids")
    could_differ = not joined.isascii() or any(
        sign[0] in joined and sign in joined for sign in _SIGNS
    )
    if options.merge_ids is False or not (could_differ or may_repeat):
        return edges

    first: dict[str, int] = {}
    same = [first.setdefault(plain(node), number) for number, node in enumerate(edges.nodes)]
    if len(first) < len(same) and options.merge_ids is None and _are_whole(edges.nodes):
        account.count(len(same) - len(first), "other spelling", "merged")
        nodes = list(edges.nodes)
        for node, earlier in zip(edges.nodes, same, strict=True):
            if len(node) < len(nodes[earlier]) or node.isdecimal():
                nodes[earlier] = node
        return dataclasses.replace(edges, nodes=nodes).renumbered(
            np.array(same, np.int32)[edges.ends]
        )
    if len(first) < len(same) and options.merge_ids:
        account.count(len(same) - len(first), "other spelling", "merged")
        return edges.renumbered(np.array(same, np.int32)[edges.ends])
    if len(first) < len(same):
        other = next(number for number, earlier in enumerate(same) if earlier != number)
        pair = edges.nodes[same[other]], edges.nodes[other]
        account.doubt("{!a} and {!a} were read as two nodes".format(*pair), "merge_ids")
    return edges


def _are_whole(nodes: list[str]) -> bool:
    """Return whether all are whole numbers, with no zeros in front that could matter."""
    return all(re.fullmatch(r"-?(?:0|[1-9]\d*)(?:\.0+)?|\d(?:\.\d+)?e\+[01]\d", n) for n in nodes)


def plain(name: str) -> str:
    """Return the form that all spellings of this name have in common."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", _UNSEEN.sub("", name))
    name = " ".join(name.split())
    name = name.rstrip(".:;,") or name
    is_whole = name[-1:].isdecimal() and _WHOLE_NUMBER.fullmatch(name)
    return str(int(decimal.Decimal(name))) if is_whole and len(name) < 100 else name


def _missing_mark(edges: Edges, joined: str) -> str | None:
    """Return a node that looks like the mark of a missing value, if there is one.

    A node with one edge in and one out counts as ordinary, such as NA for Namibia.
    """
    present = (m for m in MISSING if m[:1] in joined and f"\n{m}\n" in joined)
    odd = (m for m in present if (edges.ends == edges.nodes.index(m)).sum(0).tolist() != [1, 1])
    return next(odd, None)


def _word_among_integers(edges: Edges, joined: str) -> str | None:
    """Return a rare word among integer ids, such as a spreadsheet's error or a total's label.

    The first line is left out, as it has doubts of its own.
    """
    first = edges.nodes[:100]
    if 5 * sum(map(str.isdecimal, first)) < 4 * len(first) or joined.replace("\n", "").isdecimal():
        return None
    words = set(_NO_INTEGER.findall(joined))
    is_word = np.array([node in words for node in edges.nodes], bool)[edges.ends[1:]]
    if 0 < 4 * is_word.sum() <= len(edges.ends):
        return str(edges.nodes[edges.ends[1:][is_word][0]])
    return None
