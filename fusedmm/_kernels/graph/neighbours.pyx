"""This runs the epochs of a neighbour embedding: edges pull, and random vertices push.

Two points at a squared distance s are alike by 1 / (1 + a * s ** b) (McInnes, Healy and Melville,
2018). All vertices move at once by Adam, from the last epoch's places, so the threads don't matter.

A slice is 16 consecutive vertices, one to a lane, whose edges are padded with the weight 0. A
slice's negatives are a run of consecutive vertices at a random place, so they need no gather. Time
is O((edges + vertices * negatives) * width) an epoch. It is built once for each instruction set.
"""

from libc.stdint cimport int32_t, int64_t, uint64_t

from .._driver cimport aligned_bytes, data_of
from .._runtime cimport Team, run_team, team_for
from ..draws cimport split_mix
from ..vector cimport *

import numpy as np

cdef enum:
    SLICE = 16
    NEGATIVES = 16
    STEPS_AHEAD = 32
    TASK_STEPS = 1024
    LEAST_RUN_GROUP = 512  # vertices; runs would draw the ends of a smaller group too rarely

SLICE_VERTICES = SLICE

cdef struct Descent:
    const float* places  # a row of `width` for each vertex, which is 2 or a multiple of 4
    float* moved
    float* moments  # for each slice, Adam's mean of each coordinate and then its mean square
    const int64_t* starts  # each slice's first step, which is one edge of each of its vertices
    const int32_t* offsets  # of the neighbours' places
    const float* weights
    const int32_t* firsts  # for each vertex, of the group that its negatives come from
    const int32_t* sizes
    const float* repulsions
    const int64_t* cuts
    char* scratch
    size_t scratch_bytes
    Py_ssize_t width
    bint shares_negatives
    uint64_t seed
    float a, b, rate, memory, square_memory

# The coordinates of a vector's worth of vertices, with a vector for each axis.
cdef struct Planes:
    vec* own
    vec* away
    vec* force


cdef inline void read_planes(
    const float* places, const int32_t* offsets, Py_ssize_t width, vec* planes
) noexcept nogil:
    """Read the places at these offsets, or else consecutive ones."""
    cdef int k, padded = 2 if width == 2 else 4
    cdef int32_t consecutive[SLICE]
    cdef Py_ssize_t chunk
    cdef vec rows[4]
    if offsets == NULL and width > 4:
        for k in range(LANES):
            consecutive[k] = k * width
        offsets = consecutive
    for chunk in range(width // padded):
        for k in range(padded):
            if offsets == NULL:
                rows[k] = load(places + k * LANES)
            else:
                rows[k] = gather_rows(places + 4 * chunk, offsets + k * LANES // padded, padded,
                                      padded)
        if padded == 2:
            planes[0], planes[1] = evens(rows[0], rows[1]), odds(rows[0], rows[1])
        else:
            rows[0], rows[1] = evens(rows[0], rows[1]), odds(rows[0], rows[1])
            rows[2], rows[3] = evens(rows[2], rows[3]), odds(rows[2], rows[3])
            for k in range(2):
                planes[4 * chunk + k] = evens(rows[k], rows[k + 2])
                planes[4 * chunk + k + 2] = odds(rows[k], rows[k + 2])


cdef inline void meet(
    const Descent* d, const float* places, const int32_t* offsets, vec weight, bint pulls,
    Py_ssize_t width, Planes planes,
) noexcept nogil:
    """Add the force of one other vertex on each lane's."""
    cdef vec term, factor, squares = splat(1e-12 if pulls else 1e-3)
    cdef Py_ssize_t k
    read_planes(places, offsets, width, planes.away)
    for k in range(width):
        planes.away[k] = sub(planes.own[k], planes.away[k])
        squares = fma(planes.away[k], planes.away[k], squares)
    cdef vec power = mul(splat(d.a), rough_power(squares, d.b))
    factor = div(mul(weight, power) if pulls else splat(2 * d.b), fma(squares, power, squares))
    for k in range(width):
        if pulls:
            planes.force[k] = fma(factor, planes.away[k], planes.force[k])
        else:
            term = clamp(mul(factor, planes.away[k]), -4, 4)
            planes.force[k] = fma(weight, term, planes.force[k])


cdef inline int32_t drawn_below(uint64_t seed, uint64_t counter, int32_t limit) noexcept nogil:
    return <int32_t>((split_mix(seed, counter) >> 32) * <uint64_t>limit >> 32)


cdef inline void move_slice(
    const Descent* d, int64_t number, Py_ssize_t width, Planes planes
) noexcept nogil:
    cdef int64_t step, vertex, first = number * SLICE
    cdef int32_t start = d.firsts[first], size = d.sizes[first]
    cdef bint has_runs = size >= LEAST_RUN_GROUP and d.firsts[first + SLICE - 1] == start
    cdef int32_t runs[NEGATIVES]
    cdef int32_t offsets[SLICE]
    cdef Py_ssize_t part, k, lane
    cdef vec weight, squares, scale
    cdef float* moments
    cdef float coordinates[SLICE]
    has_runs = has_runs and not d.shares_negatives
    for step in range(NEGATIVES if has_runs else 0):
        runs[step] = start + drawn_below(d.seed, first * NEGATIVES + step, size - SLICE + 1)
        prefetch(d.places + runs[step] * width)
        prefetch(d.places + (runs[step] + SLICE // 2) * width)
        prefetch(d.places + (runs[step] + SLICE) * width - 1)
    for part in range(SLICE // LANES):
        vertex = first + part * LANES
        read_planes(d.places + vertex * width, NULL, width, planes.own)
        for k in range(width):
            planes.force[k] = splat(0)
        for step in range(d.starts[number], d.starts[number + 1]):
            k = step * SLICE + part * LANES
            prefetch(d.offsets + k + STEPS_AHEAD * SLICE)
            prefetch(d.weights + k + STEPS_AHEAD * SLICE)
            meet(d, d.places, d.offsets + k, load(d.weights + k), True, width, planes)
        for k in range(width):
            planes.force[k] = mul(planes.force[k], splat(-2 * d.b))
        weight = mul(load(d.repulsions + vertex), splat(1.0 / <float>NEGATIVES))
        for step in range(NEGATIVES if has_runs else 0):
            meet(d, d.places + (runs[step] + part * LANES) * width, NULL, weight, False, width,
                 planes)
        for step in range(0 if has_runs else NEGATIVES):
            for lane in range(LANES):
                k = 0 if d.shares_negatives else vertex + lane
                offsets[lane] = width * (d.firsts[vertex + lane] + drawn_below(
                    d.seed, k * NEGATIVES + step, d.sizes[vertex + lane]
                ))
            meet(d, d.places, offsets, weight, False, width, planes)

        # One mean square serves all coordinates, so that no direction is special.
        moments, squares = d.moments + vertex * (width + 1), splat(1e-12)
        for k in range(width):
            squares = fma(planes.force[k], planes.force[k], squares)
        squares = mixed(load(moments + width * LANES), squares, d.square_memory)
        store(moments + width * LANES, squares)
        scale = div(splat(d.rate), add(sqrt(squares), splat(1e-3)))
        for k in range(width):
            weight = mixed(load(moments + k * LANES), planes.force[k], d.memory)
            store(moments + k * LANES, weight)
            store(coordinates, fma(scale, weight, planes.own[k]))
            for lane in range(LANES):
                d.moved[(vertex + lane) * width + k] = coordinates[lane]


cdef inline vec mixed(vec earlier, vec now, float memory) noexcept nogil:
    return fma(splat(memory), sub(earlier, now), now)


cdef bint move_task(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef Descent d = (<const Descent*>context)[0]
    cdef vec* scratch = <vec*>(d.scratch + thread * d.scratch_bytes)
    cdef vec own[4]
    cdef vec away[4]
    cdef vec force[4]
    cdef int64_t number
    for number in range(d.cuts[task], d.cuts[task + 1]):
        if d.width == 2:
            move_slice(&d, number, 2, Planes(&own[0], &away[0], &force[0]))
        elif d.width == 4:
            move_slice(&d, number, 4, Planes(&own[0], &away[0], &force[0]))
        else:
            move_slice(&d, number, d.width,
                       Planes(scratch, scratch + d.width, scratch + 2 * d.width))
    return True


cdef struct Slicing:
    const int32_t* indptr
    const int32_t* indices
    const float* data
    const int32_t* order
    const int32_t* numbers
    int64_t rows
    const Descent* descent


cdef bint fill_slices(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    """Copy the edges into slices, with weights that add up to 1 in each row."""
    cdef const Slicing* s = <const Slicing*>context
    cdef const Descent* d = s.descent
    cdef int64_t vertex, step, at, first, length
    cdef double total
    for vertex in range(d.cuts[task] * SLICE, d.cuts[task + 1] * SLICE):
        first = length = 0
        if vertex < s.rows:
            first = s.indptr[s.order[vertex]]
            length = s.indptr[s.order[vertex] + 1] - first
        total = 1e-300
        for step in range(length):
            total += s.data[first + step]
        for step in range(d.starts[vertex // SLICE + 1] - d.starts[vertex // SLICE]):
            at = (d.starts[vertex // SLICE] + step) * SLICE + vertex % SLICE
            if step < length:
                (<int32_t*>d.offsets)[at] = s.numbers[s.indices[first + step]] * d.width
                (<float*>d.weights)[at] = s.data[first + step] / total
            else:
                (<int32_t*>d.offsets)[at], (<float*>d.weights)[at] = vertex * d.width, 0
    return True


cdef class Epochs:
    """This moves the first rows of `places`, whose count is a multiple of `SLICE_VERTICES`.

    The caller has checked everything. `links` is CSR with int32 indices and float32 weights. Its
    row ``order[k]`` belongs to row k of the places, and its column j to row ``numbers[j]``. Row k's
    negatives are among the ``sizes[k]`` rows from ``firsts[k]`` on. With `shares_negatives`, all
    rows draw the same, so that none depends on which others move with it.
    """

    cdef Descent d
    cdef Team team
    cdef Py_ssize_t tasks
    cdef readonly object places
    cdef object moved
    cdef list owners

    def __init__(
        self, links, order, numbers, places, firsts, sizes, repulsions, bint shares_negatives,
        tuple curve, thread_limit,
    ):
        cdef Descent* d = &self.d
        lengths = np.zeros(len(firsts), np.int64)
        lengths[:len(order)] = np.diff(links.indptr)[order]
        starts = np.append(0, lengths.reshape(-1, SLICE).max(1).cumsum())
        costs = (starts + NEGATIVES * np.arange(len(starts))) * places.shape[1] // 2
        cuts = np.unique(np.append(
            costs.searchsorted(np.arange(0, costs[len(costs) - 1], TASK_STEPS)), len(starts) - 1
        )).astype(np.int64)
        self.tasks, self.owners = len(cuts) - 1, []
        self.team = team_for(self.tasks // 2, thread_limit)
        self.places, self.moved = places, places.copy()
        (d.a, d.b), d.width, d.shares_negatives = curve, places.shape[1], shares_negatives
        d.starts, d.cuts = <int64_t*>self.own(starts), <int64_t*>self.own(cuts)
        d.firsts, d.sizes = <int32_t*>self.own(firsts), <int32_t*>self.own(sizes)
        d.repulsions = <float*>self.own(repulsions)
        d.moments = <float*>self.own(np.zeros(len(firsts) * (d.width + 1), np.float32))
        slots = SLICE * starts[len(starts) - 1] + 1
        d.offsets = <int32_t*>self.own(np.empty(slots, np.int32))
        d.weights = <float*>self.own(np.empty(slots, np.float32))
        d.scratch_bytes = (3 * d.width + 2) * SLICE * sizeof(float)
        self.owners.append(aligned_bytes(self.team.threads * d.scratch_bytes, &d.scratch))
        cdef Slicing slicing = Slicing(
            <int32_t*>data_of(links.indptr), <int32_t*>data_of(links.indices),
            <float*>data_of(links.data), <int32_t*>data_of(order), <int32_t*>data_of(numbers),
            len(order), d,
        )
        run_team(fill_slices, &slicing, self.tasks, self.team)

    cdef void* own(self, array) except NULL:
        self.owners.append(array)
        return data_of(array)

    def advance(self, uint64_t seed, float rate, float memory, float square_memory):
        """Run one epoch. A memory is the share of Adam's earlier mean that stays."""
        cdef Descent* d = &self.d
        d.seed, d.rate, d.memory, d.square_memory = seed, rate, memory, square_memory
        d.places, d.moved = <float*>data_of(self.places), <float*>data_of(self.moved)
        run_team(move_task, d, self.tasks, self.team)
        self.places, self.moved = self.moved, self.places
