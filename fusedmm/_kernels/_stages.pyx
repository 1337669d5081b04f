"""The serial kernels. This source is built once for each instruction set and element type.

Each kernel walks its task block by block, and runs on every block the stages that the job names.
Indices may be unsorted and may repeat. Time is O((rows + edges) * width), scratch O(width).
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY
from libc.stdint cimport (
    UINT32_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t,
)
from libc.string cimport memcpy

from .job cimport *
from .vector cimport *

include "block.pxi"
include "values.pxi"
include "tiles.pxi"
include "formulas.pxi"
include "score.pxi"
include "aggregate.pxi"
include "limit.pxi"

cdef enum:
    # What a block's neighbour rows may take of the level 1 cache, when two stages read them.
    BLOCK_BYTES = 12288
    PREFETCH_BYTES = 4096  # how far ahead a single stage prefetches


cdef inline Py_ssize_t cached_edges(const Job* job) noexcept nogil:
    cdef Py_ssize_t edges = BLOCK_BYTES // (job.width * sizeof(element))
    edges = max(edges - edges % MAX_LANES, <Py_ssize_t>MAX_LANES)
    return min(edges, <Py_ssize_t>MAX_PREFETCH_DISTANCE)  # a block prefetches the next one


cdef inline Block* start_task(const Job* job, const Task* task, char* scratch) noexcept nogil:
    cdef Block* block = <Block*>scratch
    start_walk(task, block)
    start_weights(job, task, block)
    block.carry = <real*>(task.partial if task.is_piece else scratch + sizeof(Block))
    block.head_start = 0
    block.head_width = job.width
    block.shares_prefetch = False
    block.prefetch_distance = 0
    if job.prefetches:
        block.prefetch_distance = min(max(PREFETCH_BYTES // (job.width * sizeof(element)), 8), 48)
    return block


cdef size_t rows_scratch_bytes(const Job* job) noexcept nogil:
    cdef size_t weight_rows = 2 * cached_edges(job) if job.heads > 1 else 0
    return sizeof(Block) + (1 + weight_rows) * row_bytes(job)


cdef inline void aggregate_block(const Job* job, Block* block) noexcept nogil:
    cdef bint scales_col = job.mop == M_MUL_COL or (job.mop == M_MUL_VEC and job.vop == V_COL)
    read_weights(job, block)
    if job.rop == R_NONE:
        if job.vop == V_COL and job.sop == S_IDENTITY and job.mop == M_NONE:
            aggregate_weighted_cols(job, block)
        else:
            aggregate_any_message(job, block)
        return

    score_block(job, block)
    if scales_col:
        weigh_scores(block, 1)
        aggregate_weighted_cols(job, block)
    elif job.mop == M_MUL_VEC and job.vop in (V_SUB, V_RSUB) and not is_extreme(job):
        weigh_scores(block, -1 if job.vop == V_SUB else 1)
        sum_weighted_differences(job, block)
    else:
        aggregate_any_message(job, block)


cdef bint run_rows(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """out[i] = aggregate over row i of weight * message. With heads, the message is y."""
    cdef Block* block = start_task(job, task, scratch)
    cdef Py_ssize_t block_edges = MAX_BLOCK_EDGES
    cdef Step step
    if job.rop != R_NONE or job.heads > 1:
        block_edges = cached_edges(job)
    if job.rop != R_NONE and job.prefetches:
        block.shares_prefetch = True
        block.prefetch_distance = block_edges
    while True:
        step = next_block(job, task, block, block_edges)
        if step != NEXT_BLOCK:
            return step == FINISHED
        if job.heads > 1:
            read_feature_weights(job, block, <real*>(scratch + sizeof(Block) + row_bytes(job)))
            aggregate_feature_weighted_cols(job, block)
        else:
            aggregate_block(job, block)


cdef size_t edges_scratch_bytes(const Job* job) noexcept nogil:
    return sizeof(Block)


cdef inline void scatter_as(
    const Job* job, const Block* block, Py_ssize_t head, const char* results, Py_ssize_t size
) noexcept nogil:
    cdef char* out = job.out.data + head * size
    cdef Py_ssize_t e, stride = job.out.stride
    if job.matrix.edge_ids.data == NULL and stride == size:
        memcpy(out + block.first_edge * size, results, block.edges * size)
    else:
        for e in range(block.edges):
            memcpy(out + edge_id(job, block.first_edge + e) * stride, results + e * size, size)


cdef inline void write_scores(const Job* job, const Block* block, Py_ssize_t head) noexcept nogil:
    cdef element rounded[MAX_BLOCK_EDGES]
    cdef Py_ssize_t k
    if sizeof(element) == sizeof(real) or job.out_is_real:
        scatter_as(job, block, head, <const char*>block.scores, sizeof(real))
    else:
        for k in range(vectors_in(block.edges)):
            write(rounded + k * LANES, load(block.scores + k * LANES))
        scatter_as(job, block, head, <const char*>rounded, sizeof(element))


cdef bint run_edges(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """out[edge, head] = weight * score of that head's features."""
    cdef Block* block = start_task(job, task, scratch)
    cdef Py_ssize_t head, block_edges = cached_edges(job) if job.heads > 1 else MAX_BLOCK_EDGES
    cdef Step step
    block.head_width = job.width // job.heads
    while True:
        step = next_block(job, task, block, block_edges)
        if step != NEXT_BLOCK:
            return step == FINISHED
        for head in range(job.heads):
            block.head_start = head * block.head_width
            score_block(job, block)
            if job.values.data != NULL:
                read_weights(job, block)
                weigh_scores(block, 1)
            write_scores(job, block, head)


cdef Kernel rows_kernel = Kernel(rows_scratch_bytes, run_rows, row_bytes, combine_pieces)
cdef Kernel edges_kernel = Kernel(edges_scratch_bytes, run_edges, NULL, NULL)
cdef Kernel limit_kernel = Kernel(no_scratch, run_limit, NULL, NULL)

ROWS = PyCapsule_New(&rows_kernel, "fusedmm.Kernel", NULL)
EDGES = PyCapsule_New(&edges_kernel, "fusedmm.Kernel", NULL)
LIMIT = PyCapsule_New(&limit_kernel, "fusedmm.Kernel", NULL)
