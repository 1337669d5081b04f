/* What generated stages use besides vector.h. */
#include "edge_stages.h"
#include "simd/vector.h"

#include "stage_math.h"

#define FM_STAGE static __attribute__((noinline)) int

#if FM_ELEMENT == FM_BFLOAT16
#define fm_widen_one fm_from_bfloat16
#else
#define fm_widen_one fm_from_float16
#endif

FM_INLINE ptrdiff_t fm_whole_vectors(ptrdiff_t edges) { return (edges + FM_LANES - 1) & -FM_LANES; }

/* Stale lanes could hold subnormals, which are slow. */
FM_INLINE void fm_clear_spare(fm_vec *sums, ptrdiff_t edges) {
    for (int k = 0; k < FM_LANES - 1; k++) sums[edges + k] = fm_splat(0);
}

/* Lane k of the result is the maximum of v[k]'s lanes, for FM_LANES vectors. */
FM_INLINE fm_vec fm_highests(const fm_vec *v) {
    fm_vec highests = v[0];
    for (int k = 0; k < FM_LANES; k++) {
        fm_vec a = v[k];
        _Pragma("GCC unroll 4") for (int distance = 1; distance < FM_LANES; distance *= 2) {
            a = fm_max(a, fm_swap(a, distance));
        }
        highests = fm_select(fm_first_lanes(k), highests, a);
    }
    return highests;
}

/* Row reductions. A row with no edges gives 0. */

FM_INLINE fm_vec fm_finish_mean(fm_vec total, ptrdiff_t edges) { return total / (fm_real)(edges ? edges : 1); }
FM_INLINE fm_vec fm_finish_max(fm_vec best, ptrdiff_t edges) { return fm_keep(fm_nonzero(fm_splat(edges)), best); }
FM_INLINE fm_vec fm_finish_min(fm_vec best, ptrdiff_t edges) { return fm_finish_max(-best, edges); }

FM_INLINE void fm_take_if_better(fm_vec term, fm_real id, fm_vec *best, fm_vec *winner) {
    fm_bits better = fm_beats(term, *best);
    *best = fm_select(better, term, *best);
    *winner = fm_select(better, fm_splat(id), *winner);
}

/* Integers. As in NumPy, division rounds down, and gives 0 if it is by 0. */

FM_INLINE int64_t fm_integer_remainder(int64_t a, int64_t b) {
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

FM_INLINE int64_t fm_integer_quotient(int64_t a, int64_t b) {
    return b == 0 || b == -1 ? a * b : a / b - (a % b && (a < 0) != (b < 0));
}

/* Always in range. A check of its own reports an index that was not. */
FM_INLINE int64_t fm_index_within(int64_t index, int64_t length) {
    if (index < 0) index += length;
    return index < 0 ? 0 : index < length ? index : length - 1;
}
