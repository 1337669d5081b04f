# Under a threshold, nothing bounds the result but the whole product. So each thread appends its
# tasks' entries to a buffer that grows, and the result is allocated once their count is known.

cdef inline bint append_entries(
    ThreadBuffer* buffer, int64_t count, const index* indices, const number* values
) noexcept nogil:
    cdef void* grown
    if buffer.count + count >= buffer.room:
        buffer.room = (buffer.count + count) * 5 // 4 + 4096
        if (grown := realloc(buffer.indices, buffer.room * sizeof(index))) == NULL:
            return False
        buffer.indices = <char*>grown
        if (grown := realloc(buffer.values, buffer.room * sizeof(number))) == NULL:
            return False
        buffer.values = <char*>grown
    memcpy(<index*>buffer.indices + buffer.count, indices, count * sizeof(index))
    memcpy(<number*>buffer.values + buffer.count, values, count * sizeof(number))
    buffer.count += count
    return True


cdef bint buffer_next_task(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    """Compute the next task into this thread's buffer.

    It fails if memory runs out, or if the result outgrows `room`.
    """
    cdef Product* p = <Product*>context
    cdef int64_t task = atomic_add(&p.next_task, 1)
    if peek(&p.buffered) > p.room:
        return False
    p.rooms[task] = p.buffers[thread].count * p.threads + thread
    p.counts[task] = multiply_task(p, task, scratch_of(p, thread), NULL, NULL, 0)
    atomic_add(&p.buffered, p.room + 1 if p.counts[task] < 0 else p.counts[task])
    return True


cdef bint copy_buffered_task(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef const Product* p = <const Product*>context
    cdef const ThreadBuffer* buffer = p.buffers + p.rooms[task] % p.threads
    cdef size_t index_size = 4 << p.b.indices.wide, value_size = p.value_bytes
    cdef int64_t start = p.rooms[task] // p.threads, count = p.counts[task]
    cdef int64_t place = (<const int64_t*>p.indptr)[p.cuts[task]]
    if count:
        memcpy(<char*>p.indices + place * index_size, buffer.indices + start * index_size,
               count * index_size)
        memcpy(<char*>p.values + place * value_size, buffer.values + start * value_size,
               count * value_size)
    return True
