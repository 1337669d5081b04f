# A thread pool is an OpenMP team that stays in one parallel region, and waits there between loops.
#
# An ordinary region ends in a barrier, which waits for threads that have no core, and its threads
# then spin for milliseconds on the cores that BLAS or another process needs. Nobody waits for a
# pool's worker unless it has claimed an item. An idle worker soon sleeps, and after a second the
# region ends. The caller is thread 0, and is not in the region.
#
# A worker never yields instead of sleeping: beside a busy thread it would then miss a whole time
# slice, whereas Linux lets a thread that wakes go first.

from cpython.pythread cimport (
    PyThread_allocate_lock, PyThread_release_lock, PyThread_start_new_thread, PyThread_type_lock,
)

cdef extern from "pythread.h" nogil:
    bint acquire_within "PyThread_acquire_lock_timed" (PyThread_type_lock, long long, int)

cdef enum:
    # A worker spins for the next loop: an eighth of the last one's time, within these bounds.
    LEAST_IDLE_SPIN = 50 * MICROSECOND
    MOST_IDLE_SPIN = 1000 * MICROSECOND
    SPIN_TRIAL_PERIOD = 32  # while spinning does not pay, it is tried for 1/32 of the time
    IDLE_TIME = 1000 * MILLISECOND

cdef enum:  # a pool's state; the last two have BORROWED added while a caller has it
    STOPPING = 0  # its region is ending
    BORROWED = 1
    UNSTARTED = 2
    STARTED = 4

cdef struct Waiter:
    int64_t is_asleep
    PyThread_type_lock semaphore  # a lock that is held, but for the moment of a wake
    int64_t thread_id  # the system's; 0 outside the region
    char padding[2 * CACHE_LINE - 24]

cdef struct Pool:
    JobSlot slot
    int64_t state
    int64_t avoided_core
    int size  # with the caller
    bint is_callers  # it is never started, and only lends its slot to the caller's own team
    Waiter* waiters


cdef void wake(Waiter* waiter) noexcept nogil:
    if atomic_load(&waiter.is_asleep) and replace(&waiter.is_asleep, True, False):
        PyThread_release_lock(waiter.semaphore)


cdef bint sleep_while(
    Waiter* waiter, const int64_t* word, int64_t value, int64_t most
) noexcept nogil:
    """Sleep until the word changes, or return False on a timeout. Its writer must call `wake`."""
    atomic_store(&waiter.is_asleep, True)
    cdef bint has_changed = atomic_load(word) != value
    if not has_changed and acquire_within(waiter.semaphore, most // MICROSECOND, 0):
        return True
    if not replace(&waiter.is_asleep, True, False):
        acquire_within(waiter.semaphore, -1, 0)  # a wake is on its way
    return has_changed


cdef void wake_next(Pool* pool, Py_ssize_t thread, Py_ssize_t threads) noexcept nogil:
    """Wake this thread's two children in a binary tree, since a wake takes some microseconds."""
    cdef Py_ssize_t other
    for other in range(2 * thread + 1, min(2 * thread + 3, threads)):
        wake(pool.waiters + other)


cdef void avoid_core(Pool* pool, int core) noexcept nogil:
    """Keep the workers off the caller's core, where Linux would wake them if all cores are busy."""
    cdef Py_ssize_t thread
    cdef int64_t worker
    if peek(&pool.avoided_core) != core:
        atomic_store(&pool.avoided_core, core)
        for thread in range(1, pool.size):
            worker = atomic_load(&pool.waiters[thread].thread_id)
            if worker:
                keep_off(worker, core)


cdef void stop_if_idle(Pool* pool) noexcept nogil:
    cdef Py_ssize_t thread
    if replace(&pool.state, STARTED, STOPPING):
        atomic_add(&pool.slot.posted, -lower_half(pool.slot.posted))  # a loop of no threads
        for thread in range(1, pool.size):
            wake(pool.waiters + thread)


cdef bint spin_while(const int64_t* word, int64_t value, int64_t most) noexcept nogil:
    """Spin until the word changes, or return False on a timeout."""
    cdef int64_t until = nanoseconds() + most
    while peek(word) == value and nanoseconds() < until:
        pause()
    return nanoseconds() < until


cdef void worker_loop(void* context, int member) noexcept nogil:
    cdef Pool* pool = <Pool*>context
    cdef Py_ssize_t thread = member + 1
    cdef JobSlot* slot = &pool.slot
    cdef Waiter* waiter = pool.waiters + thread
    cdef SignalCheck check = SignalCheck(INT64_MAX, &slot.is_stopped)
    cdef int64_t began, now, spin, next_trial = 0, posted = atomic_load(&slot.posted)
    cdef int spin_score = 1
    atomic_store(&waiter.thread_id, thread_id())
    atomic_store(&pool.avoided_core, -1)
    while lower_half(posted):
        if thread < lower_half(posted):
            wake_next(pool, thread, lower_half(posted))
            began = nanoseconds()
            if do_items(slot, posted, thread, &check):
                wake(pool.waiters)
            # Spinning never pays if BLAS needs this core before the next loop can begin.
            now = nanoseconds()
            if spin_score > 0 or now > next_trial:
                spin = min(max((now - began) // 8, LEAST_IDLE_SPIN), MOST_IDLE_SPIN)
                next_trial = now + SPIN_TRIAL_PERIOD * spin
                spin_score += 1 if spin_while(&slot.posted, posted, spin) else -2
                spin_score = min(max(spin_score, 0), 8)
        while peek(&slot.posted) == posted:
            if not sleep_while(waiter, &slot.posted, posted, IDLE_TIME) and thread == 1:
                stop_if_idle(pool)
        posted = atomic_load(&slot.posted)
    atomic_store(&waiter.thread_id, 0)


cdef void open_region(void* context) noexcept nogil:
    cdef Pool* pool = <Pool*>context
    parallel(pool.size - 1, worker_loop, pool)
    atomic_store(&pool.state, UNSTARTED)


cdef void start_pool(Pool* pool) noexcept nogil:
    """Start the workers. If the system has no thread to give, the caller does all the work."""
    with gil:
        if PyThread_start_new_thread(open_region, pool) != -1:
            atomic_store(&pool.state, STARTED + BORROWED)


cdef list pools = []  # never freed, as workers outlive the calls and perhaps the interpreter


cdef Pool* new_pool(int size, bint is_callers) except NULL:
    cdef size_t thread_bytes = sizeof(WorkRange) + sizeof(Waiter)
    cdef Pool* pool = <Pool*>calloc(1, sizeof(Pool) + 2 * CACHE_LINE + size * thread_bytes)
    if pool == NULL:
        raise MemoryError
    pool.size, pool.is_callers, pool.state = size, is_callers, UNSTARTED + BORROWED
    pool.slot.ranges = <WorkRange*>((<uintptr_t>(pool + 1) // CACHE_LINE + 2) * CACHE_LINE)
    pool.waiters = <Waiter*>(pool.slot.ranges + size)
    for thread in range(size):
        pool.waiters[thread].semaphore = PyThread_allocate_lock()
        if pool.waiters[thread].semaphore == NULL:
            raise MemoryError
        acquire_within(pool.waiters[thread].semaphore, 0, 0)
    pools.append(<uintptr_t>pool)
    return pool


cdef Pool* borrow_pool(int size, bint is_callers) except NULL:
    """Take a free pool or make one, so that concurrent callers get different pools."""
    cdef Pool* pool
    cdef int64_t state
    for address in tuple(pools):  # which another thread may add to
        pool = <Pool*><uintptr_t>address
        state = peek(&pool.state)
        if pool.size >= size and pool.is_callers == is_callers and state in (UNSTARTED, STARTED):
            if replace(&pool.state, state, state + BORROWED):
                return pool
    return new_pool(size, is_callers)


cdef inline void return_pool(Pool* pool) noexcept nogil:
    atomic_add(&pool.state, -BORROWED)
