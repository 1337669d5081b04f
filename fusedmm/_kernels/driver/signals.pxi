# Lets Ctrl-C through. While the main thread works without the GIL, it takes the GIL back now and
# then to run Python's signal handlers. If one raises, every thread of the run stops.

import threading

cdef enum:
    LOOK_EVERY = 100 * MILLISECOND  # a look may wait 5 ms for the GIL

cdef struct Watch:
    int64_t next_look  # INT64_MAX on the threads that Python gives no signals
    int64_t* is_stopped  # shared by the run's threads

cdef extern from * nogil:
    """
    static _Thread_local void *fm_own_watch;
    #define fm_raise_if_set() (PyErr_Occurred() ? -1 : 0)
    """
    void* own_watch "fm_own_watch"

cdef extern from "Python.h":
    # Declared so that the exception stays set, until the run's threads have stopped.
    int run_handlers "PyErr_CheckSignals" () noexcept
    int raise_if_interrupted "fm_raise_if_set" () except -1
    unsigned long thread_ident "PyThread_get_thread_ident" () nogil

cdef unsigned long main_thread = threading.main_thread().ident


def note_main_thread():
    """For a forked child, whose only thread this is."""
    global main_thread
    main_thread = thread_ident()


cdef inline Watch callers_watch(int64_t* is_stopped, int64_t now) noexcept nogil:
    cdef bint is_main = thread_ident() == main_thread
    return Watch(now + LOOK_EVERY if is_main else INT64_MAX, is_stopped)


cdef inline void* start_watching(void* watch) noexcept nogil:
    """Return the watch before: a signal handler may make a call of its own."""
    global own_watch
    own_watch, watch = watch, own_watch
    return watch


cdef void look_at_signals(Watch* watch) noexcept nogil:
    watch.next_look = nanoseconds() + LOOK_EVERY
    with gil:
        if run_handlers() < 0:
            watch.next_look = INT64_MAX
            poke(watch.is_stopped, True)


cdef inline bint goes_on(Watch* watch, int64_t now) noexcept nogil:
    if now >= watch.next_look:
        look_at_signals(watch)
    return not peek(watch.is_stopped)


cdef bint keep_going() noexcept nogil:
    """For an item of a run that may be long. On False it may return at once, with any value."""
    return goes_on(<Watch*>own_watch, nanoseconds())
