// What every kernel starts with, after a definition of `real`. It needs no header of the toolkit.

#ifdef __CUDACC_RTC__
#pragma nv_diag_suppress 177, 550  // a kernel uses only some of what is declared
#endif

typedef long long int64;
#define FM_DEVICE static __device__ __forceinline__

// The most threads that a multiprocessor holds.
#if __CUDA_ARCH__ == 750
#define FM_RESIDENT_THREADS 1024
#elif __CUDA_ARCH__ % 100 == 0 && __CUDA_ARCH__ < 1100
#define FM_RESIDENT_THREADS 2048
#else
#define FM_RESIDENT_THREADS 1536
#endif

struct fm_float16 { unsigned short bits; };
struct fm_bfloat16 { unsigned short bits; };

// N elements that move in one instruction, or in several of 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) fm_pack { T at[N]; };

#ifdef __CUDA_ARCH__
FM_DEVICE float fm_widen_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
FM_DEVICE unsigned short fm_round_float16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

template <class T> FM_DEVICE const T *fm_row(const T *first, int64 row, int64 stride) {
    return (const T *)((const char *)first + row * stride);
}

// Hides how a lane's first address was formed, or the compiler would form it anew for each edge.
template <class T> FM_DEVICE const T *fm_kept_whole(const T *address) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
#endif
    return address;
}

template <class T> FM_DEVICE T fm_read(T stored) { return stored; }
FM_DEVICE float fm_read(fm_float16 stored) { return fm_widen_float16(stored.bits); }
FM_DEVICE float fm_read(fm_bfloat16 stored) { return __uint_as_float((unsigned)stored.bits << 16); }

template <class T, class V> FM_DEVICE void fm_write(T &target, V value) { target = (T)value; }
FM_DEVICE void fm_write(fm_float16 &target, real value) { target.bits = fm_round_float16(value); }
FM_DEVICE void fm_write(fm_bfloat16 &target, real value) {
    unsigned bits = __float_as_uint(value);
    target.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// An edge's place travels in the bits of a real, which no arithmetic touches.
FM_DEVICE unsigned fm_bits(float a) { return __float_as_uint(a); }
FM_DEVICE unsigned fm_bits(double a) { return (unsigned)__double_as_longlong(a); }
FM_DEVICE real fm_from_bits(unsigned bits) {
    return sizeof(real) == 4 ? (real)__uint_as_float(bits) : (real)__longlong_as_double(bits);
}
FM_DEVICE bool fm_same_bits(real a, real b) { return fm_bits(a) == fm_bits(b); }

// dropout_draw of draws.pxd.
FM_DEVICE unsigned fm_mix(unsigned word, real term) {
    word += (unsigned)term * 0x9E3779B9u;
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
}
FM_DEVICE real fm_draw(real id, real seed, real place) {
    return (real)(fm_mix(fm_mix(fm_bits(id), seed), place) >> 9) / 8388608;
}

FM_DEVICE real fm_infinity() { return __uint_as_float(0x7f800000); }
FM_DEVICE real fm_lowest() { return sizeof(real) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308; }

// NumPy's functions. NaN on either side spreads, and the first argument wins a tie.
template <class T> FM_DEVICE T fm_maximum(T a, T b) { return a >= b || a != a ? a : b; }
template <class T> FM_DEVICE T fm_minimum(T a, T b) { return a <= b || a != a ? a : b; }
FM_DEVICE real fm_sign(real a) { return a > 0 ? 1 : a < 0 ? -1 : a + 0; }
// The quick division errs by two units in the last place, and gives 0 only for a subnormal result.
FM_DEVICE real fm_expit(real a) { return sizeof(real) == 4 ? __fdividef(1, 1 + exp(-a)) : 1 / (1 + exp(-a)); }
FM_DEVICE real fm_remainder(real a, real b) {
    real rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
FM_DEVICE real fm_floor_divide(real a, real b) {
    real rest = fmod(a, b);
    return b == 0 ? a / b : rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}
FM_DEVICE int64 fm_integer_quotient(int64 a, int64 b) {
    return b == 0 || b == -1 ? a * b : a / b - (a % b && (a < 0) != (b < 0));
}
FM_DEVICE int64 fm_integer_remainder(int64 a, int64 b) { return b ? a - b * fm_integer_quotient(a, b) : 0; }
FM_DEVICE int64 fm_index_within(int64 index, int64 length) {
    return fm_minimum(fm_maximum(index < 0 ? index + length : index, 0LL), length - 1);
}

// The calling thread and its neighbours within the warp, `count` in all.
FM_DEVICE unsigned fm_mask_of(int count) {
    return count >= 32 ? ~0u : ((1u << count % 32) - 1) << (threadIdx.x % 32 / count * count);
}

// Trees over N neighbouring lanes. Each of them gets the result.
template <int N, class T> FM_DEVICE T fm_sum_across(unsigned mask, T a) {
    for (int apart = 1; apart < N; apart *= 2) a += __shfl_xor_sync(mask, a, apart);
    return a;
}
template <int N, class T> FM_DEVICE T fm_max_across(unsigned mask, T a) {
    for (int apart = 1; apart < N; apart *= 2) a = fm_maximum(a, __shfl_xor_sync(mask, a, apart));
    return a;
}

// A place is an edge's position plus 1, or 0 for no edge. The earlier one wins a tie.
// These use & and |, since && and || become branches on the data.
FM_DEVICE bool fm_beats(real a, real b) { return !(a <= b) & (b == b); }
FM_DEVICE void fm_take_if(bool takes, real &best, real &place, real other, real other_place) {
    best = takes ? other : best, place = takes ? other_place : place;
}
FM_DEVICE void fm_merge_later(real &best, real &place, real other, real other_place) {
    fm_take_if(fm_beats(other, best), best, place, other, other_place);
}
FM_DEVICE void fm_merge_best(real &best, real &place, real other, real other_place) {
    bool is_earlier = fm_bits(other_place) - 1 < fm_bits(place) - 1;
    fm_take_if(fm_beats(other, best) | (is_earlier & !fm_beats(best, other)), best, place, other, other_place);
}

// Joins two sums of exp(score - top), and gives the factors that bring each to the new top.
FM_DEVICE fm_pack<real, 2> fm_merge_softmax(real &top, real &total, real other_top, real other_total) {
    real highest = other_top > top ? other_top : top;
    fm_pack<real, 2> factors = {{exp(top - highest), exp(other_top - highest)}};
    top = highest, total = total * factors.at[0] + other_total * factors.at[1];
    return factors;
}
