"""Tells operands on a GPU from others. It imports no GPU library."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from .aliases import DType

_MOST_TYPES = 256
_host_types: set[type] = set()  # that have been met; a small call has no time for more than this


class DeviceArray:
    """A CuPy array with the dtype that it stands for, and the caller's object if there is one."""

    __slots__ = ("array", "dtype", "ndim", "owner", "shape", "size")

    def __init__(self, array: Any, dtype: DType | None = None, owner: Any = None) -> None:
        self.array, self.dtype = array, array.dtype if dtype is None else dtype
        self.shape, self.ndim, self.size = array.shape, array.ndim, array.size
        self.owner = array if owner is None else owner

    def astype(self, dtype: DType) -> "DeviceArray":
        return DeviceArray(
            self.array.copy() if dtype == self.dtype else self.array.astype(dtype), dtype
        )

    def max(self, initial: int) -> int:
        return max(int(self.array.max()), initial) if self.size else initial


class Marked:
    """An operand of an edge function, in rows(), cols() or edges()."""

    given: Any


def is_gpu_tensor(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def library_of(operand: object) -> str | None:
    """Return "cupy" or "torch" for an object of that library, and None for any other."""
    return _library_of(type(operand))  # type: ignore[arg-type]


@functools.lru_cache(_MOST_TYPES)
def _library_of(kind: type) -> str | None:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if packages & {"cupy", "cupyx"}:
        return "cupy"
    return (
        "torch" if "torch" in packages and issubclass(kind, sys.modules["torch"].Tensor) else None
    )


def is_cupy_sparse(operand: object) -> bool:
    return library_of(operand) == "cupy" and hasattr(operand, "nnz")


def gpu_operands(operands: Sequence[Any]) -> list[Any]:
    """Return the operands that are on a GPU."""
    on_gpu: list[Any] = []
    if _host_types.issuperset(map(type, operands)):
        return on_gpu
    for operand in operands:
        array = operand.given if isinstance(operand, Marked) else operand
        library = library_of(array)
        if library == "cupy" or (library and is_gpu_tensor(array)):
            on_gpu.append(array)
        elif library is None and len(_host_types) < _MOST_TYPES:
            _host_types.add(type(array))
    return on_gpu
