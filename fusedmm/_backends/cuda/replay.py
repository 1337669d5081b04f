"""Repeats the launches of an earlier call on a plan, for CuPy operands that are laid out alike.

Tracing and checking take several times as long as a small kernel.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .device import Launch, cupy

_MOST_CALLS = 64


class _Step(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    block: tuple[int]
    arguments: list[Any]
    slots: list[tuple[int, int]]  # an argument's place, and its array's among the call's


def _layout(key: Hashable, arrays: list[Any], given: Sequence[Any]) -> Hashable:
    """Put the operands that are there into `arrays`. None if one is no CuPy array."""
    found: list[Hashable] = [key, cupy.cuda.runtime.getDevice()]
    pointers = []
    for place, array in enumerate(given):
        if type(array) is cupy.ndarray:
            arrays.append(array)
            pointers.append(pointer := array.data.ptr)
            found += place, array.shape, array.strides, array.dtype, array.device.id
            found += pointer % 16, pointers.index(pointer)
        elif array is not None:
            return None
    return tuple(found)


class Replays:
    def __init__(self) -> None:
        self._calls: dict[Hashable, tuple[list[tuple[Any, Any]], list[_Step]]] = {}

    def __call__(self, key: Hashable, operands: Sequence[Any]) -> Any:
        """The result; or None if no such call has been noted."""
        arrays: list[Any] = []
        if (found := self._calls.get(_layout(key, arrays, operands))) is None:
            return None
        first_new = len(arrays)
        arrays += [cupy.empty(shape, dtype) for shape, dtype in found[0]]
        for kernel, grid, block, arguments, slots in found[1]:
            given = arguments.copy()
            for place, slot in slots:
                given[place] = arrays[slot]
            kernel(grid, block, tuple(given))
        return arrays[first_new]

    def note(
        self, key: Hashable, operands: Sequence[Any], result: Any, launches: list[Launch],
        own_values: Any,
    ) -> None:  # fmt: skip
        """Nothing is noted if a kernel read an array that the call made in another way."""
        arrays: list[Any] = []
        layout, first_new, steps = _layout(key, arrays, operands), len(arrays), []
        if not (layout and launches) or result.dtype.kind == "V" or len(self._calls) >= _MOST_CALLS:
            return
        arrays.append(result)
        pointers = [array.data.ptr for array in arrays]
        for kernel, grid, block, named in launches:
            arguments, slots = list(named.values()), []
            for place, (name, array) in enumerate(named.items()):
                is_data = name.rstrip("0123456789") in ("in", "out", "partials")
                if not is_data or type(array) is not cupy.ndarray or array is own_values:
                    continue
                if array.data.ptr not in pointers:
                    if name.startswith("in"):
                        return
                    arrays.append(array)
                    pointers.append(array.data.ptr)
                slots.append((place, pointers.index(array.data.ptr)))
                arguments[place] = None
            steps.append(_Step(kernel, grid, block, arguments, slots))
        self._calls[layout] = [(a.shape, a.dtype) for a in arrays[first_new:]], steps
