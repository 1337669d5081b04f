# A sum over each head's features for each edge, into a table. As in score.pxi, each sum starts as
# a vector of partial sums, and LANES of them are added up together.

cdef enum Term:
    PRODUCT  # x * y
    LEAKY  # att * leaky_relu(x + y)
    WON_PRODUCT  # x * y, in the features where the third operand names this edge
    PROJECTION  # (y - x) * the third operand

# Besides these, a head's size is 1 or 2 for that many whole vectors.
cdef enum HeadSize:
    ANY_WIDE = 0  # at least a vector
    ANY_NARROW = -1
    HALF_VECTOR = -2

cdef struct Ends:
    const char* x
    const char* y
    const char* third
    vec constant  # the slope, or the edge's id


cdef inline vec add_term(int term, const Ends* ends, Tile tile, const vec* total) noexcept nogil:
    """Return one vector's terms, added to `total` unless that is NULL."""
    cdef vec left = read_vector(ends.x, tile, False), right = read_vector(ends.y, tile, False)
    cdef mask won
    if term == LEAKY:
        left = add(left, right)
        left = select(positive(left), left, mul(left, ends.constant))
        right = read_vector(ends.third, tile, True)
    elif term == WON_PRODUCT:
        won = same_bits(read_vector(ends.third, tile, True), ends.constant)
        left, right = keep(won, left), keep(won, right)
    elif term == PROJECTION:
        left, right = sub(right, left), read_vector(ends.third, tile, False)
    return mul(left, right) if total == NULL else fma(left, right, total[0])


cdef inline vec head_lane_sums(
    int term, int size, const Ends* ends, Py_ssize_t head, Py_ssize_t width, mask fresh
) noexcept nogil:
    cdef Py_ssize_t start = head * width, last = start + width - LANES
    cdef vec total, other
    if size == ANY_NARROW:
        return add_term(term, ends, Tile(start, width, 1, True), NULL)
    total = add_term(term, ends, whole_vector(last), NULL)
    if size == 2:
        return add_term(term, ends, whole_vector(start), &total)
    if size != ANY_WIDE:
        return total
    total, other = keep(fresh, total), splat(0)
    while start + LANES < last:
        other = add_term(term, ends, whole_vector(start), &other)
        total = add_term(term, ends, whole_vector(start + LANES), &total)
        start += 2 * LANES
    if start < last:
        other = add_term(term, ends, whole_vector(start), &other)
    return add(total, other)


cdef inline vec fold(int size, const vec* sums) noexcept nogil:
    return half_totals(sums) if size == HALF_VECTOR else totals(sums)


cdef inline void score_heads_as(
    int term, int size, const Job* job, Block* block, const char** thirds, real* table
) noexcept nogil:
    # Two heads of half a vector count as one of a whole vector, until their lanes are added up.
    cdef int sharing = 2 if size == HALF_VECTOR else 1, full = LANES // sharing
    cdef Py_ssize_t heads = job.heads // sharing, slots = slots_for(job.heads) // sharing
    cdef Py_ssize_t width = (
        LANES if size == HALF_VECTOR else size * LANES if size > 0 else job.width // heads
    )
    cdef Py_ssize_t row, stop, first, k, e = 0, filled = 0, at_once = min(slots, <Py_ssize_t>full)
    cdef Py_ssize_t distance = block.prefetch_distance, y_bytes = job.width * sizeof(element)
    cdef mask fresh = last_lanes(<int>(width - (vectors_in(width) - 1) * LANES))
    cdef const char** y_rows = block.y_rows
    cdef vec* sums = block.lane_sums
    cdef vec in_registers[MAX_LANES]
    cdef Ends ends
    ends.third, ends.constant = NULL, splat(0)
    if term == LEAKY:
        ends.third, ends.constant = as_attention(job).att, splat(<real>as_attention(job).slope)
    cdef bint is_regular = size != ANY_WIDE and size != ANY_NARROW and heads % full == 0
    cdef Py_ssize_t unspread = 1 if is_regular else y_bytes  # to prefetch before the sums begin
    cdef const char* ahead
    for k in range(0 if is_regular else full):
        sums[k] = splat(0)  # stale lanes could hold subnormals, which are slow

    for row in range(block.rows + block.is_open):
        ends.x = job.x.data + (block.first_row + row) * job.x.stride
        stop = block.stops[row]
        while e < stop:
            ahead = y_rows[e + distance]
            if distance:
                prefetch_row(ahead + y_bytes - unspread, unspread)
            ends.y = y_rows[e]
            if term == WON_PRODUCT:
                ends.constant = splat(block.scores[e])
            if term == WON_PRODUCT or term == PROJECTION:
                ends.third = thirds[e]
            first = 0
            while is_regular and first < heads:
                for k in range(full):
                    if k * width * sizeof(element) % CACHE_LINE == 0:  # a burst of them would stall
                        prefetch(ahead + (first + k) * width * sizeof(element))
                    in_registers[k] = head_lane_sums(term, size, &ends, first + k, width, fresh)
                store(table, fold(size, in_registers))
                table += LANES
                first += full
            while first < heads:
                for k in range(min(at_once, heads - first)):
                    sums[filled + k] = head_lane_sums(term, size, &ends, first + k, width, fresh)
                first += at_once
                filled += at_once
                if filled == full:
                    store(table, fold(size, sums))
                    table += LANES
                    filled = 0
            e += 1
    if filled:
        store(table, fold(size, sums))


cdef inline void score_any_heads(
    int term, const Job* job, Block* block, const char** thirds, real* table
) noexcept nogil:
    if job.width < job.heads * LANES:
        score_heads_as(term, ANY_NARROW, job, block, thirds, table)
    else:
        score_heads_as(term, ANY_WIDE, job, block, thirds, table)


cdef inline void score_common_heads(
    int term, const Job* job, Block* block, real* table
) noexcept nogil:
    if job.width == job.heads * LANES:
        score_heads_as(term, 1, job, block, NULL, table)
    elif job.width == 2 * job.heads * LANES:
        score_heads_as(term, 2, job, block, NULL, table)
    elif 2 * job.width == job.heads * LANES and job.heads % 2 == 0:
        score_heads_as(term, HALF_VECTOR, job, block, NULL, table)
    else:
        score_any_heads(term, job, block, NULL, table)


cdef void multiply_features(const Job* job, Block* block, real* table) noexcept nogil:
    """Score heads of one feature, which have nothing to add up."""
    cdef Py_ssize_t row, k, e = 0, slots = slots_for(job.heads)
    cdef Ends ends
    for row in range(block.rows + block.is_open):
        ends.x = job.x.data + (block.first_row + row) * job.x.stride
        while e < block.stops[row]:
            ends.y = block.y_rows[e]
            for k in range(vectors_in(job.heads)):
                store(table + e * slots + k * LANES,
                      add_term(PRODUCT, &ends, vector_at(k * LANES, job.heads), NULL))
            e += 1


cdef void head_dots(const Job* job, Block* block, real* table) noexcept nogil:
    if job.heads == 1:
        reduce_block(job, block, table)
    elif job.heads == job.width:
        multiply_features(job, block, table)
    else:
        score_common_heads(PRODUCT, job, block, table)


cdef void leaky_head_dots(const Job* job, Block* block, real* table) noexcept nogil:
    score_common_heads(LEAKY, job, block, table)
