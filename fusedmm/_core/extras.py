"""Optional dependencies."""

import importlib
from types import ModuleType

from .forks import between_forks


def require(module: str, feature: str, extra: str) -> ModuleType:
    """Import an optional module, or raise an error that names the extra to install."""
    try:
        with between_forks():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name}, which is not installed: pip install 'fusedmm[{extra}]'",
            name=error.name,
        ) from error
