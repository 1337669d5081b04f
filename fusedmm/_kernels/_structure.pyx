"""The planner's passes over a checked matrix with int32 indices. Each takes O(rows + edges)."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memset

import numpy as np

cdef extern from *:
    int leading_zeros "__builtin_clz" (uint32_t word) nogil

cdef enum:
    MOST_VOTES = 31
    CLUSTER_EDGES = 65536


def reuse_times(const int32_t[::1] indptr, const int32_t[::1] indices, const int32_t[::1] order,
                int64_t columns, int shift):
    """Count the edges whose column was last seen 2**k to 2**(k + 1) edges before, for each k.

    Rows are taken in `order`, over and over, and 2**shift neighbouring columns count as one. The
    last count is of the columns seen.
    """
    cdef int64_t[::1] counts = np.zeros(32, np.int64)
    cdef int32_t[::1] seen_at = np.zeros((columns >> shift) + 1, np.int32)
    cdef int32_t[::1] first_at = np.empty_like(seen_at)
    cdef int32_t column, before, now = 0
    cdef Py_ssize_t k, row, e
    cdef bint is_ordered = order is not None
    with nogil:
        for k in range(indptr.shape[0] - 1):
            row = order[k] if is_ordered else k
            for e in range(indptr[row], indptr[row + 1]):
                column, now = indices[e] >> shift, now + 1
                before, seen_at[column] = seen_at[column], now
                if before:
                    counts[31 - leading_zeros(now - before)] += 1
                else:
                    first_at[column] = now
        for k in range(seen_at.shape[0]):
            if seen_at[k]:
                counts[31 - leading_zeros(now - seen_at[k] + first_at[k])] += 1
                counts[31] += 1
    return np.asarray(counts)


def is_sorted(const int32_t[::1] indptr, const int32_t[::1] indices):
    """Whether no row's columns ever fall."""
    cdef Py_ssize_t row, e
    cdef bint falls = False
    with nogil:
        for row in range(indptr.shape[0] - 1):
            for e in range(indptr[row] + 1, indptr[row + 1]):
                falls |= indices[e] < indices[e - 1]
    return not falls


def repeated_rows(const int32_t[::1] indptr, const int32_t[::1] indices):
    """Whether each row has edges, and the same columns as the row before."""
    cdef uint8_t[::1] repeats = np.zeros(indptr.shape[0] - 1, np.uint8)
    cdef Py_ssize_t row, start, length
    with nogil:
        for row in range(1, repeats.shape[0]):
            start, length = indptr[row], indptr[row + 1] - indptr[row]
            repeats[row] = (
                length and length == start - indptr[row - 1]
                and memcmp(&indices[start - length], &indices[start], 4 * length) == 0
            )
    return np.asarray(repeats)


def cluster_order(const int32_t[::1] indptr, const int32_t[::1] indices):
    """An order of a square matrix's rows that keeps neighbours together.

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
            for e in range(indptr[order[k]], indptr[order[k] + 1]):
                places[<uint32_t>indices[e] // block] += 1
    columns, positions = np.empty(np.sum(places), np.int32), np.empty(np.sum(places), np.int32)
    starts = np.cumsum(places, dtype=np.int32) - places
    places[:] = starts
    with nogil:
        for k in range(rows):
            row = order[k]
            for e in range(indptr[row], indptr[row + 1]):
                which = <uint32_t>indices[e] // block
                place = places[which]
                places[which] += 1
                columns[place], positions[place] = indices[e] - which * block, <int32_t>e
            for which in range(blocks):
                indptrs[which, k + 1] = places[which] - starts[which]
    return np.asarray(indptrs), np.asarray(columns), np.asarray(positions)


def fill_slices(const int32_t[::1] indptr, const int32_t[::1] indices, const int32_t[:, ::1] rows,
                const int32_t[::1] steps):
    """`rows` are each slice's, longest first and -1 for none, and `steps` is the slices' indptr.

    Return each slot's column and position, which is -1 for padding, and each slice's lowest and
    highest column.
    """
    cdef Py_ssize_t which, lane, step, e, end, row, slices = rows.shape[0], height = rows.shape[1]
    cdef int32_t[:, ::1] columns = np.empty((steps[slices], height), np.int32)
    cdef int32_t[:, ::1] positions = np.empty((steps[slices], height), np.int32)
    cdef int32_t[:, ::1] ends = np.zeros((2, slices), np.int32)
    cdef int32_t column, low, high
    with nogil:
        for which in range(slices):
            if steps[which] == steps[which + 1]:
                continue
            column = low = high = indices[indptr[rows[which, 0]]]
            for lane in range(height):
                row = rows[which, lane]
                e, end = indptr[max(row, 0)], indptr[row + 1]
                for step in range(steps[which], steps[which + 1]):
                    column = indices[e] if e < end else column
                    columns[step, lane], positions[step, lane] = column, e if e < end else -1
                    low, high, e = min(low, column), max(high, column), e + 1
            ends[0, which], ends[1, which] = low, high
    return np.asarray(columns), np.asarray(positions), *np.asarray(ends)


def find_diagonals(const int32_t[::1] indptr, const int32_t[::1] indices, int64_t columns,
                   int32_t height, Py_ssize_t every):
    """Give each diagonal that crosses a slice of `height` rows a step, in one slice out of `every`.

    Return the slices' indptr, each step's first column, and the slot of each edge visited.
    """
    cdef Py_ssize_t k, row, e, step, diagonal, count = 0, edges = 0, rows = indptr.shape[0] - 1
    cdef Py_ssize_t slices = (rows + height * every - 1) // (height * every)
    cdef int32_t[::1] steps = np.zeros(slices + 1, np.int32)
    cdef int32_t[::1] step_after = np.zeros(columns + height, np.int32)  # by first column
    cdef int32_t[::1] firsts = np.empty(indices.shape[0], np.int32)
    cdef int32_t[::1] last_row = np.empty(indices.shape[0], np.int32)  # of each step
    cdef int64_t[::1] slots = np.empty(indices.shape[0], np.int64)
    with nogil:
        for k in range(slices):
            for row in range(k * every * height, min((k * every + 1) * height, rows)):
                for e in range(indptr[row], indptr[row + 1]):
                    diagonal = <Py_ssize_t>indices[e] - row % height + height
                    step = step_after[diagonal] - 1
                    if step < steps[k] or last_row[step] == row:  # or a duplicate has the slot
                        step, count = count, count + 1
                        step_after[diagonal], firsts[step] = count, diagonal - height
                    last_row[step], slots[edges] = row, step * height + row % height
                    edges += 1
            steps[k + 1] = count
    return np.asarray(steps), np.array(firsts[:count]), np.asarray(slots[:edges])
