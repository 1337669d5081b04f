"""The passes of a sparse product, row by row (Gustavson). Every structure has been checked.

Indices may be unsorted and may repeat. Each entry adds its products in the order of A's row,
whichever accumulator it is in. Time is O(rows + products).
"""

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from ._driver cimport Team, data_of, matrix_of, run_team, team_for
from .job cimport Matrix, index_at

import numpy as np

cdef extern from *:
    void prefetch "__builtin_prefetch" (const void* address) nogil

ctypedef fused index:
    int32_t
    int64_t

ctypedef fused real:
    float
    double

cdef enum:
    SURVEYED_ROWS = 1024  # in one item
    SPARE_HELD = 1 << 19  # entries
    AHEAD = 4  # entries of A; B's rows are short, and each starts with a cache miss

# A run of one row's columns that share all but their five lowest bits.
cdef struct Word:
    uint32_t place, bits

cdef struct Product:
    Matrix a, b, mask, exclude  # the last two have no rows if they are not given
    const void* a_values
    const void* b_values
    bint b_is_sorted, sorts_indices, is_double
    int64_t top_k  # -1 keeps all

    int64_t* word_starts
    Word* words  # B's rows; NULL unless they shrink by it
    int64_t* products  # for each row
    int64_t* entries  # for each row: first a lower bound, then a count, then what was kept

    const int64_t* cuts  # each task's first row
    const int64_t* starts  # each row's place in the result, if every row filled its room
    int64_t* counts  # each task's entries; -1 until it is done
    int64_t tasks, next_task, room, held_room
    char* held  # two arrays of `held_room` entries for each thread
    void* indices
    void* values

    int64_t dense_from  # products; a row with fewer is hashed
    int64_t merged_up_to  # entries of A's row
    char* scratch  # zeroed, and left so by each row
    size_t scratch_bytes, dense_bytes, table_bytes, list_bytes

# One thread's memory. Its parts are wide enough for any index and value.
cdef struct Scratch:
    void* dense  # one number for each column
    void* keys  # a hash table of columns plus 1
    void* sums  # its values
    void* listed  # the columns or slots that are in use
    void* row_indices
    void* row_values
    void* held_indices  # of finished tasks that have no place yet
    void* held_values


cdef inline Scratch scratch_of(const Product* p, Py_ssize_t thread) noexcept nogil:
    cdef char* dense = p.scratch + thread * p.scratch_bytes
    cdef char* keys = dense + p.dense_bytes
    cdef char* listed = keys + 2 * p.table_bytes
    cdef char* held = p.held + 16 * thread * p.held_room
    return Scratch(
        dense, keys, keys + p.table_bytes, listed, listed + p.list_bytes, listed + 2 * p.list_bytes,
        held, held + 8 * p.held_room,
    )


cdef inline (int64_t, int64_t) span(const Matrix* matrix, int64_t row) noexcept nogil:
    return index_at(matrix.indptr, row), index_at(matrix.indptr, row + 1)


cdef inline (int64_t, int64_t) b_span(const Product* p, int64_t entry) noexcept nogil:
    """The row of B that this entry of A multiplies."""
    return span(&p.b, index_at(p.a.indices, entry))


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


include "accumulators.pxi"
include "spgemm_counts.pxi"
include "spgemm_filters.pxi"


cdef inline int64_t multiply_rows(
    const Product* p, Py_ssize_t task, Scratch scratch, index* indices, real* values
) noexcept nogil:
    cdef int64_t row, start, end, count, listed = -1, place = 0
    cdef bint is_filtered = p.mask.rows or p.exclude.rows
    cdef bint is_staged = is_filtered or p.top_k >= 0
    cdef index* row_indices = <index*>scratch.row_indices
    cdef real* row_values = <real*>scratch.row_values
    for row in range(p.cuts[task], p.cuts[task + 1]):
        start, end = span(&p.a, row)
        if not is_staged:
            row_indices, row_values = indices + place, values + place
        if p.starts[row] == p.starts[row + 1]:
            count, listed = 0, -1
        elif end - start <= p.merged_up_to:
            count, listed = merge_row(p, start, end, row_indices, row_values), -1
        elif p.products[row] < p.dense_from:
            count, listed = hash_row(p, row, scratch, row_indices, row_values), -1
        else:
            count = dense_row(p, row, scratch, &listed, row_indices, row_values)
        if is_filtered and count:
            count = filter_row(p, row, scratch, count, row_indices, row_values)
        if p.top_k >= 0:
            count = keep_best(p.top_k, count, row_indices, row_values)
        if p.sorts_indices:
            sort_entries(False, count, row_indices, row_values)
        if is_staged:
            memcpy(indices + place, row_indices, count * sizeof(index))
            memcpy(values + place, row_values, count * sizeof(real))
        p.entries[row] = count
        place += count
    return place


cdef int64_t multiply_task(
    const Product* p, Py_ssize_t task, Scratch scratch, int64_t place
) noexcept nogil:
    cdef int32_t* narrow = <int32_t*>scratch.held_indices + place
    cdef int64_t* wide = <int64_t*>scratch.held_indices + place
    cdef float* singles = <float*>scratch.held_values + place
    cdef double* doubles = <double*>scratch.held_values + place
    if p.b.indices.wide and p.is_double:
        return multiply_rows(p, task, scratch, wide, doubles)
    if p.b.indices.wide:
        return multiply_rows(p, task, scratch, wide, singles)
    if p.is_double:
        return multiply_rows(p, task, scratch, narrow, doubles)
    return multiply_rows(p, task, scratch, narrow, singles)


include "spgemm_queue.pxi"


cdef class Multiplication:
    """Call `prepare`, then `count` if need be, then `multiply`."""

    cdef Product p
    cdef Team team
    cdef readonly object products, entries
    cdef object word_starts, cuts, scratch

    def __init__(self, A, B, int threads):
        """Find each row's products, and a lower bound on its entries if B's rows are sorted."""
        self.p.a, self.p.b = matrix_of(A), matrix_of(B)
        self.products, self.entries = np.empty((2, A.shape[0]), np.int64)
        self.word_starts = np.zeros(B.shape[0] + 1, np.int64)
        self.p.products = <int64_t*>data_of(self.products)
        self.p.entries = <int64_t*>data_of(self.entries)
        self.p.word_starts = <int64_t*>data_of(self.word_starts)
        self.p.b_is_sorted = True
        cdef Team team = team_for(threads, lambda: threads)
        run_team(survey_b, &self.p, self.p.b.rows // SURVEYED_ROWS + 1, team)
        run_team(survey_a, &self.p, self.p.a.rows // SURVEYED_ROWS + 1, team)

    @property
    def b_is_sorted(self):
        """Strictly, so without duplicates."""
        return self.p.b_is_sorted

    def prepare(self, cuts, int threads, int64_t dense_from, int64_t merged_up_to):
        cdef int64_t most = self.products.max(), columns = self.p.b.columns
        cdef int64_t listed = min(most, 2 * columns + self.p.b.edges)  # see dense_row
        self.p.cuts, self.p.tasks = <int64_t*>data_of(cuts), len(cuts) - 1
        self.team = team_for(threads, lambda: threads)
        self.cuts, self.p.dense_from = cuts, dense_from
        self.p.merged_up_to = merged_up_to if self.p.b_is_sorted else 0
        self.p.dense_bytes = 8 * columns + 64 if most >= dense_from else 0
        self.p.table_bytes = <size_t>8 << table_bits(min(most, columns))
        self.p.list_bytes = 8 * listed + 64
        self.p.scratch_bytes = self.p.dense_bytes + 2 * self.p.table_bytes + 3 * self.p.list_bytes
        self.scratch = np.zeros(threads * self.p.scratch_bytes, np.uint8)
        self.p.scratch = <char*>data_of(self.scratch)

    def counts_quickly(self):
        """If B's columns come in runs, many are counted at once."""
        cdef int64_t words = self.word_starts.sum(), edges = self.p.b.edges
        return self.p.dense_bytes > 0 and 3 * words <= edges and 4 * edges <= self.products.sum()

    def count(self):
        """Set `entries` to the columns that each row reaches."""
        if self.counts_quickly():
            np.cumsum(self.word_starts, out=self.word_starts)
            words = np.empty(self.p.word_starts[self.p.b.rows], np.uint64)
            self.p.words = <Word*>data_of(words)
            run_team(pack_b, &self.p, self.p.b.rows // SURVEYED_ROWS + 1, self.team)
        run_team(count_task, &self.p, self.p.tasks, self.team)
        self.p.words = NULL

    def multiply(
        self, a_values, B, b_values, mask, exclude, int64_t top_k, bint sorts_indices, starts,
        indices, values,
    ):
        """Fill the result's arrays from their start, and set `entries` to what each row kept.

        B's indices have the dtype of `indices`, and all values that of `values`.
        """
        if mask is not None:
            self.p.mask = matrix_of(mask)
        if exclude is not None:
            self.p.exclude = matrix_of(exclude)
        self.p.b, self.p.starts = matrix_of(B), <int64_t*>data_of(starts)
        self.p.a_values, self.p.b_values = data_of(a_values), data_of(b_values)
        self.p.top_k, self.p.sorts_indices = top_k, sorts_indices
        self.p.indices, self.p.values = data_of(indices), data_of(values)
        self.p.room, self.p.is_double = len(values), values.itemsize == 8
        cdef int64_t most = np.diff(starts[self.cuts]).max()
        self.p.held_room = most + min(2 * most, <int64_t>SPARE_HELD)
        held, counts = np.empty((self.team.threads, 2, self.p.held_room)), np.full(self.p.tasks, -1)
        self.p.held, self.p.counts = <char*>data_of(held), <int64_t*>data_of(counts)
        run_team(multiply_tasks, &self.p, self.team.threads, self.team)
