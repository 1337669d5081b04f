# A row under a mask, at the cost of its products or of the mask's dot products, whichever is less.
# A dot product spreads A's row over a table, and reads it at the entries of one column of B.

cdef enum:
    DOT_COST = 16  # in products, besides the column's entries
    DOTS_AHEAD = 4
    FEW_ENTRIES = 16  # in a row of A; gathering their products in a batch would not pay


cdef inline void spread_row(
    const Product* p, int64_t row, real* spread, bint clears
) noexcept nogil:
    cdef int64_t e, k, start, end
    start, end = span(&p.a, row)
    for e in range(start, end):
        k = index_at(p.a.indices, e)
        spread[k] = 0 if clears else spread[k] + (<const real*>p.a_values)[e]


cdef inline int64_t column_length(const Product* p, int64_t column) noexcept nogil:
    return index_at(p.by_column.indptr, column + 1) - index_at(p.by_column.indptr, column)


cdef inline void prefetch_column(
    const Product* p, int64_t column, const index* rows, const real* b
) noexcept nogil:
    cdef int64_t start = index_at(p.by_column.indptr, column)
    prefetch(rows + start)
    prefetch(b + start)


cdef inline real column_dot(
    const Product* p, int64_t column, const index* rows, const real* b, const real* spread
) noexcept nogil:
    """Sum one dot product in order, so that sorted operands give the other accumulators' bits."""
    cdef int64_t e, start, end
    cdef real total = 0
    start, end = span(&p.by_column, column)
    for e in range(start, end):
        total += spread[rows[e]] * b[e]
    return total


cdef inline int64_t saved_by_dots(const Product* p, int64_t row, Indices starts) noexcept nogil:
    """Estimate the products that dot products save in a row. `starts` is B's columns' indptr."""
    cdef int64_t k, column, start, end
    start, end = span(&p.a, row)
    cdef int64_t saved = p.products[row] + (DOT_COST // 4 - 2) * (end - start)
    start, end = span(&p.mask, row)
    saved = saved - DOT_COST * (end - start) if end > start else 0
    for k in range(start, end):
        if saved <= 0:
            break
        column = index_at(p.mask.indices, k)
        saved -= index_at(starts, column + 1) - index_at(starts, column)
    return max(saved, <int64_t>0)


cdef inline int64_t dot_masked_row(
    const Product* p, int64_t row, const Scratch* scratch, index* indices, real* values
) noexcept nogil:
    """Return -1 if a sum is not finite: that may come from a zero that A does not store."""
    cdef const index* rows = <const index*>p.by_column.indices.data
    cdef const real* b = <const real*>p.by_column_values
    cdef real* is_done = <real*>scratch.column_sums
    cdef real* spread = <real*>scratch.spread
    cdef int64_t k, column, start, end, count = 0, unwatched = 0
    cdef real value
    start, end = span(&p.mask, row)
    spread_row(p, row, spread, False)
    for k in range(start, end):
        prefetch_column(p, index_at(p.mask.indices, min(k + DOTS_AHEAD, end - 1)), rows, b)
        column = index_at(p.mask.indices, k)
        if is_done[column]:
            continue
        value, is_done[column] = column_dot(p, column, rows, b, spread), 1
        if not likely(value - value == 0):
            count = -1
            break
        indices[count], values[count] = <index>column, value
        count += value != 0
        if is_interrupted(&unwatched, column_length(p, column)):
            break
    spread_row(p, row, spread, True)
    return count


cdef inline void clear_masked(const Product* p, int64_t row, real* sums) noexcept nogil:
    cdef int64_t k, start, end
    start, end = span(&p.mask, row)
    for k in range(start, end):
        sums[index_at(p.mask.indices, k)] = 0


cdef inline void add_few_rows(
    const Product* p, int64_t first, int64_t end, const index* columns, real* sums
) noexcept nogil:
    cdef const real* b = <const real*>p.b_values
    cdef int64_t entry, start, stop, later, last = p.a.edges - 1
    for entry in range(first, end):
        later = index_at(p.a.indices, min(entry + 2 * AHEAD, last))
        prefetch(<const char*>p.b.indptr.data + (later << 2 + p.b.indptr.wide))
        later = index_at(p.b.indptr, index_at(p.a.indices, min(entry + AHEAD, last)))
        prefetch(columns + later)
        prefetch(b + later)
        start, stop = span(&p.b, index_at(p.a.indices, entry))
        add_all(columns + start, b + start, stop - start,
                <const real*>not_null(<const real*>p.a_values + entry), 1, BY_COLUMN, NULL, 0,
                <index*>NULL, sums)


cdef int64_t sum_masked_row(
    const Product* p, int64_t row, Scratch scratch, index* indices, real* values
) noexcept nogil:
    """Sum a row under its mask. Every product is added by column, but only the mask's are read.

    Only the mask's columns need to be cleared.
    """
    cdef real* sums = <real*>scratch.column_sums
    cdef int64_t k, column, start, end, count
    cdef Places unused = Places(0, 0)
    clear_masked(p, row, sums)
    if p.by_column.rows and saved_by_dots(p, row, p.by_column.indptr):
        if (count := dot_masked_row(p, row, &scratch, indices, values)) >= 0:
            return count
        clear_masked(p, row, sums)
    scratch.long_sums, count = sums, 0
    start, end = span(&p.a, row)
    if end - start <= FEW_ENTRIES:
        add_few_rows(p, start, end, <const index*>p.b.indices.data, sums)
    else:
        add_long_row(p, row, BY_COLUMN, &scratch, &unused, <index*>scratch.batch.columns,
                     <real*>scratch.batch.values)
    start, end = span(&p.mask, row)
    for k in range(start, end):
        column = index_at(p.mask.indices, k)
        indices[count], values[count], sums[column] = <index>column, sums[column], 0
        count += values[count] != 0
    return count
