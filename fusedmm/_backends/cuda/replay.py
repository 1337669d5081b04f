"""Repeats the steps of an earlier call on a plan, for operands that are laid out alike.

Tracing and checking take several times as long as a small kernel.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedmm._core import devices

from .device import cupy, torchs_stream
from .tape import Step, Tape

_MOST_CALLS = 64
_DATA = ("in", "out", "notes", "partials", "fault")  # the other parameters describe the matrix


class _Step(NamedTuple):
    function: Callable[..., object]
    arguments: list[Any]  # for a step that is no launch, its arrays' shapes
    slots: list[tuple[int, int]]  # an argument's place, and its array's among the call's
    is_launch: bool


class _Call(NamedTuple):
    makers: list[Callable[[], Any]]  # of the arrays that follow the operands
    steps: list[_Step]
    results: list[int | None]


def _layout(key: Hashable, operands: Sequence[Any], arrays: list[Any]) -> Hashable:
    """Put those that are there into `arrays`. None unless each is a plain array or tensor."""
    found: list[Hashable] = [key, cupy.cuda.runtime.getDevice()]
    pointers = []
    for place, array in enumerate(operands):
        if array is None:
            continue
        if type(array) is cupy.ndarray:
            pointer = array.data.ptr
            found += array.strides, array.device.id
        elif _is_plain_tensor(array) and (pointer := array.data_ptr()):
            found += array.stride(), array.device, array.requires_grad
        else:
            return None
        arrays.append(array)
        pointers.append(pointer)
        found += place, array.shape, array.dtype, pointer % 16, pointers.index(pointer)
    return tuple(found)


def _is_plain_tensor(given: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(given) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return devices.is_gpu_tensor(given) and given.layout is torch.strided and not given.is_neg()


def _pointer(array: Any) -> int:
    return int(array.data.ptr if type(array) is cupy.ndarray else array.data_ptr())


def _maker(like: Any) -> Callable[[], Any]:
    if type(like) is cupy.ndarray:
        return functools.partial(cupy.empty, like.shape, like.dtype)
    empty = sys.modules["torch"].empty
    return functools.partial(empty, tuple(like.shape), dtype=like.dtype, device=like.device)


def _run(steps: list[_Step], arrays: list[Any], passed: list[Any]) -> None:
    for function, arguments, slots, is_launch in steps:
        given = arguments.copy()
        if is_launch:
            for place, slot in slots:
                given[place] = passed[slot]
            function(tuple(given))
        else:
            function(*(_view(arrays[slot]).reshape(given[place]) for place, slot in slots))


def _view(array: Any) -> Any:
    return array if type(array) is cupy.ndarray else cupy.from_dlpack(array.detach())


class Replays:
    def __init__(self) -> None:
        self._calls: dict[Hashable, _Call] = {}

    def __call__(self, key: Hashable, operands: Sequence[Any]) -> list[Any] | None:
        """The results; or None if no such call has been noted."""
        arrays: list[Any] = []
        if (call := self._calls.get(_layout(key, operands, arrays))) is None:
            return None
        arrays += [make() for make in call.makers]
        if type(first := arrays[0]) is cupy.ndarray:
            _run(call.steps, arrays, arrays)
        else:
            with torchs_stream(first.device.index or 0):
                _run(call.steps, arrays, [np.uint64(each.data_ptr()) for each in arrays])
        return [None if slot is None else arrays[slot] for slot in call.results]

    def note(
        self, key: Hashable, operands: Sequence[Any], tape: Tape, results: Sequence[Any],
        constants: Sequence[Any],
    ) -> None:  # fmt: skip
        """Nothing is noted if a step used an array that the call made in another way."""
        arrays: list[Any] = []
        layout, made = _layout(key, operands, arrays), [each.owner for each in tape.made]
        arrays += made
        if not (layout and tape.steps) or len(self._calls) >= _MOST_CALLS:
            return
        # Two libraries' streams must wait for each other, and an empty array has no address.
        homes = {"cupy" if type(each) is cupy.ndarray else each.device for each in arrays}
        has_bits = "cupy" in homes and any(each.dtype.kind == "V" for each in tape.made)
        if len(homes) > 1 or has_bits or any(0 in each.shape for each in arrays):
            return
        steps = [_with_slots(step, arrays, constants) for step in tape.steps]
        slots = {id(each): slot for slot, each in enumerate(arrays)} | {id(None): None}
        if None not in steps and all(id(each) in slots for each in results):
            found = [slots[id(each)] for each in results]
            self._calls[layout] = _Call(list(map(_maker, made)), list(filter(None, steps)), found)


def _with_slots(step: Step, arrays: list[Any], constants: Sequence[Any]) -> _Step | None:
    pointers, arguments, slots = list(map(_pointer, arrays)), list(step.arguments.values()), []
    for place, (name, array) in enumerate(step.arguments.items()):
        if name.rstrip("0123456789") not in _DATA or type(array) is not cupy.ndarray:
            continue
        if step.is_launch and any(array is each for each in constants):
            continue
        if array.data.ptr not in pointers:
            return None
        slot = pointers.index(array.data.ptr)
        if not (step.is_launch or _is_all_of(array, arrays[slot])):
            return None
        slots.append((place, slot))
        arguments[place] = array.shape
    return _Step(step.function, arguments, slots, step.is_launch)


def _is_all_of(part: Any, array: Any) -> bool:
    whole = _view(array)
    is_plain = part.flags.c_contiguous and whole.flags.c_contiguous
    return bool(is_plain and (part.size, part.dtype) == (whole.size, whole.dtype))
