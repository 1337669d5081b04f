# spmm and the named patterns on two to eight features, with several edges in each vector.
#
# As in spmv.pxi, a run's messages are computed with no regard to rows, and each row then adds up
# its own under a mask. A message takes `padded` lanes, which is the width rounded up to 2, 4 or 8.

cdef enum:
    MOST_PADDED = 8
    MOST_SUMMED_BYTES = 16
    NARROW_SPAN = 4  # vectors that a row adds in one step

cdef struct NarrowRun:
    real messages[RUN_EDGES * MOST_PADDED + NARROW_SPAN * MAX_LANES]
    real own_rows[RUN_EDGES * MOST_PADDED + 2 * NARROW_SPAN * MAX_LANES]  # x's, for each edge
    real scores[RUN_EDGES + MAX_LANES]
    word ones_then_zeros[2 * NARROW_SPAN * MAX_LANES]
    EdgeRun edges


cdef inline void repeat_own_rows(
    const Job* job, const Task* task, NarrowRun* run, int64_t row, int64_t first, size_t count,
    int padded, int width,
) noexcept nogil:
    """Copy x's row to each edge's place. A stop that falls gives wrong rows, but the task's own."""
    cdef Indices indptr = job.matrix.indptr
    cdef Rows x = job.x
    cdef int64_t last_row = task.end_row - 1
    cdef size_t k, stop, at = 0, end = count * padded
    cdef vec own
    while at < end:
        own = repeat_row(<const real*>(x.data + row * x.stride), padded, width)
        stop = min(<size_t>index_after(indptr, row + 1, first), count) * padded
        if row == last_row:
            stop = end
        while True:
            for k in range(NARROW_SPAN):  # so that short rows cost no mispredicted branch
                store(run.own_rows + at + k * LANES, own)
            at = word_in_register(at + NARROW_SPAN * LANES)
            if at >= stop:
                break
        at, row = stop, row + 1
    for k in range(padded):
        store(run.own_rows + end + k * LANES, splat(0))


cdef inline void score_narrow(
    const Job* job, NarrowRun* run, size_t count, int vop, int padded, int width
) noexcept nogil:
    """Run the first two stages, and leave the vectors that the scores are to scale."""
    cdef const real* y = <const real*>job.y.data
    cdef const int32_t* offsets = run.edges.offsets
    cdef vec terms[MOST_PADDED]
    cdef vec own, other
    cdef size_t group, at
    cdef int k, level
    for group in range(vectors_in(count)):
        for k in range(padded):
            at = (group * padded + k) * LANES
            other = gather_rows(y, offsets + group * LANES + k * LANES // padded, padded, width)
            own = load(run.own_rows + at)
            if vop != V_MUL:
                own = other = sub(other, own)
            store(run.messages + at, other)
            terms[k] = mul(own, other)
        for level in range(1, 4):
            for k in range(padded >> level):
                terms[k] = pair_sums(terms[2 * k], terms[2 * k + 1])
        store(run.scores + group * LANES, terms[0])


cdef inline bint compute_messages(
    const Job* job, const Task* task, NarrowRun* run, int64_t row, int64_t first, size_t count,
    int padded, int width,
) noexcept nogil:
    cdef int32_t stride = <int32_t>(job.y.stride // <Py_ssize_t>sizeof(real))
    if not read_run(job, task, &run.edges, first, count, 0, stride):
        return False
    cdef const real* y = <const real*>job.y.data
    cdef const real* weights = run.edges.weights
    cdef const int32_t* offsets = run.edges.offsets
    cdef size_t k, step = LANES // padded, steps = (count + step - 1) // step
    cdef vec* messages = <vec*>run.messages
    cdef vec* scores = <vec*>run.scores
    cdef const char* later = later_columns(job, first)
    cdef size_t size = index_bytes(&job.matrix)
    if job.rop == R_NONE:
        for k in range(steps):
            prefetch(later + k * step * size)
            prefetch(weights + k * step + RUN_EDGES)
            messages[k] = mul(spread(load(weights + k * step), padded),
                              gather_rows(y, offsets + k * step, padded, width))
        return True
    prefetch_row(later, count * size)
    prefetch_row(<const char*>(weights + RUN_EDGES), count * sizeof(real))
    repeat_own_rows(job, task, run, row, first, count, padded, width)
    if job.vop == V_MUL:
        score_narrow(job, run, count, V_MUL, padded, width)
    else:
        score_narrow(job, run, count, V_RSUB, padded, width)
    weigh_any_scores(job, scores, weights, vectors_in(count))
    for k in range(steps):
        messages[k] = mul(spread(load(run.scores + k * step), padded), messages[k])
    return True


cdef bint compute_any_messages(
    const Job* job, const Task* task, NarrowRun* run, int64_t row, int64_t first, size_t count
) noexcept nogil:
    if job.width == 2 or LANES <= 4:
        return compute_messages(job, task, run, row, first, count, 2, 2)
    if job.width <= 4 or LANES <= 8:
        return compute_messages(job, task, run, row, first, count, 4, <int>job.width)
    return compute_messages(job, task, run, row, first, count, 8, <int>job.width)


cdef inline bint sum_narrow_rows(
    const Job* job, const Task* task, NarrowRun* run, int padded, int width, size_t span
) noexcept nogil:
    cdef Indices indptr = job.matrix.indptr
    cdef int64_t row, first = task.first_edge, end_row = task.end_row
    cdef size_t stop, e = 0, count = 0
    cdef const real* zeros = <const real*>run.ones_then_zeros + NARROW_SPAN * LANES
    cdef Py_ssize_t stride = job.out.stride
    cdef char* out = job.out.data + task.first_row * stride
    cdef vec total
    if task.is_piece:
        indptr, out = Indices(&task.end_edge - (task.first_row + 1), True), <char*>task.partial
    for row in range(task.first_row, end_row):
        total = splat(0)
        stop = index_after(indptr, row + 1, first)
        while not likely(stop - e <= count - e):
            if stop < e or stop > <size_t>(task.end_edge - first):
                return False
            total = sum_masked(run.messages, zeros, e * padded, count * padded, span, total)
            first, stop, e = first + count, stop - count, 0
            count = min(<int64_t>RUN_EDGES, task.end_edge - first)
            if not compute_any_messages(job, task, run, row, first, count):
                return False
        total = sum_masked(run.messages, zeros, e * padded, stop * padded, span, total)
        store_row_sum(<real*>out, total, padded, width)
        e, out = stop, out + stride
    return True


cdef inline bint sum_with_any_span(
    const Job* job, const Task* task, NarrowRun* run, int padded, int width
) noexcept nogil:
    cdef int64_t rows = task.end_row - task.first_row
    if (task.end_edge - task.first_edge) * padded <= rows * LANES * NARROW_SPAN // 2:
        return sum_narrow_rows(job, task, run, padded, width, NARROW_SPAN // 2 * LANES)
    return sum_narrow_rows(job, task, run, padded, width, NARROW_SPAN * LANES)


cdef inline bint suits_narrow_loop(const Job* job) noexcept nogil:
    """Tell whether a vector holds enough edges. A plain sum of few is faster row by row."""
    if not (STORES_REALS and 2 * job.width <= LANES and suits_runs(job)):
        return False
    if sums_cols(job):
        return job.width * sizeof(real) <= MOST_SUMMED_BYTES
    return is_named_pattern(job)


cdef bint run_narrow_loop(const Job* job, const Task* task, NarrowRun* run) noexcept nogil:
    cdef bint succeeded
    cdef Py_ssize_t k
    if not STORES_REALS or LANES == 2:
        return False
    for k in range(2 * NARROW_SPAN * LANES):
        run.ones_then_zeros[k] = -<word>(k < NARROW_SPAN * LANES)
    start_runs(job, &run.edges)
    if job.width == 2 or LANES <= 4:
        succeeded = sum_with_any_span(job, task, run, 2, 2)
    elif job.width <= 4 or LANES <= 8:
        succeeded = sum_with_any_span(job, task, run, 4, <int>job.width)
    else:
        succeeded = sum_with_any_span(job, task, run, 8, <int>job.width)
    if succeeded and job.aop == A_MEAN and not task.is_piece:
        divide_by_lengths(job, task.first_row, task.end_row)
    return succeeded
