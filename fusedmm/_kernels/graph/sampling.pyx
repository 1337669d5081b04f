"""This samples the edges of chosen rows. The draws follow the seed, whatever the threads."""

from libc.math cimport INFINITY, log
from libc.stdint cimport int32_t, int64_t, uint64_t

from .._driver cimport data_of
from .._runtime cimport Team, run_team, team_for
from ..draws cimport below, fraction, place_of, split_mix
from ..job cimport Indices, index_at

import numpy as np

cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)

cdef enum:
    ITEM_ROWS = 256
    ROWS_PER_THREAD = 1024
    AHEAD = 16

cdef struct Hop:
    Indices indptr, indices, ids  # `ids` are the edges' own numbers; or NULL
    const int64_t* times  # of each edge, rising within a row; or NULL
    const double* weights  # of each edge; or NULL
    const double* running  # the sum of a row's weights up to each edge
    const int64_t* rows
    const int64_t* deadlines  # of each of `rows`
    int64_t row_count, most
    bint replaces, takes_last
    uint64_t seed
    int64_t* ranges  # each row's first edge that may be drawn, and their number
    int64_t* starts  # of each row's draws
    int64_t* edges
    int64_t* columns
    int64_t* owners  # the place of each edge's row in `rows`
    double* keys


cdef bint count_item(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Hop* hop = <const Hop*>context
    cdef int64_t k, first, stop, low, middle, count
    for k in range(item * ITEM_ROWS, min((item + 1) * ITEM_ROWS, hop.row_count)):
        first, stop = index_at(hop.indptr, hop.rows[k]), index_at(hop.indptr, hop.rows[k] + 1)
        low = first if hop.times else stop
        while low < stop:
            middle = (low + stop) // 2
            if hop.times[middle] <= hop.deadlines[k]:
                low = middle + 1
            else:
                stop = middle
        if hop.takes_last and hop.most >= 0:
            first = max(first, stop - hop.most)
        count = stop - first
        hop.ranges[2 * k], hop.ranges[2 * k + 1] = first, count
        if hop.most >= 0 and count and hop.replaces:
            count = hop.most if not hop.weights or hop.running[stop - 1] > 0 else 0
        elif hop.most >= 0:
            count = min(count, hop.most)
        hop.starts[k + 1] = count
    return True


cdef void draw_distinct(uint64_t seed, int64_t size, int64_t count, int64_t* out) noexcept nogil:
    """Draw distinct places by Floyd's algorithm, unless a look at every edge would cost less."""
    cdef int64_t k, earlier, pick, taken = 0
    if count * count < 16 * size:
        for k in range(count):
            pick = below(size - count + k + 1, split_mix(seed, k))
            for earlier in range(k):
                pick = size - count + k if out[earlier] == pick else pick
            out[k] = pick
        return
    for k in range(size):
        if taken < count and <int64_t>below(size - k, split_mix(seed, k)) < count - taken:
            out[taken] = k
            taken += 1


cdef void draw_by_weight(
    uint64_t seed, const double* weights, int64_t size, int64_t count, int64_t* out, double* keys
) noexcept nogil:
    """Draw the places with the least exponential variates, after Efraimidis and Spirakis.

    The variates' rates are the weights.
    """
    cdef int64_t k, place
    cdef double key
    for k in range(size):
        key = -log(fraction(split_mix(seed, k))) / weights[k] if weights[k] > 0 else INFINITY
        if k >= count and key >= keys[count - 1]:
            continue
        place = min(k, count - 1)
        while place and keys[place - 1] > key:
            keys[place], out[place] = keys[place - 1], out[place - 1]
            place -= 1
        keys[place], out[place] = key, k


cdef void draw_row(const Hop* hop, int64_t row) noexcept nogil:
    cdef int64_t k, first = hop.ranges[2 * row], size = hop.ranges[2 * row + 1]
    cdef int64_t start = hop.starts[row], count = hop.starts[row + 1] - start
    cdef int64_t* out = hop.edges + start
    cdef uint64_t drawn, seed = split_mix(hop.seed, row)
    if hop.replaces and hop.most >= 0:
        for k in range(count):
            drawn = split_mix(seed, k)
            if hop.weights:
                out[k] = place_of(hop.running + first, size, drawn)
            else:
                out[k] = below(size, drawn)
    elif count == size:
        for k in range(count):
            out[k] = k
    elif hop.weights and count:
        draw_by_weight(seed, hop.weights + first, size, count, out, hop.keys + start)
    elif count:
        draw_distinct(seed, size, count, out)
    for k in range(count):
        out[k] += first
        hop.owners[start + k] = row


cdef bint draw_item(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Hop* hop = <const Hop*>context
    cdef int64_t k, first = item * ITEM_ROWS, stop = min(first + ITEM_ROWS, hop.row_count)
    cdef int64_t ahead, end = hop.starts[stop]
    for k in range(first, stop):
        draw_row(hop, k)
    for k in range(hop.starts[first], end):
        ahead = hop.edges[min(k + AHEAD, end - 1)]
        prefetch(<const char*>hop.indices.data + (8 if hop.indices.wide else 4) * ahead)
        hop.columns[k] = index_at(hop.indices, hop.edges[k])
        if hop.ids.data:
            prefetch(<const char*>hop.ids.data + (8 if hop.ids.wide else 4) * ahead)
            hop.edges[k] = index_at(hop.ids, hop.edges[k])
    return True


def draw_edges(
    indptr, indices, ids, rows, int64_t most, uint64_t seed, thread_limit, *, bint replaces=False,
    weights=None, running=None, times=None, deadlines=None, bint takes_last=False,
):
    """Return each drawn edge's column, the place of its row in `rows`, and its id.

    The matrix has been checked, and `rows` are int64 and in range. A negative `most` takes all.
    Without weights, the time does not grow with a row's length.
    """
    cdef Hop hop
    hop.indptr = Indices(data_of(indptr), indptr.itemsize == 8)
    hop.indices = Indices(data_of(indices), indices.itemsize == 8)
    hop.ids = Indices(data_of(ids), ids is not None and ids.itemsize == 8)
    hop.rows, hop.row_count = <const int64_t*>data_of(rows), len(rows)
    hop.weights, hop.running = <const double*>data_of(weights), <const double*>data_of(running)
    hop.times, hop.deadlines = <const int64_t*>data_of(times), <const int64_t*>data_of(deadlines)
    hop.most, hop.replaces, hop.takes_last, hop.seed = most, replaces, takes_last, seed
    ranges, starts = np.empty((len(rows), 2), np.int64), np.zeros(len(rows) + 1, np.int64)
    hop.ranges, hop.starts = <int64_t*>data_of(ranges), <int64_t*>data_of(starts)
    cdef Py_ssize_t items = (hop.row_count + ITEM_ROWS - 1) // ITEM_ROWS
    cdef Team team = team_for(hop.row_count // ROWS_PER_THREAD, thread_limit)
    run_team(count_item, &hop, items, team)
    total = starts.cumsum(out=starts)[len(rows)]
    columns, owners, edges = np.empty((3, total), np.int64)
    keys = None if weights is None else np.empty(total)
    hop.edges, hop.columns = <int64_t*>data_of(edges), <int64_t*>data_of(columns)
    hop.owners, hop.keys = <int64_t*>data_of(owners), <double*>data_of(keys)
    run_team(draw_item, &hop, items, team)
    return columns, owners, edges


def running_sums(indptr, const double[::1] weights):
    """Return each row's sum of weights up to each of its edges."""
    cdef Indices starts = Indices(data_of(indptr), indptr.itemsize == 8)
    cdef int64_t row, edge, rows = len(indptr) - 1
    result = np.array(weights)
    cdef double[::1] sums = result
    with nogil:
        for row in range(rows):
            for edge in range(index_at(starts, row) + 1, index_at(starts, row + 1)):
                sums[edge] += sums[edge - 1]
    return result


cdef class Places:
    """This gives names under a limit their places in a batch, by first appearance.

    It is a hash table, until a slot for every possible name would take little more room.
    """

    cdef int64_t count, limit
    cdef int32_t[::1] slots  # a place plus 1
    cdef int64_t[::1] known

    def __init__(self, int64_t limit):
        self.limit, self.slots, self.known = limit, np.zeros(1, np.int32), np.empty(0, np.int64)

    def names(self):
        return np.asarray(self.known)[:self.count]

    cdef inline int32_t* slot_of(self, int64_t name) noexcept nogil:
        if self.slots.shape[0] >= self.limit:
            return &self.slots[name]
        cdef uint64_t last = self.slots.shape[0] - 1, at = split_mix(0, name) & last
        while self.slots[at] and self.known[self.slots[at] - 1] != name:
            at = (at + 1) & last
        return &self.slots[at]

    cdef int make_room(self, int64_t names) except -1:
        cdef int64_t k
        if names >= 2**31 - 1:
            raise ValueError("a batch has too many edges; expected under 2**31 in a hop")
        if names >= self.known.shape[0]:
            grown = np.empty(names + 1, np.int64)
            grown[:self.count] = self.names()
            self.known = grown
        if self.slots.shape[0] < min(4 * names, self.limit):
            size = 1 << (<object>(4 * names)).bit_length()
            self.slots = np.zeros(self.limit if self.limit <= 4 * size else size, np.int32)
            for k in range(self.count - 1, -1, -1):  # so that a repeated seed has its first place
                self.slot_of(self.known[k])[0] = k + 1
        return 0

    def number(self, array, bint keeps_repeats=False):
        """Overwrite int64 names with their places. With `keeps_repeats`, each takes a new one."""
        cdef int64_t[::1] names = array
        cdef int64_t k, count = self.count
        cdef int32_t place
        cdef int32_t* slot
        self.make_room(count + names.shape[0])
        with nogil:
            for k in range(names.shape[0]):
                slot = self.slot_of(names[k])
                self.known[count], place = names[k], slot[0]
                slot[0] = place + (place == 0) * (count + 1)
                names[k], count = slot[0] - 1, count + ((place == 0) | keeps_repeats)
        self.count = count
        return array
