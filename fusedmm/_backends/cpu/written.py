"""Kernels that an agent wrote for one structure, as a tuned plan runs them."""

import ctypes
import logging
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse

from fusedmm import _kernels
from fusedmm._core import system
from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.sparse import Sparse, trusted_csr
from fusedmm._planning.features import CACHE_LINE
from fusedmm._planning.outcomes import Problem

from .codegen import compiler
from .codegen.target import Target

_FLAGS = (
    *("-O3", "-ffp-contract=fast", "-DHOST_PART=1", "-Werror=implicit-function-declaration"),
    *("-nostartfiles", "-Wl,--no-undefined,-Bsymbolic"),
    *("-T", str(Path(__file__).with_name("no_globals.ld"))),
)
_BYTES = np.dtype(np.uint8)
MOST_SCRATCH_BYTES = 2**26
MOST_TASKS = 2**31 - 1

Allocate = Callable[[tuple[int, ...], DType], Array]


def aligned(shape: tuple[int, ...], dtype: DType, offset: int = 0) -> Array:
    """It starts `offset` bytes into a cache line."""
    size = math.prod(shape) * dtype.itemsize
    room = _kernels.driver.empty((size + CACHE_LINE,), _BYTES)
    return np.ndarray(shape, dtype, room, (offset - room.ctypes.data) % CACHE_LINE)


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def product_pattern(A: Sparse, B: Sparse) -> scipy.sparse.csr_array:
    """Every position that the product reaches, with sorted columns."""
    a, b = (M.csr_like(np.ones(M.nnz, bool), M.indices) for M in (A, B))
    pattern: scipy.sparse.csr_array = a @ b
    pattern.sort_indices()
    return pattern


def matrix_arrays(A: Sparse, B: Sparse | None, problem: Problem) -> list[Array]:
    """The members of fm_matrix, as far as the problem has them."""
    values = A.data_by_row() if problem.is_weighted else np.ones(A.nnz)
    places = [A.indptr, A.indices]
    if B is not None:
        C = product_pattern(A, B)
        places += [B.indptr, B.indices, C.indptr, C.indices]
    narrow = [
        np.array(each, np.int32) if B else np.ascontiguousarray(each, np.int32) for each in places
    ]
    return [np.ascontiguousarray(values, problem.dtype), *narrow]


def most_bytes(arrays: list[Array]) -> int:
    """That a layout may take."""
    return 8 * sum(array.nbytes for array in arrays) + 2**24


def library_of(source: str, dtype: DType) -> ctypes.CDLL:
    if not system.IS_LINUX:  # the linker script that forbids its globals is for ELF
        raise compiler.CompilerError("a kernel that a model wrote needs Linux")
    flags = Target(_kernels.instruction_set, dtype).flags
    return compiler.load(source, (*_FLAGS, *flags))


class Converted:
    """A written kernel, compiled, with its layout built."""

    def __init__(self, source: str, arrays: list[Array], allocate: Allocate = aligned) -> None:
        self.source, self.arrays = source, arrays
        library = library_of(source, arrays[0].dtype)
        self._layout = (ctypes.c_void_p * 8)(*(array.ctypes.data for array in arrays))
        library.state_bytes.restype = ctypes.c_int64
        size = library.state_bytes(self._layout)
        _check_within(size, most_bytes(arrays), "state_bytes")
        self.state, needs = allocate((size,), _BYTES), (ctypes.c_int64 * 6)()
        self._layout[7] = self.state.ctypes.data
        library.convert(self._layout, ctypes.c_void_p(self.state.ctypes.data), needs)
        self.tasks = tuple(needs[:3])
        for count in self.tasks:
            _check_within(count, MOST_TASKS, "a phase's count of tasks")
        _check_within(needs[3], MOST_SCRATCH_BYTES, "scratch_bytes")
        _check_within(needs[4], 2**48, "shared_bytes")
        self.scratch_bytes, self.shared_bytes = map(_whole_lines, needs[3:5])
        self._starts_threads = bool(needs[5])  # which a source with a shorter fm_needs leaves 0
        self._entry = ctypes.cast(library.fm_enter, ctypes.c_void_p).value or 0
        self._address = ctypes.addressof(self._layout)

    def run(
        self, X: Array, Y: Array, out: Array, limit: Limit, memory: Array | None = None
    ) -> None:
        _kernels.driver.run_written(
            self._entry,
            self._address,
            self.tasks,
            X,
            Y,
            out,
            self.shared_bytes,
            self.scratch_bytes,
            self._starts_threads,
            limit,
            memory,
        )

    def fill(self, X: Array, Y: Array, out: Array, limit: Limit) -> None:
        is_plain = out.flags.c_contiguous and _kernels.driver.starts_a_line(out)
        target, y = out if is_plain else aligned(out.shape, out.dtype), np.ascontiguousarray(Y)
        self.run(y if X is Y else np.ascontiguousarray(X), y, target, limit)
        if target is not out:
            out[...] = target

    def product(self, B: Sparse, limit: Limit) -> scipy.sparse.csr_array:
        (indptr, indices), dtype = self.arrays[-2:], self.arrays[0].dtype
        values, b = (
            aligned(indices.shape, dtype),
            np.require(B.data_by_row(limit), dtype, ["C", "A"]),
        )
        self.fill(b, b, values, limit)
        C = trusted_csr(values, indices.copy(), indptr.copy(), (len(indptr) - 1, B.shape[1]))
        if not values.all():
            C.eliminate_zeros()
        return C


def _check_within(number: int, most: int, name: str) -> None:
    if not 0 <= number <= most:
        raise ValueError(f"{name} is {number}; expected 0 to {most}")


def converted(source: str, problem: Problem, A: Sparse, B: Sparse | None) -> Converted | None:
    try:
        return Converted(source, matrix_arrays(A, B, problem))
    except compiler.CompilerError as error:  # the plan may have come from another machine
        logging.getLogger("fusedmm").warning("The built-in kernel runs instead: %s", error)
        return None
