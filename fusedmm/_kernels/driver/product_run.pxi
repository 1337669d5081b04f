# Reads a matrix as SciPy stores it, and cuts its product into tasks for _products.pyx.
#
# CSR, BSR and DIA are cut by rows. The entries of CSC and COO may go to any row, so their tasks
# either own some rows and read all entries, or else take a part of the entries and have a result
# of their own. The first keeps each sum in its stored order. The second is faster on narrow rows,
# and its parts depend on the matrix and the width alone. So no bit depends on the threads.

cdef enum:
    PRODUCT_TASK_WORK = 1 << 13  # entries of a vector's product
    MOST_PRODUCT_TASKS = 256
    MOST_PARTS = 8
    MOST_PART_ROW_BYTES = 128
    LEAST_PART_REUSE = 16  # entries for each row of a part's result
    OWNERS_SAMPLES = 512

cdef struct ProductRun:
    const ProductKernels* kernels
    ProductTask* tasks
    Py_ssize_t count
    int64_t merged_rows  # in one item


cdef tuple read_stored(A, Storage storage, Stored* matrix):
    """Describe a matrix and return its arrays, or return None if they need a closer look."""
    cdef cnp.ndarray outer, inner, values
    shape, data = A.shape, A.data
    if len(shape) != 2 or not (cnp.PyArray_CheckExact(data) and cnp.PyArray_ISCARRAY_RO(data)):
        return None
    values = <cnp.ndarray>data
    if storage == COO:
        outer, inner = if_plain(A.row), if_plain(A.col)
    elif storage == DIA:
        outer = inner = if_plain(A.offsets)
    else:
        outer, inner = if_plain(A.indptr), if_plain(A.indices)
    if not (
        are_indices(outer) and are_indices(inner) and cnp.PyArray_SIZE(values) > 0
        and values.ndim == (3 if storage == BSR else 2 if storage == DIA else 1)
        and has_length(inner, values.shape[0])
    ):
        return None
    matrix.storage, matrix.entries = storage, values.shape[0]
    matrix.rows, matrix.columns = shape
    matrix.outer, matrix.inner = indices_of(outer), indices_of(inner)
    matrix.block_rows = values.shape[1] if storage == BSR else 1
    matrix.block_columns = values.shape[2] if storage == BSR else 1
    matrix.diagonal_length = values.shape[1] if storage == DIA else 0
    matrix.values, matrix.value_type = cnp.PyArray_BYTES(values), values_of(values).type
    matrix.value_bytes = cnp.PyArray_ITEMSIZE(values)
    if cnp.PyArray_TYPE(values) == cnp.NPY_COMPLEX64:
        matrix.value_type = FLOAT32
    if storage == BSR and matrix.block_rows == matrix.block_columns == 1:
        matrix.storage = CSR
    if matrix.rows <= 0 or matrix.columns <= 0 or matrix.rows % matrix.block_rows:
        return None
    if storage == COO or storage == DIA:
        return (values, inner, outer) if has_length(outer, matrix.entries) else None
    cdef int64_t lines = lines_of(matrix)
    if not has_length(outer, lines + 1) or index_at(matrix.outer, 0) != 0:
        return None
    return (values, inner, outer) if index_at(matrix.outer, lines) == matrix.entries else None


cdef inline int64_t lines_of(const Stored* matrix) noexcept nogil:
    """Return the count of what tasks are cut between."""
    if matrix.storage == COO:
        return matrix.entries
    return matrix.columns if matrix.storage == CSC else matrix.rows // matrix.block_rows


cdef inline Matrix as_compressed(const Stored* matrix) noexcept nogil:
    return Matrix(lines_of(matrix), matrix.columns, matrix.entries, matrix.outer, matrix.inner,
                  Indices(NULL, False), False)


cdef Number number_of(dtype) noexcept:
    cdef int kind = (<cnp.dtype>dtype).type_num
    cdef Py_ssize_t size = (<cnp.dtype>dtype).itemsize
    if cnp.PyTypeNum_ISCOMPLEX(kind):
        return SINGLE_COMPLEX if size == 8 else DOUBLE_COMPLEX
    if cnp.PyTypeNum_ISFLOAT(kind):
        return SINGLE if size == 4 else DOUBLE
    if kind == cnp.NPY_BOOL:
        return TRUTH
    return BITS8 if size == 1 else BITS16 if size == 2 else BITS32 if size == 4 else BITS64


cdef void cut_lines(ProductTask* tasks, Py_ssize_t count) noexcept:
    """Give the tasks about equal shares of the lines and their entries."""
    cdef const Stored* matrix = tasks[0].matrix
    cdef Matrix compressed = as_compressed(matrix)
    cdef int64_t k, line = 0
    for k in range(count - 1):
        if matrix.storage == COO or matrix.storage == DIA:
            line = compressed.rows * (k + 1) // count
        elif line < compressed.rows:
            line = last_row_within(&compressed, line, index_at(matrix.outer, line),
                                   total_cost(&compressed) // count)
        tasks[k].end = tasks[k + 1].first = line


cdef int cut_owned_rows(ProductTask* tasks, Py_ssize_t count) except -1:
    """Give the tasks about equal shares of the result's rows and their entries, by a sample."""
    cdef const Stored* matrix = tasks[0].matrix
    cdef Indices targets = matrix.outer if matrix.storage == COO else matrix.inner
    cdef cnp.ndarray sample = np.empty(OWNERS_SAMPLES, np.int64)
    cdef int64_t* rows = <int64_t*>cnp.PyArray_DATA(sample)
    cdef int64_t k, at
    for k in range(OWNERS_SAMPLES):
        at = spread(k, matrix.entries + matrix.rows)
        at = index_at(targets, at) if at < matrix.entries else at - matrix.entries
        rows[k] = min(max(at, <int64_t>0), matrix.rows)
    sample.sort()
    for k in range(1, count):
        tasks[k - 1].end_row = tasks[k].first_row = rows[k * OWNERS_SAMPLES // count]
    return 0


cdef Py_ssize_t parts_for(const Stored* matrix, Py_ssize_t row_bytes, int64_t tasks) noexcept:
    """Return into how many sums to cut the entries. Each may cost as much as a whole result."""
    cdef Py_ssize_t parts = 2
    if tasks < 2 or row_bytes > MOST_PART_ROW_BYTES:
        return 1
    if matrix.entries < matrix.rows * (1 + row_bytes // 8):
        return 1
    while 2 * parts <= min(matrix.entries // (LEAST_PART_REUSE * matrix.rows), tasks, MOST_PARTS):
        parts *= 2
    return parts


cdef bint run_product_task(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const ProductRun* run = <const ProductRun*>context
    cdef ProductTask task = run.tasks[item]  # a copy, whose cache line no other thread writes
    cdef bint succeeded = run.kernels.run(&task)
    run.tasks[item] = task
    return succeeded


cdef bint add_parts(void* context, Py_ssize_t item, Py_ssize_t thread) noexcept nogil:
    cdef const ProductRun* run = <const ProductRun*>context
    cdef int64_t part, first = item * run.merged_rows
    for part in range(1, run.count):
        run.kernels.add_part(run.tasks, run.tasks + part, first, first + run.merged_rows)
    return True


cdef bint run_product(
    kernels, const Stored* matrix, cnp.ndarray x, cnp.ndarray out, thread_limit
) except -1:
    cdef ProductTask[MOST_PRODUCT_TASKS] tasks
    cdef Py_ssize_t k, parts = 1, size = row_width(out) * cnp.PyArray_ITEMSIZE(out)
    cdef Number number = number_of(out.descr)
    cdef bint is_scattered = matrix.storage == CSC or matrix.storage == COO
    if max(matrix.rows, matrix.columns) > INT32_MAX:
        return False
    # A real matrix multiplies the real and the imaginary parts as two features.
    if cnp.PyArray_ISCOMPLEX(out) and not has_complex_values(matrix):
        number = SINGLE if number == SINGLE_COMPLEX else DOUBLE

    cdef int64_t entries = matrix.entries * matrix.block_rows * matrix.block_columns
    if matrix.storage == DIA:
        entries *= min(matrix.rows, matrix.diagonal_length)
    cdef double work = (entries + matrix.rows) * (1 + size / 64.0)
    if matrix.storage == DIA and row_width(out) == 1:
        work *= size / 32.0
    cdef Py_ssize_t count = <Py_ssize_t>min(max(work / PRODUCT_TASK_WORK, 1), MOST_PRODUCT_TASKS)
    if is_scattered:
        parts = parts_for(matrix, size, count)
    cdef Team team = team_for(parts if parts > 1 else count, thread_limit)
    if is_scattered:
        count = parts if parts > 1 else team.threads
    cdef ProductTask whole
    whole.matrix, whole.number, whole.row_bytes, whole.is_part = matrix, number, size, False
    whole.first, whole.end, whole.first_row, whole.end_row = 0, lines_of(matrix), 0, matrix.rows
    whole.x = rows_of(x)
    whole.out = rows_of(out)
    whole.keep_going = keep_going
    for k in range(count):
        tasks[k] = whole

    cdef char* memory
    cdef size_t part_bytes = (matrix.rows * size // CACHE_LINE + 1) * CACHE_LINE
    if parts > 1:
        cut_lines(tasks, count)
        owner = aligned_bytes((parts - 1) * part_bytes, &memory)  # no-cython-lint
        for k in range(1, parts):
            tasks[k].out, tasks[k].is_part = Rows(memory + (k - 1) * part_bytes, size), True
    elif is_scattered and count > 1:
        cut_owned_rows(tasks, count)
    elif not is_scattered:
        cut_lines(tasks, count)
        for k in range(count):
            tasks[k].first_row = tasks[k].first * matrix.block_rows
            tasks[k].end_row = tasks[k].end * matrix.block_rows

    cdef ProductRun run = ProductRun(
        <const ProductKernels*>PyCapsule_GetPointer(kernels, "fusedmm.ProductKernels"), &tasks[0],
        count, COPY_ITEM_BYTES // size + 1,
    )
    if not run_team(run_product_task, &run, count, team):
        return False
    cdef Py_ssize_t items = matrix.rows // run.merged_rows + 1
    team.threads = min(team.threads, items // TASKS_PER_THREAD + 1)
    return parts == 1 or run_team(add_parts, &run, items, team)


cdef inline bint has_complex_values(const Stored* matrix) noexcept:
    if matrix.value_type == FLOAT32:
        return matrix.value_bytes == 8
    return matrix.value_bytes == 16


def is_readable(A, int storage):
    """Tell whether `multiply` can read the matrix's arrays. It checks no index."""
    cdef Stored matrix
    return read_stored(A, <Storage>storage, &matrix) is not None


def multiply(
    kernels, A, int storage, cnp.ndarray x, cnp.ndarray out, thread_limit,
    Executable executable=None,
):
    """Set `out` to A @ x, or return False if A needs a closer look or a conversion to CSR.

    The caller has checked the shapes. `x` and `out` have contiguous rows that are not empty, and
    the dtype to which A's promotes with theirs. `executable` is to record the call.
    """
    cdef Stored matrix
    arrays = read_stored(A, <Storage>storage, &matrix)
    if arrays is None or not has_length(x, matrix.columns) or not has_length(out, matrix.rows):
        return False
    if not run_product(kernels, &matrix, x, out, thread_limit):
        return False
    if executable is not None:
        executable.record_product(kernels, &matrix, x, out, arrays)
    return True
