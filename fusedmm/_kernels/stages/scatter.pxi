# The product with a matrix's transpose, from the matrix as it lies: out[j] += a_ij * x[i].
#
# A task owns some of the result's rows. It reads all the edges and picks its own, so each sum is in
# edge order however the rows are shared out. With few features, picking costs as much as adding,
# so there a task may instead take a part of the edges, and have a result to itself.

cdef enum:
    PICKED_GROUP = 8  # scalar.h says why edges go in groups
    ADDED_GROUP = 4
    TARGETS_AHEAD = 16
    STREAM_AHEAD = 512  # edges
    PACKED_ELEMENTS = 16 * MOST_SCATTERED
    WATCHED_EDGES = 1 << 16

cdef struct Picked:
    real* targets[RUN_EDGES + TARGETS_AHEAD + ADDED_GROUP]
    const real* sources[RUN_EDGES]
    real weights[RUN_EDGES]
    real staged[RUN_EDGES]  # values that are not contiguous reals
    real packed[PACKED_ELEMENTS]  # rows of x, likewise


cdef inline bint is_real(Values values, Py_ssize_t stride) noexcept nogil:
    return values.type == (FLOAT32 if sizeof(real) == 4 else FLOAT64) and stride == sizeof(real)


cdef inline void add_row(
    real* target, const real* source, vec weight, int width, int vectors
) noexcept nogil:
    """Add a weighted row to the target.

    The last vector may overlap the one before it, so it is read first and written last.
    """
    cdef int k, last = width - LANES
    if vectors == 0:
        store_first(target, fma(weight, load_first(source, width), load_first(target, width)),
                    width)
        return
    cdef vec end = fma(weight, load(source + last), load(target + last))
    for k in range(vectors - 1):
        store(target + k * LANES, fma(weight, load(source + k * LANES), load(target + k * LANES)))
    store(target + last, end)


cdef inline void add_picked_as(
    const Picked* run, Py_ssize_t count, int width, int vectors
) noexcept nogil:
    cdef real* targets[ADDED_GROUP]
    cdef const char* later
    cdef Py_ssize_t k, e = 0
    cdef int line
    while e < count:
        for k in range(ADDED_GROUP):
            targets[k] = <real*>word_in_register(<Py_ssize_t>run.targets[e + k])
            later = <const char*>run.targets[e + k + TARGETS_AHEAD]
            for line in range((vectors * VECTOR_BYTES + CACHE_LINE - 1) // CACHE_LINE):
                prefetch(later + line * CACHE_LINE)
            prefetch(later + width * sizeof(real) - 1)
        for k in range(ADDED_GROUP):
            if likely(e + k < count):
                add_row(targets[k], run.sources[e + k], splat(run.weights[e + k]), width, vectors)
        e += ADDED_GROUP


cdef void add_picked(Picked* run, Py_ssize_t count, int width) noexcept nogil:
    cdef Py_ssize_t e
    for e in range(TARGETS_AHEAD + ADDED_GROUP):
        run.targets[count + e] = run.staged
    if width < LANES:
        add_picked_as(run, count, width, 0)
    elif LANES < width <= 2 * LANES:
        add_picked_as(run, count, width, 2)
    else:
        add_picked_as(run, count, width, <int>vectors_in(width))


cdef inline Py_ssize_t pick(
    const Scatter* task, Picked* run, Py_ssize_t count, Indices indices, const real* weights,
    int size, const real* source, uint64_t* highest,
) noexcept nogil:
    """List those of so many edges that the task owns, and return the new count."""
    cdef uint64_t columns[PICKED_GROUP]
    cdef real values[PICKED_GROUP]
    cdef uint64_t first = task.first_column, owned = task.end_column - first
    cdef uintptr_t out = <uintptr_t>task.out.data, stride = task.out.stride
    cdef int k
    for k in range(size):
        columns[k], values[k] = word_in_register(index_at(indices, k)), weights[k]
    for k in range(size):
        run.targets[count] = <real*>(out + columns[k] * stride)
        run.sources[count], run.weights[count] = source, values[k]
        count, highest[0] = count + (columns[k] - first < owned), max(highest[0], columns[k])
    return count


cdef inline bint scatter_rows(const Scatter* task, Picked* run, bint is_wide) noexcept nogil:
    cdef Scatter own = task[0]
    cdef const char* indices = <const char*>own.matrix.indices.data
    cdef uint64_t highest = 0
    cdef int64_t row, end, edge = 0, watched = 0
    cdef Py_ssize_t e, length, before, count = 0, packed = 0, size = 8 if is_wide else 4
    cdef const char* x_row
    cdef const real* source
    cdef const real* weights
    cdef bint packs = not is_real(own.x, own.x.head_stride)
    for row in range(own.matrix.rows):
        end, x_row = index_at(own.matrix.indptr, row + 1), own.x.data + row * own.x.stride
        if not edge <= end <= own.matrix.edges:
            return False
        while edge < end:
            if count > RUN_EDGES // 2 or packed + own.width > PACKED_ELEMENTS:
                add_picked(run, count, <int>own.width)
                count = packed = 0
            source = <const real*>(<const char*>&run.packed[packed] if packs else x_row)
            before, length = count, min(end - edge, <int64_t>RUN_EDGES - count)
            weights = <const real*>own.values.data + edge
            if not likely(is_real(own.values, own.values.stride)):
                weights = run.staged
                convert(own.values.type, own.values.data, own.values.stride, NULL, edge, length, 1,
                        run.staged)
            e = 0
            while e + PICKED_GROUP <= length:
                prefetch(indices + (edge + e + STREAM_AHEAD) * size)
                prefetch(weights + e + STREAM_AHEAD)
                count = pick(&own, run, count, Indices(indices + (edge + e) * size, is_wide),
                             weights + e, PICKED_GROUP, source, &highest)
                e += PICKED_GROUP
            for e in range(e, length):
                count = pick(&own, run, count, Indices(indices + (edge + e) * size, is_wide),
                             weights + e, 1, source, &highest)
            if packs and count > before:
                convert(own.x.type, x_row, own.x.head_stride, NULL, 0, own.width, 1, <real*>source)
                packed += own.width
            edge += length
            if edge >= watched:
                watched = edge + WATCHED_EDGES
                if not own.keep_going():
                    return False
    add_picked(run, count, <int>own.width)
    return highest < <uint64_t>own.matrix.columns


cdef inline bint add_edges(
    const Scatter* task, Indices indices, int64_t first, int size, const real* x, int vectors
) noexcept nogil:
    """Scatter one row of x along some of its edges. `vectors` is -1 for a single feature."""
    cdef const real* values = <const real*>task.values.data + first
    cdef uint64_t column[ADDED_GROUP]
    cdef int64_t ahead = min(first + TARGETS_AHEAD, task.matrix.edges - size)
    cdef char* later
    cdef int k
    for k in range(size):
        column[k] = word_in_register(index_at(indices, first + k))
        if not likely(column[k] < <uint64_t>task.matrix.columns):
            return False
        if vectors >= 0:
            later = task.out.data + <uint64_t>index_at(indices, ahead + k) * task.out.stride
            prefetch(later)
            prefetch(later + task.out.stride - 1)
    for k in range(size):
        if vectors < 0:
            (<real*>task.out.data)[column[k]] += values[k] * x[0]
        else:
            add_row(<real*>(task.out.data + column[k] * task.out.stride), x, splat(values[k]),
                    <int>task.width, vectors)
    return True


cdef inline bint scatter_part(const Scatter* task, bint is_wide, int vectors) noexcept nogil:
    """Scatter a task's rows into its part of the sum. The values are contiguous reals."""
    cdef Scatter own = task[0]
    cdef Indices indices = Indices(own.matrix.indices.data, is_wide)
    cdef int64_t row, end, watched = 0, edge = index_at(own.matrix.indptr, own.first_row)
    cdef real x[MOST_SCATTERED]
    cdef real only
    cdef const real* source = &only if vectors < 0 else &x[0]
    for row in range(own.first_row, own.end_row):
        end = index_at(own.matrix.indptr, row + 1)
        if not 0 <= edge <= end <= own.matrix.edges:
            return False
        if vectors < 0:
            only = value_at(own.x.data + row * own.x.stride, own.x.type)
        elif is_real(own.x, own.x.head_stride):
            source = <const real*>(own.x.data + row * own.x.stride)
        elif edge < end:
            convert(own.x.type, own.x.data + row * own.x.stride, own.x.head_stride, NULL, 0,
                    own.width, 1, x)
        while edge + ADDED_GROUP <= end:
            prefetch(<const char*>indices.data + (edge + STREAM_AHEAD) * (8 if is_wide else 4))
            prefetch(<const real*>own.values.data + edge + STREAM_AHEAD)
            if not add_edges(&own, indices, edge, ADDED_GROUP, source, vectors):
                return False
            edge += ADDED_GROUP
        while edge < end:
            if not add_edges(&own, indices, edge, 1, source, vectors):
                return False
            edge += 1
        if edge >= watched:
            watched = edge + 16 * WATCHED_EDGES
            if not own.keep_going():
                return False
    return True


cdef inline bint scatter_as(const Scatter* task, Picked* run, bint is_wide) noexcept nogil:
    if not task.is_part:
        return scatter_rows(task, run, is_wide)
    if task.width == 1:
        return scatter_part(task, is_wide, -1)
    if task.width < LANES:
        return scatter_part(task, is_wide, 0)
    return scatter_part(task, is_wide, max(<int>vectors_in(task.width), 1))


cdef bint run_scatter(const Scatter* task) noexcept nogil:
    cdef Picked run
    cdef int64_t column, owned = task.end_column - task.first_column
    cdef char* out = task.out.data + task.first_column * task.out.stride
    cdef Py_ssize_t size = task.width * sizeof(real)
    if not STORES_REALS:
        return False
    if size == task.out.stride:
        size, owned = size * owned, 1
    for column in range(owned):
        memset(out + column * task.out.stride, 0, size)
    if task.matrix.indices.wide:
        return scatter_as(task, &run, True)
    return scatter_as(task, &run, False)
