"""This draws distinct pairs of vertices that are no edges, with no draw ever rejected for one.

All pairs are numbered in order. A random permutation chooses ranks among the absent ones, and a
pair's number is its rank plus the count of edges before it.
"""

from libc.math cimport sqrt
from libc.stdint cimport int64_t, uint64_t

from .._driver cimport data_of
from .._runtime cimport run_team, team_for
from ..draws cimport below, split_mix

import math

import numpy as np

cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)

cpdef enum Pairs:
    BIPARTITE, DIRECTED, UNDIRECTED

cdef enum:
    ITEM_DRAWS = 256
    DRAWS_PER_THREAD = 4096

cdef struct Draws:
    const int64_t* gaps  # how many absent pairs stand before each edge
    const int64_t* guide  # how many edges stand before each run of 2 ** shift ranks
    int shift, rounds
    Pairs pairs
    uint64_t absent, side, width, seed
    int64_t count
    int64_t* sources
    int64_t* targets


cdef inline void permute(const Draws* d, uint64_t* ranks, Py_ssize_t count) noexcept nogil:
    """Apply a Feistel network to numbers under the square of `side`, as pairs of digits."""
    cdef uint64_t[ITEM_DRAWS] high, low
    cdef uint64_t key, total, side = d.side
    cdef Py_ssize_t k, turn
    for k in range(count):
        high[k], low[k] = ranks[k] // side, ranks[k] % side
    for turn in range(d.rounds):
        key = split_mix(d.seed, turn)
        for k in range(count):
            total = high[k] + below(side, split_mix(key, low[k]))
            high[k], low[k] = low[k], min(total, total - side)
    for k in range(count):
        ranks[k] = high[k] * side + low[k]


cdef inline int64_t edges_before(const Draws* d, int64_t rank) noexcept nogil:
    cdef int64_t half, low = d.guide[rank >> d.shift], size = d.guide[(rank >> d.shift) + 1] - low
    while size > 1:
        half = size >> 1
        low, size = low + half * (d.gaps[low + half] <= rank), size - half
    return low + (d.gaps[low] <= rank)


cdef bint draw_item(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Draws* d = <const Draws*>context
    cdef int64_t k, first = item * ITEM_DRAWS, count = min(<int64_t>ITEM_DRAWS, d.count - first)
    cdef uint64_t[ITEM_DRAWS] ranks
    cdef uint64_t number, source, target
    for k in range(count):
        ranks[k] = first + k
    permute(d, ranks, count)
    for k in range(count):
        while ranks[k] >= d.absent:  # its cycle leads back, so the ranks stay distinct
            permute(d, ranks + k, 1)
        prefetch(d.guide + (ranks[k] >> d.shift))
    for k in range(count):
        prefetch(d.gaps + d.guide[ranks[k] >> d.shift])
    for k in range(count):
        number = ranks[k] + edges_before(d, ranks[k])
        if d.pairs == UNDIRECTED:
            target = <uint64_t>(1.5 + sqrt(2.0 * number))  # never too low, however it rounds
            while target * (target - 1) // 2 > number:
                target -= 1
            source = number - target * (target - 1) // 2
            d.sources[d.count + first + k], d.targets[d.count + first + k] = target, source
        else:
            source, target = number // d.width, number % d.width
            target += (d.pairs == DIRECTED) & (target >= source)
        d.sources[first + k], d.targets[first + k] = source, target
    return True


cdef class AbsentPairs:
    """The pairs that a graph lacks. Its int64 edges are in range, and it has under 2**62 pairs."""

    cdef Draws draws
    cdef object gaps, guide
    cdef readonly object count

    def __init__(self, const int64_t[:, ::1] ends, sources, targets, Pairs pairs):
        cdef int64_t k, low, high, kept = 0, width = targets - (pairs != BIPARTITE)
        room = np.empty(ends.shape[1] + 1, np.int64)
        cdef int64_t[::1] numbers = room
        for k in range(ends.shape[1]):
            low, high = min(ends[0, k], ends[1, k]), max(ends[0, k], ends[1, k])
            if pairs == UNDIRECTED:
                numbers[kept] = high * (high - 1) // 2 + low
            else:
                numbers[kept] = ends[0, k] * width + ends[1, k]
                numbers[kept] -= (pairs == DIRECTED) & (ends[1, k] > ends[0, k])
            kept += (pairs == BIPARTITE) | (low != high)
        room[:kept].sort()
        cdef int64_t number, earlier = -1, distinct = 0
        for k in range(kept):
            number = numbers[k]
            if number != earlier:
                numbers[distinct], distinct, earlier = number - distinct, distinct + 1, number
        self.count = sources * width // (2 if pairs == UNDIRECTED else 1) - distinct
        numbers[distinct] = self.count  # above every rank, so that a search may read it
        cdef int shift = (2 * self.count // (distinct + 1)).bit_length()
        self.gaps, self.guide = room, np.zeros((self.count >> shift) + 2, np.int64)
        cdef int64_t[::1] guide = self.guide
        for k in range(distinct):
            guide[(numbers[k] >> shift) + 1] += 1
        self.guide.cumsum(out=self.guide)
        self.draws.gaps, self.draws.guide = &numbers[0], &guide[0]
        self.draws.pairs, self.draws.shift = pairs, shift
        self.draws.absent, self.draws.width = self.count, max(width, 0)
        side = math.isqrt(self.count) + 1
        # A round leaves two numbers related with a chance of 1 / side, so few digits need many.
        self.draws.side, self.draws.rounds = side, 4 + 32 // max(side.bit_length() - 1, 1)

    def draw(self, ends, uint64_t seed, thread_limit):
        """Fill two rows of int64 with pairs. If they are undirected, half are their mirrors."""
        cdef Draws draws = self.draws
        cdef int64_t count = ends.shape[1] // (2 if draws.pairs == UNDIRECTED else 1)
        draws.count, draws.seed = count, seed
        draws.sources, draws.targets = <int64_t*>data_of(ends[0]), <int64_t*>data_of(ends[1])
        cdef Py_ssize_t items = (count + ITEM_DRAWS - 1) // ITEM_DRAWS
        run_team(draw_item, &draws, items, team_for(count // DRAWS_PER_THREAD, thread_limit))
