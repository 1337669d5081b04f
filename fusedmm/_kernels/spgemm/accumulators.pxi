# The ways to sum the rows of a sparse product. Each gives the entries that are not 0.
#
# Most rows use a table with a place for each column. Places count up from row to row, so one below
# the row's first is stale, and the table needs no clearing. A first loop finds each product's
# place, and a second adds it there. Neither has a branch that depends on the data.
# scalar.h says why they work in groups.

cdef enum:
    GROUP = 4
    COPIED = 8  # entries of B at a time, whatever its row's length, to spare a branch
    SPANS = 256
    AHEAD = 8  # entries of A; B's rows are short, and each starts with a cache miss
    BATCH = 1024  # products; a row with more is long
    LONG_SPAN = 24  # a row of B that is worth a loop of its own
    MOST_DEPTH = 3  # rows of B with the same columns that are added together
    BATCH_ROOM = BATCH + LONG_SPAN + COPIED
    WATCHED_PRODUCTS = 1 << 20  # between looks at Ctrl-C

cdef enum Summing:
    PLACING  # the products find their places
    BY_COLUMN  # every column has a sum

# Products with their columns, wide enough for any index and value.
cdef struct Batch:
    int64_t columns[BATCH + BATCH_ROOM]  # short rows' come after those of the row before them
    double values[2 * BATCH_ROOM]
    uint32_t places[BATCH + BATCH_ROOM]
    # B's rows for some entries of A. They are looked up together, so their cache misses overlap.
    int64_t starts[SPANS + AHEAD]
    int64_t ends[SPANS + AHEAD]

# The places of the row in hand. 0 is no place.
cdef struct Places:
    uint32_t first, end

# The last row of a batch, which the next one may repeat.
cdef struct LastRow:
    int64_t following_row, products, entries


cdef inline void look_up_as(
    const Product* p, Batch* batch, int64_t first, int64_t count, Indices indices, Indices indptr
) noexcept nogil:
    cdef int64_t k, row
    for k in range(count):
        row = index_at(indices, first + k)
        batch.starts[k], batch.ends[k] = index_at(indptr, row), index_at(indptr, row + 1)


cdef int64_t look_up(const Product* p, Batch* batch, int64_t first, int64_t end) noexcept nogil:
    """Return the count of entries that it has covered."""
    cdef int64_t k, count = min(end - first, <int64_t>SPANS)
    cdef int64_t known = min(count + AHEAD, p.a.edges - first)
    if p.a.indices.wide or p.b.indptr.wide:
        look_up_as(p, batch, first, known, p.a.indices, p.b.indptr)
    else:
        look_up_as(p, batch, first, known, Indices(p.a.indices.data, False),
                   Indices(p.b.indptr.data, False))
    for k in range(known, count + AHEAD):
        batch.starts[k] = 0
    return count


cdef inline void expand(
    const index* source, const number* b, number a, int64_t length, bint may_overrun,
    index* columns, number* values,
) noexcept nogil:
    """Write a row of B times `a`, with its columns unless `source` is NULL."""
    cdef number products[COPIED]
    cdef int64_t k, done = 0
    if not likely(may_overrun):
        for k in range(length):
            values[k] = a * b[k]
        if source != NULL:
            memcpy(columns, source, length * sizeof(index))
        return
    while True:
        for k in range(COPIED):
            products[k] = a * b[done + k]
        for k in range(COPIED):
            values[done + k] = products[k]
        if source != NULL:
            memcpy(columns + done, source + done, COPIED * sizeof(index))
        done = in_register(done + COPIED)
        if done >= length:
            return


cdef inline uint32_t place_all(
    const index* columns, int64_t count, uint32_t* table, Places row, uint32_t* places
) noexcept nogil:
    """Return the row's new end. It may read and write up to a group beyond `count`."""
    cdef int64_t column[GROUP]
    cdef uint32_t place, end = row.end
    cdef int64_t k, at = 0
    while at < count:
        for k in range(GROUP):
            column[k] = in_register(columns[at + k])
        if not likely(at + GROUP <= count):
            for k in range(1, GROUP):
                column[k] = in_register(column[k] if at + k < count else column[0])
        for k in range(GROUP):
            place = take_place(table[column[k]], row.first, &end)
            table[column[k]] = places[at + k] = place
        at += GROUP
    return end


cdef inline bint copy_places(const index* columns, int64_t count, uint32_t step,
                             uint32_t* places) noexcept nogil:
    """Reuse the places of the row before, if this is that row moved by some columns.

    That is common in a stencil.
    """
    cdef index differs = 0, shift = columns[0] - columns[-count]
    cdef int64_t k
    if columns[count - 1] - (columns - 1)[0] != shift:
        return False
    for k in range(count):
        differs |= (columns[k] - columns[k - count]) ^ shift
        places[k] = places[k - count] + step
    return not differs


cdef inline void add_one(
    const number* products, const number* scales, int depth, int64_t stride, number* total
) noexcept nogil:
    cdef number result = total[0]
    cdef int k
    for k in range(depth):
        result += products[k * stride] if scales == NULL else scales[k] * products[k * stride]
    total[0] = result


cdef inline void add_all(
    const index* columns, const number* products, int64_t count, const number* given_scales,
    int depth, Summing how, const uint32_t* places, uint32_t origin, index* indices, number* sums,
) noexcept nogil:
    """Add `depth` rows of products that have these columns, each times its scale if it has one."""
    cdef int64_t place[GROUP]
    cdef number own_scales[MOST_DEPTH]
    cdef const number* scales = NULL if given_scales == NULL else &own_scales[0]
    cdef int64_t k, at, group, groups = <uint64_t>count // GROUP
    for k in range(depth if scales != NULL else 0):
        own_scales[k] = given_scales[k]
    indices = <index*>(<uintptr_t>indices - origin * sizeof(index))
    sums = <number*>(<uintptr_t>sums - origin * sizeof(number))
    for group in range(groups):
        at = group * GROUP
        for k in range(GROUP):
            place[k] = in_register(place_of(columns, at + k, how, places))
        for k in range(GROUP):
            if how == PLACING:
                indices[place[k]] = columns[at + k]
            add_one(products + at + k, scales, depth, count, sums + place[k])
    for at in range(groups * GROUP, count):
        k = place_of(columns, at, how, places)
        if how == PLACING:
            indices[k] = columns[at]
        add_one(products + at, scales, depth, count, sums + k)


cdef inline int64_t place_of(
    const index* columns, int64_t at, Summing how, const uint32_t* places
) noexcept nogil:
    return columns[at] if how == BY_COLUMN else places[at]


cdef inline bint has_zeros(const number* values, int64_t count) noexcept nogil:
    cdef int64_t k
    cdef int found = 0
    if number is float:
        return has_zero_floats(values, count)
    elif number is double:
        return has_zero_doubles(values, count)
    elif number is uint32_t:
        for k in range(count):
            found |= values[k] == 0
        return found
    else:
        for k in range(count):
            if not likely(values[k] != 0):
                return True
        return False


cdef inline int64_t copy_nonzeros(
    const index* columns, const number* sums, int64_t count, index* indices, number* values
) noexcept nogil:
    """Copy the entries whose sums are not 0, and return their count.

    The arrays may overlap if the copy lies first. It may write one entry too many.
    """
    cdef int64_t k, kept = 0
    cdef number value
    for k in range(count):
        value = sums[k]
        indices[kept], values[kept] = <index>k if columns == NULL else columns[k], value
        kept += value != 0
    return kept


cdef inline Places new_places(const Product* p, Scratch scratch, int64_t most) noexcept nogil:
    if scratch.last_place[0] > UINT32_MAX - 1 - most:
        memset(scratch.table, 0, p.b.columns * sizeof(uint32_t))
        scratch.last_place[0] = 0
    return Places(<uint32_t>scratch.last_place[0] + 1, <uint32_t>scratch.last_place[0] + 1)


cdef void expand_entries(
    const Product* p, Batch* batch, int64_t entry, int64_t end, index* columns, number* products
) noexcept nogil:
    cdef const index* b_columns = <const index*>p.b.indices.data
    cdef const number* b = <const number*>p.b_values
    cdef const number* a = <const number*>p.a_values + entry
    cdef int64_t k, count, first, last, roomy = p.b.edges - COPIED
    while entry < end:
        count = look_up(p, batch, entry, end)
        for k in range(count):
            first, last = batch.starts[k], batch.ends[k]
            prefetch(b_columns + batch.starts[k + AHEAD])
            prefetch(b + batch.starts[k + AHEAD])
            prefetch(b + batch.starts[k + AHEAD] + COPIED - 1)
            expand(<const index*>not_null(b_columns + first), b + first, a[k], last - first,
                   last <= roomy, columns, products)
            columns, products = columns + (last - first), products + (last - first)
        entry, a = entry + count, a + count


cdef int64_t sum_short_rows(
    const Product* p, int64_t first_row, int64_t end_row, Scratch scratch, LastRow* last,
    index* indices, number* values,
) noexcept nogil:
    """Sum a batch of rows from the first on, and set their `entries`. Return the row after them.

    All their products are written out first, so that no later loop depends on B's row lengths.
    """
    cdef Batch* batch = scratch.batch
    cdef index* columns = <index*>batch.columns + BATCH
    cdef number* products = <number*>batch.values
    cdef const int64_t* lengths = p.products
    cdef int64_t* entries = p.entries
    cdef uint32_t* places
    cdef int64_t length, before = 0, kept = 0, count = 0, row = first_row
    while row < end_row and p.dense_from <= lengths[row] <= BATCH - count:
        count, row = count + lengths[row], row + 1
        if row < end_row and starts_panel(p, row, end_row):
            break
    end_row, count = row, 0
    expand_entries(p, batch, index_at(p.a.indptr, first_row), index_at(p.a.indptr, end_row),
                   columns, products)

    cdef Places own = new_places(p, scratch, BATCH)
    cdef uint32_t origin = own.first
    if last.following_row == first_row and origin > 1:  # or else the places have started anew
        before, kept = last.products, last.entries
    for row in range(first_row, end_row):
        length, places = lengths[row], batch.places + BATCH + count
        if length == before >= 2 * GROUP and copy_places(columns + count, length, kept, places):
            own.end += kept
        else:
            own.end = place_all(columns + count, length, scratch.table, own, places)
        entries[row] = kept = own.end - own.first
        own.first, count, before = own.end, count + length, length
    last[0] = LastRow(end_row, before, kept)
    scratch.last_place[0], kept = own.end - 1, own.end - origin
    memset(values, 0, kept * sizeof(number))
    add_all(columns, products, count, <const number*>NULL, 1, PLACING, batch.places + BATCH,
            origin, indices, values)
    memcpy(columns - before, columns + count - before, before * sizeof(index))
    memcpy(batch.places + BATCH - before, batch.places + BATCH + count - before, 4 * before)

    count = 0
    if has_zeros(values, kept):
        kept = 0
        for row in range(first_row, end_row):
            count, entries[row] = count + entries[row], copy_nonzeros(
                indices + count, values + count, entries[row], indices + kept, values + kept
            )
            kept += entries[row]
    return end_row


cdef inline void add_at_depth(
    const index* columns, const number* products, int64_t count, const number* scales, int depth,
    Summing how, const Scratch* scratch, uint32_t origin,
) noexcept nogil:
    cdef index* indices = <index*>scratch.listed
    cdef number* sums = <number*>scratch.long_sums
    if how == BY_COLUMN:
        add_all(columns, products, count, scales, depth, BY_COLUMN, NULL, 0, indices, sums)
    else:
        add_all(columns, products, count, scales, depth, PLACING, scratch.batch.places, origin,
                indices, sums)


cdef void add_to_long_row(
    const index* columns, const number* products, int64_t count, const number* scales, int depth,
    Summing how, const Scratch* scratch, Places* row,
) noexcept nogil:
    cdef uint32_t end = row.end
    if how == PLACING:
        row.end = place_all(columns, count, scratch.table, row[0], scratch.batch.places)
    if row.end != end:
        memset(<number*>scratch.long_sums + (end - row.first), 0, (row.end - end) * sizeof(number))
    if number in complex_number:
        if scales == NULL:
            add_at_depth(columns, products, count, <const number*>NULL, 1, how, scratch, row.first)
            return
    scales = <const number*>not_null(scales)
    if depth == 1:
        add_at_depth(columns, products, count, scales, 1, how, scratch, row.first)
    elif depth == 2:
        add_at_depth(columns, products, count, scales, 2, how, scratch, row.first)
    else:
        add_at_depth(columns, products, count, scales, 3, how, scratch, row.first)


cdef inline int depth_at(
    const Batch* batch, int64_t k, int64_t spans, const index* columns
) noexcept nogil:
    """Count the rows of B from this one on that follow each other and have its columns."""
    cdef int64_t first = batch.starts[k], length = batch.ends[k] - first
    cdef int depth = 1
    while (
        depth < min(<int64_t>MOST_DEPTH, spans - k) and length <= BATCH
        and batch.starts[k + depth] == first + depth * length
        and batch.ends[k + depth] == first + (depth + 1) * length
        and memcmp(columns + first, columns + first + depth * length, length * sizeof(index)) == 0
    ):
        depth += 1
    return depth


cdef void add_long_row(
    const Product* p, int64_t row, Summing how, const Scratch* scratch, Places* own,
    index* columns, number* products,
) noexcept nogil:
    """Add up the products of one long row.

    B's short rows are gathered in the batch. An interrupted call leaves the row unfinished.
    """
    cdef const index* b_columns = <const index*>p.b.indices.data
    cdef const number* b = <const number*>p.b_values
    cdef const number* a = <const number*>p.a_values
    cdef Batch* batch = scratch.batch
    cdef int64_t k, entry, end, spans, first, last, length, count = 0, unwatched = 0
    cdef int64_t roomy = p.b.edges - COPIED
    cdef number one = 1
    cdef const number* unscaled = &one
    cdef int depth
    if number in complex_number:
        unscaled = NULL  # since 1 times an infinite one is NaN
    entry, end = span(&p.a, row)
    while entry < end:
        spans = look_up(p, batch, entry, end)
        k = 0
        while k < spans:
            first, last, depth = batch.starts[k], batch.ends[k], 1
            prefetch(b_columns + batch.starts[k + AHEAD])
            prefetch(b + batch.starts[k + AHEAD])
            if count and (count >= BATCH or last - first >= LONG_SPAN):
                add_to_long_row(columns, products, count, unscaled, 1, how, scratch, own)
                count, unwatched = 0, unwatched + count
            # `place_all` may read beyond a span, so the end of B goes through the batch.
            while last - first >= LONG_SPAN:
                length = min(min(last, roomy) - first, <int64_t>BATCH)
                if length == last - batch.starts[k]:
                    depth = depth_at(batch, k, spans, b_columns)
                add_to_long_row(b_columns + first, b + first, length, a + entry + k, depth, how,
                                scratch, own)
                first += length
                if is_interrupted(&unwatched, length):
                    return
            if first < last:
                expand(<const index*>not_null(b_columns + first), b + first, a[entry + k],
                       last - first, last <= roomy, columns + count, products + count)
                count += last - first
            k += depth
        entry += spans
        if is_interrupted(&unwatched, spans):
            return
    add_to_long_row(columns, products, count, unscaled, 1, how, scratch, own)


cdef inline int64_t sum_long_row(
    const Product* p, int64_t row, Scratch scratch, index* indices, number* values
) noexcept nogil:
    """Compute one long row of the result, and return its count of entries."""
    cdef const index* columns = <const index*>scratch.listed
    cdef number* sums = <number*>scratch.long_sums
    cdef Summing how = PLACING
    cdef Places own = new_places(p, scratch, min(p.products[row], p.reach))
    cdef int64_t count = 0
    if p.products[row] >= 2 * p.b.columns and p.reach == p.b.columns:
        how, count, columns = BY_COLUMN, p.b.columns, NULL
    memset(sums, 0, count * sizeof(number))
    add_long_row(p, row, how, &scratch, &own, <index*>scratch.batch.columns,
                 <number*>scratch.batch.values)
    if how == PLACING:
        scratch.last_place[0], count = own.end - 1, own.end - own.first
    if how == BY_COLUMN or has_zeros(sums, count):
        return copy_nonzeros(columns, sums, count, indices, values)
    memcpy(indices, columns, count * sizeof(index))
    memcpy(values, sums, count * sizeof(number))
    return count


cdef inline int table_bits(int64_t keys) noexcept nogil:
    """Size a hash table so that it is at most a quarter full while it is small, and else half."""
    cdef int bits = 6
    while (<int64_t>1 << bits) < (4 if bits < 12 else 2) * keys:
        bits += 1
    return bits


cdef inline int64_t slot_of(const index* keys, int bits, index column) noexcept nogil:
    """Find the slot that holds the column, or the free one where it belongs."""
    cdef uint64_t slot = <uint64_t>column * 0x9E3779B97F4A7C15ULL >> (64 - bits)
    while (keys[slot] != 0) & (keys[slot] != column + 1):
        slot = (slot + 1) & ((<uint64_t>1 << bits) - 1)
    return slot


cdef inline int64_t hash_products(
    const Product* p, int64_t row, Scratch scratch, index* keys, number* sums
) noexcept nogil:
    """List the slots in use, and return their count. Without `sums`, it only finds the keys."""
    cdef const index* columns = <const index*>p.b.indices.data
    cdef const number* b = <const number*>p.b_values
    cdef Batch* batch = scratch.batch
    cdef int64_t* slots = <int64_t*>scratch.listed
    cdef int64_t entry, end, spans, k, e, slot, used = 0, unwatched = 0
    cdef int bits = table_bits(min(p.products[row], p.reach))
    entry, end = span(&p.a, row)
    while entry < end:
        spans = look_up(p, batch, entry, end)
        for k in range(spans):
            prefetch(columns + batch.starts[k + AHEAD])
            if sums != NULL:
                prefetch(b + batch.starts[k + AHEAD])
            for e in range(batch.starts[k], batch.ends[k]):
                slots[used] = slot = slot_of(keys, bits, columns[e])
                used += keys[slot] == 0
                keys[slot] = columns[e] + 1
                if sums != NULL:
                    sums[slot] += (<const number*>p.a_values)[entry + k] * b[e]
            if is_interrupted(&unwatched, batch.ends[k] - batch.starts[k] + 1):
                return used
        entry += spans
    return used


cdef inline int64_t hash_row(
    const Product* p, int64_t row, Scratch scratch, index* indices, number* values
) noexcept nogil:
    """Sum a row in a hash table, which suits far fewer products than B has columns.

    It may write one entry too many.
    """
    cdef index* keys = <index*>scratch.keys
    cdef number* sums = <number*>scratch.sums
    cdef int64_t k, slot, count = 0
    for k in range(hash_products(p, row, scratch, keys, sums)):
        slot = (<const int64_t*>scratch.listed)[k]
        indices[count], values[count] = keys[slot] - 1, sums[slot]
        count += sums[slot] != 0
        keys[slot], sums[slot] = 0, 0
    return count
