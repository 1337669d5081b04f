"""These are the planner's passes over a checked int32 matrix. Each takes O(rows + edges)."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memset

from .serial cimport check_signals_at

import numpy as np

cdef extern from *:
    int leading_zeros "__builtin_clz" (uint32_t word) nogil

cdef enum:
    MOST_VOTES = 31
    CLUSTER_EDGES = 65536
    STRETCH = 1024


def reuse_times(const int32_t[::1] indptr, const int32_t[::1] indices, const int32_t[::1] order,
                int64_t columns, int shift, int thinning):
    """Count the edges whose column was last seen 2**k to 2**(k + 1) edges before, for each k.

    Rows are taken in `order`, over and over, and 2**shift neighbouring columns count as one. Only
    one in 2**thinning of those is followed. The last count is of the columns seen.
    """
    cdef int64_t[::1] counts = np.zeros(32, np.int64)
    cdef int32_t[:, ::1] seen_at = np.zeros(((columns >> shift) + 1, 2), np.int32)  # last, first
    cdef int32_t[::1] met = np.empty(min(seen_at.shape[0], indices.shape[0]), np.int32)
    cdef int32_t followed[STRETCH]
    cdef uint32_t highest_hash = 0xFFFFFFFFU >> thinning
    cdef int32_t column, before, time, now = 0
    cdef Py_ssize_t k, run, e, first, end, stop, count, seen = 0, rows = indptr.shape[0] - 1
    cdef bint is_ordered = order is not None
    with nogil:
        for run in range(rows if is_ordered else 1):
            first = indptr[order[run]] if is_ordered else 0
            end = indptr[order[run] + 1 if is_ordered else rows]
            while first < end:
                stop, count = min(first + STRETCH, end), 0
                for e in range(first, stop):
                    followed[count] = <int32_t>e
                    count += <uint32_t>(indices[e] >> shift) * 0x9E3779B1U <= highest_hash
                for k in range(count):
                    column, time = indices[followed[k]] >> shift, now + (followed[k] - first) + 1
                    before, seen_at[column, 0] = seen_at[column, 0], time
                    if before:
                        counts[31 - leading_zeros(time - before)] += 1
                    else:
                        seen_at[column, 1], met[seen], seen = time, column, seen + 1
                check_signals_at(now, now + (stop - first))
                now, first = now + (stop - first), stop
        for k in range(seen):
            counts[31 - leading_zeros(now - seen_at[met[k], 0] + seen_at[met[k], 1])] += 1
    counts[31] = seen
    return np.asarray(counts) << thinning


def is_sorted(const int32_t[::1] indptr, const int32_t[::1] indices):
    """Tell whether every row's columns are in order."""
    cdef Py_ssize_t row, e
    cdef bint falls = False
    with nogil:
        for row in range(indptr.shape[0] - 1):
            check_signals_at(indptr[row], indptr[row + 1])
            for e in range(indptr[row] + 1, indptr[row + 1]):
                falls |= indices[e] < indices[e - 1]
    return not falls


def repeated_rows(const int32_t[::1] indptr, const int32_t[::1] indices):
    """Tell for each row whether it has edges, and the same columns as the row before."""
    cdef uint8_t[::1] repeats = np.zeros(indptr.shape[0] - 1, np.uint8)
    cdef Py_ssize_t row, start, length
    with nogil:
        for row in range(1, repeats.shape[0]):
            check_signals_at(indptr[row], indptr[row + 1])
            start, length = indptr[row], indptr[row + 1] - indptr[row]
            repeats[row] = (
                length and length == start - indptr[row - 1]
                and memcmp(&indices[start - length], &indices[start], 4 * length) == 0
            )
    return np.asarray(repeats)


def cluster_order(const int32_t[::1] indptr, const int32_t[::1] indices):
    """Return an order of a square matrix's rows that keeps neighbours together.

    Each placed vertex votes for its neighbours, and the one with the most votes comes next. Votes
    lapse every CLUSTER_EDGES edges, by when the voters' neighbours have left the cache.
    """
    cdef Py_ssize_t k, e, rows = indptr.shape[0] - 1
    cdef int32_t[::1] order = np.empty(rows, np.int32)
    cdef int32_t[::1] votes = np.zeros(rows, np.int32)  # counted from `floor`; -1 once placed
    # A stack of candidates for each count of votes. Entry 0 ends every stack.
    cdef int32_t[::1] candidate = np.empty(CLUSTER_EDGES + 1, np.int32)
    cdef int32_t[::1] below = np.empty(CLUSTER_EDGES + 1, np.int32)
    cdef int32_t tops[MOST_VOTES + 1]
    cdef int32_t vertex, other, count, floor = 0, used = 0, best = 0, unplaced = 0
    cdef int64_t work = 0
    memset(tops, 0, sizeof(tops))
    with nogil:
        for k in range(rows):
            vertex = -1
            while best and (vertex < 0 or votes[vertex] < 0):
                if tops[best]:
                    vertex, tops[best] = candidate[tops[best]], below[tops[best]]
                else:
                    best -= 1
            while vertex < 0 or votes[vertex] < 0:
                vertex, unplaced = unplaced, unplaced + 1
            order[k], votes[vertex] = vertex, -1
            if indptr[vertex + 1] - indptr[vertex] > CLUSTER_EDGES - used:
                floor, used, best = floor + MOST_VOTES, 0, 0
                memset(tops, 0, sizeof(tops))
            check_signals_at(work, work + indptr[vertex + 1] - indptr[vertex] + 1)
            work += indptr[vertex + 1] - indptr[vertex] + 1
            for e in range(indptr[vertex], indptr[vertex + 1]):
                other = indices[e]
                count = max(votes[other] - floor, 0) + 1
                if votes[other] >= 0 and count <= MOST_VOTES and used < CLUSTER_EDGES:
                    used += 1
                    votes[other], candidate[used] = floor + count, other
                    below[used], tops[count], best = tops[count], used, max(best, count)
    return np.asarray(order)


def split_columns(const int32_t[::1] indptr, const int32_t[::1] indices, const int32_t[::1] order,
                  uint32_t block, Py_ssize_t blocks):
    """Sort the edges of the rows in `order` by block of columns, then by row, stably.

    Return each block's indptr, and each edge's column within its block and its former position.
    """
    cdef Py_ssize_t k, e, row, which, place, rows = order.shape[0]
    cdef int32_t[:, ::1] indptrs = np.zeros((blocks, rows + 1), np.int32)
    cdef int32_t[::1] places = np.zeros(blocks, np.int32)
    cdef int32_t[::1] starts, columns, positions
    with nogil:
        for k in range(rows):
            check_signals_at(indptr[order[k]], indptr[order[k] + 1])
            for e in range(indptr[order[k]], indptr[order[k] + 1]):
                places[<uint32_t>indices[e] // block] += 1
    columns, positions = np.empty(np.sum(places), np.int32), np.empty(np.sum(places), np.int32)
    starts = np.cumsum(places, dtype=np.int32) - places
    places[:] = starts
    with nogil:
        for k in range(rows):
            row = order[k]
            check_signals_at(indptr[row], indptr[row + 1])
            for e in range(indptr[row], indptr[row + 1]):
                which = <uint32_t>indices[e] // block
                place = places[which]
                places[which] += 1
                columns[place], positions[place] = indices[e] - which * block, <int32_t>e
            for which in range(blocks):
                indptrs[which, k + 1] = places[which] - starts[which]
    return np.asarray(indptrs), np.asarray(columns), np.asarray(positions)
