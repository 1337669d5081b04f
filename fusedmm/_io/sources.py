"""Opens a path or an open file as a real file, out of any compression and archive."""

import bz2
import contextlib
import dataclasses
import errno
import gzip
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

from fusedmm._core.forks import between_forks

from .options import Account, setting

CHUNK_BYTES = 2**20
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
    r".*\.(?:mtx|graphml|gexf|gml|net|paj|graph|sif|mat|npz)",
    r".*(?:edge|link|cites).*",
    r"(?!readme|licen[cs]e|meta\.|ent\.|.*\.(?:md|html?|pdf|png|jpg|bib)$).*",
)


@dataclasses.dataclass
class Content:
    """A file's unpacked bytes, which can be read any number of times."""

    name: str
    _file: IO[bytes]
    is_utf8: bool = False  # it came as text, so no encoding applies

    def __post_init__(self) -> None:
        self.head = self.rewound().read(2**16)

    @property
    def ending(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    def rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file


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
    name, is_path = name_of(source), source != "-" and isinstance(source, str | os.PathLike)
    if not (is_path or source == "-" or hasattr(source, "read")):
        raise TypeError(
            f"path is of type {type(source).__name__}; expected a path, an open file, "
            "a DataFrame or a NetworkX graph"
        )
    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if source == "-" else source
        if is_path:
            file = stack.enter_context(open(source, "rb"))
        try:
            is_text = isinstance(file.read(0), str)
            if not (is_path and file.seekable()):
                chunks = (chunk.encode() if is_text else chunk for chunk in _chunks(file))
                file = stack.enter_context(spooled(chunks))
            yield _Unpacker(file, member, account, stack).unpacked(Content(name, file, is_text))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error.__cause__
        except MemoryError:
            raise ValueError(f"{name}: its graph does not fit in the memory") from None


def _chunks(file: IO[Any]) -> Iterator[Any]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


@contextlib.contextmanager
def spooled(chunks: Iterable[bytes]) -> Iterator[IO[bytes]]:
    """Yield a temporary file that holds the chunks."""
    with between_forks():  # tempfile holds a lock while it first looks for its folder
        folder = tempfile.gettempdir()
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(chunks)
        file.seek(0)
        yield file


def chosen_member(names: Sequence[str], likely: Sequence[str], member: str | None) -> str:
    """Choose one of the files, sheets, variables or networks that a file holds."""
    if member is not None:
        likely = [name for name in names if member in (name, name.rpartition("/")[2])]
    if len(likely) != 1:
        lack = f"no single {member!r}" if member else "several graphs" if likely else "no graph"
        listed = ", ".join(map(repr, (names if member else likely or names)[:12]))
        advice = f"; {setting('member')} to one of {listed}" if names else ""
        raise ValueError(f"it holds {lack}{advice}")
    return likely[0]


class _Unpacker:
    def __init__(
        self, file: IO[bytes], member: str | None, account: Account, stack: contextlib.ExitStack
    ) -> None:
        self.outermost, self.member, self.account, self.stack = file, member, account, stack
        self.size = file.seek(0, os.SEEK_END)

    def unpacked(self, content: Content) -> Content:
        for _ in range(_MOST_LAYERS + 1):
            if (inner := self._inside(content)) is None:
                return content
            content = inner
        raise ValueError(f"it is packed more than {_MOST_LAYERS} times over")

    def _inside(self, content: Content) -> Content | None:
        """Unpack one layer of compression or archive, or return None if there is none."""
        file = content.rewound()
        for kind, (magic, unpack) in _PACKINGS.items():
            if re.match(magic, content.head):
                with _as_damage(kind), unpack(file) as inner:
                    name = _PACKED_ENDING.sub("", content.name)
                    return self._copied(name, inner, file is self.outermost)
        if content.head.startswith(b"PK\3\4"):
            with _as_damage("zip"), zipfile.ZipFile(file) as archive:
                names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
                _check_size(sum(entry.file_size for entry in archive.infolist()), self.size)
                is_workbook = any(name.startswith("xl/") for name in names)
                if is_workbook or all(name.endswith(".npy") for name in names):
                    content.name = "it.xlsx" if is_workbook else "it.npz"
                    return None
                return self._copied(name := self._chosen(names), archive.open(name))
        if re.match(b"ustar(?:\0|  \0)", content.head[257:265]):
            with _as_damage("tar"), tarfile.open(fileobj=file, mode="r:") as tar:
                name = self._chosen([entry.name for entry in tar if entry.isfile()])
                return self._copied(name, tar.extractfile(name))
        return None

    def _copied(self, name: str, inner: Any, is_stream: bool = False) -> Content:
        """Copy a file out. A stream is held to the limit all along, so it is refused early."""

        def limited() -> Iterator[bytes]:
            for chunk in _chunks(inner):
                _check_size(inner.tell(), self.outermost.tell() if is_stream else self.size)
                yield chunk

        return Content(name, self.stack.enter_context(spooled(limited())))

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


def _check_size(unpacked: int, packed: int) -> None:
    if unpacked > FREE_BYTES + MOST_EXPANSION * packed:
        raise ValueError(
            f"it unpacks to over {MOST_EXPANSION} times its size, which is the limit; "
            "if it really holds a graph, unpack it first"
        )


@contextlib.contextmanager
def _as_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if getattr(error, "errno", None) == errno.ENOSPC:  # in the temporary folder
            raise
        raise ValueError(f"the {kind} file is damaged: {error}") from error
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise ValueError(f"the {kind} file cannot be opened: {error}") from error
