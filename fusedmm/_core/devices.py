"""Tells operands on a GPU from others, and sends their calls there. It imports no GPU library."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from .aliases import DType

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MOST_TYPES = 256
_host_types: set[type] = set()  # that have been met; a small call has no time for more than this


class DeviceArray:
    """A CuPy array with the dtype that it stands for, and the caller's object if there is one."""

    __slots__ = ("array", "dtype", "ndim", "owner", "shape", "size")

    def __init__(self, array: Any, dtype: DType | None = None, owner: Any = None) -> None:
        self.array, self.dtype = array, array.dtype if dtype is None else dtype
        self.shape, self.ndim, self.size = array.shape, array.ndim, array.size
        self.owner = array if owner is None else owner


class Marked:
    """An operand of an edge function, in rows(), cols() or edges()."""

    given: Any


def is_gpu_tensor(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def library_of(given: object) -> str | None:
    return _library_of(type(given))  # type: ignore[arg-type]


@functools.lru_cache(_MOST_TYPES)
def _library_of(kind: type) -> str | None:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if packages & {"cupy", "cupyx"}:
        return "cupy"
    return (
        "torch" if "torch" in packages and issubclass(kind, sys.modules["torch"].Tensor) else None
    )


def is_cupy_sparse(given: object) -> bool:
    return library_of(given) == "cupy" and hasattr(given, "nnz")


def gpu_operands(operands: Iterable[Any]) -> list[Any]:
    found = []
    for operand in operands:
        given = operand.given if isinstance(operand, Marked) else operand
        library = library_of(given)
        if library == "cupy" or (library and is_gpu_tensor(given)):
            found.append(given)
        elif library is None and len(_host_types) < _MOST_TYPES:
            _host_types.add(type(given))
    return found


def also_on_gpu(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """If any operand is on a GPU, call the namesake in _cuda/functions.py."""

    @functools.wraps(function)
    def dispatch(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        operands = (*args, *kwargs.values()) if kwargs else args
        for operand in operands:
            if type(operand) not in _host_types:
                break
        else:
            return function(*args, **kwargs)
        if found := gpu_operands(operands):
            functions = importlib.import_module("fusedmm._backends.cuda.functions")
            result: _Result = functions.call(function.__name__, found, args, kwargs)
            return result
        return function(*args, **kwargs)

    return dispatch
