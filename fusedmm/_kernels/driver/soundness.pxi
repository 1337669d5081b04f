# Checks a whole structure, for the code that then trusts every index.

cdef enum:
    CHECKED_INDICES = 1 << 17  # in one item

ctypedef fused index:
    int32_t
    int64_t


cdef inline bint are_sound(
    const index* words, int64_t first, int64_t end, bint is_indptr, index highest
) noexcept nogil:
    """Check a stretch of indptr or indices by sign bits, which every instruction set can gather."""
    cdef index signs = 0
    cdef int64_t k
    for k in range(first, end if is_indptr else first):
        signs |= words[k + 1] | <index>(<uint64_t>words[k + 1] - <uint64_t>words[k])
    for k in range(first, first if is_indptr else end):
        signs |= words[k] | <index>(<uint64_t>highest - <uint64_t>words[k])
    return signs >= 0


cdef bint check_part(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Matrix* matrix = <const Matrix*>context
    cdef int64_t first = item * CHECKED_INDICES, end = first + CHECKED_INDICES
    cdef int64_t highest = matrix.columns - 1, last_row = min(end, matrix.rows)
    cdef bint rises
    if matrix.indptr.wide:
        rises = are_sound(<const int64_t*>matrix.indptr.data, first, last_row, True, <int64_t>0)
    else:
        rises = are_sound(<const int32_t*>matrix.indptr.data, first, last_row, True, <int32_t>0)
    end = min(end, matrix.edges)
    if matrix.indices.wide:
        return rises and are_sound(<const int64_t*>matrix.indices.data, first, end, False, highest)
    return rises and are_sound(
        <const int32_t*>matrix.indices.data, first, end, False, <int32_t>min(highest, INT32_MAX)
    )


def is_sound(structure, thread_limit):
    """Tell whether indptr, which starts at 0, never falls, and every column is in range."""
    cdef Matrix matrix = matrix_of(structure)
    cdef Py_ssize_t items = max(matrix.rows, matrix.edges) // CHECKED_INDICES + 1
    return run_team(check_part, &matrix, items, team_for(items // 2, thread_limit))
