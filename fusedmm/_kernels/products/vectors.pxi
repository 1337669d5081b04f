# Direct loops for a product with one vector, where to list the entries would cost as much as to add
# them. They take long lines of CSR and CSC, and any of BSR, whose values need no conversion.

cdef enum:
    LEAST_DIRECT_LINE = 6  # entries on average; shorter lines end in too many mispredicted branches
    COMPLEX_STEP = 4  # entries
    BYTES_AHEAD = 2048
    REACH_STEP = 1024  # rows
    WATCHED_LINES = 1 << 16
    MOST_BLOCK_ROWS = 4  # whose sums stay in registers

cdef struct Lines:
    ProductTask* task
    int64_t first, end
    bint is_sound
    # A loop over CSC stops at a row that is not yet cleared, since a call would cost it registers.
    bint has_stopped
    uint64_t entry, row


cdef inline bint suits_direct_loop(const ProductTask* task) noexcept nogil:
    cdef const Stored* matrix = task.matrix
    if not task.row_bytes == task.x.stride == task.out.stride == bytes_of(task.number):
        return False
    if needs_conversion(task) or matrix.storage == COO or matrix.storage == DIA:
        return False
    if matrix.storage == BSR:
        return True
    if matrix.storage == CSC and task.end_row - task.first_row < matrix.rows:
        return False
    if matrix.storage == CSR and is_complex(task.number):
        return True
    return matrix.entries >= LEAST_DIRECT_LINE * (
        matrix.rows if matrix.storage == CSR else matrix.columns
    )


cdef inline bint add_complex_step(
    Number number, const char* weights, Indices indices, uint64_t e, const char* x,
    uint64_t columns, int64_t taken, chunk* total,
) noexcept nogil:
    """Add the first `taken` entries of a step, or all if that is -1. They share the shuffles."""
    cdef uint64_t column[COMPLEX_STEP]
    cdef int k, place, size = bytes_of(number), in_chunk = CHUNK_BYTES // size
    cdef chunk terms
    weights = <const char*>in_register(<int64_t>(weights + e * size))
    prefetch(weights + BYTES_AHEAD)
    for k in range(COMPLEX_STEP // in_chunk):
        for place in range(in_chunk):
            column[place] = index_at(indices, e + k * in_chunk + place)
            if not likely(column[place] < columns):
                return False
        terms = in_vector_register(gathered(x, column, size))
        terms = times(number, load(weights + k * CHUNK_BYTES, CHUNK_BYTES), terms)
        if taken != -1:
            terms = first_bytes(terms, taken * size - k * CHUNK_BYTES)
        total[0] = plus_each(number, total[0], terms)
    return True


cdef inline bint sum_rows(Number number, Lines* lines, bint is_wide) noexcept nogil:
    cdef const Stored* matrix = lines.task.matrix
    cdef Indices indptr = matrix.outer, indices = Indices(matrix.inner.data, is_wide)
    cdef const char* weights = matrix.values
    cdef const char* x = lines.task.x.data
    cdef char* out = lines.task.out.data
    cdef uint64_t column, stop, left, e = index_at(indptr, lines.first)
    cdef uint64_t columns = matrix.columns, entries = matrix.entries
    cdef int64_t row, end = lines.end
    cdef int size = bytes_of(number)
    cdef chunk total
    for row in range(lines.first, end):
        stop, total = index_at(indptr, row + 1), zeros()
        if not likely(e <= stop <= entries):
            return False
        if is_complex(number) and likely(stop + COMPLEX_STEP <= entries):
            while e + COMPLEX_STEP < stop:
                if not add_complex_step(number, weights, indices, e, x, columns, -1, &total):
                    return False
                e = in_register(e + COMPLEX_STEP)
            left = (stop - e) % (2 * COMPLEX_STEP)  # which shows the compiler that it is not -1
            if not add_complex_step(number, weights, indices, e, x, columns, left, &total):
                return False
            e = stop
        else:
            prefetch(weights + e * size + BYTES_AHEAD)
        while e < stop:
            column = index_at(indices, e)
            if not likely(column < columns):
                return False
            total = plus(number, total, scaled(number, weights + e * size, x + column * size, size))
            e += 1
        store(out + row * size, total, size)
    return True


cdef bint reach_around(ProductTask* task, uint64_t row) noexcept nogil:
    if row >= <uint64_t>task.matrix.rows:
        return False
    reach(task, max(<int64_t>row - REACH_STEP, 0), min(<int64_t>row + REACH_STEP, task.end_row))
    return True


cdef inline bint add_columns(Number number, Lines* lines, bint is_wide) noexcept nogil:
    """Add some columns of CSC. One test finds a row that is not yet cleared, or out of range."""
    cdef ProductTask* task = lines.task
    cdef Indices indptr = task.matrix.outer, indices = Indices(task.matrix.inner.data, is_wide)
    cdef const char* weights = task.matrix.values
    cdef const char* x = task.x.data
    cdef char* out = task.out.data + task.first_reached * bytes_of(number)
    cdef uint64_t row, stop, entries = task.matrix.entries
    cdef uint64_t e = lines.entry if lines.has_stopped else index_at(indptr, lines.first)
    cdef uint64_t first = task.first_reached, reached = task.end_reached - first
    cdef int64_t column, end = lines.end
    cdef int size = bytes_of(number)
    cdef double own[2]
    lines.has_stopped = False
    for column in range(lines.first, end):
        stop = index_at(indptr, column + 1)
        if not likely(e <= stop <= entries):
            return False
        prefetch(weights + e * size + BYTES_AHEAD)
        memcpy(own, x + column * size, size)
        while e < stop:
            row = index_after(indices, e, first)
            if not likely(row < reached):
                lines.has_stopped, lines.row = True, first + row
                lines.first, lines.entry = column, e
                return True
            add_chunks(number, out + row * size, <const char*>own, weights + e * size, size, 1, 0)
            e += 1
    return True


cdef inline bint sum_block_rows(
    Number number, const ProductTask* task, int64_t line, int64_t first, int64_t end, int64_t row,
    int rows,
) noexcept nogil:
    """Set so many rows of one line of blocks, from `row` on."""
    cdef const Stored* matrix = task.matrix
    cdef int k, size = bytes_of(number)
    cdef int64_t block, at, width = matrix.block_columns
    cdef uint64_t column
    cdef const char* values
    cdef const char* x
    cdef chunk totals[MOST_BLOCK_ROWS]
    for k in range(rows):
        totals[k] = zeros()
    for block in range(first, end):
        column = index_at(matrix.inner, block)
        if not likely(column <= UINT32_MAX and (column + 1) * width <= <uint64_t>matrix.columns):
            return False
        values = matrix.values + (block * matrix.block_rows + row) * width * size
        prefetch(values + BYTES_AHEAD)
        prefetch(values + BYTES_AHEAD + CACHE_LINE)
        x, at = task.x.data + <int64_t>column * width * size, 0
        while at < width:
            for k in range(rows):
                totals[k] = plus(number, totals[k],
                                 scaled(number, x, values + (k * width + at) * size, size))
            x, at = x + size, in_register(at + 1)
    for k in range(rows):
        store(task.out.data + (line * matrix.block_rows + row + k) * size, totals[k], size)
    return True


cdef inline bint sum_blocks(Number number, Lines* lines) noexcept nogil:
    cdef ProductTask task = lines.task[0]
    cdef Stored matrix = task.matrix[0]
    cdef int64_t line, row, left, first, end
    cdef bint is_sound = True
    task.matrix = &matrix  # a copy, which no write to the result can change
    for line in range(lines.first, lines.end):
        first, end, row = index_at(matrix.outer, line), index_at(matrix.outer, line + 1), 0
        is_sound = is_sound and 0 <= first <= end <= matrix.entries
        while is_sound and (left := matrix.block_rows - row):
            if left == 1:
                is_sound, row = sum_block_rows(number, &task, line, first, end, row, 1), row + 1
            elif left == 2:
                is_sound, row = sum_block_rows(number, &task, line, first, end, row, 2), row + 2
            elif left % 4:
                is_sound, row = sum_block_rows(number, &task, line, first, end, row, 3), row + 3
            else:
                is_sound, row = sum_block_rows(number, &task, line, first, end, row, 4), row + 4
    return is_sound


cdef inline void run_direct_loop(Number number, void* context) noexcept nogil:
    cdef Lines* lines = <Lines*>context
    cdef Storage storage = lines.task.matrix.storage
    cdef bint is_wide = lines.task.matrix.inner.wide
    if storage == BSR:
        lines.is_sound = sum_blocks(number, lines)
    elif storage == CSR and is_wide:
        lines.is_sound = sum_rows(number, lines, True)
    elif storage == CSR:
        lines.is_sound = sum_rows(number, lines, False)
    elif is_wide:
        lines.is_sound = add_columns(number, lines, True)
    else:
        lines.is_sound = add_columns(number, lines, False)


cdef void run_any_direct_loop(Lines* lines) noexcept nogil:
    each_number(run_direct_loop, lines.task.number, lines)


cdef bint multiply_directly(ProductTask* task) noexcept nogil:
    cdef Lines lines = Lines(task, task.first, task.first, True, False, 0, 0)
    while lines.is_sound and lines.end < task.end:
        lines.first, lines.end = lines.end, min(lines.end + WATCHED_LINES, task.end)
        run_any_direct_loop(&lines)
        while lines.has_stopped:
            if not reach_around(task, lines.row):
                return False
            run_any_direct_loop(&lines)
        if lines.end < task.end and not task.keep_going():
            return False
    if task.matrix.storage != CSC:
        task.end_reached = task.end_row
    return lines.is_sound
