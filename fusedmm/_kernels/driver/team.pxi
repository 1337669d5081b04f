# The package's one parallel loop. The caller always works, and helpers join it if they can.

cdef enum:
    # A helper that is still at work after this and two usual items has probably lost its core.
    PATIENCE = 20 * MICROSECOND
    MOST_PATIENCE = 300 * MICROSECOND
    PATIENT_TURNS = 2000


cdef class CallersTeam:
    """A thread limit under which runs use the calling thread's own OpenMP team.

    That suits a caller such as PyTorch, whose team is already spinning on the other cores.
    """

    cdef object thread_limit

    def __init__(self, thread_limit):
        self.thread_limit = thread_limit

    def __call__(self):
        return self.thread_limit()


cdef Team team_for(int64_t useful, thread_limit) except *:
    """`thread_limit` is called only if a second thread is `useful`."""
    cdef int limit = min(thread_limit(), fm_most_threads()) if useful > 1 else 1
    # Only the caller's team gets the places that OMP_PROC_BIND means for it.
    cdef bint is_callers = type(thread_limit) is CallersTeam or fm_bound_processors()
    return Team(<int>min(max(useful, 1), <int64_t>limit), limit, is_callers)


cdef void await_helpers(Crew* crew, Watch* watch) noexcept nogil:
    """Sleeping frees this core for a helper that has lost its own."""
    cdef Board* board = &crew.board
    cdef int64_t usual = peek(&board.usual_time) // max(peek(&board.usual_items), 1)
    cdef int64_t patience = min(PATIENCE + 2 * usual, <int64_t>MOST_PATIENCE)
    cdef int64_t unfinished = atomic_load(&board.unfinished)
    while unfinished:
        if not spin_while(&board.unfinished, unfinished, patience):
            avoid_core(crew, -1)
            sleep_while(crew.sleepers, &board.unfinished, unfinished, LOOK_EVERY // 2)
            goes_on(watch, nanoseconds())
        unfinished = atomic_load(&board.unfinished)


cdef bint wait_for_others(int64_t* waits) noexcept nogil:
    """One turn of an item's wait for one that another thread has begun. `waits` starts at 0."""
    waits[0] += 1
    if waits[0] < PATIENT_TURNS:
        pause()
    else:
        nap()
    return keep_going()


cdef struct Region:
    Board* board
    Watch* callers_watch


cdef void take_part_in_region(void* given, int thread) noexcept nogil:
    cdef const Region* region = <const Region*>given
    cdef Watch watch = Watch(INT64_MAX, &region.board.is_stopped)
    take_part(region.board, region.board.posted, thread, &watch if thread else region.callers_watch)


cdef bint share_out(Crew* crew, int64_t posted, Watch* watch) noexcept nogil:
    """Return whether the helpers were known to be awake."""
    cdef Region region = Region(&crew.board, watch)
    if crew.is_callers:
        parallel(<int>lower_half(posted), take_part_in_region, &region)
        return False
    cdef const Sleeper* first = crew.sleepers + 1
    cdef bint are_awake = peek(&first.thread_id) and not peek(&first.is_asleep)
    if peek(&crew.state) == UNSTARTED + BORROWED:
        start_crew(crew)
    avoid_core(crew, current_core())
    wake_next(crew, 0, lower_half(posted))
    take_part(&crew.board, posted, 0, watch)
    await_helpers(crew, watch)
    return are_awake


cdef bint work_together(
    Work work, void* context, Py_ssize_t items, Team team, Crew* crew
) noexcept nogil:
    """Do every item once. Return False if one failed, or if a signal handler raised.

    While the ledger allows no helper the caller works alone, and asks again after each item.
    """
    cdef int64_t is_stopped = False, now = nanoseconds(), before
    cdef Watch watch = callers_watch(&is_stopped, now)
    cdef Account* account = account_for(items, now) if team.threads > 1 else NULL
    cdef Py_ssize_t item = 0
    cdef int threads = 1
    cdef bint succeeded = True
    cdef void* outer = start_watching(&watch)
    while item < items and succeeded:  # must not touch OpenMP: this may be a forked child
        if account != NULL:
            threads = <int>min(threads_allowed(account, team.threads, now), items - item)
        if threads > 1:
            break
        succeeded = goes_on(&watch, now) and work(context, item, 0) and not is_stopped
        item, before, now = item + 1, now, nanoseconds()
        if account != NULL:
            earn(account, (now - before) // EARNED_SHARE)
    start_watching(outer)
    if threads == 1:
        return succeeded

    cdef Board* board = &crew.board
    watch.is_stopped = &board.is_stopped
    cdef bint were_awake = share_out(crew, post(board, work, context, item, items, threads), &watch)
    enter_run(account, board, items - item, were_awake, nanoseconds() - now)
    return not (board.has_failed or board.is_stopped)


cdef inline Crew* crew_for(Team team) except? NULL:
    if team.threads == 1:
        return NULL
    cdef Crew* crew = borrow_crew(team.limit, team.is_callers)
    join_crowd(nanoseconds())
    return crew


cdef inline void finish_with(Crew* crew) noexcept nogil:
    if crew != NULL:
        leave_crowd()
        return_crew(crew)


cdef bint run_team(Work work, void* context, Py_ssize_t items, Team team) except -1:
    cdef Crew* crew = crew_for(team)
    cdef bint succeeded
    with nogil:
        succeeded = work_together(work, context, items, team, crew)
        finish_with(crew)
    raise_if_interrupted()
    return succeeded
