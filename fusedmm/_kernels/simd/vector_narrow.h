/* Vectors that hold several narrow rows of reals. Part of vector.h.
 *
 * A row has `width` reals, and takes `padded` lanes: 2, 4 or 8, and at most FM_LANES. The lanes
 * after its reals are 0. `padded` is a constant once these are inlined. Rows are moved by
 * instructions of their own size, since a wider one is slow across cache lines even under a mask.
 */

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

#if FM_VECTOR_BYTES > 16 && defined(FM_X86)
#define FM_HALF_X86(prefix, name) FM_BY_PRECISION(prefix##_##name##_ps, prefix##_##name##_pd)

FM_INLINE __m128 fm_load_16_bytes(const fm_real *row, int width) {
    if (FM_DOUBLE) return _mm_loadu_ps((const float *)row);
#ifdef FM_AVX512
    return _mm_maskz_loadu_ps((1u << width) - 1, row);
#else
    return _mm_maskload_ps((const float *)row, _mm256_castsi256_si128((__m256i)fm_first_lanes(width)));
#endif
}

FM_INLINE __m256 fm_load_32_bytes(const fm_real *y, const int32_t *offsets, int padded, int width) {
    if (padded * FM_REAL_BYTES == 16)
        return _mm256_set_m128(fm_load_16_bytes(y + offsets[1], width), fm_load_16_bytes(y + offsets[0], width));
#ifdef FM_AVX512
    return (__m256)FM_HALF_X86(_mm256, maskz_loadu)((1u << width) - 1, y + offsets[0]);
#else
    return (__m256)fm_load_first(y + offsets[0], width);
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
    typedef uint64_t words __attribute__((vector_size(FM_VECTOR_BYTES)));
    if (padded * FM_REAL_BYTES == 8) {
#if FM_VECTOR_BYTES == 16
        return (fm_vec)(words){FM_TWO(FM_TWO_FLOATS, y, 0)};
#elif FM_VECTOR_BYTES == 32
        return (fm_vec)(words){FM_FOUR(FM_TWO_FLOATS, y, 0)};
#else
        return (fm_vec)(words){FM_EIGHT(FM_TWO_FLOATS, y, 0)};
#endif
    }
    if (padded == FM_LANES) return width == padded ? fm_load(y + offsets[0]) : fm_load_first(y + offsets[0], width);
#if defined(FM_AVX512)
    __m256 low = fm_load_32_bytes(y, offsets, padded, width);
    __m256 high = fm_load_32_bytes(y, offsets + FM_LANES / padded / 2, padded, width);
    return (fm_vec)_mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif defined(FM_AVX2)
    return (fm_vec)fm_load_32_bytes(y, offsets, padded, width);
#else
    return (fm_vec){FM_EACH_LANE(FM_PADDED_LANE, y)};
#endif
}

/* One row, in every place of a vector. */
FM_INLINE fm_vec fm_repeat_row(const fm_real *row, int padded, int width) {
    static const int32_t zeros[FM_LANES] = {0};
    return fm_gather_rows(row, zeros, padded, width);
}

/* Stores the sum of a vector's rows. */
FM_INLINE void fm_store_row_sum(fm_real *row, fm_vec a, int padded, int width) {
    for (int distance = FM_LANES / 2; distance >= padded; distance /= 2) a += fm_swap(a, distance);
#ifdef FM_AVX512
    __mmask8 lanes = (1u << width) - 1;
    __m256 half = _mm512_castps512_ps256((__m512)a);
    __m128 quarter = _mm256_castps256_ps128(half);
    if (padded == 2) {
        memcpy(row, &a, 2 * FM_REAL_BYTES);
    } else if (padded * FM_REAL_BYTES == 16) {
        /* GCC would store by a masked extraction, which faults on the lanes that it skips. */
        __asm__("" : "+v"(quarter));
        _mm_mask_storeu_ps(row, lanes, quarter);
    } else {
        __asm__("" : "+v"(half));
        FM_HALF_X86(_mm256, mask_storeu)(row, lanes, (FM_BY_PRECISION(__m256, __m256d))half);
    }
#else
    fm_store_first(row, a, width);
#endif
}
