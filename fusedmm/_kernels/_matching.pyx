"""Pairs off the vertices of an undirected graph, to make a coarser one."""

from libc.stdint cimport int32_t, int64_t

from .serial cimport check_signals_at

import numpy as np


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
