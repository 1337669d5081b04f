# The commonest sums, by a direct CSR loop: spmm where a row's sums fit the registers, and the named
# patterns on a few whole vectors. Everything else goes block by block (patterns.pxi). spmm reads
# 32-bit columns where they lie. All else is made ready for the loops in runs.

cdef enum:
    SCORED_EDGES = 64  # at a time, so that their rows are still in the level 1 cache for the sum
    MOST_SCORED_VECTORS = 4
    OUT_BYTES_AHEAD = 1024
    OWN_BYTES_AHEAD = 4096
    NEAR_ELEMENTS = 1 << 21  # so few come from the shared cache, and need less notice
    NEAR_EDGES_AHEAD = 16

cdef enum Fetch:
    NO_ROWS, WHOLE_ROWS, ALL_BUT_FIRST_LINES

cdef struct DirectLoop:
    vec carry[MAX_TILE]  # the sums of the row in hand; first, for their alignment
    real scores[SCORED_EDGES + MAX_LANES]
    int32_t own_offsets[SCORED_EDGES + 2 * MAX_LANES]  # of each edge's row of x, from `x`
    EdgeRun run
    # The stretch of the run that is in hand.
    const int32_t* offsets
    const real* weights
    uint32_t first, count, summed  # its first edge, modulo 2**32, and its counts of edges
    Py_ssize_t ahead
    # Of the row in hand. Its stop is the lower half of an entry of indptr.
    const real* x
    char* out
    const char* stop
    const char* last_stop
    Py_ssize_t stop_stride


# What the inner loop keeps in registers.
cdef struct Edges:
    const char* y
    const int32_t* places  # of the neighbours' rows, in strides from `y`
    const int32_t* ahead
    const real* weights
    Py_ssize_t stride
    size_t columns
    bint are_columns  # so they have yet to be checked
    bint start_lines  # the neighbours' rows do


cdef inline uint32_t stop_at(const char* address, uint32_t first) noexcept nogil:
    return (<const uint32_t*>address)[0] - first


# NumPy's arrays start 16 bytes off a cache line, so every other load of 32 bytes would straddle
# two. A wrapped row's vectors start half a vector in, and the last has its end and its start. Each
# feature's sum is the same either way.
cdef inline vec read_wrapped(const real* row, Tile tile, bint wraps, int k) noexcept nogil:
    if wraps and k == tile.vectors - 1:
        return load_halves(row + k * LANES + LANES // 2, row)
    return load(row + k * LANES + LANES // 2) if wraps else load_tile(row, tile, k)


cdef inline void write_wrapped(real* row, Tile tile, bint wraps, int k, vec a) noexcept nogil:
    if wraps and k == tile.vectors - 1:
        store_halves(row + k * LANES + LANES // 2, row, a)
    elif wraps:
        store(row + k * LANES + LANES // 2, a)
    else:
        store_tile(row, tile, k, a)


cdef inline bint add_neighbour(
    const Edges* edges, size_t e, const vec* x, Tile tile, bint wraps, Fetch fetch, vec* total
) noexcept nogil:
    """Add one edge's message, or return False if its column is out of range.

    With `x`, the message is the difference.
    """
    cdef const char* later = edges.y + edges.ahead[e] * edges.stride
    cdef Py_ssize_t place = edges.places[e]
    cdef int k, size = tile.vectors * VECTOR_BYTES
    cdef vec message, weight = splat(edges.weights[e])
    if not likely(<size_t>place < edges.columns or not edges.are_columns):
        return False
    if fetch != NO_ROWS:
        for k in range(fetch == ALL_BUT_FIRST_LINES, (size + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(later + k * CACHE_LINE)
        if wraps or not likely(edges.start_lines):
            prefetch(later + size - 1)  # an unaligned row ends in one more line
    cdef const real* y = <const real*>opaque(edges.y + place * edges.stride)
    for k in range(tile.vectors):
        message = read_wrapped(y, tile, wraps, k)
        total[k] = fma(weight, message if x == NULL else sub(message, x[k]), total[k])
    return True


cdef inline void sum_run(
    const Job* job, DirectLoop* loop, Tile tile, bint is_scored, bint subtracts, bint wraps,
    Fetch fetch,
) noexcept nogil:
    """Finish the rows that end in the run. A bad column or stop leaves edges unsummed."""
    cdef Edges edges = Edges(
        job.y.data, loop.offsets, loop.offsets + loop.ahead, loop.weights,
        <Py_ssize_t>sizeof(real) if is_scored else job.y.stride, job.matrix.columns, not is_scored,
        (<uintptr_t>job.y.data | job.y.stride) % CACHE_LINE == 0,
    )
    cdef const char* at = loop.stop
    cdef char* out = loop.out
    cdef const real* own_row = loop.x
    cdef size_t stop, end, e = 0
    cdef Py_ssize_t out_stride = job.out.stride
    cdef vec own[MOST_SCORED_VECTORS]
    cdef vec total[MAX_TILE]
    cdef vec other[2]
    cdef const vec* x = &own[0] if subtracts else NULL
    cdef int k, lines = (tile.vectors * VECTOR_BYTES + CACHE_LINE - 1) // CACHE_LINE
    loop.summed = 0
    for k in range(tile.vectors):
        total[k] = loop.carry[k]
    while at != loop.last_stop:
        stop = stop_at(at, loop.first)
        end = min(stop, <size_t>loop.count)
        for k in range(tile.vectors if subtracts else 0):
            own[k] = read_wrapped(own_row, tile, wraps, k)
        # So few sums would wait for their own additions, so a long row gets two sets.
        if tile.vectors <= 2 and not likely(e + 16 > end):
            other[0] = other[1] = splat(0)
            while e + 2 <= end:
                if not (add_neighbour(&edges, e, x, tile, wraps, fetch, total)
                        and add_neighbour(&edges, e + 1, x, tile, wraps, fetch, other)):
                    return
                e += 2
            for k in range(tile.vectors):
                total[k] = add(total[k], other[k])
        while e < end:
            if not add_neighbour(&edges, e, x, tile, wraps, fetch, total):
                return
            e += 1
        if not likely(e == stop):
            break
        out = <char*>opaque(out)
        for k in range(lines if fetch != NO_ROWS else 0):
            prefetch(out + OUT_BYTES_AHEAD + k * CACHE_LINE)
            if fetch == ALL_BUT_FIRST_LINES:
                prefetch(<const char*>own_row + OWN_BYTES_AHEAD + k * CACHE_LINE)
        for k in range(tile.vectors):
            write_wrapped(<real*>out, tile, wraps, k, total[k])
            total[k] = splat(0)
        at, out = at + loop.stop_stride, out + out_stride
        own_row = <const real*>(<const char*>own_row + job.x.stride)
    for k in range(tile.vectors):
        loop.carry[k] = total[k]
    loop.stop, loop.out, loop.summed = at, out, <uint32_t>e


cdef inline bint may_wrap(const Job* job) noexcept nogil:
    return (
        LOADS_HALVES and job.width % LANES == 0 and job.y.stride % VECTOR_BYTES == 0
        and <uintptr_t>job.y.data % VECTOR_BYTES == VECTOR_BYTES // 2
    )


cdef inline void sum_run_any(
    const Job* job, DirectLoop* loop, Tile tile, bint is_scored, bint subtracts
) noexcept nogil:
    cdef Fetch fetch = ALL_BUT_FIRST_LINES if is_scored else WHOLE_ROWS
    cdef bint is_common = tile.vectors in (1, 2, 4, 8, 16)  # the others get only one loop
    if is_common and tile.vectors >= 4 and may_wrap(job):
        if loop.ahead:
            sum_run(job, loop, tile, is_scored, subtracts, True, fetch)
        else:
            sum_run(job, loop, tile, is_scored, subtracts, True, NO_ROWS)
    elif is_common and not loop.ahead:
        sum_run(job, loop, tile, is_scored, subtracts, False, NO_ROWS)
    else:
        sum_run(job, loop, tile, is_scored, subtracts, False, fetch)


cdef inline void sum_cols_tile(
    const Job* job, Block* block, Tile tile, int unused, int also_unused
) noexcept nogil:
    tile.start = 0
    sum_run_any(job, <DirectLoop*>block, tile, False, False)


cdef void sum_cols_of_run(const Job* job, DirectLoop* loop) noexcept nogil:
    each_tile(sum_cols_tile, MAX_TILE, job, <Block*>loop, 0, 0)


cdef inline void find_own_offsets(const Job* job, DirectLoop* loop) noexcept nogil:
    """Find each edge's row of x. A stop that falls gives wrong rows, but only the task's own."""
    cdef const char* at = loop.stop
    cdef size_t k, stop, e = 0, count = loop.count
    cdef int32_t offset = 0, stride = <int32_t>(job.x.stride // <Py_ssize_t>sizeof(real))
    while e < count:
        stop = min(<size_t>stop_at(at, loop.first), count)
        at += loop.stop_stride
        if at == loop.last_stop:
            stop = count
        while True:
            for k in range(MAX_LANES):  # in runs, so that short rows cost no mispredicted branch
                loop.own_offsets[e + k] = offset
            e = <size_t>opaque(<const void*>(e + MAX_LANES))  # or this loop would be unrolled
            if e >= stop:
                break
        e, offset = stop, offset + stride
    for k in range(LANES):
        loop.own_offsets[count + k] = offset - stride


cdef inline vec score_group(
    const real* x, const real* y, const int32_t* own_offsets, const int32_t* offsets, Tile tile,
    int vop, bint is_one_row,
) noexcept nogil:
    """Score a vector's worth of edges, whose lanes are added up while still in registers."""
    cdef vec own[MOST_SCORED_VECTORS]
    cdef vec lane_sums[MAX_LANES]
    cdef const real* row
    cdef int e, k
    for e in range(LANES):
        if e == 0 or not is_one_row:
            row = <const real*>opaque(x + own_offsets[e])
            for k in range(tile.vectors):
                own[k] = load_tile(row, tile, k)
        lane_sums[e] = edge_lane_sums(
            own, <const element*>opaque(y + offsets[e]), tile, last_lanes(LANES), vop,
            R_SUM if vop == V_MUL else R_SQNORM,
        )
    return totals(lane_sums)


cdef void weigh_any_scores(
    const Job* job, vec* scores, const real* weights, Py_ssize_t vectors
) noexcept nogil:
    """Run the scalar stage, and multiply by the weights. The messages are to be y, or y - x."""
    cdef Py_ssize_t k
    cdef vec sign = splat(-1 if job.vop == V_SUB else 1)
    if job.sop == S_SIGMOID:
        for k in range(vectors):
            scores[k] = mul(mul(scalar_op(S_SIGMOID, scores[k]), load(weights + k * LANES)), sign)
    else:
        map_scalar_op(job.sop, scores, vectors)
        for k in range(vectors):
            scores[k] = mul(mul(scores[k], load(weights + k * LANES)), sign)


cdef inline void score_and_sum(
    const Job* job, DirectLoop* loop, int vectors, int vop
) noexcept nogil:
    cdef Tile tile = Tile(0, vectors * LANES, vectors, False)
    cdef const real* x = loop.x
    cdef const real* y = <const real*>job.y.data
    cdef const int32_t* own = loop.own_offsets
    cdef const int32_t* offsets = loop.offsets
    cdef const int32_t* ahead = offsets + loop.ahead
    cdef size_t k, e, lane
    cdef vec scores
    for k in range(vectors_in(loop.count)):
        e = k * LANES
        if ahead != offsets:  # the sum fetches the other lines, so memory is busy during both
            for lane in range(LANES):
                prefetch(y + ahead[e + lane])
        if own[e] == own[e + LANES - 1]:
            scores = score_group(x, y, own + e, offsets + e, tile, vop, True)
        else:
            scores = score_group(x, y, own + e, offsets + e, tile, vop, False)
        store(loop.scores + e, scores)
    weigh_any_scores(job, <vec*>loop.scores, loop.weights, vectors_in(loop.count))
    loop.weights = loop.scores
    sum_run_any(job, loop, tile, True, vop == V_SUB)


cdef inline void score_and_sum_any(const Job* job, DirectLoop* loop, int vop) noexcept nogil:
    if job.width == LANES:
        score_and_sum(job, loop, 1, vop)
    elif job.width == 2 * LANES:
        score_and_sum(job, loop, 2, vop)
    elif job.width == 3 * LANES:
        score_and_sum(job, loop, 3, vop)
    else:
        score_and_sum(job, loop, 4, vop)


cdef void sum_scored_run(const Job* job, DirectLoop* loop) noexcept nogil:
    find_own_offsets(job, loop)
    if job.vop == V_MUL:
        score_and_sum_any(job, loop, V_MUL)
    else:
        score_and_sum_any(job, loop, V_SUB)


cdef inline bint offsets_fit(Rows operand, int64_t rows) noexcept nogil:
    return abs(<double>operand.stride) * rows < <double>INT32_MAX * sizeof(real)


cdef inline bint suits_runs(const Job* job) noexcept nogil:
    return (
        STORES_REALS and job.heads == 1 and job.width > 1 and not is_extreme(job)
        and job.matrix.columns <= INT32_MAX and offsets_fit(job.y, job.matrix.columns)
    )


cdef inline bint is_named_pattern(const Job* job) noexcept nogil:
    """Tell whether a function of a dot product scales y, or one of a distance the difference."""
    return (
        (job.vop == V_MUL and job.rop == R_SUM and job.mop == M_MUL_COL)
        or (job.vop in (V_SUB, V_RSUB) and job.rop == R_SQNORM and job.mop == M_MUL_VEC)
    )


cdef inline bint suits_direct_loop(const Job* job) noexcept nogil:
    if not suits_runs(job):
        return False
    if sums_cols(job):
        return job.width <= MAX_TILE * LANES
    return (
        job.width % LANES == 0 and job.width <= MOST_SCORED_VECTORS * LANES
        and offsets_fit(job.x, job.matrix.rows) and is_named_pattern(job)
    )


cdef bint start_stops(const Job* job, const Task* task, DirectLoop* loop) noexcept nogil:
    """Return False if the upper half of a stop is wrong. A task has under 2**31 edges."""
    cdef const int64_t* wide = <const int64_t*>job.matrix.indptr.data + 1
    cdef int64_t row
    cdef uint64_t bits = 0
    loop.stop_stride = 8 if job.matrix.indptr.wide or task.is_piece else 4
    loop.stop = <const char*>job.matrix.indptr.data + (task.first_row + 1) * loop.stop_stride
    if task.is_piece:
        loop.stop = <const char*>&task.end_edge
    elif job.matrix.indptr.wide:
        for row in range(task.first_row, task.end_row):
            bits |= <uint64_t>wide[row] - task.first_edge
    loop.stop += (loop.stop_stride - 4) * IS_BIG_ENDIAN
    loop.last_stop = loop.stop + (task.end_row - task.first_row) * loop.stop_stride
    return bits <= INT32_MAX


cdef void divide_by_lengths(const Job* job, int64_t first, int64_t end) noexcept nogil:
    cdef int64_t row, edges
    cdef Py_ssize_t k
    cdef real* out
    for row in range(first, end):
        out = <real*>(job.out.data + row * job.out.stride)
        edges = index_at(job.matrix.indptr, row + 1) - index_at(job.matrix.indptr, row)
        for k in range(job.width):
            out[k] /= <real>max(edges, <int64_t>1)


cdef inline bint is_near(const Job* job) noexcept nogil:
    return job.matrix.columns * job.width < NEAR_ELEMENTS


cdef inline Py_ssize_t usual_distance(const Job* job) noexcept nogil:
    if not job.direct_prefetches:
        return 0
    if job.rop != R_NONE:
        return SCORED_EDGES
    if is_near(job):
        return min(edges_ahead(job.width), <Py_ssize_t>NEAR_EDGES_AHEAD)
    return edges_ahead(job.width)


cdef bint run_direct_loop(
    const Job* job, const Task* task, DirectLoop* loop, Ending ending
) noexcept nogil:
    cdef bint is_scored = job.rop != R_NONE
    cdef int64_t rows, count, began = 0, row = task.first_row, first = task.first_edge, read = first
    cdef int32_t stride = <int32_t>(job.y.stride // <Py_ssize_t>sizeof(real)) if is_scored else 1
    cdef bint reads_in_place = not is_scored and index_bytes(&job.matrix) == 4
    cdef bint is_one_vector = ending != NOT_ONE_VECTOR
    cdef bint is_one_run = (
        reads_in_place and has_plain_values(job) and (is_one_vector or is_near(job))
    )
    cdef const char* stop
    if not STORES_REALS or not start_stops(job, task, loop):
        return False
    start_runs(job, &loop.run)
    memset(loop.carry, 0, vectors_in(job.width) * sizeof(vec))
    loop.out = <char*>task.partial if task.is_piece else job.out.data + row * job.out.stride
    loop.ahead = MASKED_STEP if is_one_vector else job.prefetch_distance or usual_distance(job)
    while True:
        loop.first, loop.x = <uint32_t>first, <const real*>(job.x.data + row * job.x.stride)
        count = min(task.end_edge, job.matrix.edges - loop.ahead) - first
        if reads_in_place and count > 0:
            loop.count = count if is_one_run else min(count, <int64_t>RUN_EDGES)
            loop.offsets = <const int32_t*>job.matrix.indices.data + first
            loop.weights = read_run_weights(job, &loop.run, first, loop.count, 0)
            read = first + loop.count
        else:
            if first == read:
                count = min(<int64_t>RUN_EDGES, task.end_edge - first)
                if not read_run(job, task, &loop.run, first, count, loop.ahead, stride):
                    return False
                began, read = first, first + count
            loop.count = min(<int64_t>(SCORED_EDGES if is_scored else RUN_EDGES), read - first)
            loop.offsets = loop.run.offsets + (first - began)
            loop.weights = loop.run.weights + (first - began)
        if not is_one_run:
            prefetch_row(later_columns(job, first), loop.count * index_bytes(&job.matrix))
            prefetch_row(<const char*>(loop.weights + RUN_EDGES), loop.count * sizeof(real))
        stop = loop.stop
        if is_scored:
            sum_scored_run(job, loop)
        elif is_one_vector:
            sum_one_vector_run(job, loop, ending)
        else:
            sum_cols_of_run(job, loop)
        rows = (loop.stop - stop) >> (2 if loop.stop_stride == 4 else 3)
        if job.aop == A_MEAN and not task.is_piece:
            divide_by_lengths(job, row, row + rows)
        row, first = row + rows, first + loop.count
        if first == task.end_edge or row == task.end_row or loop.summed != loop.count:
            return first == task.end_edge and row == task.end_row and loop.summed == loop.count
