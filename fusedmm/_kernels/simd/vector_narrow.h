/* Vectors that hold several narrow rows of reals. Part of vector.h.
 *
 * A row has `width` reals, and takes `padded` lanes: 2, 4 or 8, and at most FM_LANES. The lanes
 * after its reals are 0. `padded` is a constant once these are inlined. Rows are moved by
 * instructions of their own size, since a wider one is slow across cache lines even under a mask.
 */

typedef uint64_t fm_words __attribute__((vector_size(FM_VECTOR_BYTES)));

#define FM_PAIR(i, odd) (2 * (i) + odd)
#define FM_SPREAD(i, padded) ((i) / padded)
#define FM_BY_PADDING(a, source, padded)                     \
    (padded == 2   ? FM_SHUFFLE(a, a, source, 2) \
     : padded == 4 ? FM_SHUFFLE(a, a, source, 4) \
                   : FM_SHUFFLE(a, a, source, 8))

/* Every other lane of a, and then of b. */
FM_INLINE fm_vec fm_evens(fm_vec a, fm_vec b) { return FM_SHUFFLE(a, b, FM_PAIR, 0); }
FM_INLINE fm_vec fm_odds(fm_vec a, fm_vec b) { return FM_SHUFFLE(a, b, FM_PAIR, 1); }
FM_INLINE fm_vec fm_pair_sums(fm_vec a, fm_vec b) { return fm_evens(a, b) + fm_odds(a, b); }

/* Each of the first lanes, over all the lanes of one row. */
FM_INLINE fm_vec fm_spread(fm_vec a, int padded) { return FM_BY_PADDING(a, FM_SPREAD, padded); }

/* A row's width, in the form that loads take. A loop makes it once. */
#if defined(FM_AVX512)
typedef __mmask16 fm_row_lanes;
FM_INLINE fm_row_lanes fm_lanes_of(int width) { return (1u << width) - 1; }
#elif defined(FM_AVX2)
typedef fm_bits fm_row_lanes;
#define fm_lanes_of fm_first_lanes
#else
typedef int fm_row_lanes;
#define fm_lanes_of(width) (width)
#endif

#if FM_VECTOR_BYTES > 16 && defined(FM_X86)
#define FM_HALF_X86(prefix, name) FM_BY_PRECISION(prefix##_##name##_ps, prefix##_##name##_pd)

FM_INLINE __m128 fm_load_16_bytes(const fm_real *row, fm_row_lanes lanes) {
    if (FM_DOUBLE) return _mm_loadu_ps((const float *)row);
#ifdef FM_AVX512
    return _mm_maskz_loadu_ps(lanes, row);
#else
    return _mm_maskload_ps((const float *)row, _mm256_castsi256_si128((__m256i)lanes));
#endif
}

FM_INLINE __m256 fm_load_32_bytes(const fm_real *y, const int32_t *offsets, int padded, fm_row_lanes lanes) {
    if (padded * FM_REAL_BYTES == 16)
        return _mm256_set_m128(fm_load_16_bytes(y + offsets[1], lanes), fm_load_16_bytes(y + offsets[0], lanes));
#ifdef FM_AVX512
    return (__m256)FM_HALF_X86(_mm256, maskz_loadu)(lanes, y + offsets[0]);
#else
    return (__m256)FM_X86(maskload)(y + offsets[0], (__m256i)lanes);
#endif
}
#endif

FM_INLINE uint64_t fm_load_8_bytes(const fm_real *row) {
    uint64_t both;
    memcpy(&both, row, 8);
    return both;
}

#define FM_TWO_FLOATS(k, y) fm_load_8_bytes(y + offsets[k])
#define FM_PADDED_LANE(i, y) ((i) % padded < width ? y[offsets[(i) / padded] + (i) % padded] : 0)

/* The rows that start at these offsets from y, as many as a vector holds. */
FM_INLINE fm_vec fm_gather_rows(const fm_real *y, const int32_t *offsets, int padded, int width) {
    if (padded * FM_REAL_BYTES == 8) {
#if FM_VECTOR_BYTES == 16
        return (fm_vec)(fm_words){FM_TWO(FM_TWO_FLOATS, y, 0)};
#elif FM_VECTOR_BYTES == 32
        return (fm_vec)(fm_words){FM_FOUR(FM_TWO_FLOATS, y, 0)};
#else
        return (fm_vec)(fm_words){FM_EIGHT(FM_TWO_FLOATS, y, 0)};
#endif
    }
    if (padded == FM_LANES) return width == padded ? fm_load(y + offsets[0]) : fm_load_first(y + offsets[0], width);
#if defined(FM_AVX512)
    __m256 low = fm_load_32_bytes(y, offsets, padded, fm_lanes_of(width));
    __m256 high = fm_load_32_bytes(y, offsets + FM_LANES / padded / 2, padded, fm_lanes_of(width));
    return (fm_vec)_mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif defined(FM_AVX2)
    return (fm_vec)fm_load_32_bytes(y, offsets, padded, fm_lanes_of(width));
#else
    return (fm_vec){FM_EACH_LANE(FM_PADDED_LANE, y)};
#endif
}

/* One row, in every place of a vector. */
FM_INLINE fm_vec fm_repeat_row(const fm_real *row, int padded, int width) {
    static const int32_t zeros[FM_LANES] = {0};
    return fm_gather_rows(row, zeros, padded, width);
}

/* One row in the first lanes. Here `padded` is any power of two, and the lanes past it are unset. */
FM_INLINE fm_vec fm_load_row(const fm_real *row, int padded, fm_row_lanes lanes) {
    if (padded == 1) return (fm_vec){row[0]};
    if (padded * FM_REAL_BYTES == 8) return (fm_vec)(fm_words){fm_load_8_bytes(row)};
#if defined(FM_AVX512)
    static const int32_t start = 0;
    if (padded * FM_REAL_BYTES == 16) return (fm_vec)_mm512_castps128_ps512(fm_load_16_bytes(row, lanes));
    if (padded < FM_LANES) return (fm_vec)_mm512_castps256_ps512(fm_load_32_bytes(row, &start, padded, lanes));
    return FM_X86(maskz_loadu)(lanes, row);
#elif defined(FM_AVX2)
    if (padded < FM_LANES) return (fm_vec)_mm256_castps128_ps256(fm_load_16_bytes(row, lanes));
    return FM_X86(maskload)(row, (__m256i)lanes);
#else
    return padded == 2 || lanes == FM_LANES ? fm_load(row) : fm_load_first(row, lanes);
#endif
}

FM_INLINE void fm_store_row(fm_real *row, fm_vec a, int padded, int width, fm_row_lanes lanes) {
    if (padded <= 2) {
        memcpy(row, &a, padded * FM_REAL_BYTES);
        return;
    }
#ifdef FM_AVX512
    __m256 half = _mm512_castps512_ps256((__m512)a);
    __m128 quarter = _mm256_castps256_ps128(half);
    if (padded == FM_LANES) {
        FM_X86(mask_storeu)(row, lanes, a);
    } else if (padded * FM_REAL_BYTES == 16) {
        /* GCC would store by a masked extraction, which faults on the lanes that it skips. */
        __asm__("" : "+v"(quarter));
        _mm_mask_storeu_ps(row, lanes, quarter);
    } else {
        __asm__("" : "+v"(half));
        FM_HALF_X86(_mm256, mask_storeu)(row, lanes, (FM_BY_PRECISION(__m256, __m256d))half);
    }
#else
    if (width == FM_LANES) fm_store(row, a);
    else fm_store_first(row, a, width);
#endif
}

/* Stores the sum of a vector's rows. */
FM_INLINE void fm_store_row_sum(fm_real *row, fm_vec a, int padded, int width) {
    for (int distance = FM_LANES / 2; distance >= padded; distance /= 2) a += fm_swap(a, distance);
    fm_store_row(row, a, padded, width, fm_lanes_of(width));
}

/* A step is so many edges. It takes the first lanes of a vector, or several whole vectors. */
#define FM_MASKED_STEP 8
#define FM_STEP_LANES (FM_LANES < FM_MASKED_STEP ? FM_LANES : FM_MASKED_STEP)

/* Words of which the first `count`, at most a step, are all ones. A vector's worth of 0 follows. */
FM_INLINE const fm_word *fm_first_flags(size_t count) {
    static const fm_word flags[2 * FM_MASKED_STEP + FM_LANES] = {FM_EIGHT(FM_CONSTANT, ~(fm_word)0, 0)};
    const fm_word *first = (const fm_word *)fm_opaque(flags + FM_MASKED_STEP - count);
    if (!first) __builtin_unreachable();
    return first;
}

/* a * b + c if the flag is all ones, and c if it is 0. */
FM_INLINE fm_vec fm_fma_if(const fm_word *flag, fm_vec a, fm_vec b, fm_vec c) {
#ifdef FM_AVX512
    FM_BY_PRECISION(__mmask16, __mmask8) lanes;
    memcpy(&lanes, flag, sizeof lanes);
    return FM_X86(mask3_fmadd)(a, b, c, lanes);
#else
    return c + fm_keep((fm_bits){0} + *flag, a * b);
#endif
}

FM_INLINE fm_vec fm_load_step(const fm_real *source) {
#if FM_LANES == 16 && defined(FM_AVX512)
    return _mm512_castps256_ps512(_mm256_loadu_ps(source));
#else
    return FM_LANES > FM_MASKED_STEP ? fm_load_first(source, FM_MASKED_STEP) : fm_load(source);
#endif
}

#define FM_INDEXED_IN_STEP(lane, array) (lane < FM_MASKED_STEP ? array[indices[lane]] : 0)
FM_INLINE fm_vec fm_gather_step(const fm_real *x, const size_t *indices) {
#if FM_LANES == 16 && defined(FM_AVX512)
    return _mm512_castps256_ps512((__m256){FM_EIGHT(FM_INDEXED, x, 0)});
#else
    return (fm_vec){FM_EACH_LANE(FM_INDEXED_IN_STEP, x)};
#endif
}

FM_INLINE fm_real fm_step_total(fm_vec a) {
    for (int distance = FM_STEP_LANES / 2; distance; distance /= 2) a += fm_swap(a, distance);
    return a[0];
}
