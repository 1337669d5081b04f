"""Where the elements of a slice, transpose, reshape or broadcast lie. All counts are elements."""

import math
from typing import NamedTuple

import numpy as np

from fusedmm._core.aliases import Array

Shape = tuple[int, ...]


class View(NamedTuple):
    """A shape, strides and an offset, in elements. An axis of length 1 has stride 0."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def repeats(self) -> bool:
        return any(n > 1 and not stride for n, stride in zip(self.shape, self.strides, strict=True))

    def only(self, axes: "list[int] | Shape | range") -> "View":
        """Return these axes in this order, at the first place along the others."""
        shape = tuple(self.shape[axis] for axis in axes)
        return View(shape, tuple(self.strides[axis] for axis in axes), self.offset)


def strided(shape: Shape, strides: Shape, offset: int = 0) -> View:
    steps = tuple(stride if n > 1 else 0 for n, stride in zip(shape, strides, strict=True))
    return View(shape, steps, offset)


def contiguous(shape: Shape, step: int = 1) -> View:
    return strided(shape, tuple(step * math.prod(shape[k + 1 :]) for k in range(len(shape))))


def _runs(layout: View) -> list[tuple[int, int]]:
    """Return each axis's length and stride, innermost first, with those that follow on merged."""
    runs: list[tuple[int, int]] = []
    for length, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        elif length > 1:
            runs.append((length, stride))
    return runs


def compose(outer: View, inner: View) -> View | None:
    """Return one view for `outer` taken of a contiguous copy of `inner`, if there is one."""
    strides, offset, below = [0] * len(outer.shape), inner.offset, 1
    for length, stride in _runs(inner):
        first = outer.offset // below % length
        steps = [(outer.offset + step) // below % length - first for step in outer.strides]
        reaches = [step * (n - 1) for step, n in zip(steps, outer.shape, strict=True)]
        lowest = first + sum(reach for reach in reaches if reach < 0)
        highest = first + sum(reach for reach in reaches if reach > 0)
        if lowest < 0 or highest >= length:
            return None
        strides = [total + step * stride for total, step in zip(strides, steps, strict=True)]
        offset += first * stride
        below *= length
    return View(outer.shape, tuple(strides), offset)


def places_of(view: View) -> Array:
    """Return the place in the viewed array of each of a view's elements, in order."""
    steps = zip(np.indices(view.shape), view.strides, strict=True)
    return np.ravel(view.offset + sum(index * stride for index, stride in steps))
