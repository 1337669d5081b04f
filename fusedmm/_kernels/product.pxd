# The contract between the driver and _products.pyx, which multiplies a matrix as SciPy stores it.

from libc.stdint cimport int64_t

from .job cimport Indices, Rows, ValueType

# In the order of STORAGES in _core/stored.py.
cdef enum Storage:
    CSR, CSC, COO, BSR, DIA

cdef extern from "products/number.h":
    # What a product computes in. Signed and unsigned integers wrap round alike, and so share one.
    ctypedef enum Number "fm_number":
        SINGLE "FM_SINGLE_REAL"
        DOUBLE "FM_DOUBLE_REAL"
        SINGLE_COMPLEX "FM_SINGLE_COMPLEX"
        DOUBLE_COMPLEX "FM_DOUBLE_COMPLEX"
        TRUTH "FM_TRUTH"
        BITS8 "FM_BITS8"
        BITS16 "FM_BITS16"
        BITS32 "FM_BITS32"
        BITS64 "FM_BITS64"

cdef struct Stored:
    # The kernels trust no index. There are under 2**31 rows and columns.
    Storage storage
    int64_t rows, columns
    int64_t entries  # or blocks, or diagonals
    Indices outer  # indptr, or COO's rows, or the diagonals' offsets
    Indices inner  # the indices, or COO's columns
    int64_t block_rows, block_columns, diagonal_length
    const char* values  # contiguous
    ValueType value_type  # of each half, if the values are complex
    Py_ssize_t value_bytes

cdef struct ProductTask:
    const Stored* matrix
    Number number
    Rows x, out
    Py_ssize_t row_bytes
    int64_t first, end  # the lines of indptr that it reads, or COO's entries, or DIA's rows
    int64_t first_row, end_row  # of the result; it skips the entries of other rows
    bint is_part  # `out` is its own, and only the rows that it reaches are cleared
    int64_t first_reached, end_reached  # which it sets
    bint (*keep_going)() noexcept nogil

cdef struct ProductKernels:
    # False if the structure is broken, or if DIA's padding may have made a NaN.
    bint (*run)(ProductTask* task) noexcept nogil
    # Adds what a part has reached, among these rows, to the result of the first task.
    void (*add_part)(const ProductTask* whole, const ProductTask* part, int64_t first_row,
                     int64_t end_row) noexcept nogil
