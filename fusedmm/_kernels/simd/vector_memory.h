/* Loads and stores, whole and partial, of reals and of stored elements. Part of vector.h. */

typedef fm_real fm_unaligned __attribute__((vector_size(FM_VECTOR_BYTES), aligned(1), may_alias));
typedef uint64_t fm_two_words __attribute__((vector_size(16)));

FM_INLINE void fm_prefetch(const void *address) { __builtin_prefetch(address, 0, 3); }

/* Hides how an address was formed. Otherwise the compiler keeps each vector's offset within a
 * tile in a register of its own, and soon on the stack. */
FM_INLINE const void *fm_opaque(const void *address) {
    __asm__("" : "+r"(address));
    return address;
}

/* Keeps a vector that several instructions use from being loaded again by each. */
FM_INLINE fm_vec fm_in_register(fm_vec a) {
#ifdef FM_X86
    __asm__("" : "+v"(a));
#endif
    return a;
}

#define fm_likely(condition) __builtin_expect(!!(condition), 1)

/* Makes the compiler produce a vector that nothing uses. */
FM_INLINE void fm_consume(fm_vec a) {
#if defined(FM_X86)
    __asm__ volatile("" : : "v"(a));
#elif defined(FM_NEON)
    __asm__ volatile("" : : "w"(a));
#else
    __asm__ volatile("" : : "m"(a));
#endif
}

/* An even count of 2 to 14 bytes, then zeros. Going through memory would stall the next load. */
FM_INLINE fm_two_words fm_load_bytes(const void *source, int count) {
    const char *bytes = (const char *)source;
    if (count >= 8) {
        uint64_t low, high;
        memcpy(&low, bytes, 8);
        memcpy(&high, bytes + count - 8, 8);
        return (fm_two_words){low, high >> 8 >> (8 * (15 - count))};
    }
    if (count >= 4) {
        uint32_t low, high;
        memcpy(&low, bytes, 4);
        memcpy(&high, bytes + count - 4, 4);
        return (fm_two_words){low | (uint64_t)high << (8 * (count - 4)), 0};
    }
    uint16_t only;
    memcpy(&only, bytes, 2);
    return (fm_two_words){only, 0};
}

/* An even count of bytes, fewer than a vector's, as two moves that may overlap. */
FM_INLINE void fm_copy_bytes(void *target, const void *source, int count) {
    source = fm_opaque(source); /* or GCC warns of overruns on paths that no count takes */
#define FM_COPY_ENDS(size)                                                              \
    if (size < FM_VECTOR_BYTES && count >= size) {                                      \
        memcpy(target, source, size);                                                   \
        memcpy((char *)target + count - size, (const char *)source + count - size, size); \
        return;                                                                         \
    }
    FM_COPY_ENDS(32) FM_COPY_ENDS(16) FM_COPY_ENDS(8) FM_COPY_ENDS(4) FM_COPY_ENDS(2)
#undef FM_COPY_ENDS
}

FM_INLINE fm_vec fm_load(const fm_real *source) { return *(const fm_unaligned *)source; }
FM_INLINE void fm_store(fm_real *target, fm_vec a) { *(fm_unaligned *)target = a; }

/* A vector whose halves lie apart. It pays only on AVX2, so nothing else calls these. */
#ifdef FM_AVX2
#define FM_LOADS_HALVES 1
FM_INLINE fm_vec fm_load_halves(const fm_real *low, const fm_real *high) {
    __m256 wide = _mm256_castps128_ps256(_mm_loadu_ps((const float *)low));
    return (fm_vec)_mm256_insertf128_ps(wide, _mm_loadu_ps((const float *)high), 1);
}
FM_INLINE void fm_store_halves(fm_real *low, fm_real *high, fm_vec a) {
    _mm_storeu_ps((float *)low, _mm256_castps256_ps128((__m256)a));
    _mm_storeu_ps((float *)high, _mm256_extractf128_ps((__m256)a, 1));
}
#else
#define FM_LOADS_HALVES 0
#define fm_load_halves(low, high) fm_load(low)
#define fm_store_halves(low, high, a) fm_store(low, a)
#endif

FM_INLINE fm_bits fm_load_mask(const fm_real *source) { return (fm_bits)fm_load(source); }

FM_INLINE fm_vec fm_load_floats(const float *source) {
#if FM_DOUBLE && defined(FM_AVX512)
    return _mm512_cvtps_pd(_mm256_loadu_ps(source));
#elif FM_DOUBLE && defined(FM_AVX2)
    return _mm256_cvtps_pd(_mm_loadu_ps(source));
#else
#define FM_AT(lane, array) array[lane]
    return (fm_vec){FM_EACH_LANE(FM_AT, source)};
#endif
}

/* The partial forms take 1 to FM_LANES - 1 elements; loads fill the other lanes with 0. */
FM_INLINE fm_vec fm_load_first(const fm_real *source, int count) {
#if defined(FM_AVX512)
    return FM_X86(maskz_loadu)((1u << count) - 1, source);
#elif defined(FM_AVX2)
    return FM_X86(maskload)(source, (__m256i)fm_first_lanes(count));
#elif FM_VECTOR_BYTES == 16
    return (fm_vec)fm_load_bytes(source, count * FM_REAL_BYTES);
#else
    fm_vec a = {0};
    fm_copy_bytes(&a, source, count * FM_REAL_BYTES);
    return a;
#endif
}

FM_INLINE void fm_store_first(fm_real *target, fm_vec a, int count) {
#ifdef FM_AVX512
    FM_X86(mask_storeu)(target, (1u << count) - 1, a);
#else
    fm_copy_bytes(target, &a, count * FM_REAL_BYTES); /* AVX2's masked store is slow on AMD */
#endif
}

/* Single 16-bit floats, for edge values. */

FM_INLINE float fm_from_bfloat16(uint16_t stored) {
    uint32_t bits = (uint32_t)stored << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

FM_INLINE float fm_from_float16(uint16_t stored) {
    uint32_t magnitude = stored & 0x7fff;
    uint32_t bits = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
    float value;
    memcpy(&value, &bits, 4);
    if (magnitude < 0x400) value = (float)magnitude * 0x1p-24f;
    return stored & 0x8000 ? -value : value;
}

/* x at these indices. Scalar loads beat the gather instructions. */
#define FM_INDEXED(lane, array) array[indices[lane]]
#if FM_LANES == 16 && defined(FM_AVX512)
/* The compiler would load all sixteen indices first, and has too few registers for them. */
#define FM_GATHER(x, indices)                                                      \
    __m256 low = {FM_EIGHT(FM_INDEXED, x, 0)};                                     \
    __asm__("" : "+v"(low), "+r"(indices));                                        \
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), (__m256){FM_EIGHT(FM_INDEXED, x, 8)}, 1)
#else
#define FM_GATHER(x, indices) return (fm_vec){FM_EACH_LANE(FM_INDEXED, x)}
#endif
FM_INLINE fm_vec fm_gather_narrow(const fm_real *x, const uint32_t *indices) { FM_GATHER(x, indices); }
FM_INLINE fm_vec fm_gather_short(const fm_real *x, const uint16_t *indices) { FM_GATHER(x, indices); }

#define FM_ELEMENT_AT(lane, addresses) *(const fm_element *)addresses[lane]

#if !FM_HALF

FM_INLINE fm_vec fm_gather(const char **addresses) { return (fm_vec){FM_EACH_LANE(FM_ELEMENT_AT, addresses)}; }

#define fm_write fm_store
#define fm_write_first fm_store_first

#if FM_ELEMENT == FM_WIDENED
#define fm_read fm_load_floats
#define FM_AT_OR_ZERO(lane, array) (lane < count ? array[lane] : 0)
FM_INLINE fm_vec fm_read_first(const float *source, int count) { return (fm_vec){FM_EACH_LANE(FM_AT_OR_ZERO, source)}; }
#else
#define fm_read fm_load
#define fm_read_first fm_load_first
#endif

#else

typedef uint16_t fm_halves __attribute__((vector_size(FM_VECTOR_BYTES / 2)));

FM_INLINE fm_bits fm_extend(fm_halves stored) {
#if defined(FM_AVX512)
    return (fm_bits)_mm512_cvtepu16_epi32((__m256i)stored);
#elif defined(FM_AVX2)
    return (fm_bits)_mm256_cvtepu16_epi32((__m128i)stored);
#elif defined(FM_X86)
    return (fm_bits)_mm_unpacklo_epi16((__m128i)(fm_two_words){(uint64_t)stored, 0}, _mm_setzero_si128());
#elif defined(FM_NEON)
    return (fm_bits)vmovl_u16((uint16x4_t)stored);
#else
    return __builtin_convertvector(stored, fm_bits);
#endif
}

/* Every lane must be under 2^16. */
FM_INLINE fm_halves fm_pack(fm_bits bits) {
#ifdef FM_AVX2
    return (fm_halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits),
                                       _mm256_extracti128_si256((__m256i)bits, 1));
#else
    return __builtin_convertvector(bits, fm_halves);
#endif
}

/* fm_widen is exact; fm_round rounds to nearest, ties to even. */
#if FM_ELEMENT == FM_BFLOAT16

FM_INLINE fm_vec fm_widen(fm_halves stored) { return (fm_vec)(fm_extend(stored) << 16); }
FM_INLINE fm_halves fm_round(fm_vec a) {
    fm_bits bits = (fm_bits)a;
    fm_bits rounded = bits + 0x7fff + (bits >> 16 & 1);
    return fm_pack((rounded | (fm_bits)(a != a)) >> 16);
}

#elif defined(FM_AVX512)

FM_INLINE fm_vec fm_widen(fm_halves stored) { return _mm512_cvtph_ps((__m256i)stored); }
FM_INLINE fm_halves fm_round(fm_vec a) { return (fm_halves)_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(FM_AVX2)

FM_INLINE fm_vec fm_widen(fm_halves stored) { return _mm256_cvtph_ps((__m128i)stored); }
FM_INLINE fm_halves fm_round(fm_vec a) { return (fm_halves)_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(FM_NEON)

FM_INLINE fm_vec fm_widen(fm_halves stored) { return vcvt_f32_f16((float16x4_t)stored); }
FM_INLINE fm_halves fm_round(fm_vec a) { return (fm_halves)vcvt_f16_f32(a); }

#else

FM_INLINE fm_vec fm_widen(fm_halves stored) {
    fm_bits bits = fm_extend(stored);
    fm_bits rebiased = ((bits & 0x7fff) << 13) + (112u << 23);
    fm_vec normal = (fm_vec)rebiased;
    fm_vec subnormal = (fm_vec)(rebiased + (1u << 23)) - 0x1p-14f;
    fm_bits magnitude = (fm_bits)fm_select((fm_bits)(normal < 0x1p-14f), subnormal, normal);
    fm_bits not_finite = (fm_bits)(normal >= 0x1p16f) & 0x7f800000;
    return (fm_vec)(magnitude | not_finite | (bits & 0x8000) << 16);
}

/* Not inlined: it runs once for a row, and its copies would double the time to compile. */
static __attribute__((noinline, unused)) fm_halves fm_round(fm_vec a) {
    fm_vec size = fm_if_below(fm_splat(0x1p16f), (fm_vec)((fm_bits)a & 0x7fffffff));
    fm_bits bits = (fm_bits)size;
    fm_bits normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Adding 0.5 rounds to a multiple of 2^-24 and leaves it in the low bits. */
    fm_bits subnormal = (fm_bits)(size + 0.5f);
    fm_bits magnitude = (fm_bits)fm_select((fm_bits)(size < 0x1p-14f), (fm_vec)subnormal, (fm_vec)normal);
    return fm_pack(((magnitude | (fm_bits)(a != a)) & 0x7fff) | ((fm_bits)a >> 16 & 0x8000));
}

#endif

FM_INLINE fm_vec fm_gather(const char **addresses) {
    return fm_widen((fm_halves){FM_EACH_LANE(FM_ELEMENT_AT, addresses)});
}

FM_INLINE fm_vec fm_read(const fm_element *source) {
    fm_halves stored;
    memcpy(&stored, source, sizeof stored);
    return fm_widen(stored);
}

FM_INLINE void fm_write(fm_element *target, fm_vec a) {
    fm_halves stored = fm_round(a);
    memcpy(target, &stored, sizeof stored);
}

FM_INLINE fm_vec fm_read_first(const fm_element *source, int count) {
#if defined(FM_AVX512)
    return fm_widen((fm_halves)_mm256_maskz_loadu_epi16((1u << count) - 1, source));
#elif FM_VECTOR_BYTES == 32
    return fm_widen((fm_halves)fm_load_bytes(source, 2 * count));
#elif FM_VECTOR_BYTES == 16
    return fm_widen((fm_halves)fm_load_bytes(source, 2 * count)[0]);
#else
    fm_halves stored = {0};
    memcpy(&stored, source, 2 * count);
    return fm_widen(stored);
#endif
}

FM_INLINE void fm_write_first(fm_element *target, fm_vec a, int count) {
#ifdef FM_AVX512
    _mm256_mask_storeu_epi16(target, (1u << count) - 1, (__m256i)fm_round(a));
#else
    union { fm_halves stored; fm_vec room; } rounded = {fm_round(a)};
    fm_copy_bytes(target, &rounded, 2 * count);
#endif
}

#endif
