# A run of entries, and the steps that make it ready to be added.

cdef enum:
    RUN_ENTRIES = 512
    RUN_ROOM = RUN_ENTRIES + 32  # readers write whole vectors, and the sums look ahead
    WATCHED_BYTES = 1 << 26  # between looks at Ctrl-C

cdef struct Run:
    # The indices are checked copies, so another thread's writes cannot lead outside an array.
    uint32_t targets[RUN_ROOM]
    uint32_t sources[RUN_ROOM]
    double copied[2 * RUN_ROOM]  # values that do not lie in a row in the matrix
    double widened[2 * RUN_ROOM]
    double converted[RUN_ROOM]
    const char* weights
    Py_ssize_t count
    uint32_t lowest, highest  # no target is outside these
    int64_t unwatched  # work since the last look at Ctrl-C

ctypedef fused value:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float

ctypedef fused weight:
    uint8_t
    uint16_t
    uint32_t
    int64_t
    float
    double


cdef inline bint is_integer(Number number) noexcept nogil:
    return number >= TRUTH


cdef inline bint is_complex(Number number) noexcept nogil:
    return number == SINGLE_COMPLEX or number == DOUBLE_COMPLEX


ctypedef void (*Loop)(Number number, void* context) noexcept nogil


cdef inline void each_number(Loop loop, Number number, void* context) noexcept nogil:
    """Run a copy of the loop in which the kind of number is a constant."""
    if number == SINGLE:
        loop(SINGLE, context)
    elif number == DOUBLE:
        loop(DOUBLE, context)
    elif number == SINGLE_COMPLEX:
        loop(SINGLE_COMPLEX, context)
    elif number == DOUBLE_COMPLEX:
        loop(DOUBLE_COMPLEX, context)
    elif number == TRUTH:
        loop(TRUTH, context)
    elif number == BITS8:
        loop(BITS8, context)
    elif number == BITS16:
        loop(BITS16, context)
    elif number == BITS32:
        loop(BITS32, context)
    else:
        loop(BITS64, context)


cdef inline bint is_uninterrupted(const ProductTask* task, Run* run) noexcept nogil:
    """Count the run's work, and look at Ctrl-C once there has been enough."""
    run.unwatched += run.count * (task.row_bytes + CACHE_LINE)
    if run.unwatched < WATCHED_BYTES:
        return True
    run.unwatched = 0
    return task.keep_going()


cdef inline bint needs_conversion(const ProductTask* task) noexcept nogil:
    cdef bint is_floating = task.matrix.value_type == FLOAT32 or task.matrix.value_type == FLOAT64
    cdef Number number = task.number
    return task.matrix.value_bytes != bytes_of(number) or is_floating == is_integer(number)


cdef inline void cast(const value* source, weight* target, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(count):
        target[k] = <weight>source[k]


cdef inline void cast_from(
    ValueType type, const char* source, weight* target, Py_ssize_t count
) noexcept nogil:
    if type == FLOAT32:
        cast(<const float*>source, target, count)
    elif type == INT8:
        cast(<const int8_t*>source, target, count)
    elif type == INT16:
        cast(<const int16_t*>source, target, count)
    elif type == INT32:
        cast(<const int32_t*>source, target, count)
    elif type == INT64:
        cast(<const int64_t*>source, target, count)
    elif type == UINT16:
        cast(<const uint16_t*>source, target, count)
    elif type == UINT32:
        cast(<const uint32_t*>source, target, count)
    elif type == UINT64:
        cast(<const uint64_t*>source, target, count)
    else:
        cast(<const uint8_t*>source, target, count)


cdef const char* as_numbers(
    const ProductTask* task, Run* run, const char* values, Py_ssize_t count
) noexcept nogil:
    """Return these values as the task's kind of number, to which their dtype promotes."""
    cdef ValueType type = task.matrix.value_type
    cdef Number number = task.number
    cdef int64_t* integers = <int64_t*>run.widened
    if not needs_conversion(task):
        return values
    if number == DOUBLE or number == DOUBLE_COMPLEX:
        cast_from(type, values, &run.widened[0], count * bytes_of(number) // 8)
        return <const char*>run.widened
    cast_from(type, values, integers, count)
    if number == BITS64:
        return <const char*>integers
    if number == SINGLE:
        cast(integers, <float*>run.converted, count)
    elif number == BITS32:
        cast(integers, <uint32_t*>run.converted, count)
    else:
        cast(integers, <uint16_t*>run.converted, count)
    return <const char*>run.converted


cdef inline Py_ssize_t pick_as(Run* run, uint32_t first, uint32_t owned, int size) noexcept nogil:
    cdef const char* weights = run.weights
    cdef Py_ssize_t e, kept = 0
    cdef uint32_t target
    for e in range(run.count):
        target = run.targets[e]
        run.targets[kept], run.sources[kept] = target, run.sources[e]
        memcpy(<char*>run.copied + kept * size, weights + e * size, size)
        kept += target - first < owned
    return kept


cdef void pick_own_rows(const ProductTask* task, Run* run) noexcept nogil:
    """Drop the entries whose rows belong to other tasks."""
    cdef uint32_t first = task.first_row, owned = task.end_row - task.first_row
    cdef Py_ssize_t size = task.matrix.value_bytes
    if size == 4:
        run.count = pick_as(run, first, owned, 4)
    elif size == 8:
        run.count = pick_as(run, first, owned, 8)
    elif size == 16:
        run.count = pick_as(run, first, owned, 16)
    elif size == 2:
        run.count = pick_as(run, first, owned, 2)
    else:
        run.count = pick_as(run, first, owned, 1)
    run.weights = <const char*>run.copied


cdef void clear_rows(const ProductTask* task, int64_t first, int64_t end) noexcept nogil:
    cdef int64_t row, rows = end - first
    cdef Py_ssize_t size = task.row_bytes
    if task.out.stride == size and rows > 0:
        size, rows = size * rows, 1
    for row in range(first, first + rows):
        memset(task.out.data + row * task.out.stride, 0, size)


cdef void reach(ProductTask* task, int64_t first, int64_t end) noexcept nogil:
    """Extend the cleared rows to these. So a banded matrix's are cleared just before their use."""
    if task.first_reached == task.end_reached:
        task.first_reached = task.end_reached = first
    clear_rows(task, first, task.first_reached)
    clear_rows(task, task.end_reached, end)
    task.first_reached = min(first, task.first_reached)
    task.end_reached = max(end, task.end_reached)
