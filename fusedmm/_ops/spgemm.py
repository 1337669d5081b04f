"""The product of two sparse matrices."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import FLOAT32, has_kernel, is_half, kernel_dtype
from fusedmm._core.stored import Stored, as_stored

from .operation import Job, Operation, Reader


@functools.cache
def _product_dtype(a: DType, b: DType, is_filtered: bool) -> DType:
    dtypes = [FLOAT32 if is_half(each) else each for each in (a, b)]
    dtype = np.result_type(*dtypes)
    return kernel_dtype(("A", "B"), 2, *dtypes) if has_kernel(dtype) or is_filtered else dtype


def _diagonals(matrix: Any) -> Stored | None:
    return as_stored(matrix) if getattr(matrix, "format", None) == "dia" else None


@dataclasses.dataclass
class SpGEMM(Operation):
    """Its operands are matrices. It is no edge function, so each back end has a kernel for it."""

    name, names, column_names, is_sparse = "spgemm", ("B", "mask", "exclude"), ("B",), True

    top_k: int | None
    sorts_indices: bool
    threshold: float | None = None
    shows_progress: bool = False

    def bind(self, reader: Reader, given: Any, operands: Sequence[Any]) -> Job:
        def read(each: Any, name: str) -> Any:
            return A if each is given else reader.matrix(each, name, is_checked=True)

        A: Any
        A, B = _diagonals(given), _diagonals(operands[0])
        if not (A and B and self.is_whole(*operands) and not self.shows_progress):
            A = reader.matrix(given, "A", is_checked=True)
            B = read(operands[0], "B")
        if B.shape[0] != A.shape[1]:
            raise ValueError(
                f"B has shape {B.shape}; expected ({A.shape[1]}, n), as A is {A.shape}"
            )
        shape, matrices = (A.shape[0], B.shape[1]), [B]
        for name, each in zip(self.names[1:], operands[1:], strict=True):
            M = None if each is None else read(each, name)
            if M is not None and M.shape != shape:
                raise ValueError(f"{name} has shape {M.shape}; expected {shape}, the product's")
            matrices.append(M)
        dtype = _product_dtype(A.data.dtype, B.data.dtype, not self.is_whole(*matrices))
        return Job(self, A, matrices, dtype, shape, (given, operands[0]))

    def is_whole(self, B: Any, mask: Any, exclude: Any) -> bool:
        return mask is None and exclude is None and self.top_k is None and self.threshold is None

    def threshold_in(self, dtype: DType) -> float | None:
        """Rounded as NumPy rounds it to compare, so that every value kept is above it there too."""
        if self.threshold is None or math.isinf(self.threshold):
            return self.threshold
        highest = float(np.finfo(dtype).max)
        if self.threshold < -highest:
            return -math.inf
        return float(dtype.type(min(self.threshold, highest)))
