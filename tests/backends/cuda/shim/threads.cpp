// A block's threads as coroutines. Each runs until it waits, as far from lockstep as CUDA allows, and
// every other block runs them backwards, so a missing barrier gives a wrong result. A barrier that a thread
// never reaches, or a shuffle that names an absent lane, is reported.

#include "threads.h"

#include <ucontext.h>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {
const unsigned MOST_THREADS = 256, WARP = 32, STACK_BYTES = 1 << 18;
const unsigned long long READY = 0, BLOCK_BARRIER = 1ull << 32, ENDED = 2ull << 32;

struct Thread {
    void *resume[5];
    unsigned long long waits_for, offered;  // a warp's mask, or one of the above
    ucontext_t context;
    char stack[STACK_BYTES];
} threads[MOST_THREADS];

void *scheduler[5], **arguments;
void (*kernel)(void **);
const char *fault;
unsigned at_block_barrier;

// Unlike swapcontext, this makes no system call.
__attribute__((noinline, noipa)) void jump(void **to) { __builtin_longjmp(to, 1); }
__attribute__((noinline, noipa)) void pass(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void wait(unsigned long long what) {
    threads[threadIdx.x].waits_for = what;
    pass(threads[threadIdx.x].resume, scheduler);
}

void live() {
    for (;; kernel(arguments)) wait(ENDED);
}

__attribute__((noinline, noipa)) void start(Thread &thread) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, STACK_BYTES};
    makecontext(&thread.context, live, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&thread.context);
}

bool release_warp(unsigned thread, unsigned mask) {
    Thread *warp = threads + thread / WARP * WARP;
    for (unsigned left = mask; left; left &= left - 1) {
        if (warp[__builtin_ctz(left)].waits_for != mask) return false;
    }
    for (unsigned left = mask; left; left &= left - 1) warp[__builtin_ctz(left)].waits_for = READY;
    return true;
}

// Runs one warp as far as it can go.
void run_warp(unsigned first, bool is_backwards) {
    for (bool has_run = true; has_run;) {
        has_run = false;
        for (unsigned k = 0; k < WARP; k++) {
            const unsigned own = threadIdx.x = first + (is_backwards ? WARP - 1 - k : k);
            if (own >= blockDim.x || threads[own].waits_for != READY) continue;
            pass(scheduler, threads[own].resume);
            has_run = true;
            at_block_barrier += threads[own].waits_for == BLOCK_BARRIER;
        }
        for (unsigned own = first; own < first + WARP && own < blockDim.x; own++) {
            const unsigned long long mask = threads[own].waits_for;
            if (mask != READY && mask < BLOCK_BARRIER) release_warp(own, mask);
        }
    }
}

void run_block(bool is_backwards) {
    const unsigned warps = (blockDim.x + WARP - 1) / WARP;
    do {
        at_block_barrier = 0;
        for (unsigned own = 0; own < blockDim.x; own++) threads[own].waits_for = READY;
        for (unsigned k = 0; k < warps; k++) run_warp(WARP * (is_backwards ? warps - 1 - k : k), is_backwards);
    } while (at_block_barrier == blockDim.x);
    for (unsigned own = 0; own < blockDim.x; own++) {
        if (threads[own].waits_for != ENDED) fault = "a thread waits at a barrier that others never reach";
    }
}
}  // namespace

void __syncthreads() { wait(BLOCK_BARRIER); }

void __syncwarp(unsigned mask) {
    if (!(mask >> threadIdx.x % WARP & 1)) fault = "a mask leaves out the calling lane";
    wait(mask);
}

unsigned long long exchange(unsigned mask, unsigned long long own, int apart) {
    const unsigned other = threadIdx.x ^ apart;
    if (apart >= (int)WARP || !(mask >> other % WARP & 1)) fault = "a shuffle reads a lane outside its mask";
    threads[threadIdx.x].offered = own;
    __syncwarp(mask);
    const unsigned long long found = threads[other % MOST_THREADS].offered;
    __syncwarp(mask);
    return found;
}

extern "C" const char *run_grid(void (*entry)(void **), void (*poison)(), void **given, unsigned x, unsigned y, unsigned size) {
    static unsigned launches;
    if (size > MOST_THREADS) return "too many threads in a block";
    for (threadIdx.x = 0; threadIdx.x < MOST_THREADS && (!launches || fault); threadIdx.x++) start(threads[threadIdx.x]);
    kernel = entry, arguments = given, fault = nullptr, gridDim = {x, y}, blockDim = {size, 1}, launches++;
    for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < x && !fault; blockIdx.x++) {
            poison();
            run_block((blockIdx.x + launches) % 2);
        }
    }
    return fault;
}
