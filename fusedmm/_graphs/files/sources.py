"""The bytes of a path or an open file, a chunk at a time, out of any compression and archive."""

import bz2
import contextlib
import dataclasses
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import IO, Any

from .options import Account, setting

CHUNK_BYTES = 2**21
FREE_BYTES, MOST_EXPANSION = 2**26, 250  # real graphs pack to a third or a fiftieth
_MOST_LAYERS = 4
_PACKINGS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (b"\x1f\x8b", gzip.open),
    "bzip2": (b"BZh[1-9](?:1AY&SY|\x17rE8P)", bz2.open),
    "xz": (b"\xfd7zXZ\0", lzma.open),
}
_PACKED_ENDING = re.compile(r"\.(?:gz|bz2|xz)$", re.IGNORECASE)
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
# Members of an archive, the likeliest first. KONECT's graph is out.NAME.
_GRAPH_MEMBERS = (
    r"out\..*",
    r".*\.(?:mtx|graphml|gexf|gml|net|graph|sif|mat|npz)",
    r".*(?:edge|link|cites).*",
    r"(?!readme|licen[cs]e|meta\.|ent\.|.*\.(?:md|html?|pdf|png|jpg|bib)$).*",
)


@dataclasses.dataclass
class Content:
    """A file's unpacked bytes. `chunks` starts with `head`, and can be read once."""

    name: str
    chunks: Iterator[bytes]
    is_utf8: bool = False  # it came as text, so no encoding applies
    head: bytes = b""

    def __post_init__(self) -> None:
        while len(self.head) < 2**16 and (chunk := next(self.chunks, b"")):
            self.head += chunk
        self.chunks = itertools.chain([self.head], self.chunks)

    @property
    def ending(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    def stream(self) -> IO[bytes]:
        return spooled(self.chunks)


def name_of(source: object) -> str:
    if source == "-":
        return "standard input"
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else "the file"


@contextlib.contextmanager
def opened(source: Any, member: str | None, account: Account) -> Iterator[Content]:
    """Open a source, and yield its unpacked content.

    Errors come out as `ValueError` or `OSError`, with the source's name.
    """
    name = name_of(source)
    with contextlib.ExitStack() as stack:
        if source == "-":
            source = sys.stdin.buffer
        elif isinstance(source, str | os.PathLike):
            source = stack.enter_context(open(source, "rb"))
        elif not hasattr(source, "read"):
            raise TypeError(
                f"path is of type {type(source).__name__}; expected a path, an open file, "
                "a DataFrame or a NetworkX graph"
            )
        try:
            yield _Unpacker(source, member, account, stack).content(name)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error.__cause__
        except MemoryError:
            raise ValueError(f"{name}: its graph does not fit in the memory") from None


def spooled(chunks: Iterable[bytes]) -> IO[bytes]:
    """Collect the chunks in a seekable file, which is in memory only while it is small.

    Before Python 3.11, zipfile cannot read a SpooledTemporaryFile.
    """
    file: IO[bytes] = io.BytesIO()
    try:
        for chunk in chunks:
            if isinstance(file, io.BytesIO) and file.tell() > FREE_BYTES:
                chunk, file = file.getvalue() + chunk, tempfile.TemporaryFile()  # noqa: SIM115
            file.write(chunk)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return file


def chosen_member(names: Sequence[str], likely: Sequence[str], member: str | None) -> str:
    """Choose one of an archive's files, a workbook's sheets or a MATLAB file's variables."""
    if member is not None:
        likely = [name for name in names if member in (name, name.rpartition("/")[2])]
    if len(likely) != 1:
        lack = f"no single {member!r}" if member else "several graphs" if likely else "no graph"
        listed = ", ".join(map(repr, (names if member else likely or names)[:12]))
        advice = f"; {setting('member')} to one of {listed}" if names else ""
        raise ValueError(f"it holds {lack}{advice}")
    return likely[0]


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.chunks, self.rest, self.taken = chunks, memoryview(b""), 0

    def readinto(self, buffer: Any) -> int:
        self.rest = self.rest or memoryview(next(self.chunks, b""))
        count = min(len(buffer), len(self.rest))
        buffer[:count], self.rest = self.rest[:count], self.rest[count:]
        self.taken += count
        return count

    def readable(self) -> bool:
        return True


class _Unpacker:
    def __init__(
        self, file: IO[Any], member: str | None, account: Account, stack: contextlib.ExitStack
    ) -> None:
        self.file, self.member, self.account, self.stack = file, member, account, stack
        self.packed: _Stream | None = None  # the outermost layer, by which the limit goes

    def content(self, name: str) -> Content:
        is_text = isinstance(self.file.read(0), str)
        chunks: Iterator[Any] = iter(lambda: self.file.read(CHUNK_BYTES) or b"", b"")
        content = Content(name, (c.encode() if is_text else c for c in chunks), is_text)
        for _ in range(_MOST_LAYERS + 1):
            inner = self._inside(content)
            if inner is None:
                return content
            content = inner
        raise ValueError(f"it is packed more than {_MOST_LAYERS} times over")

    def _inside(self, content: Content) -> Content | None:
        """Unpack one layer of compression or archive, or return None if there is none."""
        for kind, (magic, unpack) in _PACKINGS.items():
            if re.match(magic, content.head):
                file = unpack(io.BufferedReader(self._counted(content)))
                return Content(_PACKED_ENDING.sub("", content.name), self._limited(file, kind))
        if content.head.startswith(b"PK\3\4"):
            return self._from_zip(content)
        if re.match(b"ustar(?:\0|  \0)", content.head[257:265]):
            return self._from_tar(content)
        return None

    def _counted(self, content: Content) -> _Stream:
        stream = _Stream(content.chunks)
        self.packed = self.packed or stream
        return stream

    def _whole(self, content: Content) -> IO[bytes]:
        stream = self._counted(content)
        return self.stack.enter_context(spooled(iter(lambda: stream.read(CHUNK_BYTES) or b"", b"")))

    def _check_size(self, size: int) -> bool:
        """Refuse a size over the limit.

        Return whether it is within the ratio without the free bytes.
        """
        assert self.packed is not None
        if size > FREE_BYTES + MOST_EXPANSION * self.packed.taken:
            raise ValueError(
                f"it unpacks to over {MOST_EXPANSION} times its size, which is the limit; "
                "if it really holds a graph, unpack it first"
            )
        return size <= MOST_EXPANSION * self.packed.taken

    def _limited(self, file: IO[bytes], kind: str) -> Iterator[bytes]:
        """Yield a packed file's chunks, up to the limit on expansion.

        What is over the ratio is held back, so that a refusal need not wait for a parser.
        """
        size, held = 0, []
        with _as_damage(kind), file:
            while chunk := file.read(CHUNK_BYTES):
                size += len(chunk)
                held.append(chunk)
                if self._check_size(size):
                    yield from held
                    held.clear()
        yield from held

    def _from_zip(self, content: Content) -> Content | None:
        file = self._whole(content)
        with _as_damage("zip"):
            archive = self.stack.enter_context(zipfile.ZipFile(file))
            names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
            self._check_size(sum(entry.file_size for entry in archive.infolist()))
            is_workbook = any(name.startswith("xl/") for name in names)
            if is_workbook or all(name.endswith(".npy") for name in names):
                file.seek(0)
                content.name = "it.xlsx" if is_workbook else "it.npz"
                content.chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
                return None
            name = self._chosen(names)
            return Content(name, self._limited(archive.open(name), "zip"))

    def _from_tar(self, content: Content) -> Content:
        file = self._whole(content)
        with _as_damage("tar"):
            archive = self.stack.enter_context(tarfile.open(fileobj=file, mode="r:"))  # noqa: SIM115
            name = self._chosen([entry.name for entry in archive if entry.isfile()])
            inner = archive.extractfile(name)
        assert inner is not None
        return Content(name, self._limited(inner, "tar"))

    def _chosen(self, names: list[str]) -> str:
        paths = {name: PurePosixPath(_PACKED_ENDING.sub("", name)) for name in names}
        paths = {n: p for n, p in paths.items() if p.name[:1] != "." and "__MACOSX" not in p.parts}
        likely: list[str] = []
        for pattern in _GRAPH_MEMBERS:
            likely = likely or [
                n for n, p in paths.items() if re.fullmatch(pattern, p.name.lower())
            ]
        # SuiteSparse puts NAME_b.mtx and the like beside NAME/NAME.mtx.
        main = [
            n
            for n in likely
            if all(paths[o].stem.startswith(f"{paths[n].stem}_") for o in likely if o != n)
        ]
        name = chosen_member(list(paths), main or likely, self.member)
        self.account.note(f"member {name!r}")
        return name


@contextlib.contextmanager
def _as_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"the {kind} file is damaged: {error}") from error
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise ValueError(f"the {kind} file cannot be opened: {error}") from error
