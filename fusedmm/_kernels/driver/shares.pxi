# Deals a run's items to whichever threads come for them.
#
# Each thread starts on its own share of consecutive items, then helps the others. Dealing items
# out in turn would make threads fault on the same fresh huge page of the output, and both clear it.
#
# A helper may come at any time, even after the run has ended and the next has begun. So it reads
# nothing of a run until it has claimed an item, and a share says which run its items are of.

cdef enum:
    RUN_SHIFT = 32  # `left` has the run's number above the count of items

cdef struct Share:
    int64_t left
    Py_ssize_t end
    char padding[2 * CACHE_LINE - 16]

cdef struct Board:
    int64_t posted  # the run's number, above its count of threads
    Share* shares
    Work work
    void* context
    FloatMode callers_mode
    char padding[2 * CACHE_LINE]
    int64_t unfinished, has_failed, is_stopped
    int64_t usual_time, usual_items  # each thread's but for its longest, which may be a wait


cdef inline int64_t lower_half(int64_t word) noexcept nogil:
    return <uint32_t>word


cdef int64_t post(
    Board* board, Work work, void* context, Py_ssize_t first, Py_ssize_t end, int threads
) noexcept nogil:
    cdef int64_t run = ((board.posted >> RUN_SHIFT) + 1 & INT32_MAX) << RUN_SHIFT
    cdef Py_ssize_t thread, start = first
    cdef Share* share
    board.work, board.context = work, context
    board.unfinished, board.has_failed, board.is_stopped = end - first, False, False
    board.usual_time = board.usual_items = 0
    get_float_mode(&board.callers_mode)
    for thread in range(threads):
        share = board.shares + thread
        share.end = first + (end - first) * (thread + 1) // threads
        poke(&share.left, run | share.end - start)
        start = share.end
    atomic_store(&board.posted, run | threads)
    return run | threads


cdef inline Py_ssize_t claim(Share* share, int64_t posted) noexcept nogil:
    """The share's next item, or -1."""
    cdef int64_t left = peek(&share.left)
    while left >> RUN_SHIFT == posted >> RUN_SHIFT and lower_half(left):
        if replace(&share.left, left, left - 1):
            return share.end - lower_half(left)
        left = peek(&share.left)
    return -1


cdef bint take_part(Board* board, int64_t posted, Py_ssize_t thread, Watch* watch) noexcept nogil:
    """Do items until none is left. Return whether this thread finished the run."""
    cdef Py_ssize_t turn, item, threads = lower_half(posted)
    cdef int64_t began = nanoseconds(), now = began, before, longest = 0, done = 0
    cdef void* outer = start_watching(watch)
    cdef FloatMode own_mode
    for turn in range(threads):
        while True:
            item = claim(board.shares + (thread + turn) % threads, posted)
            if item < 0:
                break
            if thread and not done:
                # Rounding and flush-to-zero are per thread; the bits must not depend on that.
                get_float_mode(&own_mode)
                set_float_mode(&board.callers_mode)
            done += 1
            if goes_on(watch, now):
                if not board.work(board.context, item, thread):
                    poke(&board.has_failed, True)
                before, now = now, nanoseconds()
                longest = max(longest, now - before)
    start_watching(outer)
    if not done:
        return False
    if thread:
        set_float_mode(&own_mode)
    atomic_add(&board.usual_time, now - began - longest)
    atomic_add(&board.usual_items, done - 1)
    return atomic_add(&board.unfinished, -done) == done
