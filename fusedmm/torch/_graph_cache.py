"""The graph cache: what has been derived from a graph, kept while the graph lives and is the same.

Each object that holds a graph, such as an ``edge_index`` or a SciPy matrix, has one `GraphCache`.
It holds the graph's plans, and what layers derive from it, such as its self-loops. Contents are
compared by fingerprint. Version counters would be cheaper, but they miss writes through NumPy or
``.data``, and tensors that were made in inference mode have none.
"""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusedmm._core.aliases import Array
from fusedmm._core.system import at_fork
from fusedmm._core.tensors import constant_array, index_tensors, stored_values
from fusedmm._kernels import driver
from fusedmm._planning.state import PlanState

from . import _compat
from ._arrays import on_gpu, threads

_MOST_COPIES = 12  # of the largest entry's edges, in all of a cache's entries
_caches: Any = WeakIdKeyDictionary()
_lock = threading.RLock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def fingerprint(given: Tensor | Array) -> Hashable:
    """Return a hash of the shape, the dtype and the contents of an array on the host."""
    if not isinstance(given, Tensor):
        return driver.fingerprint(given, threads())
    if given.layout != torch.strided:
        parts = *index_tensors(given), stored_values(given)
        return given.shape, given.layout, *map(fingerprint, parts)
    with _compat.no_torch_function():  # or a fused layer would take the read for a write
        return given.dtype, fingerprint(constant_array(given))


class _DeviceCopy:
    """A copy of a tensor on a GPU. Comparing with it waits for the device only if it must."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy, self.state = tensor.clone(), self._state_of(tensor)

    @staticmethod
    def _state_of(tensor: Tensor) -> Hashable:
        place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        return _compat.version(tensor), place

    def matches(self, tensor: Tensor, has_own_version: bool) -> bool:
        """Compare the contents. The parts of a sparse tensor have no version of their own."""
        if has_own_version and not tensor.is_inference() and self.state == self._state_of(tensor):
            fault = "an edge_index on the GPU was changed without PyTorch's knowledge"
            _compat.assert_on_device((self.copy == tensor).all(), fault)
            return True
        is_alike = (tensor.dtype, tensor.device) == (self.copy.dtype, self.copy.device)
        if not (is_alike and torch.equal(self.copy, tensor)):
            return False
        self.state = self._state_of(tensor)
        return True


class GraphCache:
    """The entries of one graph that were used last, up to a total of edges."""

    def __init__(self, contents: Sequence[Hashable] = ()) -> None:
        self.contents = contents  # a fingerprint or a copy for each of the graph's arrays
        self._entries = collections.OrderedDict[Hashable, tuple[Any, int]]()
        self._edges = self._most_edges = 0

    def get(self, key: Hashable) -> Any:
        """Return the entry, or None."""
        with _lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def plan(self, key: Hashable, build: Callable[[], PlanState]) -> PlanState:
        """Return the plan under this key, which is built if it is not there."""
        plan: PlanState | None = self.get(key)
        if plan is None:
            plan = build()
            self.put(key, plan, plan.nnz + plan.shape[0])
        return plan

    def put(self, key: Hashable, value: object, edges: int) -> None:
        """Store an entry whose memory grows as so many edges, and drop the oldest to make room."""
        with _lock:
            self._edges += edges + 1 - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, edges + 1
            self._most_edges = max(self._most_edges, _MOST_COPIES * (edges + 1))
            while self._edges > self._most_edges:
                self._edges -= self._entries.popitem(last=False)[1][1]


def unchecked_cache_of(owner: object) -> GraphCache:
    """Return an object's cache for entries whose keys hold all that they depend on."""
    cache: GraphCache = _caches.get(owner) or _caches.setdefault(owner, GraphCache())
    return cache


def cache_of(owner: object, arrays: Sequence[Tensor | Array]) -> GraphCache:
    """Return the cache of the object that holds these arrays, emptied if they have changed."""
    now = [a if isinstance(a, Tensor) and on_gpu(a) else fingerprint(a) for a in arrays]

    def is_same(earlier: object, current: object) -> bool:
        if isinstance(current, Tensor):
            return isinstance(earlier, _DeviceCopy) and earlier.matches(current, current is owner)
        return earlier == current

    cache: GraphCache | None = _caches.get(owner)
    if (
        cache is None
        or len(cache.contents) != len(now)
        or not all(map(is_same, cache.contents, now))
    ):
        contents = [_DeviceCopy(each) if isinstance(each, Tensor) else each for each in now]
        cache = _caches[owner] = GraphCache(contents)
    return cache
