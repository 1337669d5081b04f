"""Compiled libraries on disk.

An entry is a library followed by the SHA-256 of its key and its bytes; the loader ignores that
tail. Its source lies beside it, for reading.
"""

import contextlib
import hashlib
from pathlib import Path

from fusedmm._core.cache import private_folder, write_files
from fusedmm._core.system import LIBRARY_SUFFIX

_FORMAT = "edge-functions-1"
_DIGEST_BYTES = 32


def _digest(key: str, library: bytes) -> bytes:
    return hashlib.sha256(key.encode() + library).digest()


def find(key: str) -> Path | None:
    """Return the path of a cached library, if it is there and whole.

    Loading a truncated library would crash the process.
    """
    with contextlib.suppress(OSError):
        path = private_folder(_FORMAT) / (key + LIBRARY_SUFFIX)
        entry = path.read_bytes()
        if entry[-_DIGEST_BYTES:] == _digest(key, entry[:-_DIGEST_BYTES]):
            return path
    return None


def keep(key: str, library: bytes, source: str) -> None:
    """Store a library with its checksum, and its source beside it."""
    files = {f"{key}.c": source.encode(), key + LIBRARY_SUFFIX: library + _digest(key, library)}
    write_files(_FORMAT, files)
