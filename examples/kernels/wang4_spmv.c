/* A @ x for wang4, a device simulation on a 30 x 30 x 29 grid.
 *
 * Nearly every edge lies on one of seven diagonals, so the offsets become constants and no index is
 * read. Holes hold 0, with no mask: a NaN in the sums, which is what a hole times an infinity gives,
 * sends that task back to CSR. The few edges off the diagonals are added from a list.
 */
enum { DIAGONALS = 7, REACH = 900, LINE = 64 / sizeof(real), TASK_ROWS = 1024 };
static const int OFFSETS[DIAGONALS] = {-REACH, -30, -1, 0, 1, 30, REACH};
#define LINES ((ROWS + LINE - 1) / LINE)
#define TASKS ((ROWS + TASK_ROWS - 1) / TASK_ROWS)

typedef struct { int32_t row, column; real value; } stray;
typedef struct {
    real values[LINES][DIAGONALS][LINE];
    int64_t first_stray[TASKS + 1];
    stray strays[];
} layout;

/* A vector of rows loads a diagonal's columns together, if they all lie within x. */
static inline int is_within(int64_t first_row, int k) {
    return first_row + OFFSETS[k] >= 0 && first_row + OFFSETS[k] + FM_LANES <= COLUMNS;
}

int64_t state_bytes(const fm_matrix *A) { return sizeof(layout) + EDGES * sizeof(stray); }

void convert(const fm_matrix *A, void *state, fm_needs *needs) {
    layout *own = memset(state, 0, sizeof(layout));
    int64_t strays = 0;
    for (int32_t i = 0; i < ROWS; i++) {
        const int64_t first_row = i - i % FM_LANES;
        for (int64_t e = A->indptr[i]; e < A->indptr[i + 1]; e++) {
            int k = 0;
            while (k < DIAGONALS && A->indices[e] != i + OFFSETS[k]) k++;
            if (k < DIAGONALS && is_within(first_row, k) && first_row + FM_LANES <= ROWS) {
                own->values[i / LINE][k][i % LINE] = A->values[e];
            } else {
                own->strays[strays++] = (stray){i, A->indices[e], A->values[e]};
            }
        }
        own->first_stray[i / TASK_ROWS + 1] = strays;
    }
    needs->tasks[0] = TASKS;
}

static inline fm_vec sum_vector(const layout *own, const real *x, int64_t i, int is_inner) {
    const real *values = &own->values[(uint64_t)i / LINE][0][(uint64_t)i % LINE];
    fm_vec sum = fm_splat(0);
    const real *ahead = own->values[0][0] + (i + 32) * DIAGONALS;
    for (int k = 0; k < DIAGONALS * FM_LANES; k += LINE) fm_prefetch(ahead + k);
    for (int k = 0; k < DIAGONALS; k++) {
        if (is_inner || is_within(i, k)) sum = fm_fma(fm_load(values + k * LINE), fm_load(x + i + OFFSETS[k]), sum);
    }
    return sum;
}

static void sum_by_csr(const fm_call *call, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++) {
        real sum = 0;
        for (int64_t e = call->A.indptr[i]; e < call->A.indptr[i + 1]; e++) {
            sum += call->A.values[e] * call->Y[call->A.indices[e]];
        }
        call->Z[i] = sum;
    }
}

FM_KERNEL void kernel(const fm_call *call, int phase, int64_t task) {
    const layout *own = call->state;
    const real *x = call->Y;
    real *z = call->Z;
    const int64_t begin = task * TASK_ROWS, end = begin + TASK_ROWS < ROWS ? begin + TASK_ROWS : ROWS;
    fm_vec all = fm_splat(0);
    int64_t i = begin;
    for (; i + FM_LANES <= end; i += FM_LANES) {
        const int is_inner = i >= REACH && i + REACH + FM_LANES <= COLUMNS;
        const fm_vec sum = is_inner ? sum_vector(own, x, i, 1) : sum_vector(own, x, i, 0);
        fm_store(z + i, sum);
        all += sum;
    }
    for (; i < end; i++) z[i] = 0;
    for (int64_t k = own->first_stray[task]; k < own->first_stray[task + 1]; k++) {
        z[own->strays[k].row] += own->strays[k].value * x[own->strays[k].column];
    }
    int has_nan = 0;
    for (int lane = 0; lane < FM_LANES; lane++) has_nan |= all[lane] != all[lane];
    if (has_nan) sum_by_csr(call, begin, end);
}
