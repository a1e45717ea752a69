/* Bytes that look like weights, for the codecs' tests and benchmark. */
#ifndef TESTS_SUPPORT_WEIGHTS_H
#define TESTS_SUPPORT_WEIGHTS_H

#include <math.h>
#include <string.h>

#include "codec/cast.h"

static inline uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state >> 32;
}

/* Close to normal, with a deviation of 0.02. */
static inline float next_weight(uint64_t *state) {
    int64_t sum = 0;
    for (int i = 0; i < 6; i++) sum += (int64_t)next_random(state) - INT32_MAX;
    return (float)((double)sum * (0.02 * 1.414 / 4294967296.0));
}

/* The nearest, ties to even. */
static inline uint8_t to_e4m3(float value) {
    const float size = fminf(fabsf(value), 448);
    uint32_t bits;
    memcpy(&bits, &size, 4);
    const uint32_t normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return (uint8_t)((signbit(value) ? 128 : 0) | (size < 0x1p-6F ? (uint32_t)nearbyintf(size * 512) : normal));
}

/* `size` bytes of `dtype`, which is F32, F16, BF16 or F8_E4M3. The values are first rounded to `origin`. */
static inline void fill_weights(uint8_t *out, size_t size, tl_dtype dtype, tl_dtype origin, uint64_t seed) {
    const size_t width = tl_dtype_describe(dtype)->block_bytes;
    for (size_t at = 0; at < size; at += width) {
        float weight = next_weight(&seed);
        uint8_t bytes[4];
        if (origin == TL_DTYPE_BF16 || origin == TL_DTYPE_F16) {
            dtype_convert(bytes, origin, &weight, TL_DTYPE_F32, 1);
            dtype_convert(&weight, TL_DTYPE_F32, bytes, origin, 1);
        }
        memcpy(bytes, &weight, 4);
        if (width == 2) dtype_convert(bytes, dtype, &weight, TL_DTYPE_F32, 1);
        if (width == 1) bytes[0] = to_e4m3(weight * 4480); /* 5 deviations reach the largest value */
        memcpy(out + at, bytes, size - at < width ? size - at : width);
    }
}

#endif
