/* The lossless codec on a GPU: a block for each frame, a warp for each tile, and a thread for each lane. */
#pragma once

#include "codec/kernels/kernel.h"

/* Several loads are in flight at once, since one block must read the whole frame. */
DEVICE uint64_t block_checksum(const codec_job *job, uint32_t stored_size) {
    enum { LOADS = 4 };
    const uint32_t count = stored_size / sizeof(u32x4);
    uint64_t sum = 0;
    for (uint32_t first = thread_index(); first < count; first += LOADS * KERNEL_THREADS) {
        u32x4 loaded[LOADS];
        UNROLLED for (uint32_t i = 0; i < LOADS; i++) {
            loaded[i] = ((const u32x4 *)job->stored)[frame_min(first + i * KERNEL_THREADS, count - 1)];
        }
        UNROLLED for (uint32_t i = 0; i < LOADS; i++) {
            const uint32_t pair = first + i * KERNEL_THREADS;
            const uint64_t even = frame_checksum_term((uint64_t)loaded[i][1] << 32 | loaded[i][0], 2 * pair, job->seed);
            const uint64_t odd =
                frame_checksum_term((uint64_t)loaded[i][3] << 32 | loaded[i][2], 2 * pair + 1, job->seed);
            sum += pair < count ? (pair ? even : 0) + odd : 0;
        }
    }
    return block_sum(sum);
}
