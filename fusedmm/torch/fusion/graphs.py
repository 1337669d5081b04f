"""One call's use of the graph cache: its plans, and the results of pure transforms of the graph."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusedmm._core.tensors import constant_array
from fusedmm._planning.state import PlanState
from fusedmm.torch import _compat, _matrices
from fusedmm.torch._arrays import is_fused_where
from fusedmm.torch._graph_cache import GraphCache, cache_of, fingerprint, unchecked_cache_of

from .typed_edges import Pairs

_Result = TypeVar("_Result")

_LEAST_WEIGHTED_EDGES = 2**15  # for which a plan with values of its own pays
_SCALARS = (type(None), bool, int, float, str, torch.dtype)
_LAYOUTS = (torch.strided, torch.sparse_csr, torch.sparse_coo)
_SEEN_ONCE = object()
_index_ranges: Any = WeakIdKeyDictionary()
# By their contents, since a model may compute the same indices anew at each call.
_living_plans = weakref.WeakValueDictionary[Hashable, PlanState]()


def edge_count(graph: Tensor) -> int:
    """Return the number of edges of an ``edge_index`` or an adjacency."""
    return graph.shape[-1] if graph.layout == torch.strided else _compat.stored_count(graph)


def index_ranges(edge_index: Tensor) -> list[range]:
    """Return the range of each row's indices, as it was when PyTorch last saw the tensor change.

    It only decides whose error names a bad index. Planning checks every index again.
    """
    version, ranges = _index_ranges.get(edge_index, (None, []))
    if version != _compat.version(edge_index):
        ranges = [range(int(low), int(high) + 1) for low, high in map(torch.aminmax, edge_index)]
        _index_ranges[edge_index] = _compat.version(edge_index), ranges
    return list(ranges)


class _Part(NamedTuple):
    """A tensor that a transform returned, as it was then."""

    tensor: Tensor
    version: int
    fingerprint: Hashable

    @property
    def is_intact(self) -> bool:
        return _compat.version(self.tensor) == self.version


class GraphLookup:
    """Finds what one call derives from a graph.

    Trusted code writes no tensor behind PyTorch's back, so each of its tensors is hashed once, and
    it may be lent the cached tensors themselves. Any other code gets copies, and its tensors are
    hashed at each use.
    """

    def __init__(self, graph: Tensor, is_trusted: bool, lends: bool) -> None:
        self.graph, self.is_trusted, self._lends = graph, is_trusted, lends
        self._lent: dict[int, _Part] = {}
        self._computed: dict[Hashable, tuple[Tensor, Any]] = {}

    def _once(self, tensor: Tensor, what: str, compute: Callable[[], _Result]) -> _Result:
        """Compute something from a tensor's contents, once for each version that can be trusted."""
        if tensor.is_inference() or not self.is_trusted:
            return compute()
        key = id(tensor), _compat.version(tensor), what
        if key not in self._computed:
            self._computed[key] = tensor, compute()
        result: _Result = self._computed[key][1]
        return result

    def _cache(self, reads_graph: bool) -> GraphCache:
        graph = self.graph
        if not reads_graph:
            return unchecked_cache_of(graph)
        return self._once(graph, "cache", lambda: cache_of(graph, _matrices.arrays_of(graph)))

    def is_lent(self, tensor: Tensor) -> bool:
        """Return whether the tensor belongs to the cache."""
        return id(tensor) in self._lent

    def _key_of(self, value: object) -> Hashable | None:
        """Return a key for an argument's contents, or None if it is trained or of another kind."""
        if isinstance(value, _SCALARS):
            return type(value).__name__, value
        if type(value) is tuple:
            keys = tuple(map(self._key_of, value))
            return None if None in keys else keys
        if type(value) is not Tensor or value.requires_grad:
            return None
        if not is_fused_where(value) or value.layout not in _LAYOUTS:
            return None
        if value is self.graph:  # whose cache is emptied when it changes
            return "the graph"
        part = self._lent.get(id(value))
        if part is not None and part.is_intact:
            return part.fingerprint
        return self._once(value, "fingerprint", lambda: fingerprint(value))

    def plan(self, edge_index: Tensor, sources: int, targets: int) -> PlanState:
        """Return the plan of the graph, or of edges that were derived from it."""
        is_graph = edge_index is self.graph
        key = (sources, targets) if is_graph else (self._key_of(edge_index), sources, targets)
        build = functools.partial(_matrices.new_graph, edge_index, sources, targets)
        return self._cache(is_graph).plan(key, build)

    def plan_between(self, ends: Sequence[Tensor], lengths: Sequence[int]) -> PlanState:
        """Return the plan whose rows and columns are these indices. Without columns, it has one."""
        key = *map(fingerprint, ends), *lengths
        if (plan := _living_plans.get(key)) is None:
            rows, columns = ends if ends[1:] else (ends[0], torch.zeros_like(ends[0]))
            width = lengths[1] if ends[1:] else 1
            plan = _matrices.new_graph(torch.stack([columns, rows]), width, lengths[0])
            _living_plans[key] = plan
        self.keep(key, plan)
        return plan

    def keep(self, key: Hashable, plan: PlanState) -> None:
        """Keep a plan for as long as the graph lives, or until another takes its key."""
        self._cache(False).put(key, plan, plan.nnz + plan.shape[0])

    def pairs(self, plan: PlanState, types: Tensor, width: int) -> Pairs:
        """Return the (type, row) pairs of a plan's edges, for products of about this width."""
        cache, key = self._cache(False), (Pairs, plan, fingerprint(types), width)
        pairs: Pairs | None = cache.get(key)
        if pairs is None:
            pairs = Pairs.of(plan, constant_array(types), width)
            cache.put(key, pairs, 2 * plan.nnz + plan.shape[0])
        return pairs

    def weighted(self, plan: PlanState, values: Tensor) -> PlanState | None:
        """Return a plan that holds these constant values, and reads them in runs, if they recur."""
        if plan.nnz < _LEAST_WEIGHTED_EDGES or (contents := self._key_of(values)) is None:
            return None
        cache = self._cache(False)
        known = cache.get((plan, contents))
        if not isinstance(known, PlanState):
            recurs = self.is_lent(values) or known is _SEEN_ONCE
            known = plan.with_values(constant_array(values).ravel()) if recurs else _SEEN_ONCE
            cache.put((plan, contents), known, plan.nnz)
        return known if isinstance(known, PlanState) else None

    def transformed(self, transform: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a pure function of the graph, or find its result in the cache."""
        given = *arguments, *options.values()
        if (contents := self._key_of(given)) is None:
            return transform(*arguments, **options)
        cache = self._cache(any(argument is self.graph for argument in given))
        key = transform, tuple(options), contents
        is_tuple, parts = cache.get(key) or (False, None)
        if parts is None or not all(part.is_intact for part in parts if isinstance(part, _Part)):
            with torch.inference_mode(False):  # so that training can use the results too
                result = transform(*arguments, **options)
            is_tuple = isinstance(result, tuple)
            results = result if is_tuple else (result,)
            parts = [_as_part(each, given) for each in results]
            cache.put(key, (is_tuple, parts), max(edge_count(results[0]), edge_count(self.graph)))
        results = tuple(
            given[part] if isinstance(part, int) else self._lend(part) for part in parts
        )
        return results if is_tuple else results[0]

    def _lend(self, part: _Part | None) -> Tensor | None:
        if part is None:
            return None
        if not self._lends:
            return part.tensor.clone()
        self._lent[id(part.tensor)] = part
        return part.tensor


def _as_part(result: Tensor | None, given: tuple[object, ...]) -> _Part | int | None:
    """Describe a result. An argument is noted by its place, or a graph would keep itself."""
    if result is None:
        return None
    places = [k for k, argument in enumerate(given) if argument is result]
    return places[0] if places else _Part(result, _compat.version(result), fingerprint(result))
