"""These are the passes of `reorder`, over an undirected int32 graph with no self-loops."""

from libc.stdint cimport int32_t, uint8_t, uint64_t

from .._driver cimport data_of
from ..draws cimport split_mix
from ..serial cimport check_signals_at

import numpy as np

cdef extern from *:
    void prefetch "__builtin_prefetch" (const void* address) nogil

cdef enum:
    MOST_SWEEPS = 12
    AHEAD = 16  # edges


cdef inline int32_t* ints(array) except? NULL:
    return <int32_t*>data_of(array)


def undirected(A, T):
    """Return the indptr and indices of A + T, with each edge once. Both have sorted rows."""
    cdef const int32_t* a_starts = ints(A.indptr)
    cdef const int32_t* t_starts = ints(T.indptr)
    cdef const int32_t* a = ints(A.indices)
    cdef const int32_t* t = ints(T.indices)
    cdef int32_t row, rows = A.shape[0], i = 0, k = 0, count = 0, left, right, column, last
    indptr, indices = np.zeros(rows + 1, np.int32), np.zeros(2 * A.nnz + AHEAD, np.int32)
    cdef int32_t* starts = ints(indptr)
    cdef int32_t* columns = ints(indices)
    with nogil:
        for row in range(rows):
            check_signals_at(a_starts[row], a_starts[row + 1])
            last = row
            while i < a_starts[row + 1] or k < t_starts[row + 1]:
                left = a[i] if i < a_starts[row + 1] else rows
                right = t[k] if k < t_starts[row + 1] else rows
                columns[count] = column = min(left, right)
                i, k = i + (left == column), k + (right == column)
                count, last = count + ((column != last) & (column != row)), column
            starts[row + 1] = count
    return indptr, indices


def twins(graph):
    """Label each vertex by the first that has the same neighbours, counting each as its own."""
    cdef const int32_t* starts = ints(graph.indptr)
    cdef const int32_t* columns = ints(graph.indices)
    cdef int32_t vertex, e, vertices = len(graph.indptr) - 1
    hashes, labels = np.empty(vertices, np.uint64), np.arange(vertices, dtype=np.int32)
    cdef uint64_t* hashed = <uint64_t*>data_of(hashes)
    cdef uint64_t total
    cdef int32_t* label = ints(labels)
    with nogil:
        for vertex in range(vertices):
            check_signals_at(starts[vertex], starts[vertex + 1])
            total = split_mix(0, vertex)
            for e in range(starts[vertex], starts[vertex + 1]):
                total += split_mix(0, columns[e])
            hashed[vertex] = total
            for e in range(starts[vertex], starts[vertex + 1]):
                if columns[e] > vertex:
                    break
                if hashed[columns[e]] == total:
                    label[vertex] = label[columns[e]]
                    break
    return labels


def communities(graph):
    """Label each vertex by its community, as one level of the Louvain method does.

    Each vertex moves to the neighbouring community that raises the modularity most. After the
    first sweep, only those move whose neighbours have.
    """
    cdef const int32_t* starts = ints(graph.indptr)
    cdef const int32_t* columns = ints(graph.indices)
    cdef const int32_t* weights = ints(graph.weights)
    cdef const int32_t* volumes = ints(graph.volumes)
    cdef int32_t vertices = len(graph.volumes)
    labels, community_volumes = np.arange(vertices, dtype=np.int32), graph.volumes.copy()
    all_ties, all_met = np.zeros(vertices, np.int32), np.empty(vertices, np.int32)
    all_stale = np.ones(vertices, np.uint8)
    cdef int32_t* label = ints(labels)
    cdef int32_t* volume = ints(community_volumes)
    cdef int32_t* ties = ints(all_ties)  # of the vertex in hand to each community
    cdef int32_t* met = ints(all_met)
    cdef uint8_t* is_stale = <uint8_t*>data_of(all_stale)
    cdef double price, gain, best_gain, scale = 1 / max(graph.volumes.sum(), 1)
    cdef int32_t vertex, e, first, end, own, best, other, moves
    with nogil:
        for _ in range(MOST_SWEEPS):
            moves = 0
            for vertex in range(vertices):
                first, end = starts[vertex], starts[vertex + 1]
                check_signals_at(first, end)
                if not is_stale[vertex]:
                    continue
                for e in range(first, end):
                    prefetch(label + columns[e + AHEAD])
                    met[e - first] = label[columns[e]]
                for e in range(end - first):
                    prefetch(volume + met[e])
                    ties[met[e]] += 1 if weights == NULL else weights[first + e]
                own = best = label[vertex]
                volume[own] -= volumes[vertex]
                price = scale * volumes[vertex]
                best_gain = ties[own] - price * volume[own]
                for e in range(end - first):
                    other = met[e]
                    gain, ties[other] = ties[other] - price * volume[other], 0
                    if gain > best_gain:
                        best, best_gain = other, gain
                volume[best] += volumes[vertex]
                label[vertex], is_stale[vertex] = best, False
                if best != own:
                    moves += 1
                    for e in range(first, end):
                        is_stale[columns[e]] |= met[e - first] != best
            if moves <= vertices // 100:
                break
    return labels


def contracted(graph, labels, members, int32_t count):
    """Return the indptr, indices and weights of the graph of the communities.

    `labels` are under `count`, and `members` lists the vertices by label.
    """
    cdef const int32_t* starts = ints(graph.indptr)
    cdef const int32_t* columns = ints(graph.indices)
    cdef const int32_t* weights = ints(graph.weights)
    cdef const int32_t* label = ints(labels)
    cdef const int32_t* member = ints(members)
    cdef int32_t k, e, vertex, own, other, used = 0, vertices = len(labels)
    indptr, all_places = np.zeros(count + 1, np.int32), np.full(count, -1, np.int32)
    indices = np.zeros(starts[vertices] + AHEAD, np.int32)
    all_sums = np.zeros(starts[vertices], np.int32)
    cdef int32_t* new_starts = ints(indptr)
    cdef int32_t* places = ints(all_places)
    cdef int32_t* new_columns = ints(indices)
    cdef int32_t* sums = ints(all_sums)
    with nogil:
        for k in range(vertices):
            vertex = member[k]
            own = label[vertex]
            check_signals_at(starts[vertex], starts[vertex + 1])
            prefetch(starts + member[min(k + 8, vertices - 1)])
            prefetch(columns + starts[member[min(k + 4, vertices - 1)]])
            for e in range(starts[vertex], starts[vertex + 1]):
                other = label[columns[e]]
                if other == own:
                    continue
                if places[other] < new_starts[own]:
                    places[other], new_columns[used], used = used, other, used + 1
                sums[places[other]] += 1 if weights == NULL else weights[e]
            new_starts[own + 1] = used
    return indptr, indices, all_sums


def inner_edges(graph, labels):
    """Return the indptr and indices of the edges that stay within a community."""
    cdef const int32_t* starts = ints(graph.indptr)
    cdef const int32_t* columns = ints(graph.indices)
    cdef const int32_t* label = ints(labels)
    cdef int32_t vertex, e, used = 0, vertices = len(labels)
    indptr, indices = np.zeros(vertices + 1, np.int32), np.empty(starts[vertices] + 1, np.int32)
    cdef int32_t* new_starts = ints(indptr)
    cdef int32_t* new_columns = ints(indices)
    with nogil:
        for vertex in range(vertices):
            check_signals_at(starts[vertex], starts[vertex + 1])
            for e in range(starts[vertex], starts[vertex + 1]):
                new_columns[used] = columns[e]
                used += label[columns[e]] == label[vertex]
            new_starts[vertex + 1] = used
    return indptr, indices
