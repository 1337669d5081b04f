/* Arithmetic on a chunk: a vector whose first bytes hold numbers of any kind.
 *
 * Every `number` and `bytes` is a constant once these are inlined, so each becomes an instruction
 * or a few. `bytes` is a power of two. No function touches memory beyond it. Nothing is fused, so
 * every instruction set rounds alike.
 */
#include <stdint.h>
#include <string.h>

#include "number.h"

#ifdef __AVX2__
#include <immintrin.h>
#define FM_CHUNK_BYTES 32 /* wider vectors gain nothing on rows that are rarely aligned */
#else
#define FM_CHUNK_BYTES 16
#endif

#define FM_INLINE static inline __attribute__((always_inline))
#define FM_VECTOR_OF(type) type __attribute__((vector_size(FM_CHUNK_BYTES)))

typedef FM_VECTOR_OF(uint64_t) fm_chunk;
typedef FM_VECTOR_OF(uint32_t) fm_bits32;
typedef FM_VECTOR_OF(uint16_t) fm_bits16;
typedef FM_VECTOR_OF(float) fm_singles;
typedef FM_VECTOR_OF(double) fm_doubles;
typedef FM_VECTOR_OF(uint8_t) fm_bits8;
typedef uint32_t fm_four_indices __attribute__((vector_size(16), aligned(4), may_alias));
typedef uint32_t fm_some_indices __attribute__((vector_size(FM_CHUNK_BYTES), aligned(4), may_alias));

FM_INLINE int fm_bytes_of(fm_number number) {
    switch (number) {
        case FM_TRUTH: case FM_BITS8: return 1;
        case FM_BITS16: return 2;
        case FM_SINGLE_REAL: case FM_BITS32: return 4;
        case FM_DOUBLE_COMPLEX: return 16;
        default: return 8;
    }
}

#define FM_READ(type, source) ({ type value; memcpy(&value, source, sizeof value); value; })

FM_INLINE uint64_t fm_load_word(const char *source, int bytes) {
    if (bytes == 1) return FM_READ(uint8_t, source);
    if (bytes == 2) return FM_READ(uint16_t, source);
    return bytes == 4 ? FM_READ(uint32_t, source) : FM_READ(uint64_t, source);
}

FM_INLINE fm_chunk fm_zeros(void) { return (fm_chunk){0}; }

FM_INLINE fm_chunk fm_from_word(uint64_t word, int bytes) {
    return bytes == 8 ? (fm_chunk){word} : (fm_chunk)(fm_bits32){(uint32_t)word};
}

FM_INLINE fm_chunk fm_load_chunk(const char *source, int bytes) {
    if (bytes == FM_CHUNK_BYTES) return FM_READ(fm_chunk, source);
#ifdef __AVX2__
    if (bytes == 16) return (fm_chunk)_mm256_zextsi128_si256(FM_READ(__m128i, source));
#endif
    return fm_from_word(fm_load_word(source, bytes), bytes);
}

FM_INLINE void fm_store_chunk(char *target, fm_chunk a, int bytes) {
    uint64_t word = a[0];
    uint32_t half = ((fm_bits32)a)[0];
    uint16_t quarter = (uint16_t)half;
    if (bytes == FM_CHUNK_BYTES) memcpy(target, &a, FM_CHUNK_BYTES);
#ifdef __AVX2__
    else if (bytes == 16) _mm_storeu_si128((__m128i *)target, _mm256_castsi256_si128((__m256i)a));
#endif
    else if (bytes == 8) memcpy(target, &word, 8);
    else if (bytes == 4) memcpy(target, &half, 4);
    else if (bytes == 2) memcpy(target, &quarter, 2);
    else *target = (char)half;
}

/* The parts of each complex number, repeated or exchanged. */
#ifdef __clang__
#define FM_PICK(type, a, ...) __builtin_shufflevector(a, a, __VA_ARGS__)
#else
#define FM_PICK(type, a, ...) __builtin_shuffle(a, (type){__VA_ARGS__})
#endif
#if FM_CHUNK_BYTES == 32
#define FM_DOUBLE_PARTS(a, i, j) FM_PICK(fm_chunk, (fm_doubles)a, i, j, i + 2, j + 2)
#define FM_SINGLE_PARTS(a, i, j) \
    FM_PICK(fm_bits32, (fm_singles)a, i, j, i + 2, j + 2, i + 4, j + 4, i + 6, j + 6)
#define FM_SUBTRACT_THEN_ADD(suffix, a, b) _mm256_addsub_##suffix(a, b)
#else
#define FM_DOUBLE_PARTS(a, i, j) FM_PICK(fm_chunk, (fm_doubles)a, i, j)
#define FM_SINGLE_PARTS(a, i, j) FM_PICK(fm_bits32, (fm_singles)a, i, j, i + 2, j + 2)
#define FM_SIGNS_ps (fm_singles){-1, 1, -1, 1}
#define FM_SIGNS_pd (fm_doubles){-1, 1}
#define FM_SUBTRACT_THEN_ADD(suffix, a, b) (a + b * FM_SIGNS_##suffix)
#endif
#define FM_COMPLEX_TIMES(suffix, PARTS, a, b)                           \
    FM_SUBTRACT_THEN_ADD(suffix, PARTS(a, 0, 0) * PARTS(b, 0, 1), \
                         PARTS(a, 1, 1) * PARTS(b, 1, 0))

FM_INLINE fm_chunk fm_times(fm_number number, fm_chunk a, fm_chunk b) {
    fm_bits16 left = (fm_bits16)a, right = (fm_bits16)b;
    switch (number) {
        case FM_SINGLE_REAL: return (fm_chunk)((fm_singles)a * (fm_singles)b);
        case FM_DOUBLE_REAL: return (fm_chunk)((fm_doubles)a * (fm_doubles)b);
        case FM_SINGLE_COMPLEX: return (fm_chunk)FM_COMPLEX_TIMES(ps, FM_SINGLE_PARTS, a, b);
        case FM_DOUBLE_COMPLEX: return (fm_chunk)FM_COMPLEX_TIMES(pd, FM_DOUBLE_PARTS, a, b);
        case FM_TRUTH: return a & b;
        case FM_BITS8: return (fm_chunk)((left * right & 0xff) | (left >> 8) * (right & 0xff00));
        case FM_BITS16: return (fm_chunk)(left * right);
        case FM_BITS32: return (fm_chunk)((fm_bits32)a * (fm_bits32)b);
        default: return a * b;
    }
}

FM_INLINE fm_chunk fm_plus(fm_number number, fm_chunk a, fm_chunk b) {
    switch (number) {
        case FM_SINGLE_REAL: case FM_SINGLE_COMPLEX: return (fm_chunk)((fm_singles)a + (fm_singles)b);
        case FM_DOUBLE_REAL: case FM_DOUBLE_COMPLEX: return (fm_chunk)((fm_doubles)a + (fm_doubles)b);
        case FM_TRUTH: return a | b;
        case FM_BITS8: return (fm_chunk)((fm_bits8)a + (fm_bits8)b);
        case FM_BITS16: return (fm_chunk)((fm_bits16)a + (fm_bits16)b);
        case FM_BITS32: return (fm_chunk)((fm_bits32)a + (fm_bits32)b);
        default: return a + b;
    }
}

FM_INLINE fm_chunk fm_repeated(const char *source, int bytes) {
    if (bytes == 1) return (fm_chunk)((fm_bits8){0} + FM_READ(uint8_t, source));
    if (bytes == 2) return (fm_chunk)((fm_bits16){0} + FM_READ(uint16_t, source));
    if (bytes == 4) return (fm_chunk)((fm_bits32){0} + FM_READ(uint32_t, source));
    if (bytes == 8) return (fm_chunk){0} + FM_READ(uint64_t, source);
#ifdef __AVX2__
    return (fm_chunk)_mm256_broadcastsi128_si256(FM_READ(__m128i, source));
#else
    return FM_READ(fm_chunk, source);
#endif
}

/* The chunk at `x` times the one number at `weight`. */
FM_INLINE fm_chunk fm_scaled(fm_number number, const char *weight, const char *x, int bytes) {
    int size = fm_bytes_of(number);
    if (bytes == size && number >= FM_BITS8) /* vectors multiply integers slowly */
        return fm_from_word(fm_load_word(weight, size) * fm_load_word(x, size), size);
    return fm_times(number, fm_repeated(weight, size), fm_load_chunk(x, bytes));
}

/* Makes the chunk here and now, so that what it was loaded through needs no register later. */
FM_INLINE fm_chunk fm_in_vector_register(fm_chunk a) {
#ifdef __x86_64__
    __asm__ volatile("" : "+x"(a));
#endif
    return a;
}

/* A chunk of the numbers at these indices, which have 8 or 16 bytes each. */
FM_INLINE fm_chunk fm_gathered(const char *x, const uint64_t *indices, int bytes) {
#define FM_WORD_AT(k) FM_READ(uint64_t, x + 8 * indices[k])
#ifdef __AVX2__
    if (bytes == 8) return (fm_chunk){FM_WORD_AT(0), FM_WORD_AT(1), FM_WORD_AT(2), FM_WORD_AT(3)};
    return (fm_chunk)_mm256_set_m128d(FM_READ(__m128d, x + 16 * indices[1]), FM_READ(__m128d, x + 16 * indices[0]));
#else
    return bytes == 8 ? (fm_chunk){FM_WORD_AT(0), FM_WORD_AT(1)} : FM_READ(fm_chunk, x + 16 * indices[0]);
#endif
}

/* Adds each of a chunk's numbers in turn to the first of `total`. They have 8 or 16 bytes. */
FM_INLINE fm_chunk fm_plus_each(fm_number number, fm_chunk total, fm_chunk terms) {
    for (int half = 0; half < FM_CHUNK_BYTES / 16; half++) {
#ifdef __AVX2__
        if (half) terms = (fm_chunk)_mm256_castpd128_pd256(_mm256_extractf128_pd((__m256d)terms, 1));
#endif
        total = fm_plus(number, total, terms);
        if (fm_bytes_of(number) == 8) total = fm_plus(number, total, (fm_chunk)FM_DOUBLE_PARTS(terms, 1, 1));
    }
    return total;
}

/* The chunk with only so many of its first bytes, from -64 to 64, and then zeros. */
FM_INLINE fm_chunk fm_first_bytes(fm_chunk a, int64_t count) {
    static const int64_t masks[20] = {-1, -1, -1, -1, -1, -1, -1, -1};
    return a & FM_READ(fm_chunk, (const char *)masks + 64 - count);
}

/* Sets `count` indices, a multiple of 8, to one value. */
FM_INLINE void fm_fill_indices(uint32_t *target, uint32_t value, int count) {
    for (int k = 0; k < count; k += FM_CHUNK_BYTES / 4)
        *(fm_some_indices *)(target + k) = (fm_some_indices){0} + value;
}

/* Sets four indices, from `first` on in steps of `step`. */
FM_INLINE void fm_four_from(uint32_t *target, uint32_t first, uint32_t step) {
    *(fm_four_indices *)target = (fm_four_indices){0, 1, 2, 3} * step + first;
}
