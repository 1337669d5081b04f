"""These are the two steps of reading an edge list that NumPy and pandas would be slowest at."""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from ..draws cimport split_mix

import secrets

import numpy as np

cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)

cdef enum:
    AHEAD = 32

cdef enum:  # in the order of MERGINGS in _graphs/files/options.py
    LAST, SUM, MAX


cdef class Numbering:
    """This hash table numbers names, of a fixed count of 8-byte words, by first appearance."""

    cdef readonly Py_ssize_t count
    cdef Py_ssize_t words
    cdef uint64_t seed  # random, so that no file can be made to collide
    cdef uint64_t[:, ::1] slots  # a name's hash, and its number plus 1
    cdef uint64_t[:, ::1] known

    def __init__(self, Py_ssize_t words):
        self.words, self.seed = words, secrets.randbits(64)
        self.slots, self.known = np.zeros((2, 2), np.uint64), np.empty((1, words), np.uint64)

    def names(self):
        return np.asarray(self.known)[: self.count]

    cdef inline uint64_t hash_of(self, const uint64_t* name) noexcept nogil:
        """Hash a name. Names of a single word never collide."""
        cdef uint64_t state = self.seed
        cdef Py_ssize_t k
        for k in range(self.words):
            state = split_mix(state, name[k])
        return state

    cdef int grow(self, Py_ssize_t most) except -1:
        cdef uint64_t[:, ::1] old = self.slots
        cdef uint64_t at, size = 1 << (<object>(2 * most - 1)).bit_length()
        cdef Py_ssize_t k
        known = np.empty((size // 2, self.words), np.uint64)
        known[: self.count] = self.names()
        self.known, self.slots = known, np.zeros((size, 2), np.uint64)
        for k in range(old.shape[0]):
            at = old[k, 0] & (size - 1)
            while old[k, 1] and self.slots[at, 1]:
                at = (at + 1) & (size - 1)
            if old[k, 1]:
                self.slots[at, 0], self.slots[at, 1] = old[k, 0], old[k, 1]
        return 0

    def number(self, const uint64_t[:, ::1] names):
        cdef Py_ssize_t k, size = 8 * self.words, length = names.shape[0]
        if self.count + length >= 2**31:
            raise ValueError("it has too many nodes; expected under 2**31")
        if self.count + length > self.known.shape[0]:
            self.grow(self.count + length)
        result = np.empty(length, np.int32)
        cdef int32_t[::1] numbers = result
        cdef uint64_t* slots = &self.slots[0, 0]
        cdef uint64_t* known = &self.known[0, 0]
        cdef uint64_t* slot
        cdef uint64_t hashed, at, last = self.slots.shape[0] - 1
        cdef uint64_t[::1] hashes = np.zeros(length + AHEAD, np.uint64)
        with nogil:
            for k in range(length):
                hashes[k] = self.hash_of(&names[k, 0])
            for k in range(length):
                prefetch(slots + 2 * (hashes[k + AHEAD] & last))
                if size > 8:
                    at = slots[2 * (hashes[k + AHEAD // 2] & last) + 1]
                    prefetch(known + (at - (at > 0)) * self.words)
                hashed = at = hashes[k]
                while True:
                    slot = slots + 2 * (at & last)
                    if slot[1] == 0:
                        memcpy(known + self.count * self.words, &names[k, 0], size)
                        self.count += 1
                        slot[0], slot[1] = hashed, self.count
                        break
                    if slot[0] == hashed and (
                        size == 8
                        or memcmp(known + (slot[1] - 1) * self.words, &names[k, 0], size) == 0
                    ):
                        break
                    at += 1
                numbers[k] = <int32_t>(slot[1] - 1)
        return result


def edges_by_row(
    const int32_t[:, ::1] ends, weights, int64_t size, bint directed, int merging, pool
):
    """Return the data, indices and indptr of a sorted CSR matrix with each edge once.

    Two counts follow them: of the edges that came again, and of those with another weight.

    `ends` has at least one edge, and numbers under `size`. The edges are dealt into buckets of
    consecutive rows, small enough to sort in cache, as keys of row, column and place in the list.
    """
    cdef int column_bits = (<object>size).bit_length()
    cdef int place_bits = 0 if weights is None else (<object>ends.shape[0]).bit_length()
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
                key = ((row & low_rows) << column_bits | column) << place_bits | e & places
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
    cdef bint counts
    for bucket, _ in enumerate(pool.map(np.ndarray.sort, np.split(keys, stops)[:buckets])):
        end = stop[bucket]
        with nogil:
            for e in range(start, end):
                prefetch(&listed[dealt[min(e + AHEAD, end - 1)] & places])
                key, weight = dealt[e] >> place_bits, listed[dealt[e] & places]
                row = (bucket << row_bits) + (key >> column_bits)
                column = key & ((1ULL << column_bits) - 1)
                if e > start and key == dealt[e - 1] >> place_bits:
                    counts = directed or row <= column
                    repeats += counts
                    conflicts += counts and weight != listed[dealt[e - 1] & places]
                    if merging != LAST:
                        weight = merged + weight if merging == SUM else max(merged, weight)
                else:
                    columns[count] = <int32_t>column
                    length[row + 1] += 1
                    count += 1
                values[count - 1], merged = <float>weight, weight
        start = end
    return data[:count], indices[:count], lengths.cumsum().astype(index_type), repeats, conflicts
