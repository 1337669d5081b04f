# The package's one parallel loop. The caller always works, and workers join it if they can.

cdef enum:
    # A worker that is still at work after this and two usual items has probably lost its core.
    LEAST_WAIT_SPIN = 20 * MICROSECOND
    MOST_WAIT_SPIN = 300 * MICROSECOND
    SPINS_BEFORE_SLEEP = 2000


cdef class CallersTeam:
    """This wraps a thread limit, and makes loops use the calling thread's own OpenMP team.

    That suits a caller such as PyTorch, whose team is already spinning on the other cores.
    """

    cdef object thread_limit

    def __init__(self, thread_limit):
        self.thread_limit = thread_limit

    def __call__(self):
        return self.thread_limit()


cdef Team team_for(int64_t useful, thread_limit) except *:
    """Choose a team of at most `useful` threads. It calls `thread_limit` only if that is over 1."""
    cdef int limit = min(thread_limit(), fm_most_threads()) if useful > 1 else 1
    # Only the caller's team gets the places that OMP_PROC_BIND means for it.
    cdef bint is_callers = type(thread_limit) is CallersTeam or fm_bound_processors()
    return Team(<int>min(max(useful, 1), <int64_t>limit), limit, is_callers, NULL)


cdef void await_workers(Pool* pool, SignalCheck* check) noexcept nogil:
    """Wait for the claimed items. Sleeping frees this core for a worker that has lost its own."""
    cdef JobSlot* slot = &pool.slot
    cdef int64_t usual = peek(&slot.usual_time) // max(peek(&slot.usual_items), 1)
    cdef int64_t spin = min(LEAST_WAIT_SPIN + 2 * usual, <int64_t>MOST_WAIT_SPIN)
    cdef int64_t unfinished = atomic_load(&slot.unfinished)
    while unfinished:
        if not spin_while(&slot.unfinished, unfinished, spin):
            avoid_core(pool, -1)
            sleep_while(pool.waiters, &slot.unfinished, unfinished, CHECK_INTERVAL // 2)
            may_continue(check, nanoseconds())
        unfinished = atomic_load(&slot.unfinished)


cdef bint wait_for_others(int64_t* waits) noexcept nogil:
    """Wait a moment for an item that another thread has begun, and return `keep_going()`.

    `waits` counts the calls, and starts at 0.
    """
    waits[0] += 1
    if waits[0] < SPINS_BEFORE_SLEEP:
        pause()
    else:
        nap()
    return keep_going()


cdef struct Region:
    JobSlot* slot
    SignalCheck* callers_check


cdef void do_items_in_region(void* context, int thread) noexcept nogil:
    cdef const Region* region = <const Region*>context
    cdef SignalCheck check = SignalCheck(INT64_MAX, &region.slot.is_stopped)
    do_items(region.slot, region.slot.posted, thread, &check if thread else region.callers_check)


cdef bint run_posted(Pool* pool, int64_t posted, SignalCheck* check) noexcept nogil:
    """Run the posted loop to its end, and return whether the workers were known to be awake."""
    cdef Region region = Region(&pool.slot, check)
    if pool.is_callers:
        parallel(<int>lower_half(posted), do_items_in_region, &region)
        return False
    cdef const Waiter* first = pool.waiters + 1
    cdef bint are_awake = peek(&first.thread_id) and not peek(&first.is_asleep)
    if peek(&pool.state) == UNSTARTED + BORROWED:
        start_pool(pool)
    avoid_core(pool, current_core())
    wake_next(pool, 0, lower_half(posted))
    do_items(&pool.slot, posted, 0, check)
    await_workers(pool, check)
    return are_awake


cdef bint parallel_for(Work work, void* context, Py_ssize_t items, Team team) noexcept nogil:
    """Do every item once. Return False if one failed, or if a signal handler raised.

    The caller works alone if it has reserved no threads. It also does so while the adaptive thread
    count allows no worker, and then asks again after each item.
    """
    cdef Pool* pool = <Pool*>team.pool
    cdef int64_t is_stopped = False, now = nanoseconds(), before
    cdef SignalCheck check = callers_check(&is_stopped, now)
    cdef SizeClass* size_class = size_class_of(items, now) if pool != NULL else NULL
    cdef Py_ssize_t item = 0
    cdef int threads = 1
    cdef bint succeeded = True
    cdef void* outer = swap_check(&check)
    while item < items and succeeded:  # must not touch OpenMP: this may be a forked child
        if size_class != NULL:
            threads = <int>min(threads_allowed(size_class, team.threads, now), items - item)
        if threads > 1:
            break
        succeeded = may_continue(&check, now) and work(context, item, 0) and not is_stopped
        item, before, now = item + 1, now, nanoseconds()
        if size_class != NULL:
            refill(size_class, (now - before) // BUSY_REFILL)
    swap_check(outer)
    if threads == 1:
        return succeeded

    cdef JobSlot* slot = &pool.slot
    check.is_stopped = &slot.is_stopped
    cdef bint were_awake = run_posted(pool, post(slot, work, context, item, items, threads), &check)
    record_loop(size_class, slot, items - item, were_awake, nanoseconds() - now)
    return not (slot.has_failed or slot.is_stopped)


cdef int reserve_threads(Team* team) except -1:
    """Give the team a pool that no other caller uses until `release_threads`."""
    if team.threads > 1:
        team.pool = borrow_pool(team.limit, team.is_callers)
        add_caller(nanoseconds())
    return 0


cdef void release_threads(Team* team) noexcept nogil:
    if team.pool != NULL:
        remove_caller()
        return_pool(<Pool*>team.pool)
        team.pool = NULL


cdef bint run_team(Work work, void* context, Py_ssize_t items, Team team) except -1:
    """Run one parallel loop with the GIL released, and return False if an item failed."""
    cdef bint succeeded
    reserve_threads(&team)
    with nogil:
        succeeded = parallel_for(work, context, items, team)
        release_threads(&team)
    raise_if_interrupted()
    return succeeded
