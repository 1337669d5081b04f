"""Runs a candidate on memory that shows its faults. Buffers stay put, and their contents change."""

import ctypes
import math
import mmap
from typing import Any, Literal

import numpy as np

from fusedmm._backends.cpu.written import Converted
from fusedmm._core.aliases import Array, DType
from fusedmm._planning.features import CACHE_LINE

Place = Literal["end", "start", "misaligned"]

POISON = 0xFF  # NaN as a real, and -1 as an index
_GUARD_BYTES = 2**20
_BYTES = np.dtype(np.uint8)
_libc = ctypes.CDLL(None, use_errno=True)


class Guarded:
    """An array between pages that fault, as close to one of them as its alignment allows."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, alignment: int, place: Place) -> None:
        size = math.prod(shape) * dtype.itemsize
        self._room = ((size + alignment) // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        pages = mmap.mmap(-1, self._room + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE)
        whole = np.frombuffer(pages, _BYTES)
        self._inside = whole[_GUARD_BYTES:-_GUARD_BYTES]
        last = (self._room - size) // alignment * alignment
        self._start = {"end": last, "start": 0, "misaligned": alignment}[place]
        self.array = self._inside[self._start : self._start + size].view(dtype).reshape(shape)
        _protect(whole, 0)
        self.fill(None)

    def fill(self, contents: Array | None) -> None:
        """Store the contents and make them read-only, or poison the array if they are None."""
        _protect(self._inside, mmap.PROT_READ | mmap.PROT_WRITE)
        self._inside.fill(POISON)
        if contents is not None:
            self.array[...] = contents
            self.seal()

    def seal(self) -> None:
        _protect(self._inside, mmap.PROT_READ)

    def check_margins(self, name: str) -> None:
        end = self._start + self.array.nbytes
        _check_margins(self._inside[: self._start], self._inside[end:], name)


def _protect(pages: Array, protection: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), protection):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def _check_margins(before: Array, after: Array, name: str) -> None:
    if (before != POISON).any() or (after != POISON).any():
        raise ValueError(f"it wrote outside {name}")


class GuardedKernel:
    """A candidate after one conversion, with all its buffers between guard pages."""

    def __init__(self, source: str, arrays: list[Array], place: Place) -> None:
        self.place, self.buffers = place, dict[str, Guarded]()
        inputs = [self._input(f"A's array {k}", array) for k, array in enumerate(arrays)]
        self.converted = Converted(source, inputs, lambda *form: self._output("state", *form))
        self.buffers["state"].check_margins("state")
        self.buffers["state"].seal()

    def _input(self, name: str, contents: Array) -> Array:
        if name not in self.buffers:
            self.buffers[name] = Guarded(
                contents.shape, contents.dtype, contents.itemsize, self.place
            )
        self.buffers[name].fill(contents)
        return self.buffers[name].array

    def _output(self, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
        if name not in self.buffers or self.buffers[name].array.shape != shape:
            self.buffers[name] = Guarded(shape, dtype, CACHE_LINE, self.place)
        self.buffers[name].fill(None)
        return self.buffers[name].array

    def run(self, X: Array, Y: Array, shape: tuple[int, ...], threads: int) -> Array:
        """Run the kernel, check that it wrote only inside its outputs, and return the result."""
        kernel, out = self.converted, self._output("Z", shape, Y.dtype)
        size = kernel.shared_bytes + threads * kernel.scratch_bytes
        memory = self._output("shared or scratch", (size,), _BYTES)
        kernel.run(self._input("X", X), self._input("Y", Y), out, lambda: threads, memory)
        for name in ("Z", "shared or scratch"):
            self.buffers[name].check_margins(name)
        return out.copy()


class GpuGuardedKernel(GuardedKernel):
    """A candidate on a GPU, where poisoned margins take the place of guard pages."""

    def __init__(self, source: str, arrays: list[Array], place: Place) -> None:
        from fusedmm._backends.cuda import device, written

        super().__init__(source, arrays, place)
        self.uploaded, self.cupy = written.Uploaded(self.converted), device.cupy
        self.on_device: dict[str, Any] = {}

    def _padded(self, name: str, contents: Array) -> tuple[Array, Any]:
        margin = np.full(_GUARD_BYTES, POISON, _BYTES)
        padded = np.concatenate([margin, contents.reshape(-1).view(_BYTES), margin])
        fresh = self.cupy.asarray(padded)
        whole = self.on_device.setdefault(name, fresh)
        whole[...] = fresh
        return padded, whole[_GUARD_BYTES:-_GUARD_BYTES].view(contents.dtype)

    def run(self, X: Array, Y: Array, shape: tuple[int, ...], threads: int) -> Array:
        shared = np.full(self.uploaded.shared_bytes, POISON, _BYTES)
        arrays = {"X": X, "Y": Y, "Z": np.full(shape, np.nan, Y.dtype), "shared": shared}
        placed = {name: self._padded(name, contents) for name, contents in arrays.items()}
        self.uploaded.run(*(inside for _, inside in placed.values()))
        for name, (before, _) in placed.items():
            after = self.on_device[name].get()
            _check_margins(after[:_GUARD_BYTES], after[-_GUARD_BYTES:], name)
            if name in ("X", "Y") and not np.array_equal(before, after):
                raise ValueError(f"it wrote to {name}")
        result: Array = placed["Z"][1].get().reshape(shape)
        return result
