"""This multiplies sparse matrices row by row (Gustavson). Every structure has been checked.

Indices may be unsorted and may repeat. Each entry adds its products in the order of A's row,
whichever accumulator it is in; a dot product adds them in the order of B's column.
Time is O(rows + products), and less under a mask (masks.pxi) or a bar (pruning.pxi).
"""

from libc.float cimport DBL_EPSILON, DBL_MAX, DBL_MIN, FLT_EPSILON, FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport (
    UINT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t,
)
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcmp, memcpy, memset

from ._driver cimport data_of, matrix_of, number_of
from ._runtime cimport Team, Work, keep_going, run_team, team_for, wait_for_others
from .atomics cimport atomic_add, atomic_load, atomic_store, peek, poke
from .job cimport Indices, Matrix, index_at
from .product cimport BITS32, DOUBLE, DOUBLE_COMPLEX, SINGLE, SINGLE_COMPLEX, Number

import numpy as np

from ._driver import empty

cdef extern from "simd/scalar.h" nogil:
    void prefetch "__builtin_prefetch" (const void* address)
    bint likely "fm_likely" (bint condition)
    int64_t in_register "fm_word_in_register" (int64_t word)
    const void* not_null "fm_not_null" (const void* address)
    bint has_zero_floats "fm_has_zero_floats" (const float* values, int64_t count)
    bint has_zero_doubles "fm_has_zero_doubles" (const double* values, int64_t count)
    bint has_float_above "fm_has_float_above" (const float* values, int count, float least)
    bint has_double_above "fm_has_double_above" (const double* values, int count, double least)
    void add_floats_to_four "fm_add_floats_to_four" (
        float* sums, const float* scales, const float* factors, int64_t stride, int depth
    )
    void add_doubles_to_four "fm_add_doubles_to_four" (
        double* sums, const double* scales, const double* factors, int64_t stride, int depth
    )
    void add_words_to_four "fm_add_words_to_four" (
        uint32_t* sums, const uint32_t* scales, const uint32_t* factors, int64_t stride, int depth
    )
    # `place` unless it is under `first`; then `end`, which moves on.
    uint32_t take_place "fm_take_place" (uint32_t place, uint32_t first, uint32_t* end)

ctypedef fused index:
    int32_t
    int64_t

# Only real numbers can be filtered.
ctypedef fused real:
    float
    double

ctypedef fused complex_number:
    float complex
    double complex

# Signed integers wrap round as unsigned ones do.
ctypedef fused number:
    float
    double
    float complex
    double complex
    uint32_t
    uint64_t

cdef enum:
    SURVEYED_ROWS = 1024  # in one item
    SURVEYED_ENTRIES_PER_THREAD = 16384
    SPARE_HELD = 1 << 19  # entries
    ROW_COST = 8  # in products
    TARGET_TASKS = 256
    LEAST_TASK_COST = 4096
    MOST_TASK_COST = 1 << 15  # so that a held result stays in cache
    TASKS_PER_THREAD = 2

cdef struct Postings:  # see postings.pxi
    const int64_t* ranked  # B's rows
    const int64_t* ranks
    void* columns
    void* values
    uint8_t* levels
    float* tails  # in B's own order, while the others are built
    double* squares  # for each column, two numbers
    float longest  # of the columns' norms

cdef struct ThreadBuffer:  # see buffers.pxi
    char* indices
    char* values
    int64_t count, room
    char padding[96]

cdef struct Term:  # see pruning.pxi
    int64_t start, end, stop  # B's row, and the end of the part that is summed
    double tail

cdef struct Product:
    Matrix a, b, mask, exclude  # the last two have no rows if they are not given
    const void* a_values
    const void* b_values
    Number number
    size_t value_bytes
    bint sorts_indices, is_double
    int64_t top_k  # -1 keeps all
    bint has_threshold
    double threshold  # -inf if there is none
    int64_t reach  # the most columns that a row can have

    Matrix by_column  # B's transpose, for dot products; it has no rows if there are none
    const void* by_column_values
    bint sums_under_mask
    Postings postings
    double cutoff_share  # of the bar; 0 if rows are not pruned
    bint has_first_round

    int64_t* products  # for each row
    int64_t* entries  # that each row keeps

    int64_t* cuts  # each task's first row
    int64_t* rooms  # the most entries that each task can give
    int64_t* counts  # each task's entries; -1 until it is done
    int64_t tasks, threads, room, held_room
    int64_t capacity  # of the result's arrays, which may be under `room`
    ThreadBuffer* buffers
    char* held  # two arrays of `held_room` entries, and a spare one, for each thread
    void* indptr
    void* indices
    void* values

    int64_t dense_from  # products; a row with fewer is hashed
    char* scratch  # zeroed; each row leaves the marks and the hash table so
    char* lists
    size_t scratch_bytes, dense_bytes, marks_bytes, table_bytes, list_bytes, panel_bytes
    char* tables  # zeroed; for masks and pruning
    size_t column_sums_bytes, spread_bytes, most_terms
    char padding[128]
    int64_t next_task, buffered, saved, has_overflowed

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
    void* panel_sums
    void* held_indices  # of finished tasks that have no place yet
    void* held_values
    ThreadBuffer* buffer
    void* column_sums
    void* spread  # a value for each column of A
    Term* terms
    void* term_ranks
    void* term_weights


cdef inline size_t tables_bytes(const Product* p) noexcept nogil:
    return p.column_sums_bytes + p.spread_bytes + p.most_terms * (sizeof(Term) + 16)


cdef inline size_t lists_bytes(const Product* p) noexcept nogil:
    return sizeof(Batch) + 4 * p.list_bytes + p.panel_bytes


cdef inline size_t held_bytes(const Product* p) noexcept nogil:
    return (8 + max(p.value_bytes, <size_t>8)) * (p.held_room + 1)


cdef inline Scratch scratch_of(const Product* p, Py_ssize_t thread) noexcept nogil:
    cdef char* queue = p.scratch + thread * p.scratch_bytes
    cdef char* table = queue + sizeof(Queue) + sizeof(int64_t)
    cdef char* keys = table + p.dense_bytes + p.marks_bytes
    cdef char* batch = p.lists + thread * lists_bytes(p)
    cdef char* listed = batch + sizeof(Batch)
    cdef char* held = p.held + thread * held_bytes(p)
    cdef char* sums = p.tables + thread * tables_bytes(p)
    cdef char* terms = sums + p.column_sums_bytes + p.spread_bytes
    cdef char* ranks = terms + p.most_terms * sizeof(Term)
    cdef ThreadBuffer* buffer = NULL if p.buffers == NULL else p.buffers + thread
    return Scratch(
        <Queue*>queue, <Batch*>batch, <int64_t*>table - 1, <uint32_t*>table, table + p.dense_bytes,
        keys, keys + p.table_bytes, listed, listed + p.list_bytes, listed + 2 * p.list_bytes,
        listed + 3 * p.list_bytes, <void*>(<uintptr_t>(listed + 4 * p.list_bytes + 63) // 64 * 64),
        held, held + 8 * (p.held_room + 1), buffer, sums, sums + p.column_sums_bytes,
        <Term*>terms, ranks, ranks + 8 * p.most_terms,
    )


cdef inline (int64_t, int64_t) span(const Matrix* matrix, int64_t row) noexcept nogil:
    return index_at(matrix.indptr, row), index_at(matrix.indptr, row + 1)


cdef inline bint is_filtered(const Product* p) noexcept nogil:
    return p.mask.rows or p.exclude.rows or p.top_k >= 0 or p.has_threshold


cdef inline bint is_interrupted(int64_t* unwatched, int64_t products) noexcept nogil:
    unwatched[0] += products
    if unwatched[0] < WATCHED_PRODUCTS:
        return False
    unwatched[0] = 0
    return not keep_going()


cdef inline bint repeats_row_before(const Matrix* matrix, int64_t row) noexcept nogil:
    """Tell whether the row has the columns of the one before, as within a finite element's node."""
    cdef int64_t start, end, size = 8 if matrix.indices.wide else 4
    start, end = span(matrix, row)
    cdef const char* own = <const char*>matrix.indices.data + start * size
    cdef int64_t length = (end - start) * size
    return (
        end - start > 4 and index_at(matrix.indptr, row - 1) == 2 * start - end
        and (own - length)[0] == own[0] and memcmp(own - length, own, length) == 0
    )


include "spgemm/accumulators.pxi"
include "spgemm/panels.pxi"
include "spgemm/counts.pxi"
include "spgemm/filters.pxi"
include "spgemm/masks.pxi"
include "spgemm/postings.pxi"
include "spgemm/pruning.pxi"
include "spgemm/buffers.pxi"


cdef inline int64_t finish_row(
    const Product* p, int64_t row, Scratch scratch, int64_t count, index* indices, number* values
) noexcept nogil:
    if number in real:
        if p.has_threshold:
            count = keep_above(<number>p.threshold, count, indices, values)
        if ((p.mask.rows and not p.sums_under_mask) or p.exclude.rows) and count:
            count = filter_row(p, row, scratch, count, indices, values)
        if p.top_k >= 0:
            count = keep_best(p.top_k, count, indices, values)
    if p.sorts_indices:
        sort_entries(False, count, indices, values)
    return count


cdef inline int64_t sum_wanted_entries(
    const Product* p, int64_t row, Scratch* scratch, index* indices, number* values
) noexcept nogil:
    """Sum only what the filters may keep of a row. Return the count, or -1 to sum all of it."""
    cdef int64_t cost
    if number in real:
        if room_of(p, row) == 0:
            return 0
        if p.sums_under_mask:
            return sum_masked_row(p, row, scratch[0], indices, values)
        if p.cutoff_share:
            return prune_row(p, row, scratch, indices, values, &cost)
    return -1


cdef int64_t multiply_rows(
    const Product* p, Py_ssize_t task, Scratch scratch, index* indices, number* values
) noexcept nogil:
    """Return the count of entries, or -1 if a thread's buffer cannot grow."""
    cdef int64_t end, count, made, place = 0, row = p.cuts[task]
    cdef bint is_staged = is_filtered(p)
    cdef index* row_indices
    cdef number* row_values
    cdef LastRow last = LastRow(0, 0, 0)
    cdef Panel panel = Panel(0, 0, 0)
    while row < p.cuts[task + 1]:
        row_indices = <index*>scratch.row_indices if is_staged else indices + place
        row_values = <number*>scratch.row_values if is_staged else values + place
        end = row + 1
        count = sum_wanted_entries(p, row, &scratch, row_indices, row_values) if is_staged else -1
        if count >= 0 or p.cutoff_share:  # the filters may have used the scratch
            panel.end_row = last.products = 0
        if count >= 0:
            p.entries[row] = count
        elif p.products[row] < p.dense_from:
            p.entries[row] = hash_row(p, row, scratch, row_indices, row_values)
        elif row < panel.end_row or starts_panel(p, row, p.cuts[task + 1]):
            p.entries[row] = sum_panel_row(p, row, p.cuts[task + 1], &scratch, &panel, row_indices,
                                           row_values)
        elif p.products[row] <= BATCH:
            end = sum_short_rows(p, row, p.cuts[task + 1], scratch, &last, row_indices, row_values)
        else:
            p.entries[row] = sum_long_row(p, row, scratch, row_indices, row_values)
        while row < end:
            made = count = p.entries[row]
            if is_staged or p.sorts_indices:
                p.entries[row] = count = finish_row(p, row, scratch, made, row_indices, row_values)
            if scratch.buffer != NULL:
                if not append_entries(scratch.buffer, count, row_indices, row_values):
                    return -1
            elif is_staged:
                memcpy(indices + place, row_indices, count * sizeof(index))
                memcpy(values + place, row_values, count * sizeof(number))
            row_indices, row_values = row_indices + made, row_values + made
            place, row = place + count, row + 1
    return place


cdef inline int64_t multiply_with(
    const Product* p, Py_ssize_t task, Scratch scratch, index* indices, void* values
) noexcept nogil:
    if p.number == SINGLE:
        return multiply_rows(p, task, scratch, indices, <float*>values)
    if p.number == DOUBLE:
        return multiply_rows(p, task, scratch, indices, <double*>values)
    if p.number == SINGLE_COMPLEX:
        return multiply_rows(p, task, scratch, indices, <float complex*>values)
    if p.number == DOUBLE_COMPLEX:
        return multiply_rows(p, task, scratch, indices, <double complex*>values)
    if p.number == BITS32:
        return multiply_rows(p, task, scratch, indices, <uint32_t*>values)
    return multiply_rows(p, task, scratch, indices, <uint64_t*>values)


cdef int64_t multiply_task(
    const Product* p, Py_ssize_t task, Scratch scratch, void* indices, void* values, int64_t place
) noexcept nogil:
    values = <char*>values + place * p.value_bytes
    if p.b.indices.wide:
        return multiply_with(p, task, scratch, <int64_t*>indices + place, values)
    return multiply_with(p, task, scratch, <int32_t*>indices + place, values)


include "spgemm/queue.pxi"
include "spgemm/passes.pxi"
include "spgemm/repeats.pxi"
