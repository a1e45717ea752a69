/* What kernels are written with. tools/build-kernels compiles each .c file here into a module of ptx.inc. The tests
 * also compile them for the CPU, where tests/c/codec/emulator.c supplies the threads. */
#pragma once

#ifdef __CUDA_ARCH__
#pragma clang force_cuda_host_device begin
#endif
#include "codec/frame.h"
#ifdef __CUDA_ARCH__
#pragma clang force_cuda_host_device end

#define KERNEL(name)                                                                                                   \
    extern "C" __attribute__((global, launch_bounds(KERNEL_THREADS, 2))) void name(const codec_batch batch)
#define DEVICE static inline __attribute__((device, always_inline))
#define BLOCK_SHARED static __attribute__((shared))

DEVICE uint32_t thread_index(void) {
    return __nvvm_read_ptx_sreg_tid_x();
}

DEVICE uint32_t block_index(void) {
    return __nvvm_read_ptx_sreg_ctaid_x();
}

DEVICE void block_sync(void) {
    __nvvm_bar_sync(0);
}

DEVICE void warp_sync(void) {
    __nvvm_bar_warp_sync(~0U);
}

DEVICE uint32_t warp_ballot(bool vote) {
    return __nvvm_vote_ballot_sync(~0U, vote);
}

DEVICE uint32_t warp_read(uint32_t value, uint32_t lane) {
    return __nvvm_shfl_sync_idx_i32(~0U, value, lane, 31);
}

DEVICE void atomic_increment(uint32_t *word) {
    __nvvm_atom_add_gen_i((int *)word, 1);
}

DEVICE void atomic_min(uint32_t *word, uint32_t value) {
    __nvvm_atom_min_gen_ui(word, value);
}
#else
#define KERNEL(name)                                                                                                   \
    __attribute__((visibility("default"))) void emulated_##name(codec_batch batch);                                    \
    void emulated_##name(const codec_batch batch)
#define DEVICE SHARED_LOGIC
#define BLOCK_SHARED static

uint32_t thread_index(void);
uint32_t block_index(void);
void block_sync(void);
void warp_sync(void);
uint32_t warp_ballot(bool vote);
uint32_t warp_read(uint32_t value, uint32_t lane);
void atomic_increment(uint32_t *word);
void atomic_min(uint32_t *word, uint32_t value);
#endif

enum { WARPS = KERNEL_THREADS / LANES };
typedef uint32_t u32x2 __attribute__((vector_size(8)));
typedef uint32_t u32x4 __attribute__((vector_size(16)));

DEVICE uint32_t lane_index(void) {
    return thread_index() % LANES;
}

DEVICE uint32_t warp_index(void) {
    return thread_index() / LANES;
}

/* How many of the lanes before this one are in `ballot`. */
DEVICE uint32_t lanes_before(uint32_t ballot) {
    return (uint32_t)__builtin_popcount(ballot & ((1U << lane_index()) - 1));
}

/* The sum over this lane and those before it. */
DEVICE uint32_t warp_running_sum(uint32_t value) {
    UNROLLED for (uint32_t distance = 1; distance < LANES; distance *= 2) {
        const uint32_t earlier = warp_read(value, (lane_index() - distance) % LANES);
        value += lane_index() >= distance ? earlier : 0;
    }
    return value;
}

/* Every thread calls this, once in a kernel, and gets the total. */
DEVICE uint64_t block_sum(uint64_t value) {
    BLOCK_SHARED uint64_t sums[WARPS];
    UNROLLED for (uint32_t distance = 1; distance < LANES; distance *= 2) {
        const uint32_t other = lane_index() ^ distance, low = warp_read((uint32_t)value, other);
        value += (uint64_t)warp_read((uint32_t)(value >> 32), other) << 32 | low;
    }
    if (lane_index() == 0) sums[warp_index()] = value;
    block_sync();
    value = 0;
    UNROLLED for (uint32_t warp = 0; warp < WARPS; warp++) value += sums[warp];
    return value;
}

/* The block's job. It may lie across PCIe, so it is read once, in one request. */
DEVICE codec_job block_job(const codec_batch *batch) {
    BLOCK_SHARED union {
        codec_job job;
        uint32_t words[sizeof(codec_job) / 4];
    } copy;
    if (thread_index() < sizeof(codec_job) / 4)
        copy.words[thread_index()] = ((const uint32_t *)&batch->jobs[block_index()])[thread_index()];
    block_sync();
    return copy.job;
}

DEVICE void report_damage(const codec_batch *batch) {
    atomic_min(batch->status, block_index());
}

/* Whether the 4 * `count` bytes at `at` are within `size`, and aligned for one access. */
DEVICE bool is_whole(const uint8_t *bytes, uint32_t size, uint32_t at, uint32_t count) {
    return at < size && size - at >= 4 * count && ((uintptr_t)bytes + at) % (4 * count) == 0;
}

/* Writes 1, 2 or 4 words that belong at byte `at` of the decoded frame, as far as the job asks for them. */
DEVICE void write_decoded(const codec_job *job, uint32_t at, const uint32_t words[4], uint32_t count) {
    at -= job->skip; /* which wraps around before the range */
    if (is_whole(job->decoded, job->size, at, count)) {
        const u32x4 four = {words[0], words[1], words[2], words[3]};
        const u32x2 two = {words[0], words[1]};
        if (count == 4) *(u32x4 *)(job->decoded + at) = four;
        if (count == 2) *(u32x2 *)(job->decoded + at) = two;
        if (count == 1) *(uint32_t *)(job->decoded + at) = words[0];
        return;
    }
    UNROLLED for (uint32_t i = 0; i < 4 * count; i++) {
        if (at + i < job->size) job->decoded[at + i] = (uint8_t)(words[i / 4] >> 8 * (i % 4));
    }
}

/* Reads 1, 2 or 4 words at byte `at` of the frame to encode, with zeros past its end. */
DEVICE void read_decoded(const codec_job *job, uint32_t at, uint32_t words[4], uint32_t count) {
    UNROLLED for (uint32_t i = 0; i < 4; i++) words[i] = 0;
    if (!is_whole(job->decoded, job->frame_size, at, count)) {
        UNROLLED for (uint32_t i = 0; i < 4 * count; i++) {
            if (at + i < job->frame_size) words[i / 4] |= (uint32_t)job->decoded[at + i] << 8 * (i % 4);
        }
    } else if (count == 4) {
        const u32x4 four = *(const u32x4 *)(job->decoded + at);
        UNROLLED for (uint32_t i = 0; i < 4; i++) words[i] = four[i];
    } else if (count == 2) {
        const u32x2 two = *(const u32x2 *)(job->decoded + at);
        UNROLLED for (uint32_t i = 0; i < 2; i++) words[i] = two[i];
    } else {
        words[0] = *(const uint32_t *)(job->decoded + at);
    }
}
