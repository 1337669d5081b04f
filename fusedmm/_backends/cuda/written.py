"""A kernel that an agent wrote for a GPU. Its layout is built on the host, and copied over."""

import itertools
from typing import Any

import numpy as np

from fusedmm._backends.cpu.written import Converted

from .device import cupy, launch, wait
from .matrices import without_zeros
from .sources import BLOCK

_MEMBERS = "values", "indptr", "indices", "b_indptr", "b_indices", "c_indptr", "c_indices"


class Uploaded:
    def __init__(self, converted: Converted) -> None:
        self.source, self.tasks = f"#define HOST_PART 0\n{converted.source}", converted.tasks
        self.arrays = [cupy.asarray(array) for array in converted.arrays]
        self.state, self.shared_bytes = cupy.asarray(converted.state), converted.shared_bytes
        wait()

    def run(self, X: Any, Y: Any, out: Any, shared: Any) -> None:
        matrix = dict(itertools.zip_longest(_MEMBERS, self.arrays))
        for phase, blocks in enumerate(self.tasks):
            if blocks:
                launch(
                    self.source,
                    "fm_launch",
                    (blocks,),
                    BLOCK,
                    state=self.state,
                    X=X,
                    Y=Y,
                    Z=out,
                    shared=shared,
                    phase=phase,
                    **matrix,
                )

    def fill(self, X: Any, Y: Any, out: Any) -> None:
        x, y = (a if a.flags.c_contiguous and a.data.ptr % 16 == 0 else a.copy() for a in (X, Y))
        self.run(x, y, out, cupy.empty(self.shared_bytes, np.uint8))

    def product(self, values: Any) -> tuple[Any, Any, Any]:
        """Multiply by B's values, and return the values, indptr and indices without zeros."""
        indptr, indices = self.arrays[-2:]
        sums = cupy.empty(len(indices), values.dtype)
        self.fill(values, values, sums)
        return without_zeros(sums, indptr, indices)
