# The kernels of the five stages: one result per row, or one per edge after the first three.

cdef inline Block* start_task(const Job* job, const Task* task, char* scratch) noexcept nogil:
    cdef Block* block = <Block*>scratch
    start_walk(job, task, block)
    start_weights(job, task, block)
    block.carry = <real*>(task.partial if task.is_piece else scratch + sizeof(Block))
    return block


cdef inline Py_ssize_t pattern_edges(const Job* job) noexcept nogil:
    return edges_within(BLOCK_BYTES if job.heads == 1 else LONG_BLOCK_BYTES, job.width)


cdef size_t pattern_scratch_bytes(const Job* job) noexcept nogil:
    cdef size_t size = sizeof(Block) + row_bytes(job)
    if job.width <= MOST_PADDED:
        size = max(size, sizeof(NarrowRun))
    return size + weights_bytes(job, pattern_edges(job)) if job.heads > 1 else size


cdef inline void aggregate_block(const Job* job, Block* block) noexcept nogil:
    cdef bint scales_col = job.mop == M_MUL_COL or (job.mop == M_MUL_VEC and job.vop == V_COL)
    read_weights(job, block)
    if job.rop == R_NONE:
        if sums_cols(job):
            aggregate_weighted_cols(job, block)
        else:
            aggregate_any_message(job, block)
        return

    score_block(job, block)
    if scales_col:
        weigh_scores(block, 1)
        aggregate_weighted_cols(job, block)
    elif job.mop == M_MUL_VEC and job.vop in (V_SUB, V_RSUB) and not is_extreme(job):
        weigh_scores(block, -1 if job.vop == V_SUB else 1)
        sum_weighted_differences(job, block)
    else:
        aggregate_any_message(job, block)


cdef bint run_rows(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Set out[i] to the aggregate over row i of weight * message. With heads, the message is y."""
    cdef Ending ending = ending_for(job, task) if suits_runs(job) else NOT_ONE_VECTOR
    if ending != NOT_ONE_VECTOR:
        return run_direct_loop(job, task, <DirectLoop*>scratch, ending)  # smaller than a Block
    if suits_narrow_loop(job):
        return run_narrow_loop(job, task, <NarrowRun*>scratch)
    if (job.has_panels or job.part.repeats != NULL) and not task.is_piece and suits_panels(job):
        return sum_panels(job, task)
    if suits_direct_loop(job):
        return run_direct_loop(job, task, <DirectLoop*>scratch, ending)
    cdef Block* block = start_task(job, task, scratch)
    cdef real* room = <real*>(scratch + sizeof(Block) + row_bytes(job))
    cdef Py_ssize_t block_edges = MAX_BLOCK_EDGES
    cdef Step step
    if job.rop != R_NONE or job.heads > 1:
        block_edges = pattern_edges(job)
    if job.rop != R_NONE and job.prefetches:
        block.shares_prefetch = True
        block.prefetch_distance = job.prefetch_distance or block_edges
    while True:
        step = next_block(job, task, block, block_edges)
        if step != NEXT_BLOCK:
            return step == FINISHED
        if WIDENS or job.heads == 1:
            aggregate_block(job, block)
        elif is_extreme(job):
            read_feature_weights(job, block, room)
            each_tile(col_tile, 3, job, block, PER_FEATURE, True)
        else:
            sum_cols_by_head(job, block, read_head_weights(job, block, room))


cdef inline void write_scores(const Job* job, Block* block, const real* table) noexcept nogil:
    if job.values.data != NULL:
        read_weights(job, block)
        weigh_scores(block, 1)
    write_table(job, block, table, job.out, job.out_is_real)


cdef bint run_edges(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Set out[edge, head] to weight * that head's score. With heads, there is no weight."""
    cdef Block* block = start_task(job, task, scratch)
    cdef Py_ssize_t block_edges = pattern_edges(job) if job.heads > 1 else MAX_BLOCK_EDGES
    cdef real* table = block.scores
    cdef Step step
    if job.heads > 1:
        table = <real*>(scratch + sizeof(Block) + row_bytes(job))
    while True:
        step = next_block(job, task, block, block_edges)
        if step != NEXT_BLOCK:
            return step == FINISHED
        head_dots(job, block, table)
        write_scores(job, block, table)
