#include "codec/kernels/kernel.h"

KERNEL(pack_frames) {
    const codec_job job = block_job(&batch);
    uint64_t before = 0;
    for (uint32_t i = thread_index(); i < block_index(); i += KERNEL_THREADS) before += batch.status[i];
    u32x4 *to = (u32x4 *)(batch.packed + block_sum(before));
    const uint32_t count = batch.status[block_index()] / sizeof *to;
    for (uint32_t i = thread_index(); i < count; i += KERNEL_THREADS) to[i] = ((const u32x4 *)job.stored)[i];
}
