"""The user's cache, in folders that nobody else can write to. Files appear whole, by a rename."""

import contextlib
import os
import tempfile
from pathlib import Path

from .forks import between_forks
from .system import others_can_write


def private_folder(name: str) -> Path:
    """Create and return a folder of the cache, refusing one that others can write to."""
    if not (root := os.environ.get("FUSEDMM_CACHE_DIR")):
        with between_forks():
            import platformdirs

        root = platformdirs.user_cache_dir("fusedmm")
    folder = Path(root).expanduser().absolute() / name
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if others_can_write(folder):
        raise PermissionError(f"others can write to {folder}")
    return folder


def write_files(folder_name: str, files: dict[str, bytes]) -> None:
    """Write files to a folder of the cache, each by an atomic rename.

    Errors are ignored: a cache that cannot be written only costs the same work in each process.
    """
    with contextlib.suppress(OSError):
        folder = private_folder(folder_name)
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:
            for name, content in files.items():
                Path(unfinished, name).write_bytes(content)
                Path(unfinished, name).replace(folder / name)
