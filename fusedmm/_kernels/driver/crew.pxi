# A crew is an OpenMP team that stays in one parallel region, and waits there in our own way.
#
# An ordinary region ends in a barrier, which waits for threads that have no core, and its threads
# then spin for milliseconds on the cores that BLAS or another process needs. Nobody waits for a
# crew's helper unless it has claimed an item. An idle helper soon sleeps, and after a second the
# region ends. The caller is thread 0, and is not in the region.
#
# A helper never yields instead of sleeping: beside a busy thread it would then miss a whole time
# slice, whereas Linux lets a thread that wakes go first.

from cpython.pythread cimport (
    PyThread_allocate_lock, PyThread_release_lock, PyThread_start_new_thread, PyThread_type_lock,
)

cdef extern from "pythread.h" nogil:
    bint acquire_within "PyThread_acquire_lock_timed" (PyThread_type_lock, long long, int)

cdef enum:
    # A helper spins for the next run: an eighth of the last one's time, within these bounds.
    LEAST_SPIN = 50 * MICROSECOND
    MOST_SPIN = 1000 * MICROSECOND
    SPIN_TRIAL_SHARE = 32  # while spinning does not pay, it takes only this part of the time
    IDLE_TIME = 1000 * MILLISECOND

cdef enum:  # a crew's state; the last two have BORROWED added while a caller has it
    DISMISSED = 0  # its region is ending
    BORROWED = 1
    UNSTARTED = 2
    STARTED = 4

cdef struct Sleeper:
    int64_t is_asleep
    PyThread_type_lock bell  # held, but for the moment of a wake
    int64_t thread_id  # the system's; 0 outside the region
    char padding[2 * CACHE_LINE - 24]

cdef struct Crew:
    Board board
    int64_t state
    int64_t avoided_core
    int size  # with the caller
    bint is_callers  # it is never started, and only lends its board to the caller's own team
    Sleeper* sleepers


cdef void wake(Sleeper* sleeper) noexcept nogil:
    if atomic_load(&sleeper.is_asleep) and replace(&sleeper.is_asleep, True, False):
        PyThread_release_lock(sleeper.bell)


cdef bint sleep_while(
    Sleeper* sleeper, const int64_t* word, int64_t value, int64_t most
) noexcept nogil:
    """Return False if time ran out. Whoever changes the word must then call `wake`."""
    atomic_store(&sleeper.is_asleep, True)
    cdef bint has_changed = atomic_load(word) != value
    if not has_changed and acquire_within(sleeper.bell, most // MICROSECOND, 0):
        return True
    if not replace(&sleeper.is_asleep, True, False):
        acquire_within(sleeper.bell, -1, 0)  # a wake is on its way
    return has_changed


cdef void wake_next(Crew* crew, Py_ssize_t thread, Py_ssize_t threads) noexcept nogil:
    """Each thread wakes two more, since a wake takes some microseconds."""
    cdef Py_ssize_t other
    for other in range(2 * thread + 1, min(2 * thread + 3, threads)):
        wake(crew.sleepers + other)


cdef void avoid_core(Crew* crew, int core) noexcept nogil:
    """Where every core is busy, Linux would often wake a helper on the caller's own."""
    cdef Py_ssize_t thread
    cdef int64_t helper
    if peek(&crew.avoided_core) != core:
        atomic_store(&crew.avoided_core, core)
        for thread in range(1, crew.size):
            helper = atomic_load(&crew.sleepers[thread].thread_id)
            if helper:
                keep_off(helper, core)


cdef void dismiss_if_idle(Crew* crew) noexcept nogil:
    cdef Py_ssize_t thread
    if replace(&crew.state, STARTED, DISMISSED):
        atomic_add(&crew.board.posted, -lower_half(crew.board.posted))  # a run of no threads
        for thread in range(1, crew.size):
            wake(crew.sleepers + thread)


cdef bint spin_while(const int64_t* word, int64_t value, int64_t most) noexcept nogil:
    """Return False if time ran out."""
    cdef int64_t until = nanoseconds() + most
    while peek(word) == value and nanoseconds() < until:
        pause()
    return nanoseconds() < until


cdef void serve(void* given, int member) noexcept nogil:
    cdef Crew* crew = <Crew*>given
    cdef Py_ssize_t thread = member + 1
    cdef Board* board = &crew.board
    cdef Sleeper* sleeper = crew.sleepers + thread
    cdef Watch watch = Watch(INT64_MAX, &board.is_stopped)
    cdef int64_t began, now, spin, next_trial = 0, posted = atomic_load(&board.posted)
    cdef int spins_won = 1
    atomic_store(&sleeper.thread_id, thread_id())
    atomic_store(&crew.avoided_core, -1)
    while lower_half(posted):
        if thread < lower_half(posted):
            wake_next(crew, thread, lower_half(posted))
            began = nanoseconds()
            if take_part(board, posted, thread, &watch):
                wake(crew.sleepers)
            # Spinning never pays if BLAS needs this core before the next run can begin.
            now = nanoseconds()
            if spins_won > 0 or now > next_trial:
                spin = min(max((now - began) // 8, LEAST_SPIN), MOST_SPIN)
                next_trial = now + SPIN_TRIAL_SHARE * spin
                spins_won += 1 if spin_while(&board.posted, posted, spin) else -2
                spins_won = min(max(spins_won, 0), 8)
        while peek(&board.posted) == posted:
            if not sleep_while(sleeper, &board.posted, posted, IDLE_TIME) and thread == 1:
                dismiss_if_idle(crew)
        posted = atomic_load(&board.posted)
    atomic_store(&sleeper.thread_id, 0)


cdef void open_region(void* given) noexcept nogil:
    cdef Crew* crew = <Crew*>given
    parallel(crew.size - 1, serve, crew)
    atomic_store(&crew.state, UNSTARTED)


cdef void start_crew(Crew* crew) noexcept nogil:
    """If the system has no thread to give, the caller does all the work."""
    with gil:
        if PyThread_start_new_thread(open_region, crew) != -1:
            atomic_store(&crew.state, STARTED + BORROWED)


cdef list crews = []  # never freed, as helpers outlive the calls and perhaps the interpreter


cdef Crew* new_crew(int size, bint is_callers) except NULL:
    cdef size_t each = sizeof(Share) + sizeof(Sleeper)
    cdef Crew* crew = <Crew*>calloc(1, sizeof(Crew) + 2 * CACHE_LINE + size * each)
    if crew == NULL:
        raise MemoryError
    crew.size, crew.is_callers, crew.state = size, is_callers, UNSTARTED + BORROWED
    crew.board.shares = <Share*>((<uintptr_t>(crew + 1) // CACHE_LINE + 2) * CACHE_LINE)
    crew.sleepers = <Sleeper*>(crew.board.shares + size)
    for thread in range(size):
        crew.sleepers[thread].bell = PyThread_allocate_lock()
        if crew.sleepers[thread].bell == NULL:
            raise MemoryError
        acquire_within(crew.sleepers[thread].bell, 0, 0)
    crews.append(<uintptr_t>crew)
    return crew


cdef Crew* borrow_crew(int size, bint is_callers) except NULL:
    """Callers on different threads get different crews."""
    cdef Crew* crew
    cdef int64_t state
    for address in crews:
        crew = <Crew*><uintptr_t>address
        state = peek(&crew.state)
        if crew.size >= size and crew.is_callers == is_callers and state in (UNSTARTED, STARTED):
            if replace(&crew.state, state, state + BORROWED):
                return crew
    return new_crew(size, is_callers)


cdef inline void return_crew(Crew* crew) noexcept nogil:
    atomic_add(&crew.state, -BORROWED)
