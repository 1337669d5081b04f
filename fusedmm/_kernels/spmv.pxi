# A @ x for one contiguous feature, where the lanes run over edges. It is bound by the count of
# instructions and by the streams of values and indices, which the CPU fetches too late by itself.

cdef enum:
    RUN_EDGES = 1024
    RUN_ROWS = 128
    VALUES_AHEAD = 512  # in edges

# Whole rows, or a stretch of one.
cdef struct EdgeRun:
    vec lane_sums[RUN_ROWS]
    mask tails[MAX_LANES + 1]
    real staged[RUN_EDGES + MAX_LANES]
    uint32_t columns[RUN_EDGES + MAX_LANES]  # checked copies
    uint32_t stops[RUN_ROWS]  # where each row's edges end within the run; not yet checked


cdef size_t vector_bytes(const Job* job) noexcept nogil:
    return sizeof(EdgeRun)


cdef inline bint copy_columns(
    const Matrix* matrix, int64_t first, Py_ssize_t count, uint32_t* columns
) noexcept nogil:
    cdef const uint16_t* short_ones = <const uint16_t*>matrix.indices.data + first
    cdef const uint32_t* narrow = <const uint32_t*>matrix.indices.data + first
    cdef const uint64_t* wide = <const uint64_t*>matrix.indices.data + first
    cdef uint32_t highest = 0
    cdef uint64_t bits = 0
    cdef Py_ssize_t e
    if matrix.has_short_indices:
        for e in range(count):
            columns[e] = short_ones[e]
    elif matrix.indices.wide:
        for e in range(count):
            bits |= wide[e]
            columns[e] = <uint32_t>wide[e]
            highest = max(highest, columns[e])
    else:
        for e in range(count):
            columns[e] = narrow[e]
            highest = max(highest, columns[e])
    for e in range(GATHERED):
        columns[count + e] = 0
    return bits <= UINT32_MAX and highest < matrix.columns


cdef inline const real* run_weights(
    const Job* job, int64_t first, Py_ssize_t count, real* staged
) noexcept nogil:
    """A vector may be loaded from any of them."""
    cdef const Indices* ids = &job.matrix.edge_ids if job.matrix.edge_ids.data != NULL else NULL
    if (has_real_values(job) and job.values.stride == sizeof(real) and ids == NULL
            and job.values.data != NULL and first + count + LANES <= job.matrix.edges):
        return <const real*>job.values.data + first
    if job.values.data != NULL:
        convert(job.values.type, job.values.data, job.values.stride, ids, first, count, 1, staged)
    return staged


cdef inline Py_ssize_t sum_rows_as(
    EdgeRun* run, const real* x, const real* weights, const char* next_indices,
    Py_ssize_t index_size, Py_ssize_t rows, size_t count,
) noexcept nogil:
    cdef size_t stop, e = 0
    cdef Py_ssize_t row
    cdef vec total, gathered
    for row in range(rows):
        stop, total = run.stops[row], splat(0)
        if not likely(stop - e <= count - e):
            return row
        while True:
            prefetch(weights + e + VALUES_AHEAD)
            prefetch(next_indices + e * index_size)
            gathered = gather_few(x, run.columns + e)
            if stop - e <= GATHERED:
                break
            total = fma(load(weights + e), gathered, total)
            e = <size_t>opaque(<const void*>(e + GATHERED))  # or each array gets a counter
        run.lane_sums[row] = add(
            total if GATHERED == LANES else keep(run.tails[GATHERED], total),
            keep(run.tails[stop - e], mul(load(weights + e), gathered)),
        )
        e = stop
    return rows


cdef Py_ssize_t sum_rows(
    const Job* job, EdgeRun* run, int64_t first, Py_ssize_t rows, Py_ssize_t count
) noexcept nogil:
    """Return how many of the rows end within `count` edges, or -1 if an index is out of range."""
    cdef const real* x = <const real*>job.y.data
    cdef const real* weights = run_weights(job, first, count, run.staged)
    cdef const char* indices = <const char*>job.matrix.indices.data
    if not copy_columns(&job.matrix, first, count, run.columns):
        return -1
    first += max(count, <Py_ssize_t>RUN_EDGES // 2)
    if job.matrix.has_short_indices:
        return sum_rows_as(run, x, weights, indices + 2 * first, 2, rows, count)
    if job.matrix.indices.wide:
        return sum_rows_as(run, x, weights, indices + 8 * first, 8, rows, count)
    return sum_rows_as(run, x, weights, indices + 4 * first, 4, rows, count)


cdef bint sum_long_row(
    const Job* job, EdgeRun* run, int64_t first, int64_t end
) noexcept nogil:
    cdef vec total = splat(0)
    while first < end:
        run.stops[0] = <uint32_t>min(end - first, <int64_t>RUN_EDGES)
        if sum_rows(job, run, first, 1, run.stops[0]) < 0:
            return False
        total, first = add(total, run.lane_sums[0]), first + run.stops[0]
    run.lane_sums[0] = total
    return True


cdef inline void find_stops(
    Indices indptr, int64_t row, Py_ssize_t rows, int64_t first, uint32_t* stops
) noexcept nogil:
    cdef const uint64_t* wide = <const uint64_t*>indptr.data + row + 1
    cdef const uint32_t* narrow = <const uint32_t*>indptr.data + row + 1
    cdef Py_ssize_t k
    if indptr.wide:
        for k in range(rows):
            stops[k] = <uint32_t>min(wide[k] - first, <uint64_t>UINT32_MAX)
    else:
        for k in range(rows):
            stops[k] = narrow[k] - <uint32_t>first


cdef inline void write_sums(
    const Job* job, int64_t row, Py_ssize_t rows, const vec* lane_sums
) noexcept nogil:
    cdef Py_ssize_t group, k, left, stride = job.out.stride
    cdef char* out = job.out.data + row * stride
    cdef vec sums
    for group in range(vectors_in(rows)):
        sums, left = totals(lane_sums + group * LANES), rows - group * LANES
        if likely(left >= LANES and stride == sizeof(real)):
            store(<real*>out, sums)
        else:
            for k in range(min(left, <Py_ssize_t>LANES)):
                (<real*>(out + k * stride))[0] = lane_of(sums, <int>k)
        out += LANES * stride


cdef bint run_vector(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """out[i] = sum of weight * y[j]. There are 1 to 2**31 columns."""
    cdef EdgeRun* run = <EdgeRun*>scratch
    cdef int64_t end, count, first = task.first_edge, row = task.first_row
    cdef Py_ssize_t k, rows
    if not STORES_REALS:
        return False
    memset(run.lane_sums, 0, sizeof(run.lane_sums))  # subnormal padding is slow
    for k in range(GATHERED + 1):
        run.tails[k] = first_lanes(<int>k)
    for k in range(RUN_EDGES + MAX_LANES):
        run.staged[k] = 1
    if task.is_piece:
        rows = sum_long_row(job, run, first, task.end_edge)
        store_first(<real*>task.partial, totals(run.lane_sums), 1)
        return rows
    while row < task.end_row:
        rows = min(<int64_t>RUN_ROWS, task.end_row - row)
        find_stops(job.matrix.indptr, row, rows, first, run.stops)
        count = min(<int64_t>min(run.stops[rows - 1], <uint32_t>RUN_EDGES), task.end_edge - first)
        if run.stops[0] <= min(count, <int64_t>RUN_EDGES // 4):
            rows = sum_rows(job, run, first, rows, count)
            end = first + run.stops[max(rows - 1, 0)]
        else:
            end = index_at(job.matrix.indptr, row + 1)
            rows = first <= end <= task.end_edge and sum_long_row(job, run, first, end)
        if rows <= 0:
            return False
        write_sums(job, row, rows, run.lane_sums)
        row, first = row + rows, end
    return True
