# The thread runtime's interface for other Cython modules.
#
# A single loop needs only `run_team`. An algorithm that runs many loops reserves its threads once,
# and then needs no GIL until it ends:
#
#     cdef Team team = team_for(useful_threads, thread_limit)
#     reserve_threads(&team)
#     with nogil:
#         while has_work(&state) and parallel_for(work, &state, items, team):
#             pass
#         release_threads(&team)
#     raise_if_interrupted()

from libc.stdint cimport int64_t

# The body of a loop does one item and returns False if it failed. Items are claimed in no fixed
# order. No two threads of a loop have the same `thread`, so it can index per-thread buffers.
ctypedef bint (*Work)(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil

cdef struct Team:
    int threads  # the most that a loop uses; `thread` is below this
    int limit  # the call's thread limit, which sizes the pool so that later loops can reuse it
    bint is_callers  # loops run on the calling thread's own OpenMP team
    void* pool  # NULL unless threads are reserved

# These need the GIL.
cdef Team team_for(int64_t useful, thread_limit) except *
cdef bint run_team(Work work, void* context, Py_ssize_t items, Team team) except -1
cdef int reserve_threads(Team* team) except -1
cdef int raise_if_interrupted() except -1

# These are for the thread that reserved the team.
cdef bint parallel_for(Work work, void* context, Py_ssize_t items, Team team) noexcept nogil
cdef void release_threads(Team* team) noexcept nogil

# These are for the body of a loop.
cdef bint keep_going() noexcept nogil
cdef bint wait_for_others(int64_t* waits) noexcept nogil

cdef int64_t nanoseconds() noexcept nogil
