# The message and aggregate stages. A tile of the output row stays in registers while its edges
# pass, and is written once.

cdef enum Message:
    WEIGHTED_COL  # weight * y
    WEIGHTED_DIFFERENCE  # weight * (y - x)
    FEATURE_WEIGHTED_COL  # a weight for each feature of y
    ANY_MESSAGE  # weight * whatever the job's stages give


cdef inline void vector_op_as(
    int vop, const element* x, const element* y, Tile tile, vec* t
) noexcept nogil:
    cdef int k
    for k in range(tile.vectors):
        t[k] = vector_op(vop, read_tile(x, tile, k), read_tile(y, tile, k))


cdef inline void message_op_as(
    int mop, const vec* t, const element* y, Tile tile, vec* h
) noexcept nogil:
    cdef int k
    for k in range(tile.vectors):
        h[k] = message_op(mop, h[k], t[k], read_tile(y, tile, k))


cdef inline void any_message(
    const Job* job, const element* x, const element* y, const real* score, Tile tile, vec* h
) noexcept nogil:
    """Choose each stage per edge and tile. The branches never change, so they are cheap."""
    cdef vec t[MAX_TILE]
    cdef int k
    if job.vop == V_ROW:
        vector_op_as(V_ROW, x, y, tile, t)
    elif job.vop == V_COL:
        vector_op_as(V_COL, x, y, tile, t)
    elif job.vop == V_ADD:
        vector_op_as(V_ADD, x, y, tile, t)
    elif job.vop == V_SUB:
        vector_op_as(V_SUB, x, y, tile, t)
    elif job.vop == V_RSUB:
        vector_op_as(V_RSUB, x, y, tile, t)
    elif job.vop == V_MUL:
        vector_op_as(V_MUL, x, y, tile, t)
    elif job.vop == V_MAX:
        vector_op_as(V_MAX, x, y, tile, t)
    else:
        vector_op_as(V_MIN, x, y, tile, t)

    if job.rop == R_NONE:
        for k in range(tile.vectors):
            h[k] = t[k]
        map_scalar_op(job.sop, h, tile.vectors)
    else:
        for k in range(tile.vectors):
            h[k] = splat(score[0])

    if job.mop == M_MUL_COL:
        message_op_as(M_MUL_COL, t, y, tile, h)
    elif job.mop == M_MUL_VEC:
        message_op_as(M_MUL_VEC, t, y, tile, h)
    elif job.mop == M_ADD_VEC:
        message_op_as(M_ADD_VEC, t, y, tile, h)


cdef inline vec finish(AOp aop, bint extreme, vec total, int64_t edges) noexcept nogil:
    if extreme:
        return keep(nonzero(splat(<real>edges)), neg(total) if aop == A_MIN else total)
    return div(total, splat(<real>max(edges, <int64_t>1))) if aop == A_MEAN else total


cdef inline void aggregate_tile(
    const Job* job, Block* block, Tile tile, int message, int extreme
) noexcept nogil:
    cdef vec total[MAX_TILE]
    cdef vec v[MAX_TILE]
    cdef vec weight, empty = splat(-INFINITY if extreme else 0)
    cdef const char** y_rows = block.y_rows
    cdef const char** ahead = y_rows + job.prefetch_distance
    cdef bint prefetches = job.prefetch_distance != 0 and job.rop == R_NONE  # else scoring did
    cdef const real* weights = block.weights
    cdef real* carry = block.carry + tile.start
    cdef const char* x = job.x.data + block.first_row * job.x.stride + tile.start * sizeof(element)
    cdef char* out = job.out.data + block.first_row * job.out.stride + tile.start * sizeof(element)
    cdef const element* y
    cdef Py_ssize_t row, stop, e = 0, rows = block.rows
    cdef int64_t row_start = -block.earlier_edges
    cdef int k

    for k in range(tile.vectors):
        total[k] = load(carry + offset_of(tile, k)) if block.earlier_edges else empty
    for row in range(rows + block.is_open):
        stop = block.stops[row]
        while e < stop:
            if prefetches:
                prefetch_tile(ahead[e], tile)
            y = <const element*>y_rows[e] + tile.start
            if message == ANY_MESSAGE:
                any_message(job, <const element*>x, y, block.scores + e, tile, v)
            if message != FEATURE_WEIGHTED_COL:
                weight = splat(weights[e])
            for k in range(tile.vectors):
                if message != ANY_MESSAGE:
                    v[k] = read_tile(y, tile, k)
                if message == WEIGHTED_DIFFERENCE:
                    v[k] = sub(v[k], read_tile(<const element*>x, tile, k))
                if message == FEATURE_WEIGHTED_COL:
                    weight = load_tile(weights + e * job.width + tile.start, tile, k)
                if extreme:
                    total[k] = maximum(total[k], mul(weight, v[k]))
                else:
                    total[k] = fma(weight, v[k], total[k])
            e += 1
        if row == rows:
            for k in range(tile.vectors):
                store(carry + offset_of(tile, k), total[k])
            return
        if extreme or job.aop == A_MEAN:
            for k in range(tile.vectors):
                total[k] = finish(job.aop if extreme else A_MEAN, extreme, total[k], e - row_start)
        for k in range(tile.vectors):
            write_tile(<element*>out, tile, k, total[k])
            total[k] = empty
        row_start = e
        x += job.x.stride
        out += job.out.stride


cdef inline bint is_extreme(const Job* job) noexcept nogil:
    return job.aop == A_MAX or job.aop == A_MIN


cdef void sum_single_feature(const Job* job, Block* block) noexcept nogil:
    """With one feature the lanes run over edges instead."""
    cdef element gathered[MAX_BLOCK_EDGES + MAX_LANES]
    cdef real products[MAX_BLOCK_EDGES + MAX_LANES]
    cdef real sums[MAX_BLOCK_ROWS + 2 * MAX_LANES]
    cdef vec lane_sums[MAX_LANES]
    cdef const char** y_rows = block.y_rows
    cdef Py_ssize_t row, first, stop, e, k, rows = block.rows + block.is_open
    cdef vec total

    for e in range(block.edges):
        gathered[e] = (<const element*>y_rows[e])[0]
    memset(gathered + block.edges, 0, LANES * sizeof(element))
    for k in range(vectors_in(block.edges)):
        store(products + k * LANES, read(gathered + k * LANES))
    for e in range(block.edges):
        products[e] *= block.weights[e]

    e = 0
    for k in range(vectors_in(rows)):
        first = k * LANES
        for row in range(first, first + LANES):
            stop = block.stops[row] if row < rows else e
            total = splat(0)
            while stop - e > LANES:
                total = add(total, load(products + e))
                e += LANES
            lane_sums[row - first] = add(total, keep(first_lanes(<int>(stop - e)), load(products + e)))
            e = stop
        store(sums + first, totals(lane_sums))

    if block.earlier_edges:
        sums[0] += block.carry[0]
    if block.is_open:
        block.carry[0] = sums[block.rows]
    e = -block.earlier_edges
    for row in range(block.rows):
        write_first(
            <element*>(job.out.data + (block.first_row + row) * job.out.stride),
            finish(job.aop, False, splat(sums[row]), block.stops[row] - e), 1,
        )
        e = block.stops[row]


cdef void sum_weighted_cols(const Job* job, Block* block) noexcept nogil:
    each_tile(aggregate_tile, MAX_TILE, job, block, WEIGHTED_COL, False)


cdef void max_weighted_cols(const Job* job, Block* block) noexcept nogil:
    each_tile(aggregate_tile, 8, job, block, WEIGHTED_COL, True)


cdef inline void aggregate_weighted_cols(const Job* job, Block* block) noexcept nogil:
    if is_extreme(job):
        max_weighted_cols(job, block)
    elif job.width == 1:
        sum_single_feature(job, block)
    else:
        sum_weighted_cols(job, block)


cdef void sum_weighted_differences(const Job* job, Block* block) noexcept nogil:
    each_tile(aggregate_tile, 8, job, block, WEIGHTED_DIFFERENCE, False)


cdef void aggregate_feature_weighted_cols(const Job* job, Block* block) noexcept nogil:
    if is_extreme(job):
        each_tile(aggregate_tile, 4, job, block, FEATURE_WEIGHTED_COL, True)
    else:
        each_tile(aggregate_tile, 8, job, block, FEATURE_WEIGHTED_COL, False)


cdef void aggregate_any_message(const Job* job, Block* block) noexcept nogil:
    if is_extreme(job):
        each_tile(aggregate_tile, 4, job, block, ANY_MESSAGE, True)
    else:
        each_tile(aggregate_tile, 4, job, block, ANY_MESSAGE, False)


cdef size_t row_bytes(const Job* job) noexcept nogil:
    """Room for a row of reals and a spare vector, in whole cache lines."""
    return (job.width * sizeof(real) // CACHE_LINE + 2) * CACHE_LINE


cdef void combine_pieces(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    cdef element* out = <element*>(job.out.data + pieces[0].first_row * job.out.stride)
    cdef int64_t edges = pieces[count - 1].end_edge - pieces[0].first_edge
    cdef Py_ssize_t start, piece, k
    cdef Tile tile
    cdef vec total, part
    for k in range(vectors_in(job.width)):
        start = k * LANES
        tile = Tile(start, min(job.width - start, <Py_ssize_t>LANES), 1, job.width - start < LANES)
        total = load_tile(<const real*>pieces[0].partial + start, tile, 0)
        for piece in range(1, count):
            part = load_tile(<const real*>pieces[piece].partial + start, tile, 0)
            total = maximum(total, part) if is_extreme(job) else add(total, part)
        write_tile(out + start, tile, 0, finish(job.aop, is_extreme(job), total, edges))
