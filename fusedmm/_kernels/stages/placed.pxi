# Runs another kernel on one part of a format. A few rows at a time are computed in scratch, then
# put at the caller's rows and merged with what earlier blocks of columns have left there.

cdef enum:
    STAGED_BYTES = 32768

cdef struct Stage:
    AnyJob arguments  # of the inner kernel
    Rows x, out, statistics  # in scratch, from the first staged row on


cdef inline const Kernel* inner(const Job* job) noexcept nogil:
    return <const Kernel*>job.part.kernel


cdef inline bint is_generated(const Job* job) noexcept nogil:
    return inner(job).family == GENERATED_JOB


cdef inline const Job* writer_of(const Job* job) noexcept nogil:
    """Return the job whose `out` is a prebuilt kernel's result. Attention's is the second."""
    return second_of(job) if inner(job).family == ATTENTION_JOB else job


cdef inline Py_ssize_t result_width(const Job* job) noexcept nogil:
    """Return the width of a row's result, or 0 if the results are the edges'."""
    if is_generated(job):
        return as_generated(job).stages.results[0].width
    if inner(job).combine == NULL:
        return 0
    return writer_of(job).width


cdef inline Rows result_of(const Job* job) noexcept nogil:
    if not is_generated(job):
        return writer_of(job).out
    cdef const GeneratedJob* generated = as_generated(job)
    cdef fm_rows result = generated.operands[generated.stages.results[0].operand]
    return Rows(result.data, result.stride)


cdef inline bint gathers_x(const Job* job) noexcept nogil:
    return job.part.row_ids != NULL and job.x.stride != 0


cdef inline Py_ssize_t staged_row_bytes(const Job* job) noexcept nogil:
    cdef Py_ssize_t reals = result_width(job)
    if gathers_x(job):
        reals += job.width
    if job.statistics.data != NULL:
        reals += 2 * job.heads
    return reals * sizeof(real)


cdef inline Py_ssize_t staged_rows(const Job* job) noexcept nogil:
    return STAGED_BYTES // max(staged_row_bytes(job), 1) + 1


cdef inline size_t stage_bytes(const Job* job, Py_ssize_t rows) noexcept nogil:
    cdef size_t size = rows * staged_row_bytes(job)
    if is_generated(job):
        size += as_generated(job).operand_count * sizeof(fm_rows)
    return (size // CACHE_LINE + 4) * CACHE_LINE


cdef size_t placed_bytes(const Job* job) noexcept nogil:
    return stage_bytes(job, staged_rows(job)) + inner(job).scratch_bytes(job)


cdef size_t placed_partial_bytes(const Job* job) noexcept nogil:
    return inner(job).partial_bytes(job) + stage_bytes(job, 1) if result_width(job) else 0


cdef inline Rows take_rows(char** room, Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    cdef Rows taken = Rows(room[0], width * sizeof(real))
    room[0] += (rows * taken.stride + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    return taken


cdef inline Rows starting_at(int64_t row, Rows staged) noexcept nogil:
    return Rows(<char*>(<uintptr_t>staged.data - row * staged.stride), staged.stride)


cdef inline char* callers_row(const Job* job, Rows operand, int64_t row) noexcept nogil:
    if job.part.row_ids != NULL:
        row = job.part.row_ids[row]
    return operand.data + row * operand.stride


cdef inline void copy_row(char* target, const char* source, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t k
    if width < LANES:
        store_first(<real*>target, load_first(<const real*>source, <int>width), <int>width)
        return
    for k in range(vectors_in(width) - 1):
        store(<real*>opaque(target) + k * LANES, load(<const real*>source + k * LANES))
    store(<real*>target + width - LANES, load(<const real*>source + width - LANES))


cdef void set_stage(
    const Job* job, Stage* stage, char* room, int64_t first, Py_ssize_t rows
) noexcept nogil:
    """Make a job that finds these rows' operands and results in `room`."""
    cdef GeneratedJob* generated
    cdef fm_rows* operands
    cdef Py_ssize_t k
    memcpy(&stage.arguments, job, job_bytes(inner(job).family))
    stage.out = take_rows(&room, rows, result_width(job))
    cdef Rows out = starting_at(first, stage.out)
    if gathers_x(job):
        stage.x = take_rows(&room, rows, job.width)
        stage.arguments.job.x = starting_at(first, stage.x)
        for k in range(rows):
            prefetch_row(callers_row(job, job.x, first + min(k + 8, rows - 1)), stage.x.stride)
            copy_row(
                stage.x.data + k * stage.x.stride, callers_row(job, job.x, first + k), job.width
            )
    if job.statistics.data != NULL:
        stage.statistics = take_rows(&room, rows, 2 * job.heads)
        stage.arguments.job.statistics = starting_at(first, stage.statistics)
    if is_generated(job):
        generated = &stage.arguments.generated
        operands = <fm_rows*>room
        memcpy(operands, generated.operands, generated.operand_count * sizeof(fm_rows))
        operands[generated.stages.results[0].operand] = fm_rows(out.data, out.stride)
        generated.operands = operands
    elif result_width(job):
        (<Job*>writer_of(&stage.arguments.job)).out = out


cdef inline void blend(
    real* kept, real kept_share, const real* added, real share, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(width):
        kept[k] = kept[k] * kept_share + added[k] * share


cdef inline void merge_softmax(
    const Job* job, real* kept, real* kept_statistics, const real* added, const real* statistics
) noexcept nogil:
    cdef Py_ssize_t group, k, heads = job.heads, width = result_width(job) // heads
    cdef real shares[2][MAX_LANES]
    cdef vec tops[2]
    cdef vec totals[2]
    cdef vec top, inverse
    cdef Tile tile
    for group in range(vectors_in(heads)):
        tile = vector_at(group * LANES, heads)
        tops[0] = load_tile(kept_statistics + tile.start, tile, 0)
        tops[1] = load_tile(statistics + tile.start, tile, 0)
        totals[0] = reciprocal_or_zero(load_tile(kept_statistics + heads + tile.start, tile, 0))
        totals[1] = reciprocal_or_zero(load_tile(statistics + heads + tile.start, tile, 0))
        top = if_above(tops[0], tops[1])
        for k in range(2):
            totals[k] = mul(totals[k], exp_of_negative(sub(tops[k], top)))
        inverse = reciprocal_or_zero(add(totals[0], totals[1]))
        for k in range(2):
            store(shares[k], mul(totals[k], inverse))
        store_tile(kept_statistics + tile.start, tile, 0, top)
        store_tile(kept_statistics + heads + tile.start, tile, 0, inverse)
        for k in range(tile.width):
            blend(kept, shares[0][k], added, shares[1][k], width)
            kept, added = kept + width, added + width


cdef inline void merge_extremes(
    AOp aop, real* kept, const real* added, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t k
    cdef Tile tile
    cdef vec old, new
    for k in range(vectors_in(width)):
        tile = vector_at(k * LANES, width)
        old, new = load_tile(kept + tile.start, tile, 0), load_tile(added + tile.start, tile, 0)
        store_tile(kept + tile.start, tile, 0,
                   maximum(old, new) if aop == A_MAX else minimum(old, new))


cdef void settle(const Job* job, const Stage* stage, int64_t first, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t k, width = result_width(job)
    cdef Rows out = result_of(job)
    cdef int64_t row, edges, earlier, total
    cdef real* kept
    cdef real* added
    cdef char* statistics
    for k in range(rows if width else 0):
        row = first + k
        edges = index_at(job.matrix.indptr, row + 1) - index_at(job.matrix.indptr, row)
        earlier = 0 if job.part.earlier_edges == NULL else job.part.earlier_edges[row]
        if job.part.earlier_edges != NULL and not edges:
            continue
        prefetch_row(callers_row(job, out, min(row + 8, job.matrix.rows - 1)), stage.out.stride)
        kept, added = <real*>callers_row(job, out, row), <real*>stage.out.data + k * width
        if job.statistics.data != NULL:
            statistics = stage.statistics.data + k * stage.statistics.stride
            if earlier:
                merge_softmax(job, kept, <real*>callers_row(job, job.statistics, row), added,
                              <real*>statistics)
                continue
            copy_row(callers_row(job, job.statistics, row), statistics, 2 * job.heads)
        if not earlier:
            copy_row(<char*>kept, <char*>added, width)
        elif is_extreme(job):
            merge_extremes(job.aop, kept, added, width)
        elif job.aop == A_MEAN:
            total = earlier + edges
            blend(kept, <real>earlier / total, added, <real>edges / total, width)
        else:
            blend(kept, 1, added, 1, width)


cdef bint run_placed(const Job* job, const Task* task, char* scratch) noexcept nogil:
    cdef Stage stage
    cdef Task some = task[0]
    cdef Py_ssize_t rows, most = staged_rows(job)
    if not STORES_REALS:
        return False
    while some.first_row < task.end_row:
        rows = min(most, <Py_ssize_t>(task.end_row - some.first_row))
        some.end_row = some.first_row + rows
        if not task.is_piece:
            some.end_edge = index_at(job.matrix.indptr, some.end_row)
        set_stage(job, &stage, scratch, some.first_row, rows)
        if not inner(job).run(&stage.arguments.job, &some, scratch + stage_bytes(job, most)):
            return False
        if not task.is_piece:
            settle(job, &stage, some.first_row, rows)
        some.first_row, some.first_edge = some.end_row, some.end_edge
    return True


cdef void combine_placed(const Job* job, const Task* pieces, Py_ssize_t count) noexcept nogil:
    cdef Stage stage
    if STORES_REALS and result_width(job):
        set_stage(job, &stage, <char*>pieces.partial + inner(job).partial_bytes(job),
                  pieces.first_row, 1)
        inner(job).combine(&stage.arguments.job, pieces, count)
        settle(job, &stage, pieces.first_row, 1)
