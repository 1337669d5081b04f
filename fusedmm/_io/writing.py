"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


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
    """Yield a new file, which replaces the one at `path` when the block ends without an error."""
    target = Path(os.path.realpath(path))
    partial = _beside(target)
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            partial.replace(target)
        except PermissionError as error:  # on Windows, while another program has it open
            rescued = partial.rename(target.with_stem(f"{target.stem}-{secrets.token_hex(4)}"))
            raise PermissionError(
                f"{path} cannot be replaced: {error.strerror}; the new file is {rescued}"
            ) from error
    finally:
        partial.unlink(missing_ok=True)
