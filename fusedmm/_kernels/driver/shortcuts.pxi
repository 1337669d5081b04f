# Prepared executables, which spare small calls the checks and choices that Python makes.
#
# A first call takes the general path, and `run` records its job. A later call whose operands have
# the same signature runs that job on its own arrays. Nothing here chooses a kernel or words an
# error: what does not fit gives None, and the general path then gives the result or the error.

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING
from libc.string cimport memcmp

cdef enum:
    MOST_OPERANDS = 3
    MOST_EXECUTABLES = 256  # in one table

cdef struct Signature:
    int64_t[MOST_OPERANDS] operands
    int64_t csr_values


cdef inline cnp.ndarray if_plain(operand):
    """Return a vector or a matrix that a kernel can read as it is, and None for anything else."""
    if not cnp.PyArray_CheckExact(operand):
        return None
    cdef cnp.ndarray array = <cnp.ndarray>operand
    # The second test includes the byte order.
    return array if 1 <= array.ndim <= 2 and cnp.PyArray_ISCARRAY_RO(array) else None


cdef inline bint are_indices(cnp.ndarray array) noexcept:
    return (
        array is not None and array.ndim == 1 and cnp.PyArray_ISSIGNED(array)
        and cnp.PyArray_ITEMSIZE(array) >= 4
    )


cdef inline bint has_length(cnp.ndarray array, cnp.npy_intp length) noexcept:
    return array is None or array.shape[0] == length


cdef inline bint overlaps(cnp.ndarray out, cnp.ndarray other) noexcept:
    return other is not None and (
        cnp.PyArray_BYTES(out) < cnp.PyArray_BYTES(other) + cnp.PyArray_NBYTES(other)
        and cnp.PyArray_BYTES(other) < cnp.PyArray_BYTES(out) + cnp.PyArray_NBYTES(out)
    )


cdef inline bint is_copy(cnp.ndarray read, operand) except -1:
    """Return whether a launch read something else in the place of this operand."""
    if read is None or operand is None:
        return False
    return if_plain(operand) is None or cnp.PyArray_BYTES(read) != cnp.PyArray_BYTES(operand)


cdef inline int64_t array_signature(operand) except -2:
    """Return an array's dtype and the shape of its rows as one number, or -1 if it has none.

    The length is left out, so that one executable serves SciPy matrices of any size. Only a length
    of 2**31 or more could change the choice of a kernel.
    """
    if operand is None:
        return 0
    cdef cnp.ndarray array = if_plain(operand)
    if array is None or cnp.PyArray_ISFLEXIBLE(array):
        return -1
    cdef int64_t width = row_width(array)
    if max(array.shape[0], width) > INT32_MAX:
        return -1
    return <int64_t>cnp.PyArray_TYPE(array) << 34 | width << 2 | array.ndim


cdef bint read_signature(tuple operands, csr, Signature* signature) except -1:
    """Fill in the signature of NumPy operands, and return False if they have none."""
    cdef Py_ssize_t place, count = len(operands)
    if count > MOST_OPERANDS:
        return False
    for place in range(MOST_OPERANDS):
        signature.operands[place] = array_signature(operands[place]) if place < count else 0
        if signature.operands[place] < 0:
            return False
    signature.csr_values = 0 if csr is None else array_signature(csr.data)
    return signature.csr_values >= 0


cdef inline bint is_signature(known, const Signature* signature) noexcept:
    if type(known) is not bytes:
        return False
    return memcmp(PyBytes_AS_STRING(known), signature, sizeof(Signature)) == 0


cdef tuple read_csr(csr, Matrix* matrix):
    """Describe a SciPy CSR matrix, and return its arrays; or None if they need a closer look."""
    cdef cnp.ndarray indptr = if_plain(csr.indptr), indices = if_plain(csr.indices)
    cdef cnp.ndarray data = if_plain(csr.data)
    shape = csr.shape
    if not (
        len(shape) == 2 and are_indices(indptr) and are_indices(indices)
        and data is not None and data.ndim == 1
    ):
        return None
    memset(matrix, 0, sizeof(Matrix))
    matrix.rows, matrix.columns = shape
    matrix.edges = data.shape[0]
    matrix.indptr, matrix.indices = indices_of(indptr), indices_of(indices)
    if not (
        matrix.rows > 0 and matrix.columns > 0 and matrix.edges > 0
        and has_length(indptr, matrix.rows + 1) and has_length(indices, matrix.edges)
        and index_at(matrix.indptr, 0) == 0 and index_at(matrix.indptr, matrix.rows) == matrix.edges
    ):
        return None
    return data, indices, indptr


@cython.final
cdef class Executable:
    """A call on the CPU that is one launch of a prebuilt kernel, ready for other operands.

    The first `features` operands are features, and the last of those is gathered. The edges' values
    may follow. `A` is the first call's matrix. Unless that is a plan, each call brings its own.
    """

    cdef Job job
    cdef readonly object kernel  # None until a launch has been recorded
    cdef object prefetch, plan_arrays
    cdef tuple first_arrays  # x, y and the values, until then
    cdef cnp.dtype out_dtype
    cdef int64_t least_task_cost
    cdef cnp.npy_intp rows, columns, edges, out_width
    cdef int features, out_ndim
    cdef bint is_per_edge, is_for_plan, reads_x, reads_values

    def __init__(self, tuple operands, int features, bint is_per_edge, A, bint is_for_plan):
        self.features, self.is_per_edge, self.is_for_plan = features, is_per_edge, is_for_plan
        (self.rows, self.columns), self.edges = A.shape, A.nnz
        values = self.values_in(operands)
        if values is None and not is_for_plan:
            values = A.data
        self.first_arrays = self.x_in(operands), operands[features - 1], values

    cdef inline object x_in(self, tuple operands):
        return operands[0] if self.features > 1 else None

    cdef inline object values_in(self, tuple operands):
        return operands[self.features] if len(operands) > self.features else None

    cdef int record(
        self, kernel, const Job* job, prefetch, int64_t least_task_cost, cnp.ndarray x,
        cnp.ndarray y, cnp.ndarray values, cnp.ndarray out, owners,
    ) except -1:
        """Keep the job, unless its launcher had to convert an operand."""
        first_x, first_y, first_values = self.first_arrays
        self.first_arrays = None
        if y is None or is_copy(x, first_x) or is_copy(y, first_y) or is_copy(values, first_values):
            return 0
        self.job, self.kernel = job[0], kernel
        self.prefetch, self.least_task_cost = prefetch, least_task_cost
        self.reads_x, self.reads_values = x is not None, values is not None
        self.out_dtype, self.out_ndim, self.out_width = out.dtype, out.ndim, row_width(out)
        if self.is_for_plan:  # the job points into these
            self.plan_arrays = owners, values if first_values is None else None
        return 0

    cdef bint can_fill(self, cnp.ndarray out, cnp.npy_intp length, tuple inputs) except -1:
        if not (
            out is not None and cnp.PyArray_ISWRITEABLE(out)
            and cnp.PyArray_TYPE(out) == self.out_dtype.type_num
            and out.ndim == self.out_ndim and has_length(out, length)
            and row_width(out) == self.out_width
        ):
            return False
        for array in inputs:
            if overlaps(out, array):
                return False
        return True

    cdef object run(self, A, tuple operands, thread_limit, out, empty):
        """Run on operands of the recorded signature. Return None if they or `out` do not fit."""
        cdef Job job = self.job
        cdef cnp.npy_intp rows = self.rows, columns = self.columns, edges = self.edges
        cdef tuple csr_arrays = ()
        cdef cnp.ndarray x = <cnp.ndarray>self.x_in(operands)
        cdef cnp.ndarray y = <cnp.ndarray>operands[self.features - 1]
        cdef cnp.ndarray values = <cnp.ndarray>self.values_in(operands)
        if not self.is_for_plan:
            csr_arrays = read_csr(A, &job.matrix)
            if csr_arrays is None:
                return None
            rows, columns, edges = job.matrix.rows, job.matrix.columns, job.matrix.edges
        if not (has_length(x, rows) and has_length(y, columns) and has_length(values, edges)):
            return None

        cdef cnp.npy_intp[2] shape = [edges if self.is_per_edge else rows, self.out_width]
        if out is not None:
            if not self.can_fill(if_plain(out), shape[0], (x, y, values) + csr_arrays):
                return None
        elif empty is not None:
            out = empty((shape[0], shape[1])[:self.out_ndim], self.out_dtype)
        else:  # a vector that owns its memory is one that NumPy may reuse as a temporary
            out = new_array(self.out_ndim, shape, self.out_dtype, self.out_ndim > 1)

        if not self.reads_x:
            x = None
        if self.is_for_plan:  # whose stored values and prefetching stay as they were recorded
            job.y, job.out = rows_of(y), rows_of(out)
            job.x = Rows(job.y.data, 0) if x is None else rows_of(x)
            if values is not None:
                job.values = values_of(values)
        else:
            if values is None and self.reads_values:
                values = csr_arrays[0]
            set_operands(&job, x, y, values, out, self.prefetch)
        is_sound = run_aligned(self.kernel, &job, y, self.least_task_cost, thread_limit, None)
        return out if is_sound else None


@cython.final
@cython.binding(False)  # so that CPython calls its methods as quickly as a built-in type's
cdef class Executables:
    """A table of prepared executables, by an operation's key and its operands' signature.

    The CPU's are of the class above. A GPU's are called with the operands, and their attribute
    ``signature_of`` is a function that gives the signature of arrays on that device.
    """

    # Each key has a short list of signatures and their executables. To search it takes less time
    # than to make a signature into an object and hash that.
    cdef dict entries
    cdef Py_ssize_t size
    cdef bint is_for_plan  # or else for any SciPy CSR matrix
    cdef object device_signature_of  # None until a GPU adds an executable

    def __init__(self, bint is_for_plan):
        self.entries, self.is_for_plan = {}, is_for_plan

    def clear(self):
        self.entries, self.size = {}, 0

    def add(self, key, A, tuple operands, executable):
        """Keep an executable for operands like these, if they have a signature."""
        cdef Signature host
        if type(executable) is not Executable:
            self.device_signature_of = executable.signature_of
            signature = self.device_signature_of(operands)
        elif read_signature(operands, None if self.is_for_plan else A, &host):
            signature = (<char*>&host)[:sizeof(host)]
        else:
            return
        if self.size >= MOST_EXECUTABLES:
            self.clear()
        cdef list entries = self.entries.setdefault(key, [])
        for known, _ in entries:
            if type(known) is type(signature) and known == signature:
                return
        entries.append((signature, executable))
        self.size += 1

    def run(self, key, A, tuple operands, thread_limit, out=None, empty=None):
        """Return the result of the executable for this call, or None if none fits.

        On the CPU, `empty` allocates the result if it is given and `out` is not.
        """
        cdef list entries = self.entries.get(key)
        cdef tuple entry
        cdef Signature host
        if entries is None:
            return None
        if read_signature(operands, None if self.is_for_plan else A, &host):
            for entry in entries:
                if is_signature(entry[0], &host):
                    try:
                        return (<Executable>entry[1]).run(A, operands, thread_limit, out, empty)
                    except MemoryError:  # the general path meets it again, and names the operands
                        return None
        elif self.device_signature_of is not None and out is None:
            signature = self.device_signature_of(operands)
            for entry in entries:
                if type(entry[0]) is tuple and entry[0] == signature:
                    return entry[1](operands)
        return None
