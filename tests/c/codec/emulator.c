/* Each thread of a block is a coroutine. A warp runs alone until it reaches a barrier, and warps take turns in both
 * orders, so a missing barrier gives wrong bytes. Lanes or warps that part ways at a shared operation abort. */
#include "c/codec/emulator.h"

#include <stdio.h>
#include <stdlib.h>

#include "codec/kernels/kernel.h"

typedef enum stop { AT_EXCHANGE, AT_BARRIER, AT_END } stop;

static uint32_t current_thread, current_block;
static uint32_t offered[LANES], exchanged[LANES];
static void stop_at(stop where);

uint32_t thread_index(void) {
    return current_thread;
}

uint32_t block_index(void) {
    return current_block;
}

void block_sync(void) {
    stop_at(AT_BARRIER);
}

void warp_sync(void) {
    stop_at(AT_EXCHANGE);
}

uint32_t warp_read(uint32_t value, uint32_t lane) {
    offered[lane_index()] = value;
    stop_at(AT_EXCHANGE);
    return exchanged[lane];
}

uint32_t warp_ballot(bool vote) {
    static uint32_t ballot;
    (void)warp_read(vote, 0);
    for (uint32_t lane = LANES; lane_index() == 0 && lane--;) ballot = ballot << 1 | exchanged[lane];
    return ballot;
}

void atomic_increment(uint32_t *word) {
    ++*word;
}

void atomic_min(uint32_t *word, uint32_t value) {
    *word = frame_min(*word, value);
}

/* ThreadSanitizer takes a switch of stacks for calls that never return. */
#if defined(__GLIBC__) && defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#include <dlfcn.h>
#include <string.h>
#include <ucontext.h>

enum { STACK_BYTES = 32 << 10 };

static struct {
    ucontext_t context;
    void *place[5];
    bool started;
} threads[KERNEL_THREADS];
static void *scheduler[5];
static stop last_stop;
static union {
    void *symbol;
    void (*of_batch)(codec_batch batch);
    void (*of_job)(quant_job job);
    void (*of_rows)(rows_batch batch);
} kernel;
static const codec_batch *given_batch;
static const quant_job *given_job;
static const rows_batch *given_rows;

/* GCC must not assume that any register survives such a call. */
#ifdef __clang__
#define SWITCHES __attribute__((noinline, no_sanitize("address")))
#else
#define SWITCHES __attribute__((noipa, no_sanitize("address")))
#endif

/* swapcontext makes a system call each time, which would be nearly all of the run. And a sanitizer must not take this
 * for a jump out of the frames that it leaves. */
SWITCHES static void jump(void **place) {
    __builtin_longjmp(place, 1);
}

SWITCHES static void stop_at(stop where) {
    last_stop = where;
    if (!__builtin_setjmp(threads[current_thread].place)) jump(scheduler);
}

SWITCHES static void resume(void) {
    if (__builtin_setjmp(scheduler)) return;
    if (threads[current_thread].started) jump(threads[current_thread].place);
    threads[current_thread].started = true;
    setcontext(&threads[current_thread].context);
}

static void run_thread(void) {
    for (;;) {
        if (given_rows)
            kernel.of_rows(*given_rows);
        else
            given_batch ? kernel.of_batch(*given_batch) : kernel.of_job(*given_job);
        stop_at(AT_END);
    }
}

static void require(bool holds, const char *otherwise) {
    if (holds) return;
    fprintf(stderr, "kernel emulator: %s\n", otherwise);
    abort();
}

static stop run_warp(uint32_t warp) {
    for (;;) {
        stop first = AT_END;
        for (uint32_t lane = 0; lane < LANES; lane++) {
            current_thread = warp * LANES + lane;
            resume();
            if (lane == 0) first = last_stop;
            require(last_stop == first, "a warp's lanes part ways");
        }
        if (first != AT_EXCHANGE) return first;
        memcpy(exchanged, offered, sizeof offered);
    }
}

static void run_block(void) {
    static uint32_t reversed;
    reversed ^= WARPS - 1;
    for (stop first = AT_BARRIER; first != AT_END;) {
        first = run_warp(reversed);
        for (uint32_t warp = 1; warp < WARPS; warp++)
            require(run_warp(warp ^ reversed) == first, "a warp skips a barrier");
    }
}

SWITCHES static void create_thread(ucontext_t *context, void *stack) {
    getcontext(context);
    context->uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(context, run_thread, 0);
}

static bool emulate(const char *name, const codec_batch *batch, const quant_job *job, const rows_batch *rows,
                    uint32_t blocks) {
    char symbol[128];
    static _Alignas(16) char stacks[KERNEL_THREADS][STACK_BYTES];
    for (size_t i = 0; !kernel.symbol && i < KERNEL_THREADS; i++) create_thread(&threads[i].context, stacks[i]);
    snprintf(symbol, sizeof symbol, "emulated_%s", name);
    kernel.symbol = dlsym(RTLD_DEFAULT, symbol);
    require(kernel.symbol, "there is no such kernel");
    given_batch = batch, given_job = job, given_rows = rows;
    for (current_block = blocks; current_block--;) run_block();
    return true;
}
#else
static void stop_at(stop where) {
    (void)where;
}

static bool emulate(const char *name, const codec_batch *batch, const quant_job *job, const rows_batch *rows,
                    uint32_t blocks) {
    (void)name, (void)batch, (void)job, (void)rows, (void)blocks;
    return false;
}
#endif

bool emulate_kernel(const char *name, const codec_batch *batch) {
    return emulate(name, batch, NULL, NULL, batch->count);
}

bool emulate_dequantize(const char *name, const quant_job *job, uint32_t blocks) {
    return emulate(name, NULL, job, NULL, blocks);
}

bool emulate_rows(const rows_batch *batch, uint32_t blocks) {
    return emulate(ROWS_KERNEL, NULL, NULL, batch, blocks);
}
