# Sums for rows that share their columns, as those of one node of a mesh do. Each neighbour's row is
# loaded once for the whole panel. The indices are int32, and the values reals in their order.

cdef enum:
    MAX_PANEL_ROWS = 6
    PANEL_TILE = 4
    PANEL_EDGES_AHEAD = 512
    PANEL_ROWS_AHEAD = 8

cdef struct Panel:
    const uint32_t* columns
    const real* weights  # row by row
    char* out
    Py_ssize_t edges  # of one row
    bint is_sound


cdef inline int most_panel_rows() noexcept nogil:
    """Return the most rows whose sums stay in registers."""
    return MAX_PANEL_ROWS if VECTOR_BYTES == 64 else 3


cdef inline void sum_panel_tile(
    const Job* job, Block* block, Tile tile, int rows, int unused
) noexcept nogil:
    cdef Panel* panel = <Panel*>block
    cdef const char* y = job.y.data + tile.start * sizeof(element)
    cdef const uint32_t* columns = panel.columns
    cdef const real* weights[MAX_PANEL_ROWS]
    cdef Py_ssize_t e, stride = job.y.stride
    cdef uint64_t column, column_count = job.matrix.columns
    cdef const element* neighbour
    cdef char* out
    cdef vec total[MAX_PANEL_ROWS * PANEL_TILE]
    cdef vec weight[MAX_PANEL_ROWS]
    cdef vec message
    cdef int row, k
    for k in range(rows * tile.vectors):
        total[k] = splat(0)
    for row in range(rows):
        weights[row] = <const real*>opaque(panel.weights + row * panel.edges)
    for e in range(panel.edges):
        column = columns[e]
        if not likely(column < column_count):
            panel.is_sound = False
            return
        neighbour = <const element*>opaque(y + <Py_ssize_t>column * stride)
        for row in range(rows):
            weight[row] = splat(weights[row][e])
        for k in range(tile.vectors):
            message = in_register(read_tile(neighbour, tile, k))
            for row in range(rows):
                total[row * tile.vectors + k] = fma(
                    weight[row], message, total[row * tile.vectors + k]
                )
    for row in range(rows):
        out = <char*>opaque(panel.out + row * job.out.stride + tile.start * sizeof(real))
        for k in range(tile.vectors):
            write_tile(<out_element*>out, tile, k, total[row * tile.vectors + k])


cdef inline void sum_panel_if(int rows, int height, const Job* job, Panel* panel) noexcept nogil:
    if rows > most_panel_rows() or rows != height:
        return
    # A single row needs a wider tile to keep the multipliers busy.
    each_tile(sum_panel_tile, PANEL_TILE * (2 if rows == 1 else 1), job, <Block*>panel, rows, 0)


cdef void sum_panel(const Job* job, Panel* panel, int rows) noexcept nogil:
    sum_panel_if(1, rows, job, panel)
    sum_panel_if(2, rows, job, panel)
    sum_panel_if(3, rows, job, panel)
    sum_panel_if(4, rows, job, panel)
    sum_panel_if(5, rows, job, panel)
    sum_panel_if(6, rows, job, panel)


cdef inline int repeats_of(
    const Job* job, const Task* task, int64_t row, int64_t first, int64_t edges
) noexcept nogil:
    """Count the rows from this one on that have its columns, as far as a panel holds them."""
    cdef const int32_t* indptr = <const int32_t*>job.matrix.indptr.data
    cdef const uint32_t* columns = <const uint32_t*>job.matrix.indices.data + first
    cdef int rows = 1
    while (
        rows < min(<int64_t>most_panel_rows(), task.end_row - row)
        and indptr[row + rows + 1] == first + (rows + 1) * edges <= task.end_edge
        and (job.part.repeats[row + rows] != 0 if job.part.repeats != NULL
             else memcmp(columns, columns + rows * edges, 4 * edges) == 0)
    ):
        rows += 1
    return rows


cdef inline void prefetch_newest(
    const Job* job, const Task* task, int64_t row, int rows
) noexcept nogil:
    """Prefetch a row's last neighbours, which in a mesh no earlier row has brought into cache."""
    cdef int64_t e, end = (<const int32_t*>job.matrix.indptr.data)[min(row + 1, task.end_row)]
    cdef const int32_t* columns = <const int32_t*>job.matrix.indices.data
    for e in range(max(end - rows, task.first_edge), min(end, task.end_edge)):
        prefetch_row(job.y.data + columns[e] * job.y.stride, job.width * sizeof(real))


cdef bint sum_panels(const Job* job, const Task* task) noexcept nogil:
    cdef const int32_t* indptr = <const int32_t*>job.matrix.indptr.data
    cdef int64_t row = task.first_row, first = task.first_edge
    cdef Panel panel
    cdef int rows
    cdef Py_ssize_t size = job.width * sizeof(real)
    panel.is_sound = STORES_REALS
    while STORES_REALS and row < task.end_row and panel.is_sound:
        panel.edges = indptr[row + 1] - first
        if not 0 <= panel.edges <= task.end_edge - first:
            return False
        rows = repeats_of(job, task, row, first, panel.edges)
        panel.columns = <const uint32_t*>job.matrix.indices.data + first
        panel.weights = <const real*>job.values.data + first
        panel.out = job.out.data + row * job.out.stride
        prefetch_row(<const char*>(panel.weights + PANEL_EDGES_AHEAD),
                     rows * panel.edges * sizeof(real))
        prefetch_row(<const char*>(panel.columns + PANEL_EDGES_AHEAD), rows * panel.edges * 4)
        prefetch_row(panel.out + PANEL_ROWS_AHEAD * job.out.stride, rows * size)
        prefetch_newest(job, task, row + PANEL_ROWS_AHEAD, rows)
        sum_panel(job, &panel, rows)
        row, first = row + rows, first + rows * panel.edges
    return panel.is_sound


cdef inline bint suits_panels(const Job* job) noexcept nogil:
    return (
        STORES_REALS and sums_cols(job) and job.aop == A_SUM and job.heads == 1
        and job.values.data != NULL and has_real_values(job) and job.values.stride == sizeof(real)
        and job.matrix.edge_ids.data == NULL and index_bytes(&job.matrix) == 4
        and not job.matrix.indptr.wide and job.matrix.columns <= INT32_MAX
    )
