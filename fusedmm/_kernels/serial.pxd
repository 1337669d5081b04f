# For long loops that run on the calling thread alone, outside the driver.

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t


cdef inline int check_signals_at(int64_t before, int64_t after) except -1 nogil:
    """Let Ctrl-C through whenever a count of work passes a multiple of 2**21."""
    if (before ^ after) >> 21:
        with gil:
            return PyErr_CheckSignals()
    return 0
