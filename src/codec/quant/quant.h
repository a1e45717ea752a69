/* Quantised weights. A scheme's arithmetic is written once, for an octet of 8 neighbouring values, in ggml.h or
 * schemes.h. cpu.h loops over it, and a kernel gives an octet to each thread. This header builds for the GPU too. */
#pragma once

#include <tensorlift/dequantize.h>

/* Each is X(name, its tl_dtype or tl_scheme, ...), and each list is one GPU module. ggml's also have the elements and
 * the bytes of a block. */
#define GGML_BASIC_TYPES(X)                                                                                            \
    X(q4_0, Q4_0, 32, 18)                                                                                              \
    X(q4_1, Q4_1, 32, 20)                                                                                              \
    X(q5_0, Q5_0, 32, 22)                                                                                              \
    X(q5_1, Q5_1, 32, 24)                                                                                              \
    X(q8_0, Q8_0, 32, 34)                                                                                              \
    X(q2_k, Q2_K, 256, 84)                                                                                             \
    X(q3_k, Q3_K, 256, 110)                                                                                            \
    X(q4_k, Q4_K, 256, 144)                                                                                            \
    X(q5_k, Q5_K, 256, 176)                                                                                            \
    X(q6_k, Q6_K, 256, 210)
#define GGML_IQ_TYPES(X)                                                                                               \
    X(iq1_s, IQ1_S, 256, 50)                                                                                           \
    X(iq1_m, IQ1_M, 256, 56)                                                                                           \
    X(iq2_xxs, IQ2_XXS, 256, 66)                                                                                       \
    X(iq2_xs, IQ2_XS, 256, 74)                                                                                         \
    X(iq2_s, IQ2_S, 256, 82)                                                                                           \
    X(iq3_xxs, IQ3_XXS, 256, 98)                                                                                       \
    X(iq3_s, IQ3_S, 256, 110)                                                                                          \
    X(iq4_nl, IQ4_NL, 32, 18)                                                                                          \
    X(iq4_xs, IQ4_XS, 256, 136)
#define GGML_OTHER_TYPES(X)                                                                                            \
    X(q1_0, Q1_0, 128, 18)                                                                                             \
    X(q2_0, Q2_0, 64, 18)                                                                                              \
    X(q8_1, Q8_1, 32, 36)                                                                                              \
    X(q8_k, Q8_K, 256, 292)                                                                                            \
    X(tq1_0, TQ1_0, 256, 54)                                                                                           \
    X(tq2_0, TQ2_0, 256, 66)                                                                                           \
    X(ggml_mxfp4, MXFP4, 32, 17)                                                                                       \
    X(ggml_nvfp4, NVFP4, 64, 36)
#define BYTE_SCHEMES(X) X(scaled, SCALED) X(comfy_fp8, COMFY_FP8) X(comfy_mxfp8, COMFY_MXFP8) X(compressed, COMPRESSED)
#define FP4_SCHEMES(X) X(mxfp4, MXFP4) X(nvfp4, NVFP4) X(compressed_nvfp4, COMPRESSED_NVFP4) X(comfy_nvfp4, COMFY_NVFP4)
#define PACKED_SCHEMES(X)                                                                                              \
    X(compressed_packed, COMPRESSED_PACKED) X(gptq, GPTQ) X(gptq_v2, GPTQ_V2) X(awq, AWQ) X(bitsandbytes, BITSANDBYTES)

#define GGML_TYPES(X) GGML_BASIC_TYPES(X) GGML_IQ_TYPES(X) GGML_OTHER_TYPES(X)
#define SCHEMES(X) BYTE_SCHEMES(X) FP4_SCHEMES(X) PACKED_SCHEMES(X)

typedef enum quant_part_index {
    PART_VALUES,
    PART_SCALES,
    PART_ZEROS,
    PART_GLOBAL_SCALE,
    PART_GROUPS,
    PART_LEVELS,
    PART_NESTED_LEVELS,
    PART_NESTED_SCALES,
    PART_COUNT,
} quant_part_index;

typedef struct quant_part {
    const uint8_t *bytes; /* NULL if absent */
    uint64_t size;        /* of one matrix's */
    uint64_t step;        /* to the next matrix's: `size`, or 0 if they share it */
} quant_part;

/* Divides a number below 2^31 by multiplying, since a GPU has no instruction that divides. */
typedef struct quant_divisor {
    uint32_t value, multiplier, shift;
} quant_divisor;

/* A checked tl_quantized: whatever its parts hold, no scheme reads outside them. Kernels take it by value. */
typedef struct quant_job {
    quant_part parts[PART_COUNT];
    uint8_t *out;
    uint64_t elements; /* of all matrices */
    tl_dtype to;
    tl_dtype rounding; /* F32 for none */

    /* The rest is not for ggml's types. */
    tl_dtype values_dtype, scales_dtype;
    uint32_t matrices, rows, columns, bits;
    uint32_t values_pitch, zeros_pitch; /* bytes from a stored row to the next */
    uint32_t scale_rows, scale_columns;
    quant_divisor block_rows, block_columns;
    quant_divisor tiles_across, tiles_down; /* a GPU's */
    uint32_t run;                           /* a power of 2: each aligned run of so many columns shares a scale */
    uint32_t block_shift, nested_shift;
    float nested_offset;
    bool transposed;
    /* As nearly every real weight is: 4 or 8 bits, whole octets that share a scale, and addresses that suit the widest
     * loads and stores. Its kernel is built knowing that, and needs half the registers. */
    bool regular;
} quant_job;

/* A GPU's block of threads takes QUANT_STEPS squares side by side, or as many values of ggml's types. */
enum { QUANT_SQUARE = 64, QUANT_STEPS = 4, QUANT_TILE = QUANT_SQUARE * QUANT_SQUARE };

/* The octet at `column`, a multiple of 8. For ggml's types, `row` counts runs of QUANT_TILE values. */
typedef struct quant_place {
    uint32_t matrix, row, column;
} quant_place;

/* Computes `count` values from a place on, and may write up to 7 more. */
typedef void quant_function(const quant_job *job, quant_place from, uint32_t count, float *out);

typedef struct quant_type {
    tl_scheme scheme;
    tl_dtype dtype;         /* for TL_SCHEME_GGML */
    const char *kernels[2]; /* by `regular`; in one module */
    quant_function *run;
} quant_type;

/* The table, once for each instruction set. Each ends with a zeroed entry. */
extern const quant_type quant_types_plain[], quant_types_avx2[];

/* The fastest of those that this CPU runs. */
const quant_type *quant_types(void);

/* On the CPU a job is cut into tiles of at most QUANT_TILE values, which threads may run in any order. */
uint64_t quant_tile_count(const quant_type *type, const quant_job *job);
void quant_run(const quant_type *type, const quant_job *job, uint64_t first_tile, uint64_t tiles);
