# The scratch of the kernels that read several operands: attention and the gradients. The block
# walks column numbers, and each column-side operand gets a window of addresses made from them.
# The stages serve either half of a PairedJob, after `turn_to` has pointed the block at it.

cdef enum:
    TABLES = 5

cdef enum Side:
    FIRST, SECOND, SAVED

cdef struct Frame:
    Block block
    Job walker
    const Job* job
    const Task* task
    Py_ssize_t block_edges, prefetch_distance
    bint is_sound
    Rows saved  # the statistics, means or winners of each row of the forward pass
    const char* windows[3][WINDOW_ROOM]
    const char* own_rows[MAX_BLOCK_EDGES + MAX_LANES]
    char* carries  # of the open row: the first job's, the second's, then the softmax's state
    real* tables[TABLES]
    real* spread


cdef inline Py_ssize_t frame_edges(const Job* job) noexcept nogil:
    return edges_within(LONG_BLOCK_BYTES, job.carry_width)


cdef inline size_t carry_offset(const Job* job, Side side) noexcept nogil:
    return <size_t>side * vectors_in(job.carry_width) * VECTOR_BYTES


cdef inline size_t state_bytes(const Job* job) noexcept nogil:
    return vectors_in(job.heads) * VECTOR_BYTES


cdef size_t carry_bytes(const Job* job) noexcept nogil:
    cdef size_t size = carry_offset(job, SAVED) + 3 * state_bytes(job)
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef inline size_t frame_bytes_with(const Job* job, bint spreads_weights) noexcept nogil:
    cdef Py_ssize_t edges = frame_edges(job)
    cdef size_t size = sizeof(Frame) + carry_bytes(job) + TABLES * table_bytes(job, edges)
    if spreads_weights:  # over the features
        size += table_bytes(job, edges) + room_for(edges * job.carry_width)
    return size


cdef size_t frame_bytes(const Job* job) noexcept nogil:
    return frame_bytes_with(job, job.heads != 1)


cdef Frame* start_frame(const Job* job, const Task* task, char* scratch) noexcept nogil:
    cdef Frame* frame = <Frame*>scratch
    cdef char* room = scratch + sizeof(Frame)
    cdef int table
    frame.job, frame.task, frame.walker = job, task, job[0]
    frame.walker.y = Rows(NULL, 1)
    frame.saved = job.statistics
    frame.block_edges = frame_edges(job)
    frame.prefetch_distance = 0
    if job.prefetches or second_of(job).prefetches:
        frame.prefetch_distance = job.prefetch_distance or frame.block_edges // 4
    frame.carries = room if task.partial == NULL else <char*>task.partial
    room += carry_bytes(job)
    memset(room, 0, TABLES * table_bytes(job, frame.block_edges))  # subnormal padding is slow
    for table in range(TABLES):
        frame.tables[table] = <real*>room
        room += table_bytes(job, frame.block_edges)
    frame.spread = <real*>room
    start_walk(job, task, &frame.block)
    return frame


cdef void locate(Frame* frame, Side side, Rows operand) noexcept nogil:
    cdef const Block* block = &frame.block
    cdef Py_ssize_t e, count = block.window_end - block.window_start
    cdef const uintptr_t* columns = <const uintptr_t*>block.window
    cdef uintptr_t* window = <uintptr_t*>frame.windows[<int>side]
    cdef uintptr_t base = <uintptr_t>operand.data, stride = operand.stride
    if operand.data != NULL and count:
        for e in range(count + frame.prefetch_distance + LANES):
            window[e] = base + columns[e] * stride


cdef bint advance(Frame* frame) noexcept nogil:
    """Go to the next block, if there is one and it is sound."""
    cdef const Job* job = frame.job
    cdef Block* block = &frame.block
    block.prefetch_distance = frame.prefetch_distance
    cdef Step step = next_block(&frame.walker, frame.task, block, frame.block_edges)
    frame.is_sound = step != BROKEN
    if step == NEXT_BLOCK and block.window_start == block.first_edge:
        locate(frame, FIRST, job.y)
        if not reads_same_y(job, second_of(job)):
            locate(frame, SECOND, second_of(job).y)
        if as_paired(job).is_transposed:
            locate(frame, SAVED, frame.saved)
    return step == NEXT_BLOCK


cdef inline const char** neighbours(Frame* frame, Side side) noexcept nogil:
    if side == SECOND and reads_same_y(frame.job, second_of(frame.job)):
        side = FIRST
    return frame.windows[<int>side] + (frame.block.first_edge - frame.block.window_start)


cdef inline Block* turn_to(Frame* frame, Side side, bint prefetches) noexcept nogil:
    cdef Block* block = &frame.block
    cdef const Job* job = frame.job if side == FIRST else second_of(frame.job)
    block.y_rows = neighbours(frame, side)
    block.carry = <real*>(frame.carries + carry_offset(frame.job, side))
    block.prefetch_distance = frame.prefetch_distance if prefetches and job.prefetches else 0
    return block


cdef inline const char** own_rows(Frame* frame, Rows operand) noexcept nogil:
    find_own_rows(&frame.block, operand, frame.own_rows)
    return frame.own_rows


cdef inline const char** saved_rows(Frame* frame) noexcept nogil:
    if as_paired(frame.job).is_transposed:
        return neighbours(frame, SAVED)
    return own_rows(frame, frame.saved)


cdef void combine_sums(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    if job.out.data != NULL:
        combine_rows_at(carry_offset(job, FIRST), job, pieces, count)
    if second_of(job).out.data != NULL:
        combine_rows_at(carry_offset(job, SECOND), second_of(job), pieces, count)
