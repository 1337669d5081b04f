"""This sorts the edges of a list into rows, and merges their repeats."""

from libc.stdint cimport int32_t, int64_t, uint64_t

import numpy as np

cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)

cdef enum:
    AHEAD = 32

cdef enum:  # in the order of MERGINGS in _io/options.py
    LAST, SUM, MAX
    # The default. Repeats add up, and so do the two directions of an edge unless they weigh alike.
    MIRRORED


def edges_by_row(
    const int32_t[:, ::1] ends, weights, int64_t size, bint directed, int merging, pool
):
    """Return the data, indices and indptr of a sorted CSR matrix with each edge once.

    Two counts follow them: of the edges that came again, and of those whose mirrors differ.

    `ends` has at least one edge, and numbers under `size`. The edges are dealt into buckets of
    consecutive rows, small enough to sort in cache, as keys of row, column, place in the list
    and side.
    """
    cdef int column_bits = (<object>size).bit_length()
    cdef int place_bits = 0 if weights is None else (<object>ends.shape[0]).bit_length() + 1
    cdef int row_bits = max(min(64 - column_bits - place_bits, column_bits - 8), 0)
    cdef uint64_t low_rows = (1ULL << row_bits) - 1, places = (1ULL << place_bits) - 1
    cdef uint64_t key, row, column
    cdef Py_ssize_t e, side, bucket, count = 0, sides = 1 if directed else 2

    buckets = (size >> row_bits) + 1
    stops = np.zeros(buckets + 1, np.int64)
    cdef int64_t[::1] stop = stops
    keys = np.empty(ends.shape[0] * sides, np.uint64)
    cdef uint64_t[::1] dealt = keys
    with nogil:
        for e in range(ends.shape[0]):
            for side in range(sides if ends[e, 0] != ends[e, 1] else 1):
                stop[(ends[e, side] >> row_bits) + 1] += 1
        for bucket in range(1, stop.shape[0]):
            stop[bucket] += stop[bucket - 1]
        for e in range(ends.shape[0]):
            for side in range(sides if ends[e, 0] != ends[e, 1] else 1):
                row, column = ends[e, side], ends[e, 1 - side]
                key = ((row & low_rows) << column_bits | column) << place_bits
                key |= (2 * e + side) & places
                dealt[stop[row >> row_bits]] = key
                stop[row >> row_bits] += 1

    index_type = np.int32 if len(keys) < 2**31 else np.int64
    data, indices = np.empty(len(keys), np.float32), np.empty(len(keys), np.int32)
    lengths = np.zeros(size + 1, np.int64)
    cdef const float[::1] listed = np.ones(1, np.float32) if weights is None else weights
    cdef float[::1] values = data
    cdef int32_t[::1] columns = indices
    cdef int64_t[::1] length = lengths
    cdef int64_t start = 0, end, repeats = 0, conflicts = 0
    cdef double weight, merged = 0
    cdef double by_side[2]
    cdef int sides_met = 0
    for bucket, _ in enumerate(pool.map(np.ndarray.sort, np.split(keys, stops)[:buckets])):
        end = stop[bucket]
        with nogil:
            for e in range(start, end):
                prefetch(&listed[(dealt[min(e + AHEAD, end - 1)] & places) >> 1])
                key, weight = dealt[e] >> place_bits, listed[(dealt[e] & places) >> 1]
                row = (bucket << row_bits) + (key >> column_bits)
                column = key & ((1ULL << column_bits) - 1)
                if e == start or key != dealt[e - 1] >> place_bits:
                    columns[count], values[count] = <int32_t>column, <float>weight
                    length[row + 1] += 1
                    count, merged, sides_met = count + 1, weight, 0
                    continue
                repeats += directed or row <= column
                if merging != MIRRORED:
                    if merging != LAST:
                        weight = merged + weight if merging == SUM else max(merged, weight)
                    values[count - 1], merged = <float>weight, weight
                    continue
                if sides_met == 0:
                    side = dealt[e - 1] & places & 1
                    by_side[side], by_side[1 - side], sides_met = merged, 0, 1 << side
                side = dealt[e] & places & 1
                by_side[side], sides_met = by_side[side] + weight, sides_met | 1 << side
                if sides_met == 3 and <float>by_side[0] == <float>by_side[1]:
                    values[count - 1] = <float>by_side[0]
                else:
                    values[count - 1] = <float>(by_side[0] + by_side[1])
                    if e + 1 == end or key != dealt[e + 1] >> place_bits:
                        conflicts += sides_met == 3 and row < column
        start = end
    return data[:count], indices[:count], lengths.cumsum().astype(index_type), repeats, conflicts
