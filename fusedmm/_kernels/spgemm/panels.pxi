# A panel is a few rows of A that have the same columns, as those of one node of a mesh do. Their
# results have the same columns too, so each product's place is found once, and the rows' sums for
# one column lie side by side in a vector.

cdef enum:
    PANEL_ROWS = 4
    LEAST_PANEL_PRODUCTS = 96  # of one row
    LEAST_PANEL_SPAN = 6  # entries in B's rows, on average
    MOST_PANEL_COLUMNS = 1 << 16

cdef struct Panel:
    int64_t first_row, end_row, columns


cdef inline bint starts_panel(const Product* p, int64_t row, int64_t end_row) noexcept nogil:
    cdef int64_t start, end, products = p.products[row]
    if products < LEAST_PANEL_PRODUCTS or row + 1 == end_row or p.products[row + 1] != products:
        return False
    start, end = span(&p.a, row)
    return (
        products >= LEAST_PANEL_SPAN * (end - start)
        and min(products, p.reach) <= MOST_PANEL_COLUMNS and repeats_row_before(&p.a, row + 1)
    )


cdef inline void add_to_panel(
    const uint32_t* places, const number* b, int64_t length, const number* scales, int depth,
    number* sums,
) noexcept nogil:
    """Add `depth` rows of B, which follow each other and have these places, to a panel's sums."""
    cdef number own[MOST_DEPTH * PANEL_ROWS]
    cdef number* four
    cdef number total
    cdef int64_t e
    cdef int row, k
    memcpy(own, scales, depth * PANEL_ROWS * sizeof(number))
    for e in range(length):
        four = sums + PANEL_ROWS * <int64_t>places[e]
        if number is float:
            add_floats_to_four(four, own, b + e, length, depth)
        elif number is double:
            add_doubles_to_four(four, own, b + e, length, depth)
        elif number is uint32_t:
            add_words_to_four(four, own, b + e, length, depth)
        else:
            for row in range(PANEL_ROWS):
                total = four[row]
                for k in range(depth):
                    total += own[k * PANEL_ROWS + row] * b[k * length + e]
                four[row] = total


cdef inline void place_in_panel(
    const index* columns, int64_t count, const Scratch* scratch, Places* own, number* sums
) noexcept nogil:
    """Leave these columns' places in the batch, and list and clear those that are new."""
    cdef index* copy = <index*>scratch.batch.columns  # `place_all` may read beyond B's end
    cdef uint32_t* places = scratch.batch.places
    cdef uint32_t end = own.end
    cdef int64_t e
    memcpy(copy, columns, count * sizeof(index))
    own.end = place_all(copy, count, scratch.table, own[0], places)
    if own.end != end:
        memset(sums + PANEL_ROWS * <int64_t>(end - own.first), 0,
               (own.end - end) * PANEL_ROWS * sizeof(number))
        for e in range(count):
            (<index*>scratch.listed)[places[e] - own.first] = copy[e]


cdef void sum_panel(
    const Product* p, int64_t first_row, int64_t rows, const Scratch* scratch, Places* own,
    const index* columns, number* sums,
) noexcept nogil:
    """Add up a panel's products, at places that it finds. Without `own`, a column is its place."""
    cdef const number* a = <const number*>p.a_values
    cdef const number* b = <const number*>p.b_values
    cdef Batch* batch = scratch.batch
    cdef const uint32_t* places = batch.places
    cdef number* placed = sums
    cdef number scales[MOST_DEPTH * PANEL_ROWS]
    cdef int64_t k, e, row, entry, end, spans, first, length, unwatched = 0
    cdef int depth
    entry, end = span(&p.a, first_row)
    cdef int64_t stride = end - entry
    if own != NULL:
        placed = <number*>(<uintptr_t>sums - <uintptr_t>own.first * PANEL_ROWS * sizeof(number))
    while entry < end:
        spans, k = look_up(p, batch, entry, end), 0
        while k < spans:
            first, depth = batch.starts[k], depth_at(batch, k, spans, columns)
            for e in range(depth):
                for row in range(PANEL_ROWS):
                    scales[e * PANEL_ROWS + row] = a[entry + k + e + min(row, rows - 1) * stride]
            while first < batch.ends[k]:
                length = min(batch.ends[k] - first, <int64_t>BATCH)
                if own == NULL:
                    places = <const uint32_t*>(columns + first)
                else:
                    place_in_panel(columns + first, length, scratch, own, sums)
                if depth == 1:
                    add_to_panel(places, b + first, length, &scales[0], 1, placed)
                elif depth == 2:
                    add_to_panel(places, b + first, length, &scales[0], 2, placed)
                else:
                    add_to_panel(places, b + first, length, &scales[0], 3, placed)
                if is_interrupted(&unwatched, length):
                    return
                first += length
            k += depth
        entry += spans


cdef inline int64_t sum_panel_row(
    const Product* p, int64_t row, int64_t end_row, const Scratch* scratch, Panel* panel,
    index* indices, number* values,
) noexcept nogil:
    """Write one row of the result, and return its count. A panel's first row sums all of it."""
    cdef const index* columns = <const index*>scratch.listed
    cdef number* sums = <number*>scratch.panel_sums
    cdef Places own
    cdef int64_t e
    if row >= panel.end_row:
        panel.first_row, panel.end_row = row, row + 2
        end_row = min(end_row, row + PANEL_ROWS)
        while panel.end_row < end_row and repeats_row_before(&p.a, panel.end_row):
            panel.end_row += 1
        own = new_places(p, scratch[0], MOST_PANEL_COLUMNS)
        sum_panel(p, row, panel.end_row - row, scratch, &own, <const index*>p.b.indices.data, sums)
        scratch.last_place[0], panel.columns = own.end - 1, own.end - own.first
    sums += row - panel.first_row
    for e in range(panel.columns):
        values[e] = sums[PANEL_ROWS * e]
    if has_zeros(values, panel.columns):
        return copy_nonzeros(columns, values, panel.columns, indices, values)
    memcpy(indices, columns, panel.columns * sizeof(index))
    return panel.columns
