# The contract between the driver and the serial kernels. Strides are in bytes.
#
# Every kernel takes a Job, which holds what the shared stages read. A family of kernels that needs
# more has a struct that begins with the Job, and its kernels cast their pointer back to it:
#
#   Job                 the five stages, and the sums over a plan's formats
#     PairedJob         the named patterns' gradients, and dot products on a list of edges
#       AttentionJob    attention, the edge softmax, and their gradients
#       WinnersJob      a maximum or minimum that records its edges, and its gradient
#     GeneratedJob      an edge function
#     StepJob           Force2Vec's step
#
# The products of other formats and numbers share no stage, and have their contract in product.pxd.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t

from .edge_stages cimport fm_rows, fm_stages

# The five stages, in the order of the members in _core/pattern.py.
cdef enum VOp:
    V_ROW, V_COL, V_ADD, V_SUB, V_RSUB, V_MUL, V_MAX, V_MIN

cdef enum ROp:
    R_NONE, R_SUM, R_SQNORM, R_NORM, R_DOT

cdef enum SOp:
    S_IDENTITY, S_SIGMOID, S_ONE_MINUS_SIGMOID, S_RELU, S_LEAKY_RELU, S_TANH, S_EXP
    S_STUDENT_T, S_FR, S_LINLOG, S_FORCEATLAS

cdef enum MOp:
    M_NONE, M_MUL_COL, M_MUL_VEC, M_ADD_VEC

cdef enum AOp:
    A_SUM, A_MEAN, A_MAX, A_MIN

# What attention adds to the bias, in the order of the members in cpu/launch.py.
cdef enum Score:
    NO_SCORE, SCALED_DOT, LEAKY_SUM, LEAKY_DOT

cdef enum ValueType:
    FLOAT32, FLOAT64, FLOAT16, BFLOAT16, BOOL
    INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64

cdef enum:
    CACHE_LINE = 64

cdef enum:  # among a slice's row ids
    NO_ROW = -1
    ALONG_ONE_ROW = -2  # as the second: every lane belongs to the first's row

cdef struct Indices:
    const void* data
    bint wide  # int64, else int32

cdef struct Matrix:
    # Kernels trust none of indptr and indices: they check what they are about to use.
    int64_t rows, columns, edges
    Indices indptr, indices
    Indices edge_ids  # each edge's place in the caller's order; NULL data for CSR's order
    bint has_short_indices  # uint16, which only a plan's formats have

cdef struct Part:
    # Where the matrix belongs, if it is one part of a plan's format. Any pointer may be NULL.
    const void* kernel  # what placed.pxi runs on it
    int64_t rows  # of the whole matrix
    const int32_t* row_ids  # the caller's row for each of its own
    const int32_t* earlier_edges  # of each row, in the parts before
    const int32_t* first_columns  # of each slice, from which short indices count
    const uint8_t* repeats  # whether each row has the columns of the row before

cdef struct Rows:
    char* data  # elements within a row are contiguous
    Py_ssize_t stride

cdef struct Values:
    const char* data  # NULL for an unweighted call
    Py_ssize_t stride, head_stride
    ValueType type

cdef struct Job:
    Matrix matrix
    Part part
    Rows x, y, out  # x and out have a row for each of the matrix's rows, y for each column
    Rows statistics  # of each row's softmax, if there is one: see softmax.pxi
    Values values
    Py_ssize_t width  # elements in a row of x and y, all heads together
    Py_ssize_t carry_width  # of an unfinished row's accumulators, in paired and generated jobs
    Py_ssize_t heads  # values, or results, per edge
    bint out_is_real  # results are stored as computed, not rounded to 16 bits
    VOp vop
    ROp rop
    SOp sop
    MOp mop
    AOp aop
    bint prefetches  # y's rows are likely to miss the cache
    bint direct_prefetches  # or at least a core's first two; enough for direct_rows.pxi to gain
    bint has_panels  # most rows have the columns of the row before
    int prefetch_distance  # in edges; 0 leaves it to the kernel

cdef struct PairedJob:
    # Two sets of operands on the same matrix, but see edge_list.pxi.
    # Outputs with NULL data are not wanted.
    Job first, second
    bint is_transposed  # the matrix is the transpose of the forward pass's
    Rows edge_out

cdef struct AttentionJob:
    PairedJob paired
    Score score
    const char* att  # reals
    double scale, slope, dropout
    uint64_t seed
    Rows means  # of each row's gradients, weighted by its softmax

cdef struct WinnersJob:
    PairedJob paired
    Rows winners  # the id of the edge that won each element of a maximum or minimum

cdef struct GeneratedJob:
    Job job
    const fm_stages* stages
    const fm_rows* operands
    Py_ssize_t operand_count
    Rows winners  # as in WinnersJob, if the stages find them
    char* totals  # one row for each task
    bint (*keep_going)() noexcept nogil  # False once the call is interrupted

cdef struct StepJob:
    Job job
    double learning_rate
    Py_ssize_t negatives  # y has only these rows, and every vertex meets them all
    bint has_set_steps  # a vertex moves by the learning rate along its force, whatever its strength

cdef enum Family:
    PLAIN_JOB, PAIRED_JOB, ATTENTION_JOB, WINNERS_JOB, GENERATED_JOB, STEP_JOB

cdef union AnyJob:
    Job job
    PairedJob paired
    AttentionJob attention
    WinnersJob winners
    GeneratedJob generated
    StepJob step

cdef struct Task:
    # Whole rows, or a piece of one long row.
    int64_t first_row, end_row, first_edge, end_edge
    bint is_piece
    void* partial  # where a piece leaves its unfinished row
    Py_ssize_t number

cdef struct Kernel:
    Family family  # the struct that the functions' Job begins; PLACED takes its inner kernel's
    # Bytes of scratch, aligned to a cache line, that `run` needs on each thread.
    size_t (*scratch_bytes)(const Job*) noexcept nogil
    # False if the structure is broken. The result may depend on nothing but job and task.
    bint (*run)(const Job*, const Task*, char* scratch) noexcept nogil
    # Both NULL where pieces are independent. `combine` finishes a row from its pieces, in order.
    size_t (*partial_bytes)(const Job*) noexcept nogil
    void (*combine)(const Job*, const Task* pieces, Py_ssize_t count) noexcept nogil


cdef inline const PairedJob* as_paired(const Job* job) noexcept nogil:
    return <const PairedJob*>job


cdef inline const AttentionJob* as_attention(const Job* job) noexcept nogil:
    return <const AttentionJob*>job


cdef inline const WinnersJob* as_winners(const Job* job) noexcept nogil:
    return <const WinnersJob*>job


cdef inline const GeneratedJob* as_generated(const Job* job) noexcept nogil:
    return <const GeneratedJob*>job


cdef inline const StepJob* as_step(const Job* job) noexcept nogil:
    return <const StepJob*>job


cdef inline const Job* second_of(const Job* job) noexcept nogil:
    return &as_paired(job).second


cdef inline size_t job_bytes(Family family) noexcept nogil:
    if family == PAIRED_JOB:
        return sizeof(PairedJob)
    if family == ATTENTION_JOB:
        return sizeof(AttentionJob)
    if family == WINNERS_JOB:
        return sizeof(WinnersJob)
    if family == GENERATED_JOB:
        return sizeof(GeneratedJob)
    if family == STEP_JOB:
        return sizeof(StepJob)
    return sizeof(Job)


cdef inline int64_t index_at(Indices indices, int64_t position) noexcept nogil:
    if indices.wide:
        return (<const int64_t*>indices.data)[position]
    return (<const int32_t*>indices.data)[position]


cdef inline uint64_t index_after(Indices indices, int64_t position, int64_t first) noexcept nogil:
    """Return how far an unchecked index lies after `first`. One that lies before wraps round."""
    return <uint64_t>index_at(indices, position) - <uint64_t>first


cdef inline Py_ssize_t index_bytes(const Matrix* matrix) noexcept nogil:
    return 2 if matrix.has_short_indices else 8 if matrix.indices.wide else 4


cdef inline int64_t column_at(const Matrix* matrix, int64_t edge) noexcept nogil:
    if matrix.has_short_indices:
        return (<const uint16_t*>matrix.indices.data)[edge]
    return index_at(matrix.indices, edge)


cdef inline bint reads_same_y(const Job* job, const Job* other) noexcept nogil:
    return (
        job.y.data == other.y.data and job.y.stride == other.y.stride and job.width == other.width
        and job.matrix.columns == other.matrix.columns
    )
