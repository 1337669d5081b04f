# The kernel around the stages that are generated for an edge function. It walks the task, makes
# the tables that they ask for, and lends them the softmax. edge_stages.h is the contract.

cdef struct Host:
    fm_block shown  # first, so that the stages' pointer leads back here
    Block block
    const Job* job

cdef enum:
    TABLE_BYTES = (WINDOW_ROOM * 8 // CACHE_LINE + 1) * CACHE_LINE
    UNWATCHED_WORK = 1 << 22


cdef inline size_t softmax_table_bytes(const Job* job) noexcept nogil:
    cdef const fm_stages* stages = as_generated(job).stages
    return table_bytes(job, stages.block_edges + FM_SPARE_EDGES) if stages.heads else 0


cdef size_t host_bytes(const Job* job) noexcept nogil:
    cdef const fm_stages* stages = as_generated(job).stages
    return (
        sizeof(Host) + CACHE_LINE + carry_bytes(job) + 2 * softmax_table_bytes(job)
        + stages.scratch_bytes + stages.table_count * (TABLE_BYTES + sizeof(void*))
    )


cdef void lend_softmax(const fm_block* shown) noexcept nogil:
    cdef const Host* host = <const Host*>shown
    cdef Running running = running_in(host.job, <char*>shown.carry)
    softmax_block(host.job, &host.block, <real*>shown.scores, <real*>shown.weights, running)
    if shown.earlier_edges:
        shrink(host.job, <real*>shown.carry, running.share)


cdef void fill_table(
    const Job* job, const Block* block, fm_table table, char* room
) noexcept nogil:
    """Cover the block's whole window, which holds column numbers."""
    cdef fm_rows operand = as_generated(job).operands[table.operand]
    cdef Py_ssize_t e, count = block.window_end - block.window_start
    cdef Py_ssize_t padded = count + block.prefetch_distance
    cdef int64_t first = block.window_start
    cdef const Indices* ids = &job.matrix.edge_ids if job.matrix.edge_ids.data != NULL else NULL
    cdef const uintptr_t* columns = <const uintptr_t*>block.window
    cdef uintptr_t* addresses = <uintptr_t*>room
    cdef uintptr_t base = <uintptr_t>operand.data, stride = operand.stride
    if table.kind == FM_COLUMN_TABLE:
        for e in range(padded):
            addresses[e] = base + columns[e] * stride
    elif table.kind == FM_EDGE_TABLE:
        for e in range(count):
            addresses[e] = base + edge_id(job, first + e) * stride
        for e in range(count, padded):
            addresses[e] = base
    else:
        memset(<real*>room + count, 0, FM_SPARE_EDGES * sizeof(real))
        if table.kind == FM_VALUE_TABLE:
            convert(FLOAT32 if sizeof(real) == 4 else FLOAT64, operand.data, operand.stride, ids,
                    first, count, 1, <real*>room)
        else:
            for e in range(count):
                (<word*>room)[e] = <word>edge_id(job, first + e)


cdef void fill_row_table(const Block* block, fm_rows operand, const char** table) noexcept nogil:
    cdef Py_ssize_t e
    find_own_rows(block, Rows(operand.data, operand.stride), table)
    for e in range(block.edges, block.edges + FM_SPARE_EDGES):
        table[e] = operand.data


cdef void show_block(Host* host, char* rooms) noexcept nogil:
    cdef const Job* job = host.job
    cdef const Block* block = &host.block
    cdef fm_block* shown = &host.shown
    cdef Py_ssize_t k, start = block.first_edge - block.window_start
    cdef fm_table table
    cdef char* room
    shown.edges, shown.rows, shown.is_open = block.edges, block.rows, block.is_open
    shown.first_row, shown.earlier_edges = block.first_row, block.earlier_edges
    for k in range(as_generated(job).stages.table_count):
        table, room = as_generated(job).stages.tables[k], rooms + k * TABLE_BYTES
        if table.kind == FM_ROW_TABLE:
            fill_row_table(block, as_generated(job).operands[table.operand], <const char**>room)
            shown.tables[k] = room
        elif table.kind == FM_COLUMN_TABLE and job.y.data != NULL:
            shown.tables[k] = block.y_rows
        else:
            if start == 0:
                fill_table(job, block, table, room)
            shown.tables[k] = room + start * (
                sizeof(real) if table.kind in (FM_VALUE_TABLE, FM_ID_TABLE) else sizeof(void*)
            )


cdef bint run_generated(const Job* job, const Task* task, char* scratch) noexcept nogil:
    """Show each block of the task to the stages.

    `y` is the column-side operand if there is just one. Otherwise it makes the walk give numbers.
    """
    cdef const fm_stages* stages = as_generated(job).stages
    cdef Host* host = <Host*>scratch
    cdef fm_block* shown = &host.shown
    cdef char* room = scratch + (sizeof(Host) // CACHE_LINE + 1) * CACHE_LINE
    cdef Step step
    cdef int64_t unwatched = 0
    host.job = job
    shown.operands = as_generated(job).operands
    shown.stops, shown.softmax = host.block.stops, lend_softmax
    shown.ahead = stages.ahead if job.prefetches else 0
    shown.carry = room if task.partial == NULL else task.partial
    room += carry_bytes(job)
    shown.scores, shown.weights = room, room + softmax_table_bytes(job)
    memset(room, 0, 2 * softmax_table_bytes(job))  # subnormal padding is slow
    shown.scratch = room + 2 * softmax_table_bytes(job)
    room = shown.scratch + stages.scratch_bytes
    shown.tables = <const void**>(room + stages.table_count * TABLE_BYTES)
    shown.totals = as_generated(job).totals + task.number * stages.total_bytes
    memset(shown.totals, 0, stages.total_bytes)

    start_walk(job, task, &host.block)
    host.block.prefetch_distance = shown.ahead + FM_SPARE_EDGES
    while True:
        step = next_block(job, task, &host.block, stages.block_edges)
        if step != NEXT_BLOCK:
            return step == FINISHED
        show_block(host, room)
        if not stages.run(shown):
            return False
        unwatched += host.block.edges * stages.work
        if unwatched > UNWATCHED_WORK:  # a costly function may have few tasks
            if not as_generated(job).keep_going():
                return False
            unwatched = 0


cdef void combine_generated(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    cdef const fm_stages* stages = as_generated(job).stages
    cdef WinnersJob result  # one result at a time, in the form that combine_winners takes
    cdef Job* one = &result.paired.first
    cdef fm_rows out
    cdef Py_ssize_t k
    if stages.heads:
        share_among_pieces(job, pieces, count)
        for k in range(count):
            shrink(job, partial_of(pieces + k, 0), running_in(job, <char*>pieces[k].partial).share)
    one[0], result.winners = job[0], as_generated(job).winners
    for k in range(stages.result_count):
        out = as_generated(job).operands[stages.results[k].operand]
        one.out, one.width = Rows(out.data, out.stride), stages.results[k].width
        if stages.finds_winners:
            combine_winners(one, pieces, count)
        else:
            combine_rows_at(stages.results[k].carry_at * sizeof(real), one, pieces, count)
