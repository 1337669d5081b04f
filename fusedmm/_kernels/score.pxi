# The vector and reduce stages: one number per edge of the block, in block.scores.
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


cdef inline void score_tile_as(
    const Job* job, Block* block, Tile tile, int vop, int rop, bint by_row
) noexcept nogil:
    cdef vec x[MAX_TILE]
    cdef vec sums
    # The lanes of the last vector that the one before it has not counted.
    cdef mask fresh = last_lanes(
        LANES if tile.narrow else <int>tile.width - (tile.vectors - 1) * LANES
    )
    cdef const char** y_rows = block.y_rows
    cdef const char** ahead = y_rows + job.prefetch_distance
    cdef bint prefetches = job.prefetch_distance != 0
    cdef bint continues = tile.start != block.head_start
    cdef const char* x_row
    cdef Py_ssize_t group, stop, e = 0
    cdef int k

    for group in range(block.rows + block.is_open if by_row else block.edges):
        if by_row:
            x_row = job.x.data + (block.first_row + group) * job.x.stride
            stop = block.stops[group]
        else:
            x_row = block.x_rows[group]
            e = group
            stop = group + 1
        for k in range(tile.vectors):
            x[k] = read_tile(<const element*>x_row + tile.start, tile, k)
        while e < stop:
            if prefetches:
                prefetch_tile(ahead[e], tile)
            sums = edge_lane_sums(x, <const element*>y_rows[e] + tile.start, tile, fresh, vop, rop)
            block.lane_sums[e] = add(block.lane_sums[e], sums) if continues else sums
            e += 1


cdef inline void score_tile_by_row(
    const Job* job, Block* block, Tile tile, int vop, int rop
) noexcept nogil:
    score_tile_as(job, block, tile, vop, rop, True)


cdef inline void score_tile_by_edge(
    const Job* job, Block* block, Tile tile, int vop, int rop
) noexcept nogil:
    score_tile_as(job, block, tile, vop, rop, False)


cdef inline bint has_short_rows(const Block* block) noexcept nogil:
    """Is reloading x for every edge cheaper than a mispredicted branch for every row?"""
    return block.edges * block.head_width < tune(0, 64) * LANES * block.rows


cdef inline void sum_lanes_of_common(const Job* job, Block* block, int vop, int rop) noexcept nogil:
    if has_short_rows(block):
        find_x_rows(job, block)
        each_tile(score_tile_by_edge, MAX_TILE, job, block, vop, rop)
    else:
        each_tile(score_tile_by_row, MAX_TILE, job, block, vop, rop)


cdef void sum_lanes_of_products(const Job* job, Block* block) noexcept nogil:
    sum_lanes_of_common(job, block, V_MUL, R_SUM)


cdef void sum_lanes_of_distances(const Job* job, Block* block) noexcept nogil:
    sum_lanes_of_common(job, block, V_SUB, R_SQNORM)


cdef inline void sum_lanes_after(const Job* job, Block* block, int vop) noexcept nogil:
    if job.rop == R_SUM:
        each_tile(score_tile_by_edge, 4, job, block, vop, R_SUM)
    elif job.rop == R_DOT:
        each_tile(score_tile_by_edge, 4, job, block, vop, R_DOT)
    else:
        each_tile(score_tile_by_edge, 4, job, block, vop, R_SQNORM)


cdef void sum_lanes_of_any(const Job* job, Block* block) noexcept nogil:
    find_x_rows(job, block)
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


cdef void score_block(const Job* job, Block* block) noexcept nogil:
    cdef Py_ssize_t k, vectors = vectors_in(block.edges)
    cdef vec* scores = <vec*>block.scores
    if (job.vop == V_MUL and job.rop == R_SUM) or (job.vop == V_COL and job.rop == R_DOT):
        sum_lanes_of_products(job, block)
    elif job.vop in (V_SUB, V_RSUB) and job.rop in (R_SQNORM, R_NORM):
        sum_lanes_of_distances(job, block)
    else:
        sum_lanes_of_any(job, block)

    for k in range(block.edges, vectors * LANES):
        block.lane_sums[k] = splat(0)  # stale lanes could hold subnormals, which are slow
    for k in range(vectors):
        scores[k] = totals(block.lane_sums + k * LANES)
    if job.rop == R_NORM:
        for k in range(vectors):
            scores[k] = sqrt(scores[k])


cdef void apply_scalar_stage(const Job* job, Block* block) noexcept nogil:
    map_scalar_op(job.sop, <vec*>block.scores, vectors_in(block.edges))


cdef void weigh_scores(Block* block, real factor) noexcept nogil:
    """Fold the weights and a factor of 1 or -1 into the scores, which become the weights."""
    cdef const real* weights = block.weights
    cdef vec* scores = <vec*>block.scores
    cdef Py_ssize_t k, e, whole = block.edges // LANES
    for k in range(whole):
        scores[k] = mul(mul(scores[k], load(weights + k * LANES)), splat(factor))
    for e in range(whole * LANES, block.edges):
        block.scores[e] = block.scores[e] * weights[e] * factor
    block.weights = block.scores
