"""This groups edges by row, in a stable counting sort where each thread takes a run of edges."""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from ._driver cimport data_of
from ._runtime cimport Team, keep_going, run_team, team_for
from .job cimport Indices, index_at

import numpy as np

cdef extern from *:
    void prefetch "__builtin_prefetch" (const void* address, int for_writing) nogil

ctypedef fused index:
    int32_t
    int64_t

cdef enum:
    EDGES_PER_THREAD = 32768
    AHEAD = 16
    GATHERED_EDGES = 16384  # in one item
    COPIED_BYTES = 262144  # likewise
    WATCHED_EDGES = 1 << 18  # between looks at Ctrl-C

cdef struct Sort:
    int64_t rows, edges, lines, runs
    bint wide
    const void* edge_rows
    const void* columns  # of each edge; or where each column starts, if there are `lines`
    void* places  # for each run and row: a count, then the place of the next edge
    void* indptr
    void* indices
    void* edge_ids


cdef inline bint count_as(const Sort* sort, Py_ssize_t run, index* counts) noexcept nogil:
    cdef const index* rows = <const index*>sort.edge_rows
    cdef uint64_t row, row_count = sort.rows
    cdef int64_t e
    counts += run * sort.rows
    for e in range(sort.edges * run // sort.runs, sort.edges * (run + 1) // sort.runs):
        row = rows[e]
        if row >= row_count or (e % WATCHED_EDGES == 0 and not keep_going()):
            return False
        counts[row] += 1
    return True


cdef inline void place_as(const Sort* sort, index* places) noexcept nogil:
    cdef index* indptr = <index*>sort.indptr
    cdef index count, place = 0
    cdef int64_t row, run
    for row in range(sort.rows):
        indptr[row] = place
        for run in range(sort.runs):
            count, places[run * sort.rows + row] = places[run * sort.rows + row], place
            place += count
    indptr[sort.rows] = place


cdef inline int64_t line_of(const index* starts, int64_t lines, int64_t edge) noexcept nogil:
    cdef int64_t middle, low = 0, high = lines - 1
    while low < high:
        middle = high - (high - low) // 2
        low, high = (middle, high) if starts[middle] <= edge else (low, middle - 1)
    return low


cdef inline bint scatter_as(const Sort* sort, Py_ssize_t run, index* places) noexcept nogil:
    cdef const index* rows = <const index*>sort.edge_rows
    cdef const index* columns = <const index*>sort.columns
    cdef index* indices = <index*>sort.indices
    cdef index* edge_ids = <index*>sort.edge_ids
    cdef int64_t e, first = sort.edges * run // sort.runs, end = sort.edges * (run + 1) // sort.runs
    cdef int64_t stop, lines = sort.lines, line = line_of(columns, lines, first)
    cdef uint64_t row, place, row_count = sort.rows, edges = sort.edges
    places += run * sort.rows
    while first < end:
        stop = min(<int64_t>columns[line + 1], end) if line + 1 < lines else end
        for e in range(first, stop):
            row = rows[min(e + AHEAD, end - 1)]
            if row < row_count:
                prefetch(indices + places[row], True)
                prefetch(edge_ids + places[row], True)
            row = rows[e]
            place = places[row] if row < row_count else edges
            if place >= edges:
                return False  # another thread changed the matrix
            if e % WATCHED_EDGES == 0 and not keep_going():
                return False
            places[row] = <index>place + 1
            indices[place], edge_ids[place] = <index>line if lines else columns[e], <index>e
        first, line = max(first, stop), line + 1
    return True


cdef bint count(void* context, Py_ssize_t run, Py_ssize_t thread) noexcept nogil:
    cdef const Sort* sort = <const Sort*>context
    if sort.wide:
        return count_as(sort, run, <int64_t*>sort.places)
    return count_as(sort, run, <int32_t*>sort.places)


cdef bint scatter(void* context, Py_ssize_t run, Py_ssize_t thread) noexcept nogil:
    cdef const Sort* sort = <const Sort*>context
    if sort.wide:
        return scatter_as(sort, run, <int64_t*>sort.places)
    return scatter_as(sort, run, <int32_t*>sort.places)


def group_by_row(int64_t row_count, rows, columns, bint is_compressed, thread_limit):
    """Return indptr, indices and edge ids, or None if a row is out of range.

    `columns` has each edge's column or, if `is_compressed`, is CSC's indptr. Both arrays are
    contiguous and of one dtype. Time and memory are O(rows + edges).
    """
    cdef Sort sort
    sort.rows, sort.edges, sort.wide = row_count, len(rows), rows.itemsize == 8
    sort.lines = len(columns) - 1 if is_compressed else 0
    # Each run has a count for every row.
    cdef int64_t useful = min(sort.edges // EDGES_PER_THREAD, 2 * sort.edges // (row_count + 1))
    cdef Team team = team_for(useful, thread_limit)
    sort.runs = team.threads
    places = np.zeros(sort.runs * row_count, rows.dtype)
    indptr = np.empty(row_count + 1, rows.dtype)
    indices, edge_ids = np.empty_like(rows), np.empty_like(rows)
    sort.edge_rows, sort.columns, sort.places = data_of(rows), data_of(columns), data_of(places)
    sort.indptr, sort.indices, sort.edge_ids = data_of(indptr), data_of(indices), data_of(edge_ids)
    if not run_team(count, &sort, sort.runs, team):
        return None
    with nogil:
        if sort.wide:
            place_as(&sort, <int64_t*>sort.places)
        else:
            place_as(&sort, <int32_t*>sort.places)
    return (indptr, indices, edge_ids) if run_team(scatter, &sort, sort.runs, team) else None


cdef struct Gather:
    const void* source
    void* target
    Indices ids
    int64_t edges
    bint has_wide_values


cdef inline void gather_as(const Gather* g, Py_ssize_t item, index* target) noexcept nogil:
    cdef const index* source = <const index*>g.source
    cdef Indices ids = g.ids
    cdef int64_t e, end = min((item + 1) * <int64_t>GATHERED_EDGES, g.edges)
    for e in range(item * GATHERED_EDGES, end):
        prefetch(source + index_at(ids, min(e + 2 * AHEAD, end - 1)), False)
        target[e] = source[index_at(ids, e)]


cdef bint gather(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Gather* g = <const Gather*>context
    if g.has_wide_values:
        gather_as(g, item, <int64_t*>g.target)
    else:
        gather_as(g, item, <int32_t*>g.target)
    return True


def reordered(values, ids, thread_limit):
    """Return ``values[ids]``, for contiguous ids that are in range."""
    if values.itemsize not in (4, 8) or not (values.flags.c_contiguous and values.flags.aligned):
        return values[ids]
    cdef Gather g
    result = np.empty(len(ids), values.dtype)
    g.source, g.target, g.has_wide_values = data_of(values), data_of(result), values.itemsize == 8
    g.ids, g.edges = Indices(data_of(ids), ids.itemsize == 8), len(ids)
    cdef Team team = team_for(g.edges // EDGES_PER_THREAD, thread_limit)
    run_team(gather, &g, g.edges // GATHERED_EDGES + 1, team)
    return result


cdef struct Copy:
    const char* source
    char* target
    Py_ssize_t size


cdef bint copy_part(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Copy* copy = <const Copy*>context
    cdef Py_ssize_t start = item * COPIED_BYTES
    memcpy(copy.target + start, copy.source + start, min(copy.size - start, COPIED_BYTES))
    return True


def copied(array, dtype, thread_limit):
    """Return ``array.astype(dtype)``. Threads share the page faults, which take most time."""
    if array.dtype != dtype or not array.flags.c_contiguous or array.nbytes < 4 * COPIED_BYTES:
        return array.astype(dtype)
    result = np.empty_like(array)
    cdef Copy copy = Copy(<const char*>data_of(array), <char*>data_of(result), array.nbytes)
    cdef Py_ssize_t items = (copy.size - 1) // COPIED_BYTES + 1
    run_team(copy_part, &copy, items, team_for(items // 2, thread_limit))
    return result


cdef struct Packing:
    const char* source
    char* target
    Py_ssize_t rows, width, row_stride, stride, target_stride, item_rows, value_bytes


cdef inline void pack_as(const Packing* packing, Py_ssize_t item, int size) noexcept nogil:
    """Copy a few columns at a time, so that the source's lines stay in cache between rows."""
    cdef Packing p = packing[0]
    cdef Py_ssize_t row, k, first = 0, end = min((item + 1) * p.item_rows, p.rows)
    cdef Py_ssize_t step = min(64 // size, 16)
    cdef const char* source
    cdef char* target
    while first < p.width:
        for row in range(item * p.item_rows, end):
            source = p.source + row * p.row_stride + first * p.stride
            target = p.target + row * p.target_stride + first * size
            for k in range(min(step, p.width - first)):
                memcpy(target + k * size, source + k * p.stride, size)
        first += step


cdef bint pack_rows(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Packing* packing = <const Packing*>context
    if packing.value_bytes == 1:
        pack_as(packing, item, 1)
    elif packing.value_bytes == 2:
        pack_as(packing, item, 2)
    elif packing.value_bytes == 4:
        pack_as(packing, item, 4)
    elif packing.value_bytes == 8:
        pack_as(packing, item, 8)
    else:
        pack_as(packing, item, 16)
    return True


def pack(source, target, thread_limit):
    """Copy a 2-D source with any strides into a target with contiguous rows."""
    if source.dtype != target.dtype or source.itemsize not in (1, 2, 4, 8, 16):
        target[...] = source
        return
    cdef Packing p
    p.source, p.target = <const char*>data_of(source), <char*>data_of(target)
    (p.rows, p.width), (p.row_stride, p.stride) = source.shape, source.strides
    p.target_stride, p.value_bytes = target.strides[0], source.itemsize
    p.item_rows = max(COPIED_BYTES // (8 * p.width + 8), 64)
    cdef Py_ssize_t items = p.rows // p.item_rows + 1
    run_team(pack_rows, &p, items, team_for(items // 2, thread_limit))
