# Walks a task in blocks of edges, which may span rows. This is the one place where the kernels
# read the matrix: it checks each index and turns it into an address.

cdef enum:
    MAX_BLOCK_EDGES = 256
    MAX_BLOCK_ROWS = 256
    MAX_LANES = 16
    MAX_PREFETCH_DISTANCE = 128
    WINDOW_EDGES = 1024
    WINDOW_ROOM = WINDOW_EDGES + MAX_PREFETCH_DISTANCE + MAX_LANES
    # What a block's neighbour rows may take of the level 1 cache, when two stages read them.
    BLOCK_BYTES = 12288
    # With heads or more stages, long blocks pay even though their rows come back from level 2.
    LONG_BLOCK_BYTES = 65536
    PREFETCH_BYTES = 4096  # how far ahead a single stage prefetches

cdef enum Step:
    NEXT_BLOCK, FINISHED, BROKEN

cdef struct Block:
    vec lane_sums[MAX_BLOCK_EDGES]  # first, for their alignment
    real scores[MAX_BLOCK_EDGES + MAX_LANES]
    real staged_weights[MAX_BLOCK_EDGES + MAX_LANES]

    int64_t first_edge, first_row
    Py_ssize_t edges
    Py_ssize_t rows  # rows that end in this block
    bint is_open  # one more row follows them, and goes on in a later block or piece
    int64_t earlier_edges  # of the first row, in earlier blocks
    int stops[MAX_BLOCK_ROWS + 1]  # where each row's edges end within the block

    Py_ssize_t prefetch_distance  # in edges; 0 is off
    bint shares_prefetch  # between the scoring and the aggregating stage
    const char** y_rows  # per edge, then spare ones: a vector's worth and the prefetch distance
    const char** saved_rows  # the same for what the forward pass saved: see frame.pxi
    const real* weights  # per edge, and perhaps per head or feature
    Py_ssize_t weight_stride  # from one edge's weights to the next's, if it has several
    real slope  # the job's, rounded
    real* carry  # the open row's accumulators

    int64_t window_start, window_end
    const char* window[WINDOW_ROOM]


cdef inline Py_ssize_t edges_within(Py_ssize_t size, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t edges = size // (width * sizeof(element))
    edges = max(edges - edges % MAX_LANES, <Py_ssize_t>MAX_LANES)
    return min(edges, <Py_ssize_t>MAX_PREFETCH_DISTANCE)  # a block prefetches the next one


cdef inline Py_ssize_t edges_ahead(Py_ssize_t width) noexcept nogil:
    return min(max(PREFETCH_BYTES // (width * sizeof(element)), 8), 48)


cdef inline size_t room_for(Py_ssize_t reals) noexcept nogil:
    """Return the bytes for that many reals and a spare vector, in whole cache lines."""
    return (reals * sizeof(real) // CACHE_LINE + 2) * CACHE_LINE


cdef inline void start_walk(const Job* job, const Task* task, Block* block) noexcept nogil:
    block.shares_prefetch = False
    block.prefetch_distance = 0
    if job.prefetches:
        block.prefetch_distance = job.prefetch_distance or edges_ahead(job.width)
    block.first_edge = block.window_start = block.window_end = task.first_edge
    block.first_row = task.first_row
    block.edges = block.rows = block.earlier_edges = 0
    block.is_open = False


cdef bint fill_window(const Job* job, const Task* task, Block* block) noexcept nogil:
    """Find the neighbours' rows for a long run of edges, from the block's first on."""
    cdef Py_ssize_t count = min(<int64_t>WINDOW_EDGES, task.end_edge - block.first_edge)
    cdef Py_ssize_t e, stride = job.y.stride
    cdef uintptr_t base = <uintptr_t>job.y.data
    cdef uintptr_t* window = <uintptr_t*>block.window
    cdef const uint32_t* narrow = <const uint32_t*>job.matrix.indices.data + block.first_edge
    cdef const uint16_t* short_ones = <const uint16_t*>job.matrix.indices.data + block.first_edge
    cdef uint32_t narrow_highest = 0
    cdef uint64_t column, highest = 0

    # As unsigned numbers, negative indices are too high, so one maximum checks both ends.
    if job.matrix.has_short_indices:
        for e in range(count):
            window[e] = base + short_ones[e] * stride
    elif not job.matrix.indices.wide and 0 <= <double>stride * job.matrix.columns <= UINT32_MAX:
        for e in range(count):
            narrow_highest = max(narrow_highest, narrow[e])
            window[e] = base + <uint32_t>(narrow[e] * <uint32_t>stride)
        highest = <uint64_t><int64_t><int32_t>narrow_highest
    else:
        for e in range(count):
            column = <uint64_t>index_at(job.matrix.indices, block.first_edge + e)
            highest = max(highest, column)
            window[e] = base + column * <uint64_t>stride
    for e in range(count, count + block.prefetch_distance + LANES):
        window[e] = base
    block.window_start = block.first_edge
    block.window_end = block.first_edge + count
    return count == 0 or highest < <uint64_t>job.matrix.columns


cdef inline bint find_rows(
    Indices indptr, const Task* task, Block* block, int64_t end
) noexcept nogil:
    """Fill the block with the rows that have edges before `end`."""
    cdef int64_t first_edge = block.first_edge, first_row = block.first_row
    cdef int64_t stop = first_edge, previous = first_edge
    cdef Py_ssize_t rows = 0, most = min(<int64_t>MAX_BLOCK_ROWS, task.end_row - first_row)

    while rows < most:
        stop = index_at(indptr, first_row + rows + 1)
        if stop > end or stop < previous:
            break
        block.stops[rows] = <int>(stop - first_edge)
        previous = stop
        rows += 1
    block.rows = rows
    block.is_open = stop > end > previous
    block.edges = (end if block.is_open else previous) - first_edge
    return previous <= stop <= task.end_edge


cdef Step next_block(
    const Job* job, const Task* task, Block* block, Py_ssize_t block_edges
) noexcept nogil:
    if not block.is_open:
        block.earlier_edges = 0
    elif block.rows:
        block.earlier_edges = block.edges - block.stops[block.rows - 1]
    else:
        block.earlier_edges += block.edges
    block.first_edge += block.edges
    block.first_row += block.rows
    if block.first_row == task.end_row or (task.is_piece and block.first_edge == task.end_edge):
        return FINISHED

    cdef int64_t end = min(block.first_edge + block_edges, task.end_edge)
    cdef Py_ssize_t size = index_bytes(&job.matrix)
    cdef bint is_sound = True
    if task.is_piece:
        block.is_open = True
        block.edges = end - block.first_edge
    elif job.matrix.indptr.wide:
        is_sound = find_rows(Indices(job.matrix.indptr.data, True), task, block, end)
    else:
        is_sound = find_rows(Indices(job.matrix.indptr.data, False), task, block, end)
    if not is_sound:
        return BROKEN
    block.stops[block.rows] = <int>block.edges
    if min(end + block.prefetch_distance, task.end_edge) > block.window_end:
        if not fill_window(job, task, block):
            return BROKEN
    if job.prefetches:  # the CPU loses track of this stream among the neighbours' rows
        prefetch_row(
            <const char*>job.matrix.indices.data + (block.first_edge + WINDOW_EDGES) * size,
            block.edges * size,
        )
    block.y_rows = block.window + (block.first_edge - block.window_start)
    return NEXT_BLOCK


cdef inline int64_t edge_id(const Job* job, int64_t edge) noexcept nogil:
    return edge if job.matrix.edge_ids.data == NULL else index_at(job.matrix.edge_ids, edge)


cdef void find_own_rows(const Block* block, Rows operand, const char** addresses) noexcept nogil:
    """Find each edge's row of a row-side operand. It writes up to MAX_LANES addresses too many."""
    cdef Py_ssize_t row, k, e = 0
    cdef const char* address
    for row in range(block.rows + block.is_open):
        address = operand.data + (block.first_row + row) * operand.stride
        while True:
            for k in range(8):  # in runs, so that short rows cost no mispredicted branch
                addresses[e + k] = address
            e += 8
            if e >= block.stops[row]:
                break
        e = block.stops[row]
