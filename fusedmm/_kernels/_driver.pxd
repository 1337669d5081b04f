# What other Cython modules borrow from the driver: its views of arrays, and the steps by which it
# runs a serial kernel, for an algorithm that repeats them without the GIL.

from .job cimport Job, Kernel, Matrix, Task
from .product cimport Number

cdef struct Run:
    const Kernel* kernel
    const Job* job
    Task* tasks
    char* scratch
    size_t scratch_bytes  # for each thread
    char* indices_copy

cdef void* data_of(array) except? NULL
cdef Matrix matrix_of(structure) except *
cdef Number number_of(dtype) noexcept
cdef object aligned_bytes(size_t size, char** memory)
cdef int set_operands(Job* job, x, y, values, out, prefetch) except -1
cdef object start_run(Run* run, kernel, const Job* job, int threads, Py_ssize_t tasks)

cdef Py_ssize_t assign_partials(
    Task* tasks, Py_ssize_t count, char* memory, size_t size
) noexcept nogil
cdef bint run_task(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil
cdef void combine_split_rows(const Run* run, Py_ssize_t count) noexcept nogil
