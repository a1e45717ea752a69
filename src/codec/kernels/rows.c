#include "codec/rows.h"

#include "codec/kernels/kernel.h"

/* `unit` is a constant in each caller, and divides every address and size. */
DEVICE void copy_units(const codec_rows *rows, bool gathers, uint32_t unit) {
    const uint32_t in_row = rows->size / unit, total = in_row * rows->count;
    for (uint32_t i = thread_index(); i < total; i += KERNEL_THREADS) {
        uint8_t *strided = rows->strided + i / in_row * rows->stride + i % in_row * unit;
        uint8_t *packed = rows->packed + i * unit;
        uint8_t *to = gathers ? packed : strided;
        const uint8_t *from = gathers ? strided : packed;
        if (unit == 16) *(u32x4 *)to = *(const u32x4 *)from;
        if (unit == 2) *(uint16_t *)to = *(const uint16_t *)from;
        if (unit == 1) *to = *from;
    }
}

#ifdef __CUDA_ARCH__
extern "C" __attribute__((global, launch_bounds(KERNEL_THREADS, 2))) void copy_rows(const rows_batch batch)
#else
__attribute__((visibility("default"))) void emulated_copy_rows(rows_batch batch);
void emulated_copy_rows(const rows_batch batch)
#endif
{
    /* It may lie across PCIe, so it is read once, in one request. */
    BLOCK_SHARED union {
        codec_rows rows;
        uint32_t words[sizeof(codec_rows) / 4];
    } copy;
    if (thread_index() < sizeof(codec_rows) / 4)
        copy.words[thread_index()] = ((const uint32_t *)&batch.rows[block_index()])[thread_index()];
    block_sync();
    const codec_rows rows = copy.rows;
    const uint64_t bits = (uintptr_t)rows.strided | (uintptr_t)rows.packed | rows.stride | rows.size;
    if (bits % 16 == 0)
        copy_units(&rows, batch.gathers, 16);
    else if (bits % 2 == 0)
        copy_units(&rows, batch.gathers, 2);
    else
        copy_units(&rows, batch.gathers, 1);
}
