# Sliced diagonals. A slice is `height` neighbouring rows, and each diagonal that crosses it has a
# step, of which only the first column is stored. No row is longer than LONGEST.

cdef enum:
    MOST_STEPS = 16 * LONGEST  # of a slice
    TABLE_BITS = 13

cdef struct Crossings:
    Py_ssize_t steps
    int32_t first_columns[MOST_STEPS]
    uint16_t last_lanes[MOST_STEPS]  # that each step has an edge in
    uint16_t places[MOST_STEPS]  # of each step, in the table
    uint16_t edge_slots[MOST_STEPS]
    uint16_t table[1 << TABLE_BITS]  # a step plus 1, by the hash of its first column


cdef inline bint is_regular(const Sliced* sliced, int32_t row, int32_t end) noexcept nogil:
    """Tell whether each row is the one before, moved by a column, as in most of a stencil."""
    cdef const int32_t* indptr = sliced.indptr
    cdef int32_t length = length_of(sliced, row), differs = end - row - sliced.height
    cdef Py_ssize_t k
    for k in range(row + 1, end):
        differs |= indptr[k + 1] - indptr[k] - length
    if differs:
        return False
    for k in range(indptr[row + 1], indptr[end]):
        differs |= sliced.indices[k] - sliced.indices[k - length] - 1
    return not differs


cdef void find_crossings(
    const Sliced* sliced, int32_t row, int32_t end, Crossings* found
) noexcept nogil:
    cdef Py_ssize_t lane, e, step, count = 0, edges = 0
    cdef int32_t column
    cdef uint32_t place
    for lane in range(end - row):
        for e in range(sliced.indptr[row + lane], sliced.indptr[row + lane + 1]):
            column = sliced.indices[e] - lane
            place = <uint32_t>column * 0x9E3779B1U >> (32 - TABLE_BITS)
            step = found.table[place] - 1
            while step >= 0 and (
                found.first_columns[step] != column or found.last_lanes[step] == lane  # duplicate
            ):
                place = (place + 1) % (1 << TABLE_BITS)
                step = found.table[place] - 1
            if step < 0:
                step, count = count, count + 1
                found.table[place], found.places[step] = count, place
                found.first_columns[step] = column
            found.last_lanes[step], found.edge_slots[edges] = lane, step * sliced.height + lane
            edges += 1
    for step in range(count):
        found.table[found.places[step]] = 0
    found.steps = count


cdef bint walk_diagonals(void* context, Py_ssize_t window, Py_ssize_t thread) noexcept nogil:
    """Count the window's slices and steps. Once there is room, write them instead."""
    cdef const Sliced* sliced = <const Sliced*>context
    cdef bint writes = sliced.columns != NULL
    cdef Extent at = sliced.extents[window] if writes else Extent(0, 0, 0, 0)
    cdef Crossings found
    cdef const int32_t* columns
    cdef int32_t row, end, stop, step, steps
    memset(found.table, 0, sizeof(found.table))
    row, end = rows_of(sliced, window)
    while row < end:
        stop = row + min(sliced.height, end - row)
        columns, steps = sliced.indices + sliced.indptr[row], length_of(sliced, row)
        if not is_regular(sliced, row, stop):
            find_crossings(sliced, row, stop, &found)
            columns, steps = found.first_columns, <int32_t>found.steps
        if writes:
            sliced.steps[at.slices] = <int32_t>at.steps
            for step in range(steps):
                (<int32_t*>sliced.columns)[at.steps + step] = columns[step]
        at.slices, at.steps, row = at.slices + 1, at.steps + steps, stop
    if not writes:
        sliced.extents[window] = at
    return True


cdef inline void lay_values(
    const Sliced* sliced, Py_ssize_t window, const value_type* values, stored* slots
) noexcept nogil:
    cdef Py_ssize_t k, lane, steps, height = sliced.height
    cdef Crossings found
    cdef const value_type* source
    cdef int32_t row, end, stop
    memset(found.table, 0, sizeof(found.table))
    row, end = rows_of(sliced, window)
    slots += sliced.extents[window].steps * height
    while row < end:
        stop, source = row + min(sliced.height, end - row), values + sliced.indptr[row]
        if is_regular(sliced, row, stop):
            steps = length_of(sliced, row)
            for k in range(steps):
                for lane in range(height):
                    slots[k * height + lane] = as_slot(source[lane * steps + k], slots)
        else:
            find_crossings(sliced, row, stop, &found)
            steps = found.steps
            for k in range(steps * height):
                slots[k] = -0.0
            for k in range(sliced.indptr[stop] - sliced.indptr[row]):
                slots[found.edge_slots[k]] = as_slot(source[k], slots)
        slots, row = slots + steps * height, stop


cdef bint lay_diagonal_values(void* context, Py_ssize_t window, Py_ssize_t thread) noexcept nogil:
    cdef const Sliced* sliced = <const Sliced*>context
    if sliced.given_size == 4:
        lay_values(sliced, window, <const float*>sliced.values, <float*>sliced.slots)
    elif sliced.stored_size == 4:
        lay_values(sliced, window, <const double*>sliced.values, <float*>sliced.slots)
    else:
        lay_values(sliced, window, <const double*>sliced.values, <double*>sliced.slots)
    return True


cdef bint measure_if_short(void* context, Py_ssize_t window, Py_ssize_t thread) noexcept nogil:
    """Measure a window of a sample. One with too long a row counts as having no diagonals."""
    cdef const Sliced* sliced = <const Sliced*>context
    cdef int32_t row
    for row in range(sliced.rows):
        if length_of(sliced, row) > LONGEST:
            sliced.extents.steps = sliced.indptr[sliced.rows] - sliced.indptr[0]
            return True
    return walk_diagonals(context, window, thread)


cdef class Diagonals(Builder):
    def __init__(self, indptr, indices, int height, thread_limit):
        cdef Extent total = self.measure(walk_diagonals, indptr, indices, height, thread_limit)
        self.columns = np.empty(total.steps, np.int32)
        self.sliced.columns = data_of(self.columns)
        run_team(walk_diagonals, &self.sliced, self.sliced.windows, self.team(thread_limit))

    def arrange(self, values, thread_limit):
        """Put contiguous float32 or float64 values, which are in CSR's order, each in its slot."""
        return self.arrange_by(lay_diagonal_values, values, thread_limit)


def diagonal_padding(indptr, indices, int height, Py_ssize_t every):
    """Estimate the empty slots for each edge, from one slice out of `every`."""
    return sampled_padding(measure_if_short, indptr, indices, height, every * height, height)
