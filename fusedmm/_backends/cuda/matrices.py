"""A sparse matrix on a GPU: CSR with int32 indices, which have been checked."""

import dataclasses
import importlib
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from fusedmm._core.conversion import checked_sparse
from fusedmm._core.devices import DeviceArray, gpu_operands, library_of
from fusedmm._core.sparse import Sparse, check_indptr, check_range
from fusedmm._core.tensors import index_tensors, is_sparse_tensor, refuse_gradient, stored_values
from fusedmm._core.threads import default_threads
from fusedmm._planning.state import PlanState

from .device import Caller, cupy, is_real, is_sparse, uploaded, wait

MOST = 2**31 - 2**10  # rows, columns or edges; a team's last stride must not overflow
_Kept = TypeVar("_Kept")


@dataclasses.dataclass(eq=False)
class GpuMatrix:
    shape: tuple[int, int]
    nnz: int
    indptr: Any
    indices: Any
    data: Any  # a DeviceArray in the caller's edge order
    edge_ids: Any = None
    longest: int = 0  # row
    format: str = "csr"  # that the caller gave
    _kept: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def kept(self, key: Hashable, build: Callable[[], _Kept]) -> _Kept:
        if key not in self._kept:
            built = build()
            wait()
            self._kept.setdefault(key, built)
        found: _Kept = self._kept[key]
        return found

    @property
    def lengths(self) -> Any:
        return self.indptr[1:] - self.indptr[:-1]

    def coordinates(self) -> tuple[Any, Any]:
        """Return new arrays of each edge's row and column, in edge order."""
        rows, columns = lines_of(self.indptr, self.nnz), self.indices.copy()
        if self.edge_ids is not None:
            rows[self.edge_ids], columns[self.edge_ids] = rows.copy(), self.indices
        return rows, columns

    def by_row(self) -> "GpuMatrix":
        """Return the matrix with its edges in CSR's order, so that values are read in runs."""

        def build() -> GpuMatrix:
            data = DeviceArray(self.data.array[self.edge_ids], self.data.dtype)
            return dataclasses.replace(self, data=data, edge_ids=None, _kept={})

        return self if self.edge_ids is None else self.kept("by row", build)

    def held_values(self) -> list[Any]:
        """Return the matrix's values in each order that has been made so far."""
        return [each.data.array for each in (self, self._kept.get("by row")) if each is not None]

    def transposed(self) -> "GpuMatrix":
        def build() -> GpuMatrix:
            rows, columns = self.coordinates()
            return grouped((self.shape[1], self.shape[0]), columns, rows, self.data)

        return self.kept("transposed", build)


def lines_of(indptr: Any, count: int) -> Any:
    return (cupy.searchsorted(indptr, cupy.arange(count, dtype=np.int32), "right") - 1).astype(
        np.int32
    )


def without_zeros(values: Any, indptr: Any, indices: Any) -> tuple[Any, Any, Any]:
    kept = cupy.flatnonzero(values)
    return values[kept], _narrow(cupy.searchsorted(kept, indptr)), _narrow(indices[kept])


def one_edge_each(count: int, chosen: Any = None) -> GpuMatrix:
    """Return a matrix with an edge for each vertex, so a pass over vertices is one over edges."""
    edges = count if chosen is None else len(chosen)
    indptr = cupy.arange(edges + 1, dtype=np.int32)
    return GpuMatrix((edges, edges), edges, indptr, indptr[:-1], None, chosen, 1)


def grouped(shape: tuple[int, int], rows: Any, columns: Any, data: DeviceArray) -> GpuMatrix:
    order = cupy.argsort(rows, kind="stable").astype(np.int32)
    indptr = cupy.searchsorted(rows[order], cupy.arange(shape[0] + 1, dtype=rows.dtype))
    matrix = GpuMatrix(
        shape, len(order), indptr.astype(np.int32), _narrow(columns[order]), data, order
    )
    matrix.longest = int(matrix.lengths.max()) if shape[0] else 0
    return matrix


def _narrow(indices: Any) -> Any:
    return cupy.ascontiguousarray(indices, np.int32)


def check_size(shape: tuple[int, ...], nnz: int, name: str) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} has shape {shape}; expected two dimensions")
    if max(*shape, nnz) > MOST:
        raise ValueError(f"{name} is {shape} with {nnz} edges; expected at most {MOST} on a GPU")


def extremes(*arrays: Any) -> list[Any]:
    """Return each array's lowest and highest, or nothing if it is empty, in one device wait."""
    ends = [end.astype(np.int64) for a in arrays if len(a) for end in (a.min(), a.max())]
    found = iter(cupy.stack(ends).get().reshape(-1, 2) if ends else ())
    return [next(found) if len(a) else np.zeros(0, int) for a in arrays]


def _from_coordinates(
    shape: tuple[int, int], rows: Any, columns: Any, data: DeviceArray
) -> GpuMatrix:
    if not rows.shape == columns.shape == data.shape or data.ndim != 1:
        shapes = f"{rows.shape}, {columns.shape} and {data.shape}"
        raise ValueError(f"A's rows, columns and values have shapes {shapes}; expected one length")
    for ends, size, axis in zip(extremes(rows, columns), shape, ("row", "column"), strict=True):
        check_range(ends, size, axis)
    return dataclasses.replace(grouped(shape, rows, columns, data), format="coo")


def _compressed(
    shape: tuple[int, int], indptr: Any, indices: Any, data: DeviceArray, axis: str
) -> GpuMatrix:
    if indptr.shape != (shape[0] + 1,):
        raise ValueError(f"A.indptr has shape {indptr.shape}; expected ({shape[0] + 1},)")
    starts, lengths = extremes(indptr, indptr[1:] - indptr[:-1])
    room, nnz = min(indices.size, data.size), int(starts[1])
    if len(lengths) and lengths[0] < 0:
        check_indptr(indptr.get())
    if starts[0] != 0 or nnz > room or indices.ndim != 1 or data.ndim != 1:
        raise ValueError(
            f"A.indptr runs from {starts[0]} to {nnz}; expected from 0 to at most {room}"
        )
    check_range(extremes(indices[:nnz])[0], shape[1], axis)
    values, longest = DeviceArray(data.array[:nnz], data.dtype), int(lengths.max(initial=0))
    return GpuMatrix(shape, nnz, _narrow(indptr), _narrow(indices[:nnz]), values, None, longest)


def _from_device(caller: Caller, A: Any, name: str) -> GpuMatrix:
    if library_of(A) == "torch":
        refuse_gradient(A, name)
        layout, values = "coo" if A.is_sparse else "csr", stored_values(A)
        places = index_tensors(A)
    else:
        A = A if A.format in ("csr", "csc", "coo") else A.tocsr()
        layout, values = A.format, A.data
        places = (A.row, A.col) if layout == "coo" else (A.indptr, A.indices)
    shape, data = tuple(A.shape), caller.view(values)
    first, second = (caller.view(each).array for each in places)
    check_size(shape, data.size, name)
    if first.dtype.kind != "i" or second.dtype.kind != "i":
        raise TypeError(f"{name} has indices of dtype {second.dtype}; expected int32 or int64")
    if layout == "coo":
        return _from_coordinates(shape, first, second, data)
    if layout == "csr":
        return _compressed(shape, first, second, data, "column")
    flipped = _compressed(shape[::-1], first, second, data, "row")
    return dataclasses.replace(flipped.transposed(), format="csc")


def _upload(A: Sparse, name: str) -> GpuMatrix:
    check_size(A.shape, A.nnz, name)
    indptr, indices, ids = (
        None if each is None else cupy.asarray(each.astype(np.int32, copy=False))
        for each in (A.indptr, A.indices, A.edge_ids)
    )
    longest = int(np.diff(A.indptr).max(initial=0))
    layout = getattr(A.source, "format", "")
    if layout not in ("csc", "coo"):
        layout = "csr" if ids is None else "coo"
    # Values that no kernel can read stay behind. Their dtype stops any call that needs them.
    data = uploaded(A.data) if is_real(A.data.dtype) else DeviceArray(indices, A.data.dtype)
    matrix = GpuMatrix(A.shape, A.nnz, indptr, indices, data, ids, longest, layout)
    wait()
    return matrix


def as_matrix(caller: Caller, A: Any, name: str = "A") -> GpuMatrix:
    """Return a matrix on the caller's GPU, uploading it if need be.

    A plan keeps its copy on each device.
    """
    if is_sparse(A) and gpu_operands([A]):
        return _from_device(caller, A, name)
    if is_sparse_tensor(A):
        raise ValueError(f"{name} is on the CPU; expected it on GPU {caller.number}, or a plan")
    sparse = checked_sparse(A, name, default_threads)
    if isinstance(sparse, PlanState):
        return sparse.copy_for(caller.number, lambda: _upload(sparse, name))
    return _upload(sparse, name)


def _is_canonical(lines: Any, indices: Any) -> bool:
    follows = (indices[1:] > indices[:-1]) | (lines[1:] > lines[:-1])
    return bool(follows.all())


def sparse_result(
    caller: Caller, layout: str, shape: tuple[int, int], data: Any, first: Any, second: Any
) -> Any:
    """Build a sparse matrix of the caller's library.

    `first` and `second` are indptr and indices, or rows and columns.
    """
    if caller.tensor_device is None:
        sparse = importlib.import_module("cupyx.scipy.sparse")
        kind = getattr(sparse, f"{layout}_array", None) or getattr(sparse, f"{layout}_matrix")
        arrays = (data, (first, second)) if layout == "coo" else (data, second, first)
        return kind(arrays, shape=shape)
    torch = sys.modules["torch"]
    if layout != "coo":
        lines = lines_of(first, len(second))
        if _is_canonical(lines, second):  # PyTorch's compressed layouts silently assume it
            parts = map(torch.from_dlpack, (first, second, data))
            return getattr(torch, f"sparse_{layout}_tensor")(*parts, shape, check_invariants=False)
        first, second = (lines, second) if layout == "csr" else (second, lines)
    places = torch.from_dlpack(cupy.stack([first, second]).astype(np.int64))
    return torch.sparse_coo_tensor(places, torch.from_dlpack(data), shape, check_invariants=False)
