# A @ x for one contiguous feature, where the lanes run over edges. A run of edges is multiplied
# with no regard to rows, so that its cache misses overlap. Each row then adds up its products under
# a mask, so that only a long row costs a branch that depends on its length.

cdef enum:
    RUN_EDGES = 256
    RUN_ROWS = 64
    MOST_SPAN = 16  # products that a row adds in one step

cdef struct EdgeRun:
    vec lane_sums[RUN_ROWS]
    real products[RUN_EDGES + MOST_SPAN]
    real staged[RUN_EDGES + MAX_LANES]
    uint32_t columns[RUN_EDGES + MAX_LANES]  # checked copies
    word ones_then_zeros[2 * MOST_SPAN]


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
    for e in range(LANES):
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


cdef bint multiply_run(
    const Job* job, EdgeRun* run, int64_t first, Py_ssize_t count
) noexcept nogil:
    """The CPU would fetch the streams of values and indices too late by itself."""
    cdef const real* x = <const real*>job.y.data
    cdef const real* weights = run_weights(job, first, count, run.staged)
    cdef Py_ssize_t k, e, size = index_bytes(&job.matrix)
    cdef const char* later = <const char*>job.matrix.indices.data + (first + 2 * RUN_EDGES) * size
    if not copy_columns(&job.matrix, first, count, run.columns):
        return False
    for k in range(vectors_in(count)):
        e = k * LANES
        prefetch(weights + e + RUN_EDGES)
        prefetch(later + e * size)
        store(run.products + e, mul(load(weights + e), gather_narrow(x, run.columns + e)))
    return True


cdef inline vec sum_products(
    const EdgeRun* run, size_t e, size_t stop, size_t span, vec total
) noexcept nogil:
    cdef vec step
    cdef const real* kept
    cdef size_t k
    while stop - e > span:
        step = load(run.products + e)
        for k in range(1, span // LANES):
            step = add(step, load(run.products + e + k * LANES))
        total, e = add(total, step), e + span
    kept = <const real*>run.ones_then_zeros + MOST_SPAN - (stop - e)
    for k in range(span // LANES):
        total = add(total, keep(load_mask(kept + k * LANES), load(run.products + e + k * LANES)))
    return total


cdef void write_sums(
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


cdef inline bint sum_rows(
    const Job* job, const Task* task, EdgeRun* run, bint is_wide, size_t span
) noexcept nogil:
    cdef Indices indptr = Indices(job.matrix.indptr.data, is_wide)
    cdef int64_t first = task.first_edge, row = task.first_row
    cdef size_t held, rows, stop, e = 0, count = 0
    cdef vec total
    while row < task.end_row:
        rows = min(<int64_t>RUN_ROWS, task.end_row - row)
        for held in range(rows):
            total = splat(0)
            stop = index_at(indptr, row + held + 1) - first
            while not likely(stop - e <= count - e):
                if stop < e or stop > <size_t>(task.end_edge - first):
                    return False
                total = sum_products(run, e, count, span, total)
                first, stop, e = first + count, stop - count, 0
                count = min(<int64_t>RUN_EDGES, task.end_edge - first)
                if not multiply_run(job, run, first, count):
                    return False
            run.lane_sums[held], e = sum_products(run, e, stop, span, total), stop
        write_sums(job, row, rows, run.lane_sums)
        row += rows
    return True


cdef bint sum_piece(const Job* job, const Task* task, EdgeRun* run) noexcept nogil:
    cdef int64_t count, first = task.first_edge
    while first < task.end_edge:
        count = min(<int64_t>RUN_EDGES, task.end_edge - first)
        if not multiply_run(job, run, first, count):
            return False
        run.lane_sums[0] = sum_products(run, 0, count, MOST_SPAN, run.lane_sums[0])
        first += count
    store_first(<real*>task.partial, totals(run.lane_sums), 1)
    return True


cdef bint run_vector(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """out[i] = sum of weight * y[j]. There are 1 to 2**31 columns."""
    cdef EdgeRun* run = <EdgeRun*>scratch
    cdef Py_ssize_t k
    if not STORES_REALS:
        return False
    memset(run.lane_sums, 0, sizeof(run.lane_sums))  # subnormal padding is slow
    for k in range(2 * MOST_SPAN):
        run.ones_then_zeros[k] = -<word>(k < MOST_SPAN)
    for k in range(RUN_EDGES + MAX_LANES):
        run.staged[k] = 1
    if task.is_piece:
        return sum_piece(job, task, run)
    if job.matrix.indptr.wide:
        return sum_rows(job, task, run, True, MOST_SPAN)
    if LANES < MOST_SPAN and task.end_edge - task.first_edge < 7 * (task.end_row - task.first_row):
        return sum_rows(job, task, run, False, MOST_SPAN // 2)
    return sum_rows(job, task, run, False, MOST_SPAN)
