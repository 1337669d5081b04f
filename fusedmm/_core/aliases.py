"""Names for the types that the package passes around."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Limit: TypeAlias = Callable[[], int]  # the most threads; a function, as small calls never ask
Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Allocator: TypeAlias = Callable[[tuple[int, ...], DType], Array]  # such as np.empty
SciPySparse: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
Sampled: TypeAlias = scipy.sparse.csr_array | scipy.sparse.csc_array | scipy.sparse.coo_array
