/* Turns quantised weights into floats, with the bits that each scheme's own library gives. */
#ifndef TENSORLIFT_DEQUANTIZE_H
#define TENSORLIFT_DEQUANTIZE_H

#include <tensorlift/device.h>
#include <tensorlift/dtype.h>

/* Each comment names the parts that the scheme takes, as its files store them. Other parts stay zero.
 * "Floats" are F32, F16 or BF16. Scales come row by row, one for each block; the last blocks may be short.
 * An E8M0 scale may be called U8, and swizzled scales lie in cuBLAS's tiles of 128 by 4. */
typedef enum tl_scheme {
    /* values: blocks of any of ggml's quantised types, which may run on from row to row. */
    TL_SCHEME_GGML = 0,

    /* The product in F32: transformers' FP8, ModelOpt's MXFP8, ComfyUI's INT8.
     * values: F8_E4M3, F8_E5M2 or I8. scales: floats or E8M0. */
    TL_SCHEME_SCALED = 1,
    /* The same, with the scale first rounded to the result's type. */
    TL_SCHEME_COMFY_FP8 = 2,
    /* values: F8_E4M3. scales: E8M0 for each 32, swizzled. */
    TL_SCHEME_COMFY_MXFP8 = 3,
    /* compressed-tensors' FP8, MXFP8 and W8A8: like SCALED, rounded to the scales' type (BF16 for E8M0).
     * Optional: zeros, I8; groups. */
    TL_SCHEME_COMPRESSED = 4,
    /* Its W4A16 and other widths. values: I32, packed along rows. scales: floats.
     * Optional: zeros, I32, packed down columns; groups. */
    TL_SCHEME_COMPRESSED_PACKED = 5,

    /* gpt-oss and compressed-tensors. values: U8, the low half first. scales: E8M0 for each 32. */
    TL_SCHEME_MXFP4 = 6,
    /* ModelOpt. values: U8, the low half first. scales: F8_E4M3 for each 16. global_scale: F32, a factor. */
    TL_SCHEME_NVFP4 = 7,
    /* The same, but global_scale divides, and results are rounded to BF16. */
    TL_SCHEME_COMPRESSED_NVFP4 = 8,
    /* Like NVFP4, with the high half first and the scales swizzled, computed in the result's type. */
    TL_SCHEME_COMFY_NVFP4 = 9,

    /* Rows are the layer's inputs, so nn.Linear wants `transposed`. block_rows is the group size.
     * values: I32, packed down columns. scales: floats, to whose type results are rounded.
     * zeros: I32, packed along rows, each stored less 1. Optional: groups. */
    TL_SCHEME_GPTQ = 10,
    /* The same, with the zeros as they are. */
    TL_SCHEME_GPTQ_V2 = 11,
    /* Its GEMM layout: like GPTQ_V2, with 4-bit values and zeros packed along rows in AWQ's order, and no groups. */
    TL_SCHEME_AWQ = 12,

    /* bitsandbytes' NF4 and FP4. Blocks of block_columns, a power of 2, run on from row to row.
     * values: U8. levels: 16 F32 (quant_map). scales: F32 (absmax); or U8, with nested_levels (256 F32),
     * nested_scales (F32), nested_block and nested_offset. */
    TL_SCHEME_BITSANDBYTES = 13,
} tl_scheme;

/* A stored tensor on the result's device, aligned like its elements. ggml's blocks, but for MXFP4, are aligned to 2. */
typedef struct tl_quantized_part {
    const void *address;
    uint64_t bytes; /* exactly what the shape needs */
    tl_dtype dtype;
} tl_quantized_part;

typedef struct tl_quantized {
    size_t size;
    tl_scheme scheme;
    uint64_t rows, columns;
    /* More than 1 for a stack, such as a layer's experts. Each part then holds theirs in turn, but they may share
     * one of any part other than the values. */
    uint64_t matrices;
    uint64_t block_rows, block_columns; /* what shares a scale, where the scheme leaves that open. 0 is all */
    uint32_t bits;                      /* of packed integers, 1 to 8 */

    tl_quantized_part values, scales, zeros, global_scale;
    /* g_idx, I32: the block of each of the layer's inputs. One that does not exist gives NaNs. */
    tl_quantized_part groups;
    tl_quantized_part levels, nested_levels, nested_scales;
    uint64_t nested_block;
    float nested_offset;

    tl_dtype rounding; /* F16 or BF16: results pass through this type, in place of the scheme's own choice */
    bool transposed;   /* each result is columns by rows. Not for ggml's types */
    uint32_t threads;  /* on the CPU, how many may work, the caller's included. 0 is the engine's setting */
} tl_quantized;

/* Whether the parts' types and sizes fit the scheme and the shape. Their addresses may be NULL. */
TL_API tl_status tl_quantized_check(const tl_quantized *weight, tl_error *error);

/* Writes the weight to `out` as F32, F16 or BF16. A NaN's sign and payload are not kept.
 *
 * On the CPU it returns when done. On CUDA it queues one kernel on out.stream, which a graph can capture. The first
 * use of a family of schemes loads its kernels: if that outlasts `timeout` seconds, which may be 0 or TL_FOREVER, it
 * gives TL_PENDING and has queued nothing. A device that cannot run them gives TL_ERROR_UNSUPPORTED. */
TL_API tl_status tl_dequantize(const tl_quantized *weight, tl_dtype to, tl_memory out, double timeout, tl_error *error);

#endif
