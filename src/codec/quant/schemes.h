/* The schemes that keep a weight in several tensors. A value is (level - zero) * scale, in F32. Each scheme has
 * NAME_levels, for the octet at a place, and NAME_factors, for its zeros and scales. */
#pragma once

#include "codec/quant/octet.h"

typedef struct factor {
    float zero, scale;
} factor;

typedef struct factors {
    floats zeros, scales;
} factors;

OCTET uint32_t divide(uint32_t number, quant_divisor by) {
    return (uint32_t)((uint64_t)number * by.multiplier >> by.shift);
}

OCTET const uint8_t *part_at(const quant_job *job, quant_part_index part, quant_place at, uint64_t offset) {
    return job->parts[part].bytes + at.matrix * job->parts[part].step + offset;
}

OCTET float float_at(const quant_job *job, quant_part_index part, quant_place at, uint64_t index) {
    return as_float(load32(part_at(job, part, at, 4 * index)));
}

/* `count` bytes, at most 8, with zeros for any past the part's end. */
OCTET uint64_t bytes_at(const quant_job *job, quant_part_index part, quant_place at, uint64_t offset, uint32_t count) {
    const uint8_t *from = part_at(job, part, at, offset);
    const uint64_t left = job->parts[part].size - offset;
    uint64_t value = 0;
    if (count == 4 && (job->regular || (left >= 4 && is_loadable(from, 4)))) {
        uint32_t word;
        __builtin_memcpy(&word, LOADABLE(from, 4), 4);
        return word;
    }
    if (job->regular || (count == 8 && left >= 8 && is_loadable(from, 8))) {
        __builtin_memcpy(&value, LOADABLE(from, 8), 8);
        return value;
    }
    ROLLED for (uint32_t i = 0; i < count && i < left; i++) value |= (uint64_t)from[i] << 8 * i;
    return value;
}

/* The octet's bytes, where each row of values is packed along its length. */
OCTET uint64_t values_at(const quant_job *job, quant_place at, uint32_t bits) {
    return bytes_at(job, PART_VALUES, at, (uint64_t)at.row * job->values_pitch + at.column / 8 * bits, bits);
}

/* Scales. */

/* 255 is a NaN to PyTorch's type, and an infinity to the libraries that take a power of 2 of a byte. */
OCTET float from_e8m0(uint32_t byte, bool has_nan) {
    return as_float(byte << 23 | (byte == 0 || (byte == 255 && has_nan) ? 0x400000 : 0));
}

OCTET float scale_at(const quant_job *job, quant_place at, uint64_t index) {
    if (job->scales_dtype == TL_DTYPE_F32) return float_at(job, PART_SCALES, at, index);
    if (job->scales_dtype == TL_DTYPE_U8 || job->scales_dtype == TL_DTYPE_F8_E8M0)
        return from_e8m0(*part_at(job, PART_SCALES, at, index), job->scales_dtype == TL_DTYPE_F8_E8M0);
    const uint32_t half = load16(part_at(job, PART_SCALES, at, 2 * index));
    return job->scales_dtype == TL_DTYPE_F16 ? from_half(half) : as_float(half << 16);
}

/* The byte that is the scale of each `block` columns. */
OCTET uint32_t byte_scale(const quant_job *job, quant_place at, uint32_t block) {
    return *part_at(job, PART_SCALES, at, (uint64_t)at.row * job->scale_columns + at.column / block);
}

OCTET uint32_t swizzled_scale(const quant_job *job, quant_place at, uint32_t block) {
    const uint32_t column = at.column / block;
    const uint64_t tile = (uint64_t)(at.row / 128) * (job->scale_columns / 4) + column / 4;
    return *part_at(job, PART_SCALES, at, tile * 512 + (at.row % 32 * 16 + at.row / 32 % 4 * 4 + column % 4));
}

/* The block of an input. g_idx may name any, so the caller compares it with their number. */
OCTET uint32_t block_of(const quant_job *job, quant_place at, uint32_t input, quant_divisor size) {
    return job->parts[PART_GROUPS].bytes ? load32(part_at(job, PART_GROUPS, at, 4 * (uint64_t)input))
                                         : divide(input, size);
}

OCTET uint64_t scale_index(const quant_job *job, quant_place at, uint32_t block) {
    return (uint64_t)divide(at.row, job->block_rows) * job->scale_columns + block;
}

OCTET factor factor_of(float zero, float scale) {
    const factor both = {zero, scale};
    return both;
}

OCTET factors factors_of(floats zeros, floats scales) {
    const factors both = {zeros, scales};
    return both;
}

OCTET factors only_scale(float scale) {
    return factors_of(splat(0), splat(scale));
}

/* Indexing by a variable would put a GPU's vector in memory. */
OCTET floats shifted_in(floats values, float last) {
    EACH(i, 7) values[i] = values[i + 1];
    values[7] = last;
    return values;
}

/* Makes NAME_factors of NAME_factor, which serves one value, for schemes whose blocks may end inside an octet. */
#define FACTORS_FROM_EACH(name)                                                                                        \
    OCTET factors name##_factors(const quant_job *job, quant_place at) {                                               \
        factor one = name##_factor(job, at);                                                                           \
        factors all = factors_of(splat(one.zero), splat(one.scale));                                                   \
        ROLLED for (uint32_t i = 1; !job->regular && job->run < 8 && i < 8; i++) {                                     \
            if (++at.column < job->columns) one = name##_factor(job, at);                                              \
            all = factors_of(shifted_in(all.zeros, one.zero), shifted_in(all.scales, one.scale));                      \
        }                                                                                                              \
        return all;                                                                                                    \
    }

/* A byte for each value. */

OCTET floats scaled_levels(const quant_job *job, quant_place at) {
    const uint64_t bytes = values_at(job, at, 8);
    if (job->values_dtype == TL_DTYPE_F8_E4M3) return from_e4m3(bytes);
    return job->values_dtype == TL_DTYPE_I8 ? from_signed_bytes(bytes) : from_e5m2(bytes);
}

OCTET factor scaled_factor(const quant_job *job, quant_place at) {
    return factor_of(0, scale_at(job, at, scale_index(job, at, divide(at.column, job->block_columns))));
}
FACTORS_FROM_EACH(scaled)

#define comfy_fp8_levels scaled_levels
OCTET factor comfy_fp8_factor(const quant_job *job, quant_place at) {
    return factor_of(0, round_to(job->to, scaled_factor(job, at).scale));
}
FACTORS_FROM_EACH(comfy_fp8)

OCTET floats comfy_mxfp8_levels(const quant_job *job, quant_place at) {
    return from_e4m3(values_at(job, at, 8));
}

OCTET factors comfy_mxfp8_factors(const quant_job *job, quant_place at) {
    return only_scale(as_float(swizzled_scale(job, at, 32) << 23));
}

#define compressed_levels scaled_levels
OCTET factor compressed_factor(const quant_job *job, quant_place at) {
    const uint32_t block = block_of(job, at, at.column, job->block_columns);
    if (block >= job->scale_columns) return factor_of(0, __builtin_nanf(""));
    const uint64_t index = scale_index(job, at, block);
    const int zero = job->parts[PART_ZEROS].bytes ? (int8_t)*part_at(job, PART_ZEROS, at, index) : 0;
    return factor_of((float)zero, scale_at(job, at, index));
}
FACTORS_FROM_EACH(compressed)

/* E2M1, looked up as E5M2. ModelOpt alone has no negative zero. */

OCTET floats from_e2m1(uint64_t nibbles, bool negative_zero) {
    const uint64_t positive = UINT64_C(0x464442403E3C3800);
    return from_e5m2(look_up(spread(nibbles, 4), positive, positive | BYTES(0x80) << (negative_zero ? 0 : 8)));
}

OCTET uint64_t swap_nibbles(uint64_t bytes) {
    return (bytes & BYTES(15)) << 4 | (bytes >> 4 & BYTES(15));
}

OCTET floats mxfp4_levels(const quant_job *job, quant_place at) {
    return from_e2m1(values_at(job, at, 4), true);
}

OCTET factors mxfp4_factors(const quant_job *job, quant_place at) {
    return only_scale(from_e8m0(byte_scale(job, at, 32), job->scales_dtype == TL_DTYPE_F8_E8M0));
}

OCTET floats nvfp4_levels(const quant_job *job, quant_place at) {
    return from_e2m1(values_at(job, at, 4), false);
}

OCTET factors nvfp4_factors(const quant_job *job, quant_place at) {
    return only_scale(one_from_e4m3(byte_scale(job, at, 16)) * float_at(job, PART_GLOBAL_SCALE, at, 0));
}

#define compressed_nvfp4_levels mxfp4_levels
OCTET factors compressed_nvfp4_factors(const quant_job *job, quant_place at) {
    return only_scale(one_from_e4m3(byte_scale(job, at, 16)) / float_at(job, PART_GLOBAL_SCALE, at, 0));
}

OCTET floats comfy_nvfp4_levels(const quant_job *job, quant_place at) {
    return from_e2m1(swap_nibbles(values_at(job, at, 4)), true);
}

OCTET factors comfy_nvfp4_factors(const quant_job *job, quant_place at) {
    const float global = round_to(job->to, float_at(job, PART_GLOBAL_SCALE, at, 0));
    return only_scale(round_to(job->to, global * one_from_e4m3(swizzled_scale(job, at, 16))));
}

/* Packed integers, whose fields may straddle two words. */

OCTET uint64_t unpack(const quant_job *job, uint64_t fields) {
    return job->bits == 4 ? spread(fields, 4) : job->regular ? fields : spread(fields, job->bits);
}

OCTET floats compressed_packed_levels(const quant_job *job, quant_place at) {
    return from_bytes(unpack(job, values_at(job, at, job->bits)));
}

OCTET factor compressed_packed_factor(const quant_job *job, quant_place at) {
    const uint32_t block = block_of(job, at, at.column, job->block_columns), bits = job->bits;
    if (block >= job->scale_columns) return factor_of(0, __builtin_nanf(""));
    uint32_t zero = 1U << (bits - 1);
    if (job->parts[PART_ZEROS].bytes) {
        const uint64_t bit = (uint64_t)divide(at.row, job->block_rows) * bits;
        const uint8_t *word = part_at(job, PART_ZEROS, at, bit / 32 * job->zeros_pitch + 4 * block);
        zero = load32(word) >> bit % 32;
        if (!job->regular && bit % 32 + bits > 32) zero |= load32(word + job->zeros_pitch) << (32 - bit % 32);
    }
    return factor_of((float)(zero & ((1U << bits) - 1)), scale_at(job, at, scale_index(job, at, block)));
}
FACTORS_FROM_EACH(compressed_packed)

/* GPTQ and AWQ have a multiple of 8 columns, and a zero and a scale for each. Levels and zeros are both biased. */

OCTET halves four_words(const quant_job *job, const uint8_t *from) {
    halves four = {0};
    if (job->regular || is_loadable(from, 16)) {
        __builtin_memcpy(&four, LOADABLE(from, 16), 16);
    } else {
        EACH(i, 4) four[i] = load32_even(from + 4 * i);
    }
    return four;
}

OCTET words eight_words(const quant_job *job, const uint8_t *from) {
    words eight = {0};
    if (job->regular || is_loadable(from, 16)) {
        __builtin_memcpy(&eight, LOADABLE(from, 16), 32);
    } else {
        EACH(i, 8) eight[i] = load32(from + 4 * i);
    }
    return eight;
}

OCTET floats eight_scales(const quant_job *job, quant_place at, uint32_t block) {
    const uint64_t index = (uint64_t)block * job->columns + at.column;
    if (job->scales_dtype == TL_DTYPE_F32) return (floats)eight_words(job, part_at(job, PART_SCALES, at, 4 * index));
    const halves pairs = four_words(job, part_at(job, PART_SCALES, at, 2 * index));
    return job->scales_dtype == TL_DTYPE_F16 ? from_halves(pairs) : from_bf16s(pairs);
}

OCTET uint64_t zeros_at(const quant_job *job, quant_place at, uint32_t block, uint32_t bits) {
    return bytes_at(job, PART_ZEROS, at, (uint64_t)block * job->zeros_pitch + at.column / 8 * bits, bits);
}

OCTET floats gptq_levels(const quant_job *job, quant_place at) {
    const uint64_t bit = (uint64_t)at.row * job->bits;
    const uint32_t shift = bit % 32;
    const uint8_t *from = part_at(job, PART_VALUES, at, bit / 32 * job->values_pitch + 4 * at.column);
    words levels = eight_words(job, from) >> shift;
    if (!job->regular && shift + job->bits > 32) levels |= eight_words(job, from + job->values_pitch) << (32 - shift);
    return biased(levels & ((1U << job->bits) - 1));
}

/* A zero of 0 is stored as the largest field, and wraps back, as in GPTQModel. */
OCTET factors gptq_factors_adding(const quant_job *job, quant_place at, uint32_t addend) {
    const uint32_t named = block_of(job, at, at.row, job->block_rows), bits = job->bits;
    const uint32_t block = named < job->scale_rows ? named : 0;
    const uint64_t fields = zeros_at(job, at, block, bits);
    const floats scales = eight_scales(job, at, block);
    const uint64_t zeros = unpack(job, fields), sums = ((zeros & BYTES(0x7F)) + BYTES(addend)) ^ (zeros & BYTES(0x80));
    return factors_of(biased_bytes(sums & BYTES((1U << bits) - 1), block == named ? BIAS_BITS : NAN_BITS), scales);
}

OCTET factors gptq_factors(const quant_job *job, quant_place at) {
    return gptq_factors_adding(job, at, 1);
}

#define gptq_v2_levels gptq_levels
OCTET factors gptq_v2_factors(const quant_job *job, quant_place at) {
    return gptq_factors_adding(job, at, 0);
}

OCTET floats in_awq_order(uint64_t fields) {
    const words shifts = {0, 16, 4, 20, 8, 24, 12, 28}, none = {0};
    return biased((none + (uint32_t)fields) >> shifts & 15);
}

OCTET floats awq_levels(const quant_job *job, quant_place at) {
    return in_awq_order(values_at(job, at, 4));
}

OCTET factors awq_factors(const quant_job *job, quant_place at) {
    const uint32_t block = divide(at.row, job->block_rows);
    const uint64_t zeros = zeros_at(job, at, block, 4);
    const floats scales = eight_scales(job, at, block);
    return factors_of(in_awq_order(zeros), scales);
}

/* bitsandbytes knows no rows, so one may start in the middle of a byte. */

OCTET floats bitsandbytes_levels(const quant_job *job, quant_place at) {
    const uint64_t index = (uint64_t)at.row * job->columns + at.column;
    const uint32_t odd = job->regular ? 0 : index % 2;
    const uint64_t nibbles = swap_nibbles(bytes_at(job, PART_VALUES, at, index / 2, 4 + odd)) >> 4 * odd;
    floats levels = {0};
    EACH(i, 8) levels[i] = float_at(job, PART_LEVELS, at, (uint32_t)nibbles >> 4 * i & 15);
    return levels;
}

OCTET factor bitsandbytes_factor(const quant_job *job, quant_place at) {
    const uint64_t block = ((uint64_t)at.row * job->columns + at.column) >> job->block_shift;
    if (job->scales_dtype == TL_DTYPE_F32) return factor_of(0, float_at(job, PART_SCALES, at, block));
    const float level = float_at(job, PART_NESTED_LEVELS, at, *part_at(job, PART_SCALES, at, block));
    return factor_of(0, level * float_at(job, PART_NESTED_SCALES, at, block >> job->nested_shift) + job->nested_offset);
}
FACTORS_FROM_EACH(bitsandbytes)
