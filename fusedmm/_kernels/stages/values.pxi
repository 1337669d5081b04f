# Edge values of any type, stride and order, read block by block as reals.

cdef inline real value_at(const char* address, ValueType type) noexcept nogil:
    if type == FLOAT32:
        return <real>(<const float*>address)[0]
    if type == FLOAT64:
        return <real>(<const double*>address)[0]
    if type == FLOAT16:
        return from_float16((<const uint16_t*>address)[0])
    if type == BFLOAT16:
        return from_bfloat16((<const uint16_t*>address)[0])
    if type == BOOL:
        return address[0] != 0
    if type == INT8:
        return <real>(<const int8_t*>address)[0]
    if type == INT16:
        return <real>(<const int16_t*>address)[0]
    if type == INT32:
        return <real>(<const int32_t*>address)[0]
    if type == INT64:
        return <real>(<const int64_t*>address)[0]
    if type == UINT8:
        return <real>(<const uint8_t*>address)[0]
    if type == UINT16:
        return <real>(<const uint16_t*>address)[0]
    if type == UINT32:
        return <real>(<const uint32_t*>address)[0]
    return <real>(<const uint64_t*>address)[0]


cdef inline void convert_as(
    ValueType type, Py_ssize_t size, const char* source, Py_ssize_t stride,
    const Indices* ids, int64_t first, Py_ssize_t count, real sign, real* target,
) noexcept nogil:
    cdef Py_ssize_t k
    cdef Indices order
    if ids != NULL:
        order = ids[0]
        for k in range(count):
            target[k] = sign * value_at(source + index_at(order, first + k) * stride, type)
    elif stride == size:
        for k in range(count):
            target[k] = sign * value_at(source + (first + k) * size, type)
    else:
        for k in range(count):
            target[k] = sign * value_at(source + (first + k) * stride, type)


cdef void convert(
    ValueType type, const char* source, Py_ssize_t stride,
    const Indices* ids, int64_t first, Py_ssize_t count, real sign, real* target,
) noexcept nogil:
    """Set target[k] to sign * source[first + k], or to sign * source[ids[first + k]]."""
    if type == FLOAT32:
        convert_as(FLOAT32, 4, source, stride, ids, first, count, sign, target)
    elif type == FLOAT64:
        convert_as(FLOAT64, 8, source, stride, ids, first, count, sign, target)
    elif type == INT64:
        convert_as(INT64, 8, source, stride, ids, first, count, sign, target)
    else:
        convert_as(type, 0, source, stride, ids, first, count, sign, target)


cdef inline real weight_sign(const Job* job) noexcept nogil:
    """Return -1 for a minimum, which is the negated maximum of the negated messages, or else 1."""
    return -1 if job.aop == A_MIN else 1


cdef inline bint has_real_values(const Job* job) noexcept nogil:
    """Tell whether the values are reals, which the kernels can use as they are."""
    return job.values.type == (FLOAT32 if sizeof(real) == 4 else FLOAT64) and job.aop != A_MIN


cdef void start_weights(const Job* job, const Task* task, Block* block) noexcept nogil:
    cdef Py_ssize_t e
    cdef real sign = weight_sign(job)
    if job.values.data == NULL:
        for e in range(min(<int64_t>MAX_BLOCK_EDGES, task.end_edge - task.first_edge)):
            block.staged_weights[e] = sign


cdef inline void read_weights(const Job* job, Block* block) noexcept nogil:
    """Give the block one weight per edge. Where they can be, the caller's are used in place."""
    cdef const Indices* ids = &job.matrix.edge_ids if job.matrix.edge_ids.data != NULL else NULL
    block.weights = block.staged_weights
    if job.values.data == NULL:
        return
    if has_real_values(job) and job.values.stride == sizeof(real) and ids == NULL:
        block.weights = <const real*>job.values.data + block.first_edge
        if job.prefetches:
            prefetch_row(<const char*>(block.weights + MAX_BLOCK_EDGES), block.edges * sizeof(real))
    else:
        convert(job.values.type, job.values.data, job.values.stride, ids, block.first_edge,
                block.edges, weight_sign(job), block.staged_weights)
