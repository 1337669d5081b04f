/* Vector primitives: the only code that knows an instruction set.
 *
 * The build defines FM_VECTOR_BYTES (16, 32 or 64) and FM_ELEMENT, the type that
 * features are stored in. Arithmetic is in fm_real: double for float64, else float.
 * Whatever GCC's and Clang's vector extension expresses well is written once.
 * No primitive needs alignment, or touches a byte outside the elements it is given.
 */
#ifndef FUSEDMM_VECTOR_H
#define FUSEDMM_VECTOR_H

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define FM_FLOAT32 1
#define FM_FLOAT64 2
#define FM_FLOAT16 3
#define FM_BFLOAT16 4
#define FM_WIDENED 5 /* float32 features, whose arithmetic and results are in double */
#define FM_DOUBLE (FM_ELEMENT == FM_FLOAT64 || FM_ELEMENT == FM_WIDENED)
#define FM_HALF (FM_ELEMENT == FM_FLOAT16 || FM_ELEMENT == FM_BFLOAT16)

#define FM_INLINE static inline __attribute__((always_inline))

#if FM_DOUBLE
typedef double fm_real;
typedef uint64_t fm_word;
#define FM_REAL_BYTES 8
#define FM_BY_PRECISION(single, double_) double_
#else
typedef float fm_real;
typedef uint32_t fm_word;
#define FM_REAL_BYTES 4
#define FM_BY_PRECISION(single, double_) single
#endif

#if FM_HALF
typedef uint16_t fm_element, fm_out_element;
#elif FM_ELEMENT == FM_WIDENED
typedef float fm_element;
typedef double fm_out_element;
#else
typedef fm_real fm_element, fm_out_element;
#endif

#define FM_LOWEST FM_BY_PRECISION(-FLT_MAX, -DBL_MAX)

#define FM_LANES (FM_VECTOR_BYTES / FM_REAL_BYTES)
typedef fm_real fm_vec __attribute__((vector_size(FM_VECTOR_BYTES)));
typedef fm_word fm_bits __attribute__((vector_size(FM_VECTOR_BYTES)));

#if FM_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define FM_AVX512 1
#define FM_X86(name) FM_BY_PRECISION(_mm512_##name##_ps, _mm512_##name##_pd)
#elif FM_VECTOR_BYTES == 32 && defined(__AVX2__)
#define FM_AVX2 1
#define FM_X86(name) FM_BY_PRECISION(_mm256_##name##_ps, _mm256_##name##_pd)
#elif FM_VECTOR_BYTES == 16 && defined(__SSE2__)
#define FM_X86(name) FM_BY_PRECISION(_mm_##name##_ps, _mm_##name##_pd)
#elif FM_VECTOR_BYTES == 16 && defined(__aarch64__)
#define FM_NEON(name) FM_BY_PRECISION(name##_f32, name##_f64)
#include <arm_neon.h>
#endif
#ifdef FM_X86
#include <immintrin.h>
#endif

/* f(0, a), f(1, a), ... for every lane. */
#define FM_TWO(f, a, i) f(i, a), f(i + 1, a)
#define FM_FOUR(f, a, i) FM_TWO(f, a, i), FM_TWO(f, a, i + 2)
#define FM_EIGHT(f, a, i) FM_FOUR(f, a, i), FM_FOUR(f, a, i + 4)
#if FM_LANES == 2
#define FM_EACH_LANE(f, a) FM_TWO(f, a, 0)
#elif FM_LANES == 4
#define FM_EACH_LANE(f, a) FM_FOUR(f, a, 0)
#elif FM_LANES == 8
#define FM_EACH_LANE(f, a) FM_EIGHT(f, a, 0)
#else
#define FM_EACH_LANE(f, a) FM_EIGHT(f, a, 0), FM_EIGHT(f, a, 8)
#endif
#define FM_CONSTANT(lane, value) (value)
#define FM_LANE_NUMBER(lane, unused) (lane)

/* Arithmetic */

FM_INLINE fm_vec fm_splat(fm_real value) { return (fm_vec){FM_EACH_LANE(FM_CONSTANT, value)}; }
FM_INLINE fm_real fm_lane_of(fm_vec a, int lane) { return a[lane]; }
FM_INLINE fm_vec fm_add(fm_vec a, fm_vec b) { return a + b; }
FM_INLINE fm_vec fm_sub(fm_vec a, fm_vec b) { return a - b; }
FM_INLINE fm_vec fm_mul(fm_vec a, fm_vec b) { return a * b; }
FM_INLINE fm_vec fm_div(fm_vec a, fm_vec b) { return a / b; }
FM_INLINE fm_vec fm_neg(fm_vec a) { return -a; }

/* a * b + c, rounded once where the instruction set can. */
FM_INLINE fm_vec fm_fma(fm_vec a, fm_vec b, fm_vec c) {
#if defined(FM_AVX512) || defined(FM_AVX2)
    return FM_X86(fmadd)(a, b, c);
#elif defined(FM_NEON)
    return FM_NEON(vfmaq)(c, a, b);
#else
    return a * b + c;
#endif
}

FM_INLINE fm_vec fm_sqrt(fm_vec a) {
#if defined(FM_X86)
    return FM_X86(sqrt)(a);
#elif defined(FM_NEON)
    return FM_NEON(vsqrtq)(a);
#else
    for (int lane = 0; lane < FM_LANES; lane++) a[lane] = FM_BY_PRECISION(sqrtf, sqrt)(a[lane]);
    return a;
#endif
}

/* Masks: each lane is all ones or all zeros. */

FM_INLINE fm_bits fm_nonzero(fm_vec a) { return (fm_bits)(a != 0); }
FM_INLINE fm_bits fm_positive(fm_vec a) { return (fm_bits)(a > 0); }
FM_INLINE fm_bits fm_same_bits(fm_vec a, fm_vec b) { return (fm_bits)((fm_bits)a == (fm_bits)b); }
/* Is a above b, or NaN where b is not? */
FM_INLINE fm_bits fm_beats(fm_vec a, fm_vec b) { return ~(fm_bits)(a <= b) & (fm_bits)(b == b); }
FM_INLINE fm_bits fm_first_lanes(int count) {
    return (fm_bits)((fm_vec){FM_EACH_LANE(FM_LANE_NUMBER, 0)} < (fm_real)count);
}
FM_INLINE fm_bits fm_last_lanes(int count) { return ~fm_first_lanes(FM_LANES - count); }
FM_INLINE fm_vec fm_keep(fm_bits mask, fm_vec a) { return (fm_vec)(mask & (fm_bits)a); }
FM_INLINE fm_vec fm_drop(fm_bits mask, fm_vec a) { return fm_keep(~mask, a); }
FM_INLINE fm_vec fm_select(fm_bits mask, fm_vec a, fm_vec b) {
#ifdef FM_AVX2
    return FM_X86(blendv)(b, a, (fm_vec)mask);
#else
    return (fm_vec)((mask & (fm_bits)a) | (~mask & (fm_bits)b));
#endif
}

/* a > b ? a : b, and a < b ? a : b. A tie, or a NaN on either side, gives b. */
#ifdef FM_X86
FM_INLINE fm_vec fm_if_above(fm_vec a, fm_vec b) { return FM_X86(max)(a, b); }
FM_INLINE fm_vec fm_if_below(fm_vec a, fm_vec b) { return FM_X86(min)(a, b); }
#else
FM_INLINE fm_vec fm_if_above(fm_vec a, fm_vec b) { return fm_select((fm_bits)(a > b), a, b); }
FM_INLINE fm_vec fm_if_below(fm_vec a, fm_vec b) { return fm_select((fm_bits)(a < b), a, b); }
#endif

/* NaN on either side spreads, and the first argument wins a tie. */
#ifdef FM_AVX512
#define FM_NUMBERS(a) FM_BY_PRECISION(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(a, a, _CMP_ORD_Q)
FM_INLINE fm_vec fm_max(fm_vec a, fm_vec b) { return FM_X86(mask_max)(b, FM_NUMBERS(b), b, a); }
FM_INLINE fm_vec fm_min(fm_vec a, fm_vec b) { return FM_X86(mask_min)(b, FM_NUMBERS(b), b, a); }
#else
FM_INLINE fm_vec fm_max(fm_vec a, fm_vec b) { return (fm_vec)((fm_bits)fm_if_above(b, a) | (fm_bits)(b != b)); }
FM_INLINE fm_vec fm_min(fm_vec a, fm_vec b) { return (fm_vec)((fm_bits)fm_if_below(b, a) | (fm_bits)(b != b)); }
#endif

/* Sums across lanes */

#ifdef __clang__
#define FM_SHUFFLE(a, b, source, odd) __builtin_shufflevector(a, b, FM_EACH_LANE(source, odd))
#else
#define FM_SHUFFLE(a, b, source, odd) __builtin_shuffle(a, b, (fm_bits){FM_EACH_LANE(source, odd)})
#endif

/* Shuffles inside a 128-bit group are the cheap ones, so lanes pair up first, then groups. */
#define FM_GROUP (16 / FM_REAL_BYTES)
#define FM_PAIRED_LANE(i, odd)                                                     \
    ((i) / FM_GROUP * FM_GROUP + (i) % FM_GROUP / (FM_GROUP / 2) * FM_LANES + \
     (i) % (FM_GROUP / 2) * 2 + odd)
#define FM_PAIRED_GROUP(i, odd) (((i) / FM_GROUP * 2 + odd) * FM_GROUP + (i) % FM_GROUP)

/* One level of a tree of sums; each lane of a and b already sums `span` lanes. */
FM_INLINE fm_vec fm_fold(fm_vec a, fm_vec b, int span) {
    if (span < FM_GROUP) return FM_SHUFFLE(a, b, FM_PAIRED_LANE, 0) + FM_SHUFFLE(a, b, FM_PAIRED_LANE, 1);
    return FM_SHUFFLE(a, b, FM_PAIRED_GROUP, 0) + FM_SHUFFLE(a, b, FM_PAIRED_GROUP, 1);
}

FM_INLINE fm_vec fm_fold2(const fm_vec *v) { return fm_fold(v[0], v[1], 1); }
FM_INLINE fm_vec fm_fold4(const fm_vec *v) { return fm_fold(fm_fold2(v), fm_fold2(v + 2), 2); }
FM_INLINE fm_vec fm_fold8(const fm_vec *v) { return fm_fold(fm_fold4(v), fm_fold4(v + 4), 4); }

/* Lane k of the result is the sum of v[k]'s lanes, for FM_LANES vectors. */
FM_INLINE fm_vec fm_totals(const fm_vec *v) {
    if (FM_LANES == 2) return fm_fold2(v);
    if (FM_LANES == 4) return fm_fold4(v);
    if (FM_LANES == 8) return fm_fold8(v);
    return fm_fold(fm_fold8(v), fm_fold8(v + 8), 8);
}

#define FM_INTERLEAVED_GROUPS(i, unused) \
    ((i) / (2 * FM_GROUP) * 2 * FM_GROUP + (i) % 2 * FM_GROUP + (i) % (2 * FM_GROUP) / 2)

/* Lanes 2k and 2k + 1 of the result are the sums of v[k]'s halves, for FM_LANES / 2 vectors. */
FM_INLINE fm_vec fm_half_totals(const fm_vec *v) {
    fm_vec sums = FM_LANES == 2 ? v[0] : FM_LANES == 4 ? fm_fold2(v) : FM_LANES == 8 ? fm_fold4(v) : fm_fold8(v);
#if FM_VECTOR_BYTES > 16
    sums = FM_SHUFFLE(sums, sums, FM_INTERLEAVED_GROUPS, 0);
#endif
    return sums;
}

#define FM_PARTNER(i, distance) (((i) ^ distance) % FM_LANES)

/* Exchanges the lanes that lie 1, 2, 4 or 8 apart. */
FM_INLINE fm_vec fm_swap(fm_vec a, int distance) {
    if (distance == 1) return FM_SHUFFLE(a, a, FM_PARTNER, 1);
    if (distance == 2) return FM_SHUFFLE(a, a, FM_PARTNER, 2);
    if (distance == 4) return FM_SHUFFLE(a, a, FM_PARTNER, 4);
    return FM_SHUFFLE(a, a, FM_PARTNER, 8);
}

#include "vector_memory.h"
#include "vector_math.h"
#include "vector_narrow.h"

#endif
