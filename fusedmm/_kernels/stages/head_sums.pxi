# The aggregate stage with a weight for each edge and head. Heads of whole vectors, or of half a
# vector, take their weights from a table. For other widths the table is spread over the features.

cdef inline int weighting_for(const Job* job) noexcept nogil:
    if job.width % (job.heads * LANES) == 0:
        return PER_HEAD
    if 2 * job.width == job.heads * LANES and job.heads > 1:
        return PER_HALF_VECTOR
    return PER_FEATURE


cdef inline size_t weights_bytes(const Job* job, Py_ssize_t edges) noexcept nogil:
    """Return the bytes for a table, followed by its spread form."""
    return table_bytes(job, edges) + room_for(edges * job.width)


cdef inline void use_table(const Job* job, Block* block, const real* table) noexcept nogil:
    block.weights = table
    block.weight_stride = slots_for(job.heads)


cdef real* read_head_weights(const Job* job, Block* block, real* room) noexcept nogil:
    """Make the job's values the block's weights, and return what is left of `room`."""
    if (
        has_real_values(job) and job.matrix.edge_ids.data == NULL
        and job.values.head_stride == sizeof(real) and job.values.stride == job.heads * sizeof(real)
    ):
        block.weights = <const real*>job.values.data + block.first_edge * job.heads
        block.weight_stride = job.heads
        return room
    read_table(job, block, room)
    use_table(job, block, room)
    return <real*>(<char*>room + table_bytes(job, block.edges))


cdef void spread_weights(const Job* job, Block* block, real* room) noexcept nogil:
    """Turn the block's weights per head into weights per feature."""
    cdef Py_ssize_t e, times = job.width // job.heads
    if times == 1:
        return
    if block.weight_stride == job.heads:
        repeat(block.weights, block.edges * job.heads, times, room)
    else:
        for e in range(block.edges):
            repeat(block.weights + e * block.weight_stride, job.heads, times, room + e * job.width)
    block.weights = room
    block.weight_stride = job.width


cdef inline void read_feature_weights(const Job* job, Block* block, real* room) noexcept nogil:
    spread_weights(job, block, read_head_weights(job, block, room))


cdef void sum_cols_by_head(const Job* job, Block* block, real* room) noexcept nogil:
    if job.heads == 1:
        aggregate_weighted_cols(job, block)
    elif weighting_for(job) == PER_HEAD:
        each_tile(col_tile, 8, job, block, PER_HEAD, False)
    elif weighting_for(job) == PER_HALF_VECTOR:
        each_tile(col_tile, 4, job, block, PER_HALF_VECTOR, False)
    else:
        spread_weights(job, block, room)
        each_tile(col_tile, 4, job, block, PER_FEATURE, False)


cdef inline void leaky_derivative(
    const Job* job, const Block* block, Py_ssize_t e, const element* x, const element* y, Tile tile,
    vec* v,
) noexcept nogil:
    cdef int k
    for k in range(tile.vectors):
        v[k] = leaky_slope(add(read_tile(x, tile, k), read_tile(y, tile, k)), splat(block.slope))


cdef inline void slope_tile(
    const Job* job, Block* block, Tile tile, int weighting, int unused
) noexcept nogil:
    aggregate_rows(job, block, tile, leaky_derivative, weighting, False, False)


cdef void sum_slopes_by_head(const Job* job, Block* block, real* room) noexcept nogil:
    block.slope = <real>as_attention(job).slope
    if weighting_for(job) == PER_HEAD:
        each_tile(slope_tile, 4, job, block, PER_HEAD, 0)
    else:
        spread_weights(job, block, room)
        each_tile(slope_tile, 3, job, block, PER_FEATURE, 0)
