# Short ways to A @ X, for the small products on which Python's checks would take most of the time.
# They take only operands that need no conversion, and run the job that `run` would. For anything
# else, and for a broken matrix, they return None, and the long way gives the result or the error.

cdef struct Repeat:
    Job job
    int64_t least_task_cost
    int dtype, ndim


cdef inline bint is_plain(given, int ndim) noexcept:
    return (
        cnp.PyArray_CheckExact(given) and cnp.PyArray_NDIM(given) == ndim
        and cnp.PyArray_ISCARRAY_RO(given) and cnp.PyArray_ISNOTSWAPPED(given)
    )


cdef inline bint are_plain_indices(given) noexcept:
    return is_plain(given, 1) and cnp.PyArray_ISSIGNED(given) and cnp.PyArray_ITEMSIZE(given) >= 4


cdef object multiply(kernel, Job* job, int64_t least_task_cost, cnp.ndarray x, thread_limit):
    cdef cnp.npy_intp[2] shape = [job.part.rows or job.matrix.rows, job.width]
    # A vector that owns its memory is one that NumPy may reuse as a temporary.
    cdef cnp.ndarray out = new_array(x.ndim, shape, x.descr, x.ndim > 1)
    job.x = Rows(cnp.PyArray_BYTES(x), 0)
    job.y = Rows(job.x.data, job.width * cnp.PyArray_ITEMSIZE(x))
    job.out = Rows(cnp.PyArray_BYTES(out), job.y.stride)
    return out if run_aligned(kernel, job, x, least_task_cost, thread_limit, None) else None


def csr_product(A, given, kernels_for, thread_limit):
    """`A` is a SciPy CSR matrix or array."""
    indptr, indices, data, shape = A.indptr, A.indices, A.data, A.shape
    if not (
        (is_plain(given, 1) or is_plain(given, 2)) and is_plain(data, 1) and len(shape) == 2
        and are_plain_indices(indptr) and are_plain_indices(indices)
    ):
        return None
    cdef cnp.ndarray x = given
    cdef Job job
    cdef Matrix* matrix = &job.matrix
    cdef int dtype = cnp.PyArray_TYPE(x)
    memset(&job, 0, sizeof(job))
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
    kernels = kernels_for(x.descr)
    if job.width == 1:
        return multiply(kernels.VECTOR, &job, VECTOR_TASK_COST, x, thread_limit)
    job.y = rows_of(x)
    decide_prefetching(&job, job.width * cnp.PyArray_ITEMSIZE(x))
    return multiply(kernels.ROWS, &job, 0, x, thread_limit)


cdef class Repeats:
    """The products with its own values that a plan has done, each as one job."""

    cdef list known  # each Repeat's bytes, its kernel, and what keeps its arrays alive

    def __init__(self):
        self.known = []

    cdef tuple find(self, cnp.ndarray x):
        cdef const Repeat* repeat
        cdef tuple entry
        for entry in self.known:
            repeat = <const Repeat*><const char*><bytes>entry[0]
            if (
                repeat.dtype == cnp.PyArray_TYPE(x) and repeat.ndim == x.ndim
                and repeat.job.width == row_width(x) and repeat.job.matrix.columns == x.shape[0]
            ):
                return entry
        return None

    cdef int note(
        self, kernel, const Job* job, int64_t least_task_cost, cnp.ndarray x, owners
    ) except -1:
        cdef Repeat repeat = Repeat(job[0], least_task_cost, cnp.PyArray_TYPE(x), x.ndim)
        if (is_plain(x, 1) or is_plain(x, 2)) and self.find(x) is None:
            self.known.append(((<char*>&repeat)[:sizeof(repeat)], kernel, owners))
        return 0

    def __call__(self, x, thread_limit):
        cdef Repeat repeat
        cdef tuple entry = self.find(x) if is_plain(x, 1) or is_plain(x, 2) else None
        if entry is None:
            return None
        memcpy(&repeat, <const char*><bytes>entry[0], sizeof(repeat))
        return multiply(entry[1], &repeat.job, repeat.least_task_cost, x, thread_limit)
