# NumPy arrays as the kernels see them.

from cpython.ref cimport Py_INCREF

cdef extern from "numpy/arrayobject.h":
    # It takes over a reference to the dtype.
    object PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int ndim, cnp.npy_intp* shape, cnp.npy_intp* strides,
        void* data, int flags, void* parent,
    )

cdef extern from "runtime/system.h" nogil:
    void prefer_huge_pages "fm_prefer_huge_pages" (void* memory, size_t size)

cdef enum:
    MOST_AXES = 8
    NUMPY_AXES = 32  # the most that every supported version of NumPy takes

cdef double nothing  # what an empty array points at, since NumPy would allocate for a null pointer


cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, cnp.dtype dtype, bint aligns):
    cdef double size = dtype.itemsize
    cdef char* memory = NULL
    cdef int axis
    for axis in range(ndim):
        size *= shape[axis]
    # A small one gains nothing, and NumPy refuses a huge one.
    owner = aligned_bytes(<size_t>size, &memory) if aligns and 16384 <= size < 2.0**53 else None
    cdef int flags = 0 if memory == NULL else cnp.NPY_ARRAY_CARRAY
    Py_INCREF(dtype)
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        cnp.ndarray, dtype, ndim, shape, NULL, memory, flags, NULL
    )
    if owner is not None:
        cnp.set_array_base(array, owner)
    return array


def empty(tuple shape, cnp.dtype dtype):
    """Allocate an array as np.empty does, but aligned to a cache line unless it is small."""
    cdef cnp.npy_intp[MOST_AXES] lengths
    if len(shape) > MOST_AXES:
        return np.empty(shape, dtype)
    for axis, length in enumerate(shape):
        lengths[axis] = length
    return new_array(len(shape), lengths, dtype, True)


def array_over(owner, uintptr_t address, tuple shape, tuple steps, cnp.dtype dtype):
    """View memory that `owner` keeps alive as an array. `steps` are strides in elements."""
    cdef cnp.npy_intp[NUMPY_AXES] lengths, strides
    cdef int axis, ndim = len(shape)
    if ndim > NUMPY_AXES:
        raise ValueError(f"a tensor has {ndim} dimensions; expected at most {NUMPY_AXES}")
    for axis in range(ndim):
        lengths[axis], strides[axis] = shape[axis], steps[axis] * dtype.itemsize
    Py_INCREF(dtype)
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        cnp.ndarray, dtype, ndim, lengths, strides, <void*>address if address else &nothing,
        cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    if not address and cnp.PyArray_SIZE(array):
        raise ValueError(f"a tensor of shape {shape} has no memory; its storage has been freed")
    cnp.set_array_base(array, owner)
    return array


def advise_huge_pages(cnp.ndarray array):
    """Ask for huge pages under a large new array, as NumPy does for its own."""
    if cnp.PyArray_NBYTES(array) >= HUGE_ARRAY:
        prefer_huge_pages(cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))


def has_plain_rows(cnp.ndarray array):
    """Tell whether each row is contiguous, and every element aligned to its size."""
    cdef int axis
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    for axis in range(array.ndim - 1, 0, -1):
        if array.shape[axis] > 1 and array.strides[axis] != size:
            return False
        size *= array.shape[axis]
    return cnp.PyArray_ISALIGNED(array)


def starts_a_line(cnp.ndarray array):
    return <uintptr_t>cnp.PyArray_BYTES(array) % CACHE_LINE == 0


cdef inline Py_ssize_t row_width(cnp.ndarray array) noexcept:
    cdef int axis
    cdef Py_ssize_t width = 1
    for axis in range(1, array.ndim):
        width *= array.shape[axis]
    return width


cdef inline Rows rows_of(cnp.ndarray array) noexcept:
    if array is None:
        return Rows(NULL, 0)
    return Rows(cnp.PyArray_BYTES(array), array.strides[0])


cdef inline Indices indices_of(cnp.ndarray array) noexcept:
    if array is None:
        return Indices(NULL, False)
    return Indices(cnp.PyArray_DATA(array), cnp.PyArray_ITEMSIZE(array) == 8)


cdef void* data_of(array) except? NULL:
    return NULL if array is None else cnp.PyArray_DATA(<cnp.ndarray?>array)


cdef Matrix matrix_of(structure) except *:
    cdef Matrix matrix
    matrix.rows, matrix.columns = structure.shape
    matrix.edges = structure.nnz
    matrix.indptr = indices_of(structure.indptr)
    matrix.indices = indices_of(structure.indices)
    matrix.has_short_indices = cnp.PyArray_ITEMSIZE(<cnp.ndarray?>structure.indices) == 2
    matrix.edge_ids = indices_of(structure.edge_ids)
    return matrix


cdef Values values_of(cnp.ndarray array) noexcept:
    if array is None:
        return Values(NULL, 0, 0, FLOAT32)
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    cdef int doublings = (size >= 2) + (size >= 4) + (size >= 8)
    cdef ValueType type
    if cnp.PyArray_ISBOOL(array):
        type = BOOL
    elif cnp.PyArray_ISINTEGER(array):
        type = <ValueType>((INT8 if cnp.PyArray_ISSIGNED(array) else UINT8) + doublings)
    elif size == 2:
        type = FLOAT16 if cnp.PyArray_ISFLOAT(array) else BFLOAT16
    else:
        type = FLOAT32 if size == 4 else FLOAT64
    return Values(cnp.PyArray_BYTES(array), array.strides[0], array.strides[array.ndim - 1], type)
