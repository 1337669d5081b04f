# A table holds one real for each edge of a block and each head, edge by edge. An edge's slots are
# padded to a power of two or to whole vectors, so that a head keeps its lanes from one vector to
# the next. Padding may hold anything, and never reaches a result.

cdef inline Py_ssize_t slots_for(Py_ssize_t heads) noexcept nogil:
    if heads > 8 or heads > LANES:
        return vectors_in(heads) * LANES
    return 8 if heads > 4 else 4 if heads > 2 else heads


cdef inline Py_ssize_t table_vectors(const Job* job, const Block* block) noexcept nogil:
    return vectors_in(block.edges * slots_for(job.heads))


cdef inline size_t table_bytes(const Job* job, Py_ssize_t edges) noexcept nogil:
    return room_for((edges + 1) * slots_for(job.heads))


cdef inline vec read_vector(const char* row, Tile tile, bint is_real) noexcept nogil:
    if is_real or sizeof(element) == sizeof(real):
        return load_tile(<const real*>row + tile.start, tile, 0)
    return read_tile(<const element*>row + tile.start, tile, 0)


cdef inline void write_vector(char* row, Tile tile, bint is_real, vec a) noexcept nogil:
    if is_real or sizeof(element) == sizeof(real):
        store_tile(<real*>row + tile.start, tile, 0, a)
    else:
        write_tile(<out_element*>row + tile.start, tile, 0, a)


cdef void gather_table(
    const Job* job, const Block* block, const char** rows, Py_ssize_t offset, bint is_real,
    real* table,
) noexcept nogil:
    """Copy each edge's heads from `offset` bytes into its row of reals or elements."""
    cdef Py_ssize_t e, k, heads = job.heads, slots = slots_for(heads), edges = block.edges
    cdef Tile tile = vector_at(heads - heads % LANES, heads)
    if heads == 1 and (is_real or sizeof(element) == sizeof(real)):
        for e in range(edges):
            table[e] = (<const real*>(rows[e] + offset))[0]
        return
    for k in range(heads // LANES):
        for e in range(edges):
            store(table + e * slots + k * LANES,
                  read_vector(rows[e] + offset, whole_vector(k * LANES), is_real))
    if tile.width:
        tile.narrow = True
        for e in range(edges):  # the next edge overwrites what this one writes too many
            store(table + e * slots + tile.start, read_vector(rows[e] + offset, tile, is_real))


cdef inline void repeat_as(
    Py_ssize_t vectors, const real* source, Py_ssize_t count, Py_ssize_t times, real* target
) noexcept nogil:
    cdef Py_ssize_t item, k
    cdef vec value
    for item in range(count):
        value = splat(source[item])
        for k in range(vectors):  # the next item overwrites what this one writes too many
            store(target + item * times + k * LANES, value)


cdef void repeat(
    const real* source, Py_ssize_t count, Py_ssize_t times, real* target
) noexcept nogil:
    if times > 2 * LANES:
        repeat_as(vectors_in(times), source, count, times, target)
    elif times > LANES:
        repeat_as(2, source, count, times, target)
    else:
        repeat_as(1, source, count, times, target)


cdef void read_table(const Job* job, Block* block, real* table) noexcept nogil:
    """Copy the job's edge values."""
    cdef const Values* values = &job.values
    cdef const Indices* ids = &job.matrix.edge_ids if job.matrix.edge_ids.data != NULL else NULL
    cdef const char* rows[MAX_BLOCK_EDGES]
    cdef Py_ssize_t e, heads = job.heads, slots = slots_for(heads)
    if heads == 1 or values.head_stride == 0:
        convert(values.type, values.data, values.stride, ids, block.first_edge, block.edges,
                weight_sign(job), table if heads == 1 else block.staged_weights)
        if heads > 1:
            repeat(block.staged_weights, block.edges, slots, table)
        return
    if ids == NULL and slots == heads and values.stride == heads * values.head_stride:
        convert(values.type, values.data, values.head_stride, NULL, block.first_edge * heads,
                block.edges * heads, weight_sign(job), table)
        return

    for e in range(block.edges):
        rows[e] = values.data + edge_id(job, block.first_edge + e) * values.stride
    if has_real_values(job) and values.head_stride == sizeof(real):
        gather_table(job, block, rows, 0, True, table)
    else:
        for e in range(block.edges):
            convert(values.type, rows[e], values.head_stride, NULL, 0, heads, weight_sign(job),
                    table + e * slots)


cdef void write_table(
    const Job* job, const Block* block, const real* table, Rows out, bint is_real
) noexcept nogil:
    """Write each edge's heads at its place in the caller's order, as reals or elements."""
    cdef Py_ssize_t e, k, heads = job.heads, slots = slots_for(heads), edges = block.edges
    cdef Py_ssize_t size = sizeof(real) if is_real else sizeof(element)
    cdef char* first = out.data + block.first_edge * out.stride
    cdef Tile tile
    if job.matrix.edge_ids.data == NULL and slots == heads and out.stride == heads * size:
        if size == sizeof(real):
            memcpy(first, table, edges * out.stride)
            return
        for k in range(vectors_in(edges * heads)):
            write_vector(first, vector_at(k * LANES, edges * heads), False, load(table + k * LANES))
    elif heads == 1 and size == sizeof(real):
        for e in range(edges):
            (<real*>(out.data + edge_id(job, block.first_edge + e) * out.stride))[0] = table[e]
    else:
        for k in range(vectors_in(heads)):
            tile = vector_at(k * LANES, heads)
            for e in range(edges):
                write_vector(out.data + edge_id(job, block.first_edge + e) * out.stride, tile,
                             is_real, load(table + e * slots + tile.start))


cdef inline vec across_edges(vec a, Py_ssize_t slots, bint highest) noexcept nogil:
    """Give every lane the sum, or the highest number, of the lanes that belong to its head."""
    cdef int level
    for level in range(4):
        if slots <= 1 << level < LANES:
            a = if_above(swap(a, 1 << level), a) if highest else add(swap(a, 1 << level), a)
    return a


cdef void sum_table_by_row(const Job* job, Block* block, const real* table) noexcept nogil:
    """Set out[i, head] to the sum of row i's entries, as reals."""
    cdef Py_ssize_t slots = slots_for(job.heads), step = max(slots, <Py_ssize_t>LANES)
    cdef Py_ssize_t group, row, k, stop
    cdef Tile tile
    cdef vec total
    for group in range(vectors_in(job.heads)):
        tile = vector_at(group * LANES, job.heads)
        stop = 0
        for row in range(block.rows + block.is_open):
            k, stop = stop + tile.start, block.stops[row] * slots
            total = splat(0)
            while k + step < stop:
                total = add(total, load(table + k))
                k += step
            total = add(total, keep(first_lanes(<int>(stop - k)), load(table + k)))
            total = across_edges(total, slots, False)
            if row == 0 and block.earlier_edges:
                total = add(total, load(block.carry + tile.start))
            if row == block.rows:
                store(block.carry + tile.start, total)
            else:
                write_vector(
                    job.out.data + (block.first_row + row) * job.out.stride, tile, True, total
                )
