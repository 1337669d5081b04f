# The package's one parallel loop.
#
# Each thread starts on its own run of consecutive items, then helps the others. Dealing items
# out in turn would make threads fault on the same fresh huge page of the output, and both clear it.

cdef struct Share:
    Py_ssize_t next, end
    bint failed
    char padding[2 * CACHE_LINE]


cdef void work_through(
    Work work, void* context, Share* shares, Py_ssize_t threads, Py_ssize_t thread,
    const fenv_t* callers,
) noexcept nogil:
    cdef Py_ssize_t turn, item
    cdef Share* share
    cdef fenv_t own
    # Rounding and flush-to-zero are per thread; the bits must not depend on who does an item.
    fegetenv(&own)
    fesetenv(callers)
    for turn in range(threads):
        share = shares + (thread + turn) % threads
        item = take_next(&share.next)
        while item < share.end:
            if not work(context, item, thread):
                shares[thread].failed = True
            item = take_next(&share.next)
    fesetenv(&own)


cdef bint work_together(
    Work work, void* context, Py_ssize_t items, int threads, Share* shares
) noexcept nogil:
    """Do every item once. Return whether all succeeded. `shares` has room for each thread."""
    cdef Py_ssize_t item, thread
    cdef bint succeeded = True
    cdef fenv_t callers
    if threads == 1:  # must not touch OpenMP: this may be a forked child
        for item in range(items):
            succeeded = succeeded and work(context, item, 0)
        return succeeded

    for thread in range(threads):
        shares[thread].next = items * thread // threads
        shares[thread].end = items * (thread + 1) // threads
        shares[thread].failed = False
    fegetenv(&callers)
    for thread in prange(threads, num_threads=threads, schedule="static"):
        work_through(work, context, shares, threads, thread, &callers)
    for thread in range(threads):
        succeeded = succeeded and not shares[thread].failed
    return succeeded


cdef bint run_team(Work work, void* context, Py_ssize_t items, int threads) except -1:
    cdef Share* shares = NULL
    if threads > 1:
        owner = aligned_bytes(threads * sizeof(Share), <char**>&shares)  # no-cython-lint
    with nogil:
        return work_together(work, context, items, threads, shares)
