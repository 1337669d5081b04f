# Choices about memory traffic. None that depends on an array's address changes a bit of the result.

cdef enum:
    CACHED_BYTES = 2 * 1024 * 1024
    NEAR_BYTES = 256 * 1024
    SAMPLES = 128
    LEAST_PANEL_LENGTH = 12
    REUSE_THAT_PAYS = 32  # edges per column
    USUAL_PANEL_ROWS = 3
    COPY_ITEM_BYTES = 65536

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15  # spreads samples, whatever the rows' lengths


cdef inline int64_t spread(int64_t sample, int64_t count) noexcept nogil:
    return <int64_t>((<uint64_t>sample * GOLDEN_RATIO >> 32) * 0.5**32 * count)


cdef bint columns_come_in_runs(const Matrix* matrix) noexcept nogil:
    cdef int64_t sample, edge, in_runs = 0
    for sample in range(SAMPLES):
        edge = spread(sample, matrix.edges - 1)
        in_runs += <uint64_t>column_at(matrix, edge + 1) - column_at(matrix, edge) == 1
    return 4 * in_runs >= 3 * SAMPLES


cdef bint rows_repeat(const Matrix* matrix) noexcept nogil:
    """Guess whether most rows have the columns of the row before.

    It samples a matrix that is not checked, and compares only each row's ends.
    """
    cdef int64_t sample, row, first, middle, end, repeats = 0
    if matrix.edges < LEAST_PANEL_LENGTH * matrix.rows or matrix.rows < 8 * SAMPLES:
        return False
    for sample in range(SAMPLES // 2):
        row = spread(sample, matrix.rows - 1)
        first, middle = index_at(matrix.indptr, row), index_at(matrix.indptr, row + 1)
        end = index_at(matrix.indptr, row + 2)
        repeats += (
            0 <= first < middle < end <= matrix.edges and end - middle == middle - first
            and column_at(matrix, first) == column_at(matrix, middle)
            and column_at(matrix, middle - 1) == column_at(matrix, end - 1)
        )
    return 5 * repeats > SAMPLES


cdef void decide_prefetching(Job* job, Py_ssize_t row_bytes) noexcept nogil:
    """Turn prefetching on, unless the features stay in cache or the columns come in runs.

    The CPU follows runs by itself.
    """
    cdef const Matrix* matrix = &job.matrix
    if job.y.stride and matrix.columns >= NEAR_BYTES // row_bytes and matrix.edges >= SAMPLES:
        job.direct_prefetches = not columns_come_in_runs(matrix)
        job.prefetches |= job.direct_prefetches and matrix.columns >= CACHED_BYTES // row_bytes


cdef bint pays_to_align(const Job* job, Py_ssize_t row_bytes) noexcept nogil:
    """Tell whether to gather from an aligned copy of y.

    Loads that straddle cache lines cost more than one copy, if each row is read often.
    """
    if job.y.stride == 0:
        return False
    if job.part.rows and job.y.stride >= 2 * row_bytes >= CACHE_LINE:
        return True  # a tile in place would use only some of the cache's sets
    if row_bytes < CACHE_LINE:
        return False
    if (<uintptr_t>job.y.data | job.y.stride) % CACHE_LINE == 0:
        return False
    cdef bint has_panels = job.has_panels or job.part.repeats != NULL
    cdef int edges_per_read = USUAL_PANEL_ROWS if has_panels else 1
    return job.matrix.edges > REUSE_THAT_PAYS * edges_per_read * job.matrix.columns


cdef struct Copy:
    Rows source, target
    Py_ssize_t rows, row_bytes, item_rows


cdef bint copy_rows(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Copy* copy = <const Copy*>context
    cdef Py_ssize_t row, first = item * copy.item_rows, end = min(first + copy.item_rows, copy.rows)
    cdef Py_ssize_t size = copy.row_bytes
    if copy.source.stride == copy.target.stride == size:
        size *= end - first
        end = first + 1
    for row in range(first, end):
        memcpy(copy.target.data + row * copy.target.stride,
               copy.source.data + row * copy.source.stride, size)
    return True


cdef object aligned_copy(Rows* operand, Py_ssize_t rows, Py_ssize_t row_bytes, Team team):
    """Repoint `operand` at a copy whose rows start on cache lines; return its owner."""
    cdef Copy copy
    copy.source = operand[0]
    copy.target.stride = (row_bytes + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    copy.rows, copy.row_bytes, copy.item_rows = rows, row_bytes, COPY_ITEM_BYTES // row_bytes + 1
    owner = aligned_bytes(rows * copy.target.stride, &copy.target.data)
    run_team(copy_rows, &copy, (rows + copy.item_rows - 1) // copy.item_rows, team)
    operand[0] = copy.target
    return owner


cdef object align_y(Job* job, cnp.ndarray y, Team team):
    """Give the job an aligned copy of y if that pays, and return its owner."""
    if y is None or not pays_to_align(job, job.width * cnp.PyArray_ITEMSIZE(y)):
        return None
    return aligned_copy(&job.y, job.matrix.columns, job.width * cnp.PyArray_ITEMSIZE(y), team)
