# Three ways to sum one row of a sparse product. Each writes the entries that are not 0, and
# returns their count.

cdef inline void prefetch_b(const Product* p, int64_t entry, size_t value_size) noexcept nogil:
    if entry + AHEAD >= p.a.edges:
        return
    cdef int64_t start = index_at(p.b.indptr, index_at(p.a.indices, entry + AHEAD))
    prefetch(<const char*>p.b.indices.data + start * (8 if p.b.indices.wide else 4))
    if value_size:
        prefetch(<const char*>p.b_values + start * value_size)


cdef inline int64_t merge_row(
    const Product* p, int64_t start, int64_t end, index* indices, real* values
) noexcept nogil:
    """For one or two sorted rows of B."""
    cdef const index* columns = <const index*>p.b.indices.data
    cdef const real* b = <const real*>p.b_values
    cdef real value, first = (<const real*>p.a_values)[start]
    cdef real second = (<const real*>p.a_values)[end - 1]
    cdef int64_t i, i_end, k = 0, k_end = 0, count = 0
    prefetch_b(p, start, sizeof(real))
    i, i_end = b_span(p, start)
    if end - start == 2:
        prefetch_b(p, start + 1, sizeof(real))
        k, k_end = b_span(p, start + 1)
    while i < i_end and k < k_end:
        indices[count] = min(columns[i], columns[k])
        value = first * b[i] if columns[i] == indices[count] else 0
        value += second * b[k] if columns[k] == indices[count] else 0
        i, k = i + (columns[i] == indices[count]), k + (columns[k] == indices[count])
        values[count] = value
        count += value != 0
    if k < k_end:
        i, i_end, first = k, k_end, second
    for k in range(i, i_end):
        indices[count], values[count] = columns[k], first * b[k]
        count += values[count] != 0
    return count


cdef inline int table_bits(int64_t keys) noexcept nogil:
    """For a table that is at most a quarter full while it is small, and else half."""
    cdef int bits = 6
    while (<int64_t>1 << bits) < (4 if bits < 12 else 2) * keys:
        bits += 1
    return bits


cdef inline int64_t slot_of(const index* keys, int bits, index column) noexcept nogil:
    """The slot that holds the column, or the free one where it belongs."""
    cdef uint64_t slot = <uint64_t>column * 0x9E3779B97F4A7C15ULL >> (64 - bits)
    while (keys[slot] != 0) & (keys[slot] != column + 1):
        slot = (slot + 1) & ((<uint64_t>1 << bits) - 1)
    return slot


cdef inline int64_t hash_row(
    const Product* p, int64_t row, Scratch scratch, index* indices, real* values
) noexcept nogil:
    cdef const index* columns = <const index*>p.b.indices.data
    cdef const real* b = <const real*>p.b_values
    cdef index* keys = <index*>scratch.keys
    cdef real* sums = <real*>scratch.sums
    cdef int64_t* slots = <int64_t*>scratch.listed
    cdef int64_t entry, start, end, k, first, last, slot, used = 0, count = 0
    cdef int bits = table_bits(min(p.products[row], p.b.columns))
    cdef real a
    start, end = span(&p.a, row)
    for entry in range(start, end):
        prefetch_b(p, entry, sizeof(real))
        first, last = b_span(p, entry)
        a = (<const real*>p.a_values)[entry]
        for k in range(first, last):
            slots[used] = slot = slot_of(keys, bits, columns[k])
            used += keys[slot] == 0
            keys[slot] = columns[k] + 1
            sums[slot] += a * b[k]
    for k in range(used):
        slot = slots[k]
        indices[count], values[count] = keys[slot] - 1, sums[slot]
        count += sums[slot] != 0
        keys[slot], sums[slot] = 0, 0
    return count


cdef inline bint is_untouched(const real* total) noexcept nogil:
    cdef uint64_t bits = 0
    memcpy(&bits, total, sizeof(real))
    return bits == 0


cdef inline int64_t dense_row(
    const Product* p, int64_t row, Scratch scratch, int64_t* listed_before, index* indices,
    real* values,
) noexcept nogil:
    """A column is listed whenever its sum is 0, so no marks are needed, and some may be twice.

    `listed_before` is the length of the list that the row before has left, or -1.
    """
    cdef const index* columns = <const index*>p.b.indices.data
    cdef const real* b = <const real*>p.b_values
    cdef real* sums = <real*>scratch.dense
    cdef index* listed = <index*>scratch.listed
    cdef int64_t entry, start, end, k, first, last, count = 0
    cdef bint reuses = listed_before[0] >= 0 and repeats_row_before(&p.a, row), is_whole = True
    cdef int64_t used = listed_before[0] if reuses else 0
    cdef index column
    cdef real a
    start, end = span(&p.a, row)
    for entry in range(start, end):
        first, last = b_span(p, entry)
        a = (<const real*>p.a_values)[entry]
        if reuses:
            for k in range(first, last):
                sums[columns[k]] += a * b[k]
            continue
        prefetch_b(p, entry, sizeof(real))
        for k in range(first, last):
            listed[used] = column = columns[k]
            used += is_untouched(sums + column)
            sums[column] += a * b[k]
        if used > 2 * p.b.columns:  # only if many sums are 0
            used, is_whole = 0, False
            for k in range(p.b.columns):
                listed[used] = <index>k
                used += not is_untouched(sums + k)
    for k in range(used):
        column = listed[k]
        a, sums[column] = sums[column], 0
        if a != 0:
            indices[count], values[count] = column, a
            count += 1
    listed_before[0] = used if is_whole else -1
    return count
