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


cdef inline void add_edge(
    const Job* job, const Block* block, Tile tile, int message, bint extreme,
    const element* x, const element* y, const real* weights, Py_ssize_t e, vec* total,
) noexcept nogil:
    cdef vec v[MAX_TILE]
    cdef vec weight
    cdef int k
    if message == ANY_MESSAGE:
        any_message(job, x, y, block.scores + e, tile, v)
    if message != FEATURE_WEIGHTED_COL:
        weight = splat(weights[e])
    for k in range(tile.vectors):
        if message != ANY_MESSAGE:
            v[k] = read_tile(y, tile, k)
        if message == WEIGHTED_DIFFERENCE:
            v[k] = sub(v[k], read_tile(x, tile, k))
        if message == FEATURE_WEIGHTED_COL:
            weight = load_tile(weights + e * job.width + tile.start, tile, k)
        if extreme:
            total[k] = maximum(total[k], mul(weight, v[k]))
        else:
            total[k] = fma(weight, v[k], total[k])


cdef inline void aggregate_rows(
    const Job* job, Block* block, Tile tile, int message, bint extreme, bint prefetches
) noexcept nogil:
    # Few vectors would wait for each other's additions, so alternate edges get sums of their own.
    cdef bint alternates = tile.vectors <= 2 and not extreme and message != ANY_MESSAGE
    cdef vec total[MAX_TILE]
    cdef vec other[MAX_TILE]
    cdef vec empty = splat(-INFINITY if extreme else 0)
    cdef const char** y_rows = block.y_rows
    cdef const char** ahead = y_rows + block.prefetch_distance
    cdef bint prefetches_front = prefetches and not block.shares_prefetch
    cdef const real* weights = block.weights
    cdef real* carry = block.carry + tile.start
    cdef Py_ssize_t x_stride = job.x.stride, out_stride = job.out.stride
    cdef const char* x = job.x.data + block.first_row * x_stride + tile.start * sizeof(element)
    cdef char* out = job.out.data + block.first_row * out_stride + tile.start * sizeof(element)
    cdef AOp aop = job.aop
    cdef Py_ssize_t row, stop, e = 0, rows = block.rows
    cdef int64_t row_start = -block.earlier_edges
    cdef int k

    for k in range(tile.vectors):
        total[k] = load(carry + offset_of(tile, k)) if block.earlier_edges else empty
    for row in range(rows + block.is_open):
        stop = block.stops[row]
        x = <const char*>opaque(x)
        out = <char*>opaque(out)
        for k in range(tile.vectors):
            other[k] = empty
        while e < stop:
            prefetch_tile(ahead[e], tile, prefetches_front, prefetches)
            add_edge(job, block, tile, message, extreme, <const element*>x,
                     tile_of(y_rows[e], tile), weights, e, total)
            e += 1
            if alternates:
                if e == stop:
                    break
                prefetch_tile(ahead[e], tile, prefetches_front, prefetches)
                add_edge(job, block, tile, message, extreme, <const element*>x,
                         tile_of(y_rows[e], tile), weights, e, other)
                e += 1
        if alternates:
            for k in range(tile.vectors):
                total[k] = add(total[k], other[k])
        if row == rows:
            for k in range(tile.vectors):
                store(carry + offset_of(tile, k), total[k])
            return
        if extreme or not likely(aop != A_MEAN):
            for k in range(tile.vectors):
                total[k] = finish(aop if extreme else A_MEAN, extreme, total[k], e - row_start)
        for k in range(tile.vectors):
            write_tile(<element*>out, tile, k, total[k])
            total[k] = empty
        row_start = e
        x += x_stride
        out += out_stride


cdef inline void aggregate_tile(
    const Job* job, Block* block, Tile tile, int message, int extreme
) noexcept nogil:
    aggregate_rows(job, block, tile, message, extreme, block.prefetch_distance != 0)


cdef inline void aggregate_common_tile(
    const Job* job, Block* block, Tile tile, int message, int extreme
) noexcept nogil:
    if tile.vectors <= SHORT_LOOP and not block.prefetch_distance:
        aggregate_rows(job, block, tile, message, extreme, False)
    else:
        aggregate_tile(job, block, tile, message, extreme)


cdef inline bint is_extreme(const Job* job) noexcept nogil:
    return job.aop == A_MAX or job.aop == A_MIN


cdef void sum_single_feature(const Job* job, Block* block) noexcept nogil:
    """With one feature the lanes run over edges instead."""
    cdef real products[MAX_BLOCK_EDGES + MAX_LANES]
    cdef real sums[MAX_BLOCK_ROWS + 2 * MAX_LANES]
    cdef vec lane_sums[MAX_LANES]
    cdef const char** y_rows = block.y_rows
    cdef const real* weights = block.weights
    cdef Py_ssize_t row, first, stop, e, k, rows = block.rows + block.is_open
    cdef vec total, rest

    for k in range(block.edges // LANES):
        store(products + k * LANES, mul(gather(y_rows + k * LANES), load(weights + k * LANES)))
    k = block.edges % LANES
    if k:
        e = block.edges - k
        store(products + e, mul(gather(y_rows + e), load_first(weights + e, <int>k)))

    e = 0
    for k in range(vectors_in(rows)):
        first = k * LANES
        for row in range(first, first + LANES):
            stop = block.stops[row] if row < rows else e
            total = splat(0)
            while stop - e > LANES:
                total = add(total, load(products + e))
                e += LANES
            rest = keep(first_lanes(<int>(stop - e)), load(products + e))
            lane_sums[row - first] = add(total, rest)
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
    each_tile(aggregate_common_tile, MAX_TILE, job, block, WEIGHTED_COL, False)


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
    each_tile(aggregate_common_tile, 8, job, block, WEIGHTED_DIFFERENCE, False)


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
