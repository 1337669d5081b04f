"""A file's text, in pieces of whole lines."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .sources import Content

MOST_LINE_CHARACTERS = 2**26
_ADVICE = "if it is text, set encoding (--encoding), such as to cp1252 or utf-16"


class Piece(NamedTuple):
    line: int  # the number of its first
    text: str  # each line ends in a line feed


def pieces(content: Content, encoding: str) -> Iterator[Piece]:
    """Decode a file, and yield it in pieces of whole lines."""
    encoding = "utf-8" if content.is_utf8 else encoding
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # refuses codecs such as hex, too
    except LookupError:
        raise ValueError(f"encoding is {encoding!r}; expected one that Python knows") from None
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    line, text = 1, ""
    for chunk in itertools.chain(filter(None, content.chunks), [b""]):
        try:
            text += decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += text.count("\n") + len(error.object[: error.start + 1].splitlines()) - 1
            raise ValueError(f"line {line} is not {encoding}; {_ADVICE}") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise ValueError(f"line {line} holds a zero byte; {_ADVICE}")
        if line == 1:
            text = text.removeprefix("\N{BYTE ORDER MARK}")
        if not chunk and text and not text.endswith("\n"):
            text += "\n"
        if end := _last_break(text) if chunk else len(text):
            yield Piece(line, text[:end])
            line, text = line + text.count("\n", 0, end), text[end:]
        elif len(text) > MOST_LINE_CHARACTERS:
            raise ValueError(
                f"line {line} is over the limit of {MOST_LINE_CHARACTERS:,} characters"
            )


def _last_break(text: str) -> int:
    """Return where to cut the text: after a line feed, outside quotes if such a one is near.

    A quoted field may span lines.
    """
    last = end = text.rfind("\n") + 1
    quotes = text.count('"', 0, end) if '"' in text else 0
    for _ in range(100):
        if quotes % 2 == 0:
            break
        before = text.rfind("\n", 0, text.rindex('"', 0, end)) + 1
        quotes, end = quotes - text.count('"', before, end), before
    return last if quotes % 2 or end == 0 else end


def lines(text_pieces: Iterable[Piece]) -> Iterator[tuple[int, str]]:
    for piece in text_pieces:
        yield from enumerate(piece.text[:-1].split("\n"), piece.line)
