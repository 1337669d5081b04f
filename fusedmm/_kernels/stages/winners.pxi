# A maximum or minimum that keeps which edge won each feature, and its gradient. The winners are
# edge ids in words as wide as a real. The first edge wins a tie, and the first NaN beats all.

cdef inline void take_if_better(vec term, vec id, vec* best, vec* winner) noexcept nogil:
    cdef mask better = beats(term, best[0])
    best[0] = select(better, term, best[0])
    winner[0] = select(better, id, winner[0])


cdef inline void write_winner(
    const Job* job, int64_t row, int64_t edges, Tile tile, int k, vec best, vec winner
) noexcept nogil:
    cdef out_element* out = <out_element*>(job.out.data + row * job.out.stride) + tile.start
    write_tile(out, tile, k, finish(job.aop, True, best, edges))
    cdef Rows winners = as_winners(job).winners
    store_tile(<real*>(winners.data + row * winners.stride) + tile.start, tile, k, winner)


cdef inline void find_winners(
    const Job* job, Block* block, Tile tile, int weighting, int unused
) noexcept nogil:
    cdef vec best[MAX_TILE]
    cdef vec winner[MAX_TILE]
    cdef vec id, term
    cdef real* carried_best = block.carry + tile.start
    cdef real* carried_winner = <real*>(<char*>carried_best + carry_offset(job, SECOND))
    cdef const char** y_rows = block.y_rows
    cdef const real* ids = block.scores
    cdef const real* weights = block.weights
    cdef const element* y
    cdef Py_ssize_t stride = 1 if weighting == PER_EDGE else block.weight_stride
    cdef Py_ssize_t row, stop, e = 0, distance = block.prefetch_distance
    cdef int64_t row_start = -block.earlier_edges
    cdef int k
    for row in range(block.rows + block.is_open):
        stop = block.stops[row]
        for k in range(tile.vectors):
            best[k], winner[k] = splat(-INFINITY), splat(ids[e])
            if row_start < 0:
                best[k] = load(carried_best + offset_of(tile, k))
                winner[k] = load(carried_winner + offset_of(tile, k))
        while e < stop:
            prefetch_tile(y_rows[e + distance], tile, distance != 0, distance != 0)
            y, id = tile_of(y_rows[e], tile), splat(ids[e])
            for k in range(tile.vectors):
                term = weight_at(weights + e * stride, weighting, NULL, tile, k)
                take_if_better(mul(term, read_tile(y, tile, k)), id, best + k, winner + k)
            e += 1
        for k in range(tile.vectors):
            if row == block.rows:
                store(carried_best + offset_of(tile, k), best[k])
                store(carried_winner + offset_of(tile, k), winner[k])
            else:
                write_winner(job, block.first_row + row, e - row_start, tile, k, best[k], winner[k])
        row_start = e


cdef inline void list_ids(const Job* job, Block* block) noexcept nogil:
    """Put the bits of each edge's id in the block's scores."""
    cdef Py_ssize_t e
    cdef word id
    for e in range(block.edges):
        id = <word>edge_id(job, block.first_edge + e)
        memcpy(block.scores + e, &id, sizeof(real))


cdef bint run_winners(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Set out[i] to the extreme over row i of weight * y, and winners[i] to its edge's id."""
    cdef Frame* frame = start_frame(job, task, scratch)
    cdef Block* block = &frame.block
    start_weights(job, task, block)
    while advance(frame):
        list_ids(job, turn_to(frame, FIRST, True))
        if job.heads == 1:
            read_weights(job, block)
            each_tile(find_winners, 4, job, block, PER_EDGE, 0)
        else:
            read_feature_weights(job, block, frame.spread)
            each_tile(find_winners, 3, job, block, PER_FEATURE, 0)
    return frame.is_sound


cdef void combine_winners(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    cdef size_t ids = carry_offset(job, SECOND)
    cdef Py_ssize_t piece, k
    cdef Tile tile
    cdef vec best, winner
    for k in range(vectors_in(job.width)):
        tile = vector_at(k * LANES, job.width)
        best, winner = splat(-INFINITY), load(partial_of(pieces, ids) + tile.start)
        for piece in range(count):
            take_if_better(load(partial_of(pieces + piece, 0) + tile.start),
                           load(partial_of(pieces + piece, ids) + tile.start), &best, &winner)
        write_winner(job, pieces[0].first_row, 1, tile, 0, best, winner)


cdef inline void won_col(
    const Job* job, const Block* block, Py_ssize_t e, const element* x, const element* y, Tile tile,
    vec* v,
) noexcept nogil:
    """Read y in the features that this edge won, and 0 in the others."""
    cdef const real* winners = <const real*>opaque(<const real*>block.saved_rows[e] + tile.start)
    cdef const real* ahead = <const real*>block.saved_rows[e + block.prefetch_distance] + tile.start
    cdef vec id = splat(block.scores[e])
    cdef int k
    for k in range(tile.vectors):
        if k * VECTOR_BYTES % CACHE_LINE == 0:
            prefetch(ahead + k * LANES)
        v[k] = keep(same_bits(load_tile(winners, tile, k), id), read_tile(y, tile, k))


cdef inline void won_tile(
    const Job* job, Block* block, Tile tile, int weighting, int unused
) noexcept nogil:
    aggregate_rows(job, block, tile, won_col, weighting, False, block.prefetch_distance != 0)


cdef bint run_winners_gradient(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Send the result's gradient back along the edges that won.

    On the transpose, y is the result's gradient and out that of the features.
    On the matrix, x is the result's gradient, y the features, and edge_out the values' gradient.
    """
    cdef Frame* frame = start_frame(job, task, scratch)
    cdef Block* block = &frame.block
    frame.saved = as_winners(job).winners
    start_weights(job, task, block)
    while advance(frame):
        turn_to(frame, FIRST, True).saved_rows = saved_rows(frame)
        list_ids(job, block)
        if not as_paired(job).is_transposed:
            score_any_heads(WON_PRODUCT, job, block, block.saved_rows, frame.tables[0])
            write_table(job, block, frame.tables[0], as_paired(job).edge_out, True)
        elif job.heads == 1:
            read_weights(job, block)
            each_tile(won_tile, 8, job, block, PER_EDGE, 0)
        else:
            read_feature_weights(job, block, frame.spread)
            each_tile(won_tile, 3, job, block, PER_FEATURE, 0)
    return frame.is_sound
