"""These are the serial kernels, which are built once for each instruction set and element type.

Each kernel walks its task block by block, and runs on every block the stages that the job names.
Indices may be unsorted and may repeat. Time is O((rows + edges) * width), scratch O(width).
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY
from libc.stdint cimport (
    INT32_MAX, UINT32_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
    uintptr_t,
)
from libc.string cimport memcmp, memcpy, memset

from .draws cimport dropout_draw
from .edge_stages cimport *
from .job cimport *
from .vector cimport *

include "stages/block.pxi"
include "stages/values.pxi"
include "stages/tiles.pxi"
include "stages/formulas.pxi"
include "stages/score.pxi"
include "stages/aggregate.pxi"
include "stages/tables.pxi"
include "stages/head_scores.pxi"
include "stages/head_sums.pxi"
include "stages/runs.pxi"
include "stages/direct_rows.pxi"
include "stages/narrow.pxi"
include "stages/one_vector.pxi"
include "stages/panels.pxi"
include "stages/patterns.pxi"
include "stages/edge_list.pxi"
include "stages/frame.pxi"
include "stages/softmax.pxi"
include "stages/attention.pxi"
include "stages/edge_softmax.pxi"
include "stages/winners.pxi"
include "stages/pattern_gradient.pxi"
include "stages/generated.pxi"
include "stages/step.pxi"
include "stages/limit.pxi"
include "stages/spmv.pxi"
include "stages/slices.pxi"
include "stages/placed.pxi"

cdef Kernel kernels[18]
cdef int kernel_count = 0


cdef object export(
    Family family,
    size_t (*scratch_bytes)(const Job*) noexcept nogil,
    bint (*run)(const Job*, const Task*, char*) noexcept nogil,
    size_t (*partial_bytes)(const Job*) noexcept nogil,
    void (*combine)(const Job*, const Task*, Py_ssize_t) noexcept nogil,
):
    """Wrap a Kernel in a capsule, by which Python hands it to the driver."""
    global kernel_count
    if kernel_count * sizeof(Kernel) == sizeof(kernels):
        raise SystemError("the table of kernels in _stages.pyx is too short")
    cdef Kernel* kernel = kernels + kernel_count
    kernel_count += 1
    kernel[0] = Kernel(family, scratch_bytes, run, partial_bytes, combine)
    return PyCapsule_New(kernel, "fusedmm.Kernel", NULL)


ROWS = export(PLAIN_JOB, pattern_scratch_bytes, run_rows, row_bytes, combine_pieces)
EDGES = export(PLAIN_JOB, pattern_scratch_bytes, run_edges, NULL, NULL)
EDGE_LIST = export(PAIRED_JOB, edge_list_bytes, run_edge_list, NULL, NULL)
# Features are widened as they load only for spmm with one head, the named patterns and dot
# products. The compiler drops all other code from those modules.
if not WIDENS:
    VECTOR = export(PLAIN_JOB, vector_bytes, run_vector, row_bytes, combine_pieces)
    SLICES = export(PLAIN_JOB, no_scratch, run_slices, row_bytes, combine_slice)
    DIAGONALS = export(PLAIN_JOB, no_scratch, run_diagonals, NULL, NULL)
    PANELS = export(PLAIN_JOB, pattern_scratch_bytes, run_rows, row_bytes, combine_pieces)
    LIMIT = export(PLAIN_JOB, no_scratch, run_limit, NULL, NULL)
    PLACED = export(PLAIN_JOB, placed_bytes, run_placed, placed_partial_bytes, combine_placed)
    PATTERN_GRADIENT = export(
        PAIRED_JOB, frame_bytes, run_pattern_gradient, carry_bytes, combine_sums
    )
    ATTENTION = export(
        ATTENTION_JOB, attention_bytes, run_attention, carry_bytes, combine_attention
    )
    ATTENTION_GRADIENT = export(
        ATTENTION_JOB, attention_bytes, run_attention_gradient, carry_bytes, combine_sums
    )
    SOFTMAX = export(ATTENTION_JOB, frame_bytes, run_softmax, NULL, NULL)
    SOFTMAX_GRADIENT = export(
        ATTENTION_JOB, frame_bytes, run_softmax_gradient, carry_bytes, combine_sums
    )
    WINNERS = export(WINNERS_JOB, frame_bytes, run_winners, carry_bytes, combine_winners)
    WINNERS_GRADIENT = export(
        WINNERS_JOB, frame_bytes, run_winners_gradient, carry_bytes, combine_sums
    )
    GENERATED = export(GENERATED_JOB, host_bytes, run_generated, carry_bytes, combine_generated)
    STEP = export(STEP_JOB, step_bytes, run_step, NULL, NULL)
