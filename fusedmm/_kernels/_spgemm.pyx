"""The passes of a sparse product, row by row (Gustavson). Every structure has been checked.

Indices may be unsorted and may repeat. Each entry adds its products in the order of A's row,
whichever accumulator it is in. Time is O(rows + products).
"""

from libc.stdint cimport UINT32_MAX, int32_t, int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy, memset

from ._driver cimport (
    Team, data_of, keep_going, matrix_of, run_team, team_for, wait_for_others,
)
from .atomics cimport atomic_add, atomic_load, atomic_store
from .job cimport Indices, Matrix, index_at

import numpy as np

cdef extern from "simd/scalar.h" nogil:
    void prefetch "__builtin_prefetch" (const void* address)
    bint likely "fm_likely" (bint condition)
    int64_t in_register "fm_word_in_register" (int64_t word)
    const void* not_null "fm_not_null" (const void* address)
    bint has_zero_floats "fm_has_zero_floats" (const float* values, int64_t count)
    bint has_zero_doubles "fm_has_zero_doubles" (const double* values, int64_t count)
    # `place` unless it is under `first`; then `end`, which moves on.
    uint32_t take_place "fm_take_place" (uint32_t place, uint32_t first, uint32_t* end)

ctypedef fused index:
    int32_t
    int64_t

ctypedef fused real:
    float
    double

cdef enum:
    SURVEYED_ROWS = 1024  # in one item
    SURVEYED_ENTRIES_PER_THREAD = 16384
    SPARE_HELD = 1 << 19  # entries
    ROW_COST = 8  # in products
    TARGET_TASKS = 256
    LEAST_TASK_COST = 4096
    MOST_TASK_COST = 1 << 15  # so that a held result stays in cache
    TASKS_PER_THREAD = 2

cdef struct Product:
    Matrix a, b, mask, exclude  # the last two have no rows if they are not given
    const void* a_values
    const void* b_values
    bint sorts_indices, is_double
    int64_t top_k  # -1 keeps all
    int64_t reach  # the most columns that a row can have

    int64_t* products  # for each row
    int64_t* entries  # that each row keeps

    int64_t* cuts  # each task's first row
    int64_t* rooms  # the most entries that each task can give
    int64_t* counts  # each task's entries; -1 until it is done
    int64_t tasks, room, held_room
    char* held  # two arrays of `held_room` entries, and a spare one, for each thread
    void* indptr
    void* indices
    void* values

    int64_t dense_from  # products; a row with fewer is hashed
    char* scratch  # zeroed; each row leaves the marks and the hash table so
    char* lists
    size_t scratch_bytes, dense_bytes, marks_bytes, table_bytes, list_bytes
    char padding[128]
    int64_t next_task

# One thread's memory. Its parts are wide enough for any index and value.
cdef struct Scratch:
    Queue* queue
    Batch* batch
    int64_t* last_place  # that is in the table
    uint32_t* table  # a place for each column
    void* marks  # a number for each column
    void* keys  # a hash table of columns plus 1
    void* sums  # its values
    void* listed  # the columns or slots that are in use
    void* long_sums
    void* row_indices
    void* row_values
    void* held_indices  # of finished tasks that have no place yet
    void* held_values


cdef inline Scratch scratch_of(const Product* p, Py_ssize_t thread) noexcept nogil:
    cdef char* queue = p.scratch + thread * p.scratch_bytes
    cdef char* table = queue + sizeof(Queue) + sizeof(int64_t)
    cdef char* keys = table + p.dense_bytes + p.marks_bytes
    cdef char* batch = p.lists + thread * (sizeof(Batch) + 4 * p.list_bytes)
    cdef char* listed = batch + sizeof(Batch)
    cdef char* held = p.held + 16 * thread * (p.held_room + 1)
    return Scratch(
        <Queue*>queue, <Batch*>batch, <int64_t*>table - 1, <uint32_t*>table, table + p.dense_bytes,
        keys, keys + p.table_bytes, listed, listed + p.list_bytes, listed + 2 * p.list_bytes,
        listed + 3 * p.list_bytes, held, held + 8 * (p.held_room + 1),
    )


cdef inline (int64_t, int64_t) span(const Matrix* matrix, int64_t row) noexcept nogil:
    return index_at(matrix.indptr, row), index_at(matrix.indptr, row + 1)


cdef inline bint is_interrupted(int64_t* unwatched, int64_t products) noexcept nogil:
    unwatched[0] += products
    if unwatched[0] < WATCHED_PRODUCTS:
        return False
    unwatched[0] = 0
    return not keep_going()


cdef inline bint repeats_row_before(const Matrix* matrix, int64_t row) noexcept nogil:
    """As the rows of one node of a finite element mesh do."""
    cdef int64_t start, end, size = 8 if matrix.indices.wide else 4
    start, end = span(matrix, row)
    cdef const char* own = <const char*>matrix.indices.data + start * size
    cdef int64_t length = (end - start) * size
    return (
        end - start > 4 and index_at(matrix.indptr, row - 1) == 2 * start - end
        and memcmp(own - length, own, length) == 0
    )


include "spgemm/accumulators.pxi"
include "spgemm/counts.pxi"
include "spgemm/filters.pxi"


cdef inline int64_t finish_row(
    const Product* p, int64_t row, Scratch scratch, int64_t count, index* indices, real* values
) noexcept nogil:
    if (p.mask.rows or p.exclude.rows) and count:
        count = filter_row(p, row, scratch, count, indices, values)
    if p.top_k >= 0:
        count = keep_best(p.top_k, count, indices, values)
    if p.sorts_indices:
        sort_entries(False, count, indices, values)
    return count


cdef inline int64_t multiply_rows(
    const Product* p, Py_ssize_t task, Scratch scratch, index* indices, real* values
) noexcept nogil:
    cdef int64_t end, count, made, place = 0, row = p.cuts[task]
    cdef bint is_staged = p.mask.rows or p.exclude.rows or p.top_k >= 0
    cdef index* row_indices
    cdef real* row_values
    cdef Places before = Places(0, 0)
    while row < p.cuts[task + 1]:
        row_indices = <index*>scratch.row_indices if is_staged else indices + place
        row_values = <real*>scratch.row_values if is_staged else values + place
        end = row + 1
        if is_staged and room_of(p, row) == 0:
            p.entries[row], before.first = 0, 0
        elif p.products[row] < p.dense_from:
            p.entries[row], before.first = hash_row(p, row, scratch, row_indices, row_values), 0
        elif p.products[row] <= BATCH:
            end = sum_short_rows(p, row, p.cuts[task + 1], scratch, row_indices, row_values)
            before.first = 0
        else:
            p.entries[row] = sum_long_row(p, row, scratch, &before, row_indices, row_values)
        while row < end:
            made = count = p.entries[row]
            if is_staged or p.sorts_indices:
                p.entries[row] = count = finish_row(p, row, scratch, made, row_indices, row_values)
            if is_staged:
                memcpy(indices + place, row_indices, count * sizeof(index))
                memcpy(values + place, row_values, count * sizeof(real))
            row_indices, row_values = row_indices + made, row_values + made
            place, row = place + count, row + 1
    return place


cdef int64_t multiply_task(
    const Product* p, Py_ssize_t task, Scratch scratch, void* indices, void* values, int64_t place
) noexcept nogil:
    if p.b.indices.wide and p.is_double:
        return multiply_rows(p, task, scratch, <int64_t*>indices + place, <double*>values + place)
    if p.b.indices.wide:
        return multiply_rows(p, task, scratch, <int64_t*>indices + place, <float*>values + place)
    if p.is_double:
        return multiply_rows(p, task, scratch, <int32_t*>indices + place, <double*>values + place)
    return multiply_rows(p, task, scratch, <int32_t*>indices + place, <float*>values + place)


include "spgemm/queue.pxi"


cdef class Multiplication:
    """Call `prepare`, then `count` if need be, then `multiply`."""

    cdef Product p
    cdef Team team
    cdef readonly int64_t products
    cdef int64_t most_products
    cdef list owners

    def __init__(self, A, B, mask, exclude, int64_t top_k, thread_limit):
        """Find each row's products, and cut tasks."""
        cdef Product* p = &self.p
        cdef int64_t row
        p.a, p.b, p.top_k, self.owners = matrix_of(A), matrix_of(B), top_k, [A, B, mask, exclude]
        p.reach = min(p.b.columns, p.b.edges)
        if mask is not None:
            p.mask = matrix_of(mask)
        if exclude is not None:
            p.exclude = matrix_of(exclude)
        p.products = <int64_t*>self.own(np.empty(2 * p.a.rows, np.int64))
        p.entries = p.products + p.a.rows
        cdef Team team = team_for(p.a.edges // SURVEYED_ENTRIES_PER_THREAD, thread_limit)
        run_team(count_products, p, p.a.rows // SURVEYED_ROWS + 1, team)
        cdef int64_t total = 0, most = 0
        for row in range(p.a.rows):
            total, most = total + p.products[row], max(most, p.products[row])
        self.products, self.most_products = total, most
        total += p.a.edges + ROW_COST * p.a.rows
        cdef int64_t cost = max(min(total // TARGET_TASKS, MOST_TASK_COST), LEAST_TASK_COST)
        most = min(total // cost, p.a.rows) + 2
        p.cuts = <int64_t*>self.own(np.empty(3 * most, np.int64))
        p.rooms, p.counts = p.cuts + most, p.cuts + 2 * most
        cut_tasks(p, cost)
        self.team = team_for(p.tasks // TASKS_PER_THREAD, thread_limit)

    cdef void* own(self, array) except NULL:
        self.owners.append(array)
        return data_of(array)

    @property
    def room(self):
        """The most entries that the result can have."""
        return self.p.room

    def fewest_entries(self, lengths):
        """`lengths` are the counts of distinct columns in B's rows."""
        return fewest_entries(&self.p, <const int64_t*>data_of(lengths))

    def prepare(self, int64_t dense_from):
        cdef Product* p = &self.p
        cdef int64_t most = min(self.most_products, p.reach), threads = self.team.threads
        p.dense_from = dense_from
        p.dense_bytes = 8 * (p.b.columns // 2 + 16) if self.most_products >= dense_from else 0
        p.marks_bytes = 2 * p.dense_bytes if p.mask.rows or p.exclude.rows else 0
        p.table_bytes = <size_t>8 << table_bits(most) if dense_from else 0
        p.list_bytes = 8 * (max(most, <int64_t>BATCH_ROOM) + 2 * GROUP)
        p.scratch_bytes = sizeof(Queue) + 128 + p.dense_bytes + p.marks_bytes + 2 * p.table_bytes
        p.scratch = <char*>self.own(np.zeros(threads * p.scratch_bytes, np.uint8))
        p.lists = <char*>self.own(np.empty(threads * (sizeof(Batch) + 4 * p.list_bytes), np.uint8))

    def count(self):
        """Lower `room` to the columns that the rows reach."""
        cdef Product* p = &self.p
        run_team(count_task, p, p.tasks, self.team)
        p.room = sum([p.rooms[task] for task in range(p.tasks)])

    def multiply(self, a_values, B, b_values, bint sorts_indices, indptr, indices, values):
        """Fill the result's arrays from their start. The last two have an entry more than `room`.

        B's indices have the dtype of `indptr` and `indices`, and all values that of `values`.
        """
        cdef Product* p = &self.p
        cdef int64_t task, most = 0
        p.b, p.sorts_indices, p.is_double = matrix_of(B), sorts_indices, values.itemsize == 8
        p.a_values, p.b_values = data_of(a_values), data_of(b_values)
        p.indptr, p.indices, p.values = data_of(indptr), data_of(indices), data_of(values)
        memset(p.indptr, 0, indptr.itemsize)
        for task in range(p.tasks):
            p.counts[task], most = -1, max(most, p.rooms[task])
        if self.team.threads > 1:
            p.held_room = most + min(8 * most, <int64_t>SPARE_HELD)
            p.held = <char*>self.own(np.empty(self.team.threads * 2 * (p.held_room + 1)))
        run_team(multiply_next_task, p, p.tasks, self.team)
        run_team(write_held, p, self.team.threads, team_for(1, None))
