# Short ways for small calls, on which Python's checks would take most of the time. They take only
# operands that need no conversion, and run the job that `run` would. For anything else, and for a
# broken matrix, they return None, and the long way gives the result or the error.

cdef struct Repeat:
    Job job
    int64_t least_task_cost
    int dtype, ndim, out_ndim
    cnp.npy_intp out_rows
    bint reads_x


cdef inline bint is_plain(given, int ndim) noexcept:
    return (
        cnp.PyArray_CheckExact(given) and cnp.PyArray_NDIM(given) == ndim
        and cnp.PyArray_ISCARRAY_RO(given) and cnp.PyArray_ISNOTSWAPPED(given)
    )


cdef inline bint are_plain_indices(given) noexcept:
    return is_plain(given, 1) and cnp.PyArray_ISSIGNED(given) and cnp.PyArray_ITEMSIZE(given) >= 4


cdef object multiply(kernel, Repeat* call, cnp.ndarray x, cnp.ndarray y, thread_limit):
    cdef Job* job = &call.job
    cdef cnp.npy_intp[2] shape = [call.out_rows, job.width]
    # A vector that owns its memory is one that NumPy may reuse as a temporary.
    cdef cnp.ndarray out = new_array(call.out_ndim, shape, y.descr, call.out_ndim > 1)
    job.y = Rows(cnp.PyArray_BYTES(y), job.width * cnp.PyArray_ITEMSIZE(y))
    job.x = Rows(job.y.data, 0) if x is None else Rows(cnp.PyArray_BYTES(x), job.y.stride)
    job.out = Rows(cnp.PyArray_BYTES(out), job.y.stride if out.ndim > 1 else out.itemsize)
    return out if run_aligned(kernel, job, y, call.least_task_cost, thread_limit, None) else None


def csr_product(A, given, kernels_for, thread_limit):
    """`A` is a SciPy CSR matrix or array."""
    indptr, indices, data, shape = A.indptr, A.indices, A.data, A.shape
    if not (
        (is_plain(given, 1) or is_plain(given, 2)) and is_plain(data, 1) and len(shape) == 2
        and are_plain_indices(indptr) and are_plain_indices(indices)
    ):
        return None
    cdef cnp.ndarray x = given
    cdef Repeat call
    cdef Job* job = &call.job
    cdef Matrix* matrix = &job.matrix
    cdef int dtype = cnp.PyArray_TYPE(x)
    memset(&call, 0, sizeof(call))
    matrix.rows, matrix.columns = shape
    matrix.edges = len(data)
    matrix.indptr, matrix.indices = indices_of(indptr), indices_of(indices)
    if not (
        dtype == cnp.PyArray_TYPE(data) and dtype in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE)
        and x.shape[0] == matrix.columns < 2**31 and cnp.PyArray_SIZE(x)
        and len(indptr) == matrix.rows + 1 and index_at(matrix.indptr, 0) == 0
        and index_at(matrix.indptr, matrix.rows) == matrix.edges == len(indices) > 0
    ):
        return None
    job.heads, job.out_is_real, job.vop = 1, True, V_COL
    job.width, job.values = row_width(x), values_of(data)
    call.out_ndim, call.out_rows = x.ndim, matrix.rows
    kernels = kernels_for(x.descr)
    if job.width == 1:
        call.least_task_cost = VECTOR_TASK_COST
        return multiply(kernels.VECTOR, &call, None, x, thread_limit)
    job.y = rows_of(x)
    decide_prefetching(job, job.width * cnp.PyArray_ITEMSIZE(x))
    return multiply(kernels.ROWS, &call, None, x, thread_limit)


cdef class Repeats:
    """The calls of one operation that a plan has done as one job, with its own values or none."""

    cdef list known  # each Repeat's bytes, its kernel, and what keeps its arrays alive

    def __init__(self):
        self.known = []

    cdef tuple find(self, x, given):
        if not (is_plain(given, 1) or is_plain(given, 2)):
            return None
        cdef cnp.ndarray y = given
        cdef const Repeat* repeat
        cdef tuple entry
        for entry in self.known:
            repeat = <const Repeat*><const char*><bytes>entry[0]
            if (
                repeat.dtype == cnp.PyArray_TYPE(y) and repeat.ndim == y.ndim
                and repeat.job.width == row_width(y) and repeat.job.matrix.columns == y.shape[0]
            ):
                return entry if (fits(x, repeat) if repeat.reads_x else x is None) else None
        return None

    cdef int note(
        self, kernel, const Job* job, int64_t least_task_cost, x, cnp.ndarray y, cnp.ndarray out,
        owners,
    ) except -1:
        cdef Repeat repeat = Repeat(
            job[0], least_task_cost, cnp.PyArray_TYPE(y), y.ndim, out.ndim, out.shape[0],
            x is not None,
        )
        is_plain_call = (is_plain(y, 1) or is_plain(y, 2)) and (x is None or fits(x, &repeat))
        if is_plain_call and self.find(x, y) is None:
            self.known.append(((<char*>&repeat)[:sizeof(repeat)], kernel, owners))
        return 0

    def __call__(self, y, thread_limit, x=None):
        cdef Repeat repeat
        cdef tuple entry = self.find(x, y)
        if entry is None:
            return None
        memcpy(&repeat, <const char*><bytes>entry[0], sizeof(repeat))
        return multiply(entry[1], &repeat, x, y, thread_limit)


cdef bint fits(x, const Repeat* repeat) noexcept:
    return (
        is_plain(x, 2) and cnp.PyArray_TYPE(x) == repeat.dtype
        and cnp.PyArray_DIM(x, 0) == (repeat.job.part.rows or repeat.job.matrix.rows)
        and cnp.PyArray_DIM(x, 1) == repeat.job.width
    )
