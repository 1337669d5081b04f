"""The thread runtime runs parallel loops for the other compiled modules.

It is the only code with OpenMP in it, and it knows nothing of matrices, arrays or arithmetic.
_runtime.pxd is its interface, and its parts lie in runtime/:

parallel_for.pxi  the parallel loop, and the choice of a team for it
work_ranges.pxi   the job slot, from whose work ranges the threads claim items
pool.pxi          the thread pools, whose workers wait between loops
thread_count.pxi  the adaptive thread count, which drops workers while they slow loops down
signals.pxi       the checks that let Ctrl-C stop a loop
cpu.h, system.h   what the processor, OpenMP and the operating system provide
"""

from libc.stdint cimport INT32_MAX, INT64_MAX, int64_t, uint32_t, uintptr_t
from libc.stdlib cimport calloc

from .atomics cimport *

cdef extern from "runtime/cpu.h" nogil:
    ctypedef struct FloatMode "fm_float_mode":
        pass
    void get_float_mode "fm_get_float_mode" (FloatMode*)
    void set_float_mode "fm_set_float_mode" (const FloatMode*)
    bint FM_OPENMP
    const char* FM_BUILT_SETS
    bint fm_has_avx2()
    bint fm_has_avx512()
    int fm_thread_limit()
    int fm_bound_processors()
    int fm_processors()
    int fm_most_threads()
    int64_t fm_nanoseconds()
    void parallel "fm_parallel" (int threads, void (*body)(void*, int) noexcept nogil, void*)
    int64_t thread_id "fm_thread_id" ()
    int current_core "fm_current_core" ()
    void keep_off "fm_keep_off" (int64_t thread_id, int core)
    void nap "fm_nap" ()
    void pause "fm_pause" ()

cdef enum:
    CACHE_LINE = 64

cdef enum:  # in nanoseconds
    MICROSECOND = 1000
    MILLISECOND = 1000 * MICROSECOND

HAS_OPENMP = FM_OPENMP
BUILT_SETS = FM_BUILT_SETS.decode("ascii").split()


def cpu_instruction_sets():
    """Return the instruction sets that this processor runs, widest first."""
    if fm_has_avx512():
        return ["avx512", "avx2", "baseline"]
    if fm_has_avx2():
        return ["avx2", "baseline"]
    return ["baseline"]


def openmp_limit():
    """Return the calling thread's limit on the size of an OpenMP team."""
    return fm_thread_limit()


def processors():
    """Count the cores that the CPU affinity leaves to the calling thread and its team."""
    return fm_processors()


cdef int64_t nanoseconds() noexcept nogil:
    """Read a monotonic clock."""
    return fm_nanoseconds()


include "runtime/signals.pxi"
include "runtime/work_ranges.pxi"
include "runtime/pool.pxi"
include "runtime/thread_count.pxi"
include "runtime/parallel_for.pxi"
