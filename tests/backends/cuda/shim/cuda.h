// The part of CUDA C++ that the kernels use. It includes no library header, which keeps it quick.

#include "threads.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared")))

__shared__ volatile char keeps_the_section;
extern char __start_shared[] __attribute__((visibility("hidden")));
extern char __stop_shared[] __attribute__((visibility("hidden")));
extern "C" void poison_shared() {
    keeps_the_section = 0;
    __builtin_memset(__start_shared, 255, __stop_shared - __start_shared);
}

template <class To, class From> static To same_bits(From from) {
    To to = 0;
    __builtin_memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
    return to;
}
#define __uint_as_float same_bits<float, unsigned>
#define __float_as_uint same_bits<unsigned, float>
#define __longlong_as_double same_bits<double, long long>
#define __double_as_longlong same_bits<long long, double>
#define __fdividef(a, b) ((float)(a) / (float)(b))
#define fm_widen_float16(bits) ((float)same_bits<_Float16>(bits))
#define fm_round_float16(value) same_bits<unsigned short>((_Float16)(float)(value))

template <class T> static T __shfl_xor_sync(unsigned mask, T own, int apart) {
    return same_bits<T>(exchange(mask, same_bits<unsigned long long>(own), apart));
}

template <class T> static T __shfl_sync(unsigned mask, T own, int lane, int width) {
    return __shfl_xor_sync(mask, own, (threadIdx.x % width) ^ (lane % width));
}

// A thread runs alone until it waits, so these need no lock.
template <class T> static T atomicAdd(T *place, T term) { T old = *place; *place += term; return old; }
static int atomicCAS(int *place, int expected, int wanted) {
    int old = *place;
    if (old == expected) *place = wanted;
    return old;
}
static long long clock64() { static long long ticks; return ticks += 1000000; }

#define UNARY(name) \
    static float name(float a) { return __builtin_##name##f(a); } \
    static double name(double a) { return __builtin_##name(a); }
#define BINARY(name) \
    static float name(float a, float b) { return __builtin_##name##f(a, b); } \
    static double name(double a, double b) { return __builtin_##name(a, b); }
UNARY(exp) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(sin) UNARY(cos) UNARY(sqrt) UNARY(fabs) UNARY(rint) UNARY(erf)
BINARY(pow) BINARY(fmod)
