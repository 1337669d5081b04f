# Sliced ELL. A window's rows are sorted by length, and each slice takes the next few, one to a
# lane. A row that is much longer than those after it has a slice to itself, and fills all lanes.

cdef void sort_by_length(
    const Sliced* sliced, int32_t first, int32_t end, int32_t* rows
) noexcept nogil:
    """Sort the rows, longest first. All those over LONGEST count as equal."""
    cdef uint16_t places[LONGEST + 2]
    cdef uint16_t place = 0
    cdef int32_t row, length
    memset(places, 0, sizeof(places))
    for row in range(first, end):
        places[min(length_of(sliced, row), LONGEST + 1)] += 1
    for length in range(LONGEST + 1, -1, -1):
        places[length], place = place, place + places[length]
    for row in range(first, end):
        length = min(length_of(sliced, row), LONGEST + 1)
        rows[places[length]] = row
        places[length] += 1


cdef Extent cut_window(const Sliced* sliced, Py_ssize_t window, Extent at) noexcept nogil:
    """Add the window's slices and steps to `at`. Once there is room, write them from there on."""
    cdef int32_t rows[WINDOW]
    cdef int32_t first, end, longest, shortest, lane, k = 0, height = sliced.height
    cdef int32_t* ids
    cdef bint is_alone
    first, end = rows_of(sliced, window)
    sort_by_length(sliced, first, end, rows)
    while k < end - first:
        longest = length_of(sliced, rows[k])
        shortest = length_of(sliced, rows[k + height - 1]) if k + height <= end - first else 0
        is_alone = longest > LONGEST or longest - shortest > max(2 * height, longest // 4)
        if sliced.row_ids != NULL:
            ids = sliced.row_ids + at.slices * height
            sliced.steps[at.slices], sliced.first_columns[at.slices] = at.steps, at.lowest
            for lane in range(height):
                ids[lane] = rows[k + lane] if k + lane < end - first else NO_ROW
            if is_alone:
                ids[1] = ALONG_ONE_ROW
        at.slices += 1
        at.steps += (longest - 1) // height + 1 if is_alone else longest
        k += 1 if is_alone else height
    return at


cdef bint measure_rows(void* context, Py_ssize_t window, Py_ssize_t thread) noexcept nogil:
    cdef const Sliced* sliced = <const Sliced*>context
    cdef int32_t first, end, lowest = INT32_MAX, highest = 0
    cdef Py_ssize_t e
    first, end = rows_of(sliced, window)
    for e in range(sliced.indptr[first], sliced.indptr[end]):
        lowest, highest = min(lowest, sliced.indices[e]), max(highest, sliced.indices[e])
    sliced.extents[window] = cut_window(sliced, window, Extent(0, 0, min(lowest, highest), highest))
    return True


ctypedef fused entry:
    int32_t
    float
    double

ctypedef fused slot:
    uint16_t
    uint32_t
    float
    double


cdef inline void deal(
    const Sliced* sliced, Py_ssize_t window, const entry* entries, slot* slots, int32_t origin
) noexcept nogil:
    """Put each edge's column, less `origin`, or its value, in its slot."""
    cdef Py_ssize_t which, lane, k, length, room, stride, height = sliced.height
    cdef const int32_t* ids
    cdef const entry* source
    cdef slot* target
    for which in range(sliced.extents[window].slices, sliced.extents[window + 1].slices):
        ids = sliced.row_ids + which * height
        stride = 1 if ids[1] == ALONG_ONE_ROW else height
        room = (<Py_ssize_t>sliced.steps[which + 1] - sliced.steps[which]) * height // stride
        for lane in range(stride):
            length = 0 if ids[lane] == NO_ROW else length_of(sliced, ids[lane])
            source = entries + sliced.indptr[max(ids[lane], 0)]
            target = slots + sliced.steps[which] * height + lane
            for k in range(length):
                if entry is int32_t:
                    target[k * stride] = <slot>(source[k] - origin)
                elif slot is float or slot is double:
                    target[k * stride] = as_slot(source[k], target)
            for k in range(length, room):
                target[k * stride] = <slot>(-0.0)


cdef bint place_rows(void* context, Py_ssize_t window, Py_ssize_t thread) noexcept nogil:
    cut_window(<const Sliced*>context, window, (<const Sliced*>context).extents[window])
    return True


cdef bint deal_columns(void* context, Py_ssize_t window, Py_ssize_t thread) noexcept nogil:
    cdef const Sliced* sliced = <const Sliced*>context
    if sliced.has_short_columns:
        deal(sliced, window, sliced.indices, <uint16_t*>sliced.columns,
             sliced.extents[window].lowest)
    else:
        deal(sliced, window, sliced.indices, <uint32_t*>sliced.columns, 0)
    return True


cdef bint deal_values(void* context, Py_ssize_t window, Py_ssize_t thread) noexcept nogil:
    cdef const Sliced* sliced = <const Sliced*>context
    if sliced.given_size == 4:
        deal(sliced, window, <const float*>sliced.values, <float*>sliced.slots, 0)
    elif sliced.stored_size == 4:
        deal(sliced, window, <const double*>sliced.values, <float*>sliced.slots, 0)
    else:
        deal(sliced, window, <const double*>sliced.values, <double*>sliced.slots, 0)
    return True


cdef class Slices(Builder):
    """This builds slices of rows of similar length.

    Columns are 16 bits, counted from the slice's first column, if every window allows it.
    """

    cdef readonly object row_ids, first_columns

    def __init__(self, indptr, indices, int height, thread_limit):
        cdef Sliced* sliced = &self.sliced
        cdef Extent total = self.measure(measure_rows, indptr, indices, height, thread_limit)
        sliced.has_short_columns = total.highest < 2**16
        dtype = np.dtype(np.uint16 if sliced.has_short_columns else np.int32)
        self.columns = empty((total.steps, height), dtype)
        self.row_ids = np.empty((total.slices, height), np.int32)
        self.first_columns = np.empty(total.slices, np.int32)
        sliced.columns, sliced.row_ids = data_of(self.columns), <int32_t*>data_of(self.row_ids)
        sliced.first_columns = <int32_t*>data_of(self.first_columns)
        run_team(place_rows, sliced, sliced.windows, self.team(thread_limit))
        run_team(deal_columns, sliced, sliced.windows, self.team(thread_limit))

    def arrange(self, values, thread_limit):
        """Put contiguous float32 or float64 values, which are in CSR's order, each in its slot."""
        return self.arrange_by(deal_values, values, thread_limit)


def slice_padding(indptr, indices, int height, Py_ssize_t every):
    """Estimate the empty slots for each edge, from one window out of `every`."""
    return sampled_padding(measure_rows, indptr, indices, height, every * WINDOW, WINDOW)
