/* What the processor and the OpenMP runtime offer, with or without OpenMP in the build. */
#ifndef FUSEDMM_CPU_H
#define FUSEDMM_CPU_H

/* The compiler's check includes whether the operating system saves the wide registers. */
#if defined(__x86_64__)
#include <cpuid.h>

static inline int fm_has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static inline int fm_has_avx512(void) {
    return fm_has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#else
static inline int fm_has_avx2(void) { return 0; }
static inline int fm_has_avx512(void) { return 0; }
#endif

#ifdef _OPENMP
#include <omp.h>
#define FM_OPENMP 1
#define fm_thread_limit() (omp_get_max_threads() < omp_get_thread_limit() ? omp_get_max_threads() : omp_get_thread_limit())
#define fm_most_threads() omp_get_thread_limit()
#define fm_bound_processors() (omp_get_proc_bind() == omp_proc_bind_false ? 0 : omp_get_num_procs())
#else
#define omp_get_thread_num() 0
#define FM_OPENMP 0
#define fm_thread_limit() 1
#define fm_most_threads() 1
#define fm_bound_processors() 0
#endif

/* Cython's own `parallel` asks after the GIL, which a thread unknown to Python must not do. */
static inline void fm_parallel(int threads, void (*body)(void *, int), void *context) {
#pragma omp parallel num_threads(threads)
    body(context, omp_get_thread_num());
}

#include "system.h"

/* The cores that the calling thread may run on. Under OMP_PROC_BIND that is only its own place,
 * and OpenMP knows the rest. */
static inline int fm_processors(void) {
    return fm_bound_processors() ? fm_bound_processors() : fm_allowed_cores();
}

/* For a loop that waits on another core. */
#if defined(__x86_64__)
#define fm_pause() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define fm_pause() __asm__ volatile("yield")
#else
#define fm_pause() ((void)0)
#endif

#endif
