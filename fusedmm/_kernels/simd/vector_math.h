/* Elementary functions on vectors, good to a few units in the last place. Part of vector.h.
 * NaN gives NaN, and infinities give the limits.
 */

#define FM_MANTISSA_BITS FM_BY_PRECISION(23, 52)
#define FM_EXPONENT_BIAS FM_BY_PRECISION(127, 1023)
/* Adding this rounds to an integer, which lands in the low bits. */
#define FM_ROUNDER FM_BY_PRECISION(0x1.8p23f, 0x1.8p52)
#define FM_LOG2_E 1.4426950408889634

FM_INLINE fm_vec fm_clamp(fm_vec a, fm_real low, fm_real high) {
    return fm_if_below(fm_splat(high), fm_if_above(fm_splat(low), a));
}

FM_INLINE fm_vec fm_nearest_product(fm_vec a, fm_real factor) {
    return fm_fma(a, fm_splat(factor), fm_splat(FM_ROUNDER)) - FM_ROUNDER;
}

/* 2^n for a whole n in the normal range. One step past either end gives 0 or infinity. */
FM_INLINE fm_vec fm_power_of_two(fm_vec n) {
    return (fm_vec)((fm_bits)(n + (FM_ROUNDER + FM_EXPONENT_BIAS)) << FM_MANTISSA_BITS);
}

/* Returns r and sets n, where a = n ln 2 + r and |r| <= ln(2) / 2.
 * ln 2 comes in two parts, the first so short that its product with n is exact. */
FM_INLINE fm_vec fm_reduce_by_ln2(fm_vec a, fm_vec *n) {
    *n = fm_nearest_product(a, FM_LOG2_E);
    fm_vec r = fm_fma(*n, fm_splat(-FM_BY_PRECISION(0x1.63p-1, 0x1.62e42feep-1)), a);
    return fm_fma(*n, fm_splat(-FM_BY_PRECISION(-2.1219444005469057e-4, 1.9082149292705877e-10)), r);
}

/* (exp(r) - 1) / r by its Taylor series, for a reduced r. */
FM_INLINE fm_vec fm_exp_slope(fm_vec r) {
#define FM_TERM(factorial) sum = fm_fma(sum, r, fm_splat(1.0 / factorial));
#if FM_DOUBLE
    fm_vec sum = fm_splat(1.0 / 6227020800);
    FM_TERM(479001600) FM_TERM(39916800) FM_TERM(3628800) FM_TERM(362880) FM_TERM(40320) FM_TERM(5040)
#else
    fm_vec sum = fm_splat(1.0 / 5040);
#endif
    FM_TERM(720) FM_TERM(120) FM_TERM(24) FM_TERM(6) FM_TERM(2) FM_TERM(1)
#undef FM_TERM
    return sum;
}

FM_INLINE fm_vec fm_exp(fm_vec a) {
    const fm_real reach = FM_BY_PRECISION(110, 750);
    fm_vec n, r = fm_reduce_by_ln2(fm_clamp(a, -reach, reach), &n);
    /* Two factors, so that subnormal results and overflow both come out right. */
    fm_vec half = fm_nearest_product(n, 0.5);
    return fm_fma(fm_exp_slope(r), r, fm_splat(1)) * fm_power_of_two(half) * fm_power_of_two(n - half);
}

/* exp(a) for a <= 0. A subnormal result may come out as 0. */
FM_INLINE fm_vec fm_exp_of_negative(fm_vec a) {
    fm_vec n, r = fm_reduce_by_ln2(fm_if_above(fm_splat(-FM_EXPONENT_BIAS / FM_LOG2_E), a), &n);
    return fm_fma(fm_exp_slope(r), r, fm_splat(1)) * fm_power_of_two(n);
}

/* 1 / (1 + exp(a)), which is sigmoid(-a). A subnormal result may come out as 0. */
FM_INLINE fm_vec fm_sigmoid_of_minus(fm_vec a) {
    fm_vec n, r = fm_reduce_by_ln2(fm_clamp(a, -60, FM_BY_PRECISION(88.7, 709.7)), &n);
    return 1 / fm_fma(fm_fma(fm_exp_slope(r), r, fm_splat(1)), fm_power_of_two(n), fm_splat(1));
}

/* By exp(2|a|) - 1, which keeps its digits near 0. */
FM_INLINE fm_vec fm_tanh(fm_vec a) {
    fm_bits sign = (fm_bits)a & (fm_bits)fm_splat(-0.0);
    fm_vec size = (fm_vec)((fm_bits)a ^ sign);
    fm_vec n, r = fm_reduce_by_ln2(fm_if_below(fm_splat(40), size + size), &n);
    fm_vec power = fm_power_of_two(n);
    fm_vec expm1 = fm_fma(fm_exp_slope(r) * r, power, power - 1);
    return (fm_vec)((fm_bits)(expm1 / (expm1 + 2)) | sign);
}

/* log2(1 + a) for a >= 0. With 1 + a = 2^n (1 + f), it is n + 2 atanh(f / (2 + f)) / ln 2. */
FM_INLINE fm_vec fm_log2_one_plus(fm_vec a) {
    fm_bits whole = (fm_bits)(a + 1);
    fm_bits exponent = (whole - (fm_bits)fm_splat(0.7071067811865476)) >> FM_MANTISSA_BITS;
    fm_vec n = (fm_vec)(exponent + (fm_bits)fm_splat(FM_ROUNDER)) - FM_ROUNDER;
    fm_vec mantissa = (fm_vec)(whole - (exponent << FM_MANTISSA_BITS));
    fm_vec f = fm_select((fm_bits)(n == 0), a, mantissa - 1); /* 1 + a would lose a small a */
    fm_vec z = f / (f + 2), square = z * z;
#define FM_TERM(odd) sum = fm_fma(sum, square, fm_splat(2 * FM_LOG2_E / odd));
#if FM_DOUBLE
    fm_vec sum = fm_splat(2 * FM_LOG2_E / 21);
    FM_TERM(19) FM_TERM(17) FM_TERM(15) FM_TERM(13) FM_TERM(11) FM_TERM(9)
#else
    fm_vec sum = fm_splat(2 * FM_LOG2_E / 9);
#endif
    FM_TERM(7) FM_TERM(5) FM_TERM(3) FM_TERM(1)
#undef FM_TERM
    return fm_select((fm_bits)(a < (fm_real)INFINITY), fm_fma(sum, z, n), a);
}

#if !FM_DOUBLE
/* a^b for a normal a > 0, continuous and within (0.6 b + 0.3)%, which is enough for a force.
 * A float's bits are nearly its logarithm, and a parabola makes up most of the difference. */
FM_INLINE fm_vec fm_rough_power(fm_vec a, fm_real b) {
    typedef int32_t integers __attribute__((vector_size(FM_VECTOR_BYTES)));
    fm_vec f = (fm_vec)(((fm_bits)a & 0x7fffff) | 0x3f800000) - 1;
    fm_vec log = fm_fma(__builtin_convertvector((integers)a, fm_vec), fm_splat(0x1p-23f), fm_splat(-127));
    log = fm_clamp(fm_fma(fm_fma(f, fm_splat(-0.3466f), fm_splat(0.3466f)), f, log) * b, -60, 60);
    fm_vec n = (log - 0.5f + FM_ROUNDER) - FM_ROUNDER;
    f = log - n;
    return fm_fma(fm_fma(f, fm_splat(0.3431f), fm_splat(0.6569f)), f, fm_splat(1)) * fm_power_of_two(n);
}
#endif
