# A product whose structure is known, and has int32 indices. Rows are taken in groups, and each of a
# group's products has a stored place among the group's sums, so B's columns are not even read.
# A row that meets long rows of B, and has many products for each entry, would need too many places.
# It is summed by column, in a panel with the rows after it that have the same columns.

cdef enum:
    GROUP_PRODUCTS = 2048  # so that a group's sums stay in the level 1 cache
    MOST_PLACES = 1 << 16
    MOST_PLACES_PER_ENTRY = 8

cdef struct Group:
    int64_t first_row, first_place
    bint is_placed

cdef struct Repeat:
    Product p  # its operands, tasks, scratch and result
    const Group* groups
    const int32_t* indptr
    const int32_t* indices
    uint16_t* places
    int64_t has_zeros


cdef int64_t cut_groups(Repeat* r, Group* groups, const int64_t* products) noexcept nogil:
    """Cut tasks too. Return the count of places."""
    cdef int64_t row, entries, start, end, count = 0, held = 0, places = 0, spent = 0
    cdef bint is_placed, joins
    r.p.cuts[0] = 0
    for row in range(r.p.a.rows):
        entries = r.indptr[row + 1] - r.indptr[row]
        start, end = span(&r.p.a, row)
        is_placed = entries <= MOST_PLACES and products[row] <= max(
            MOST_PLACES_PER_ENTRY * entries, min(LONG_SPAN * (end - start), 16 * WATCHED_PRODUCTS)
        )
        held += products[row] + 1
        joins = count and is_placed == groups[count - 1].is_placed and (
            held <= GROUP_PRODUCTS if is_placed
            else row - groups[count - 1].first_row < PANEL_ROWS and repeats_row_before(&r.p.a, row)
        )
        if not joins:
            if spent >= MOST_TASK_COST // 2:
                r.p.tasks, spent = r.p.tasks + 1, 0
                r.p.cuts[r.p.tasks] = count
            groups[count], held = Group(row, places, is_placed), products[row] + 1
            count += 1
        if is_placed:
            places += products[row]
        spent += products[row] + 1
    r.p.tasks += 1
    r.p.cuts[r.p.tasks], groups[count] = count, Group(r.p.a.rows, places, False)
    return places


cdef bint record_places(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef const Repeat* r = <const Repeat*>context
    cdef const int32_t* columns = <const int32_t*>r.p.b.indices.data
    cdef uint16_t* table = <uint16_t*>(r.p.scratch + thread * r.p.scratch_bytes)
    cdef const Group* group
    cdef uint16_t* place
    cdef int64_t k, row, entry, e, start, end, first, last
    for k in range(r.p.cuts[task], r.p.cuts[task + 1]):
        group = r.groups + k
        place = r.places + group.first_place
        for row in range(group.first_row, group[1].first_row if group.is_placed else 0):
            for e in range(r.indptr[row], r.indptr[row + 1]):
                table[r.indices[e]] = <uint16_t>(e - r.indptr[group.first_row])
            start, end = span(&r.p.a, row)
            for entry in range(start, end):
                first, last = span(&r.p.b, index_at(r.p.a.indices, entry))
                for e in range(last - first):
                    place[e] = table[columns[first + e]]
                place += last - first
    return True


cdef inline void add_at_places(
    const uint16_t* places, const real* products, int64_t count, const real* scale, real* sums
) noexcept nogil:
    cdef int64_t place[GROUP]
    cdef real own_scale = 1 if scale == NULL else scale[0]
    cdef int64_t k, group, groups = <uint64_t>count // GROUP
    for group in range(groups):
        for k in range(GROUP):
            place[k] = in_register(places[group * GROUP + k])
        for k in range(GROUP):
            sums[place[k]] += own_scale * products[group * GROUP + k]
    for k in range(groups * GROUP, count):
        sums[places[k]] += own_scale * products[k]


cdef inline void sum_placed_group(
    const Repeat* r, const Group* group, Batch* batch, real* sums
) noexcept nogil:
    cdef const Product* p = &r.p
    cdef const real* a = <const real*>p.a_values
    cdef const real* b = <const real*>p.b_values
    cdef real* products = <real*>batch.values
    cdef const uint16_t* places = r.places + group.first_place
    cdef int64_t k, spans, first, length, count = 0, roomy = p.b.edges - COPIED
    cdef int64_t entry = index_at(p.a.indptr, group.first_row)
    cdef int64_t end = index_at(p.a.indptr, group[1].first_row)
    while entry < end:
        spans = look_up(p, batch, entry, end)
        for k in range(spans):
            first, length = batch.starts[k], batch.ends[k] - batch.starts[k]
            prefetch(b + batch.starts[k + AHEAD])
            prefetch(b + batch.starts[k + AHEAD] + COPIED - 1)
            if not likely(count < BATCH and length < LONG_SPAN):
                add_at_places(places, products, count, <const real*>NULL, sums)
                places, count = places + count, 0
            if length < LONG_SPAN:
                expand(<const int32_t*>NULL, b + first, a[entry + k], length,
                       first + length <= roomy, <int32_t*>NULL, products + count)
                count += length
            else:
                add_at_places(places, b + first, length, <const real*>not_null(a + entry + k), sums)
                places += length
        entry += spans
    add_at_places(places, products, count, <const real*>NULL, sums)


cdef inline void sum_known_panel(
    const Repeat* r, int64_t first_row, int64_t rows, const Scratch* scratch, real* sums,
    real* values,
) noexcept nogil:
    cdef int64_t e, row
    sum_panel(&r.p, first_row, rows, scratch, <Places*>NULL, <const int32_t*>r.p.b.indices.data,
              sums)
    for row in range(rows):
        for e in range(r.indptr[first_row + row], r.indptr[first_row + row + 1]):
            values[e] = sums[PANEL_ROWS * <int64_t>r.indices[e] + row]
    for e in range(r.indptr[first_row], r.indptr[first_row + 1]):
        memset(sums + PANEL_ROWS * <int64_t>r.indices[e], 0, PANEL_ROWS * sizeof(real))


cdef inline bint sum_groups(
    const Repeat* r, Py_ssize_t task, Scratch scratch, real* values
) noexcept nogil:
    """Return whether a sum is zero."""
    cdef real* sums = <real*>scratch.long_sums
    cdef const Group* group
    cdef Places unused = Places(0, 0)
    cdef int64_t k, e, start, end
    cdef bint found = False
    for k in range(r.p.cuts[task], r.p.cuts[task + 1]):
        group = r.groups + k
        start, end = r.indptr[group.first_row], r.indptr[group[1].first_row]
        memcpy(<int32_t*>r.p.indices + start, r.indices + start, (end - start) * sizeof(int32_t))
        if group.is_placed:
            memset(values + start, 0, (end - start) * sizeof(real))
            sum_placed_group(r, group, scratch.batch, values + start)
        elif group[1].first_row - group.first_row > 1:
            sum_known_panel(r, group.first_row, group[1].first_row - group.first_row, &scratch,
                            sums, values)
        else:
            add_long_row(&r.p, group.first_row, BY_COLUMN, &scratch, &unused,
                         <int32_t*>scratch.batch.columns, <real*>scratch.batch.values)
            for e in range(start, end):
                values[e], sums[r.indices[e]] = sums[r.indices[e]], 0
        found |= has_zeros(values + start, end - start)
    return found


cdef bint repeat_task(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef Repeat* r = <Repeat*>context
    cdef Scratch scratch
    memset(&scratch, 0, sizeof(scratch))
    scratch.batch = <Batch*>r.p.lists + thread
    scratch.long_sums = r.p.scratch + thread * r.p.scratch_bytes
    if (sum_groups(r, task, scratch, <double*>r.p.values) if r.p.is_double
            else sum_groups(r, task, scratch, <float*>r.p.values)):
        poke(&r.has_zeros, True)
    return True


cdef class KnownProduct:
    """This repeats a product of known structure. It holds no operand, and threads may share it."""

    cdef Repeat r
    cdef readonly object indptr
    cdef object indices, groups, cuts, places
    cdef int column_sums  # that a thread needs for each column

    def __init__(self, A, B, indptr, indices, products, thread_limit):
        """Prepare from the entries of the product of matrices of ones, and each row's products."""
        cdef Repeat* r = &self.r
        cdef int64_t k
        r.p.a, r.p.b, self.indptr, self.indices = matrix_of(A), matrix_of(B), indptr, indices
        r.indptr, r.indices = <const int32_t*>data_of(indptr), <const int32_t*>data_of(indices)
        groups = np.empty((r.p.a.rows + 1, sizeof(Group)), np.uint8)
        cuts = np.empty(r.p.a.rows + 2, np.int64)
        r.p.cuts = <int64_t*>data_of(cuts)
        places = cut_groups(r, <Group*>data_of(groups), <const int64_t*>data_of(products))
        self.groups = groups[:r.p.cuts[r.p.tasks] + 1].copy()
        self.cuts = cuts[:r.p.tasks + 1].copy()
        self.places = np.empty(places, np.uint16)
        r.groups, r.p.cuts = <const Group*>data_of(self.groups), <int64_t*>data_of(self.cuts)
        r.places, r.p.scratch_bytes = <uint16_t*>data_of(self.places), 2 * r.p.b.columns + 128
        for k in range(r.p.cuts[r.p.tasks]):
            if not r.groups[k].is_placed:
                is_panel = r.groups[k + 1].first_row - r.groups[k].first_row > 1
                self.column_sums = max(self.column_sums, <int>PANEL_ROWS if is_panel else 1)
        cdef Team team = team_for(r.p.tasks // TASKS_PER_THREAD, thread_limit)
        tables = np.empty(team.threads * r.p.scratch_bytes, np.uint8)
        r.p.scratch = <char*>data_of(tables)
        run_team(record_places, r, r.p.tasks, team)

    def multiply(self, A, a_values, B, b_values, indices, values, thread_limit):
        """Fill the last two arrays, and return whether a value is zero."""
        cdef Repeat r = self.r
        cdef Team team = team_for(r.p.tasks // TASKS_PER_THREAD, thread_limit)
        r.p.a, r.p.b, r.p.is_double = matrix_of(A), matrix_of(B), values.itemsize == 8
        r.p.a_values, r.p.b_values = data_of(a_values), data_of(b_values)
        r.p.indices, r.p.values = data_of(indices), data_of(values)
        r.p.scratch_bytes = self.column_sums * (values.itemsize * r.p.b.columns + 128)
        sums = np.zeros(team.threads * r.p.scratch_bytes, np.uint8)
        batches = np.empty(team.threads * sizeof(Batch), np.uint8)
        r.p.scratch, r.p.lists = <char*>data_of(sums), <char*>data_of(batches)
        run_team(repeat_task, &r, r.p.tasks, team)
        return bool(r.has_zeros)
