# Runs a kernel that an agent wrote. _tuning/search/contract.h is the other side of this.

cdef struct WrittenCall:
    const void* layout
    const void* x
    const void* y
    void* out
    char* shared
    char* scratch
    int64_t scratch_stride, phase
    # The written code sees only the members above.
    Work entry
    uint8_t* is_started  # for each thread; NULL if the kernel has no step for a thread's start


cdef bint run_written_task(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef const WrittenCall* call = <const WrittenCall*>context
    cdef WrittenCall start
    if call.is_started != NULL and not call.is_started[thread]:
        start = call[0]
        start.phase, call.is_started[thread] = -1, True
        call.entry(&start, 0, thread)
    return call.entry(context, task, thread)


def run_written(
    uintptr_t entry, uintptr_t layout, tuple tasks, cnp.ndarray x, cnp.ndarray y, cnp.ndarray out,
    int64_t shared_bytes, int64_t scratch_bytes, bint starts_threads, thread_limit,
    cnp.ndarray memory=None,
):
    """Run each phase's tasks. The arrays are contiguous, and the sizes whole cache lines.

    `memory` has the shared bytes, then each thread's scratch. Without it, they are allocated.
    """
    cdef WrittenCall call = WrittenCall(
        <const void*>layout, data_of(x), data_of(y), data_of(out), <char*>data_of(memory), NULL,
        scratch_bytes, 0, <Work>entry, NULL,
    )
    cdef Team team = team_for(max(tasks), thread_limit)
    started = np.zeros(team.threads, np.uint8) if starts_threads else None
    call.is_started = <uint8_t*>data_of(started)
    if memory is None and shared_bytes + scratch_bytes:
        size = shared_bytes + team.threads * scratch_bytes
        owner = aligned_bytes(size, &call.shared)  # no-cython-lint
    call.scratch = call.shared + shared_bytes
    for count in tasks:
        if count:
            run_team(run_written_task, &call, count, team)
        call.phase += 1
