# Adds a run's entries to the result.
#
# A narrow row is one chunk, or two that may overlap, and a wide one is a loop of whole chunks. The
# kind of number and the chunks' size reach each loop as constants.

cdef enum:
    GROUP = 4  # scalar.h says why entries go in groups
    TILE_CHUNKS = 4
    ROWS_AHEAD = 12
    MOST_PREFETCHED = 512  # bytes of a row; the processor finds the rest by itself

cdef struct Operands:
    const uint32_t* targets
    const uint32_t* sources
    const char* weights
    Rows x, out
    Py_ssize_t count, row_bytes
    bint is_grouped

cdef struct Elementwise:
    char* target
    const char* weights
    const char* x
    Py_ssize_t size


cdef inline void add_chunks(
    Number number, char* target, const char* weight, const char* x, int size, int chunks,
    Py_ssize_t last,
) noexcept nogil:
    """Add to one chunk, or to two. The second starts at `last`, and is read before any write."""
    cdef chunk end = zeros()
    if chunks == 2:
        end = plus(number, load(target + last, size), scaled(number, weight, x + last, size))
    store(target, plus(number, load(target, size), scaled(number, weight, x, size)), size)
    if chunks == 2:
        store(target + last, end, size)


cdef inline void scatter_narrow(Number number, Operands run, int size, int chunks) noexcept nogil:
    cdef Py_ssize_t k, e = 0, last = run.row_bytes - size
    cdef int64_t targets[GROUP]
    cdef int64_t sources[GROUP]
    while e + GROUP <= run.count:
        for k in range(GROUP):
            targets[k] = in_register(run.targets[e + k] * run.out.stride)
            sources[k] = in_register(run.sources[e + k] * run.x.stride)
        for k in range(GROUP):
            add_chunks(number, run.out.data + targets[k], run.weights + (e + k) * bytes_of(number),
                       run.x.data + sources[k], size, chunks, last)
        e += GROUP
    while e < run.count:
        add_chunks(number, run.out.data + run.targets[e] * run.out.stride,
                   run.weights + e * bytes_of(number), run.x.data + run.sources[e] * run.x.stride,
                   size, chunks, last)
        e = in_register(e + 1)  # or this loop would be unrolled


cdef inline void prefetch_row(const char* row, Py_ssize_t size) noexcept nogil:
    cdef const char* last = row + min(size, <Py_ssize_t>MOST_PREFETCHED) - 1
    while row < last:
        prefetch(row)
        row += CACHE_LINE
    prefetch(last)


cdef inline void scatter_wide(Number number, Operands run) noexcept nogil:
    cdef Py_ssize_t e, at, last = run.row_bytes - CHUNK_BYTES
    cdef double weight[2]  # a copy, which no write can change
    cdef const char* x
    cdef char* target
    cdef chunk end
    for e in range(run.count):
        prefetch_row(run.out.data + run.targets[e + ROWS_AHEAD] * run.out.stride, run.row_bytes)
        if run.sources[e + ROWS_AHEAD] != run.sources[e + ROWS_AHEAD - 1]:
            prefetch_row(run.x.data + run.sources[e + ROWS_AHEAD] * run.x.stride, run.row_bytes)
        memcpy(weight, run.weights + e * bytes_of(number), bytes_of(number))
        target = run.out.data + run.targets[e] * run.out.stride
        x = run.x.data + run.sources[e] * run.x.stride
        end = plus(number, load(target + last, CHUNK_BYTES),
                   scaled(number, <const char*>weight, x + last, CHUNK_BYTES))
        at = 0
        while at < last:
            add_chunks(number, target + at, <const char*>weight, x + at, CHUNK_BYTES, 1, 0)
            at += CHUNK_BYTES
        store(target + last, end, CHUNK_BYTES)


cdef inline Py_ssize_t sum_tile(
    Number number, Operands run, Py_ssize_t e, Py_ssize_t start, Py_ssize_t end, int size,
    int chunks,
) noexcept nogil:
    """Add the entries from `e` on that have its target, in registers. Return the next entry.

    The tile covers the bytes from `start` to `end` of a row, with chunks that may overlap.
    """
    cdef uint32_t row = run.targets[e]
    cdef char* target = run.out.data + row * run.out.stride
    cdef const char* x
    cdef Py_ssize_t offsets[TILE_CHUNKS]
    cdef chunk total[TILE_CHUNKS]
    cdef int k
    for k in range(chunks):
        offsets[k] = start if k == 0 else min(start + k * size, end - size)
        total[k] = load(target + offsets[k], size)
    while True:
        x = run.x.data + run.sources[e] * run.x.stride
        if size == CHUNK_BYTES:
            prefetch(run.x.data + run.sources[e + ROWS_AHEAD] * run.x.stride + start)
        if chunks == TILE_CHUNKS:
            prefetch(run.x.data + run.sources[e + ROWS_AHEAD] * run.x.stride + start + CACHE_LINE)
        for k in range(chunks):
            total[k] = plus(number, total[k], scaled(
                number, run.weights + e * bytes_of(number), x + offsets[k], size
            ))
        e += 1
        if run.targets[e] != row:
            break
    for k in range(chunks):
        store(target + offsets[k], total[k], size)
    return e


cdef inline void sum_wide(Number number, Operands run) noexcept nogil:
    cdef Py_ssize_t start, end, following = 0, e = 0
    while e < run.count:
        start = 0
        while start < run.row_bytes:
            end = min(start + TILE_CHUNKS * CHUNK_BYTES, run.row_bytes)
            if 0 < run.row_bytes - end < CHUNK_BYTES:  # leave the last tile a whole chunk
                end -= CHUNK_BYTES
            following = sum_tile(number, run, e, start, end, CHUNK_BYTES, TILE_CHUNKS)
            start = end
        e = following


cdef inline void add_narrow(
    Number number, Operands run, bint is_grouped, int size, int chunks
) noexcept nogil:
    cdef Py_ssize_t e = 0
    if not is_grouped:
        scatter_narrow(number, run, size, chunks)
        return
    while e < run.count:
        e = sum_tile(number, run, e, 0, run.row_bytes, size, chunks)


cdef inline bint add_if_chunks_of(
    int size, Number number, Operands run, bint is_grouped
) noexcept nogil:
    if not bytes_of(number) <= size <= CHUNK_BYTES:
        return False
    if run.row_bytes == size:
        add_narrow(number, run, is_grouped, size, 1)
    elif size > bytes_of(number) and size < run.row_bytes <= 2 * size:
        add_narrow(number, run, is_grouped, size, 2)
    elif size == CHUNK_BYTES and size < run.row_bytes <= 2 * size:
        add_narrow(number, run, is_grouped, size, 2)
    else:
        return False
    return True


cdef inline void add_as(Number number, void* context) noexcept nogil:
    cdef Operands run = (<const Operands*>context)[0]
    cdef bint is_grouped = run.is_grouped
    if (
        add_if_chunks_of(32, number, run, is_grouped)
        or add_if_chunks_of(16, number, run, is_grouped)
        or add_if_chunks_of(8, number, run, is_grouped)
        or add_if_chunks_of(4, number, run, is_grouped)
        or add_if_chunks_of(2, number, run, is_grouped)
        or add_if_chunks_of(1, number, run, is_grouped)
    ):
        return
    if is_grouped:
        sum_wide(number, run)
    else:
        scatter_wide(number, run)


cdef inline bint has_long_groups(const ProductTask* task, const Run* run) noexcept nogil:
    """Tell whether so many entries in a row share a target that it should stay in registers.

    That costs a mispredicted branch for each group, which only a row of one chunk can do without.
    """
    cdef Py_ssize_t e, size = task.row_bytes, sampled = min(run.count, <Py_ssize_t>64)
    cdef uint32_t changes = 0
    for e in range(sampled):
        changes += run.targets[e] != run.targets[e + 1]
    return changes * (8 if size <= CHUNK_BYTES and size & (size - 1) == 0 else 2) <= sampled


cdef bint add_run(ProductTask* task, Run* run) noexcept nogil:
    """Add the entries of the task's own rows. Return False if the call has been interrupted."""
    cdef int64_t first = max(<int64_t>run.lowest, task.first_row)
    cdef int64_t end = min(<int64_t>run.highest + 1, task.end_row)
    if not is_uninterrupted(task, run):
        return False
    if first >= end or run.count == 0:
        return True
    if end - first <= run.highest - run.lowest:
        pick_own_rows(task, run)
    reach(task, first, end)
    fill_indices(run.targets + run.count, <uint32_t>first, 16)
    fill_indices(run.sources + run.count, 0, 16)
    run.targets[run.count] = UINT32_MAX  # which ends the last group
    cdef Operands operands
    operands.targets, operands.sources = &run.targets[0], &run.sources[0]
    operands.weights = as_numbers(task, run, run.weights, run.count)
    operands.x, operands.out = task.x, task.out
    operands.count, operands.row_bytes = run.count, task.row_bytes
    operands.is_grouped = has_long_groups(task, run)
    each_number(add_as, task.number, &operands)
    return True


cdef inline void add_chunk_at(
    Number number, char* target, const char* weights, const char* x, Py_ssize_t at, int size
) noexcept nogil:
    cdef chunk term = load(x + at, size)
    if weights != NULL:
        term = times(number, load(weights + at, size), term)
    store(target + at, plus(number, load(target + at, size), term), size)


cdef inline void add_elementwise_as(Number number, void* context) noexcept nogil:
    cdef Elementwise sum = (<const Elementwise*>context)[0]
    cdef Py_ssize_t at = 0
    while at + CHUNK_BYTES <= sum.size:
        add_chunk_at(number, sum.target, sum.weights, sum.x, at, CHUNK_BYTES)
        at += CHUNK_BYTES
    while at < sum.size:
        add_chunk_at(number, sum.target, sum.weights, sum.x, at, bytes_of(number))
        at = in_register(at + bytes_of(number))


cdef void add_elementwise(
    Number number, char* target, const char* weights, const char* x, Py_ssize_t size
) noexcept nogil:
    """Add `size` bytes of x to the target, each number times its own weight if there are any."""
    cdef Elementwise operands = Elementwise(target, weights, x, size)
    each_number(add_elementwise_as, number, &operands)
