#include "codec/quant/plan.h"

#include <inttypes.h>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/error.h"

/* So that a row's bytes fit 32 bits, and a grid 31. */
#define MAX_SIDE (UINT64_C(1) << 29)
#define MAX_ELEMENTS (UINT64_C(1) << 42)
#define MAX_GRID (UINT64_C(1) << 31)

#define TYPE(name) (1U << TL_DTYPE_##name)
enum {
    FLOATS = TYPE(F32) | TYPE(F16) | TYPE(BF16),
    E8M0 = TYPE(U8) | TYPE(F8_E8M0),
    E4M3 = TYPE(U8) | TYPE(F8_E4M3),
    E2M1 = TYPE(U8) | TYPE(I8) | TYPE(F4),
    ONE_BYTE = TYPE(F8_E4M3) | TYPE(F8_E5M2) | TYPE(I8),
    WORDS = TYPE(I32) | TYPE(U32),
};

typedef struct planner {
    const tl_quantized *weight;
    const tl_quantized_part *given[PART_COUNT];
    quant_job *job;
    tl_error *error;
} planner;

static const char *const part_names[PART_COUNT] = {"values", "scales", "zeros",         "global_scale",
                                                   "groups", "levels", "nested_levels", "nested_scales"};

static uint64_t units(uint64_t count, uint64_t unit) {
    return count / unit + (count % unit != 0);
}

static uint32_t log2_up(uint64_t value) {
    return value < 2 ? 0 : 64 - (uint32_t)__builtin_clzll(value - 1);
}

static quant_divisor divisor(uint64_t value) {
    const uint32_t shift = 31 + log2_up(value);
    return (quant_divisor){(uint32_t)value, (uint32_t)units(UINT64_C(1) << shift, value), shift};
}

static const char *name_of(tl_dtype dtype) {
    const tl_dtype_info *info = tl_dtype_describe(dtype);
    return info ? info->name : "no type";
}

static bool is_given(const planner *self, quant_part_index index) {
    return self->given[index]->address || self->given[index]->bytes;
}

static tl_status take_bytes(planner *self, quant_part_index index, uint64_t size) {
    const tl_quantized_part *part = self->given[index];
    const uint64_t all = size * self->job->matrices;
    if (part->bytes != all && (part->bytes != size || index == PART_VALUES))
        return FAIL(self->error, TL_ERROR_ARGUMENT,
                    "`%s` has %" PRIu64 " bytes, but %" PRIu64 " by %" PRIu64 " values in this scheme need %" PRIu64
                    ". Check the shape, the bits and the size of a block",
                    part_names[index], part->bytes, self->weight->rows * larger(self->weight->matrices, 1),
                    self->weight->columns, all);
    self->job->parts[index] = (quant_part){part->address, size, part->bytes == all ? size : 0};
    self->given[index] = NULL;
    return TL_OK;
}

/* Requires `count` elements for each matrix, of one of the `types`. */
static tl_status take(planner *self, quant_part_index index, uint32_t types, uint64_t count) {
    const tl_dtype dtype = self->given[index]->dtype;
    if (!dtype) return FAIL(self->error, TL_ERROR_ARGUMENT, "this scheme needs `%s`", part_names[index]);
    if ((uint32_t)dtype >= 32 || !(types >> dtype & 1))
        return FAIL(self->error, TL_ERROR_ARGUMENT, "`%s` is %s, which this scheme does not store: it takes %s%s",
                    part_names[index], name_of(dtype), name_of((tl_dtype)(31 - __builtin_clz(types))),
                    types & (types - 1) ? " and the like" : "");
    return take_bytes(self, index, count * tl_dtype_describe(dtype)->block_bytes);
}

static tl_status take_if_given(planner *self, quant_part_index index, uint32_t types, uint64_t count) {
    return is_given(self, index) ? take(self, index, types, count) : TL_OK;
}

static tl_status require_columns(const planner *self, uint32_t multiple) {
    if (self->job->columns % multiple == 0) return TL_OK;
    return FAIL(self->error, TL_ERROR_ARGUMENT, "this scheme has a multiple of %" PRIu32 " columns, not %" PRIu32,
                multiple, self->job->columns);
}

static tl_status take_bits(planner *self) {
    self->job->bits = self->weight->bits;
    if (self->job->bits >= 1 && self->job->bits <= 8) return TL_OK;
    return FAIL(self->error, TL_ERROR_ARGUMENT, "packed integers have 1 to 8 bits, not %" PRIu32, self->job->bits);
}

/* Returns the number of scales. */
static uint64_t set_blocks(quant_job *job, uint64_t height, uint64_t width) {
    job->block_rows = divisor(height && height < job->rows ? height : larger(job->rows, 1));
    job->block_columns = divisor(width && width < job->columns ? width : larger(job->columns, 1));
    job->scale_rows = (uint32_t)units(job->rows, job->block_rows.value);
    job->scale_columns = (uint32_t)units(job->columns, job->block_columns.value);
    job->run = job->scale_columns > 1 ? 1U << __builtin_ctz(job->block_columns.value) : (uint32_t)MAX_SIDE;
    return (uint64_t)job->scale_rows * job->scale_columns;
}

static void round_like_scales(quant_job *job) {
    job->rounding = dtype_converts(job->scales_dtype) ? job->scales_dtype : TL_DTYPE_BF16;
}

static tl_status plan_ggml(planner *self) {
    const tl_dtype_info *info = tl_dtype_describe(self->weight->values.dtype);
    if (self->weight->transposed) return FAIL(self->error, TL_ERROR_ARGUMENT, "ggml's types cannot be transposed");
    if (self->job->elements % info->block_elements)
        return FAIL(self->error, TL_ERROR_ARGUMENT, "%" PRIu64 " values are no whole blocks of %s, which hold %" PRIu32,
                    self->job->elements, info->name, info->block_elements);
    self->job->matrices = 1;
    return take_bytes(self, PART_VALUES, self->job->elements / info->block_elements * info->block_bytes);
}

static tl_status plan_bytes(planner *self) {
    quant_job *job = self->job;
    job->bits = 8, job->values_pitch = job->columns;
    TRY(take(self, PART_VALUES, ONE_BYTE, (uint64_t)job->rows * job->columns));
    return take(self, PART_SCALES, FLOATS | E8M0,
                set_blocks(job, self->weight->block_rows, self->weight->block_columns));
}

static tl_status plan_compressed(planner *self, bool packed) {
    quant_job *job = self->job;
    if (packed) {
        TRY(take_bits(self));
        job->values_pitch = 4 * (uint32_t)units((uint64_t)job->columns * job->bits, 32);
        TRY(take(self, PART_VALUES, WORDS, (uint64_t)job->rows * job->values_pitch / 4));
        TRY(take(self, PART_SCALES, FLOATS, set_blocks(job, self->weight->block_rows, self->weight->block_columns)));
        job->zeros_pitch = 4 * job->scale_columns;
        TRY(take_if_given(self, PART_ZEROS, WORDS,
                          units((uint64_t)job->scale_rows * job->bits, 32) * job->scale_columns));
    } else {
        TRY(plan_bytes(self));
        TRY(take_if_given(self, PART_ZEROS, TYPE(I8), (uint64_t)job->scale_rows * job->scale_columns));
    }
    round_like_scales(job);
    if (is_given(self, PART_GROUPS)) job->run = 1;
    return take_if_given(self, PART_GROUPS, WORDS, job->columns);
}

/* FP4 or FP8, with a byte of scale for each 16 or 32 columns. */
static tl_status plan_microscaled(planner *self, uint32_t bits, uint32_t block, bool swizzled) {
    quant_job *job = self->job;
    TRY(require_columns(self, block));
    job->bits = bits, job->values_pitch = job->columns / 8 * bits;
    TRY(take(self, PART_VALUES, bits == 4 ? E2M1 : TYPE(F8_E4M3), (uint64_t)job->rows * job->values_pitch));
    set_blocks(job, 1, block);
    if (swizzled) {
        job->scale_rows = (uint32_t)round_up(job->scale_rows, 128);
        job->scale_columns = (uint32_t)round_up(job->scale_columns, 4);
    }
    TRY(take(self, PART_SCALES, block == 16 ? E4M3 : E8M0, (uint64_t)job->scale_rows * job->scale_columns));
    return block == 16 ? take(self, PART_GLOBAL_SCALE, TYPE(F32), 1) : TL_OK;
}

static tl_status plan_gptq_or_awq(planner *self, bool awq) {
    quant_job *job = self->job;
    TRY(require_columns(self, 8));
    TRY(take_bits(self));
    if (awq && job->bits != 4) return FAIL(self->error, TL_ERROR_ARGUMENT, "AWQ has 4 bits, not %" PRIu32, job->bits);
    job->zeros_pitch = 4 * (uint32_t)units((uint64_t)job->columns * job->bits, 32);
    job->values_pitch = awq ? job->zeros_pitch : 4 * job->columns;
    const uint64_t stored_rows = awq ? job->rows : units((uint64_t)job->rows * job->bits, 32);
    TRY(take(self, PART_VALUES, WORDS, stored_rows * job->values_pitch / 4));
    TRY(take(self, PART_SCALES, FLOATS, set_blocks(job, self->weight->block_rows, 1)));
    TRY(take(self, PART_ZEROS, WORDS, (uint64_t)job->scale_rows * job->zeros_pitch / 4));
    round_like_scales(job);
    return awq ? TL_OK : take_if_given(self, PART_GROUPS, WORDS, job->rows);
}

static tl_status take_power_of_two(const planner *self, const char *name, uint64_t value, uint32_t *shift) {
    *shift = log2_up(value);
    if (value && !(value & (value - 1))) return TL_OK;
    return FAIL(self->error, TL_ERROR_ARGUMENT, "`%s` is a power of 2 in bitsandbytes, not %" PRIu64, name, value);
}

static tl_status plan_bitsandbytes(planner *self) {
    quant_job *job = self->job;
    const uint64_t count = (uint64_t)job->rows * job->columns, block = self->weight->block_columns;
    TRY(take_power_of_two(self, "block_columns", block, &job->block_shift));
    job->bits = 4, job->values_pitch = job->columns / 2;
    job->run = 1U << __builtin_ctzll(block | job->columns | MAX_SIDE);
    TRY(take(self, PART_VALUES, TYPE(U8), units(count, 2)));
    TRY(take(self, PART_LEVELS, TYPE(F32), 16));
    TRY(take(self, PART_SCALES, TYPE(F32) | TYPE(U8), units(count, block)));
    if (job->scales_dtype == TL_DTYPE_F32) return TL_OK;
    TRY(take_power_of_two(self, "nested_block", self->weight->nested_block, &job->nested_shift));
    job->nested_offset = self->weight->nested_offset;
    TRY(take(self, PART_NESTED_LEVELS, TYPE(F32), 256));
    return take(self, PART_NESTED_SCALES, TYPE(F32), units(units(count, block), self->weight->nested_block));
}

static tl_status plan_scheme(planner *self) {
    const tl_scheme scheme = self->weight->scheme;
    if (scheme == TL_SCHEME_COMPRESSED_NVFP4) self->job->rounding = TL_DTYPE_BF16;
    switch (scheme) {
    case TL_SCHEME_GGML: return plan_ggml(self);
    case TL_SCHEME_SCALED:
    case TL_SCHEME_COMFY_FP8: return plan_bytes(self);
    case TL_SCHEME_COMFY_MXFP8: return plan_microscaled(self, 8, 32, true);
    case TL_SCHEME_COMPRESSED:
    case TL_SCHEME_COMPRESSED_PACKED: return plan_compressed(self, scheme == TL_SCHEME_COMPRESSED_PACKED);
    case TL_SCHEME_MXFP4: return plan_microscaled(self, 4, 32, false);
    case TL_SCHEME_NVFP4:
    case TL_SCHEME_COMPRESSED_NVFP4:
    case TL_SCHEME_COMFY_NVFP4: return plan_microscaled(self, 4, 16, scheme == TL_SCHEME_COMFY_NVFP4);
    case TL_SCHEME_GPTQ:
    case TL_SCHEME_GPTQ_V2:
    case TL_SCHEME_AWQ: return plan_gptq_or_awq(self, scheme == TL_SCHEME_AWQ);
    case TL_SCHEME_BITSANDBYTES: break;
    }
    return plan_bitsandbytes(self);
}

static tl_status find_type(const quant_type *types, const tl_quantized *weight, const quant_type **type,
                           tl_error *error) {
    const bool ggml = weight->scheme == TL_SCHEME_GGML;
    for (*type = types; (*type)->run; ++*type)
        if ((*type)->scheme == weight->scheme && (!ggml || (*type)->dtype == weight->values.dtype)) return TL_OK;
    if (ggml)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s is none of ggml's quantised types", name_of(weight->values.dtype));
    return FAIL(error, TL_ERROR_ARGUMENT, "there is no quantisation scheme %d", (int)weight->scheme);
}

static tl_status set_shape(const tl_quantized *weight, quant_job *job, tl_error *error) {
    const uint64_t matrices = larger(weight->matrices, 1), rows = weight->rows, columns = weight->columns;
    const uint64_t down = units(rows, QUANT_SQUARE), across = units(columns, QUANT_SQUARE * QUANT_STEPS);
    const bool fits = checked_multiply(rows, columns, &job->elements) &&
                      checked_multiply(job->elements, matrices, &job->elements) && job->elements < MAX_ELEMENTS;
    if (fits && weight->scheme == TL_SCHEME_GGML) return TL_OK;
    if (!fits || larger(matrices, larger(rows, columns)) > MAX_SIDE || matrices * down * across >= MAX_GRID)
        return FAIL(error, TL_ERROR_ARGUMENT, "%" PRIu64 " matrices of %" PRIu64 " by %" PRIu64 " are too much at once",
                    matrices, rows, columns);
    job->matrices = (uint32_t)matrices, job->rows = (uint32_t)rows, job->columns = (uint32_t)columns;
    job->tiles_down = divisor(larger(down, 1));
    job->tiles_across = divisor(larger(across, 1));
    return TL_OK;
}

static planner planner_for(const tl_quantized *weight, quant_job *job, tl_error *error) {
    return (planner){weight,
                     {&weight->values, &weight->scales, &weight->zeros, &weight->global_scale, &weight->groups,
                      &weight->levels, &weight->nested_levels, &weight->nested_scales},
                     job,
                     error};
}

static tl_status require_float(tl_dtype dtype, tl_error *error) {
    if (dtype_converts(dtype)) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "cannot dequantise to %s: choose F32, F16 or BF16", name_of(dtype));
}

tl_status quant_plan(const quant_type *types, const tl_quantized *weight, const quant_type **type, quant_job *job,
                     tl_error *error) {
    *job = (quant_job){.rounding = TL_DTYPE_F32,
                       .values_dtype = weight->values.dtype,
                       .scales_dtype = weight->scales.dtype,
                       .transposed = weight->transposed};
    planner self = planner_for(weight, job, error);
    TRY(find_type(types, weight, type, error));
    TRY(set_shape(weight, job, error));
    TRY(plan_scheme(&self));
    for (quant_part_index i = 0; i < PART_COUNT; i++)
        if (self.given[i] && is_given(&self, i))
            return FAIL(error, TL_ERROR_ARGUMENT, "this scheme has no use for `%s`", part_names[i]);
    if (weight->rounding) job->rounding = weight->rounding;
    return require_float(job->rounding, error);
}

static tl_status require_address(const char *name, const void *address, tl_dtype dtype, tl_error *error) {
    const tl_dtype_info *info = tl_dtype_describe(dtype);
    const uint32_t alignment = info->quantized ? 2 - info->block_bytes % 2 : info->block_bytes;
    if (address && (uintptr_t)address % alignment == 0) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT, "`%s` needs an address that is a multiple of %" PRIu32, name, alignment);
}

static bool is_regular(const tl_quantized *weight, const quant_job *job) {
    const bool by_column = weight->scheme >= TL_SCHEME_GPTQ && weight->scheme <= TL_SCHEME_AWQ;
    uintptr_t addresses = (uintptr_t)job->out | (uintptr_t)weight->values.address;
    if (by_column) addresses |= (uintptr_t)weight->scales.address | (uintptr_t)weight->zeros.address;
    return addresses % 16 == 0 && job->bits % 4 == 0 && job->columns % 8 == 0 && (by_column || job->run >= 8) &&
           (!job->transposed || job->rows % 8 == 0);
}

tl_status quant_aim(const tl_quantized *weight, quant_job *job, tl_dtype to, void *out, tl_error *error) {
    const planner self = planner_for(weight, job, error);
    TRY(require_float(to, error));
    for (quant_part_index i = 0; i < PART_COUNT; i++)
        if (self.given[i]->bytes)
            TRY(require_address(part_names[i], self.given[i]->address, self.given[i]->dtype, error));
    job->to = to, job->out = out;
    job->regular = is_regular(weight, job);
    if (job->rounding == to) job->rounding = TL_DTYPE_F32;
    return job->elements ? require_address("out", out, to, error) : TL_OK;
}

uint32_t quant_grid(const quant_type *type, const quant_job *job) {
    if (type->scheme == TL_SCHEME_GGML || !job->elements)
        return (uint32_t)units(job->elements, QUANT_TILE * QUANT_STEPS);
    return job->matrices * job->tiles_down.value * job->tiles_across.value;
}
