# The speed limit that benchmarks compare with: load each edge's neighbour row, and do nothing
# else. It trusts the indices, and shares no loop with the kernels that it is a yardstick for.

cdef inline void load_rows_as(
    const Job* job, const Task* task, Py_ssize_t width, bint wide, bint prefetches
) noexcept nogil:
    cdef Indices indices = Indices(job.matrix.indices.data, wide)
    cdef const char* data = job.y.data
    cdef Py_ssize_t k, stride = job.y.stride, distance = job.prefetch_distance
    cdef Py_ssize_t size = width * sizeof(element)
    cdef int64_t e, last = job.matrix.edges - 1
    cdef const char* row
    for e in range(task.first_edge, task.end_edge):
        if prefetches:
            row = data + index_at(indices, min(e + distance, last)) * stride
            for k in range((size + CACHE_LINE - 1) // CACHE_LINE):
                prefetch(row + k * CACHE_LINE)
            prefetch(row + size - 1)
        row = data + index_at(indices, e) * stride
        if width < LANES:
            consume(read_first(<const element*>row, <int>width))
        else:
            for k in range(vectors_in(width) - 1):
                consume(read(<const element*>row + k * LANES))
            consume(read(<const element*>row + width - LANES))


cdef inline void load_rows_of_width(
    const Job* job, const Task* task, Py_ssize_t width
) noexcept nogil:
    if job.prefetch_distance:
        load_rows_as(job, task, width, False, True)
    else:
        load_rows_as(job, task, width, False, False)


cdef bint run_limit(const Job* job, const Task* task, char* scratch) noexcept nogil:
    # Unrolled for the widths that are measured most, so that loop overhead never slows the limit.
    if job.matrix.indices.wide:
        load_rows_as(job, task, job.width, True, job.prefetch_distance != 0)
    elif job.width == 32:
        load_rows_of_width(job, task, 32)
    elif job.width == 128:
        load_rows_of_width(job, task, 128)
    else:
        load_rows_of_width(job, task, job.width)
    return True


cdef size_t no_scratch(const Job* job) noexcept nogil:
    return 0
