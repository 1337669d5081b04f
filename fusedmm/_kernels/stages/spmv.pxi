# A @ x for one contiguous feature, where the lanes run over edges. A run of edges is multiplied
# with no regard to rows, so that its cache misses overlap. Each row then adds up its products under
# a mask, so that only a long row costs a branch that depends on its length.

cdef enum:
    SUMMED_ROWS = 64  # whose lanes are added up together
    MOST_SPAN = 16  # products that a row adds in one step

cdef struct Products:
    vec lane_sums[SUMMED_ROWS]
    real products[RUN_EDGES + MOST_SPAN]
    word ones_then_zeros[2 * MOST_SPAN]
    EdgeRun edges


cdef size_t vector_bytes(const Job* job) noexcept nogil:
    return max(sizeof(Products), sizeof(DirectLoop))


cdef bint multiply_run(
    const Job* job, const Task* task, Products* run, int64_t first, Py_ssize_t count
) noexcept nogil:
    if not read_run(job, task, &run.edges, first, count, 0, 1):
        return False
    cdef const real* x = <const real*>job.y.data
    cdef const real* weights = run.edges.weights
    cdef const uint32_t* columns = <const uint32_t*>run.edges.offsets
    cdef const char* later = later_columns(job, first)
    cdef Py_ssize_t k, e, size = index_bytes(&job.matrix)
    for k in range(vectors_in(count)):
        e = k * LANES
        prefetch(weights + e + RUN_EDGES)
        prefetch(later + e * size)
        store(run.products + e, mul(load(weights + e), gather_narrow(x, columns + e)))
    return True


cdef inline vec sum_products(
    const Products* run, size_t e, size_t stop, size_t span, vec total
) noexcept nogil:
    cdef const real* zeros = <const real*>run.ones_then_zeros + MOST_SPAN
    return sum_masked(run.products, zeros, e, stop, span, total)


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
    const Job* job, const Task* task, Products* run, bint is_wide, size_t span
) noexcept nogil:
    cdef Indices indptr = Indices(job.matrix.indptr.data, is_wide)
    cdef int64_t first = task.first_edge, row = task.first_row
    cdef size_t held, rows, stop, e = 0, count = 0
    cdef vec total
    while row < task.end_row:
        rows = min(<int64_t>SUMMED_ROWS, task.end_row - row)
        for held in range(rows):
            total = splat(0)
            stop = index_after(indptr, row + held + 1, first)
            while not likely(stop - e <= count - e):
                if stop < e or stop > <size_t>(task.end_edge - first):
                    return False
                total = sum_products(run, e, count, span, total)
                first, stop, e = first + count, stop - count, 0
                count = min(<int64_t>RUN_EDGES, task.end_edge - first)
                if not multiply_run(job, task, run, first, count):
                    return False
            run.lane_sums[held], e = sum_products(run, e, stop, span, total), stop
        write_sums(job, row, rows, run.lane_sums)
        row += rows
    return True


cdef bint run_vector(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Set out[i] to the sum of weight * y[j]. There are 1 to 2**31 columns."""
    cdef Products* run = <Products*>scratch
    cdef Py_ssize_t k
    if not STORES_REALS:
        return False
    cdef Ending ending = ending_for(job, task)
    if ending != NOT_ONE_VECTOR:
        return run_direct_loop(job, task, <DirectLoop*>scratch, ending)
    memset(run.lane_sums, 0, sizeof(run.lane_sums))  # subnormal padding is slow
    for k in range(2 * MOST_SPAN):
        run.ones_then_zeros[k] = -<word>(k < MOST_SPAN)
    start_runs(job, &run.edges)
    if job.matrix.indptr.wide:
        return sum_rows(job, task, run, True, MOST_SPAN)
    if LANES < MOST_SPAN and task.end_edge - task.first_edge < 7 * (task.end_row - task.first_row):
        return sum_rows(job, task, run, False, MOST_SPAN // 2)
    return sum_rows(job, task, run, False, MOST_SPAN)
