# The direct loop's sums where a row of features fits in one vector, a single feature included.
#
# An edge then takes about a cycle, so what counts is how a row ends. Rows of one length end in a
# loop, whose branches are predicted. Others end in one whole step, with a mask over the edges that
# belong to later rows.

cdef enum:
    REGULAR_STEP = 4  # edges, each with a sum of its own
    SAMPLED_ROWS = 32
    SHORT_ROW = 10  # edges on average; a masked step would waste most of its loads on fewer
    WEIGHTS_AHEAD = 256
    NEIGHBOUR_BYTES_AHEAD = 1024

cdef enum Ending:
    NOT_ONE_VECTOR
    EDGE_BY_EDGE
    MASKED_EDGES
    MASKED_LANES  # of a single feature, whose edges lie across the lanes


cdef inline bint has_regular_rows(const Job* job, const Task* task) noexcept nogil:
    """Tell whether half of the task's first rows are as long as the row before."""
    cdef int64_t row, alike = 0, rows = min(task.end_row - task.first_row, <int64_t>SAMPLED_ROWS)
    cdef uint64_t middle  # unsigned, since indptr has not been checked
    for row in range(task.first_row + 1, task.first_row + rows):
        middle = index_at(job.matrix.indptr, row)
        alike += (
            middle - index_at(job.matrix.indptr, row - 1)
            == index_at(job.matrix.indptr, row + 1) - middle
        )
    return 2 * alike >= rows


cdef Ending ending_for(const Job* job, const Task* task) noexcept nogil:
    """Choose how the task's rows end, unless the loops that ignore rows or prefetch are faster."""
    cdef int64_t edges = task.end_edge - task.first_edge
    cdef bint is_short = edges < SHORT_ROW * (task.end_row - task.first_row)
    if job.width > LANES or job.prefetch_distance or not sums_cols(job):
        return NOT_ONE_VECTOR
    if job.width == 1 and not is_short:
        return MASKED_LANES
    if has_regular_rows(job, task):
        return EDGE_BY_EDGE
    if job.width * sizeof(real) <= MOST_SUMMED_BYTES:
        return NOT_ONE_VECTOR if is_short else MASKED_EDGES
    if job.direct_prefetches and job.width * sizeof(real) > CACHE_LINE // 2:
        return NOT_ONE_VECTOR if is_short or not is_near(job) else MASKED_EDGES
    return MASKED_EDGES


cdef inline bint add_rows(
    const Edges* edges, int count, const word* taken, int padded, row_lanes lanes, vec* total
) noexcept nogil:
    """Add so many edges, or those of them that are `taken`. Return False at a bad column."""
    cdef size_t column
    cdef vec row, weight
    cdef int k
    for k in range(count):
        column = <uint32_t>edges.places[k]
        if not likely(column < edges.columns):
            return False
        row = load_row(<const real*>(edges.y + <Py_ssize_t>column * edges.stride), padded, lanes)
        weight = splat(edges.weights[k])
        if taken == NULL:
            total[k % REGULAR_STEP] = fma(weight, row, total[k % REGULAR_STEP])
        else:
            total[k % REGULAR_STEP] = fma_if(taken + k, weight, row, total[k % REGULAR_STEP])
        consume(total[k % REGULAR_STEP])  # or the compiler would put it off until after the checks
    return True


cdef inline bint add_lanes(const Edges* edges, const word* taken, vec* total) noexcept nogil:
    """Add a step of a single feature's edges, each in a lane. Return False at a bad column."""
    cdef size_t columns[MASKED_STEP]
    cdef int k, lanes = min(<int>LANES, <int>MASKED_STEP)
    cdef vec weights, values
    for k in range(MASKED_STEP):
        columns[k] = <uint32_t>edges.places[k]
        if not likely(columns[k] < edges.columns):
            return False
    for k in range(MASKED_STEP // lanes):
        weights = load_step(edges.weights + k * lanes)
        values = gather_step(<const real*>edges.y, columns + k * lanes)
        if taken == NULL:
            total[k] = fma(weights, values, total[k])
        else:
            total[k] = add(total[k], keep(load_mask(<const real*>taken + k * lanes),
                                          mul(weights, values)))
    return True


cdef inline bint add_step(
    const Edges* edges, int count, const word* taken, Ending ending, int padded, row_lanes lanes,
    vec* total,
) noexcept nogil:
    prefetch(edges.weights + WEIGHTS_AHEAD)
    prefetch(edges.places + 2 * WEIGHTS_AHEAD)
    if ending == MASKED_LANES:
        return add_lanes(edges, taken, total)
    return add_rows(edges, count, taken, padded, lanes, total)


cdef inline void pass_edges(Edges* edges, size_t count) noexcept nogil:
    edges.places = <const int32_t*>opaque(edges.places + count)
    edges.weights = <const real*>opaque(edges.weights + count)


cdef inline bint add_row(
    Edges* edges, size_t length, Ending ending, int padded, row_lanes lanes, vec* total
) noexcept nogil:
    """Add the next edges to `total[0]`, and move on past them. Return False at a bad column."""
    cdef int k, step = REGULAR_STEP if ending == EDGE_BY_EDGE else MASKED_STEP
    cdef int sums = max(MASKED_STEP // LANES, 1) if ending == MASKED_LANES else REGULAR_STEP
    for k in range(1, sums):
        total[k] = splat(0)
    while length >= <size_t>step + (ending != EDGE_BY_EDGE):
        if not add_step(edges, step, NULL, ending, padded, lanes, total):
            return False
        pass_edges(edges, step)
        length = word_in_register(length - step)
    if ending != EDGE_BY_EDGE:
        if not add_step(edges, step, first_flags(length), ending, padded, lanes, total):
            return False
        pass_edges(edges, length)
    while ending == EDGE_BY_EDGE and length:
        if not add_rows(edges, 1, NULL, padded, lanes, total):
            return False
        pass_edges(edges, 1)
        length -= 1
    if sums == 4:
        total[0], total[1] = add(total[0], total[2]), add(total[1], total[3])
    if sums > 1:
        total[0] = add(total[0], total[1])
    return True


cdef inline void sum_one_vector_as(
    const Job* job, DirectLoop* loop, Ending ending, int padded
) noexcept nogil:
    """Finish the rows that end in the run. A bad column or stop leaves edges unsummed."""
    cdef Edges edges = Edges(
        job.y.data, loop.offsets, NULL, loop.weights,
        <Py_ssize_t>sizeof(real) if padded == 1 else job.y.stride, job.matrix.columns, True, False,
    )
    cdef const char* at = loop.stop
    cdef char* out = loop.out
    cdef Py_ssize_t out_stride = job.out.stride
    cdef uint32_t stop, end, e = 0
    cdef row_lanes lanes = lanes_of(<int>job.width)
    cdef vec total[REGULAR_STEP]
    loop.summed, total[0] = 0, loop.carry[0]
    while at != loop.last_stop:
        # There are too few registers for what only a row's end reads, so that is loaded anew.
        loop = <DirectLoop*>opaque(loop)
        stop = stop_at(at, loop.first)
        end = min(stop, loop.count)
        if not (likely(e <= end) and add_row(&edges, end - e, ending, padded, lanes, total)):
            return
        e = stop
        if not likely(e <= loop.count):
            e = loop.count
            break
        if padded > 1:  # in a mesh, a row's last neighbour is one that no row before has read
            prefetch(edges.y + (edges.places - (e > 0))[0] * edges.stride + NEIGHBOUR_BYTES_AHEAD)
            prefetch(out + OUT_BYTES_AHEAD)
        if ending == MASKED_LANES:
            (<real*>out)[0] = step_total(total[0])
        else:
            store_row(<real*>out, total[0], padded, <int>job.width, lanes)
        at, out, total[0] = at + loop.stop_stride, out + out_stride, splat(0)
    loop.carry[0], loop.stop, loop.out, loop.summed = total[0], at, out, e


cdef inline bint sum_if_padded_to(
    int padded, const Job* job, DirectLoop* loop, Ending ending
) noexcept nogil:
    if padded > LANES or job.width > padded:
        return False
    if padded == 1 and ending == MASKED_LANES:
        sum_one_vector_as(job, loop, MASKED_LANES, 1)
    elif padded == 1 or ending == EDGE_BY_EDGE:
        sum_one_vector_as(job, loop, EDGE_BY_EDGE, padded)
    else:
        sum_one_vector_as(job, loop, MASKED_EDGES, padded)
    return True


cdef bint sum_one_vector_run(const Job* job, DirectLoop* loop, Ending ending) noexcept nogil:
    return STORES_REALS and (
        sum_if_padded_to(1, job, loop, ending) or sum_if_padded_to(2, job, loop, ending)
        or sum_if_padded_to(4, job, loop, ending) or sum_if_padded_to(8, job, loop, ending)
        or sum_if_padded_to(16, job, loop, ending)
    )
