"""A kernel that an agent wrote for a GPU. Its layout is built on the host, and copied over."""

from typing import Any

import numpy as np

from fusedmm._backends.cpu.written import Converted

from .device import cupy, launch, wait
from .matrices import without_zeros
from .sources import BLOCK


class Uploaded:
    def __init__(self, converted: Converted) -> None:
        self.source, self.tasks = f"#define HOST_PART 0\n{converted.source}", converted.tasks
        self.arrays = [cupy.asarray(array) for array in converted.arrays]
        self.state, self.shared_bytes = cupy.asarray(converted.state), converted.shared_bytes
        wait()

    def run(self, X: Any, Y: Any, out: Any, shared: Any) -> None:
        operands = *self.arrays, *[None] * (7 - len(self.arrays)), self.state, X, Y, out, shared
        for phase, blocks in enumerate(self.tasks):
            if blocks:
                launch(self.source, "fm_launch", (blocks,), BLOCK, (*operands, np.int32(phase)))

    def fill(self, X: Any, Y: Any, out: Any) -> None:
        x, y = (a if a.flags.c_contiguous and a.data.ptr % 16 == 0 else a.copy() for a in (X, Y))
        self.run(x, y, out, cupy.empty(self.shared_bytes, np.uint8))

    def product(self, values: Any) -> tuple[Any, Any, Any]:
        """The result's values, indptr and indices, without zeros."""
        indptr, indices = self.arrays[-2:]
        sums = cupy.empty(len(indices), values.dtype)
        self.fill(values, values, sums)
        return without_zeros(sums, indptr, indices)
