"""Names for the types that the package passes around."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Limit: TypeAlias = Callable[[], int]  # the most threads; a function, as small calls never ask
Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Allocator: TypeAlias = Callable[[tuple[int, ...], DType], Array]  # such as np.empty
Sampled: TypeAlias = scipy.sparse.csr_array | scipy.sparse.csc_array | scipy.sparse.coo_array

# SciPy is retiring its matrix classes, so they count only where it still has them.
_CLASSES = vars(scipy.sparse)
FORMATS_BY_CLASS: dict[type, str] = {
    _CLASSES[name]: layout
    for layout in ("csr", "csc", "coo", "bsr", "dia")
    for name in (f"{layout}_array", f"{layout}_matrix")
    if name in _CLASSES
}
if TYPE_CHECKING:
    SciPySparse: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
else:
    SciPySparse = scipy.sparse.sparray | _CLASSES.get("spmatrix", scipy.sparse.sparray)
