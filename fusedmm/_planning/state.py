"""A checked matrix that never changes, with the matrices derived from it: the inside of a plan."""

import dataclasses
import secrets
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.dtypes import FLOAT32, is_half, native
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import default_threads
from fusedmm._kernels import copied

from .planner import Planner, Structure

_by_number: "weakref.WeakValueDictionary[int, Graph]" = weakref.WeakValueDictionary()


def _frozen(array: Array) -> Array:
    """A view of an array that we own, whose writeable flag cannot be set again."""
    owner = array if array.base is None else array.copy()
    owner.flags.writeable = False
    return owner.view()


def _stored_values(data: Array) -> Array:
    """A copy in a dtype that SciPy's matrices can hold."""
    return _frozen(
        copied(data, FLOAT32 if is_half(data.dtype) else native(data.dtype), default_threads)
    )


def _rises(ids: Array) -> bool:
    return all((some[1:] > some[:-1]).all() for some in (ids[:1024], ids))  # nearly all fail early


def _snapshot(A: Sparse, data: Array, is_ours: bool = False) -> Sparse:
    """Of a checked matrix. Arrays that are ours need no copy."""
    dtype = np.dtype(np.int32 if max(A.nnz, *A.shape) < 2**31 else np.int64)

    def kept(indices: Array) -> Array:
        is_ready = is_ours and indices.dtype == dtype
        return _frozen(indices if is_ready else copied(indices, dtype, default_threads))

    edge_ids = A.edge_ids
    order = None if edge_ids is None or _rises(edge_ids) else kept(edge_ids)
    return Sparse(A.shape, A.nnz, kept(A.indptr), kept(A.indices), data, order)


class _Owner(bytearray):
    graph: "Graph"


class Graph:
    """Nothing that a graph holds refers back to it, so it is freed as soon as it is dropped."""

    def __init__(self, sparse: Sparse, transposes: list[Sparse]) -> None:
        if sparse.edge_ids is not None and sparse.by_row is None:
            data = sparse.data_by_row()
            sparse.by_row = dataclasses.replace(sparse, data=data, edge_ids=None, planner=None)
        if sparse.on_devices is None:
            sparse.on_devices = {}
        self.sparse = sparse
        self._transposes = transposes  # one or none, shared by the graphs of this structure
        self._derived: dict[Hashable, Graph] = {}
        self._number = secrets.randbits(63)  # so that one from another process finds nothing
        _by_number[self._number] = self

    @classmethod
    def copy_of(cls, A: Sparse) -> "Graph":
        A.check(default_threads)
        return cls(_snapshot(A, _stored_values(A.data)), [])

    def with_values(self, values: Array) -> "Graph":
        planner, data = self.sparse.planner, _stored_values(values)
        sparse = dataclasses.replace(self.sparse, data=data, by_row=None, on_devices=None)
        sparse.planner = planner and planner.for_other_values()
        return Graph(sparse, self._transposes)

    def with_planner(self, planner: Planner) -> "Graph":
        """Without one, a graph runs plain kernels, which suits those that are used only once."""
        return Graph(dataclasses.replace(self.sparse, planner=planner), self._transposes)

    def with_more_edges(self, A: Sparse) -> "Graph":
        """The graph of a matrix that is much like this one."""
        graph, planner = Graph.copy_of(A), self.sparse.planner
        graph.sparse.planner = planner and planner.for_derived(Structure.of(graph.sparse), True)
        return graph

    def derived(self, key: Hashable, derive: Callable[["Graph"], "Graph"]) -> "Graph":
        if key not in self._derived:
            self._derived.setdefault(key, derive(self))  # the first of several threads counts
        return self._derived[key]

    def transposed(self) -> "Graph":
        """With the same edge order."""
        return self.derived("transposed", Graph._transpose)

    def _transpose(self) -> "Graph":
        (m, n), data, planner = self.sparse.shape, self.sparse.data, self.sparse.planner
        if not self._transposes:
            self._transposes.append(_snapshot(self.sparse.transposed(), np.empty(0), is_ours=True))
        shared = self._transposes[0]
        sparse = dataclasses.replace(shared, data=data, planner=None)
        if planner is not None:
            shared.planner = shared.planner or Planner(Structure.of(shared))
            is_alike = m == n and np.array_equal(shared.indptr, self.sparse.indptr)
            sparse.planner = planner.for_derived(shared.planner.structure, is_alike)
        return Graph(sparse, [])

    def new_handle(self) -> Array:
        """An array that names this graph and keeps it alive, for code that passes only arrays."""
        owner = _Owner(np.int64(self._number).tobytes())
        owner.graph = self
        return np.frombuffer(owner, np.int64)


def graph_named(number: int) -> Graph:
    graph = _by_number.get(number)
    if graph is None:
        raise ValueError(
            "the plan that this operation was recorded with no longer exists in this process"
        )
    return graph
