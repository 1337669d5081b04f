"""This writes a DIA matrix, or the product of two, as CSR with sorted rows and without zeros.

Each diagonal of the result is a sum of terms, and a term is a diagonal of A times one of B. A tile
of rows is summed in cache, once to count its entries and once more to write them. Each entry adds
its products in the order of A's row. Time is O(rows * terms). The module is built once for each
instruction set.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ._driver cimport data_of, number_of
from ._runtime cimport Team, run_team, team_for
from .product cimport *

import numpy as np

from ._driver import empty

ctypedef fused floating:
    float
    double
    float complex
    double complex

# Signed integers wrap round as unsigned ones do.
ctypedef fused number:
    float
    double
    float complex
    double complex
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    TILE_BYTES = 1024  # of one diagonal
    MOST_TILE_ROWS = 256
    WORK_PER_THREAD = 1 << 15  # rows times terms

cdef struct Factor:
    const char* values
    const int64_t* offsets
    int64_t diagonals, stride, columns  # that a diagonal may have values for

cdef struct Diagonals:
    Factor a, b  # b has no values for a conversion
    Number number
    const int64_t* offsets  # of the result, rising
    const int64_t* targets  # the result's diagonal for each term
    const int64_t* order  # of A's diagonals, by offset
    int64_t count, rows, tile_rows, tile_stride
    char* tiles  # one for each thread
    int32_t* indptr  # the first pass leaves each row's count here
    int32_t* indices  # NULL in the first pass
    char* values


cdef inline void add_term(
    Number kind, number* sums, const number* a, const number* b, int64_t count
) noexcept nogil:
    cdef int64_t k
    if number is uint8_t and kind == TRUTH:
        for k in range(count):
            if number is uint8_t:
                sums[k] |= a[k] & b[k]
        return
    for k in range(count):
        if number is uint16_t:  # whose product could overflow a signed int
            sums[k] += <uint32_t>a[k] * b[k]
        else:
            sums[k] += a[k] * b[k]


cdef inline void sum_tile(
    const Diagonals* d, int64_t first_row, int64_t end_row, number* tile
) noexcept nogil:
    cdef int64_t place, i, j, left, right, first, end
    cdef const number* a
    cdef number* sums
    memset(tile, 0, d.count * d.tile_stride * sizeof(number))
    for place in range(d.a.diagonals):
        i = d.order[place]
        for j in range(d.b.diagonals):
            left, right = d.a.offsets[i], d.a.offsets[i] + d.b.offsets[j]
            first = max(first_row, -left, -right)
            end = min(end_row, d.a.columns - left, d.b.columns - right)
            if first >= end:
                continue
            sums = tile + d.targets[i * d.b.diagonals + j] * d.tile_stride + (first - first_row)
            a = <const number*>d.a.values + (i * d.a.stride + first + left)
            if d.b.values == NULL:
                memcpy(sums, a, (end - first) * sizeof(number))
            else:
                add_term(d.number, sums, a,
                         <const number*>d.b.values + (j * d.b.stride + first + right), end - first)


cdef inline bint count_tile(
    const Diagonals* d, const number* tile, int64_t rows, int32_t* target
) noexcept nogil:
    """Return False at a NaN in a product, which a zero that is only padding may have made."""
    cdef int32_t counts[MOST_TILE_ROWS]
    cdef int64_t k, row
    cdef int has_nan = 0
    memset(counts, 0, sizeof(counts))
    for k in range(d.count):
        for row in range(rows):
            counts[row] += tile[k * d.tile_stride + row] != 0
            if number in floating:
                has_nan |= tile[k * d.tile_stride + row] != tile[k * d.tile_stride + row]
    memcpy(target, counts, rows * sizeof(int32_t))
    return not has_nan or d.b.values == NULL


cdef inline bint write_tile(
    const Diagonals* d, const number* tile, int64_t first_row, int64_t end_row
) noexcept nogil:
    """Return False if another thread has changed a count of entries since the first pass."""
    cdef const int64_t* offsets = d.offsets
    cdef int32_t* indices = d.indices
    cdef number* values = <number*>d.values
    cdef int64_t row, k, place, end, count = d.count, stride = d.tile_stride
    cdef number value
    for row in range(first_row, end_row):
        place, end, k = d.indptr[row], d.indptr[row + 1], 0
        if end - place == count:
            for k in range(count):
                values[place + k] = tile[k * stride]
            for k in range(count):
                indices[place + k] = <int32_t>(row + offsets[k])
        else:
            while place < end and k < count:
                value = tile[k * stride]
                indices[place], values[place] = <int32_t>(row + offsets[k]), value
                place, k = place + (value != 0), k + 1
            if place < end:
                return False
        tile += 1
    return True


cdef bint run_tile_as(const Diagonals* d, int64_t first_row, number* tile) noexcept nogil:
    cdef int64_t end_row = min(first_row + d.tile_rows, d.rows)
    sum_tile(d, first_row, end_row, tile)
    if d.indices == NULL:
        return count_tile(d, tile, end_row - first_row, d.indptr + first_row + 1)
    return write_tile(d, tile, first_row, end_row)


cdef bint run_tile(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Diagonals* d = <const Diagonals*>context
    cdef int64_t row = item * d.tile_rows
    cdef char* tile = d.tiles + thread * d.count * 2 * TILE_BYTES
    if d.number == SINGLE:
        return run_tile_as(d, row, <float*>tile)
    if d.number == DOUBLE:
        return run_tile_as(d, row, <double*>tile)
    if d.number == SINGLE_COMPLEX:
        return run_tile_as(d, row, <float complex*>tile)
    if d.number == DOUBLE_COMPLEX:
        return run_tile_as(d, row, <double complex*>tile)
    if d.number == BITS16:
        return run_tile_as(d, row, <uint16_t*>tile)
    if d.number == BITS32:
        return run_tile_as(d, row, <uint32_t*>tile)
    if d.number == BITS64:
        return run_tile_as(d, row, <uint64_t*>tile)
    return run_tile_as(d, row, <uint8_t*>tile)


cdef Factor factor_of(values, offsets, int64_t columns) except *:
    cdef int64_t length = columns if values is None else values.shape[1]
    return Factor(<const char*>data_of(values), <const int64_t*>data_of(offsets), len(offsets),
                  length, min(length, columns))


def multiply(shape, int64_t inner, a, a_offsets, b, b_offsets, thread_limit):
    """Return the values, indices and indptr of A @ B, or None if that needs a closer look.

    The values are contiguous and of one dtype. If `b` is None, B is the identity. The offsets are
    int64 and nobody else's, and they and the count of rows times terms are under 2**31.
    """
    cdef Diagonals d
    cdef int64_t row
    terms = np.add.outer(a_offsets, b_offsets).ravel()
    offsets, order = np.array(sorted(set(terms.tolist())), np.int64), a_offsets.argsort()
    targets, indptr = offsets.searchsorted(terms), np.empty(shape[0] + 1, np.int32)
    d.a, d.b = factor_of(a, a_offsets, inner), factor_of(b, b_offsets, shape[1])
    d.number, d.count, d.rows = number_of(a.dtype), len(offsets), shape[0]
    d.offsets, d.targets = <const int64_t*>data_of(offsets), <const int64_t*>data_of(targets)
    d.order, d.indptr = <const int64_t*>data_of(order), <int32_t*>data_of(indptr)
    d.tile_rows = min(TILE_BYTES // a.itemsize, MOST_TILE_ROWS, d.rows)
    d.tile_stride = d.tile_rows + 64 // a.itemsize  # so that a row's sums fall in different sets
    cdef Team team = team_for(d.rows * len(terms) // WORK_PER_THREAD, thread_limit)
    cdef Py_ssize_t items = (d.rows + d.tile_rows - 1) // d.tile_rows
    tiles = empty((team.threads, d.count * 2 * TILE_BYTES), np.dtype(np.uint8))
    d.tiles, d.indices, d.indptr[0] = <char*>data_of(tiles), NULL, 0
    if not run_team(run_tile, &d, items, team):
        return None
    for row in range(d.rows):
        d.indptr[row + 1] += d.indptr[row]
    values, indices = empty((d.indptr[d.rows],), a.dtype), empty((d.indptr[d.rows],), indptr.dtype)
    d.values, d.indices = <char*>data_of(values), <int32_t*>data_of(indices)
    return (values, indices, indptr) if run_team(run_tile, &d, items, team) else None
