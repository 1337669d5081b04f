# A @ x on a plan's slices. A slice is a cache line's worth of rows, one to a lane, and each step
# takes one edge of every row. The job's matrix has a row for each slice and an edge for each step.
# The value -0.0 marks padding, which is masked out so that it cannot turn an infinity into NaN.

cdef enum:
    STEPS_AHEAD = 32


cdef inline int slice_rows() noexcept nogil:
    return CACHE_LINE // sizeof(real)


cdef inline vec add_unless_padding(const real* values, vec x, vec total) noexcept nogil:
    cdef vec weights = load(values)
    return select(same_bits(weights, splat(-0.0)), total, fma(weights, x, total))


cdef inline void sum_slices(const Job* job, const Task* task, bint is_short) noexcept nogil:
    cdef const int32_t* indptr = <const int32_t*>job.matrix.indptr.data
    cdef const uint16_t* short_ones = <const uint16_t*>job.matrix.indices.data
    cdef const uint32_t* narrow = <const uint32_t*>job.matrix.indices.data
    cdef const real* values = <const real*>job.values.data
    cdef const real* x
    cdef const int32_t* rows
    cdef Py_ssize_t which, step, at, k, ahead, stride = job.out.stride
    cdef char* out = job.out.data
    cdef vec total[4]
    cdef vec gathered
    for which in range(task.first_row, task.end_row):
        x = <const real*>job.y.data + (job.part.first_columns[which] if is_short else 0)
        for k in range(CACHE_LINE // VECTOR_BYTES):
            total[k] = splat(0)
        for step in range(indptr[which], indptr[which + 1]):
            ahead = (step + STEPS_AHEAD) * slice_rows()
            prefetch(values + ahead)
            prefetch(<const void*>(short_ones + ahead) if is_short else narrow + ahead)
            for k in range(CACHE_LINE // VECTOR_BYTES):
                at = step * slice_rows() + k * LANES
                if is_short:
                    gathered = gather_short(x, short_ones + at)
                else:
                    gathered = gather_narrow(x, narrow + at)
                total[k] = add_unless_padding(values + at, gathered, total[k])
        rows = job.part.row_ids + which * slice_rows()
        for k in range(slice_rows()):
            if likely(rows[k] >= 0):
                (<real*>(out + rows[k] * stride))[0] = lane_of(total[k // LANES], k % LANES)


cdef bint run_slices(const Job* job, const Task* task, char* scratch) noexcept nogil:
    if STORES_REALS and job.matrix.has_short_indices:
        sum_slices(job, task, True)
    elif STORES_REALS:
        sum_slices(job, task, False)
    return STORES_REALS and not task.is_piece


cdef void copy_within(const Job* job, int64_t first, real* target) noexcept nogil:
    """For a diagonal that leaves the matrix within the slice."""
    cdef int k
    for k in range(slice_rows()):
        target[k] = (<const real*>job.y.data)[min(max(first + k, 0), job.matrix.columns - 1)]


cdef inline vec sum_diagonals(const Job* job, const Task* task, bint masks) noexcept nogil:
    """The rows of a slice are neighbours, and so are a step's columns: only its first is stored.

    Return the sum of all results.
    """
    cdef const int32_t* indptr = <const int32_t*>job.matrix.indptr.data
    cdef const int32_t* firsts = <const int32_t*>job.matrix.indices.data
    cdef const real* values = <const real*>job.values.data
    cdef const real* y = <const real*>job.y.data
    cdef const real* x
    cdef uint64_t whole = max(job.matrix.columns - slice_rows() + 1, 0)
    cdef Py_ssize_t which, step, k, row
    cdef real room[MAX_LANES]
    cdef vec total[4]
    cdef vec everything = splat(0)
    cdef const real* weights
    for which in range(task.first_row, task.end_row if STORES_REALS else 0):
        for k in range(CACHE_LINE // VECTOR_BYTES):
            total[k] = splat(0)
        for step in range(indptr[which], indptr[which + 1]):
            prefetch(values + (step + STEPS_AHEAD) * slice_rows())
            x = y + firsts[step]
            if not likely(<uint64_t>firsts[step] < whole):
                copy_within(job, firsts[step], room)
                x = room
            for k in range(CACHE_LINE // VECTOR_BYTES):
                weights = values + step * slice_rows() + k * LANES
                if masks:
                    total[k] = add_unless_padding(weights, load(x + k * LANES), total[k])
                else:
                    total[k] = fma(load(weights), load(x + k * LANES), total[k])
        for k in range(CACHE_LINE // VECTOR_BYTES):
            everything = add(everything, total[k])
        row = which * slice_rows()
        if likely(row + slice_rows() <= job.part.rows and job.out.stride == sizeof(real)):
            for k in range(CACHE_LINE // VECTOR_BYTES):
                store(<real*>job.out.data + row + k * LANES, total[k])
            continue
        for k in range(CACHE_LINE // VECTOR_BYTES):
            store(room + k * LANES, total[k])
        for k in range(min(<int64_t>slice_rows(), job.part.rows - row)):
            (<real*>(job.out.data + (row + k) * job.out.stride))[0] = room[k]
    return everything


cdef bint run_diagonals(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Padding needs its mask only where it meets an infinity or NaN, and then NaN comes out."""
    cdef vec everything = sum_diagonals(job, task, False)
    cdef int k
    for k in range(LANES):
        if lane_of(everything, k) != lane_of(everything, k):
            sum_diagonals(job, task, True)
            break
    return STORES_REALS and not task.is_piece
