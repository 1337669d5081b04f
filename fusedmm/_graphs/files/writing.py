"""Reading a file's text, and writing a file so that it appears whole or not at all."""

import contextlib
import gzip
import io
import os
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__


def read_content(path: Path) -> bytes:
    content = path.read_bytes()
    try:
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"the gzip file is damaged: {error}") from error


def as_text(content: bytes, encoding: str) -> str:
    """With every line end as a line feed, and no byte-order mark."""
    advice = "if it is text, set encoding (--encoding), such as to cp1252 or utf-16"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except LookupError:
        raise ValueError(f"encoding is {encoding!r}; expected one that Python knows") from None
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        raise ValueError(f"line {line} is not {encoding}; {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a zero byte; {advice}")
    return text.removeprefix("\N{BYTE ORDER MARK}")


def _beside(path: Path) -> Path:
    return path.with_name(f".fusedmm-{secrets.token_hex(8)}.part")


def check_writable(path: Path, inputs: list[Path]) -> None:
    """Raise now whatever `replacing` would raise after the work."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists():
            if not target.is_file():
                raise ValueError(f"{path} is no regular file; expected the name of a file to write")
            if any(source.exists() and target.samefile(source) for source in inputs):
                raise ValueError(f"{path} is also an input; expected another name for the output")
            os.close(os.open(target, os.O_WRONLY))
        probe = _beside(target)
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    partial = _beside(target)
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
