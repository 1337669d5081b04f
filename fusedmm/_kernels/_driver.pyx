"""The driver runs a serial kernel over a matrix, on the thread runtime.

It describes the operands as a job (job.pxd), and cuts the matrix into tasks (schedule.pxd). Its
parts lie in driver/:

blocks.pxi         aligned memory, which a loop of calls reuses
arrays.pxi         NumPy arrays as the kernels see them
locality.pxi       the choices of prefetching and of aligned copies
shortcuts.pxi      the entry points for small calls
generated_run.pxi  the run of an edge function's generated stages
written_run.pxi    the run of a kernel that a search wrote
product_run.pxi    the run of a product in any format and any kind of number
soundness.pxi      the check of a whole CSR structure
fingerprint.pxi    the hash of an array
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from ._runtime cimport Team, Work, keep_going, run_team, team_for
from .draws cimport split_mix
from .edge_stages cimport *
from .job cimport *
from .product cimport *
from .schedule cimport *

import numpy as np

# Python code reaches the runtime's settings through this module.
from ._runtime import BUILT_SETS, HAS_OPENMP, cpu_instruction_sets  # no-cython-lint
from ._runtime import CallersTeam, adapt_threads, note_main_thread  # no-cython-lint
from ._runtime import openmp_limit, processors  # no-cython-lint

cnp.import_array()

include "driver/blocks.pxi"
include "driver/arrays.pxi"
include "driver/locality.pxi"
include "driver/fingerprint.pxi"

cdef enum:
    TASKS_PER_THREAD = 2  # with less, waking a thread costs more than it saves
    VECTOR_TASK_COST = 8192

# These prefetch by themselves, and do so little for an edge or step that tasks must be longer.
# A slice of whole rows, or of diagonals, must be under two tasks.
STREAMING_TASK_COSTS = {"VECTOR": VECTOR_TASK_COST, "SLICES": 1536, "DIAGONALS": 2560}


cdef inline const Kernel* kernel_in(capsule) except NULL:
    return <const Kernel*>PyCapsule_GetPointer(capsule, "fusedmm.Kernel")


cdef bint run_task(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Run* run = <const Run*>context
    cdef const Task* task = run.tasks + item
    cdef Indices indices = run.job.matrix.indices
    cdef Py_ssize_t size = 8 if indices.wide else 4, start = task.first_edge * size
    if run.indices_copy != NULL:
        memcpy(run.indices_copy + start, <const char*>indices.data + start,
               task.end_edge * size - start)
    return run.kernel.run(run.job, task, run.scratch + thread * run.scratch_bytes)


cdef Py_ssize_t assign_partials(
    Task* tasks, Py_ssize_t count, char* memory, size_t size
) noexcept nogil:
    """Give each piece `size` bytes, unless `memory` is NULL. Return the number of pieces."""
    cdef Py_ssize_t task, pieces = 0
    for task in range(count):
        if tasks[task].is_piece:
            tasks[task].partial = NULL if memory == NULL else memory + pieces * size
            pieces += 1
    return pieces


cdef object give_pieces_memory(const Run* run, Py_ssize_t count):
    cdef Py_ssize_t pieces = assign_partials(run.tasks, count, NULL, 0)
    cdef char* memory
    if pieces == 0 or run.kernel.combine == NULL:
        return None
    cdef size_t size = run.kernel.partial_bytes(run.job)
    owner = aligned_bytes(pieces * size, &memory)
    assign_partials(run.tasks, count, memory, size)
    return owner


cdef object start_run(Run* run, kernel, const Job* job, int threads, Py_ssize_t tasks):
    """Return the owner of the run's scratch and of its room for tasks."""
    run.indices_copy = NULL
    run.kernel = kernel_in(kernel)
    run.job = job
    run.scratch_bytes = (run.kernel.scratch_bytes(job) // CACHE_LINE + 2) * CACHE_LINE
    owner = aligned_bytes(threads * run.scratch_bytes + tasks * sizeof(Task), &run.scratch)
    run.tasks = <Task*>(run.scratch + threads * run.scratch_bytes)
    return owner


cdef void combine_split_rows(const Run* run, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t first = 0, end
    while first < count:
        end = first + 1
        while end < count and run.tasks[end].first_row == run.tasks[first].first_row:
            end += 1
        if end - first > 1:
            run.kernel.combine(run.job, run.tasks + first, end - first)
        first = end


cdef Team team_for_job(const Job* job, int64_t cost, thread_limit) except *:
    return team_for(total_cost(&job.matrix) // (TASKS_PER_THREAD * cost), thread_limit)


cdef Py_ssize_t run_job(
    kernel, const Job* job, int64_t cost, Team team, cnp.ndarray indices_copy
) except -1:
    """Return the number of tasks, or 0 if one failed."""
    cdef Run run
    cdef Py_ssize_t room = most_tasks(total_cost(&job.matrix), cost)
    owner = start_run(&run, kernel, job, team.threads, room)  # no-cython-lint
    if indices_copy is not None:
        run.indices_copy = cnp.PyArray_BYTES(indices_copy)
    cdef Py_ssize_t count = cut_tasks(&job.matrix, 0, 0, cost, run.tasks, room)
    if count < 0:
        return 0
    partials = give_pieces_memory(&run, count)
    if not run_team(run_task, &run, count, team):
        return 0
    if partials is not None:
        with nogil:
            combine_split_rows(&run, count)
    return count


cdef int set_operands(Job* job, x, y, values, out, prefetch) except -1:
    """Point the job at these arrays, any of which may be None, and decide on prefetching."""
    cdef cnp.ndarray features = y if x is None else x
    # An operand that no stage reads is one valid row, repeated.
    job.x = job.y = Rows(rows_of(features).data, 0)
    job.width = job.heads if features is None else row_width(features)
    if x is not None:
        job.x = rows_of(x)
    if y is not None:
        job.y = rows_of(y)
    job.values = values_of(values)
    job.out = rows_of(out)
    job.out_is_real = out is not None and cnp.PyArray_ITEMSIZE(out) > 2
    job.prefetch_distance = prefetch or 0
    job.prefetches = job.direct_prefetches = y is not None and job.prefetch_distance != 0
    if y is not None and prefetch is None:
        decide_prefetching(job, job.width * cnp.PyArray_ITEMSIZE(y))
    return 0


cdef int set_paired(PairedJob* paired, extras, prefetch) except -1:
    """Add the second set of operands to a job whose first is complete."""
    paired.is_transposed, paired.edge_out = extras.is_transposed, rows_of(extras.edge_out)
    paired.second = paired.first
    if extras.indices is not None:
        paired.second.matrix.indices = indices_of(extras.indices)
        paired.second.matrix.columns = len(extras.y)
    set_operands(&paired.second, extras.x, extras.y, extras.values, extras.out, prefetch)
    paired.first.carry_width = max(paired.first.width, paired.second.width)
    return 0


cdef int set_attention(AttentionJob* attention, extras) except -1:
    attention.paired.first.statistics = rows_of(extras.statistics)
    attention.score, attention.att = extras.score, rows_of(extras.att).data
    attention.scale, attention.slope = extras.scale, extras.slope
    attention.dropout, attention.seed = extras.dropout, extras.seed
    attention.means = rows_of(extras.means)
    return 0


cdef int set_part(Job* job, kernel, part) except -1:
    job.part.kernel = kernel_in(kernel)
    job.part.rows = part.whole_rows
    job.part.row_ids = <const int32_t*>data_of(part.row_ids)
    job.part.earlier_edges = <const int32_t*>data_of(part.earlier_edges)
    job.part.first_columns = <const int32_t*>data_of(part.first_columns)
    job.part.repeats = <const uint8_t*>data_of(part.repeats)
    return 0


cdef bint run_aligned(
    kernel, Job* job, cnp.ndarray y, int64_t least_task_cost, thread_limit,
    cnp.ndarray indices_copy, Job* second=NULL, cnp.ndarray second_y=None,
) except -1:
    """Run a job, on aligned copies of y where they pay. `second` is that of a PairedJob."""
    cdef Py_ssize_t width = job.width if second == NULL else max(job.width, second.width)
    cdef int64_t cost = max(task_cost(&job.matrix, width), least_task_cost)
    cdef Team team = team_for_job(job, cost, thread_limit)
    cdef bint shares_y = second != NULL and reads_same_y(job, second)
    job.has_panels = (
        second == NULL and job.rop == R_NONE and job.aop == A_SUM and job.values.data != NULL
        and job.width > 1 and not job.prefetch_distance and rows_repeat(&job.matrix)
    )
    copy = align_y(job, y, team)  # no-cython-lint
    if shares_y:
        second.y = job.y
    elif second != NULL:
        second_copy = align_y(second, second_y, team)  # no-cython-lint
    return run_job(kernel, job, cost, team, indices_copy) > 0


include "driver/shortcuts.pxi"


def run(
    kernel, structure, tuple stages, cnp.ndarray x, cnp.ndarray y, cnp.ndarray values,
    cnp.ndarray out, Py_ssize_t heads, thread_limit, cnp.ndarray indices_copy, extras,
    inner=None, prefetch=None, int64_t least_task_cost=0, Executable executable=None,
):
    """Run `kernel` and return False if the structure is broken.

    The caller has checked every shape and dtype, and that no width is 0. All arrays but values have
    contiguous rows. `thread_limit` is called only if the work is worth a second thread.
    `indices_copy`, if given, receives the indices as each task brings them into cache.

    `extras` has the arguments that the kernel's family adds to a Job, if it adds any.
    With `inner`, the structure is a part of a format, and that is the kernel for PLACED to run.
    `prefetch` is a distance of at most 128 edges; 0 is off, and None decides by the matrix.
    `executable` is to record the job, which must be all of a call.
    """
    cdef Family family = kernel_in(kernel if inner is None else inner).family
    cdef AnyJob arguments
    cdef Job* job = &arguments.job
    memset(&arguments, 0, sizeof(arguments))
    job.matrix = matrix_of(structure)
    job.heads = heads
    job.vop, job.rop, job.sop, job.mop, job.aop = stages
    if inner is not None:
        set_part(job, inner, structure)
    set_operands(job, x, y, values, out, prefetch)
    if family == PLAIN_JOB:
        if executable is not None:
            part = None if inner is None else structure
            owners = part, structure.indptr, structure.indices, structure.edge_ids
            executable.record(kernel, job, prefetch, least_task_cost, x, y, values, out, owners)
        return run_aligned(kernel, job, y, least_task_cost, thread_limit, indices_copy)
    set_paired(&arguments.paired, extras, prefetch)
    if family == ATTENTION_JOB:
        set_attention(&arguments.attention, extras)
    elif family == WINNERS_JOB:
        arguments.winners.winners = rows_of(extras.winners)
    return run_aligned(
        kernel, job, y, least_task_cost, thread_limit, indices_copy, &arguments.paired.second,
        extras.y,
    )


def run_limit(kernel, structure, cnp.ndarray y, thread_limit, int prefetch_distance):
    """Run the benchmarks' limit loop, on a structure that has been checked."""
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.matrix = matrix_of(structure)
    job.y = rows_of(y)
    job.width = row_width(y)
    job.prefetch_distance = prefetch_distance
    cdef int64_t cost = task_cost(&job.matrix, job.width)
    run_job(kernel, &job, cost, team_for_job(&job, cost, thread_limit), None)


include "driver/soundness.pxi"
include "driver/generated_run.pxi"
include "driver/written_run.pxi"
include "driver/product_run.pxi"
