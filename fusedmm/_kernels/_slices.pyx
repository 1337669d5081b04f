"""Builds the layouts that slices.pxi reads, from a checked matrix with int32 indices.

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

ctypedef fused given:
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

cdef struct Layout:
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


cdef inline (int32_t, int32_t) rows_of(const Layout* layout, Py_ssize_t window) noexcept nogil:
    return <int32_t>(window * WINDOW), <int32_t>min((window + 1) * WINDOW, layout.rows)


cdef inline int32_t length_of(const Layout* layout, int32_t row) noexcept nogil:
    return layout.indptr[row + 1] - layout.indptr[row]


cdef inline stored as_slot(given value, const stored* kind) noexcept nogil:
    """-0.0 marks padding, so an edge's becomes 0.0, which no sum can tell apart."""
    return <stored>value if value != 0 else 0


cdef Layout layout_of(indptr, indices, int height) except *:
    cdef Layout layout
    memset(&layout, 0, sizeof(layout))
    layout.rows, layout.height = len(indptr) - 1, height
    layout.windows = (layout.rows + WINDOW - 1) // WINDOW
    layout.indptr, layout.indices = <int32_t*>data_of(indptr), <int32_t*>data_of(indices)
    return layout


cdef bint fits_float32(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const Layout* layout = <const Layout*>context
    cdef const double* values = <const double*>layout.values + item * CHECKED_VALUES
    cdef int64_t k, left = layout.indptr[layout.rows] - item * CHECKED_VALUES
    cdef double value, error = 0
    for k in range(min(left, <int64_t>CHECKED_VALUES)):
        value = values[k]
        # A subnormal float might be flushed.
        error = 1 if (<float>value != value) | ((fabs(value) < FLT_MIN) & (value != 0)) else error
    return error == 0


cdef class Builder:
    cdef Layout layout
    cdef object source, extents
    cdef readonly object steps, columns

    cdef Team team(self, thread_limit) except *:
        return team_for(self.layout.indptr[self.layout.rows] // EDGES_PER_THREAD, thread_limit)

    cdef Extent measure(
        self, bint (*work)(void*, Py_ssize_t, Py_ssize_t) noexcept nogil, indptr, indices,
        int height, thread_limit,
    ) except *:
        """Return the totals, with the widest span of columns in `highest`."""
        cdef Layout* layout = &self.layout
        cdef Extent own, total = Extent(0, 0, 0, 0)
        cdef Py_ssize_t window
        self.layout, self.source = layout_of(indptr, indices, height), (indptr, indices)
        self.extents = np.zeros((layout.windows + 1) * sizeof(Extent), np.uint8)
        layout.extents = <Extent*>data_of(self.extents)
        run_team(work, layout, layout.windows, self.team(thread_limit))
        for window in range(layout.windows + 1):
            own = layout.extents[window]
            layout.extents[window].slices, layout.extents[window].steps = total.slices, total.steps
            total.slices, total.steps = total.slices + own.slices, total.steps + own.steps
            total.highest = max(total.highest, own.highest - own.lowest)
        self.steps = np.zeros(total.slices + 1, np.int32)
        layout.steps = <int32_t*>data_of(self.steps)
        layout.steps[total.slices] = <int32_t>total.steps
        return total

    cdef object arrange_by(
        self, bint (*work)(void*, Py_ssize_t, Py_ssize_t) noexcept nogil, values, thread_limit
    ):
        """The products are bound by memory, so float64 is stored as float32 if that is exact."""
        cdef Layout layout = self.layout
        cdef Team team = self.team(thread_limit)
        layout.values, layout.given_size = data_of(values), values.itemsize
        cdef bint is_single = layout.given_size == 4 or (
            fits_float32(&layout, 0, 0)
            and run_team(fits_float32, &layout, len(values) // CHECKED_VALUES + 1, team)
        )
        size = layout.extents[layout.windows].steps * layout.height
        slots = empty((size,), np.dtype(np.float32 if is_single else np.float64))
        layout.slots, layout.stored_size = data_of(slots), slots.itemsize
        run_team(work, &layout, layout.windows, team)
        return slots


cdef double sampled_padding(
    bint (*work)(void*, Py_ssize_t, Py_ssize_t) noexcept nogil, indptr, indices, int height,
    Py_ssize_t every, int rows,
) except? -1:
    """Empty slots for each edge, in `rows` rows out of every `every`."""
    cdef Layout whole = layout_of(indptr, indices, height), sample = whole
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


include "layouts/sliced_rows.pxi"
include "layouts/sliced_diagonals.pxi"
