# The vector, reduce and scalar stages: one number per edge of the block, in block.scores.
#
# Each edge leaves a vector of partial sums. Those of LANES edges are then added up together,
# which costs a fraction of one horizontal sum per edge.

cdef inline vec edge_lane_sums(
    const vec* x, const element* y, Tile tile, mask fresh, int vop, int rop
) noexcept nogil:
    cdef vec sums[2]
    cdef vec left, right, y_k
    cdef int step, k, chains = 2 if tile.vectors > 4 else 1
    for step in range(tile.vectors):
        k = tile.vectors - 1 - step
        y_k = read_tile(y, tile, k)
        left = vector_op(vop, x[k], y_k)
        right = left if rop == R_SQNORM else x[k]
        if rop == R_SUM and vop == V_MUL:
            left = y_k
        elif rop == R_SUM:
            right = splat(1)
        if step == 0:
            sums[0] = keep(fresh, mul(left, right))
        elif step < chains:
            sums[step] = mul(left, right)
        else:
            sums[step % chains] = fma(left, right, sums[step % chains])
    return add(sums[0], sums[1]) if chains == 2 else sums[0]


cdef inline void score_rows(
    const Job* job, Block* block, Tile tile, int vop, int rop, bint continues, bint prefetches
) noexcept nogil:
    cdef vec x[MAX_TILE]
    cdef vec sums
    # The lanes of the last vector that the one before it has not counted.
    cdef mask fresh = last_lanes(
        LANES if tile.narrow else <int>tile.width - (tile.vectors - 1) * LANES
    )
    cdef const char** y_rows = block.y_rows
    cdef const char** ahead = y_rows + block.prefetch_distance
    cdef bint prefetches_back = prefetches and not block.shares_prefetch
    cdef Py_ssize_t row, stop, e = 0, stride = job.x.stride
    cdef const char* x_row = job.x.data + block.first_row * stride
    cdef int k

    for row in range(block.rows + block.is_open):
        stop = block.stops[row]
        for k in range(tile.vectors):
            x[k] = read_tile(tile_of(x_row, tile), tile, k)
        while e < stop:
            prefetch_tile(ahead[e], tile, prefetches, prefetches_back)
            sums = edge_lane_sums(x, tile_of(y_rows[e], tile), tile, fresh, vop, rop)
            block.lane_sums[e] = sums if likely(not continues) else add(block.lane_sums[e], sums)
            e += 1
        x_row += stride


cdef inline void score_tile(
    const Job* job, Block* block, Tile tile, int vop, int rop
) noexcept nogil:
    score_rows(job, block, tile, vop, rop, tile.start != 0, block.prefetch_distance != 0)


cdef inline void score_common_tile(
    const Job* job, Block* block, Tile tile, int vop, int rop
) noexcept nogil:
    # On cached features, even branches that never change are a good part of a short loop.
    if tile.vectors > SHORT_LOOP or tile.start != 0 or block.prefetch_distance:
        score_tile(job, block, tile, vop, rop)
    else:
        score_rows(job, block, tile, vop, rop, False, False)


cdef void sum_lanes_of_products(const Job* job, Block* block) noexcept nogil:
    each_tile(score_common_tile, MAX_TILE, job, block, V_MUL, R_SUM)


cdef void sum_lanes_of_distances(const Job* job, Block* block) noexcept nogil:
    each_tile(score_common_tile, MAX_TILE, job, block, V_SUB, R_SQNORM)


cdef inline void sum_lanes_after(const Job* job, Block* block, int vop) noexcept nogil:
    """Sum the lanes after this vector stage. Products and distances never come here."""
    if job.rop == R_SUM:
        if vop != V_MUL:
            each_tile(score_tile, 4, job, block, vop, R_SUM)
    elif job.rop == R_DOT:
        if vop != V_COL:
            each_tile(score_tile, 4, job, block, vop, R_DOT)
    elif vop not in (V_SUB, V_RSUB):
        each_tile(score_tile, 4, job, block, vop, R_SQNORM)


cdef void sum_lanes_of_any(const Job* job, Block* block) noexcept nogil:
    if job.vop == V_ROW:
        sum_lanes_after(job, block, V_ROW)
    elif job.vop == V_COL:
        sum_lanes_after(job, block, V_COL)
    elif job.vop == V_ADD:
        sum_lanes_after(job, block, V_ADD)
    elif job.vop == V_SUB:
        sum_lanes_after(job, block, V_SUB)
    elif job.vop == V_RSUB:
        sum_lanes_after(job, block, V_RSUB)
    elif job.vop == V_MUL:
        sum_lanes_after(job, block, V_MUL)
    elif job.vop == V_MAX:
        sum_lanes_after(job, block, V_MAX)
    else:
        sum_lanes_after(job, block, V_MIN)


cdef inline void total_lane_sums(Block* block, real* target) noexcept nogil:
    cdef Py_ssize_t k, vectors = vectors_in(block.edges)
    for k in range(block.edges, vectors * LANES):
        block.lane_sums[k] = splat(0)  # stale lanes could hold subnormals, which are slow
    for k in range(vectors):
        (<vec*>target)[k] = totals(block.lane_sums + k * LANES)


cdef void reduce_block(const Job* job, Block* block, real* target) noexcept nogil:
    """Run the first two stages."""
    cdef Py_ssize_t k
    cdef vec* scores = <vec*>target
    if (job.vop == V_MUL and job.rop == R_SUM) or (job.vop == V_COL and job.rop == R_DOT):
        sum_lanes_of_products(job, block)
    elif job.vop in (V_SUB, V_RSUB) and job.rop in (R_SQNORM, R_NORM):
        sum_lanes_of_distances(job, block)
    elif not WIDENS:
        sum_lanes_of_any(job, block)

    total_lane_sums(block, target)
    if job.rop == R_NORM:
        for k in range(vectors_in(block.edges)):
            scores[k] = sqrt(scores[k])


cdef void score_block(const Job* job, Block* block) noexcept nogil:
    """Run the first three stages."""
    reduce_block(job, block, block.scores)
    map_scalar_op(job.sop, <vec*>block.scores, vectors_in(block.edges))


cdef void weigh_scores(Block* block, real sign) noexcept nogil:
    """Multiply the scores by the weights and a sign; they then serve as the weights."""
    cdef const real* weights = block.weights
    cdef vec* scores = <vec*>block.scores
    cdef Py_ssize_t k, e, whole = block.edges // LANES
    for k in range(whole):
        scores[k] = mul(mul(scores[k], load(weights + k * LANES)), splat(sign))
    for e in range(whole * LANES, block.edges):
        block.scores[e] = block.scores[e] * weights[e] * sign
    block.weights = block.scores
