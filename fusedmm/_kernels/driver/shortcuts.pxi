# Short ways for small calls, on which Python's checks would take most of the time. They take only
# operands that need no conversion, and run the job that `run` would. For anything else, and for a
# broken matrix, they return None, and the long way gives the result or the error.

cdef struct Repeat:
    Job job
    int64_t least_task_cost
    int dtype, ndim, out_ndim
    cnp.npy_intp out_rows
    bint reads_x
    int values_dtype  # of the values that come with the call, or NO_VALUES

cdef enum:
    NO_VALUES = -1


cdef inline bint is_plain(given, int ndim) noexcept:
    return (
        cnp.PyArray_CheckExact(given) and cnp.PyArray_NDIM(given) == ndim
        and cnp.PyArray_ISCARRAY_RO(given) and cnp.PyArray_ISNOTSWAPPED(given)
    )


cdef inline bint are_plain_indices(given) noexcept:
    return is_plain(given, 1) and cnp.PyArray_ISSIGNED(given) and cnp.PyArray_ITEMSIZE(given) >= 4


cdef inline bint overlaps(cnp.ndarray out, cnp.ndarray other) noexcept:
    return other is not None and (
        cnp.PyArray_BYTES(out) < cnp.PyArray_BYTES(other) + cnp.PyArray_NBYTES(other)
        and cnp.PyArray_BYTES(other) < cnp.PyArray_BYTES(out) + cnp.PyArray_NBYTES(out)
    )


cdef inline bint is_like(given, int dtype, int ndim, cnp.npy_intp rows, Py_ssize_t width) noexcept:
    return (
        is_plain(given, ndim) and cnp.PyArray_TYPE(given) == dtype
        and cnp.PyArray_DIM(given, 0) == rows and (ndim == 1 or cnp.PyArray_DIM(given, 1) == width)
    )


cdef object multiply(
    kernel, Repeat* call, cnp.ndarray x, cnp.ndarray y, thread_limit, cnp.ndarray out=None
):
    cdef Job* job = &call.job
    cdef cnp.npy_intp[2] shape = [call.out_rows, job.width]
    if out is None:  # a vector that owns its memory is one that NumPy may reuse as a temporary
        out = new_array(call.out_ndim, shape, y.descr, call.out_ndim > 1)
    job.y = Rows(cnp.PyArray_BYTES(y), job.width * cnp.PyArray_ITEMSIZE(y))
    job.x = Rows(job.y.data, 0) if x is None else Rows(cnp.PyArray_BYTES(x), job.y.stride)
    job.out = Rows(cnp.PyArray_BYTES(out), job.y.stride if out.ndim > 1 else out.itemsize)
    return out if run_aligned(kernel, job, y, call.least_task_cost, thread_limit, None) else None


cdef bint can_fill(const Repeat* call, out, tuple inputs) except -1:
    if not is_like(out, call.dtype, call.out_ndim, call.out_rows, call.job.width):
        return False
    for each in inputs:
        if overlaps(out, each):
            return False
    return cnp.PyArray_ISWRITEABLE(out)


def csr_product(
    A, given, kernels_for, thread_limit, tuple stages=None, own=None, values=None, out=None,
    bint is_per_edge=False,
):
    """`A` is a SciPy CSR matrix or array. `stages` read the neighbours, and `own` if given.

    A result for each edge is unweighted.
    """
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
        and (values is None or is_like(values, dtype, 1, matrix.edges, 1))
    ):
        return None
    job.heads, job.out_is_real, job.vop, job.width = 1, True, V_COL, row_width(x)
    call.dtype, call.out_ndim, call.out_rows = dtype, 1, matrix.edges
    if not is_per_edge:
        job.values = values_of(data if values is None else values)
        call.out_ndim, call.out_rows = x.ndim, matrix.rows
    if stages is not None:
        job.vop, job.rop, job.sop, job.mop, job.aop = stages
        if job.width == 1 or not (own is None or is_like(own, dtype, 2, matrix.rows, job.width)):
            return None
    if not (out is None or can_fill(&call, out, (x, own, values, data, indices, indptr))):
        return None
    kernels = kernels_for(x.descr)
    if job.width == 1:
        call.least_task_cost = VECTOR_TASK_COST
        return multiply(kernels.VECTOR, &call, None, x, thread_limit, out)
    job.y = rows_of(x)
    decide_prefetching(job, job.width * cnp.PyArray_ITEMSIZE(x))
    kernel = kernels.EDGES if is_per_edge else kernels.ROWS
    return multiply(kernel, &call, own, x, thread_limit, out)


cdef class Repeats:
    """The calls of one operation that a plan has done as one job."""

    cdef list known  # each Repeat's bytes, its kernel, and what keeps its arrays alive
    cdef bint takes_values  # they come with each call, where others are the plan's own or none

    def __init__(self, bint takes_values):
        self.known, self.takes_values = [], takes_values

    cdef tuple find(self, x, given, values):
        if not (is_plain(given, 1) or is_plain(given, 2)):
            return None
        cdef const Repeat* repeat
        cdef tuple entry
        for entry in self.known:
            repeat = <const Repeat*><const char*><bytes>entry[0]
            if fits(repeat, x, given, values):
                return entry
        return None

    cdef int note(
        self, kernel, const Job* job, int64_t least_task_cost, x, cnp.ndarray y, values,
        cnp.ndarray out, owners,
    ) except -1:
        given, own = (values, None) if self.takes_values else (None, values)
        cdef Repeat repeat = Repeat(
            job[0], least_task_cost, cnp.PyArray_TYPE(y), y.ndim, out.ndim, out.shape[0],
            x is not None, NO_VALUES if given is None else cnp.PyArray_TYPE(given),
        )
        if y.ndim <= 2 and fits(&repeat, x, y, given) and self.find(x, y, given) is None:
            self.known.append(((<char*>&repeat)[:sizeof(repeat)], kernel, owners, own))
        return 0

    def __call__(self, y, thread_limit, x=None, values=None, out=None, empty=None):
        """`empty` allocates the result, if it is given and `out` is not."""
        cdef Repeat repeat
        cdef tuple entry = self.find(x, y, values)
        if entry is None:
            return None
        memcpy(&repeat, <const char*><bytes>entry[0], sizeof(repeat))
        if out is None and empty is not None:
            out = empty((repeat.out_rows, repeat.job.width)[:repeat.out_ndim], y.dtype)
        elif not (out is None or can_fill(&repeat, out, (x, y, values))):
            return None
        if values is not None:
            repeat.job.values = values_of(values)
        return multiply(entry[1], &repeat, x, y, thread_limit, out)


cdef bint fits(const Repeat* repeat, x, y, values) noexcept:
    cdef const Job* job = &repeat.job
    cdef cnp.npy_intp rows = job.part.rows or job.matrix.rows
    return (
        is_like(y, repeat.dtype, repeat.ndim, job.matrix.columns, job.width)
        and (is_like(x, repeat.dtype, 2, rows, job.width) if repeat.reads_x else x is None)
        and (values is None if repeat.values_dtype == NO_VALUES
             else is_like(values, repeat.values_dtype, 1, job.matrix.edges, 1))
    )
