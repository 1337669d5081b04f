# Cuts the product with a matrix's transpose into tasks: see stages/scatter.pxi.

cdef enum:
    SCATTERED_PER_THREAD = 1 << 18  # edges times features
    OWNERS_SAMPLES = 512

cdef struct ScatterRun:
    ScatterKernel kernel
    const Scatter* tasks


cdef bint scatter_task(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const ScatterRun* run = <const ScatterRun*>context
    return run.kernel(run.tasks + item)


cdef list column_cuts(const Matrix* matrix, Py_ssize_t parts):
    """Cut the columns into parts of about equal edges plus columns.

    It samples a matrix that is not checked.
    """
    if parts == 1:
        return [0, matrix.columns]
    cdef cnp.ndarray sample = np.empty(OWNERS_SAMPLES, np.int64)
    cdef int64_t* columns = <int64_t*>cnp.PyArray_DATA(sample)
    cdef int64_t k, at
    for k in range(OWNERS_SAMPLES):
        at = spread(k, matrix.edges + ROW_COST * matrix.columns)
        at = column_at(matrix, at) if at < matrix.edges else (at - matrix.edges) // ROW_COST
        columns[k] = min(max(at, <int64_t>0), matrix.columns)
    sample.sort()
    return [0, *[columns[k * OWNERS_SAMPLES // parts] for k in range(1, parts)], matrix.columns]


def scatter(
    kernel, structure, cnp.ndarray values, cnp.ndarray x, cnp.ndarray out, thread_limit
):
    """Set `out` to the transpose times `x`, and return False if the structure is broken.

    A 3-D `out` gets the parts of the sum. The values must then be contiguous, and of its dtype.
    """
    cdef Scatter whole
    whole.matrix, whole.values, whole.x = matrix_of(structure), values_of(values), values_of(x)
    whole.out, whole.width, whole.is_part = rows_of(out), row_width(x), out.ndim == 3
    whole.first_column, whole.end_column, whole.keep_going = 0, whole.matrix.columns, keep_going
    cdef const Matrix* matrix = &whole.matrix
    cdef Py_ssize_t k, size = cnp.PyArray_ITEMSIZE(out), parts = out.shape[0]
    cdef Py_ssize_t tiles = (whole.width + MOST_SCATTERED - 1) // MOST_SCATTERED
    cdef Py_ssize_t tile = ((whole.width + tiles - 1) // tiles + 15) // 16 * 16
    cdef int64_t row = 0, work = (matrix.edges + matrix.columns) * (whole.width + 8)
    cdef Team team = team_for(parts if whole.is_part else work // SCATTERED_PER_THREAD,
                              thread_limit)
    if not whole.is_part:
        tiles = (whole.width + tile - 1) // tile
        parts = 1 if tiles >= 4 * team.threads else team.threads // math.gcd(team.threads, tiles)
        cuts = column_cuts(matrix, parts)
    cdef Scatter* tasks
    owner = aligned_bytes(tiles * parts * sizeof(Scatter), <char**>&tasks)  # no-cython-lint
    for k in range(tiles * parts):
        tasks[k] = whole
        if whole.is_part:
            tasks[k].first_row = row
            tasks[k].out = Rows(whole.out.data + k * whole.out.stride, whole.width * size)
            if row < matrix.rows:
                row = last_row_within(matrix, row, index_at(matrix.indptr, row),
                                      total_cost(matrix) // parts)
            tasks[k].end_row = matrix.rows if k == parts - 1 else row
        else:
            tasks[k].first_column, tasks[k].end_column = cuts[k % parts], cuts[k % parts + 1]
            tasks[k].width = min(tile, whole.width - k // parts * tile)
            tasks[k].x.data += k // parts * tile * whole.x.head_stride
            tasks[k].out.data += k // parts * tile * size
    cdef ScatterRun run = ScatterRun(
        <ScatterKernel>PyCapsule_GetPointer(kernel, "fusedmm.ScatterKernel"), tasks
    )
    return run_team(scatter_task, &run, tiles * parts, team)
