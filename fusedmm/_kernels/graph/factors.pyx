"""These are the passes of alternating least squares with implicit feedback.

A row's factors x solve (G + sum of (c - 1) y yᵀ) x = sum of c y, over its entries' confidences c
and the other side's factors y (Hu, Koren and Volinsky, 2008). G is the same for all rows, and the
caller turns the factors to a basis in which it is diagonal. Each row takes all its steps of
conjugate gradients while its neighbours are in cache (Takács, Pilászy and Tikk, 2011).

Factors are padded with zeros to whole cache lines. The tasks do not depend on the threads, so
neither do the bits. It is built for each instruction set, in float32 and in float64.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from .._driver cimport aligned_bytes, data_of, matrix_of
from .._runtime cimport Team, keep_going, run_team, team_for
from ..job cimport CACHE_LINE, Matrix, index_at
from ..vector cimport *

cdef enum:
    BLOCK_ROWS = 32  # that stay in cache while they are turned, solved and added to the Gram matrix
    TILE_ROWS = 4
    MOST_VECTORS = 8  # that stay in registers
    EDGES_AHEAD = 16

cdef struct Pass:
    real* factors
    Py_ssize_t width
    const real* basis  # NULL leaves the factors as they are
    real* grams  # one for each task; NULL if none is wanted
    const int64_t* cuts
    Matrix matrix  # with no rows if nothing is to be solved
    const real* confidences
    const real* others
    const real* diagonal
    int steps
    real tolerance  # of the residual's square, as a share of the first
    char* scratch
    size_t scratch_bytes

# The operands of out += left @ right. The rows of `right` and `out` are `width` apart.
cdef struct Product:
    const real* left
    Py_ssize_t row_stride, depth_stride, depth, width
    const real* right
    real* out


cdef inline void add_tile(Product p, Py_ssize_t row, Py_ssize_t column, int vectors) noexcept nogil:
    cdef vec sums[TILE_ROWS][4]
    cdef vec right[4]
    cdef vec left
    cdef Py_ssize_t at
    cdef int r, k
    for r in range(TILE_ROWS):
        for k in range(vectors):
            sums[r][k] = splat(0)
    for at in range(p.depth):
        for k in range(vectors):
            right[k] = load(p.right + at * p.width + column + k * LANES)
        for r in range(TILE_ROWS):
            left = splat(p.left[(row + r) * p.row_stride + at * p.depth_stride])
            for k in range(vectors):
                sums[r][k] = fma(left, right[k], sums[r][k])
    for r in range(TILE_ROWS):
        for k in range(vectors):
            at = (row + r) * p.width + column + k * LANES
            store(p.out + at, add(load(p.out + at), sums[r][k]))


cdef void add_product(Product p, Py_ssize_t rows, bint is_symmetric) noexcept nogil:
    """Add the product's rows, rounded up to whole tiles. Of a symmetric one, add the upper half."""
    cdef Py_ssize_t tile, tiles, left, column = 0
    cdef int vectors
    while column < p.width:
        left = (p.width - column) // LANES
        vectors = 4 if left >= 4 and VECTOR_BYTES == 64 else 2 if left >= 2 else 1
        tiles = min(rows, column + vectors * LANES) if is_symmetric else rows
        for tile in range((tiles + TILE_ROWS - 1) // TILE_ROWS):
            if vectors == 4:
                add_tile(p, tile * TILE_ROWS, column, 4)
            elif vectors == 2:
                add_tile(p, tile * TILE_ROWS, column, 2)
            else:
                add_tile(p, tile * TILE_ROWS, column, 1)
        column += vectors * LANES


cdef inline vec across(vec a, int least) noexcept nogil:
    """Add up the lanes that lie a multiple of `least` apart, and give each of them their sum."""
    cdef int level
    for level in range(4):
        if least <= 8 >> level < LANES:
            a = add(a, swap(a, 8 >> level))
    return a


cdef inline vec lane_products(const vec* a, const vec* b, Py_ssize_t vectors) noexcept nogil:
    cdef vec total = mul(a[0], b[0])
    cdef Py_ssize_t k
    for k in range(1, vectors):
        total = fma(a[k], b[k], total)
    return total


cdef inline const vec* neighbour(const Pass* p, int64_t edge, Py_ssize_t vectors) noexcept nogil:
    return <const vec*>p.others + index_at(p.matrix.indices, edge) * vectors


cdef inline void apply_system(
    const Pass* p, int64_t first, int64_t end, const vec* x, bint is_residual, Py_ssize_t vectors,
    vec* out,
) noexcept nogil:
    """Multiply x by the row's matrix. For a residual, subtract the right-hand side too."""
    cdef const vec* y
    cdef const vec* later
    cdef vec scale, confidence
    cdef Py_ssize_t k
    cdef int64_t edge
    for k in range(vectors):
        out[k] = mul(load(p.diagonal + k * LANES), x[k])
    for edge in range(first, end):
        if is_residual:
            later = neighbour(p, min(edge + EDGES_AHEAD, p.matrix.edges - 1), vectors)
            for k in range(vectors * VECTOR_BYTES // CACHE_LINE):
                prefetch(<const char*>later + k * CACHE_LINE)
        y, confidence = neighbour(p, edge, vectors), splat(p.confidences[edge])
        scale = mul(across(lane_products(y, x, vectors), 1), sub(confidence, splat(1)))
        if is_residual:
            scale = sub(scale, confidence)
        for k in range(vectors):
            out[k] = fma(scale, y[k], out[k])


cdef inline void solve_row(
    const Pass* p, int64_t row, vec* x, Py_ssize_t vectors, vec* residual, vec* direction,
    vec* image,
) noexcept nogil:
    cdef int64_t first = index_at(p.matrix.indptr, row), end = index_at(p.matrix.indptr, row + 1)
    cdef vec before, now, length, curvature
    cdef Py_ssize_t k
    cdef int _step
    for k in range(vectors):
        direction[k] = x[k] = splat(0) if first == end else x[k]
    apply_system(p, first, end, direction, True, vectors, image)
    for k in range(vectors):
        direction[k] = residual[k] = neg(image[k])
    now = across(lane_products(residual, residual, vectors), 1)
    cdef real least = max(lane_of(now, 0) * p.tolerance, <real>1e-20)
    for _step in range(p.steps):
        if lane_of(now, 0) < least:
            return
        apply_system(p, first, end, direction, False, vectors, image)
        curvature = across(lane_products(direction, image, vectors), 1)
        if lane_of(curvature, 0) <= 0:  # only by rounding, in a singular system
            return
        length = div(now, curvature)
        for k in range(vectors):
            x[k] = fma(length, direction[k], x[k])
            residual[k] = fma(neg(length), image[k], residual[k])
        before, now = now, across(lane_products(residual, residual, vectors), 1)
        length = div(now, before)
        for k in range(vectors):
            direction[k] = fma(length, direction[k], residual[k])


cdef inline void solve_in_registers(
    const Pass* p, int64_t first, int64_t rows, vec* block, int vectors
) noexcept nogil:
    cdef vec residual[MOST_VECTORS]
    cdef vec direction[MOST_VECTORS]
    cdef vec image[MOST_VECTORS]
    cdef int64_t row
    for row in range(rows):
        solve_row(p, first + row, block + row * vectors, vectors, residual, direction, image)


cdef void solve_rows(
    const Pass* shared, int64_t first, int64_t rows, vec* block, vec* room
) noexcept nogil:
    cdef Pass p = shared[0]
    cdef Py_ssize_t row, vectors = p.width // LANES
    if vectors == 1:
        solve_in_registers(&p, first, rows, block, 1)
    elif vectors == 2:
        solve_in_registers(&p, first, rows, block, 2)
    elif vectors == 4:
        solve_in_registers(&p, first, rows, block, 4)
    elif vectors == 8:
        solve_in_registers(&p, first, rows, block, 8)
    else:
        for row in range(rows):
            solve_row(&p, first + row, block + row * vectors, vectors, room, room + vectors,
                      room + 2 * vectors)


cdef bint run_task(void* context, Py_ssize_t task, Py_ssize_t thread) noexcept nogil:
    cdef const Pass* p = <const Pass*>context
    cdef Py_ssize_t width = p.width, size = width * sizeof(real)
    cdef real* copy = <real*>(p.scratch + thread * p.scratch_bytes)
    cdef real* block = copy + BLOCK_ROWS * width
    cdef real* gram = p.grams + task * width * width if p.grams != NULL else NULL
    cdef int64_t rows, first = p.cuts[task]
    if gram != NULL:
        memset(gram, 0, width * size)
    while first < p.cuts[task + 1] and keep_going():
        rows = min(<int64_t>BLOCK_ROWS, p.cuts[task + 1] - first)
        if p.basis == NULL:
            memcpy(block, p.factors + first * width, rows * size)
        elif rows == BLOCK_ROWS:
            memset(block, 0, BLOCK_ROWS * size)
            add_product(Product(p.factors + first * width, width, 1, width, width, p.basis, block),
                        rows, False)
        else:  # whose last tile would read another task's rows
            memset(copy, 0, 2 * BLOCK_ROWS * size)
            memcpy(copy, p.factors + first * width, rows * size)
            add_product(Product(copy, width, 1, width, width, p.basis, block), rows, False)
        if p.matrix.rows:
            solve_rows(p, first, rows, <vec*>block, <vec*>(block + BLOCK_ROWS * width))
        if gram != NULL:
            add_product(Product(block, 1, width, rows, width, block, gram), width, True)
        memcpy(p.factors + first * width, block, rows * size)
        first += rows
    return True


def run_pass(factors, cuts, basis, grams, system, thread_limit):
    """Multiply the factors by `basis`, solve their rows, and sum each task's Gram matrix.

    Each of those is left out if its argument is None. `system` is a checked matrix of confidences,
    the other side's factors, G's diagonal, the most steps and the tolerance. Those factors start on
    a cache line. Only the upper triangle of a Gram matrix is set.
    """
    cdef Pass p
    cdef Py_ssize_t tasks = len(cuts) - 1
    cdef Team team = team_for(tasks, thread_limit)
    memset(&p, 0, sizeof(p))
    p.factors, p.width, p.cuts = <real*>data_of(factors), factors.shape[1], <int64_t*>data_of(cuts)
    p.basis, p.grams = <real*>data_of(basis), <real*>data_of(grams)
    if system is not None:
        A, others, diagonal, p.steps, p.tolerance = system
        p.matrix, p.confidences = matrix_of(A), <real*>data_of(A.data)
        p.others, p.diagonal = <real*>data_of(others), <real*>data_of(diagonal)
    p.scratch_bytes = (2 * BLOCK_ROWS + 3) * p.width * sizeof(real)
    owner = aligned_bytes(team.threads * p.scratch_bytes, &p.scratch)  # no-cython-lint
    run_team(run_task, &p, tasks, team)
