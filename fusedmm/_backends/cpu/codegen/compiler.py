"""Compiles generated C with the user's compiler, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from fusedmm import _kernels
from fusedmm._core import system
from fusedmm._core.forks import between_forks

from . import cache

_HEADER_FOLDERS = (Path(__file__).parent, Path(_kernels.__file__).parent)
_FLAGS = ("-O2", *system.LIBRARY_FLAGS, "-fwrapv", "-ffp-contract=off", "-fno-math-errno")


class CompilerError(Exception):
    pass


def command() -> list[str]:
    """Return the command for the C compiler: ``CC``, or else the first usual one found."""
    if chosen := system.split_command(os.environ.get("CC", "")):
        if not shutil.which(chosen[0]):
            raise CompilerError(f"CC names {chosen[0]!r}, which was not found")
        return chosen
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise CompilerError("none of cc, gcc and clang was found, and CC is not set")


@functools.lru_cache(maxsize=4)
def _absence(chosen: str | None, path: str | None) -> str:
    try:
        command()
    except (CompilerError, ValueError) as error:
        return f"it needs a C compiler: {error}"
    return ""


def absence() -> str:
    """Return why nothing can be compiled, or an empty string if there is a compiler."""
    return _absence(os.environ.get("CC"), os.environ.get("PATH"))


@functools.cache
def _headers() -> bytes:
    paths = (path for folder in _HEADER_FOLDERS for path in sorted(folder.rglob("*.h")))
    return b"".join(path.read_bytes() for path in paths)


def _key(command: list[str], source: str) -> str:
    """Return the cache key for this source, command and set of headers.

    The compiler is known by its file, since asking for its version would take longer than all else.
    """
    programs = [Path(found).resolve() for found in map(shutil.which, command) if found]
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in programs]
    described = repr((command, files, platform.machine(), source))
    return hashlib.sha256(ascii(described).encode() + _headers()).hexdigest()[:40]


def _compile(command: list[str], source: str, folder: Path) -> Path:
    code, library = folder / "stages.c", folder / f"stages{system.LIBRARY_SUFFIX}"
    code.write_text(source, encoding="ascii")
    includes = [f"-I{path}" for path in _HEADER_FOLDERS]
    finished = subprocess.run(
        [*command, *includes, code, "-o", library, "-lm"],
        stdin=subprocess.DEVNULL,
        env=system.environment_without_secrets(),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if finished.returncode:
        reason = finished.stderr.strip()[:1000] or f"exit status {finished.returncode}"
        raise CompilerError(f"{command[0]} failed: {reason}")
    return library


def _from_cache(key: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(path)) if (path := cache.find(key)) else None
    except OSError:  # the cache's file system may forbid running code
        return None


@functools.cache  # libraries stay loaded for good: a running call may be inside one
def _load(command: tuple[str, ...], source: str) -> ctypes.CDLL:
    key = _key(list(command), source)
    if found := _from_cache(key):
        return found
    # A child would keep the compiler's pipes open, and delete the folder when it exits.
    with (
        between_forks(),
        tempfile.TemporaryDirectory(prefix="fusedmm-", ignore_cleanup_errors=True) as folder,
    ):
        library = _compile(list(command), source, Path(folder))
        cache.keep(key, library.read_bytes(), source)
        # The cache's copy comes first, since Windows cannot delete a library that is loaded.
        return _from_cache(key) or ctypes.CDLL(str(library))


def load(source: str, flags: tuple[str, ...]) -> ctypes.CDLL:
    """Compile the source, unless its library is cached, and load it."""
    try:
        return _load((*command(), *_FLAGS, *flags), source)
    except (OSError, ValueError) as error:
        raise CompilerError(str(error)) from error
