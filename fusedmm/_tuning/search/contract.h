typedef struct {
    const real *values;                    /* A in CSR form */
    const int32_t *indptr, *indices;
    const int32_t *b_indptr, *b_indices;   /* only for A @ B */
    const int32_t *c_indptr, *c_indices;   /* only for A @ B: the result's positions, sorted */
} fm_matrix;

typedef struct {                           /* all start as 0 */
    int64_t tasks[3];                      /* in each phase; a phase ends before the next starts */
    int64_t scratch_bytes;                 /* for each thread */
    int64_t shared_bytes;                  /* for the whole call, to pass between phases */
#if !ON_GPU
    int64_t starts_threads;                /* if 1, each thread of a call runs phase -1 once,
                                              before its first task, to fill its scratch */
#endif
} fm_needs;

typedef struct {
    fm_matrix A;
    const void *state;
    const real *X, *Y;
    real *Z;
    void *shared, *scratch;
} fm_call;

#if HOST_PART
int64_t state_bytes(const fm_matrix *A);   /* how much convert will write */
void convert(const fm_matrix *A, void *state, fm_needs *needs);
#endif
FM_KERNEL void kernel(const fm_call *call, int phase, int64_t task);
