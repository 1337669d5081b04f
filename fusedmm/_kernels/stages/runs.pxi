# Feeds the direct CSR loops, which do so little for an edge that block.pxi's walk would count. It
# takes a task's edges in runs, with no regard to rows, and checks a copy of the columns.

cdef enum:
    RUN_EDGES = 256

cdef struct EdgeRun:
    real staged[RUN_EDGES + MAX_LANES]
    # Each column times a stride: the run's, then valid ones to prefetch and to fill a vector.
    int32_t offsets[RUN_EDGES + MAX_PREFETCH_DISTANCE + MAX_LANES]
    const real* weights  # a vector may be loaded from any of them


cdef inline bint copy_columns(
    const Matrix* matrix, int64_t first, Py_ssize_t count, uint32_t stride, uint32_t* offsets
) noexcept nogil:
    cdef const uint16_t* short_ones = <const uint16_t*>matrix.indices.data + first
    cdef const uint32_t* narrow = <const uint32_t*>matrix.indices.data + first
    cdef const uint64_t* wide = <const uint64_t*>matrix.indices.data + first
    cdef uint32_t column, highest = 0
    cdef uint64_t bits = 0
    cdef Py_ssize_t e
    if matrix.has_short_indices:
        for e in range(count):
            offsets[e] = short_ones[e] * stride
    elif matrix.indices.wide:
        for e in range(count):
            bits, column = bits | wide[e], <uint32_t>wide[e]
            highest, offsets[e] = max(highest, column), column * stride
    else:
        for e in range(count):
            column = narrow[e]
            highest, offsets[e] = max(highest, column), column * stride
    return bits <= UINT32_MAX and highest < matrix.columns


cdef inline void start_runs(const Job* job, EdgeRun* run) noexcept nogil:
    cdef Py_ssize_t e
    for e in range(RUN_EDGES + MAX_LANES if job.values.data == NULL else 0):
        run.staged[e] = 1


cdef inline bint has_plain_values(const Job* job) noexcept nogil:
    return (
        job.values.data != NULL and has_real_values(job) and job.values.stride == sizeof(real)
        and job.matrix.edge_ids.data == NULL
    )


cdef inline const real* read_run_weights(
    const Job* job, EdgeRun* run, int64_t first, Py_ssize_t count, Py_ssize_t overrun
) noexcept nogil:
    """Return the run's weights, after which `overrun` more may be loaded."""
    cdef const Indices* ids = &job.matrix.edge_ids if job.matrix.edge_ids.data != NULL else NULL
    if has_plain_values(job) and first + count + overrun <= job.matrix.edges:
        return <const real*>job.values.data + first
    if job.values.data != NULL:
        convert(job.values.type, job.values.data, job.values.stride, ids, first, count, 1,
                run.staged)
        store(run.staged + count, splat(0))  # stale subnormals would be slow
    return run.staged


cdef inline bint read_run(
    const Job* job, const Task* task, EdgeRun* run, int64_t first, Py_ssize_t count,
    Py_ssize_t ahead, int32_t stride,
) noexcept nogil:
    """Return False if a column is out of range. There are under 2**31."""
    cdef Py_ssize_t e, known = min(<int64_t>count + ahead, task.end_edge - first)
    run.weights = read_run_weights(job, run, first, count, MAX_LANES)
    if not copy_columns(&job.matrix, first, known, stride, <uint32_t*>run.offsets):
        return False
    for e in range(LANES):
        run.offsets[known + e] = 0
    for e in range(known + LANES, count + ahead + LANES):
        run.offsets[e] = 0
    return True


cdef inline const char* later_columns(const Job* job, int64_t first) noexcept nogil:
    """Return columns to prefetch: among the gathers, the CPU fetches them and weights too late."""
    return <const char*>job.matrix.indices.data + (first + 2 * RUN_EDGES) * index_bytes(&job.matrix)


cdef inline vec sum_masked(
    const real* terms, const real* zeros, size_t at, size_t stop, size_t span, vec total
) noexcept nogil:
    """Add up the terms from `at` to `stop` by lanes, `span` at a time.

    `zeros` points at that many masks of zeros, which follow as many of ones.
    """
    cdef vec step
    cdef size_t k
    while stop - at > span:
        step = load(terms + at)
        for k in range(1, span // LANES):
            step = add(step, load(terms + at + k * LANES))
        total, at = add(total, step), at + span
    zeros -= stop - at
    for k in range(span // LANES):
        total = add(total, keep(load_mask(zeros + k * LANES), load(terms + at + k * LANES)))
    return total
