# The online softmax over a table of scores, and dropout.
#
# A row's weights are normalised over the edges seen so far, so its accumulators always hold a
# weighted mean. When the row goes on in another block, they shrink to their share of the new total.

# A row's softmax statistics are these three, each with one real per head.
cdef enum Statistic:
    TOP_SCORE, INVERSE_TOTAL
    MEAN_GRADIENT  # the weighted mean of the weights' gradients; the caller fills it in

# The open row's state, each with one real per head.
cdef struct Running:
    real* top
    real* total  # of exp(score - top)
    real* share  # of the earlier blocks in that total


cdef inline Running running_in(const Job* job, char* carries) noexcept nogil:
    cdef char* start = carries + carry_offset(job, SAVED)
    cdef size_t size = state_bytes(job)
    return Running(<real*>start, <real*>(start + size), <real*>(start + 2 * size))


cdef inline void save_statistics(
    const Job* job, int64_t row, Py_ssize_t first_head, vec top, vec inverse
) noexcept nogil:
    cdef real* saved = <real*>(job.statistics.data + row * job.statistics.stride) + first_head
    cdef Tile tile = vector_at(first_head, job.heads)
    store_tile(saved + <Py_ssize_t>TOP_SCORE * job.heads, tile, 0, top)
    store_tile(saved + <Py_ssize_t>INVERSE_TOTAL * job.heads, tile, 0, inverse)


cdef inline void softmax_rows(
    const Job* job, const Block* block, Py_ssize_t slots, Py_ssize_t first_head,
    const real* scores, real* weights, Running running,
) noexcept nogil:
    cdef Py_ssize_t row, k, start, last, stop = 0, step = max(slots, <Py_ssize_t>LANES)
    cdef Py_ssize_t rows = block.rows, resumed = 0 if block.earlier_edges else -1
    cdef bint saves_statistics = job.statistics.data != NULL
    cdef vec top, total, tail, weight, earlier, inverse
    for row in range(rows + block.is_open):
        start, stop = stop + first_head, block.stops[row] * slots
        # Starting from a finite top makes a row of -inf come out as 0.
        top = splat(LOWEST) if likely(row != resumed) else load(running.top + first_head)
        last = start
        while last + step < stop:
            top = if_above(load(scores + last), top)
            last += step
        tail = select(first_lanes(<int>(stop - last)), load(scores + last), splat(-INFINITY))
        top = across_edges(if_above(tail, top), slots, True)

        total = tail = exp_of_negative(sub(tail, top))
        k = start
        while k < last:
            weight = exp_of_negative(sub(load(scores + k), top))
            store(weights + k, weight)
            total = add(total, weight)
            k += step
        total = across_edges(total, slots, False)
        if likely(row != resumed):
            inverse = reciprocal_or_zero(total)
        else:
            earlier = exp_of_negative(sub(load(running.top + first_head), top))
            earlier = mul(earlier, load(running.total + first_head))
            total = add(total, earlier)
            inverse = reciprocal_or_zero(total)
            store(running.share + first_head, mul(earlier, inverse))

        k = start
        while k < last:
            store(weights + k, mul(load(weights + k), inverse))
            k += step
        store(weights + last, mul(tail, inverse))  # the next row overwrites the spare lanes
        if row == rows:
            store(running.top + first_head, top)
            store(running.total + first_head, total)
        elif saves_statistics:
            save_statistics(job, block.first_row + row, first_head, top, inverse)


cdef void softmax_block(
    const Job* job, const Block* block, const real* scores, real* weights, Running running
) noexcept nogil:
    cdef Py_ssize_t group
    if job.heads == 1:
        softmax_rows(job, block, 1, 0, scores, weights, running)
        return
    for group in range(vectors_in(job.heads)):
        softmax_rows(job, block, slots_for(job.heads), group * LANES, scores, weights, running)


cdef void shrink(const Job* job, real* accumulators, const real* shares) noexcept nogil:
    cdef Py_ssize_t head, k, width = job.width // job.heads
    cdef real share
    for head in range(job.heads):
        share = shares[head]
        for k in range(width // LANES):
            store(accumulators + k * LANES, mul(load(accumulators + k * LANES), splat(share)))
        for k in range(width - width % LANES, width):
            accumulators[k] *= share
        accumulators += width


cdef void share_among_pieces(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    """Give each piece of a split row its share of the row's total, and save the statistics."""
    cdef Py_ssize_t group, piece, at
    cdef vec top, total, part
    cdef Running running
    for group in range(vectors_in(job.heads)):
        at, top, total = group * LANES, splat(LOWEST), splat(0)
        for piece in range(count):
            top = if_above(load(running_in(job, <char*>pieces[piece].partial).top + at), top)
        for piece in range(count):
            running = running_in(job, <char*>pieces[piece].partial)
            part = exp_of_negative(sub(load(running.top + at), top))
            part = mul(part, load(running.total + at))
            store(running.share + at, part)
            total = add(total, part)
        total = reciprocal_or_zero(total)
        for piece in range(count):
            running = running_in(job, <char*>pieces[piece].partial)
            store(running.share + at, mul(load(running.share + at), total))
        if job.statistics.data != NULL:
            save_statistics(job, pieces[0].first_row, at, top, total)


cdef inline void gather_statistic(
    const Job* job, const Block* block, const char** rows, Statistic statistic, real* table
) noexcept nogil:
    gather_table(job, block, rows, <Py_ssize_t>statistic * job.heads * sizeof(real), True, table)


cdef void recall_weights(
    const Job* job, const Block* block, const char** statistics, real* scores, real* room
) noexcept nogil:
    """Turn scores into their softmax weights by the forward pass's statistics."""
    cdef Py_ssize_t k, vectors = table_vectors(job, block)
    cdef vec* weights = <vec*>scores
    cdef vec* saved = <vec*>room
    gather_statistic(job, block, statistics, TOP_SCORE, room)
    for k in range(vectors):
        weights[k] = exp_of_negative(sub(weights[k], saved[k]))
    gather_statistic(job, block, statistics, INVERSE_TOTAL, room)
    for k in range(vectors):
        weights[k] = mul(weights[k], saved[k])


cdef void draw_dropout(const Job* job, const Block* block, real* table) noexcept nogil:
    """Fill `table` with 0 or 1 / (1 - dropout), by the seed, the edge's id and the head alone."""
    cdef const AttentionJob* attention = as_attention(job)
    cdef Py_ssize_t e, group, slots = slots_for(job.heads)
    cdef real kept = <real>(1 / (1 - attention.dropout)) if attention.dropout < 1 else 0
    cdef real threshold = <real>attention.dropout * (1 << 23)
    cdef uint32_t lane, edge, first, seed = <uint32_t>attention.seed
    for e in range(block.edges):
        edge = <uint32_t>edge_id(job, block.first_edge + e)
        for group in range(vectors_in(slots)):
            first = <uint32_t>(group * LANES)
            for lane in range(LANES):  # the next edge overwrites what this one writes too many
                table[e * slots + group * LANES + lane] = (
                    kept if <int32_t>dropout_draw(edge, seed, first + lane) >= threshold else 0
                )
