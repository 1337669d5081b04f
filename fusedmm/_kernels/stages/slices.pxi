# A @ x on a plan's slices. A slice is a cache line's worth of rows, one to a lane, and each step
# takes one edge of every row; or all its lanes run along one long row. The job's matrix has a row
# for each slice and an edge for each step. _slices.pyx builds them.
# The value -0.0 marks padding, which is masked out so that it cannot turn an infinity into NaN.

cdef enum:
    STEPS_AHEAD = 32


cdef inline int slice_rows() noexcept nogil:
    return CACHE_LINE // sizeof(real)


cdef inline bint has_single_values(const Job* job) noexcept nogil:
    return sizeof(real) == 8 and job.values.type == FLOAT32


cdef inline vec weights_at(const char* values, Py_ssize_t slot, bint are_single) noexcept nogil:
    if are_single:
        return load_floats(<const float*>values + slot)
    return load(<const real*>values + slot)


cdef inline void prefetch_weights(
    const char* values, Py_ssize_t step, bint are_single
) noexcept nogil:
    prefetch(values + (step + STEPS_AHEAD) * (CACHE_LINE >> are_single))


cdef inline vec add_unless_padding(vec weights, vec x, vec total) noexcept nogil:
    return fma(weights, drop(same_bits(weights, splat(-0.0)), x), total)


cdef inline real sum_of_lanes(const vec* total) noexcept nogil:
    cdef real result = 0
    cdef int k
    cdef vec lanes = total[0]
    for k in range(1, CACHE_LINE // VECTOR_BYTES):
        lanes = add(lanes, total[k])
    for k in range(LANES):
        result += lane_of(lanes, k)
    return result


cdef inline void sum_slices(
    const Job* job, const Task* task, bint is_short, bint are_single
) noexcept nogil:
    cdef const int32_t* indptr = <const int32_t*>job.matrix.indptr.data
    cdef const uint16_t* short_ones = <const uint16_t*>job.matrix.indices.data
    cdef const uint32_t* narrow = <const uint32_t*>job.matrix.indices.data
    cdef const char* values = job.values.data
    cdef const real* x
    cdef const int32_t* rows
    cdef Py_ssize_t which, at, k, ahead, stop, step = task.first_edge, stride = job.out.stride
    cdef char* out = job.out.data
    cdef vec total[4]
    cdef vec gathered
    cdef Py_ssize_t ids[8]
    for which in range(task.first_row, task.end_row):
        x = <const real*>job.y.data + (job.part.first_columns[which] if is_short else 0)
        stop = min(<int64_t>indptr[which + 1], task.end_edge)
        for k in range(CACHE_LINE // VECTOR_BYTES):
            total[k] = splat(0)
        while step < stop:
            ahead = (step + STEPS_AHEAD) * slice_rows()
            prefetch_weights(values, step, are_single)
            prefetch(<const void*>(short_ones + ahead) if is_short else narrow + ahead)
            for k in range(CACHE_LINE // VECTOR_BYTES):
                at = step * slice_rows() + k * LANES
                if is_short:
                    gathered = gather_short(x, short_ones + at)
                else:
                    gathered = gather_narrow(x, narrow + at)
                total[k] = add_unless_padding(
                    weights_at(values, at, are_single), gathered, total[k]
                )
            step += 1
        rows = job.part.row_ids + which * slice_rows()
        if not likely(rows[1] != ALONG_ONE_ROW):
            (<real*>(task.partial if task.is_piece else out + rows[0] * stride))[0] = (
                sum_of_lanes(total)
            )
            continue
        prefetch(rows + STEPS_AHEAD * slice_rows())
        for at in range(slice_rows() // 8):
            for k in range(8):  # before any store: see scalar.h
                ids[k] = word_in_register(rows[8 * at + k])
            for k in range(8):
                if likely(ids[k] != NO_ROW):
                    (<real*>(out + ids[k] * stride))[0] = lane_of(
                        total[(8 * at + k) // LANES], (8 * at + k) % LANES
                    )


cdef bint run_slices(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Multiply a vector by slices. Only a slice along one row is long enough to be split."""
    if not STORES_REALS:
        return False
    if job.matrix.has_short_indices and has_single_values(job):
        sum_slices(job, task, True, True)
    elif job.matrix.has_short_indices:
        sum_slices(job, task, True, False)
    elif has_single_values(job):
        sum_slices(job, task, False, True)
    else:
        sum_slices(job, task, False, False)
    return True


cdef void combine_slice(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    cdef Job whole = job[0]
    cdef int64_t row = job.part.row_ids[pieces.first_row * slice_rows()]
    whole.out = Rows(job.out.data + row * job.out.stride, 0)
    combine_pieces(&whole, pieces, count)


cdef void copy_within(const Job* job, int64_t first, real* target) noexcept nogil:
    """Copy the part of y that a diagonal meets, where it leaves the matrix within the slice."""
    cdef int k
    for k in range(slice_rows()):
        target[k] = (<const real*>job.y.data)[min(max(first + k, 0), job.matrix.columns - 1)]


cdef inline vec sum_diagonals(
    const Job* job, const Task* task, bint masks, bint are_single
) noexcept nogil:
    """Multiply a vector by slices of diagonals.

    The rows of a slice are neighbours, and so are a step's columns: only its first is stored.

    Return the sum of all results.
    """
    cdef const int32_t* indptr = <const int32_t*>job.matrix.indptr.data
    cdef const int32_t* firsts = <const int32_t*>job.matrix.indices.data
    cdef const char* values = job.values.data
    cdef const real* y = <const real*>job.y.data
    cdef const real* x
    cdef uint64_t whole = max(job.matrix.columns - slice_rows() + 1, 0)
    cdef Py_ssize_t which, step, k, row
    cdef real room[MAX_LANES]
    cdef vec total[4]
    cdef vec everything = splat(0)
    cdef vec weights
    for which in range(task.first_row, task.end_row if STORES_REALS else 0):
        for k in range(CACHE_LINE // VECTOR_BYTES):
            total[k] = splat(0)
        for step in range(indptr[which], indptr[which + 1]):
            prefetch_weights(values, step, are_single)
            x = y + firsts[step]
            if not likely(<uint64_t>firsts[step] < whole):
                copy_within(job, firsts[step], room)
                x = room
            for k in range(CACHE_LINE // VECTOR_BYTES):
                weights = weights_at(values, step * slice_rows() + k * LANES, are_single)
                if masks:
                    total[k] = add_unless_padding(weights, load(x + k * LANES), total[k])
                else:
                    total[k] = fma(weights, load(x + k * LANES), total[k])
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
    """Run the diagonals without masks, and again with them if NaN comes out.

    Padding needs its mask only where it meets an infinity or NaN.
    """
    cdef vec everything
    cdef int k
    if has_single_values(job):
        everything = sum_diagonals(job, task, False, True)
    else:
        everything = sum_diagonals(job, task, False, False)
    for k in range(LANES):
        if lane_of(everything, k) != lane_of(everything, k):
            sum_diagonals(job, task, True, has_single_values(job))
            break
    return STORES_REALS and not task.is_piece
