# What the other compiled modules borrow from the driver: its one parallel loop.

from libc.stdint cimport int64_t

from .job cimport Matrix

ctypedef bint (*Work)(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil

cdef struct Team:
    int threads  # the most that a run uses; `thread` is under this
    int limit  # the call's, which other runs may use
    bint is_callers  # the calling thread's own OpenMP team, not a crew

cdef Team team_for(int64_t useful, thread_limit) except *
cdef bint run_team(Work work, void* context, Py_ssize_t items, Team team) except -1
cdef bint keep_going() noexcept nogil
cdef bint wait_for_others(int64_t* waits) noexcept nogil
cdef Matrix matrix_of(structure) except *
cdef void* data_of(array) except? NULL
