"""The instruction set and the element type that stages are generated for."""

from typing import NamedTuple

from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import real_dtype

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
# Bytes in a vector, vector registers, and the flags that _kernels/meson.build uses.
_INSTRUCTION_SETS = {
    "baseline": (16, 16, ()),
    "avx2": (32, 16, _AVX2),
    "avx512": (64, 32, (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")),
}
JAMMED_EDGES = 6  # in a matrix product's register tile


class Target(NamedTuple):
    instruction_set: str
    element: DType

    @property
    def vector_bytes(self) -> int:
        return _INSTRUCTION_SETS[self.instruction_set][0]

    @property
    def lanes(self) -> int:
        return self.vector_bytes // real_dtype(self.element).itemsize

    @property
    def panel_vectors(self) -> int:
        """The width of a matrix product's register tile."""
        return _INSTRUCTION_SETS[self.instruction_set][1] // 8

    @property
    def flags(self) -> tuple[str, ...]:
        return _INSTRUCTION_SETS[self.instruction_set][2]

    def vectors_in(self, reals: int) -> int:
        return -(-reals // self.lanes)

    def even_tile(self, reals: int, most_vectors: int) -> int:
        """Return the width that cuts these reals into the fewest tiles, of about equal size."""
        vectors = self.vectors_in(reals)
        tiles = -(-vectors // most_vectors)
        return -(-vectors // tiles) * self.lanes
