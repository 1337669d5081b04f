# A reader for each of SciPy's formats. Each returns False if it meets a bad index.

cdef enum:
    FILLED = 16  # entries at a time, whatever a line's length, to spare a branch
    BLOCK_STEP = 4  # likewise, along a row of a block
    DIAGONAL_BYTES = 16384  # of the result, which stay in cache while every diagonal passes


cdef inline bint copy_indices(
    Indices indices, int64_t first, int64_t size, Run* run, uint32_t* copy
) noexcept nogil:
    """Copy the run's indices and check that they are under `size`. It also sets their bounds."""
    cdef const uint32_t* narrow = <const uint32_t*>indices.data + first
    cdef const uint64_t* wide = <const uint64_t*>indices.data + first
    cdef uint32_t index, lowest = UINT32_MAX, highest = 0
    cdef uint64_t whole, bits = 0
    cdef Py_ssize_t e
    for e in range(run.count * (8 if indices.wide else 4) // CACHE_LINE):
        prefetch((<const char*>(wide + RUN_ENTRIES) if indices.wide
                  else <const char*>(narrow + RUN_ENTRIES)) + e * CACHE_LINE)
    if indices.wide:
        for e in range(run.count):
            whole = wide[e]
            bits, index = bits | whole, <uint32_t>whole
            copy[e], lowest, highest = index, min(lowest, index), max(highest, index)
    else:
        for e in range(run.count):
            index = narrow[e]
            copy[e], lowest, highest = index, min(lowest, index), max(highest, index)
    run.lowest, run.highest = lowest, highest
    return bits <= UINT32_MAX and highest < size


cdef inline void start_run(
    const Stored* matrix, Run* run, int64_t first, int64_t end
) noexcept nogil:
    run.count = min(end - first, <int64_t>RUN_ENTRIES)
    run.weights = matrix.values + first * matrix.value_bytes


cdef bint multiply_coordinates(ProductTask* task, Run* run) noexcept nogil:
    cdef const Stored* matrix = task.matrix
    cdef int64_t first = task.first
    while first < task.end:
        start_run(matrix, run, first, task.end)
        if not (
            copy_indices(matrix.inner, first, matrix.columns, run, run.sources)
            and copy_indices(matrix.outer, first, matrix.rows, run, run.targets)
            and add_run(task, run)
        ):
            return False
        first += RUN_ENTRIES
    return True


cdef inline int64_t list_lines(
    Indices indptr, int64_t line, int64_t end_line, int64_t first, size_t count, uint32_t* lines
) noexcept nogil:
    """Write the line of each entry from `first` on. Return the next entry's line, or else -1."""
    cdef size_t stop, e = 0
    while line < end_line:
        stop = index_after(indptr, line + 1, first)
        fill_indices(lines + e, <uint32_t>line, FILLED)
        if not likely(stop - e <= min(count - e, <size_t>FILLED)):
            if <int64_t>stop < <int64_t>e:
                return -1
            while e + FILLED < min(stop, count):
                e = in_register(e + FILLED)  # or this loop would be unrolled
                fill_indices(lines + e, <uint32_t>line, FILLED)
            if stop > count:
                return line
        e, line = stop, line + 1
    return line if e == count else -1


cdef bint multiply_compressed(ProductTask* task, Run* run) noexcept nogil:
    cdef const Stored* matrix = task.matrix
    cdef bint is_csr = matrix.storage == CSR
    cdef uint32_t* lines = &run.targets[0] if is_csr else &run.sources[0]
    cdef uint32_t* others = &run.sources[0] if is_csr else &run.targets[0]
    cdef const void* indptr = matrix.outer.data
    cdef int64_t line = task.first, first = index_at(matrix.outer, line)
    cdef int64_t end = index_at(matrix.outer, task.end)
    if not 0 <= first <= end <= matrix.entries:
        return False
    while True:
        start_run(matrix, run, first, end)
        if matrix.outer.wide:
            line = list_lines(Indices(indptr, True), line, task.end, first, run.count, lines)
        else:
            line = list_lines(Indices(indptr, False), line, task.end, first, run.count, lines)
        if line < 0:
            return False
        if run.count == 0:
            return line == task.end
        if not copy_indices(matrix.inner, first, matrix.columns if is_csr else matrix.rows, run,
                            others):
            return False
        if is_csr:
            run.lowest, run.highest = lines[0], lines[run.count - 1]
        first += run.count
        if not add_run(task, run):
            return False


cdef bint add_copied_run(ProductTask* task, Run* run, Py_ssize_t count) noexcept nogil:
    run.count, run.weights = count, <const char*>run.copied
    if count:
        run.lowest, run.highest = run.targets[0], run.targets[count - 1]
    return add_run(task, run)


cdef inline bint multiply_blocks_as(ProductTask* task, Run* run, int size) noexcept nogil:
    """List the entries row by row, so that each row's sum can stay in registers."""
    cdef Stored matrix = task.matrix[0]
    cdef int64_t line, row, block, first, end, done, step, count = 0
    cdef int64_t width = matrix.block_columns, block_bytes = matrix.block_rows * width * size
    cdef uint64_t column, columns = matrix.columns // width
    cdef const char* last = matrix.values + matrix.entries * block_bytes - BLOCK_STEP * size
    cdef const char* values
    for line in range(task.first, task.end):
        first, end = index_at(matrix.outer, line), index_at(matrix.outer, line + 1)
        if not 0 <= first <= end <= matrix.entries:
            return False
        for row in range(matrix.block_rows):
            for block in range(first, end):
                column, done = index_at(matrix.inner, block), 0
                if not likely(column < columns):
                    return False
                while True:
                    values = matrix.values + block * block_bytes + (row * width + done) * size
                    step = min(width - done, <int64_t>BLOCK_STEP)
                    four_from(run.targets + count, line * matrix.block_rows + row, 0)
                    four_from(run.sources + count, column * width + done, 1)
                    if likely(values <= last):
                        memcpy(<char*>run.copied + count * size, values, BLOCK_STEP * size)
                    else:
                        memcpy(<char*>run.copied + count * size, values, step * size)
                    count, done = count + step, done + step
                    if not likely(count <= RUN_ENTRIES - BLOCK_STEP):
                        if not add_copied_run(task, run, count):
                            return False
                        count = 0
                    if likely(done == width):
                        break
    return add_copied_run(task, run, count)


cdef bint multiply_blocks(ProductTask* task, Run* run) noexcept nogil:
    cdef Py_ssize_t size = task.matrix.value_bytes
    if size == 4:
        return multiply_blocks_as(task, run, 4)
    if size == 8:
        return multiply_blocks_as(task, run, 8)
    if size == 16:
        return multiply_blocks_as(task, run, 16)
    if size == 2:
        return multiply_blocks_as(task, run, 2)
    return multiply_blocks_as(task, run, 1)


cdef inline bint has_nan(const weight* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k
    cdef int found = 0
    for k in range(count):
        found |= values[k] != values[k]
    return found


cdef bint rows_have_nan(const ProductTask* task, int64_t first, int64_t end) noexcept nogil:
    cdef int64_t row, rows = end - first
    cdef Py_ssize_t size = task.row_bytes
    cdef const char* out
    if task.out.stride == size:
        size, rows = size * rows, 1
    for row in range(first, first + rows):
        out = task.out.data + row * task.out.stride
        if task.number == SINGLE or task.number == SINGLE_COMPLEX:
            if has_nan(<const float*>out, size // 4):
                return True
        elif has_nan(<const double*>out, size // 8):
            return True
    return False


cdef bint add_diagonal(
    ProductTask* task, Run* run, int64_t diagonal, int64_t first_row, int64_t end_row
) noexcept nogil:
    cdef const Stored* matrix = task.matrix
    cdef int64_t e, offset = index_at(matrix.outer, diagonal)
    cdef Py_ssize_t size = bytes_of(task.number)
    if not -matrix.rows < offset < matrix.columns:
        return True
    cdef int64_t first = max(first_row + offset, <int64_t>0)  # column
    cdef int64_t end = min(end_row + offset, matrix.columns, matrix.diagonal_length)
    if first >= end:
        return True
    start_run(matrix, run, diagonal * matrix.diagonal_length + first,
              diagonal * matrix.diagonal_length + end)
    if task.row_bytes == task.x.stride == task.out.stride == size:
        add_elementwise(task.number, task.out.data + (first - offset) * size,
                        as_numbers(task, run, run.weights, run.count), task.x.data + first * size,
                        run.count * size)
        return True
    for e in range(run.count):
        run.targets[e], run.sources[e] = first - offset + e, first + e
    run.lowest, run.highest = first - offset, end - offset - 1
    return add_run(task, run)


cdef bint multiply_diagonals(ProductTask* task, Run* run) noexcept nogil:
    """A stored zero is padding and no entry, which matters only where it makes a NaN."""
    cdef int64_t diagonal, end, first = task.first
    cdef int64_t rows = min(max(DIAGONAL_BYTES // task.row_bytes, 32), <int64_t>RUN_ENTRIES)
    while first < task.end:
        end = min(first + rows, task.end)
        reach(task, first, end)
        for diagonal in range(task.matrix.entries):
            if not add_diagonal(task, run, diagonal, first, end):
                return False
        if not is_integer(task.number) and rows_have_nan(task, first, end):
            return False
        first = end
    return True
