/* The SpMM that a C programmer would write: no checks, a constant WIDTH, and a row's sums in
 * vector registers. Each thread takes the rows that hold its share of the edges. */
#include <omp.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
enum { VECTORS = WIDTH / LANES };

static int first_row_from(const int *indptr, int rows, int64_t edge) {
    int low = 0, high = rows;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (indptr[middle] < edge) low = middle + 1;
        else high = middle;
    }
    return low;
}

void spmm(int rows, const int *indptr, const int *indices, const float *values,
          const vec *restrict X, vec *restrict Z, int threads) {
#pragma omp parallel num_threads(threads)
    {
        int64_t edges = indptr[rows], thread = omp_get_thread_num(), team = omp_get_num_threads();
        int first = first_row_from(indptr, rows, edges * thread / team);
        int end = thread + 1 == team ? rows : first_row_from(indptr, rows, edges * (thread + 1) / team);
        for (int64_t row = first; row < end; row++) {
            vec sums[VECTORS];
#pragma GCC unroll 32
            for (int k = 0; k < VECTORS; k++) sums[k] = (vec){0};
            for (int64_t e = indptr[row]; e < indptr[row + 1]; e++) {
                const vec *neighbour = X + (int64_t)indices[e] * VECTORS;
#pragma GCC unroll 32
                for (int k = 0; k < VECTORS; k++) sums[k] += values[e] * neighbour[k];
            }
#pragma GCC unroll 32
            for (int k = 0; k < VECTORS; k++) Z[row * VECTORS + k] = sums[k];
        }
    }
}
