"""Compiled libraries on disk, in a folder that only this user can write to.

An entry is a library followed by the SHA-256 of its key and its bytes; the loader ignores that
tail. Its source lies beside it, for reading. Files appear whole, by a rename.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_FORMAT = "edge-functions-1"
_DIGEST_BYTES = 32


def _private_folder() -> Path:
    import platformdirs

    root = os.environ.get("FUSEDMM_CACHE_DIR") or platformdirs.user_cache_dir("fusedmm")
    folder = Path(root).expanduser().absolute() / _FORMAT
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}")
    return folder


def _digest(key: str, library: bytes) -> bytes:
    return hashlib.sha256(key.encode() + library).digest()


def find(key: str) -> Path | None:
    """Only an entry that is whole: loading a truncated library would crash the process."""
    with contextlib.suppress(OSError):
        path = _private_folder() / f"{key}.so"
        entry = path.read_bytes()
        if entry[-_DIGEST_BYTES:] == _digest(key, entry[:-_DIGEST_BYTES]):
            return path
    return None


def keep(key: str, library: bytes, source: str) -> None:
    """A cache that cannot be written costs only a compilation in each process."""
    files = {f"{key}.c": source.encode(), f"{key}.so": library + _digest(key, library)}
    with contextlib.suppress(OSError):
        folder = _private_folder()
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:
            for name, content in files.items():
                Path(unfinished, name).write_bytes(content)
                Path(unfinished, name).replace(folder / name)
