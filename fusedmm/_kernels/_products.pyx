"""These serial kernels compute A @ X on a matrix as SciPy stores it, in any kind of number.

A reader for each format (readers.pxi) lists the entries in runs. For each entry a run has a target
row, a source row and a weight (runs.pxi), and sums.pxi adds weight times source to the target. Only
the readers know a format, and only the sums know the kind of number. A product with a vector may
skip the runs (vectors.pxi).

Each row of the result gets its terms in the order in which they are stored, whichever loop adds
them. Time is O((lines + entries) * width). The module is built once for each instruction set.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport (
    UINT32_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.string cimport memcpy, memset

from .job cimport *
from .product cimport *

cdef extern from "products/chunk.h" nogil:
    ctypedef struct chunk "fm_chunk":
        pass
    enum:
        CHUNK_BYTES "FM_CHUNK_BYTES"
    int bytes_of "fm_bytes_of" (Number number)
    chunk zeros "fm_zeros" ()
    chunk load "fm_load_chunk" (const char* source, int size)
    void store "fm_store_chunk" (char* target, chunk a, int size)
    chunk times "fm_times" (Number number, chunk a, chunk b)
    chunk plus "fm_plus" (Number number, chunk a, chunk b)
    chunk scaled "fm_scaled" (Number number, const char* weight, const char* x, int size)
    chunk in_vector_register "fm_in_vector_register" (chunk a)
    chunk gathered "fm_gathered" (const char* x, const uint64_t* indices, int size)
    chunk plus_each "fm_plus_each" (Number number, chunk total, chunk terms)
    chunk first_bytes "fm_first_bytes" (chunk a, int64_t count)
    void fill_indices "fm_fill_indices" (uint32_t* target, uint32_t value, int count)
    void four_from "fm_four_from" (uint32_t* target, uint32_t first, uint32_t step)

cdef extern from "simd/scalar.h" nogil:
    void prefetch "__builtin_prefetch" (const void* address)
    bint likely "fm_likely" (bint condition)
    int64_t in_register "fm_word_in_register" (int64_t word)

include "products/runs.pxi"
include "products/sums.pxi"
include "products/readers.pxi"
include "products/vectors.pxi"


cdef bint run_product(ProductTask* task) noexcept nogil:
    cdef Run run
    cdef bint succeeded
    task.first_reached = task.end_reached = task.first_row
    run.unwatched = 0
    if suits_direct_loop(task):
        succeeded = multiply_directly(task)
    elif task.matrix.storage == COO:
        succeeded = multiply_coordinates(task, &run)
    elif task.matrix.storage == DIA:
        succeeded = multiply_diagonals(task, &run)
    elif task.matrix.storage == BSR:
        succeeded = multiply_blocks(task, &run)
    else:
        succeeded = multiply_compressed(task, &run)
    if succeeded and not task.is_part:
        reach(task, task.first_row, task.end_row)
    return succeeded


cdef void add_part(
    const ProductTask* whole, const ProductTask* part, int64_t first_row, int64_t end_row
) noexcept nogil:
    cdef int64_t row, first = max(first_row, part.first_reached)
    cdef int64_t rows = min(end_row, part.end_reached) - first
    cdef Py_ssize_t size = whole.row_bytes
    if whole.out.stride == size and rows > 0:
        size, rows = size * rows, 1
    for row in range(first, first + rows):
        add_elementwise(whole.number, whole.out.data + row * whole.out.stride, NULL,
                        part.out.data + row * part.out.stride, size)


cdef ProductKernels kernels = ProductKernels(run_product, add_part)
KERNELS = PyCapsule_New(&kernels, "fusedmm.ProductKernels", NULL)
