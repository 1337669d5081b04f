/* All that the compiled code needs of the operating system. */
#ifndef FUSEDMM_SYSTEM_H
#define FUSEDMM_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static inline int64_t fm_nanoseconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    int64_t seconds = ticks.QuadPart / rate.QuadPart, rest = ticks.QuadPart % rate.QuadPart;
    return seconds * 1000000000 + rest * 1000000000 / rate.QuadPart;
}

/* The masks describe one group of up to 64 cores, and are equal unless the process is confined. */
static inline int fm_count_allowed_cores(void) {
    DWORD_PTR own, all;
    if (GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own != all)
        return __builtin_popcountll(own);
    return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

/* Asking can take longer than a small product, so the answer serves until the clock's next tick. */
static inline int fm_allowed_cores(void) {
    static volatile int cores;
    static volatile DWORD asked;
    DWORD now = GetTickCount();
    if (!cores || now != asked) cores = fm_count_allowed_cores(), asked = now;
    return cores;
}

/* The shortest sleep would last a whole tick of 15 ms. */
static inline void fm_nap(void) { SwitchToThread(); }

static inline void fm_prefer_huge_pages(void *memory, size_t size) {}

#else
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static inline int64_t fm_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static inline int fm_allowed_cores(void) {
#ifdef __linux__
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

static inline void fm_nap(void) { nanosleep(&(struct timespec){0, 20000}, NULL); }

/* It is only advice, so a failure does not matter. */
static inline void fm_prefer_huge_pages(void *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    size_t skipped = -(size_t)memory % (size_t)sysconf(_SC_PAGESIZE);
    if (skipped < size) madvise((char *)memory + skipped, size - skipped, MADV_HUGEPAGE);
#endif
}
#endif

/* A thread's rounding and flush-to-zero. MinGW's fenv runs cpuid, which takes microseconds in a VM. */
#if defined(_WIN32) && defined(__x86_64__)
typedef unsigned fm_float_mode;
#define fm_get_float_mode(mode) (*(mode) = __builtin_ia32_stmxcsr())
#define fm_set_float_mode(mode) __builtin_ia32_ldmxcsr(*(mode))
#else
#include <fenv.h>

typedef fenv_t fm_float_mode;
#define fm_get_float_mode fegetenv
#define fm_set_float_mode fesetenv
#endif

#ifdef __linux__
#include <sys/syscall.h>

#define fm_thread_id() syscall(SYS_gettid)
#define fm_current_core() sched_getcpu()

/* Lets a thread run wherever the calling one may, but for `core`, which may be -1. */
static inline void fm_keep_off(int64_t thread_id, int core) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0) return;
    if (core >= 0 && CPU_COUNT(&cores) > 1) CPU_CLR(core, &cores);
    sched_setaffinity(thread_id, sizeof cores, &cores);
}
#elif defined(_WIN32)
#define fm_thread_id() GetCurrentThreadId()
#define fm_current_core() (int)GetCurrentProcessorNumber()

/* A mask would confine the thread to one group of cores, so a machine with several is left alone. */
static inline void fm_keep_off(int64_t thread_id, int core) {
    DWORD_PTR cores, all;
    if (GetActiveProcessorGroupCount() > 1 || !GetProcessAffinityMask(GetCurrentProcess(), &cores, &all))
        return;
    if (core >= 0 && __builtin_popcountll(cores) > 1) cores &= ~((DWORD_PTR)1 << core);
    HANDLE thread = OpenThread(THREAD_SET_INFORMATION | THREAD_QUERY_INFORMATION, FALSE, (DWORD)thread_id);
    if (!thread) return;
    SetThreadAffinityMask(thread, cores);
    CloseHandle(thread);
}
#else
#define fm_thread_id() 1 /* only tells that a worker has started */
#define fm_current_core() (-1)
#define fm_keep_off(thread_id, core) ((void)0)
#endif

#endif
