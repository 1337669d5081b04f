"""A SciPy matrix that stays in its own format, for a product that needs no conversion to CSR."""

import dataclasses
from typing import Any

import scipy.sparse

from fusedmm._kernels import driver

from .aliases import Array
from .dtypes import is_summable
from .sparse import arrays_of

# The kernels know these by number: see product.pxd.
STORAGES = {name: k for k, name in enumerate(("csr", "csc", "coo", "bsr", "dia"))}


@dataclasses.dataclass(slots=True, eq=False)
class Stored:
    """This has the attributes of a `Sparse` that the checks of a product's operands read."""

    shape: tuple[int, int]
    nnz: int  # with the padding of blocks and diagonals
    data: Array
    source: Any

    def callers_arrays(self) -> list[Array]:
        return arrays_of(self.source)


def as_stored(A: Any) -> Stored | None:
    """Wrap a CSC, COO, BSR or DIA matrix whose arrays the kernels can read, or return None."""
    storage = STORAGES.get(getattr(A, "format", "")) if scipy.sparse.issparse(A) else None
    if storage and driver.is_readable(A, storage) and is_summable(A.data.dtype):
        return Stored(A.shape, A.data.size, A.data, A)
    return None
