# Lets Ctrl-C through. While the main thread works without the GIL, it takes the GIL back now and
# then to run Python's signal handlers. If one raises, every thread of the loop stops.

import threading

cdef enum:
    CHECK_INTERVAL = 100 * MILLISECOND  # a check may wait 5 ms for the GIL

cdef struct SignalCheck:
    int64_t next_time  # INT64_MAX on the threads that Python gives no signals
    int64_t* is_stopped  # shared by the loop's threads

cdef extern from * nogil:
    """
    static _Thread_local void *fm_current_check;
    #define fm_raise_if_set() (PyErr_Occurred() ? -1 : 0)
    """
    void* current_check "fm_current_check"

cdef extern from "Python.h":
    # Declared so that the exception stays set, until the loop's threads have stopped.
    int run_handlers "PyErr_CheckSignals" () noexcept
    int raise_if_set "fm_raise_if_set" () except -1
    unsigned long thread_ident "PyThread_get_thread_ident" () nogil

cdef unsigned long main_thread = threading.main_thread().ident


def note_main_thread():
    """Record that this is the main thread, as it is in a forked child."""
    global main_thread
    main_thread = thread_ident()


cdef inline SignalCheck callers_check(int64_t* is_stopped, int64_t now) noexcept nogil:
    cdef bint is_main = thread_ident() == main_thread
    return SignalCheck(now + CHECK_INTERVAL if is_main else INT64_MAX, is_stopped)


cdef inline void* swap_check(void* check) noexcept nogil:
    """Install this thread's check, and return the last: a signal handler may start a loop too."""
    global current_check
    current_check, check = check, current_check
    return check


cdef void handle_signals(SignalCheck* check) noexcept nogil:
    check.next_time = nanoseconds() + CHECK_INTERVAL
    with gil:
        if run_handlers() < 0:
            check.next_time = INT64_MAX
            poke(check.is_stopped, True)


cdef inline bint may_continue(SignalCheck* check, int64_t now) noexcept nogil:
    if now >= check.next_time:
        handle_signals(check)
    return not peek(check.is_stopped)


cdef bint keep_going() noexcept nogil:
    """Tell a long item whether to go on. On False it may return at once, with any value."""
    return may_continue(<SignalCheck*>current_check, nanoseconds())


cdef int raise_if_interrupted() except -1:
    """Raise the exception of a signal handler that stopped a loop, if there is one."""
    return raise_if_set()
