# Dot products on a list of edges in any order, as COO stores them. Both ends are gathered, so the
# list is two matrices of one row: the first job's has the columns, and the second job's the rows.

cdef size_t edge_list_bytes(const Job* job) noexcept nogil:
    return 2 * sizeof(Block)


cdef inline void sum_lanes_of_ends(
    int size, Py_ssize_t width, Block* block, const Block* other
) noexcept nogil:
    cdef mask fresh = last_lanes(<int>(width - (vectors_in(width) - 1) * LANES))
    cdef const char** x_rows = other.y_rows
    cdef const char** y_rows = block.y_rows
    cdef Py_ssize_t e, x_ahead = other.prefetch_distance, y_ahead = block.prefetch_distance
    cdef Ends ends
    ends.third, ends.constant = NULL, splat(0)
    for e in range(block.edges):
        if x_ahead:
            prefetch_row(x_rows[e + x_ahead], width * sizeof(element))
        if y_ahead:
            prefetch_row(y_rows[e + y_ahead], width * sizeof(element))
        ends.x, ends.y = x_rows[e], y_rows[e]
        block.lane_sums[e] = head_lane_sums(PRODUCT, size, &ends, 0, width, fresh)


cdef void score_ends(const Job* job, Block* block, const Block* other) noexcept nogil:
    cdef Py_ssize_t e
    if job.width == 1 and sizeof(element) == sizeof(real):
        for e in range(block.edges):
            block.scores[e] = (<const real*>other.y_rows[e])[0] * (<const real*>block.y_rows[e])[0]
        return
    if job.width < LANES:
        sum_lanes_of_ends(ANY_NARROW, job.width, block, other)
    else:
        sum_lanes_of_ends(ANY_WIDE, job.width, block, other)
    total_lane_sums(block, block.scores)


cdef bint run_edge_list(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Set out[edge] to the weight times the dot product of the two jobs' rows of y."""
    cdef Block* block = start_task(job, task, scratch)
    cdef Block* other = block + 1
    cdef Step step
    start_walk(second_of(job), task, other)
    while True:
        step = next_block(job, task, block, MAX_BLOCK_EDGES)
        if step != NEXT_BLOCK:
            return step == FINISHED
        if next_block(second_of(job), task, other, MAX_BLOCK_EDGES) != NEXT_BLOCK:
            return False
        score_ends(job, block, other)
        write_scores(job, block, block.scores)
