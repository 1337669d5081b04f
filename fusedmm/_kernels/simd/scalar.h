/* Hints for the scalar loops. */
#ifndef FUSEDMM_SCALAR_H
#define FUSEDMM_SCALAR_H

#include <stdint.h>

#ifndef fm_likely
#define fm_likely(condition) __builtin_expect(!!(condition), 1)
#endif

/* Loads a word here and now. Where speculative store bypass is off, as in many virtual machines, a
 * load waits until every earlier store has its address. So a loop that stores through indices
 * loads a group of them first, which makes it twice as fast. */
static inline int64_t fm_word_in_register(int64_t word) {
    __asm__ volatile("" : "+r"(word));
    return word;
}

static inline const void *fm_not_null(const void *address) {
    if (!address) __builtin_unreachable();
    return address;
}

/* Compilers would branch here, which is a coin toss. */
static inline uint32_t fm_take_place(uint32_t place, uint32_t first, uint32_t *end) {
#ifdef __x86_64__
    __asm__("cmpl %2, %0; cmovb %1, %0; adcl $0, %1" : "+r"(place), "+r"(*end) : "r"(first) : "cc");
#else
    uint32_t is_new = place < first;
    place ^= (place ^ *end) & -is_new;
    *end += is_new;
#endif
    return place;
}

/* Compilers do not vectorise this for SSE2 by themselves. */
#define FM_HAS_ZEROS(name, real)                                                        \
    static inline int name(const real *values, int64_t count) {                         \
        typedef real reals __attribute__((vector_size(16), aligned(1), may_alias));     \
        typedef int32_t words __attribute__((vector_size(16)));                         \
        enum { LANES = 16 / sizeof(real) };                                             \
        words found = {0};                                                              \
        int64_t k = 0;                                                                  \
        for (; k + 2 * LANES <= count; k += 2 * LANES)                                  \
            found |= (words)(*(const reals *)(values + k) == 0) |                       \
                     (words)(*(const reals *)(values + k + LANES) == 0);                \
        for (; k < count; k++) found[0] |= values[k] == 0;                              \
        for (k = 1; k < 4; k++) found[0] |= found[k];                                   \
        return found[0] != 0;                                                           \
    }
FM_HAS_ZEROS(fm_has_zero_floats, float)
FM_HAS_ZEROS(fm_has_zero_doubles, double)

/* `count` is a multiple of the lanes. */
#define FM_HAS_ABOVE(name, real)                                                    \
    static inline int name(const real *values, int count, real least) {             \
        typedef real reals __attribute__((vector_size(16), aligned(1), may_alias)); \
        typedef int64_t words __attribute__((vector_size(16)));                     \
        words found = {0};                                                          \
        for (int k = 0; k < count; k += 16 / sizeof(real))                          \
            found |= (words)(*(const reals *)(values + k) > least);                 \
        return (found[0] | found[1]) != 0;                                          \
    }
FM_HAS_ABOVE(fm_has_float_above, float)
FM_HAS_ABOVE(fm_has_double_above, double)

/* Four sums each gain `depth` products, in order. `scales` has four for each of the factors. */
#define FM_ADD_TO_FOUR(name, real)                                                        \
    static inline __attribute__((always_inline)) void name(                               \
        real *sums, const real *scales, const real *factors, int64_t stride, int depth) { \
        typedef real reals __attribute__((vector_size(16), aligned(1), may_alias));       \
        enum { VECTORS = sizeof(real) / 4 };                                              \
        reals totals[VECTORS];                                                            \
        for (int v = 0; v < VECTORS; v++) totals[v] = ((reals *)sums)[v];                 \
        for (int k = 0; k < depth; k++)                                                   \
            for (int v = 0; v < VECTORS; v++)                                             \
                totals[v] += ((const reals *)scales)[k * VECTORS + v] * factors[k * stride]; \
        for (int v = 0; v < VECTORS; v++) ((reals *)sums)[v] = totals[v];                 \
    }
FM_ADD_TO_FOUR(fm_add_floats_to_four, float)
FM_ADD_TO_FOUR(fm_add_doubles_to_four, double)
FM_ADD_TO_FOUR(fm_add_words_to_four, uint32_t)

#endif
