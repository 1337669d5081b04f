# Runs the stages that are generated for an edge function, inside generated.pxi's kernel.

cdef enum:
    # Each task keeps sums of its own for a shared operand's gradient, so large ones get few tasks.
    TOTALS_BYTES = 2 * 1024 * 1024
    MOST_TOTALS_BYTES = 256 * 1024 * 1024
    FEWEST_TASKS = 16


cdef int64_t generated_task_cost(const Job* job, const fm_stages* stages) noexcept:
    cdef int64_t size = stages.total_bytes, cost = task_cost(&job.matrix, stages.work)
    if size == 0:
        return cost
    cdef int64_t tasks = max(TOTALS_BYTES // size, <int64_t>FEWEST_TASKS)
    tasks = max(min(tasks, MOST_TOTALS_BYTES // size), <int64_t>1)
    return max(cost, total_cost(&job.matrix) // tasks + 1)


cdef list place_operands(
    Job* job, const fm_stages* stages, fm_rows* operands, list arrays, Team team
):
    """Decide on prefetching and aligned copies. Return the copies' owners."""
    cdef Py_ssize_t k, row_bytes, gathered_bytes = 0, gathered = 0
    cdef fm_table table
    cdef cnp.ndarray array
    cdef list owners = []
    for k, array in enumerate(arrays):
        operands[k] = fm_rows(cnp.PyArray_BYTES(array), array.strides[0])
    for k in range(stages.table_count):
        table = stages.tables[k]
        array = arrays[table.operand]
        row_bytes = row_width(array) * cnp.PyArray_ITEMSIZE(array)
        if table.kind == FM_EDGE_TABLE and row_bytes >= CACHE_LINE:
            job.prefetches |= job.matrix.edges > CACHED_BYTES // row_bytes
        elif table.kind == FM_COLUMN_TABLE:
            job.y = rows_of(array)
            gathered, gathered_bytes = gathered + 1, gathered_bytes + row_bytes
            decide_prefetching(job, gathered_bytes)
            if pays_to_align(job, row_bytes):
                owners.append(aligned_copy(&job.y, job.matrix.columns, row_bytes, team))
                operands[table.operand] = fm_rows(job.y.data, job.y.stride)
    if gathered != 1:
        job.y = Rows(NULL, 1)
    return owners


def run_generated(
    kernel, structure, uintptr_t stages, list arrays, cnp.ndarray saved, thread_limit, inner=None
):
    """Return each task's totals as a row of bytes, or None if an index is out of range.

    `stages` is the address of an fm_stages. `arrays` are its operands, all with contiguous rows.
    `saved` receives the winners or the softmax statistics, if given. `inner` is as for `run`.
    """
    cdef const fm_stages* code = <const fm_stages*>stages
    cdef GeneratedJob generated
    cdef Job* job = &generated.job
    cdef fm_rows* operands
    memset(&generated, 0, sizeof(generated))
    job.matrix = matrix_of(structure)
    job.width = job.carry_width = max(code.carry_width, 1)
    job.heads, job.aop, job.out_is_real = max(code.heads, 1), <AOp>code.aop, code.out_is_real
    generated.stages, generated.keep_going = code, keep_going
    if code.finds_winners:
        generated.winners = rows_of(saved)
    else:
        job.statistics = rows_of(saved)
    if inner is not None:
        set_part(job, inner, structure)

    cdef int64_t cost = generated_task_cost(job, code)
    cdef Team team = team_for_job(job, cost, thread_limit)
    totals = np.empty((most_tasks(total_cost(&job.matrix), cost), code.total_bytes), np.uint8)
    generated.totals = cnp.PyArray_BYTES(totals)
    owner = aligned_bytes(len(arrays) * sizeof(fm_rows), <char**>&operands)  # no-cython-lint
    generated.operands, generated.operand_count = operands, len(arrays)
    owners = place_operands(job, code, operands, arrays, team)  # no-cython-lint
    cdef Py_ssize_t tasks = run_job(kernel, job, cost, team, None)
    return totals[:tasks] if tasks else None
