# A loop is posted in a job slot, and its items go to whichever threads come for them.
#
# Each thread starts on its own work range of consecutive items, then steals from the others.
# Dealing items out in turn would make threads fault on the same fresh huge page of the output, and
# both clear it.
#
# A worker may come at any time, even after the loop has ended and the next has begun. So it reads
# nothing of a loop until it has claimed an item, and a range says which loop its items belong to.

cdef enum:
    LOOP_SHIFT = 32  # `left` has the loop's number above the count of items

cdef struct WorkRange:
    int64_t left
    Py_ssize_t end
    char padding[2 * CACHE_LINE - 16]

cdef struct JobSlot:
    int64_t posted  # the loop's number, above its count of threads
    WorkRange* ranges
    Work work
    void* context
    FloatMode callers_mode
    char padding[2 * CACHE_LINE]
    int64_t unfinished, has_failed, is_stopped
    int64_t usual_time, usual_items  # totals without each thread's longest, which may be a wait


cdef inline int64_t lower_half(int64_t word) noexcept nogil:
    return <uint32_t>word


cdef int64_t post(
    JobSlot* slot, Work work, void* context, Py_ssize_t first, Py_ssize_t end, int threads
) noexcept nogil:
    """Split the items from `first` to `end` into ranges, publish them, and return `posted`."""
    cdef int64_t loop = ((slot.posted >> LOOP_SHIFT) + 1 & INT32_MAX) << LOOP_SHIFT
    cdef Py_ssize_t thread, start = first
    cdef WorkRange* work_range
    slot.work, slot.context = work, context
    slot.unfinished, slot.has_failed, slot.is_stopped = end - first, False, False
    slot.usual_time = slot.usual_items = 0
    get_float_mode(&slot.callers_mode)
    for thread in range(threads):
        work_range = slot.ranges + thread
        work_range.end = first + (end - first) * (thread + 1) // threads
        poke(&work_range.left, loop | work_range.end - start)
        start = work_range.end
    atomic_store(&slot.posted, loop | threads)
    return loop | threads


cdef inline Py_ssize_t claim(WorkRange* work_range, int64_t posted) noexcept nogil:
    """Take the range's next item, or return -1 if it has none left of the posted loop."""
    cdef int64_t left = peek(&work_range.left)
    while left >> LOOP_SHIFT == posted >> LOOP_SHIFT and lower_half(left):
        if replace(&work_range.left, left, left - 1):
            return work_range.end - lower_half(left)
        left = peek(&work_range.left)
    return -1


cdef bint do_items(
    JobSlot* slot, int64_t posted, Py_ssize_t thread, SignalCheck* check
) noexcept nogil:
    """Do items until none is left. Return whether this thread finished the loop."""
    cdef Py_ssize_t turn, item, threads = lower_half(posted)
    cdef int64_t began = nanoseconds(), now = began, before, longest = 0, done = 0
    cdef void* outer = swap_check(check)
    cdef FloatMode own_mode
    for turn in range(threads):
        while True:
            item = claim(slot.ranges + (thread + turn) % threads, posted)
            if item < 0:
                break
            if thread and not done:
                # Rounding and flush-to-zero are per thread; the bits must not depend on that.
                get_float_mode(&own_mode)
                set_float_mode(&slot.callers_mode)
            done += 1
            if may_continue(check, now):
                if not slot.work(slot.context, item, thread):
                    poke(&slot.has_failed, True)
                before, now = now, nanoseconds()
                longest = max(longest, now - before)
    swap_check(outer)
    if not done:
        return False
    if thread:
        set_float_mode(&own_mode)
    atomic_add(&slot.usual_time, now - began - longest)
    atomic_add(&slot.usual_items, done - 1)
    return atomic_add(&slot.unfinished, -done) == done
