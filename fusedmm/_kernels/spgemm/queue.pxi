# Packs the tasks' entries end to end in one pass, though their counts are not known beforehand.
# Tasks are taken in order. One whose place is known is written there. A thread holds any other in
# its own cache, until all before it have a count. So it does with one that might not fit.

cdef enum:
    MOST_HELD = 64
    HUGE_PAGE = 2 * 1024 * 1024

cdef struct Queue:
    int64_t tasks[MOST_HELD]
    int64_t first, end  # of those that are held
    int64_t written, used  # entries of the thread's buffer
    int64_t summed, place  # tasks before `summed` have this many entries


cdef inline void touch_next_page(
    char* target, int64_t place, int64_t count, int64_t room, size_t size
) noexcept nogil:
    """Touch a fresh huge page early, since two threads that met it together would both clear it."""
    cdef int64_t page = ((place + count) * size // HUGE_PAGE + 1) * HUGE_PAGE
    if page > (place * size // HUGE_PAGE + 1) * HUGE_PAGE > HUGE_PAGE and page + 8 <= room * size:
        atomic_add(<int64_t*>(target + page), 0)


cdef void settle(const Product* p, int64_t task, int64_t place, int64_t count) noexcept nogil:
    """Write the task's part of indptr."""
    cdef int64_t row
    touch_next_page(<char*>p.indices, place, count, p.capacity, 4 << p.b.indices.wide)
    touch_next_page(<char*>p.values, place, count, p.capacity, p.value_bytes)
    for row in range(p.cuts[task], p.cuts[task + 1]):
        place += p.entries[row]
        if p.b.indices.wide:
            (<int64_t*>p.indptr)[row + 1] = place
        else:
            (<int32_t*>p.indptr)[row + 1] = <int32_t>place


cdef void write_known(const Product* p, Scratch scratch, int64_t until) noexcept nogil:
    """Add up the counts that are known, before task `until`, and write what they give a place."""
    cdef size_t index_size = 4 << p.b.indices.wide, value_size = p.value_bytes
    cdef Queue* queue = scratch.queue
    cdef int64_t count
    while queue.summed < until:
        count = atomic_load(p.counts + queue.summed)
        if count < 0:
            break
        if queue.first < queue.end and queue.summed == queue.tasks[queue.first]:
            if queue.place + count > p.capacity:
                poke(<int64_t*>&p.has_overflowed, True)
            else:
                memcpy(<char*>p.indices + queue.place * index_size,
                       <char*>scratch.held_indices + queue.written * index_size, count * index_size)
                memcpy(<char*>p.values + queue.place * value_size,
                       <char*>scratch.held_values + queue.written * value_size, count * value_size)
                settle(p, queue.summed, queue.place, count)
            queue.first, queue.written = queue.first + 1, queue.written + count
        queue.summed, queue.place = queue.summed + 1, queue.place + count
    if queue.first == queue.end:
        queue.first = queue.end = queue.written = queue.used = 0


cdef bint multiply_next_task(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef Product* p = <Product*>context
    cdef Scratch scratch = scratch_of(p, thread)
    cdef Queue* queue = scratch.queue
    cdef int64_t count, waits = 0, task = atomic_add(&p.next_task, 1)
    write_known(p, scratch, task)
    while queue.end == MOST_HELD or (queue.end and queue.used + p.rooms[task] > p.held_room):
        if not wait_for_others(&waits):
            return False
        write_known(p, scratch, task)
    if queue.summed == task and queue.place + p.rooms[task] <= p.capacity:
        count = multiply_task(p, task, scratch, p.indices, p.values, queue.place)
        atomic_store(p.counts + task, count)
        settle(p, task, queue.place, count)
        return True
    count = multiply_task(p, task, scratch, scratch.held_indices, scratch.held_values, queue.used)
    atomic_store(p.counts + task, count)
    queue.tasks[queue.end], queue.end, queue.used = task, queue.end + 1, queue.used + count
    return True


cdef bint write_held(void* context, Py_ssize_t holder, Py_ssize_t thread) noexcept nogil:
    cdef const Product* p = <const Product*>context
    write_known(p, scratch_of(p, holder), p.tasks)
    return True
