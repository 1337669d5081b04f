# What a sparse product needs to know before it multiplies: its work, and its size.

cdef inline (int64_t, int64_t) surveyed_rows(const Matrix* matrix, Py_ssize_t item) noexcept nogil:
    return item * SURVEYED_ROWS, min(<int64_t>(item + 1) * SURVEYED_ROWS, matrix.rows)


cdef inline void survey_rows_of_b(Product* p, Py_ssize_t item, const index* columns) noexcept nogil:
    cdef int64_t row, first, last, k, start, end
    cdef index words, falls = 0
    first, last = surveyed_rows(&p.b, item)
    for row in range(first, last):
        start, end = span(&p.b, row)
        words = end > start
        for k in range(start + 1, end):
            words += (columns[k] ^ columns[k - 1]) > 31
            falls |= columns[k] <= columns[k - 1]
        p.word_starts[row + 1] = words
    if falls:
        p.b_is_sorted = False


cdef bint survey_b(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef Product* p = <Product*>context
    if p.b.indices.wide:
        survey_rows_of_b(p, item, <const int64_t*>p.b.indices.data)
    else:
        survey_rows_of_b(p, item, <const int32_t*>p.b.indices.data)
    return True


cdef bint survey_a(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Product* p = <const Product*>context
    cdef int64_t row, first, last, entry, start, end, b_start, b_end, products, longest
    first, last = surveyed_rows(&p.a, item)
    for row in range(first, last):
        start, end = span(&p.a, row)
        products = longest = 0
        for entry in range(start, end):
            b_start, b_end = b_span(p, entry)
            products += b_end - b_start
            longest = max(longest, b_end - b_start)
        p.products[row], p.entries[row] = products, longest
    return True


cdef bint pack_b(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Product* p = <const Product*>context
    cdef int64_t row, first, last, k, start, end, column, place, word
    cdef uint32_t bits = 0
    first, last = surveyed_rows(&p.b, item)
    for row in range(first, last):
        start, end = span(&p.b, row)
        word, place = p.word_starts[row] - 1, -1
        for k in range(start, end):
            column = index_at(p.b.indices, k)
            bits = bits & -<uint32_t>(column >> 5 == place) | <uint32_t>1 << (column & 31)
            word += column >> 5 != place
            place = column >> 5
            p.words[word] = Word(<uint32_t>place, bits)
    return True


cdef inline uint32_t set_bits(uint32_t bits) noexcept nogil:
    bits -= bits >> 1 & 0x55555555U
    bits = (bits & 0x33333333U) + (bits >> 2 & 0x33333333U)
    return ((bits + (bits >> 4)) & 0x0F0F0F0FU) * 0x01010101U >> 24


cdef inline int64_t count_by_words(const Product* p, int64_t row, Scratch scratch) noexcept nogil:
    cdef uint32_t* seen = <uint32_t*>scratch.dense
    cdef uint32_t* listed = <uint32_t*>scratch.listed
    cdef int64_t entry, start, end, k, b_row, used = 0, count = 0
    cdef Word word
    start, end = span(&p.a, row)
    for entry in range(start, end):
        b_row = index_at(p.a.indices, entry)
        for k in range(p.word_starts[b_row], p.word_starts[b_row + 1]):
            word = p.words[k]
            listed[used] = word.place
            used += seen[word.place] == 0
            seen[word.place] |= word.bits
    for k in range(used):
        count += set_bits(seen[listed[k]])
        seen[listed[k]] = 0
    return count


cdef inline int64_t count_by_marks(
    const Product* p, int64_t row, Scratch scratch, const index* columns
) noexcept nogil:
    """In a byte for each column or, for a row that is hashed, in the table."""
    cdef unsigned char* seen = <unsigned char*>scratch.dense
    cdef index* keys = <index*>scratch.keys
    cdef int64_t* listed = <int64_t*>scratch.listed
    cdef int64_t entry, start, end, k, first, last, slot, used = 0
    cdef bint is_hashed = p.products[row] < p.dense_from
    cdef int bits = table_bits(min(p.products[row], p.b.columns)) if is_hashed else 0
    start, end = span(&p.a, row)
    for entry in range(start, end):
        prefetch_b(p, entry, 0)
        first, last = b_span(p, entry)
        if is_hashed:
            for k in range(first, last):
                listed[used] = slot = slot_of(keys, bits, columns[k])
                used += keys[slot] == 0
                keys[slot] = columns[k] + 1
        else:
            for k in range(first, last):
                listed[used] = slot = columns[k]
                used += seen[slot] == 0
                seen[slot] = 1
    for k in range(used):
        if is_hashed:
            keys[listed[k]] = 0
        else:
            seen[listed[k]] = 0
    return used


cdef bint count_task(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef const Product* p = <const Product*>context
    cdef Scratch scratch = scratch_of(p, thread)
    cdef int64_t row
    for row in range(p.cuts[task], p.cuts[task + 1]):
        if p.b_is_sorted and p.entries[row] == p.products[row]:
            continue
        if row > p.cuts[task] and repeats_row_before(&p.a, row):
            p.entries[row] = p.entries[row - 1]
        elif p.words != NULL:
            p.entries[row] = count_by_words(p, row, scratch)
        elif p.b.indices.wide:
            p.entries[row] = count_by_marks(p, row, scratch, <const int64_t*>p.b.indices.data)
        else:
            p.entries[row] = count_by_marks(p, row, scratch, <const int32_t*>p.b.indices.data)
    return True
