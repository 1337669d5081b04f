"""The edges of a plan, which every plan on the same edges shares."""

import copy
import weakref
from typing import Any, Final, NamedTuple

from fusedmm._core.aliases import Array, Limit
from fusedmm._core.dtypes import INT32, INT64
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import default_threads
from fusedmm._kernels import copied

from . import formats
from .features import Features
from .formats import Part
from .strategies import Strategy, Work


class Format(NamedTuple):
    strategy: Strategy
    parts: list[Part]


def frozen(array: Array) -> Array:
    """Return a view of an array that we own, whose writeable flag cannot be set again."""
    owner = array if array.base is None else array.copy()
    owner.flags.writeable = False
    return owner.view()


def _rises(ids: Array) -> bool:
    return all((some[1:] > some[:-1]).all() for some in (ids[:1024], ids))  # nearly all fail early


class Structure:
    """A structure never changes. What follows from it is built on first use, and kept.

    Threads that race to build the same thing get equal results, so nothing is locked.
    """

    def __init__(self, A: Sparse, is_ours: bool = False) -> None:
        """Take the edges of a checked matrix, and copy them unless the arrays are ours."""
        dtype = INT32 if max(A.nnz, *A.shape) < 2**31 else INT64

        def snapshot(indices: Array) -> Array:
            is_ready = is_ours and indices.dtype == dtype
            return frozen(indices if is_ready else copied(indices, dtype, default_threads))

        self.shape: Final = A.shape
        self.indptr: Final = snapshot(A.indptr)
        self.indices: Final = snapshot(A.indices)
        self.edge_ids: Final = (
            None if A.edge_ids is None or _rises(A.edge_ids) else snapshot(A.edge_ids)
        )
        self.features: Final = Features(A.shape, self.indptr, self.indices)
        # What the CPU knows of its product with each other structure, for as long as that lives.
        self.products: Final = weakref.WeakKeyDictionary[Structure, Any]()
        self.coordinates: Final[dict[None, tuple[Array, Array]]] = {}  # once sddmm has needed them
        self._parts: dict[object, list[Part]] = {}
        self._transposes: list[Structure] = []  # one or none; a list, so that copies share it

    def transposed(self) -> "Structure":
        """Return the transpose's structure, which has the same edge order."""
        if not self._transposes:
            edges = self.indptr, self.indices, self.indices, self.edge_ids  # any data will do
            flipped = Sparse(self.shape, len(self.indices), *edges).transposed()
            self._transposes.append(Structure(flipped, is_ours=True))
        return self._transposes[0]

    def apart(self) -> "Structure":
        """Return a copy with no formats, so that those it builds go when it does."""
        other = copy.copy(self)
        other._parts = {}
        return other

    def share_formats(self, other: "Structure") -> None:
        self._parts.update(other._parts)

    def sparse_format(self, strategy: Strategy, work: Work, limit: Limit) -> Format:
        key = formats.format_key(strategy, work.itemsize)
        if key not in self._parts:
            parts = formats.build(self.features, self.edge_ids, strategy, work.itemsize, limit)
            self._parts.setdefault(key, parts)
        return Format(strategy, self._parts[key])
