# Prepared executables, which spare small calls the checks and choices that Python makes.
#
# A first call takes the general path, and `run` records its job. A later call whose operands have
# the same signature runs that job on its own arrays. Nothing here chooses a kernel or words an
# error: what does not fit gives None, and the general path then gives the result or the error.

from cpython.bytes cimport PyBytes_AS_STRING
from libc.string cimport memcmp

cdef enum:
    MOST_OPERANDS = 3
    MOST_EXECUTABLES = 256  # in one table
    MOST_CONVERTED = 1 << 16  # elements; the general path converts more on several threads

cdef struct Signature:
    int64_t[MOST_OPERANDS] operands
    int64_t stored_values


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


cdef inline bint may_overlap(cnp.ndarray out, cnp.ndarray other) noexcept:
    if other is not None and not cnp.PyArray_IS_C_CONTIGUOUS(other):
        return True
    return other is not None and (
        cnp.PyArray_BYTES(out) < cnp.PyArray_BYTES(other) + cnp.PyArray_NBYTES(other)
        and cnp.PyArray_BYTES(other) < cnp.PyArray_BYTES(out) + cnp.PyArray_NBYTES(out)
    )


cdef inline cnp.dtype dtype_if_copied(cnp.ndarray read, operand):
    """Return the dtype of the copy that a launch read in the place of this operand, or None."""
    if read is None or operand is None:
        return None
    is_same = cnp.PyArray_Check(operand) and cnp.PyArray_BYTES(read) == cnp.PyArray_BYTES(operand)
    return None if is_same else read.dtype


cdef inline bint is_too_long(cnp.ndarray array, cnp.dtype converted_to) noexcept:
    return converted_to is not None and cnp.PyArray_SIZE(array) > MOST_CONVERTED


cdef cnp.ndarray converted(cnp.ndarray array, cnp.dtype dtype):
    cdef cnp.ndarray copy = new_array(array.ndim, array.shape, dtype, False)
    cnp.PyArray_CopyInto(copy, array)
    return copy


cdef inline int64_t array_signature(operand) except -2:
    """Return an array's dtype, layout and the shape of its rows as one number, or else -1.

    The length is left out, so that one executable serves SciPy matrices of any size. Only a length
    of 2**31 or more could change the choice of a kernel.
    """
    if operand is None:
        return 0
    if not cnp.PyArray_CheckExact(operand):
        return -1
    cdef cnp.ndarray array = <cnp.ndarray>operand
    # The second test includes the byte order.
    if not (1 <= array.ndim <= 2 and cnp.PyArray_ISBEHAVED_RO(array)):
        return -1
    cdef int64_t layout = 0, width = row_width(array)
    if max(array.shape[0], width) > INT32_MAX or cnp.PyArray_ISFLEXIBLE(array):
        return -1
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        layout = 1 if width == 1 or array.strides[1] == cnp.PyArray_ITEMSIZE(array) else 2
    return <int64_t>cnp.PyArray_TYPE(array) << 36 | width << 4 | layout << 2 | array.ndim


cdef bint read_signature(tuple operands, A, Signature* signature) except -1:
    """Fill in the signature of NumPy operands and a SciPy matrix. Return False if there is none."""
    cdef Py_ssize_t place, count = len(operands)
    if count > MOST_OPERANDS:
        return False
    for place in range(MOST_OPERANDS):
        signature.operands[place] = array_signature(operands[place]) if place < count else 0
        if signature.operands[place] < 0:
            return False
    signature.stored_values = -1
    if A is not None:
        data = A.data
        if not cnp.PyArray_CheckExact(data) or cnp.PyArray_ISFLEXIBLE(<cnp.ndarray>data):
            return False
        signature.stored_values = cnp.PyArray_TYPE(<cnp.ndarray>data)
    return True


cdef inline bint is_signature(known, const Signature* signature) noexcept:
    if type(known) is not bytes:
        return False
    return memcmp(PyBytes_AS_STRING(known), signature, sizeof(Signature)) == 0


@cython.final
cdef class Executable:
    """A call on the CPU that is one launch of a prebuilt kernel, ready for other operands.

    The first `features` operands are features, and the last of those is gathered. The edges' values
    may follow. `A` is the first call's matrix. Unless that is a plan, each call brings its own.
    """

    cdef Job job
    cdef Stored stored  # in place of the job, if the kernels are those of _products.pyx
    cdef readonly object kernel  # None until a launch has been recorded
    cdef object prefetch, plan_arrays
    cdef tuple first_arrays  # x, y and the values, until then
    cdef cnp.dtype out_dtype
    cdef cnp.dtype x_dtype, y_dtype  # that the features are converted to, or None
    cdef int64_t least_task_cost
    cdef cnp.npy_intp rows, columns, edges, out_width
    cdef int features, out_ndim
    cdef bint is_per_edge, is_for_plan, reads_x, reads_values, is_stored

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
        """Keep the job, unless its launcher had to convert the values."""
        first_x, first_y, first_values = self.first_arrays
        self.first_arrays = None
        if y is None or dtype_if_copied(values, first_values) is not None:
            return 0
        self.job, self.prefetch, self.least_task_cost = job[0], prefetch, least_task_cost
        self.reads_x, self.reads_values = x is not None, values is not None
        self.x_dtype, self.y_dtype = dtype_if_copied(x, first_x), dtype_if_copied(y, first_y)
        return self.keep(kernel, out, (owners, values if first_values is None else None))

    cdef int record_product(
        self, kernels, const Stored* stored, cnp.ndarray x, cnp.ndarray out, owners
    ) except -1:
        self.stored, self.is_stored = stored[0], True
        self.y_dtype, self.first_arrays = dtype_if_copied(x, self.first_arrays[1]), None
        return self.keep(kernels, out, owners)

    cdef int keep(self, kernel, cnp.ndarray out, owners) except -1:
        self.out_dtype, self.out_ndim, self.out_width = out.dtype, out.ndim, row_width(out)
        self.kernel = kernel
        if self.is_for_plan:  # the job points into these
            self.plan_arrays = owners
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
            if may_overlap(out, array):
                return False
        return True

    cdef object run(self, A, Storage storage, tuple operands, thread_limit, out, empty):
        """Run on operands of the recorded signature. Return None if they or `out` do not fit."""
        cdef Stored stored = self.stored
        cdef cnp.npy_intp rows = self.rows, columns = self.columns, edges = self.edges
        cdef tuple arrays = ()
        cdef cnp.ndarray x = <cnp.ndarray>self.x_in(operands)
        cdef cnp.ndarray y = <cnp.ndarray>operands[self.features - 1]
        cdef cnp.ndarray values = <cnp.ndarray>self.values_in(operands)
        if not self.is_for_plan:
            arrays = read_stored(A, storage, &stored)
            if arrays is None:
                return None
            rows, columns, edges = stored.rows, stored.columns, stored.entries
        if not (has_length(x, rows) and has_length(y, columns) and has_length(values, edges)):
            return None
        if is_too_long(x, self.x_dtype) or is_too_long(y, self.y_dtype):
            return None

        cdef cnp.npy_intp[2] shape = [edges if self.is_per_edge else rows, self.out_width]
        if out is not None:
            if not self.can_fill(if_plain(out), shape[0], (x, y, values) + arrays):
                return None
        elif empty is not None:
            out = empty((shape[0], shape[1])[:self.out_ndim], self.out_dtype)
        else:  # a vector that owns its memory is one that NumPy may reuse as a temporary
            out = new_array(self.out_ndim, shape, self.out_dtype, self.out_ndim > 1)

        if self.x_dtype is not None:
            x = converted(x, self.x_dtype)
        if self.y_dtype is not None:
            y = converted(y, self.y_dtype)
        if self.is_stored:
            return out if run_product(self.kernel, &stored, y, out, thread_limit) else None
        if not self.reads_x:
            x = None
        cdef Job job = self.job
        if self.is_for_plan:  # whose stored values and prefetching stay as they were recorded
            job.y, job.out = rows_of(y), rows_of(out)
            job.x = Rows(job.y.data, 0) if x is None else rows_of(x)
            if values is not None:
                job.values = values_of(values)
        else:
            job.matrix = as_compressed(&stored)
            if values is None and self.reads_values:
                values = arrays[0]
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

    # Each key has a few signatures and their executables. To search them takes less time than to
    # make a signature into an object and hash that. They are a tuple, so readers need no lock.
    cdef dict entries
    cdef Py_ssize_t size
    cdef bint is_for_plan
    cdef Storage storage  # of the SciPy matrices that it is for otherwise
    cdef list device_signatures  # empty until a GPU adds an executable

    def __init__(self, storage):
        """Make a table for one plan if `storage` is None, or else for a format of SciPy's."""
        self.entries, self.device_signatures = {}, []
        self.is_for_plan, self.storage = storage is None, storage or CSR

    def clear(self):
        self.entries.clear()
        self.size = 0

    def add(self, key, A, tuple operands, executable):
        """Keep an executable for operands like these, if they have a signature."""
        cdef Signature host
        if type(executable) is not Executable:
            if not self.device_signatures:
                self.device_signatures.append(executable.signature_of)
            signature = executable.signature_of(operands)
        elif read_signature(operands, None if self.is_for_plan else A, &host):
            signature = (<char*>&host)[:sizeof(host)]
        else:
            return
        if self.size >= MOST_EXECUTABLES:
            self.clear()
        cdef tuple entries = self.entries.get(key, ())
        for known, _ in entries:
            if type(known) is type(signature) and known == signature:
                return
        self.entries[key] = entries + ((signature, executable),)
        self.size += 1

    def run(self, key, A, tuple operands, thread_limit, out=None, empty=None):
        """Return the result of the executable for this call, or None if none fits.

        On the CPU, `empty` allocates the result if it is given and `out` is not.
        """
        cdef tuple entries = self.entries.get(key)
        cdef tuple entry
        cdef Signature host
        if entries is None:
            return None
        if read_signature(operands, None if self.is_for_plan else A, &host):
            for entry in entries:
                if is_signature(entry[0], &host):
                    try:
                        return (<Executable>entry[1]).run(
                            A, self.storage, operands, thread_limit, out, empty
                        )
                    except MemoryError:  # the general path meets it again, and names the operands
                        return None
        elif self.device_signatures and out is None:
            signature = self.device_signatures[0](operands)
            for entry in entries:
                if type(entry[0]) is tuple and entry[0] == signature:
                    return entry[1](operands)
        return None
