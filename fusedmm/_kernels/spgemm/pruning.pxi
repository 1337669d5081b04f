# A row's entries above a bar, without most of its products.
#
# The row's terms are ranked as B's rows are, and have tails as B's entries do (postings.pxi). Both
# tails fall with the rank. So by Cauchy-Schwarz, the products whose two tails multiply to less than
# a cutoff add less than the cutoff to any column. Only the others are summed. The few columns that
# come within the cutoff of the bar then get an exact dot product.
#
# The bar is the threshold. Under top_k it rises to the kth best that is known, and a first round
# on the shortest rows of B may raise it before the cutoff is set.

cdef enum:
    MOST_RANKED = 256  # the largest top_k that raises the bar
    SCAN_STEP = 8
    SWEPT = 32  # columns at a time
    FIRST_ROUND_SHARE = 48  # of the row's products
    TERM_COST = 48  # this and the costs below are in products

# The row in hand.
cdef struct Search:
    const Product* p
    const Scratch* scratch
    int64_t row, terms, cost
    double bar, rounding


cdef inline bint list_terms(Search* search, index* ranks, real* weights) noexcept nogil:
    """Spread the row, and rank its distinct terms. Return False if a sum might not be finite."""
    cdef const Product* p = search.p
    cdef real* spread = <real*>search.scratch.spread
    cdef Term* term
    cdef int64_t e, k, start, end, count = 0
    cdef double squares = 0
    spread_row(p, search.row, spread, False)
    start, end = span(&p.a, search.row)
    for e in range(start, end):
        k = index_at(p.a.indices, e)
        ranks[count], weights[count], spread[k] = <index>p.postings.ranks[k], spread[k], 0
        count += weights[count] != 0
    sort_entries(False, count, ranks, weights)
    for e in range(count - 1, -1, -1):
        k, term = p.postings.ranked[ranks[e]], search.scratch.terms + e
        term.start, term.end = span(&p.b, k)
        prefetch(p.postings.levels + term.start)
        prefetch(<const index*>p.postings.columns + term.start)
        prefetch(<const real*>p.postings.values + term.start)
        spread[k] = weights[e]
        squares += <double>weights[e] * weights[e] if term.start < term.end else 0
        term.tail = norm_above(squares)
    cdef double most = <double>norm_above(squares) * p.postings.longest
    search.terms, search.cost = count, TERM_COST * (count + 2)
    search.rounding = (end - start + 8) * (
        most * FLT_EPSILON + FLT_MIN if sizeof(real) == 4 else most * DBL_EPSILON + DBL_MIN
    )
    return most < (FLT_MAX if sizeof(real) == 4 else DBL_MAX) / 2


cdef int64_t stop_at_cutoff(Search* search, double cutoff) noexcept nogil:
    """Return the count of products that are to be summed."""
    cdef const Postings* postings = &search.p.postings
    cdef Term* term
    cdef int64_t k, stop, count = 0
    cdef double least_tail
    cdef int level
    for k in range(search.terms):
        term = search.scratch.terms + k
        stop, least_tail = term.start, cutoff / term.tail * (1 - 1e-6)
        if least_tail < postings.longest:
            level = level_of(<float>least_tail, postings.longest)
            while stop < term.end and postings.levels[stop] <= level:
                stop += SCAN_STEP
        term.stop = min(stop, term.end)
        count += term.stop - term.start
    return count


cdef int64_t stop_at_count(Search* search, int64_t most) noexcept nogil:
    cdef Term* term
    cdef int64_t k, count = 0
    for k in range(search.terms):
        term = search.scratch.terms + k
        term.stop = min(term.start + most - count, term.end)
        count += term.stop - term.start
    return count


cdef inline bint has_above(const real* values, real least) noexcept nogil:
    if real is float:
        return has_float_above(values, SWEPT, least)
    else:
        return has_double_above(values, SWEPT, least)


cdef inline int64_t sweep_columns(
    real* sums, int64_t columns, real least, index* indices, real* values
) noexcept nogil:
    cdef int64_t k, block, count = 0
    for block in range((columns + SWEPT - 1) // SWEPT):
        if has_above(sums + block * SWEPT, least):
            for k in range(block * SWEPT, (block + 1) * SWEPT):
                indices[count], values[count] = <index>k, sums[k]
                count += sums[k] > least
    memset(sums, 0, columns * sizeof(real))
    return count


cdef inline int64_t sweep_entries(
    real* sums, const index* columns, int64_t length, real least, index* indices, real* values
) noexcept nogil:
    cdef int64_t column[GROUP]
    cdef int64_t k, at = 0, count = 0
    cdef real value
    while at < length:
        for k in range(GROUP):
            column[k] = in_register(columns[min(at + k, length - 1)])
        for k in range(GROUP):
            value, sums[column[k]] = sums[column[k]], 0
            if not likely(value <= least):
                indices[count], values[count] = <index>column[k], value
                count += 1
        at += GROUP
    return count


cdef int64_t find_candidates(
    Search* search, int64_t products, real least, index* indices, real* values
) noexcept nogil:
    """List the columns whose partial sums are above `least`, which is not negative."""
    cdef const Product* p = search.p
    cdef const index* columns = <const index*>p.postings.columns
    cdef const real* b = <const real*>p.postings.values
    cdef real* sums = <real*>search.scratch.column_sums
    cdef const Term* term
    cdef int64_t k, count = 0
    for k in range(search.terms):
        term = search.scratch.terms + k
        add_all(columns + term.start, b + term.start, term.stop - term.start,
                <const real*>not_null(<real*>search.scratch.term_weights + k), 1, BY_COLUMN, NULL,
                0, <index*>NULL, sums)
    if 3 * products > p.b.columns:
        count = sweep_columns(sums, p.b.columns, least, indices, values)
    else:
        for k in range(search.terms):
            term = search.scratch.terms + k
            count += sweep_entries(sums, columns + term.start, term.stop - term.start, least,
                                   indices + count, values + count)
    search.cost += products + min(products, p.b.columns // 3) + 4 * count
    if p.exclude.rows and count:
        count = filter_row(p, search.row, search.scratch[0], count, indices, values)
    return count


cdef int64_t finish_candidates(
    Search* search, int64_t count, double margin, index* indices, real* values
) noexcept nogil:
    """Replace the partial sums that are within `margin` of the bar by exact ones.

    Return the count of those above the threshold, or -1 once the whole row would have cost less.
    """
    cdef const Product* p = search.p
    cdef const index* rows = <const index*>p.by_column.indices.data
    cdef const real* b = <const real*>p.by_column_values
    cdef int64_t k, kept = 0, most = p.top_k, most_cost = 2 * whole_cost(p, search.row)
    cdef index column
    cdef real value
    for k in range(count):
        if k + 2 * DOTS_AHEAD < count:
            prefetch(<const char*>p.by_column.indptr.data
                     + (<int64_t>indices[k + 2 * DOTS_AHEAD] << 2 + p.by_column.indptr.wide))
        if k + DOTS_AHEAD < count and values[k + DOTS_AHEAD] + margin >= search.bar:
            prefetch_column(p, indices[k + DOTS_AHEAD], rows, b)
        if values[k] + margin < search.bar:
            continue
        column = indices[k]
        value = column_dot(p, column, rows, b, <const real*>search.scratch.spread)
        search.cost += 2 * DOT_COST + column_length(p, column)
        if search.cost > most_cost:
            return -1
        if value <= max(p.threshold, 0.0):
            continue
        if not 0 < most <= MOST_RANKED:
            indices[kept], values[kept] = column, value
            kept += 1
        elif kept < most or precedes(True, column, value, indices[most - 1], values[most - 1]):
            kept = min(kept + 1, most)
            insert(True, kept - 1, column, value, indices, values)
            if kept == most:
                search.bar = max(search.bar, <double>values[most - 1])
    return kept


cdef inline int64_t whole_cost(const Product* p, int64_t row) noexcept nogil:
    cdef int64_t products = p.products[row]
    cdef int64_t cost = products + 2 * min(products, p.reach)
    if products < 2 * p.reach:
        cost += products // 2
    return cost


cdef inline int64_t search_row(Search* search, index* indices, real* values) noexcept nogil:
    cdef const Product* p = search.p
    cdef int64_t count, products = p.products[search.row]
    if not list_terms(search, <index*>search.scratch.term_ranks,
                      <real*>search.scratch.term_weights):
        return -1
    if p.has_first_round:
        count = stop_at_count(search, products // FIRST_ROUND_SHARE + 8 * p.top_k)
        count = find_candidates(search, count, <real>0, indices, values)
        count = keep_best(2 * p.top_k + 8, count, indices, values)
        finish_candidates(search, count, INFINITY, indices, values)
    cdef double cutoff = p.cutoff_share * search.bar, margin = cutoff + search.rounding
    if not search.bar - margin > search.rounding:
        return -1
    count = stop_at_cutoff(search, cutoff)
    if 4 * count > 3 * products:
        return -1
    count = find_candidates(search, count, <real>(search.bar - margin - search.rounding), indices,
                            values)
    return finish_candidates(search, count, margin, indices, values)


cdef int64_t prune_row(
    const Product* p, int64_t row, const Scratch* scratch, index* indices, real* values,
    int64_t* cost,
) noexcept nogil:
    """Return the count of entries, or -1 if the row is better summed whole."""
    cdef int64_t start, end, count
    start, end = span(&p.a, row)
    cost[0] = 0
    if p.products[row] < TERM_COST * (end - start + 2):
        return -1
    cdef Search search = Search(p, scratch, row, 0, 0, p.threshold, 0)
    count = search_row(&search, indices, values)
    spread_row(p, row, <real*>scratch.spread, True)
    cost[0] = search.cost
    return count


cdef bint try_pruning(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    """Add what pruning saves on one row of a sample."""
    cdef Product* p = <Product*>context
    cdef Scratch scratch = scratch_of(p, thread)
    cdef void* indices = scratch.row_indices
    cdef void* values = scratch.row_values
    cdef int64_t count, cost = 0
    cdef int64_t row = <int64_t>((item * 0x9E3779B97F4A7C15ULL >> 32) * 0.5**32 * p.a.rows)
    if p.b.indices.wide and p.is_double:
        count = prune_row(p, row, &scratch, <int64_t*>indices, <double*>values, &cost)
    elif p.b.indices.wide:
        count = prune_row(p, row, &scratch, <int64_t*>indices, <float*>values, &cost)
    elif p.is_double:
        count = prune_row(p, row, &scratch, <int32_t*>indices, <double*>values, &cost)
    else:
        count = prune_row(p, row, &scratch, <int32_t*>indices, <float*>values, &cost)
    atomic_add(&p.saved, whole_cost(p, row) - cost if count >= 0 else -cost)
    return True
