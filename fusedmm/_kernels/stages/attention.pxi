# Attention in one pass, and its gradient in one pass over the matrix and one over its transpose.
# Every score is symmetric in x and y, so all three passes compute it with the same code and bits.

cdef size_t attention_bytes(const Job* job) noexcept nogil:
    return frame_bytes_with(job, job.heads != 1 or as_attention(job).score == LEAKY_DOT)


cdef inline void multiply_tables(real* table, const real* by, Py_ssize_t vectors) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(vectors):
        store(table + k * LANES, mul(load(table + k * LANES), load(by + k * LANES)))


cdef void score_attention(Frame* frame, real* table, real* slopes, real* room) noexcept nogil:
    """Fill `table` with the scores plus their bias. LEAKY_SUM puts its derivative in `slopes`."""
    cdef const Job* job = frame.job
    cdef const AttentionJob* attention = as_attention(job)
    cdef Block* block = turn_to(frame, FIRST, True)
    cdef Py_ssize_t k, vectors = table_vectors(job, block)
    cdef vec* scores = <vec*>table
    cdef vec* other = <vec*>room
    cdef vec scale = splat(<real>attention.scale), slope = splat(<real>attention.slope)
    if attention.score == NO_SCORE:
        read_table(job, block, table)
        return
    if attention.score == SCALED_DOT:
        head_dots(job, block, table)
        for k in range(vectors):
            scores[k] = mul(scores[k], scale)
    elif attention.score == LEAKY_DOT:
        leaky_head_dots(job, block, table)
    else:
        gather_table(job, block, block.y_rows, 0, False, table)
        gather_table(job, block, own_rows(frame, job.x), 0, False, room)
        for k in range(vectors):
            scores[k] = add(scores[k], other[k])
            (<vec*>slopes)[k] = leaky_slope(scores[k], slope)
            scores[k] = mul(scores[k], (<vec*>slopes)[k])
    if job.values.data != NULL:
        read_table(job, block, room)
        for k in range(vectors):
            scores[k] = add(scores[k], other[k])


cdef bint run_attention(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Set second.out[i] to the sum of softmax(score(x[i], y[j]) + values) * second.y[j]."""
    cdef Frame* frame = start_frame(job, task, scratch)
    cdef Block* block = &frame.block
    cdef const AttentionJob* attention = as_attention(job)
    cdef Running running = running_in(job, frame.carries)
    cdef real* scores = frame.tables[0]
    cdef real* weights = frame.tables[1]
    cdef real* room = frame.tables[2]
    cdef bint rereads = reads_same_y(job, second_of(job))
    while advance(frame):
        score_attention(frame, scores, weights, room)
        softmax_block(job, block, scores, weights, running)
        if second_of(job).out.data == NULL:
            continue
        if attention.dropout:
            draw_dropout(job, block, room)
            multiply_tables(weights, room, table_vectors(job, block))
        turn_to(frame, SECOND, not rereads)
        if block.earlier_edges:
            shrink(second_of(job), block.carry, running.share)
        use_table(job, block, weights)
        sum_cols_by_head(second_of(job), block, frame.spread)
    return frame.is_sound


cdef void combine_attention(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t piece
    share_among_pieces(job, pieces, count)
    if second_of(job).out.data != NULL:
        for piece in range(count):
            shrink(second_of(job), partial_of(pieces + piece, carry_offset(job, SECOND)),
                   running_in(job, <char*>pieces[piece].partial).share)
    combine_sums(job, pieces, count)


cdef void find_score_gradients(
    Frame* frame, const char** statistics, real* weights, real* table
) noexcept nogil:
    """Fill `table` with the gradient of each score, and apply the dropout to `weights`."""
    cdef const Job* job = frame.job
    cdef const AttentionJob* attention = as_attention(job)
    cdef Block* block = turn_to(frame, SECOND, not reads_same_y(job, second_of(job)))
    cdef Py_ssize_t k, vectors = table_vectors(job, block)
    cdef vec* gradients = <vec*>table
    cdef real* means = frame.tables[3]
    cdef real* dropout = frame.tables[4]
    head_dots(second_of(job), block, table)
    gather_statistic(job, block, statistics, MEAN_GRADIENT, means)
    if attention.dropout:
        draw_dropout(job, block, dropout)
        multiply_tables(table, dropout, vectors)
    for k in range(vectors):
        gradients[k] = mul(sub(gradients[k], (<vec*>means)[k]), (<vec*>weights)[k])
    if attention.dropout:
        multiply_tables(weights, dropout, vectors)


cdef void sum_score_gradients(Frame* frame, real* table, const real* slopes) noexcept nogil:
    """Sum the gradient of x. For LEAKY_DOT it lacks the factor att; for LEAKY_SUM it is reals."""
    cdef const Job* job = frame.job
    cdef const AttentionJob* attention = as_attention(job)
    cdef Block* block = turn_to(frame, FIRST, False)
    cdef Py_ssize_t k, vectors = table_vectors(job, block)
    use_table(job, block, table)
    if attention.score == SCALED_DOT:
        for k in range(vectors):
            store(table + k * LANES, mul(load(table + k * LANES), splat(<real>attention.scale)))
        sum_cols_by_head(job, block, frame.spread)
    elif attention.score == LEAKY_DOT:
        sum_slopes_by_head(job, block, frame.spread)
    else:
        multiply_tables(table, slopes, vectors)
        sum_table_by_row(job, block, table)


cdef bint run_attention_gradient(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Set out to the gradient of x, and edge_out to that of the bias.

    On the matrix, x and y are Q and K, and the second's are the result's gradient and V. On its
    transpose both pairs are swapped, and second.out is the gradient of V.
    """
    cdef Frame* frame = start_frame(job, task, scratch)
    cdef Block* block = &frame.block
    cdef real* weights = frame.tables[0]
    cdef real* slopes = frame.tables[1]
    cdef real* gradients = frame.tables[2]
    cdef const char** statistics
    while advance(frame):
        score_attention(frame, weights, slopes, gradients)
        statistics = saved_rows(frame)
        recall_weights(job, block, statistics, weights, gradients)
        find_score_gradients(frame, statistics, weights, gradients)
        if as_paired(job).edge_out.data != NULL:
            write_table(job, block, gradients, as_paired(job).edge_out, True)
        if job.out.data != NULL:
            sum_score_gradients(frame, gradients, slopes)
        if second_of(job).out.data != NULL:
            use_table(job, block, weights)
            sum_cols_by_head(second_of(job), turn_to(frame, SECOND, False), frame.spread)
    return frame.is_sound
