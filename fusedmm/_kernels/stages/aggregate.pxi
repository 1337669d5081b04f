# The message and aggregate stages. A tile of the output row stays in registers while its edges
# pass, and is written once.

# An edge's term is a weight times a message.
cdef enum Weighting:
    PER_EDGE
    PER_HEAD  # heads are whole vectors
    PER_HALF_VECTOR  # heads are half a vector
    PER_FEATURE

# Fills `v` with a tile of edge e's message. It reaches the kernels as a constant pointer, not as an
# enum member, so that the compiler need not copy every message's code into every kernel.
ctypedef void (*Message)(
    const Job* job, const Block* block, Py_ssize_t e, const element* x, const element* y, Tile tile,
    vec* v,
) noexcept nogil


cdef inline void col(
    const Job* job, const Block* block, Py_ssize_t e, const element* x, const element* y, Tile tile,
    vec* v,
) noexcept nogil:
    vector_op_as(V_COL, x, y, tile, v)


cdef inline void difference(
    const Job* job, const Block* block, Py_ssize_t e, const element* x, const element* y, Tile tile,
    vec* v,
) noexcept nogil:
    vector_op_as(V_RSUB, x, y, tile, v)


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
    const Job* job, const Block* block, Py_ssize_t e, const element* x, const element* y, Tile tile,
    vec* h,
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
            h[k] = splat(block.scores[e])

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


cdef inline vec weight_at(
    const real* weights, int weighting, const Py_ssize_t* heads, Tile tile, int k
) noexcept nogil:
    """Return an edge's weights for one vector of a tile. `heads` has each vector's head."""
    if weighting == PER_HEAD:
        return splat(weights[heads[k]])
    if weighting == PER_HALF_VECTOR:
        weights += <size_t>(tile.start + offset_of(tile, k)) // (LANES // 2)
        return select(first_lanes(LANES // 2), splat(weights[0]), splat(weights[1]))
    if weighting == PER_FEATURE:
        return load_tile(weights + tile.start, tile, k)
    return splat(weights[0])


cdef inline void add_terms(
    const real* weights, int weighting, const Py_ssize_t* heads, Tile tile, bint extreme,
    const vec* v, vec* total,
) noexcept nogil:
    cdef vec weight
    cdef int k
    if weighting != PER_EDGE:
        weights = <const real*>opaque(weights)
    for k in range(tile.vectors):
        weight = weight_at(weights, weighting, heads, tile, k)
        if extreme:
            total[k] = maximum(total[k], mul(weight, v[k]))
        else:
            total[k] = fma(weight, v[k], total[k])


cdef inline void aggregate_rows(
    const Job* job, Block* block, Tile tile, Message message, int weighting, bint extreme,
    bint prefetches,
) noexcept nogil:
    # Few vectors would wait for each other's additions, so alternate edges get sums of their own.
    cdef bint alternates = (
        tile.vectors <= 2 and not extreme and (message == col or message == difference)
    )
    cdef Py_ssize_t weight_stride = 1 if weighting == PER_EDGE else block.weight_stride
    cdef vec v[MAX_TILE]
    cdef Py_ssize_t heads[MAX_TILE]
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
    cdef char* out = job.out.data + block.first_row * out_stride + tile.start * sizeof(out_element)
    cdef AOp aop = job.aop
    cdef Py_ssize_t row, stop, e = 0, rows = block.rows
    cdef int64_t row_start = -block.earlier_edges
    cdef int k

    for k in range(tile.vectors):
        total[k] = load(carry + offset_of(tile, k)) if block.earlier_edges else empty
        heads[k] = <Py_ssize_t>((tile.start + k * LANES + 0.5) * (<double>job.heads / job.width))
    for row in range(rows + block.is_open):
        stop = block.stops[row]
        x = <const char*>opaque(x)
        out = <char*>opaque(out)
        for k in range(tile.vectors):
            other[k] = empty
        while e < stop:
            prefetch_tile(ahead[e], tile, prefetches_front, prefetches)
            message(job, block, e, <const element*>x, tile_of(y_rows[e], tile), tile, v)
            add_terms(weights + e * weight_stride, weighting, heads, tile, extreme, v, total)
            e += 1
            if alternates:
                if e == stop:
                    break
                prefetch_tile(ahead[e], tile, prefetches_front, prefetches)
                message(job, block, e, <const element*>x, tile_of(y_rows[e], tile), tile, v)
                add_terms(weights + e * weight_stride, weighting, heads, tile, extreme, v, other)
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
            write_tile(<out_element*>out, tile, k, total[k])
            total[k] = empty
        row_start = e
        x += x_stride
        out += out_stride


cdef inline void col_tile(
    const Job* job, Block* block, Tile tile, int weighting, int extreme
) noexcept nogil:
    aggregate_rows(job, block, tile, col, weighting, extreme, block.prefetch_distance != 0)


cdef inline void any_tile(
    const Job* job, Block* block, Tile tile, int weighting, int extreme
) noexcept nogil:
    aggregate_rows(job, block, tile, any_message, weighting, extreme, block.prefetch_distance != 0)


cdef inline void common_tile(
    const Job* job, Block* block, Tile tile, int vop, int unused
) noexcept nogil:
    cdef Message message = col if vop == V_COL else difference
    if tile.vectors <= SHORT_LOOP and not block.prefetch_distance:
        aggregate_rows(job, block, tile, message, PER_EDGE, False, False)
    else:
        aggregate_rows(job, block, tile, message, PER_EDGE, False, block.prefetch_distance != 0)


cdef inline bint is_extreme(const Job* job) noexcept nogil:
    return job.aop == A_MAX or job.aop == A_MIN


cdef inline bint sums_cols(const Job* job) noexcept nogil:
    """Tell whether the job is spmm, under any reduction."""
    return job.vop == V_COL and job.rop == R_NONE and job.sop == S_IDENTITY and job.mop == M_NONE


cdef void sum_single_feature(const Job* job, Block* block) noexcept nogil:
    """Sum a single feature, with the lanes running over edges instead."""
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
            <out_element*>(job.out.data + (block.first_row + row) * job.out.stride),
            finish(job.aop, False, splat(sums[row]), block.stops[row] - e), 1,
        )
        e = block.stops[row]


cdef void sum_weighted_cols(const Job* job, Block* block) noexcept nogil:
    each_tile(common_tile, MAX_TILE, job, block, V_COL, 0)


cdef void max_weighted_cols(const Job* job, Block* block) noexcept nogil:
    each_tile(col_tile, 8, job, block, PER_EDGE, True)


cdef inline void aggregate_weighted_cols(const Job* job, Block* block) noexcept nogil:
    if is_extreme(job):
        max_weighted_cols(job, block)
    elif job.width == 1:
        sum_single_feature(job, block)
    else:
        sum_weighted_cols(job, block)


cdef void sum_weighted_differences(const Job* job, Block* block) noexcept nogil:
    each_tile(common_tile, 8, job, block, V_RSUB, 0)


cdef void aggregate_any_message(const Job* job, Block* block) noexcept nogil:
    if WIDENS:
        return
    if is_extreme(job):
        each_tile(any_tile, 4, job, block, PER_EDGE, True)
    else:
        each_tile(any_tile, 4, job, block, PER_EDGE, False)


cdef size_t row_bytes(const Job* job) noexcept nogil:
    return room_for(job.width)


cdef inline real* partial_of(const Task* piece, size_t offset) noexcept nogil:
    return <real*>(<char*>piece.partial + offset)


cdef void combine_rows_at(
    size_t offset, const Job* job, const Task* pieces, Py_ssize_t count
) noexcept nogil:
    """Finish a split row whose parts lie `offset` bytes into each piece's memory."""
    cdef char* out = job.out.data + pieces[0].first_row * job.out.stride
    cdef int64_t edges = pieces[count - 1].end_edge - pieces[0].first_edge
    cdef Py_ssize_t piece, k
    cdef Tile tile
    cdef vec total, part
    for k in range(vectors_in(job.width)):
        tile = vector_at(k * LANES, job.width)
        total = load_tile(partial_of(pieces, offset) + tile.start, tile, 0)
        for piece in range(1, count):
            part = load_tile(partial_of(pieces + piece, offset) + tile.start, tile, 0)
            total = maximum(total, part) if is_extreme(job) else add(total, part)
        total = finish(job.aop, is_extreme(job), total, edges)
        if job.out_is_real:
            store_tile(<real*>out + tile.start, tile, 0, total)
        else:
            write_tile(<out_element*>out + tile.start, tile, 0, total)


cdef void combine_pieces(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    combine_rows_at(0, job, pieces, count)
