/* The parts of quantised weights. Sizes are worked out here from each format's description, not by the library. */
#ifndef TESTS_SUPPORT_QUANTIZED_H
#define TESTS_SUPPORT_QUANTIZED_H

#include "base/arithmetic.h"
#include "codec/quant/quant.h"

static inline uint64_t units_of(uint64_t count, uint64_t unit) {
    return unit ? (count + unit - 1) / unit : 1;
}

static inline tl_quantized_part sized_part(const tl_quantized *weight, tl_dtype dtype, uint64_t count) {
    return (tl_quantized_part){NULL, larger(weight->matrices, 1) * count * tl_dtype_describe(dtype)->block_bytes,
                               dtype};
}

static inline tl_quantized_part *quantized_part(tl_quantized *weight, quant_part_index index) {
    tl_quantized_part *all[] = {&weight->values, &weight->scales, &weight->zeros,         &weight->global_scale,
                                &weight->groups, &weight->levels, &weight->nested_levels, &weight->nested_scales};
    return all[index];
}

static inline void describe_bitsandbytes(tl_quantized *w, bool nested) {
    const uint64_t blocks = units_of(w->rows * w->columns, w->block_columns);
    w->values = sized_part(w, TL_DTYPE_U8, units_of(w->rows * w->columns, 2));
    w->levels = (tl_quantized_part){NULL, 64, TL_DTYPE_F32};
    w->scales = sized_part(w, nested ? TL_DTYPE_U8 : TL_DTYPE_F32, blocks);
    if (!nested) return;
    w->nested_levels = sized_part(w, TL_DTYPE_F32, 256);
    w->nested_scales = sized_part(w, TL_DTYPE_F32, units_of(blocks, w->nested_block));
    w->nested_offset = 0.3F;
}

static inline void describe_microscaled(tl_quantized *w, unsigned variant) {
    const bool fp8 = w->scheme == TL_SCHEME_COMFY_MXFP8, mx = fp8 || w->scheme == TL_SCHEME_MXFP4;
    const uint64_t across = w->columns / (mx ? 32 : 16);
    const bool swizzled = fp8 || w->scheme == TL_SCHEME_COMFY_NVFP4;
    w->values = sized_part(w, fp8 ? TL_DTYPE_F8_E4M3 : TL_DTYPE_U8, w->rows * w->columns / (fp8 ? 1 : 2));
    const tl_dtype scales = !mx ? TL_DTYPE_F8_E4M3 : variant % 2 ? TL_DTYPE_F8_E8M0 : TL_DTYPE_U8;
    w->scales = sized_part(w, scales, swizzled ? round_up(w->rows, 128) * round_up(across, 4) : w->rows * across);
    if (!mx) w->global_scale = sized_part(w, TL_DTYPE_F32, 1);
}

/* Fills the parts' types and sizes of a weight whose scheme, shape, blocks and bits are set. Each `variant` is another
 * choice of types and optional parts. */
static inline void quantized_describe(tl_quantized *w, tl_dtype ggml_type, unsigned variant) {
    static const tl_dtype values[] = {TL_DTYPE_F8_E4M3, TL_DTYPE_I8, TL_DTYPE_F8_E5M2};
    static const tl_dtype scales[] = {TL_DTYPE_BF16, TL_DTYPE_F16, TL_DTYPE_F32, TL_DTYPE_U8, TL_DTYPE_F8_E8M0};
    const uint64_t down = units_of(w->rows, w->block_rows), across = units_of(w->columns, w->block_columns);
    const uint64_t words_across = units_of(w->columns * w->bits, 32);
    const bool zeros = variant % 2, groups = variant % 4 > 1;
    switch (w->scheme) {
    case TL_SCHEME_GGML:
        w->values = sized_part(w, ggml_type, w->rows * w->columns / tl_dtype_describe(ggml_type)->block_elements);
        return;
    case TL_SCHEME_SCALED:
    case TL_SCHEME_COMFY_FP8:
    case TL_SCHEME_COMPRESSED:
        w->values = sized_part(w, values[variant % 3], w->rows * w->columns);
        w->scales = sized_part(w, scales[variant % 5], down * across);
        if (w->scheme == TL_SCHEME_COMPRESSED && zeros) w->zeros = sized_part(w, TL_DTYPE_I8, down * across);
        if (w->scheme == TL_SCHEME_COMPRESSED && groups) w->groups = sized_part(w, TL_DTYPE_I32, w->columns);
        return;
    case TL_SCHEME_COMPRESSED_PACKED:
        w->values = sized_part(w, TL_DTYPE_I32, w->rows * words_across);
        w->scales = sized_part(w, scales[variant % 3], down * across);
        if (zeros) w->zeros = sized_part(w, TL_DTYPE_I32, units_of(down * w->bits, 32) * across);
        if (groups) w->groups = sized_part(w, TL_DTYPE_I32, w->columns);
        return;
    case TL_SCHEME_GPTQ:
    case TL_SCHEME_GPTQ_V2:
    case TL_SCHEME_AWQ:
        w->values = sized_part(w, TL_DTYPE_I32,
                               w->scheme == TL_SCHEME_AWQ ? w->rows * words_across
                                                          : units_of(w->rows * w->bits, 32) * w->columns);
        w->scales = sized_part(w, scales[variant % 3], down * w->columns);
        w->zeros = sized_part(w, TL_DTYPE_I32, down * words_across);
        if (w->scheme != TL_SCHEME_AWQ && groups) w->groups = sized_part(w, TL_DTYPE_I32, w->rows);
        return;
    case TL_SCHEME_BITSANDBYTES: describe_bitsandbytes(w, variant % 2); return;
    default: describe_microscaled(w, variant);
    }
}

#endif
