/* The way in. On the CPU, fm_frame is WrittenCall in _kernels/driver/written_run.pxi. */
#if !ON_GPU
typedef struct {
    const struct { fm_matrix A; const void *state; } *layout;
    const real *X, *Y;
    real *Z;
    char *shared, *scratch;
    int64_t scratch_stride, phase;
} fm_frame;

int fm_enter(const fm_frame *frame, ptrdiff_t task, ptrdiff_t thread) {
    const fm_call call = {frame->layout->A, frame->layout->state, frame->X, frame->Y, frame->Z,
                          frame->shared, frame->scratch + thread * frame->scratch_stride};
    kernel(&call, (int)frame->phase, task);
    return 1;
}
#elif HOST_PART
void fm_enter(void) {}
#else
extern "C" __global__ void __launch_bounds__(THREADS) fm_launch(
    const real *values, const int *indptr, const int *indices, const int *b_indptr,
    const int *b_indices, const int *c_indptr, const int *c_indices, const char *state,
    const real *X, const real *Y, real *Z, char *shared, int phase) {
    const fm_call call = {{values, indptr, indices, b_indptr, b_indices, c_indptr, c_indices},
                          state, X, Y, Z, shared, 0};
    kernel(&call, phase, blockIdx.x);
}
#endif
