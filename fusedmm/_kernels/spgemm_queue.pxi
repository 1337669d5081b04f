# Packs the tasks' entries end to end in one pass, though their counts are not known beforehand.
# Tasks are taken in order. A thread holds its finished ones until all before them have a count.

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    const int ACQUIRE "__ATOMIC_ACQUIRE"
    const int RELEASE "__ATOMIC_RELEASE"
    int64_t atomic_load "__atomic_load_n" (const int64_t* source, int order)
    void atomic_store "__atomic_store_n" (int64_t* target, int64_t value, int order)
    int64_t atomic_add "__atomic_fetch_add" (int64_t* target, int64_t value, int order)

cdef enum:
    MOST_HELD = 16
    HUGE_PAGE = 2 * 1024 * 1024

cdef struct Queue:
    int64_t tasks[MOST_HELD]
    int64_t first, end  # of those that are held
    int64_t written, used  # entries of the thread's buffer
    int64_t summed, place  # tasks before `summed` have this many entries


cdef inline void copy_out(
    char* target, const char* source, int64_t place, int64_t count, int64_t room, size_t size
) noexcept nogil:
    """Two threads that met a fresh huge page together would both clear it, so touch one early."""
    cdef int64_t page = ((place + count) * size // HUGE_PAGE + 1) * HUGE_PAGE
    memcpy(target + place * size, source, count * size)
    if page > (place * size // HUGE_PAGE + 1) * HUGE_PAGE > HUGE_PAGE and page + 8 <= room * size:
        atomic_add(<int64_t*>(target + page), 0, RELEASE)


cdef void write_known(const Product* p, Queue* queue, Scratch scratch) noexcept nogil:
    cdef size_t index_size = 4 << p.b.indices.wide, value_size = 4 << p.is_double
    cdef int64_t count
    while queue.first < queue.end:
        count = atomic_load(p.counts + queue.summed, ACQUIRE)
        if count < 0:
            return
        if queue.summed == queue.tasks[queue.first]:
            copy_out(<char*>p.indices, <char*>scratch.held_indices + queue.written * index_size,
                     queue.place, count, p.room, index_size)
            copy_out(<char*>p.values, <char*>scratch.held_values + queue.written * value_size,
                     queue.place, count, p.room, value_size)
            queue.first, queue.written = queue.first + 1, queue.written + count
        queue.summed, queue.place = queue.summed + 1, queue.place + count
    queue.first = queue.end = queue.written = queue.used = 0


cdef bint multiply_tasks(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef Product* p = <Product*>context
    cdef Scratch scratch = scratch_of(p, thread)
    cdef Queue queue
    cdef int64_t task, count
    memset(&queue, 0, sizeof(queue))
    while True:
        task = atomic_add(&p.next_task, 1, RELEASE)
        while queue.end and (
            task >= p.tasks or queue.end == MOST_HELD
            or queue.used + p.starts[p.cuts[task + 1]] - p.starts[p.cuts[task]] > p.held_room
        ):
            sched_yield()
            write_known(p, &queue, scratch)
        if task >= p.tasks:
            return True
        count = multiply_task(p, task, scratch, queue.used)
        atomic_store(p.counts + task, count, RELEASE)
        queue.tasks[queue.end], queue.end, queue.used = task, queue.end + 1, queue.used + count
        write_known(p, &queue, scratch)
