"""Errors for requests that do not fit in memory, which name the arguments that set their size."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from . import system

SURELY_FITS = 2**26  # bytes; asking the system takes longer than a small call

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class TooLargeError(MemoryError):
    """A `MemoryError` that says which argument was too large."""


def _described(arguments: Mapping[str, object]) -> str:
    """Describe counts by their value, and arrays by their shape.

    An array may be given as its shape.
    """
    parts = []
    for name, value in arguments.items():
        shape = getattr(value, "shape", value)
        if isinstance(shape, tuple) and shape:
            parts.append(f"{name} of shape {tuple(shape)}")
        elif hasattr(value, "__index__") and value:
            parts.append(f"{name}={value}")
    return " and ".join(parts)


def check_fits(size: int, arguments: Mapping[str, object]) -> None:
    """Refuse work that needs at least `size` bytes, before the system ends the process over it."""
    if size > SURELY_FITS and size > (memory := system.memory_bytes()):
        raise TooLargeError(
            f"there is too little memory for {_described(arguments)}: that takes at least "
            f"{size / 1e9:,.1f} GB, and this process may use {memory / 1e9:,.1f} GB"
        )


def blame(error: MemoryError, arguments: Mapping[str, object]) -> None:
    """Raise an error that names the arguments, if this one is Python's or NumPy's own."""
    # NumPy's class takes this name. CuPy's has its own, by which callers catch it.
    if type(error).__name__ == "MemoryError":
        reason = str(error) or "an allocation failed"
        raise TooLargeError(
            f"there is too little memory for {_described(arguments)}: {reason}"
        ) from error


def sized_by(
    *names: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Decorate a long function, so that an allocation that fails in it names these arguments."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function, assigned=(*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"))
        def blaming(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            try:
                return function(*args, **kwargs)
            except MemoryError as error:
                bound = inspect.signature(function).bind(*args, **kwargs)
                bound.apply_defaults()
                blame(error, {name: bound.arguments[name] for name in names})
                raise

        return blaming

    return decorate
