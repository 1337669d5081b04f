# Sums for rows that share their columns, as those of one node of a mesh do. Each neighbour's row is
# loaded once for the whole panel. The structure is a plan's, and the values are reals in its order.

cdef enum:
    MAX_PANEL_ROWS = 6
    PANEL_TILE = 4

cdef struct Panel:
    const int32_t* columns
    const real* weights  # row by row
    char* out
    Py_ssize_t edges  # of one row


cdef inline int most_panel_rows() noexcept nogil:
    """As many as leave their sums in registers."""
    return MAX_PANEL_ROWS if VECTOR_BYTES == 64 else 3


cdef inline void sum_panel_tile(
    const Job* job, Block* block, Tile tile, int rows, int unused
) noexcept nogil:
    cdef const Panel* panel = <const Panel*>block
    cdef const char* y = job.y.data + tile.start * sizeof(element)
    cdef const real* weights = panel.weights
    cdef Py_ssize_t e, edges = panel.edges, stride = job.y.stride
    cdef const element* neighbour
    cdef vec total[MAX_PANEL_ROWS * PANEL_TILE]
    cdef vec v[2 * PANEL_TILE]
    cdef vec weight
    cdef int row, k
    for k in range(rows * tile.vectors):
        total[k] = splat(0)
    for e in range(edges):
        neighbour = <const element*>opaque(y + panel.columns[e] * stride)
        for k in range(tile.vectors):
            v[k] = read_tile(neighbour, tile, k)
        for row in range(rows):
            weight = splat(weights[row * edges + e])
            for k in range(tile.vectors):
                total[row * tile.vectors + k] = fma(weight, v[k], total[row * tile.vectors + k])
    for row in range(rows):
        for k in range(tile.vectors):
            write_tile(<element*>(panel.out + row * job.out.stride) + tile.start, tile, k,
                       total[row * tile.vectors + k])


cdef inline bint sum_panel_if(int rows, int height, const Job* job, Panel* panel) noexcept nogil:
    if rows > most_panel_rows() or rows != height:
        return False
    # A single row needs a wider tile to keep the multipliers busy.
    each_tile(sum_panel_tile, PANEL_TILE * (2 if rows == 1 else 1), job, <Block*>panel, rows, 0)
    return True


cdef bint run_panels(const Job* job, const Task* task, char* scratch) noexcept nogil:
    cdef const int32_t* indptr = <const int32_t*>job.matrix.indptr.data
    cdef int64_t row = task.first_row, end
    cdef Panel panel
    cdef int rows
    if task.is_piece or not STORES_REALS:
        return run_rows(job, task, scratch)
    while row < task.end_row:
        end = row + 1
        while end < task.end_row and job.part.repeats[end] and end - row < most_panel_rows():
            end += 1
        rows = <int>(end - row)
        panel.columns = <const int32_t*>job.matrix.indices.data + indptr[row]
        panel.weights = <const real*>job.values.data + indptr[row]
        panel.out, panel.edges = job.out.data + row * job.out.stride, indptr[row + 1] - indptr[row]
        (sum_panel_if(1, rows, job, &panel) or sum_panel_if(2, rows, job, &panel)
         or sum_panel_if(3, rows, job, &panel) or sum_panel_if(4, rows, job, &panel)
         or sum_panel_if(5, rows, job, &panel) or sum_panel_if(6, rows, job, &panel))
        row = end
    return True
