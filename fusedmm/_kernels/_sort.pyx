"""Groups edges by row."""

from libc.stdint cimport int32_t, int64_t, uint64_t

ctypedef fused index:
    int32_t
    int64_t


cdef bint counting_sort(
    const index[::1] rows, const index[::1] columns,
    index[::1] indptr, index[::1] indices, index[::1] edge_ids,
) noexcept nogil:
    cdef Py_ssize_t e, row, edges = rows.shape[0], row_count = indptr.shape[0] - 2
    cdef index place
    for e in range(edges):
        row = rows[e]
        if <uint64_t>row >= <uint64_t>row_count:
            return False
        indptr[row + 2] += 1
    for row in range(row_count):
        indptr[row + 2] += indptr[row + 1]
    # Each row's start, kept one entry late, advances to its end.
    for e in range(edges):
        row = rows[e]
        if <uint64_t>row >= <uint64_t>row_count or indptr[row + 1] >= edges:
            return False  # another thread changed the matrix
        place = indptr[row + 1]
        indptr[row + 1] = place + 1
        indices[place] = columns[e]
        edge_ids[place] = <index>e
    return True


def group_by_row(
    const index[::1] rows, const index[::1] columns,
    index[::1] indptr, index[::1] indices, index[::1] edge_ids,
):
    """Sort stably, in O(rows + edges). Return False if a row is out of range.

    `indptr` comes zeroed, with one spare entry at its end.
    """
    cdef bint in_range
    with nogil:
        in_range = counting_sort(rows, columns, indptr, indices, edge_ids)
    return in_range
