# What the other compiled modules borrow from the driver: its one parallel loop.

from .job cimport Matrix

ctypedef bint (*Work)(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil

cdef bint run_team(Work work, void* context, Py_ssize_t items, int threads) except -1
cdef Matrix matrix_of(structure) except *
cdef void* data_of(array) except? NULL
