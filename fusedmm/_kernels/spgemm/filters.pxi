# What becomes of one finished row of a sparse product: its filters, top_k and sorting.

cdef inline int64_t keep_above(
    real threshold, int64_t count, index* indices, real* values
) noexcept nogil:
    """Keep the entries that pass the threshold, and NaN. Return their count."""
    cdef int64_t k, kept = 0
    for k in range(count):
        if not likely(values[k] <= threshold):
            indices[kept], values[kept] = indices[k], values[k]
            kept += 1
    return kept


cdef inline void mark(
    const Matrix* positions, int64_t row, const index* keys, int bits, real* marks, real value
) noexcept nogil:
    cdef int64_t k, start, end, slot
    start, end = span(positions, row)
    for k in range(start, end):
        slot = index_at(positions.indices, k)
        if bits:
            slot = slot_of(keys, bits, <index>slot)
        if not bits or keys[slot]:
            marks[slot] = value


cdef inline int64_t filter_row(
    const Product* p, int64_t row, Scratch scratch, int64_t count, index* indices, real* values
) noexcept nogil:
    """Filter a row's entries in place, and return how many are left.

    Marks go by column if any row is summed so, and else in the hash table.
    """
    cdef int bits = 0 if p.dense_bytes else table_bits(count)
    cdef index* keys = <index*>scratch.keys
    cdef real* marks = <real*>(scratch.sums if bits else scratch.marks)
    cdef bint is_masked = p.mask.rows and not p.sums_under_mask
    cdef int64_t k, slot, kept = 0
    for k in range(count if bits else 0):
        keys[slot_of(keys, bits, indices[k])] = indices[k] + 1
    if is_masked:
        mark(&p.mask, row, keys, bits, marks, 1)
    if p.exclude.rows:
        mark(&p.exclude, row, keys, bits, marks, -1)
    for k in range(count):
        slot = slot_of(keys, bits, indices[k]) if bits else indices[k]
        indices[kept], values[kept] = indices[k], values[k]
        kept += marks[slot] == is_masked
    if bits:
        memset(keys, 0, sizeof(index) << bits)
        memset(marks, 0, sizeof(real) << bits)
        return kept
    if is_masked:
        mark(&p.mask, row, keys, 0, marks, 0)
    if p.exclude.rows:
        mark(&p.exclude, row, keys, 0, marks, 0)
    return kept


cdef inline bint precedes(
    bint by_rank, index column, number value, index other_column, number other
) noexcept nogil:
    """Compare two entries. By rank, NaN comes first, then the highest, then the lower column."""
    if number in real:
        if by_rank:
            if value < other:
                return False
            if value > other:
                return True
            if (value != value) != (other != other):
                return value != value
    return column < other_column


cdef inline void insert(
    bint by_rank, int64_t place, index column, number value, index* indices, number* values
) noexcept nogil:
    """Put an entry among the sorted ones before `place`, overwriting what is there."""
    while place and precedes(by_rank, column, value, indices[place - 1], values[place - 1]):
        indices[place], values[place] = indices[place - 1], values[place - 1]
        place -= 1
    indices[place], values[place] = column, value


cdef void sort_entries(bint by_rank, int64_t count, index* indices, number* values) noexcept nogil:
    """Sort a row's entries by quicksort. No two of them are equal."""
    cdef int64_t k, low, last
    cdef index column
    cdef number value
    cdef bint is_low
    while count > 24:
        k, low, last = (<uint64_t>count * 0x9E3779B97F4A7C15ULL >> 16) % count, 0, count - 1
        column, value = indices[k], values[k]
        indices[k], values[k] = indices[last], values[last]
        for k in range(last):  # swaps every entry, as a branch would be a coin toss
            is_low = precedes(by_rank, indices[k], values[k], column, value)
            indices[k], indices[low] = indices[low], indices[k]
            values[k], values[low] = values[low], values[k]
            low += is_low
        indices[last], values[last] = indices[low], values[low]
        indices[low], values[low] = column, value
        if low < last - low:
            sort_entries(by_rank, low, indices, values)
            indices, values, count = indices + low + 1, values + low + 1, last - low
        else:
            sort_entries(by_rank, last - low, indices + low + 1, values + low + 1)
            count = low
    for k in range(1, count):
        insert(by_rank, k, indices[k], values[k], indices, values)


cdef inline int64_t keep_best(
    int64_t most, int64_t count, index* indices, real* values
) noexcept nogil:
    """Leave them at the front, best first."""
    cdef int64_t k, last = most - 1, kept = most
    sort_entries(True, min(count, most), indices, values)
    for k in range(most, count):
        if not precedes(True, indices[k], values[k], indices[last], values[last]):
            continue
        if most <= 64:
            insert(True, last, indices[k], values[k], indices, values)
            continue
        indices[kept], values[kept] = indices[k], values[k]
        kept += 1
        if kept == 2 * most:
            sort_entries(True, kept, indices, values)
            kept = most
    if kept > most:
        sort_entries(True, kept, indices, values)
    return min(count, most)
