/* The quantised types on a GPU. In each step a thread computes an octet, and stores it at once. */
#pragma once

#include "codec/kernels/kernel.h"
#include "codec/quant/ggml.h"
#include "codec/quant/schemes.h"

/* `blocks` is how many must fit a multiprocessor, which limits the registers. */
#ifdef __CUDA_ARCH__
#define QUANT_KERNEL(name, blocks)                                                                                     \
    extern "C" __attribute__((global, launch_bounds(KERNEL_THREADS, blocks))) void dequantize_##name(quant_job job)

DEVICE void prefetch(const uint8_t *address) {
    __asm__ volatile("prefetch.L2 [%0];" : : "l"(address));
}

DEVICE uint32_t upper_halves(uint32_t first, uint32_t second) {
    return __nvvm_prmt(first, second, 0x7632);
}
#else
#define QUANT_KERNEL(name, blocks)                                                                                     \
    __attribute__((visibility("default"))) void emulated_dequantize_##name(quant_job job);                             \
    void emulated_dequantize_##name(quant_job job)

DEVICE void prefetch(const uint8_t *address) {
    (void)*(const volatile uint8_t *)address;
}

DEVICE uint32_t upper_halves(uint32_t first, uint32_t second) {
    return first >> 16 | (second & 0xFFFF0000);
}
#endif

OCTET u32x4 narrow(tl_dtype to, floats values) {
    u32x4 pairs = {0};
    if (to == TL_DTYPE_F16) {
        EACH(i, 4) pairs[i] = to_half(values[2 * i]) | to_half(values[2 * i + 1]) << 16;
    } else {
        EACH(i, 4) pairs[i] = upper_halves(round_to_bf16(values[2 * i]), round_to_bf16(values[2 * i + 1]));
    }
    return pairs;
}

/* Writes the first `count` of 8 values. `whole` promises all, at an aligned address. */
OCTET void store_octet(const quant_job *job, uint64_t index, floats values, uint32_t count, bool whole) {
    if (job->rounding != TL_DTYPE_F32) {
        const u32x4 pairs = narrow(job->rounding, values);
        values = job->rounding == TL_DTYPE_F16 ? from_halves(pairs) : from_bf16s(pairs);
    }
    const uint32_t width = job->to == TL_DTYPE_F32 ? 4 : 2;
    uint8_t *out = job->out + index * width;
    const words bits = (words)values;
    u32x4 low = {bits[0], bits[1], bits[2], bits[3]}, high = {bits[4], bits[5], bits[6], bits[7]};
    if (width == 2) low = narrow(job->to, values);
    if (whole || (count >= 8 && (uintptr_t)out % sizeof low == 0)) {
        *(u32x4 *)out = low;
        if (width == 4) *(u32x4 *)(out + sizeof low) = high;
        return;
    }
    ROLLED for (uint32_t i = 0; i < frame_min(count, 8) * width / 2; i++) {
        ((uint16_t *)out)[i] = (uint16_t)(low[0] >> 16 * (i % 2));
        if (i % 2 == 0) continue;
        const u32x4 next_low = {low[1], low[2], low[3], high[0]}, next_high = {high[1], high[2], high[3], 0};
        low = next_low, high = next_high;
    }
}

/* A step's loads are too few to keep memory busy, so the block first asks for all its bytes: up to 12% faster. */
#define GGML_KERNEL(name, dtype, count, block_bytes)                                                                   \
    QUANT_KERNEL(name, 4) {                                                                                            \
        enum { OCTETS = (count) / 8, STEP_BYTES = QUANT_TILE / (count) * (block_bytes) };                              \
        const uint64_t first = (uint64_t)block_index() * QUANT_STEPS, ahead = thread_index() * 64;                     \
        if (ahead < QUANT_STEPS * STEP_BYTES && first * STEP_BYTES + ahead < job.parts[PART_VALUES].size)              \
            prefetch(job.parts[PART_VALUES].bytes + first * STEP_BYTES + ahead);                                       \
        uint64_t index = first * QUANT_TILE + 8 * thread_index();                                                      \
        uint64_t offset = first * STEP_BYTES + thread_index() / OCTETS * (block_bytes);                                \
        ROLLED for (uint32_t step = 0; step < QUANT_STEPS && index < job.elements; step++) {                           \
            store_octet(&job, index, name(job.parts[PART_VALUES].bytes + offset, thread_index() % OCTETS), 8, false);  \
            index += QUANT_TILE, offset += STEP_BYTES;                                                                 \
        }                                                                                                              \
    }

/* The thread's octet in the block's first square. */
OCTET quant_place first_place(const quant_job *job) {
    const uint32_t band = divide(block_index(), job->tiles_across), matrix = divide(band, job->tiles_down);
    const quant_place place = {matrix, (band - matrix * job->tiles_down.value) * QUANT_SQUARE + thread_index() / 8,
                               (block_index() - band * job->tiles_across.value) * QUANT_SQUARE * QUANT_STEPS +
                                   thread_index() % 8 * 8};
    return place;
}

/* A row's 8 threads share out its values in the block's squares. GPTQ's 8 rows may lie in one row of words. */
OCTET void prefetch_values(const quant_job *job, quant_place at, bool packed_down) {
    const uint32_t column = at.column + thread_index() % 8 * 24 + (packed_down ? at.row % 4 * 8 : 0);
    if (at.row >= job->rows || column >= job->columns) return;
    const uint64_t row = packed_down ? (uint64_t)at.row * job->bits / 32 : at.row;
    prefetch(part_at(job, PART_VALUES, at, row * job->values_pitch + column / 8 * (packed_down ? 32 : job->bits)));
}

/* With this pitch, and the right half of each row and the lower half of the rows moved by 4, no bank is hit twice. */
enum { SQUARE_PITCH = QUANT_SQUARE + 9 };

OCTET void store_place(const quant_job *job, quant_place at, floats values) {
    BLOCK_SHARED float square[QUANT_SQUARE * SQUARE_PITCH];
    uint32_t row = at.row, column = at.column, rows = job->rows, columns = job->columns;
    if (job->transposed) {
        const uint32_t line = thread_index() / 8, first = thread_index() % 8 * 8;
        const uint32_t skew = line / 32 * 4 + first / 32 * 4;
        float *across = square + (line * SQUARE_PITCH + first + skew),
              *down = square + (first * SQUARE_PITCH + line + skew);
        block_sync();
        EACH(i, 8) across[i] = values[i];
        block_sync();
        EACH(i, 8) values[i] = down[i * SQUARE_PITCH];
        row = at.column - first + line, column = at.row - line + first, rows = job->columns, columns = job->rows;
    }
    if (row < rows && column < columns)
        store_octet(job, (uint64_t)row * columns + column, values, columns - column, job->regular);
}

/* Moves the job to one matrix, so that no step need do that again. */
OCTET void enter_matrix(quant_job *job, quant_place *at) {
    EACH(i, PART_COUNT) job->parts[i].bytes += at->matrix * job->parts[i].step;
    job->out += (uint64_t)at->matrix * job->rows * job->columns * (job->to == TL_DTYPE_F32 ? 4 : 2);
    at->matrix = 0;
}

/* A thread outside the matrix computes an octet inside it, and stores none: it may be needed to transpose. */
#define SCHEME_STEPS(name, scheme, is_regular)                                                                         \
    job.regular = is_regular;                                                                                          \
    quant_place at = first_place(&job);                                                                                \
    enter_matrix(&job, &at);                                                                                           \
    prefetch_values(&job, at, TL_SCHEME_##scheme == TL_SCHEME_GPTQ || TL_SCHEME_##scheme == TL_SCHEME_GPTQ_V2);        \
    const uint32_t end = frame_min(job.columns, at.column / QUANT_SQUARE * QUANT_SQUARE + QUANT_SQUARE * QUANT_STEPS); \
    ROLLED for (; at.column / QUANT_SQUARE * QUANT_SQUARE < end; at.column += QUANT_SQUARE) {                          \
        const quant_place inside = {0, frame_min(at.row, job.rows - 1), at.column < job.columns ? at.column : 0};      \
        const factors shared = name##_factors(&job, inside);                                                           \
        store_place(&job, at, (name##_levels(&job, inside) - shared.zeros) * shared.scales);                           \
    }

#define SCHEME_KERNEL(name, scheme)                                                                                    \
    QUANT_KERNEL(name, 4){SCHEME_STEPS(name, scheme, true)} QUANT_KERNEL(any_##name, 2) {                              \
        SCHEME_STEPS(name, scheme, false)                                                                              \
    }
