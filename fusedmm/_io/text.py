"""A file's text, in pieces of whole lines."""

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from . import sources

MOST_LINE_CHARACTERS = 2**26
_ADVICE = "if it is text, set encoding (--encoding), such as to cp1252 or utf-16"


class Piece(NamedTuple):
    line: int  # the number of its first
    text: str  # each line ends in a line feed


def pieces(content: sources.Content, encoding: str) -> Iterator[Piece]:
    """Decode a file, and yield it in pieces of whole lines."""
    encoding, line = "utf-8" if content.is_utf8 else encoding, 1
    # A handle of its own, which the wrapper may close.
    with open(content.rewound().fileno(), "rb", closefd=False) as file:
        file.seek(0)
        try:
            # A bad byte is kept as a surrogate, so that its line can be named.
            reader = io.TextIOWrapper(file, encoding, "surrogateescape")
            while text := _whole_lines(reader, line):
                _check(text, line, encoding)
                yield Piece(line, text.removeprefix("\N{BYTE ORDER MARK}") if line == 1 else text)
                line += text.count("\n")
        except LookupError:
            raise ValueError(f"encoding is {encoding!r}; expected one that Python knows") from None
        except UnicodeError:
            raise ValueError(f"it is not {encoding}; {_ADVICE}") from None


def _whole_lines(reader: io.TextIOWrapper, line: int) -> str:
    """Read a chunk to the end of its line, and on to a closing quote if one is near."""
    text = reader.read(sources.CHUNK_BYTES)
    parts, quotes = [text], text.count('"') if '"' in text else 0
    while len(parts) == 1 or (quotes % 2 and parts[-1] and len(parts) < 1000):
        parts.append(reader.readline(MOST_LINE_CHARACTERS))
        quotes += parts[-1].count('"')
        if len(parts[-1]) == MOST_LINE_CHARACTERS:
            line += sum(part.count("\n") for part in parts[:-1])
            raise ValueError(
                f"line {line} is over the limit of {MOST_LINE_CHARACTERS:,} characters"
            )
    text = "".join(parts)
    return text if text.endswith("\n") or not text else text + "\n"


def _check(text: str, line: int, encoding: str) -> None:
    try:
        place, fault = text.find("\0"), "holds a zero byte"
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        place, fault = error.start, f"is not {encoding}"
    if place >= 0:
        line += text.count("\n", 0, place)
        raise ValueError(f"line {line} {fault}; {_ADVICE}")


def lines(text_pieces: Iterable[Piece]) -> Iterator[tuple[int, str]]:
    for piece in text_pieces:
        yield from enumerate(piece.text[:-1].split("\n"), piece.line)
