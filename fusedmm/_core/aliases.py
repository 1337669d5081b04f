"""Names for the types that the package passes around."""

from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
SciPySparse: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
Sampled: TypeAlias = scipy.sparse.csr_array | scipy.sparse.csc_array | scipy.sparse.coo_array
