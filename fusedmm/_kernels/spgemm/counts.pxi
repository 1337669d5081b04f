# What a sparse product needs to know before it multiplies: its work, and its size.

cdef bint count_products(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    """Count each row's products by running totals, so that no loop depends on a row's length."""
    cdef const Product* p = <const Product*>context
    cdef Indices indptr = p.a.indptr, indices = p.a.indices, b_indptr = p.b.indptr
    cdef int64_t totals[SPANS + 1]
    cdef int64_t k, count, b_row, before = 0, total = 0, row = item * SURVEYED_ROWS
    cdef int64_t end_row = min(row + SURVEYED_ROWS, p.a.rows)
    cdef int64_t first = index_at(indptr, row), end = index_at(indptr, end_row)
    while row < end_row:
        count, totals[0] = min(end - first, <int64_t>SPANS), total
        for k in range(count):
            b_row = index_at(indices, first + k)
            total += index_at(b_indptr, b_row + 1) - index_at(b_indptr, b_row)
            totals[k + 1] = total
        while row < end_row and index_at(indptr, row + 1) <= first + count:
            k = totals[index_at(indptr, row + 1) - first]
            p.products[row], before, row = k - before, k, row + 1
        first += count
        if first % WATCHED_PRODUCTS < SPANS and not keep_going():
            return False
    return True


cdef inline int64_t room_of(const Product* p, int64_t row) noexcept nogil:
    """Return the most entries that the row can give, without counting them."""
    cdef int64_t start, end, room = min(p.products[row], p.reach)
    if p.mask.rows:
        start, end = span(&p.mask, row)
        room = min(room, end - start)
    return room if p.top_k < 0 else min(room, p.top_k)


cdef inline bint may_end_task(
    const Product* p, int64_t row, int64_t spent, int64_t cost
) noexcept nogil:
    """Tell whether a task that is full should end after this row, rather than finish a panel."""
    return spent >= 2 * cost or not starts_panel(p, row, p.a.rows)


cdef void cut_tasks(Product* product, int64_t cost) noexcept nogil:
    cdef Product p = product[0]
    cdef int64_t row, spent = 0, room = 0, entry = 0, end
    p.cuts[0] = 0
    for row in range(p.a.rows):
        end = index_at(p.a.indptr, row + 1)
        spent, entry = spent + p.products[row] + end - entry + ROW_COST, end
        room += room_of(&p, row)
        if row + 1 == p.a.rows or (spent >= cost and may_end_task(&p, row, spent, cost)):
            p.rooms[p.tasks], p.cuts[p.tasks + 1] = room, row + 1
            p.tasks, p.room, spent, room = p.tasks + 1, p.room + room, 0, 0
    product.tasks, product.room = p.tasks, p.room


cdef int64_t fewest_entries(const Product* p, const int64_t* lengths) noexcept nogil:
    """Return a lower bound on the result's entries.

    Each row reaches at least the columns of the longest row of B that it multiplies.
    """
    cdef int64_t row, entry, start, end, longest, total = 0
    for row in range(p.a.rows):
        start, end = span(&p.a, row)
        longest = 0
        for entry in range(start, end):
            longest = max(longest, lengths[index_at(p.a.indices, entry)])
        total += min(longest, room_of(p, row))
    return total


cdef inline int64_t count_row(
    const Product* p, int64_t row, Scratch scratch, const index* columns
) noexcept nogil:
    cdef index* keys = <index*>scratch.keys
    cdef Batch* batch = scratch.batch
    cdef int64_t entry, end, spans, k, e, count, unwatched = 0
    if p.products[row] < p.dense_from:
        count = hash_products(p, row, scratch, keys, <float*>NULL)
        for k in range(count):
            keys[(<const int64_t*>scratch.listed)[k]] = 0
        return count
    cdef uint32_t mark = new_places(p, scratch, 1).first
    scratch.last_place[0], count = mark, 0
    entry, end = span(&p.a, row)
    while entry < end:
        spans = look_up(p, batch, entry, end)
        for k in range(spans):
            prefetch(columns + batch.starts[k + AHEAD])
            for e in range(batch.starts[k], batch.ends[k]):
                count += scratch.table[columns[e]] != mark
                scratch.table[columns[e]] = mark
            if is_interrupted(&unwatched, batch.ends[k] - batch.starts[k] + 1):
                return count
        entry += spans
    return count


cdef bint count_task(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef const Product* p = <const Product*>context
    cdef Scratch scratch = scratch_of(p, thread)
    cdef int64_t row, count = 0, room = 0
    for row in range(p.cuts[task], p.cuts[task + 1]):
        if row > p.cuts[task] and repeats_row_before(&p.a, row):
            pass
        elif p.b.indices.wide:
            count = count_row(p, row, scratch, <const int64_t*>p.b.indices.data)
        else:
            count = count_row(p, row, scratch, <const int32_t*>p.b.indices.data)
        room += min(count, room_of(p, row))
    p.rooms[task] = room
    return True
