/* The table of schemes with their loops for the CPU. A file includes this once for its instruction set. */
#pragma once

#include <string.h>

#include "codec/quant/ggml.h"
#include "codec/quant/schemes.h"

/* 4 octets at a time, which share most of their scales and shifts. */
#define GGML_LOOP(name, dtype, elements, size)                                                                         \
    OCTET_TARGET static void name##_run(const quant_job *job, quant_place from, uint32_t count, float *restrict out) { \
        const uint8_t *block =                                                                                         \
            job->parts[PART_VALUES].bytes + (uint64_t)from.row * (QUANT_TILE / (elements) * (size));                   \
        for (; count; count -= (elements), block += (size)) {                                                          \
            ROLLED for (uint32_t first = 0; first < (elements) / 32; first++, out += 32) {                             \
                EACH(i, 4) {                                                                                           \
                    const floats values = name(block, 4 * first + i);                                                  \
                    memcpy(out + 8 * i, &values, sizeof values);                                                       \
                }                                                                                                      \
            }                                                                                                          \
        }                                                                                                              \
    }
GGML_TYPES(GGML_LOOP)

#define SCHEME_LOOP(name, scheme)                                                                                      \
    OCTET_TARGET static void name##_run(const quant_job *job, quant_place at, uint32_t count, float *restrict out) {   \
        for (const uint32_t end = at.column + count; at.column < end;) {                                               \
            const factors shared = name##_factors(job, at);                                                            \
            do {                                                                                                       \
                const floats values = (name##_levels(job, at) - shared.zeros) * shared.scales;                         \
                memcpy(out, &values, sizeof values);                                                                   \
                out += 8, at.column += 8;                                                                              \
            } while (at.column < end && at.column & (job->run - 1));                                                   \
        }                                                                                                              \
    }
SCHEMES(SCHEME_LOOP)

#define GGML_ENTRY(name, dtype, elements, size)                                                                        \
    {TL_SCHEME_GGML, TL_DTYPE_##dtype, {"dequantize_" #name, "dequantize_" #name}, name##_run},
#define SCHEME_ENTRY(name, scheme)                                                                                     \
    {TL_SCHEME_##scheme, TL_DTYPE_STORED, {"dequantize_any_" #name, "dequantize_" #name}, name##_run},
#define QUANT_ENTRIES GGML_TYPES(GGML_ENTRY) SCHEMES(SCHEME_ENTRY)
