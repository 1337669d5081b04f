# Runs a kernel that an agent wrote. _search/contract.h is the other side of this.

cdef struct WrittenCall:
    const void* layout
    const void* x
    const void* y
    void* out
    char* shared
    char* scratch
    int64_t scratch_stride, phase


def run_written(
    uintptr_t entry, uintptr_t layout, tuple tasks, cnp.ndarray x, cnp.ndarray y, cnp.ndarray out,
    int64_t shared_bytes, int64_t scratch_bytes, thread_limit, cnp.ndarray memory=None,
):
    """Run each phase's tasks. The arrays are contiguous, and the sizes whole cache lines.

    `memory` has the shared bytes, then each thread's scratch. Without it, a workspace is borrowed.
    """
    cdef WrittenCall call = WrittenCall(
        <const void*>layout, data_of(x), data_of(y), data_of(out), <char*>data_of(memory), NULL,
        scratch_bytes, 0,
    )
    cdef Team team = team_for(max(tasks), thread_limit)
    workspace = None
    if memory is None and shared_bytes + scratch_bytes:
        workspace = borrow_workspace(shared_bytes + team.threads * scratch_bytes, &call.shared)
    call.scratch = call.shared + shared_bytes
    for count in tasks:
        if count:
            run_team(<Work>entry, &call, count, team)
        call.phase += 1
    return_workspace(workspace)
