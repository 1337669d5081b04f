# Choices about memory traffic. None of them changes a bit of the result.

cdef enum:
    COPY_ITEM_BYTES = 65536


cdef int prefetch_distance(const Job* job, Py_ssize_t row_bytes) noexcept nogil:
    return tune(0, 16 if job.matrix.columns * row_bytes > 1000000 else 0)


cdef bint pays_to_align(const Job* job, Py_ssize_t row_bytes) noexcept nogil:
    if row_bytes < CACHE_LINE or (<uintptr_t>job.y.data | job.y.stride) % CACHE_LINE == 0:
        return False
    return job.matrix.edges > tune(1, 30) * job.matrix.columns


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


cdef cnp.ndarray aligned_copy(Rows* operand, Py_ssize_t rows, Py_ssize_t row_bytes, int threads):
    """Repoint `operand` at a copy whose rows start on cache lines; return the copy's owner."""
    cdef Rows target = Rows(NULL, (row_bytes + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)
    cdef Copy copy = Copy(operand[0], target, rows, row_bytes, COPY_ITEM_BYTES // row_bytes + 1)
    owner = aligned_bytes(rows * copy.target.stride, &copy.target.data)
    run_team(copy_rows, &copy, (rows + copy.item_rows - 1) // copy.item_rows, threads)
    operand[0] = copy.target
    return owner
