/* A @ X for bcsstk32, the stiffness matrix of a car's chassis. WIDTH is a multiple of 4 vectors.
 *
 * The up to six rows of a node share their columns, so a panel of them loads each neighbour once.
 * Its weights lie column by column, and its tile of the result fills the registers.
 */
enum { MOST_ROWS = 6, SUMS = FM_VECTOR_BYTES == 64 ? 24 : 12, TASK_EDGES = 8192 };

typedef struct { int32_t row, rows; } panel;
typedef struct {
    real weights[EDGES];
    int32_t first_panel[EDGES / TASK_EDGES + 2];
    panel panels[ROWS];
} layout;

static int repeats(const fm_matrix *A, int64_t row) {
    const int32_t *at = A->indptr + row, length = at[1] - at[0];
    return length == at[0] - at[-1] && !memcmp(A->indices + at[0], A->indices + at[-1], 4 * length);
}

int64_t state_bytes(const fm_matrix *A) { return sizeof(layout); }

void convert(const fm_matrix *A, void *state, fm_needs *needs) {
    layout *own = state;
    int32_t panels = 0, tasks = 0;
    for (int32_t row = 0, rows; row < ROWS; row += rows) {
        for (rows = 1; rows < MOST_ROWS && row + rows < ROWS && repeats(A, row + rows);) rows++;
        const int64_t first = A->indptr[row], length = A->indptr[row + 1] - first;
        for (int64_t e = 0; e < rows * length; e++) {
            own->weights[first + e] = A->values[first + e % rows * length + e / rows];
        }
        if (first >= (int64_t)tasks * TASK_EDGES) own->first_panel[tasks++] = panels;
        own->panels[panels++] = (panel){row, rows};
    }
    own->first_panel[tasks] = panels;
    needs->tasks[0] = tasks;
}

/* `rows` and `vectors` are constants in each inlined copy, so the sums stay in registers. */
FM_INLINE void sum_panel(const fm_call *call, int64_t row, const int rows, int vectors) {
    if (vectors > WIDTH / FM_LANES) vectors = WIDTH / FM_LANES;
    const int64_t first = call->A.indptr[row], length = call->A.indptr[row + 1] - first;
    const int32_t *columns = call->A.indices + first;
    const real *weights = ((const layout *)call->state)->weights + first;
    for (int64_t tile = 0; tile < WIDTH; tile += vectors * FM_LANES) {
        const real *Y = call->Y + tile;
        fm_vec sums[SUMS];
        for (int k = 0; k < rows * vectors; k++) sums[k] = fm_splat(0);
        for (int64_t e = 0; e < length; e++) {
            const real *y = Y + columns[e] * WIDTH;
            for (int r = 0; r < rows; r++) {
                const fm_vec weight = fm_splat(weights[e * rows + r]);
                for (int k = 0; k < vectors; k++) {
                    sums[r * vectors + k] = fm_fma(weight, fm_load(y + k * FM_LANES), sums[r * vectors + k]);
                }
            }
        }
        for (int r = 0; r < rows; r++) {
            for (int k = 0; k < vectors; k++) {
                fm_store(call->Z + (row + r) * WIDTH + tile + k * FM_LANES, sums[r * vectors + k]);
            }
        }
    }
}

FM_KERNEL void kernel(const fm_call *call, int phase, int64_t task) {
    const layout *own = call->state;
    for (int64_t k = own->first_panel[task]; k < own->first_panel[task + 1]; k++) {
        const int64_t row = own->panels[k].row;
        switch (own->panels[k].rows) {
            case 1: sum_panel(call, row, 1, 8); break;
            case 2: sum_panel(call, row, 2, SUMS / 3); break;
            case 3: sum_panel(call, row, 3, SUMS / 3); break;
            case 4: sum_panel(call, row, 4, SUMS / 6); break;
            case 5: sum_panel(call, row, 5, SUMS / 6); break;
            default: sum_panel(call, row, 6, SUMS / 6);
        }
    }
}
