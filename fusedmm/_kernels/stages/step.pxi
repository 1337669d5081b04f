# Embedding's second kernel. out holds each vertex's attraction, and y the batch's negatives.
# It adds the repulsion and moves x. The stages of the attraction name the model.

cdef enum:
    STEP_PAIRS = 64
    CLIP = 5  # of each component of a student_t repulsion

cdef enum Repulsion:
    BY_DIFFERENCE, BY_CLIPPED_DIFFERENCE, BY_COL


cdef size_t step_bytes(const Job* job) noexcept nogil:
    return sizeof(Block)


cdef inline vec repulsion_of(int sop, vec s) noexcept nogil:
    """Return the factor of the difference or, for the sigmoid model, of the negative."""
    if sop == S_ONE_MINUS_SIGMOID:
        return neg(sigmoid_of_minus(neg(s)))
    if sop == S_STUDENT_T:
        s = mul(mul(s, add(s, splat(1))), splat(0.5))
    return minimum(reciprocal_or_zero(s), splat(1e25))  # infinity times 0 would be NaN


cdef struct Vertex:
    real* place
    real* force
    const real* factors
    const char** negatives
    Py_ssize_t count
    real attraction_scale
    real step  # 0 leaves the sum in `force`


cdef inline void repel_tile(
    int repulsion, const Vertex* vertex, Py_ssize_t start, Tile tile
) noexcept nogil:
    cdef vec own[4]
    cdef vec total[4]
    cdef vec factor, other
    cdef const real* negative
    cdef Py_ssize_t j
    cdef int k
    for k in range(tile.vectors):
        own[k] = load_tile(vertex.place + start, tile, k)
        total[k] = load_tile(vertex.force + start, tile, k)
        if repulsion == BY_COL:
            total[k] = mul(total[k], splat(vertex.attraction_scale))
    for j in range(vertex.count):
        factor, negative = splat(vertex.factors[j]), <const real*>vertex.negatives[j] + start
        for k in range(tile.vectors):
            other = load_tile(negative, tile, k)
            if repulsion == BY_CLIPPED_DIFFERENCE:
                other = mul(factor, sub(own[k], other))
                total[k] = add(total[k], clamp(other, -CLIP, CLIP))
            else:
                other = other if repulsion == BY_COL else sub(own[k], other)
                total[k] = fma(factor, other, total[k])
    for k in range(tile.vectors):
        if vertex.step:
            store_tile(vertex.place + start, tile, k, fma(splat(vertex.step), total[k], own[k]))
        else:
            store_tile(vertex.force + start, tile, k, total[k])


cdef inline void repel(int repulsion, Vertex vertex, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t start = 0
    while start + 4 * LANES <= width:
        repel_tile(repulsion, &vertex, start, Tile(0, 4 * LANES, 4, False))
        start += 4 * LANES
    while start + LANES <= width:
        repel_tile(repulsion, &vertex, start, whole_vector(0))
        start += LANES
    if start < width:
        repel_tile(repulsion, &vertex, start, Tile(0, width - start, 1, True))


cdef inline bint may_clip(const Vertex* vertex) noexcept nogil:
    """Tell whether to clip. With factors under 10, the whole repulsion is shorter than 5."""
    cdef real highest = 0
    cdef Py_ssize_t j
    for j in range(vertex.count):
        highest = max(highest, vertex.factors[j])
    return highest >= 10


cdef inline void step_along_force(const Job* job, Vertex vertex) noexcept nogil:
    cdef const StepJob* step = as_step(job)
    cdef Py_ssize_t k, width = job.width
    cdef vec force, squares = splat(0)
    cdef Tile tile
    for k in range(vectors_in(width)):
        force = load_tile(vertex.force + k * LANES, vector_at(k * LANES, width), 0)
        squares = fma(force, force, squares)
    cdef vec length = sqrt(across_edges(squares, 1, False))
    cdef vec factor = mul(reciprocal_or_zero(length), splat(<real>step.learning_rate))
    for k in range(vectors_in(width)):
        tile = vector_at(k * LANES, width)
        # A force too strong to measure moves nothing.
        force = keep(positive(factor), mul(load_tile(vertex.force + tile.start, tile, 0), factor))
        store_tile(vertex.place + tile.start, tile, 0,
                   add(load_tile(vertex.place + tile.start, tile, 0), force))


cdef inline void score_pairs(
    const Job* job, Block* block, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Find the repulsion's factor between each of the block's rows and each of those negatives."""
    cdef Py_ssize_t row, j, k
    cdef vec* scores = <vec*>block.scores
    for row in range(block.rows):
        block.stops[row] = <int>((row + 1) * count)
        for j in range(count):
            block.window[row * count + j] = job.y.data + (first + j) * job.y.stride
    block.edges = block.rows * count
    reduce_block(job, block, block.scores)
    for k in range(vectors_in(block.edges)):
        scores[k] = repulsion_of(job.sop, scores[k])


cdef inline void repel_rows(
    const Job* job, const Block* block, Py_ssize_t count, bint is_first, bint is_last
) noexcept nogil:
    cdef const StepJob* step = as_step(job)
    cdef int64_t row, degree
    cdef Vertex vertex
    vertex.negatives, vertex.count = <const char**>block.window, count
    vertex.step = <real>step.learning_rate if is_last and not step.has_set_steps else 0
    for row in range(block.first_row, block.first_row + block.rows):
        vertex.place = <real*>(job.x.data + row * job.x.stride)
        vertex.force = <real*>(job.out.data + row * job.out.stride)
        vertex.factors = block.scores + (row - block.first_row) * count
        if job.vop == V_MUL:
            degree = index_at(job.matrix.indptr, row + 1) - index_at(job.matrix.indptr, row)
            vertex.attraction_scale = 1 / <real>(degree + 1) if is_first else 1
            repel(BY_COL, vertex, job.width)
        elif job.sop == S_STUDENT_T and may_clip(&vertex):
            repel(BY_CLIPPED_DIFFERENCE, vertex, job.width)
        else:
            repel(BY_DIFFERENCE, vertex, job.width)
        if step.has_set_steps and is_last:
            step_along_force(job, vertex)


cdef bint run_step(const Job* job, const Task* task, char* scratch) noexcept nogil:
    if sizeof(element) != sizeof(float):  # embeddings are float32; this drops the code elsewhere
        return False
    cdef const StepJob* step = as_step(job)
    cdef Block* block = <Block*>scratch
    cdef Py_ssize_t first, count
    cdef Py_ssize_t most_rows = max(STEP_PAIRS // max(step.negatives, 1), 1)
    start_walk(job, task, block)
    block.y_rows = block.window
    while block.first_row < task.end_row:
        block.rows = min(<int64_t>most_rows, task.end_row - block.first_row)
        first = 0
        while True:
            count = min(step.negatives - first, <Py_ssize_t>STEP_PAIRS)
            score_pairs(job, block, first, count)
            repel_rows(job, block, count, first == 0, first + count == step.negatives)
            first += count
            if first == step.negatives:
                break
        block.first_row += block.rows
    return True
