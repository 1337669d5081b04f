# Cuts a matrix into tasks of about equal rows plus edges. The cuts depend on the matrix and the
# width, never on the threads: that is what makes the bits independent of the thread count.

from libc.stdint cimport int64_t

from .job cimport Matrix, Task, index_at

cdef enum:
    ROW_COST = 3  # in edges: a row ends in a mispredicted branch and a write
    TARGET_TASKS = 512  # also bounds the memory for the partial results of split rows
    ENOUGH_TASKS = 128  # to balance the threads; more are cut only if each stays long
    LONG_TASK = 8  # times the smallest, from where cutting and starting a task costs under 1%
    MIN_TASK_ELEMENTS = 65536
    MIN_TASK_COST = 128
    MAX_TASK_ELEMENTS = 1 << 26  # Ctrl-C is seen between tasks


cdef inline int64_t total_cost(const Matrix* matrix) noexcept nogil:
    return matrix.edges + ROW_COST * matrix.rows


cdef inline int64_t smallest_cost(Py_ssize_t width) noexcept nogil:
    return max(MIN_TASK_ELEMENTS // max(width, 16), <Py_ssize_t>MIN_TASK_COST)


cdef inline int64_t task_cost(const Matrix* matrix, Py_ssize_t width) noexcept nogil:
    cdef int64_t most = MAX_TASK_ELEMENTS // max(width, 16)
    cdef int64_t least = smallest_cost(width), total = total_cost(matrix)
    return max(least, min(total // ENOUGH_TASKS, LONG_TASK * least),
               min(total // TARGET_TASKS, most))


cdef inline Py_ssize_t most_tasks(int64_t total, int64_t cost) noexcept nogil:
    # Any two neighbouring tasks together cost more than `cost`, but for a few next to pieces.
    return 3 * (total // cost) + 3


cdef inline int64_t last_row_within(
    const Matrix* matrix, int64_t row, int64_t edge, int64_t cost
) noexcept nogil:
    """Find the last row boundary within `cost` of that row and edge, or else return row + 1."""
    cdef int64_t low = row + 1, high = min(matrix.rows, row + cost // ROW_COST), middle
    cdef int64_t goal = edge + ROW_COST * row + cost
    while low < high:
        middle = high - (high - low) // 2
        if index_at(matrix.indptr, middle) <= goal - ROW_COST * middle:
            low = middle
        else:
            high = middle - 1
    return low


cdef inline Py_ssize_t cut_tasks(
    const Matrix* matrix, int64_t row, int64_t edge, int64_t cost, Task* tasks, Py_ssize_t room
) noexcept nogil:
    """Cut from that row and its first edge on. Return the count, or -1 if indptr is broken."""
    cdef Py_ssize_t count = 0
    cdef int64_t end_row, end_edge, pieces, piece, length
    while row < matrix.rows:
        end_row = last_row_within(matrix, row, edge, cost)
        end_edge = index_at(matrix.indptr, end_row)
        if end_edge < edge or end_edge > matrix.edges:
            return -1
        length = end_edge - edge
        pieces = (length + cost - 1) // cost if length > 2 * cost else 1
        if count + pieces > room:
            return -1
        for piece in range(pieces):
            tasks[count] = Task(
                row, end_row, edge + length * piece // pieces,
                edge + length * (piece + 1) // pieces, pieces > 1, NULL, count,
            )
            count += 1
        row = end_row
        edge = end_edge
    return count
