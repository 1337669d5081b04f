"""These are the steps of multilevel methods: a matching coarsens a graph, and sweeps refine a cut.

The graph is undirected, with int32 indices and no self-loops.
"""

from libc.stdint cimport int32_t, int64_t

from ..serial cimport check_signals_at

import numpy as np

cdef struct Scales:
    double* loads  # of each part, in the two measures, where a fair share is 1
    double price


def pairs(
    const int32_t[::1] starts, const int32_t[::1] columns, const float[::1] weights,
    const float[::1] masses, const int64_t[::1] order,
):
    """Match the vertices in pairs. Return each vertex's pair, and the count of pairs.

    Pairs are numbered by their first members, and are at most 2/3 as many as the vertices.

    Every vertex has an edge, and none a loop. In that order, each takes the free neighbour with the
    heaviest edge for its mass. One that finds none pairs with another that is left at the same
    neighbour, or a star would lose one vertex at a time.
    """
    cdef int32_t vertex, e, other, best, count = 0, vertices = len(masses)
    cdef int32_t[::1] mate = np.full(vertices, -1, np.int32), waiting = mate.copy()
    cdef float tie, strongest
    cdef bint takes_any
    cdef Py_ssize_t k
    cdef int64_t work = 0
    labels = np.empty(vertices, np.int32)
    cdef int32_t[::1] label = labels
    with nogil:
        for takes_any in range(2):
            for k in range(vertices):
                vertex, best, strongest = order[k], -1, -1
                if mate[vertex] >= 0:
                    continue
                check_signals_at(work, work + starts[vertex + 1] - starts[vertex])
                work += starts[vertex + 1] - starts[vertex]
                for e in range(starts[vertex], starts[vertex + 1]):
                    other = columns[e]
                    tie = weights[e] / masses[other]
                    if tie > strongest and (takes_any or mate[other] < 0):
                        best, strongest = other, tie
                if takes_any:
                    other = waiting[best]
                    waiting[best] = vertex if other < 0 else -1
                    best = other
                if best >= 0:
                    mate[vertex], mate[best] = best, vertex
        for vertex in range(vertices):
            if 0 <= mate[vertex] < vertex:
                label[vertex] = label[mate[vertex]]
            else:
                label[vertex], count = count, count + 1
    return labels, count


cdef inline double excess(double load) noexcept nogil:
    load = max(load - 1.02, 0.0)
    return load * load


cdef inline double cost_of(Scales scales, int32_t part, const double* sizes) noexcept nogil:
    """Return the price of adding these sizes to that part."""
    cdef const double* loads = scales.loads + 2 * part
    return scales.price * (
        excess(loads[0] + sizes[0]) - excess(loads[0]) + excess(loads[1] + sizes[1])
        - excess(loads[1])
    )


def refine(
    const int32_t[::1] starts, const int32_t[::1] columns, const float[::1] weights,
    const double[:, ::1] sizes, int32_t[::1] owners, int32_t parts, prices,
):
    """Improve a partition in place, with one sweep over the vertices for each price.

    A vertex moves to where its cut edges and the priced excess of the loads cost least. On a tie it
    moves too, so that borders wander off their plateaus.

    `sizes` has each vertex's share of a part's fair load, in vertices and in edges.
    """
    all_loads = np.zeros((parts, 2))
    np.add.at(all_loads, np.asarray(owners), np.asarray(sizes))
    cdef double[:, ::1] loads = all_loads
    cdef double[::1] ties = np.zeros(parts)
    cdef Scales scales = Scales(&loads[0, 0], 0)
    cdef int32_t vertex, e, own, best, other, side
    cdef int32_t lightest[2]
    cdef double gain, best_gain
    cdef int64_t visits = 0
    for price in prices:
        scales.price = price
        with nogil:
            for vertex in range(owners.shape[0]):
                check_signals_at(starts[vertex], starts[vertex + 1])
                if visits % parts == 0:
                    lightest[0] = lightest[1] = 0
                    for other in range(parts):
                        for side in range(2):
                            if loads[other, side] < loads[lightest[side], side]:
                                lightest[side] = other
                visits += 1
                own = best = owners[vertex]
                for e in range(starts[vertex], starts[vertex + 1]):
                    ties[owners[columns[e]]] += weights[e]
                for side in range(2):
                    loads[own, side] -= sizes[vertex, side]
                best_gain = ties[own] - cost_of(scales, own, &sizes[vertex, 0])
                for side in range(2):
                    gain = ties[lightest[side]] - cost_of(scales, lightest[side], &sizes[vertex, 0])
                    if gain > best_gain:
                        best, best_gain = lightest[side], gain
                ties[own] = 0
                for e in range(starts[vertex], starts[vertex + 1]):
                    other = owners[columns[e]]
                    if ties[other] > 0:
                        gain = ties[other] - cost_of(scales, other, &sizes[vertex, 0])
                        if gain >= best_gain:
                            best, best_gain = other, gain
                        ties[other] = 0
                owners[vertex] = best
                for side in range(2):
                    loads[best, side] += sizes[vertex, side]
