# The adaptive thread count. No result depends on the number of threads, so it is free to change.
#
# A loop gains the time that half as many threads would have taken, less the time that it took. The
# gain is negative where a worker is woken in vain, or is preempted in the middle of an item. Gains
# add up to a credit, as in a token bucket. When the credit runs out, loops use half the threads.
# It then refills slowly until it covers another trial, so trials cost at most a set fraction of the
# time. Loops are grouped by the logarithm of their item count, and each group has its own credit.
#
# A first loss leaves no deficit. It may be an accident, such as page faults in a few items, for
# which hundreds of short loops would pay.

cdef enum:
    BUSY_REFILL = 32  # a loop on fewer threads adds 1/32 of its time to the credit
    IDLE_REFILL = 512  # time between loops adds less, and counts since the load may have changed
    TRIAL_CREDIT = 400 * MICROSECOND  # enough to start a pool, and for it to begin spinning
    MOST_CREDIT = 16 * MILLISECOND  # a few time slices, so that one delay changes nothing
    MOST_DEFICIT = 16 * MILLISECOND
    PROVEN_CREDIT = 4 * MILLISECOND  # after which a loss counts as the first again
    # A worker that is awake and does not come is waiting for a core. Sharing a short loop wastes
    # a part of that core, which somebody else has a use for.
    ABSENCE_PENALTY = 200 * MICROSECOND
    CONTENTION_TIMEOUT = 50 * MILLISECOND
    SIZE_CLASSES = 12

# Concurrent callers may overwrite each other's entries, which does no harm.
cdef struct SizeClass:
    int64_t credit, updated
    int64_t most_threads  # 0 unless the count is reduced
    int64_t most_deficit

# The Python threads that are in a loop at once divide the cores among them.
cdef struct Contention:
    int64_t callers, cores_each, until

cdef SizeClass size_classes[SIZE_CLASSES]
cdef Contention contention
cdef bint adapts = True


def adapt_threads(bint is_on):
    """Turn the adaptive thread count on or off. Checks turn it off so that workers take part."""
    global adapts
    adapts = is_on


cdef inline void add_caller(int64_t now) noexcept nogil:
    cdef int64_t callers = atomic_add(&contention.callers, 1) + 1
    if callers > 1:
        poke(&contention.cores_each, max(fm_processors() // callers, 1))
        poke(&contention.until, now + CONTENTION_TIMEOUT)


cdef inline void remove_caller() noexcept nogil:
    if atomic_add(&contention.callers, -1) > 1:
        poke(&contention.until, nanoseconds() + CONTENTION_TIMEOUT)


cdef void refill(SizeClass* size_class, int64_t amount) noexcept nogil:
    """Add to the credit, and allow all threads again once it covers a trial."""
    cdef int64_t credit = peek(&size_class.credit)
    if credit < TRIAL_CREDIT:
        poke(&size_class.credit, min(credit + amount, <int64_t>TRIAL_CREDIT))
    if credit + amount >= TRIAL_CREDIT:
        poke(&size_class.most_threads, 0)


cdef SizeClass* size_class_of(Py_ssize_t items, int64_t now) noexcept nogil:
    """Find the class of a loop that is about to start, and credit it for the time gone by."""
    cdef SizeClass* size_class = size_classes
    while items > 2 and size_class < size_classes + SIZE_CLASSES - 1:
        size_class, items = size_class + 1, items // 2
    refill(size_class, (now - peek(&size_class.updated)) // IDLE_REFILL)
    poke(&size_class.updated, now)
    return size_class


cdef inline int threads_allowed(
    const SizeClass* size_class, int threads, int64_t now
) noexcept nogil:
    if adapts and now < peek(&contention.until):
        threads = min(threads, <int>peek(&contention.cores_each))
    cdef int most = <int>peek(&size_class.most_threads)
    return min(threads, most) if adapts and most else threads


cdef void record_loop(
    SizeClass* size_class, const JobSlot* slot, Py_ssize_t items, bint were_awake, int64_t took
) noexcept nogil:
    """Add a finished loop's gain to the credit, and halve the threads if that runs out."""
    cdef int64_t threads = lower_half(slot.posted), credit = peek(&size_class.credit)
    if not slot.usual_items:
        return
    cdef int64_t absent = threads - (items - slot.usual_items)
    cdef int64_t gain = slot.usual_time * items // slot.usual_items // (threads // 2) - took
    if were_awake:
        gain -= ABSENCE_PENALTY * absent // (threads - 1)
    if peek(&size_class.most_threads) and gain >= 0:
        refill(size_class, took // BUSY_REFILL)
        return
    credit += gain
    cdef int64_t least = -peek(&size_class.most_deficit)
    poke(&size_class.credit, min(max(credit, least), <int64_t>MOST_CREDIT))
    if credit < 0:
        poke(&size_class.most_threads, threads // 2)
        poke(&size_class.most_deficit, MOST_DEFICIT)
    elif credit >= PROVEN_CREDIT:
        poke(&size_class.most_deficit, 0)
