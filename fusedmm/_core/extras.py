"""Optional dependencies."""

import importlib
import sys
from types import ModuleType

from .forks import between_forks


def cuda_extra() -> str:
    """Return the extra that fits PyTorch's CUDA, or the newest if PyTorch tells none."""
    version = getattr(sys.modules.get("torch.version"), "cuda", None) or ""
    return "cuda12" if version.startswith("12.") else "cuda13"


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
