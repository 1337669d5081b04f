"""What layers derive from a graph at every call, kept by its contents while the graph lives."""

import collections
import functools
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusedmm._core.caching import cached_property
from fusedmm._core.system import at_fork
from fusedmm._core.tensors import constant_array, index_tensors, stored_values
from fusedmm._kernels import driver
from fusedmm._planning.state import PlanState
from fusedmm.torch import _matrices
from fusedmm.torch._arrays import threads

from ._stock import is_stock

# PyG's functions of a graph that its layers call in `forward`. They are pure.
UTILITIES = (
    "gcn_norm", "add_self_loops", "add_remaining_self_loops", "remove_self_loops",
    "masked_edge_index", "get_laplacian",
)  # fmt: skip
_MOST_COPIES = 12  # of the graph's edges, in all that is kept
_LEAST_WEIGHTED_EDGES = 2**15  # for which a plan with values of its own pays
_SIMPLE = (type(None), bool, int, float, str, torch.dtype)
_SEEN_ONCE = object()
_memories: Any = WeakIdKeyDictionary()
_ranges: Any = WeakIdKeyDictionary()
_lock = threading.RLock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Unknown(Exception):
    """An argument is trained, or is of a kind that has no mark."""


def fingerprint(tensor: Tensor) -> Hashable:
    if tensor.layout != torch.strided:
        parts = *index_tensors(tensor), stored_values(tensor)
        return tensor.shape, tensor.layout, *map(fingerprint, parts)
    with torch._C.DisableTorchFunction():  # or reading the address would count as a write
        return tensor.dtype, driver.fingerprint(constant_array(tensor), threads())


def version_of(tensor: Tensor) -> int:
    """Return the count of the tensor's changes in place, which inference tensors lack."""
    return 0 if tensor.is_inference() else tensor._version


def index_ranges(edge_index: Tensor) -> list[range]:
    """Return the range of each row's indices, as it was when PyTorch last saw the tensor change.

    It only decides whose error names a bad index. Planning checks every index again.
    """
    version, ranges = _ranges.get(edge_index, (None, None))
    if version != version_of(edge_index):
        ranges = [range(int(low), int(high) + 1) for low, high in map(torch.aminmax, edge_index)]
        _ranges[edge_index] = version_of(edge_index), ranges
    return ranges  # type: ignore[no-any-return]


def _edges_in(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.layout == torch.strided else tensor._nnz()


class _Kept:
    """The entries that were used last, up to a total of edges."""

    def __init__(self) -> None:
        self.entries = collections.OrderedDict[Hashable, tuple[Any, int]]()
        self.made: dict[int, tuple[Tensor, int, Hashable]] = {}  # with its version and its mark
        self.edges = self.most_edges = 0

    def get(self, key: Hashable) -> Any:
        with _lock:
            if key in self.entries:
                self.entries.move_to_end(key)
                return self.entries[key][0]
        return None

    def put(self, key: Hashable, value: Any, edges: int, graph_edges: int) -> None:
        with _lock:
            self._drop(key)
            self.entries[key], self.edges = (value, edges), self.edges + edges
            self.most_edges = max(self.most_edges, _MOST_COPIES * max(edges, graph_edges))
            while self.edges > self.most_edges:
                self._drop(next(iter(self.entries)))

    def _drop(self, key: Hashable) -> None:
        value, edges = self.entries.pop(key, (None, 0))
        self.edges -= edges
        for each in value if isinstance(value, tuple) else [value]:
            self.made.pop(id(each), None)


class Memory:
    """For one call of a layer on `graph`.

    A stock layer is lent the kept tensors themselves, and each of its tensors is hashed once. Any
    other layer may write them unseen, so it gets copies, and its tensors are hashed at each use.
    """

    def __init__(self, graph: Tensor, layer: torch.nn.Module) -> None:
        self._graph, self.is_stock = graph, is_stock(layer)
        self._lends = self.is_stock and not getattr(layer, "cached", False)  # or it would keep them
        self._marks: dict[Hashable, tuple[Tensor, Any]] = {}

    @cached_property
    def _kept(self) -> _Kept:
        kept: _Kept = _memories.get(self._graph) or _memories.setdefault(self._graph, _Kept())
        return kept

    def _once(self, tensor: Tensor, key: Hashable, build: Callable[[], Any]) -> Any:
        if tensor.is_inference() or not self.is_stock:  # the first has no version
            return build()
        key = id(tensor), tensor._version, key
        if key not in self._marks:
            self._marks[key] = tensor, build()
        return self._marks[key][1]

    def _own_mark(self, tensor: Tensor) -> Hashable:
        """That of a tensor which a utility made, and which has not been changed."""
        made = self._kept.made.get(id(tensor))
        return made[2] if made and made[1] == tensor._version else None

    def is_kept(self, value: Any) -> bool:
        return "_kept" in vars(self) and id(value) in self._kept.made

    def _mark(self, value: Any) -> Any:
        if isinstance(value, _SIMPLE):
            return type(value), value
        if type(value) is tuple:
            return tuple(map(self._mark, value))
        if type(value) is not Tensor or value.requires_grad or not value.is_cpu:
            raise _Unknown
        if value.layout not in (torch.strided, torch.sparse_csr, torch.sparse_coo):
            raise _Unknown
        return self._own_mark(value) or self._once(value, "mark", lambda: fingerprint(value))

    def _put(self, key: Hashable, value: Any, edges: int) -> None:
        self._kept.put(key, value, edges + 1, _edges_in(self._graph))

    def plan(self, edge_index: Tensor, sources: int, targets: int) -> PlanState:
        if edge_index is self._graph:
            build = functools.partial(_matrices.graph_of, edge_index, sources, targets)
            return self._once(edge_index, (sources, targets), build)  # type: ignore[no-any-return]
        key = self._mark(edge_index), sources, targets
        if (state := self._kept.get(key)) is None:
            state = _matrices.new_graph(edge_index, sources, targets)
            self._put(key, state, state.nnz)
        return state  # type: ignore[no-any-return]

    def weighted(self, state: PlanState, values: Tensor) -> PlanState | None:
        """Return a plan that holds these constant values, and reads them in runs, if they recur."""
        if state.nnz < _LEAST_WEIGHTED_EDGES:
            return None
        own_mark = self._own_mark(values)
        key = state, own_mark or self._once(values, "mark", lambda: fingerprint(values))
        known = self._kept.get(key)
        if not isinstance(known, PlanState):
            recurs = own_mark or known is _SEEN_ONCE
            known = state.with_values(constant_array(values).ravel()) if recurs else _SEEN_ONCE
            self._put(key, known, state.nnz)
        return known if isinstance(known, PlanState) else None

    def call(self, utility: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        given = *arguments, *options.values()
        try:
            key = utility, tuple(options), self._mark(given)
        except _Unknown:
            return utility(*arguments, **options)
        parts = self._kept.get(key)
        if parts is None or not all(self._own_mark(t) for t in parts if isinstance(t, Tensor)):
            with torch.inference_mode(False):  # so that training can use the results too
                found = utility(*arguments, **options)
            # An argument that comes back is noted by its place, or the graph would keep itself.
            places = {id(each): k for k, each in enumerate(given) if isinstance(each, Tensor)}
            listed = found if isinstance(found, tuple) else (found,)
            parts = (isinstance(found, tuple), *(places.get(id(each), each) for each in listed))
            self._put(key, parts, _edges_in(listed[0]))
            for each in parts:
                if isinstance(each, Tensor):
                    self._kept.made[id(each)] = each, each._version, fingerprint(each)
        results = tuple(
            given[each] if isinstance(each, int) else self._lent(each) for each in parts[1:]
        )
        return results if parts[0] else results[0]

    def _lent(self, kept: Tensor | None) -> Tensor | None:
        return kept if kept is None or self._lends else kept.clone()


@functools.cache
def remembering(forward: Any, current: Callable[[], Memory | None]) -> Any:
    """A copy of one of PyG's own `forward` methods that asks the memory for the utilities."""
    if not isinstance(forward, types.FunctionType):
        return forward
    names = [name for name in UTILITIES if name in forward.__code__.co_names]
    if not names or not forward.__globals__.get("__name__", "").startswith("torch_geometric."):
        return forward

    def remembered(utility: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        memory = current()
        return (
            memory.call(utility, *arguments, **options)
            if memory
            else utility(*arguments, **options)
        )

    scope = dict(forward.__globals__)
    scope.update(
        {name: functools.partial(remembered, scope[name]) for name in names if name in scope}
    )
    copy = types.FunctionType(
        forward.__code__, scope, forward.__name__, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy
