/* NumPy's functions that the prebuilt kernels have no use for. Part of stage_support.h.
 * A lane's result never depends on the other lanes.
 */

#define FM_LIBM(name) FM_BY_PRECISION(name##f, name)
#define FM_SIGN_BIT ((fm_bits)fm_splat(-0.0))
#define FM_INFINITY ((fm_real)INFINITY)

FM_INLINE fm_vec fm_absolute(fm_vec a) { return (fm_vec)((fm_bits)a & ~FM_SIGN_BIT); }
FM_INLINE fm_vec fm_sign(fm_vec a) { return fm_select(fm_positive(a), fm_splat(1), fm_select(fm_positive(-a), fm_splat(-1), a + 0)); }

FM_INLINE int fm_any(fm_bits mask) {
    _Pragma("GCC unroll 4") for (int distance = 1; distance < FM_LANES; distance *= 2) {
        mask |= (fm_bits)fm_swap((fm_vec)mask, distance);
    }
    return mask[0] != 0;
}

/* Leaves the lanes in `rare` to a scalar function. */
static __attribute__((noinline, cold, unused)) fm_vec fm_by_lane(
    fm_real (*function)(fm_real, fm_real), fm_bits rare, fm_vec a, fm_vec b, fm_vec others) {
    for (int lane = 0; lane < FM_LANES; lane++) {
        if (rare[lane]) others[lane] = function(a[lane], b[lane]);
    }
    return others;
}

/* With a = 2^n m and m near 1, it is n ln 2 + 2 atanh((m - 1) / (m + 1)). */
FM_INLINE fm_vec fm_log(fm_vec a) {
    fm_bits is_tiny = (fm_bits)(a < FM_BY_PRECISION(FLT_MIN, DBL_MIN));
    fm_bits whole = (fm_bits)fm_select(is_tiny, a * 0x1p64f, a);
    fm_bits one = (fm_bits)fm_splat(1);
    fm_bits biased = (whole + (one - (fm_bits)fm_splat(0.7071067811865476))) >> FM_MANTISSA_BITS;
    fm_vec n = (fm_vec)(biased + (fm_bits)fm_splat(FM_ROUNDER)) - (FM_ROUNDER + FM_EXPONENT_BIAS);
    fm_vec f = (fm_vec)(whole - (biased << FM_MANTISSA_BITS) + one) - 1;
    fm_vec z = f / (f + 2), square = z * z;
#define FM_TERM(odd) sum = fm_fma(sum, square, fm_splat(2.0 / odd));
#if FM_DOUBLE
    fm_vec sum = fm_splat(2.0 / 21);
    FM_TERM(19) FM_TERM(17) FM_TERM(15) FM_TERM(13) FM_TERM(11) FM_TERM(9)
#else
    fm_vec sum = fm_splat(2.0 / 9);
#endif
    FM_TERM(7) FM_TERM(5) FM_TERM(3) FM_TERM(1)
#undef FM_TERM
    fm_vec result = fm_fma(n - fm_keep(is_tiny, fm_splat(64)), fm_splat(1 / FM_LOG2_E), sum * z);
    result = fm_select((fm_bits)(a < FM_INFINITY), result, a);
    return (fm_vec)((fm_bits)fm_select((fm_bits)(a == 0), fm_splat(-INFINITY), result) | (fm_bits)(a < 0));
}

/* The second term restores what rounding 1 + a lost. */
FM_INLINE fm_vec fm_log1p(fm_vec a) {
    fm_vec sum = a + 1;
    return fm_log(sum) + fm_keep(fm_positive(sum) & (fm_bits)(sum < FM_INFINITY), (a - (sum - 1)) / sum);
}

/* The error grows with |b log a|, by about one unit in the last place for each unit of that. */
FM_INLINE fm_vec fm_power(fm_vec a, fm_vec b) {
    fm_vec result = fm_exp(b * fm_log(a));
    fm_bits rare = (fm_bits)(result != result) | (fm_bits)((fm_bits)a == FM_SIGN_BIT);
    return fm_likely(!fm_any(rare)) ? result : fm_by_lane(FM_LIBM(pow), rare, a, b, result);
}

#ifdef _WIN32
/* MinGW's own are the x87's, which lose every digit of a large angle. Python has loaded Microsoft's. */
__declspec(dllimport) void *GetModuleHandleA(const char *), *GetProcAddress(void *, const char *);

static inline fm_real fm_turned_sine(fm_real a, fm_real quarters) {
    static double (*volatile found[2])(double);
    int turned = quarters != 0;
    if (!found[turned]) found[turned] = GetProcAddress(GetModuleHandleA("ucrtbase"), turned ? "cos" : "sin");
    return found[turned](a);
}
#else
static inline fm_real fm_turned_sine(fm_real a, fm_real quarters) { return quarters ? FM_LIBM(cos)(a) : FM_LIBM(sin)(a); }
#endif

/* sin(a + quarters pi / 2). pi / 2 comes in parts so short that their products with n are exact. */
FM_INLINE fm_vec fm_sine(fm_vec a, int quarters) {
    fm_vec n = fm_nearest_product(a, 0.6366197723675814), r = a;
#define FM_LESS(part) r = fm_fma(n, fm_splat(-(part)), r);
#if FM_DOUBLE
    FM_LESS(0x1.921fb548p0) FM_LESS(-0x1.de973dc8p-31) FM_LESS(-0x1.9d9cceba3f91fp-62)
#else
    FM_LESS(0x1.92p0) FM_LESS(0x1.fb4p-12) FM_LESS(0x1.444p-24) FM_LESS(0x1.68c234p-39)
#endif
#undef FM_LESS
    fm_vec minus_square = -r * r, odd = fm_splat(0), even = fm_splat(0);
#define FM_TERMS(factorial, next) \
    even = fm_fma(even, minus_square, fm_splat(1.0 / factorial)), odd = fm_fma(odd, minus_square, fm_splat(1.0 / factorial / next));
#if FM_DOUBLE
    FM_TERMS(20922789888000, 17) FM_TERMS(87178291200, 15) FM_TERMS(479001600, 13) FM_TERMS(3628800, 11)
#endif
    FM_TERMS(40320, 9) FM_TERMS(720, 7) FM_TERMS(24, 5) FM_TERMS(2, 3) FM_TERMS(1, 1)
#undef FM_TERMS
    fm_bits quadrant = (fm_bits)(n + (FM_ROUNDER + quarters));
    fm_bits size = (fm_bits)fm_select((fm_bits)((quadrant & 1) == 1), even, odd * r);
    fm_vec result = (fm_vec)(size ^ (quadrant & 2) << (8 * FM_REAL_BYTES - 2));
    fm_bits rare = (fm_bits)(fm_absolute(a) > FM_BY_PRECISION(0x1p13f, 0x1p22));
    return fm_likely(!fm_any(rare)) ? result : fm_by_lane(fm_turned_sine, rare, a, fm_splat(quarters), result);
}

FM_INLINE fm_vec fm_sin(fm_vec a) { return fm_sine(a, 0); }
FM_INLINE fm_vec fm_cos(fm_vec a) { return fm_sine(a, 1); }

#if FM_DOUBLE
static inline fm_real fm_one_erf(fm_real a, fm_real unused) { return erf(a); }
FM_INLINE fm_vec fm_erf(fm_vec a) { return fm_by_lane(fm_one_erf, ~(fm_bits){0}, a, a, a); }
#else
/* Taylor's series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun. */
FM_INLINE fm_vec fm_erf(fm_vec a) {
    fm_vec size = fm_absolute(a), square = a * a, t = 1 / fm_fma(size, fm_splat(0.3275911), fm_splat(1));
    fm_vec tail = fm_splat(1.061405429), series = fm_splat(1.1283791671 / 216);
#define FM_TERMS(far, near) tail = fm_fma(tail, t, fm_splat(far)), series = fm_fma(series, square, fm_splat(1.1283791671 / near));
    FM_TERMS(-1.453152027, -42) FM_TERMS(1.421413741, 10) FM_TERMS(-0.284496736, -3) FM_TERMS(0.254829592, 1)
#undef FM_TERMS
    fm_bits far = (fm_bits)(1 - tail * t * fm_exp(-square)) | ((fm_bits)a & FM_SIGN_BIT);
    return fm_select((fm_bits)(size < 0.45f), series * a, (fm_vec)far);
}
#endif

/* Adding this power of two leaves a small whole number in the lowest bits. */
FM_INLINE fm_bits fm_mix(fm_bits word, fm_vec term) {
    word = (word + ((fm_bits)(term + FM_BY_PRECISION(0x1p23f, 0x1p52)) & 0x7FFFFF) * 0x9E3779B9u) & 0xFFFFFFFFu;
    word = (word ^ word >> 16) * 0x85EBCA6Bu & 0xFFFFFFFFu;
    word = (word ^ word >> 13) * 0xC2B2AE35u & 0xFFFFFFFFu;
    return word ^ word >> 16;
}

/* dropout_draw of draws.pxd. */
FM_INLINE fm_vec fm_draw(fm_vec id, fm_vec seed, fm_vec place) {
    fm_bits fraction = fm_mix(fm_mix((fm_bits)id, seed), place) >> 9 << (FM_MANTISSA_BITS - 23);
    return (fm_vec)(fraction | (fm_bits)fm_splat(1)) - 1;
}

/* It has the sign of b. */
static inline fm_real fm_one_remainder(fm_real a, fm_real b) {
    fm_real rest = FM_LIBM(fmod)(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline fm_real fm_one_quotient(fm_real a, fm_real b) {
    fm_real rest = FM_LIBM(fmod)(a, b);
    return b == 0 ? a / b : FM_LIBM(round)((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

FM_INLINE fm_vec fm_remainder(fm_vec a, fm_vec b) { return fm_by_lane(fm_one_remainder, ~(fm_bits){0}, a, b, a); }
FM_INLINE fm_vec fm_floor_divide(fm_vec a, fm_vec b) { return fm_by_lane(fm_one_quotient, ~(fm_bits){0}, a, b, a); }
