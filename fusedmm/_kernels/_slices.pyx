"""This builds the formats that stages/slices.pxi reads, from a checked matrix with int32 indices.

A slice has `height` lanes, and a step has one slot for each. The rows are taken in windows, which
are laid out by themselves: one run of the team counts their steps, and the next fills them.
"""

from libc.float cimport FLT_MIN
from libc.math cimport fabs
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint16_t, uint32_t
from libc.string cimport memset

from ._driver cimport data_of
from ._runtime cimport Team, run_team, team_for
from .job cimport ALONG_ONE_ROW, NO_ROW

import numpy as np

from ._driver import empty

ctypedef fused value_type:
    float
    double

ctypedef fused stored:
    float
    double

cdef enum:
    WINDOW = 1024  # rows; they are sorted only this locally, to keep their neighbours' reuse
    LONGEST = 256  # a longer row would leave the other lanes idle
    EDGES_PER_THREAD = 16384
    CHECKED_VALUES = 4096  # in one item

LONGEST_SLICED = LONGEST

cdef struct Extent:
    # Of one window; then, for the first two, of all windows before it.
    int64_t slices, steps
    int32_t lowest, highest  # columns

cdef struct Sliced:
    int64_t rows
    Py_ssize_t windows
    int height
    const int32_t* indptr
    const int32_t* indices
    Extent* extents
    int32_t* steps  # the slices' indptr
    void* columns
    int32_t* row_ids
    int32_t* first_columns
    bint has_short_columns

    const void* values
    void* slots
    int given_size, stored_size


cdef inline (int32_t, int32_t) rows_of(const Sliced* sliced, Py_ssize_t window) noexcept nogil:
    return <int32_t>(window * WINDOW), <int32_t>min((window + 1) * WINDOW, sliced.rows)


cdef inline int32_t length_of(const Sliced* sliced, int32_t row) noexcept nogil:
    return sliced.indptr[row + 1] - sliced.indptr[row]


cdef inline stored as_slot(value_type value, const stored* kind) noexcept nogil:
    """Convert a value for its slot. -0.0 marks padding, so an edge's becomes 0.0.

    No sum can tell the two apart.
    """
    return <stored>value if value != 0 else 0


cdef Sliced layout_of(indptr, indices, int height) except *:
    cdef Sliced sliced
    memset(&sliced, 0, sizeof(sliced))
    sliced.rows, sliced.height = len(indptr) - 1, height
    sliced.windows = (sliced.rows + WINDOW - 1) // WINDOW
    sliced.indptr, sliced.indices = <int32_t*>data_of(indptr), <int32_t*>data_of(indices)
    return sliced


cdef bint fits_float32(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Sliced* sliced = <const Sliced*>context
    cdef const double* values = <const double*>sliced.values + item * CHECKED_VALUES
    cdef int64_t k, left = sliced.indptr[sliced.rows] - item * CHECKED_VALUES
    cdef double value, error = 0
    for k in range(min(left, <int64_t>CHECKED_VALUES)):
        value = values[k]
        # A subnormal float might be flushed.
        error = 1 if (<float>value != value) | ((fabs(value) < FLT_MIN) & (value != 0)) else error
    return error == 0


cdef class Builder:
    cdef Sliced sliced
    cdef object source, extents
    cdef readonly object steps, columns

    cdef Team team(self, thread_limit) except *:
        return team_for(self.sliced.indptr[self.sliced.rows] // EDGES_PER_THREAD, thread_limit)

    cdef Extent measure(
        self, bint (*work)(void*, Py_ssize_t, Py_ssize_t) noexcept nogil, indptr, indices,
        int height, thread_limit,
    ) except *:
        """Return the totals, with the widest span of columns in `highest`."""
        cdef Sliced* sliced = &self.sliced
        cdef Extent own, total = Extent(0, 0, 0, 0)
        cdef Py_ssize_t window
        self.sliced, self.source = layout_of(indptr, indices, height), (indptr, indices)
        self.extents = np.zeros((sliced.windows + 1) * sizeof(Extent), np.uint8)
        sliced.extents = <Extent*>data_of(self.extents)
        run_team(work, sliced, sliced.windows, self.team(thread_limit))
        for window in range(sliced.windows + 1):
            own = sliced.extents[window]
            sliced.extents[window].slices, sliced.extents[window].steps = total.slices, total.steps
            total.slices, total.steps = total.slices + own.slices, total.steps + own.steps
            total.highest = max(total.highest, own.highest - own.lowest)
        self.steps = np.zeros(total.slices + 1, np.int32)
        sliced.steps = <int32_t*>data_of(self.steps)
        sliced.steps[total.slices] = <int32_t>total.steps
        return total

    cdef object arrange_by(
        self, bint (*work)(void*, Py_ssize_t, Py_ssize_t) noexcept nogil, values, thread_limit
    ):
        """Put the values in their slots, with float64 as float32 if that is exact.

        The products are bound by memory, so the smaller type is faster.
        """
        cdef Sliced sliced = self.sliced
        cdef Team team = self.team(thread_limit)
        sliced.values, sliced.given_size = data_of(values), values.itemsize
        cdef bint is_single = sliced.given_size == 4 or (
            fits_float32(&sliced, 0, 0)
            and run_team(fits_float32, &sliced, len(values) // CHECKED_VALUES + 1, team)
        )
        size = sliced.extents[sliced.windows].steps * sliced.height
        slots = empty((size,), np.dtype(np.float32 if is_single else np.float64))
        sliced.slots, sliced.stored_size = data_of(slots), slots.itemsize
        run_team(work, &sliced, sliced.windows, team)
        return slots


cdef double sampled_padding(
    bint (*work)(void*, Py_ssize_t, Py_ssize_t) noexcept nogil, indptr, indices, int height,
    Py_ssize_t every, int rows,
) except? -1:
    """Estimate the empty slots for each edge, from `rows` rows out of every `every`."""
    cdef Sliced whole = layout_of(indptr, indices, height), sample = whole
    cdef Extent extent
    cdef int64_t slots = 0, edges = 0, first = min(every // 2 // rows * rows, whole.rows - 1)
    sample.extents = &extent
    while first < whole.rows:
        sample.indptr, sample.rows = whole.indptr + first, min(<int64_t>rows, whole.rows - first)
        work(&sample, 0, 0)
        slots += extent.steps * height
        edges += sample.indptr[sample.rows] - sample.indptr[0]
        first += every
    return <double>slots / edges - 1 if edges else height - 1


include "formats/sliced_rows.pxi"
include "formats/sliced_diagonals.pxi"
