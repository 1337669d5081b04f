"""A GPU's prepared executable, which repeats the allocations and launches of a call on a plan.

Tracing and checking take several times as long as a small kernel.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedmm._core import devices

from .device import as_pytorch, cupy
from .tape import Step, Tape

_DATA = ("in", "out", "residual", "partials", "fault")  # the other parameters describe the matrix


class _Step(NamedTuple):
    function: Callable[..., object]
    arguments: list[Any]  # for a step that is no launch, its arrays' shapes
    slots: list[tuple[int, int]]  # an argument's place, and its array's among the call's
    is_launch: bool


def _signature_of(operands: Sequence[Any]) -> Hashable:
    """Return all that the launches depend on, or None unless each operand is a plain GPU array."""
    parts: list[Hashable] = []
    pointers = []
    for place, array in enumerate(operands):
        if array is None:
            continue
        if type(array) is cupy.ndarray:
            pointer = array.data.ptr
            parts += array.strides, array.device.id
        elif _is_plain_tensor(array) and (pointer := array.data_ptr()):
            parts += array.stride(), array.device, array.requires_grad
        else:
            return None
        pointers.append(pointer)
        parts += place, array.shape, array.dtype, pointer % 16, pointers.index(pointer)
    return cupy.cuda.runtime.getDevice(), *parts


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


@dataclasses.dataclass(frozen=True)
class Replay:
    """A call's steps, which know its arrays by their slots: the operands, then those it made."""

    makers: list[Callable[[], Any]]
    steps: list[_Step]
    results: int | list[int | None]  # the slot of the one result, or of each

    signature_of = staticmethod(_signature_of)  # for the table that holds this

    def __call__(self, operands: Sequence[Any]) -> Any:
        arrays = [operand for operand in operands if operand is not None]
        arrays += [make() for make in self.makers]
        if type(first := arrays[0]) is cupy.ndarray:
            _run(self.steps, arrays, arrays)
        else:
            with as_pytorch(first.device):
                _run(self.steps, arrays, [np.uint64(array.data_ptr()) for array in arrays])
        if isinstance(self.results, int):
            return arrays[self.results]
        return [None if slot is None else arrays[slot] for slot in self.results]


def replay_of(
    tape: Tape, operands: Sequence[Any], results: Any, constants: Sequence[Any]
) -> Replay | None:
    """Return the tape's replay, or None if a step used an array that the tape does not know.

    `results` is one array, or a list of arrays and Nones.
    """
    if _signature_of(operands) is None or not tape.steps:
        return None
    made = [array.owner for array in tape.made]
    arrays = [operand for operand in operands if operand is not None] + made
    # Two libraries' streams must wait for each other, and an empty array has no address.
    homes = {"cupy" if type(array) is cupy.ndarray else array.device for array in arrays}
    has_bits = "cupy" in homes and any(array.dtype.kind == "V" for array in tape.made)
    if len(homes) > 1 or has_bits or any(0 in array.shape for array in arrays):
        return None
    steps = [_with_slots(step, arrays, constants) for step in tape.steps]
    # A result that the call did not make is the caller's `out`, which may be an unread operand.
    slots = {id(array): slot for slot, array in enumerate(made, len(arrays) - len(made))}
    is_list = isinstance(results, list)
    returned = [array for array in results if array is not None] if is_list else [results]
    if None in steps or any(id(array) not in slots for array in returned):
        return None
    result_slots = [slots.get(id(array)) for array in results] if is_list else slots[id(results)]
    return Replay(list(map(_maker, made)), list(filter(None, steps)), result_slots)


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
