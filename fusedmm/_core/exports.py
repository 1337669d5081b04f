"""Public names that belong to their package, wherever they are defined."""

import sys
from collections.abc import Iterable


def set_public_module(package: str, names: Iterable[str]) -> None:
    """Make `package` the ``__module__`` of its functions and classes of these names.

    A pickle refers to them by that path, so their private modules are then free to move.
    """
    for name in names:
        getattr(sys.modules[package], name).__module__ = package
