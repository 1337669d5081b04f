"""The sparse product on a GPU: rows are binned by their size, and each bin has its own table."""

import functools
from typing import Any, cast

import numpy as np

from fusedmm._core.aliases import DType
from fusedmm._core.conversion import as_sparse
from fusedmm._core.dtypes import has_kernel
from fusedmm._ops.operation import Job
from fusedmm._ops.spgemm import SpGEMM
from fusedmm._planning.state import product_problem, state_in
from fusedmm._planning.strategies import Mapping, Work

from . import cusparse
from .candidates import SPARSE_PRODUCT, Gpu
from .device import Caller, cupy, launch, widened
from .matrices import MOST, GpuMatrix, sparse_result
from .sources import BLOCK, source_file, with_prelude

BINS = ((8, 64), (32, 256), (BLOCK, 2048), (BLOCK, 0))  # threads and slots; 0 is in global memory
_GLOBAL_TABLE_BYTES = 2**28
_MOST_COLUMNS_IN_A_ROW = 2**29


@functools.cache
def source_for(real: DType, team: int, slots: int) -> str:
    return with_prelude(
        real, f"const int TEAM = {team}, SLOTS = {slots};\n{source_file('spgemm.cu')}"
    )


def _running_total(counts: Any) -> Any:
    totals = cupy.zeros(len(counts) + 1, np.int64)
    totals[1:] = cupy.cumsum(counts, dtype=np.int64)
    return totals


def _values(A: GpuMatrix, real: DType) -> Any:
    data = A.by_row().data
    if data.dtype.kind == "V":
        return widened(data.array).astype(real)
    return cupy.ascontiguousarray(data.array, real)


def _each_bin(
    real: DType,
    operands: dict[str, Any],
    bounds: Any,
    starts: Any = None,
    indices: Any = None,
    values: Any = None,
) -> Any:
    """Run one pass over the rows that reach at most `bounds` columns, and return their counts.

    Without `starts`, `indices` and `values` to fill, it only counts.
    """
    counts, fewer = cupy.zeros(len(bounds), np.int32), 0
    longest = int(bounds.max())
    if longest > _MOST_COLUMNS_IN_A_ROW:
        raise MemoryError(f"a row of the product has up to {longest:,} entries, too many for a GPU")
    for team, slots in BINS:
        most = 3 * slots // 4 or longest
        rows = (
            cupy.flatnonzero((bounds > fewer) & (bounds <= most)).astype(np.int32)
            if fewer < longest
            else ()
        )
        fewer, blocks = most, -(-len(rows) * team // BLOCK)
        size, tables = 0, [None, None]
        if blocks and not slots:
            size = 1 << (4 * longest // 3).bit_length()
            blocks = min(blocks, _GLOBAL_TABLE_BYTES // (12 * size) + 1)
            tables = [cupy.empty(blocks * size, dtype) for dtype in (np.int32, real)]
        if blocks:
            launch(
                source_for(real, team, slots),
                "multiply",
                (blocks,),
                BLOCK,
                rows=rows,
                bounds=bounds,
                global_keys=tables[0],
                global_sums=tables[1],
                counts=counts,
                starts=starts,
                indices=indices,
                values=values,
                tasks=len(rows),
                global_slots=size,
                **operands,
            )
    return counts


def _refuse_if_too_large(entries: int, real: DType) -> None:
    size, memory = entries * (4 + real.itemsize), cupy.cuda.runtime.memGetInfo()[1]
    if size > memory or entries > MOST:
        raise MemoryError(
            f"the product has up to {entries:,} entries, which take {size / 1e9:,.1f} GB; this GPU "
            f"has {memory / 1e9:,.1f} GB, and a result may have {MOST:,} entries. Use mask or top_k"
        )


def _multiply(
    A: GpuMatrix,
    B: GpuMatrix,
    mask: GpuMatrix | None,
    exclude: GpuMatrix | None,
    op: SpGEMM,
    sorts: bool,
    real: DType,
) -> tuple[Any, Any, Any]:
    top_k, threshold = -1 if op.top_k is None else min(op.top_k, MOST), op.threshold_in(real)
    operands = {"a_values": _values(A, real), "b_values": _values(B, real)}
    operands |= {"top_k": top_k, "sorts": sorts}
    operands |= {"threshold": threshold or 0.0, "has_threshold": threshold is not None}
    for name, M in {"a": A, "b": B, "mask": mask, "exclude": exclude}.items():
        operands |= {f"{name}_indptr": M and M.indptr, f"{name}_indices": M and M.indices}
    before = _running_total(B.lengths[A.indices])[A.indptr]
    bounds = cupy.minimum(before[1:] - before[:-1], B.shape[1])
    if mask is not None:
        bounds = cupy.minimum(mask.lengths.astype(np.int64), B.shape[1]) * (bounds > 0)
    else:
        bounds = _each_bin(real, operands, bounds).astype(np.int64)
    starts = _running_total(bounds if top_k < 0 else cupy.minimum(bounds, top_k))
    room = int(starts[-1])
    _refuse_if_too_large(room, real)
    indices, values = cupy.full(room, -1, np.int32), cupy.empty(room, real)
    indptr = _running_total(_each_bin(real, operands, bounds, starts, indices, values))
    if int(indptr[-1]) < room:
        is_kept = indices >= 0
        indices, values = indices[is_kept], values[is_kept]
    return values, indptr.astype(np.int32), indices


def spgemm(caller: Caller, job: Job, op: SpGEMM) -> Any:
    a, (b, mask, exclude), state = job.A, job.operands, state_in(job.given[0])
    real, shape, gpu = job.element, (a.shape[0], b.shape[1]), Gpu(caller.number)
    if not any(M.data.dtype.kind in "fV" for M in (a, b)) or not has_kernel(real):
        dtype = np.result_type(a.data.dtype, b.data.dtype)
        raise TypeError(f"A @ B has dtype {dtype}; expected a floating dtype on a GPU")
    arrays = None
    if a.nnz == 0 or b.nnz == 0:
        arrays = cupy.empty(0, real), cupy.zeros(shape[0] + 1, np.int32), cupy.empty(0, np.int32)
    elif state and op.is_whole(*job.operands):
        if state.may_be_written:
            other = as_sparse(job.given[1])
            written = state.written_for(gpu, product_problem(other, real), other)
            arrays = written and written.product(_values(b, real))
        work = Work(SPARSE_PRODUCT, 0, real.name)
        if not arrays and (chosen := cast(Mapping, state.choice_for(gpu, work))).cusparse:
            arrays = cusparse.sparse_product((a, _values(a, real)), (b, _values(b, real)))
            if not arrays:
                state.refused.add(chosen)
    if not arrays:
        # A CSR tensor must be sorted.
        sorts = op.sorts_indices or (caller.tensor_device is not None and op.top_k is None)
        arrays = _multiply(a, b, mask, exclude, op, sorts, real)
    return sparse_result(caller, "csr", shape, *arrays)
