"""Notices a write to a tensor before it happens, so that deferred values can be computed first.

Version counters would be too late, and they miss ``.data``, NumPy and a batch norm's statistics.
So every call of a PyTorch function is looked at. It counts as a write to all its tensors, unless it
is one of PyTorch's public functions, whose names say what they change.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .deferred import mapped

_OPERATORS = "add sub mul truediv div floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNMENTS = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())}
# After one of these, the memory can be written where PyTorch does not see it.
_EXPOSING = {"numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage"}
# These change their later arguments under some option, though their names do not say so.
_UPDATING = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu_with_noise")
_NONE = slice(0, 0)
_BUILT_IN = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
)


class Watcher(Protocol):
    def before_write(self, tensor: Tensor) -> None: ...
    def after_write(self) -> None: ...


class _Thread(threading.local):
    watchers: tuple[Watcher, ...] = ()
    is_watching = False


_thread = _Thread()


def name_of(function: Any) -> str:
    """Return the name of a function, or of the attribute that it reads."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


@functools.lru_cache(maxsize=4096)
def _written_arguments(function: Any) -> slice | None:
    """Return the positional arguments that the function may write, or None for any argument."""
    name, module = name_of(function), getattr(function, "__module__", None) or ""
    is_python = isinstance(function, types.FunctionType) and module.split(".")[0] == "torch"
    is_private = name.startswith("_") and not name.endswith("__")
    if is_private or not (is_python or isinstance(function, _BUILT_IN)):
        return None
    if name in _ASSIGNMENTS or name in _EXPOSING or (name[-1:] == "_" and name[-2:] != "__"):
        # Functions such as those of nn.init are passed their tensor by name.
        return None if is_python and module != Tensor.split.__module__ else slice(0, 1)
    return slice(1, None) if any(part in name for part in _UPDATING) else _NONE


def written_by(
    function: Any, arguments: Any, options: dict[str, Any], kind: type = Tensor
) -> list[Any]:
    """Return the arguments of that kind that a call may change, or lay open to changes."""
    places = _written_arguments(function)
    if places is _NONE and not options:
        return []
    if places is None:
        candidates = [arguments, options]
    elif places.start:
        is_idle = not options.get("training", True) or options.get("max_norm", True) is None
        candidates = [] if is_idle else [arguments[places], options]
    else:
        is_in_place = places.stop or options.get("inplace")
        first = [arguments[:1], options.get("input")] if is_in_place else []
        candidates = [first, options.get("out")]
    written: list[Any] = []
    mapped(written.append, kind, candidates)
    return written


def is_exposed(tensor: Tensor) -> bool:
    """Return whether NumPy or another library may share the tensor's memory."""
    return not tensor.untyped_storage().resizable()


def call_watched(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Make a call, and tell this thread's watchers of the tensors that it may write."""
    watchers = _thread.watchers
    if not watchers or not (written := written_by(function, arguments, options)):
        return function(*arguments, **options)
    for watcher in watchers:
        for tensor in written:
            watcher.before_write(tensor)
    result = function(*arguments, **options)
    for watcher in watchers:
        watcher.after_write()
    return result


def add_watcher(watcher: Watcher) -> None:
    """Tell the watcher of writes, until the innermost `watching` ends."""
    _thread.watchers += (watcher,)


class _EveryCall(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        # The writes of compiled code are left to the version counters.
        if torch.compiler.is_compiling() or (not options and _written_arguments(function) is _NONE):
            return function(*arguments, **(options or {}))
        return call_watched(function, arguments, options or {})


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Look at every call of a PyTorch function on this thread."""
    outer = _thread.watchers, _thread.is_watching
    _thread.is_watching = True
    try:
        # PyTorch lifts one mode while it runs, and a second would see our own reads as writes.
        with contextlib.nullcontext() if outer[1] else _EveryCall():
            yield
    finally:
        _thread.watchers, _thread.is_watching = outer
