# B's entries, ordered for pruning. B's rows are ranked, shortest first. An entry's tail is the norm
# of its column from its own row on. Each row lists its entries by falling tail, in coarse levels.

cdef enum:
    LEVEL_SHIFT = 19  # of a float's bits: 16 levels halve a tail
    LAST_LEVEL = 255
    LEAST_ORDERED = 16  # entries; a shorter row is read whole or not at all
    ORDERED_ROWS = 64  # in one item


cdef inline float norm_above(double squares) noexcept nogil:
    """Return an upper bound on a norm, whatever has been rounded or has underflowed."""
    return <float>(sqrt(squares) * (1 + 1e-6)) + FLT_MIN


cdef inline int level_of(float tail, float longest) noexcept nogil:
    cdef uint32_t own, highest
    memcpy(&own, &tail, 4)
    memcpy(&highest, &longest, 4)
    return <int>min((highest - own) >> LEVEL_SHIFT, <uint32_t>LAST_LEVEL)


cdef inline bint find_tails_as(Product* p, const index* columns, const real* b) noexcept nogil:
    """Find the tails. A column that a row stores twice counts with the sum of both sizes."""
    cdef Postings* postings = &p.postings
    cdef double* column
    cdef double highest = 0
    cdef int64_t rank, e, start, end, unwatched = 0
    for rank in range(p.b.rows - 1, -1, -1):
        start, end = span(&p.b, postings.ranked[rank])
        for e in range(start, end):
            postings.squares[2 * <int64_t>columns[e]] += fabs(b[e])
        for e in range(start, end):
            column = postings.squares + 2 * <int64_t>columns[e]
            column[0], column[1] = 0, column[1] + column[0] * column[0]
            postings.tails[e], highest = norm_above(column[1]), max(highest, column[1])
            if not likely(column[1] <= DBL_MAX):
                return False
        if is_interrupted(&unwatched, end - start):
            return False
    postings.longest = norm_above(highest)
    return postings.longest <= FLT_MAX


cdef inline void order_row(
    const Product* p, int64_t row, const index* columns, const real* b
) noexcept nogil:
    cdef const Postings* postings = &p.postings
    cdef int64_t places[LAST_LEVEL + 1]
    cdef int64_t e, place, start, end
    cdef int level, lowest = LAST_LEVEL, highest = 0
    start, end = span(&p.b, row)
    for e in range(start, end):
        level = level_of(postings.tails[e], postings.longest)
        lowest, highest = min(lowest, level), max(highest, level)
    if end - start < LEAST_ORDERED:
        highest = lowest
    memset(places + lowest, 0, (highest + 1 - lowest) * sizeof(int64_t))
    for e in range(start, end):
        places[min(level_of(postings.tails[e], postings.longest), highest)] += 1
    place = start
    for level in range(lowest, highest + 1):
        places[level], place = place, place + places[level]
    for e in range(start, end):
        level = min(level_of(postings.tails[e], postings.longest), highest)
        place = places[level]
        places[level], postings.levels[place] = place + 1, <uint8_t>level
        (<index*>postings.columns)[place], (<real*>postings.values)[place] = columns[e], b[e]


cdef inline bint build_as(
    Product* p, Py_ssize_t item, const index* columns, const real* b
) noexcept nogil:
    cdef int64_t row
    if not p.postings.longest:
        return find_tails_as(p, columns, b)
    for row in range(item * ORDERED_ROWS, min((item + 1) * <int64_t>ORDERED_ROWS, p.b.rows)):
        order_row(p, row, columns, b)
    return True


cdef bint build_postings(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    """Build the postings. The first loop, of one item, finds the tails, which must be finite."""
    cdef Product* p = <Product*>context
    cdef const void* columns = p.b.indices.data
    if p.b.indices.wide and p.is_double:
        return build_as(p, item, <const int64_t*>columns, <const double*>p.b_values)
    if p.b.indices.wide:
        return build_as(p, item, <const int64_t*>columns, <const float*>p.b_values)
    if p.is_double:
        return build_as(p, item, <const int32_t*>columns, <const double*>p.b_values)
    return build_as(p, item, <const int32_t*>columns, <const float*>p.b_values)
