#include "checkpoint/verify_values.h"

#include <string.h>

#include "base/arithmetic.h"
#include "base/text.h"

/* A value is not finite if its bits under `mask` equal `pattern`. It is then infinite if `infinity` is not 0 and all
 * its bits below the sign equal that. */
typedef struct float_format {
    unsigned bytes;
    uint64_t mask, pattern, infinity;
} float_format;

#define IEEE(bytes, exponent)                                                                                          \
    { bytes, exponent, exponent, exponent }
static const float_format F64 = IEEE(8, 0x7FF0000000000000), F32 = IEEE(4, 0x7F800000), F16 = IEEE(2, 0x7C00),
                          BF16 = IEEE(2, 0x7F80), E5M2 = IEEE(1, 0x7C), E4M3 = {1, 0x7F, 0x7F, 0},
                          E8M0 = {1, 0xFF, 0xFF, 0}, FNUZ = {1, 0xFF, 0x80, 0};

struct float_layout {
    tl_dtype dtype;
    const float_format *format;
    unsigned offset, count; /* of the adjacent floats in a block */
};

/* IQ1_M scatters its scale's bits, and ggml reads the NaN of NVFP4's scales as 0. */
static const float_layout layouts[] = {
    {TL_DTYPE_BF16, &BF16, 0, 1},        {TL_DTYPE_F16, &F16, 0, 1},      {TL_DTYPE_F32, &F32, 0, 1},
    {TL_DTYPE_F64, &F64, 0, 1},          {TL_DTYPE_C64, &F32, 0, 2},      {TL_DTYPE_F8_E4M3, &E4M3, 0, 1},
    {TL_DTYPE_F8_E5M2, &E5M2, 0, 1},     {TL_DTYPE_F8_E8M0, &E8M0, 0, 1}, {TL_DTYPE_F8_E4M3FNUZ, &FNUZ, 0, 1},
    {TL_DTYPE_F8_E5M2FNUZ, &FNUZ, 0, 1}, {TL_DTYPE_Q4_0, &F16, 0, 1},     {TL_DTYPE_Q4_1, &F16, 0, 2},
    {TL_DTYPE_Q5_0, &F16, 0, 1},         {TL_DTYPE_Q5_1, &F16, 0, 2},     {TL_DTYPE_Q8_0, &F16, 0, 1},
    {TL_DTYPE_Q8_1, &F16, 0, 1},         {TL_DTYPE_Q2_K, &F16, 80, 2},    {TL_DTYPE_Q3_K, &F16, 108, 1},
    {TL_DTYPE_Q4_K, &F16, 0, 2},         {TL_DTYPE_Q5_K, &F16, 0, 2},     {TL_DTYPE_Q6_K, &F16, 208, 1},
    {TL_DTYPE_Q8_K, &F32, 0, 1},         {TL_DTYPE_IQ2_XXS, &F16, 0, 1},  {TL_DTYPE_IQ2_XS, &F16, 0, 1},
    {TL_DTYPE_IQ3_XXS, &F16, 0, 1},      {TL_DTYPE_IQ1_S, &F16, 0, 1},    {TL_DTYPE_IQ4_NL, &F16, 0, 1},
    {TL_DTYPE_IQ3_S, &F16, 0, 1},        {TL_DTYPE_IQ2_S, &F16, 0, 1},    {TL_DTYPE_IQ4_XS, &F16, 0, 1},
    {TL_DTYPE_TQ1_0, &F16, 52, 1},       {TL_DTYPE_TQ2_0, &F16, 64, 1},   {TL_DTYPE_MXFP4, &E8M0, 0, 1},
    {TL_DTYPE_Q1_0, &F16, 0, 1},         {TL_DTYPE_Q2_0, &F16, 0, 1},
};

const float_layout *float_layout_of(tl_dtype dtype) {
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (layouts[i].dtype == dtype) return &layouts[i];
    return NULL;
}

enum { RUN_BYTES = 512 };
typedef uint64_t words __attribute__((vector_size(16)));

/* The length of the whole runs at the start in which every float is finite. One loop serves each width: adding a mask's
 * lowest bit carries into a float's sign bit only if all of the masked bits are set. */
static size_t finite_prefix(const float_format *format, const uint8_t *bytes, size_t size) {
    const uint64_t sign = UINT64_C(1) << (8 * format->bytes - 1), each = UINT64_MAX / (2 * sign - 1);
    const uint64_t below = format->mask & ~sign, mask = below * each, carry = (below & -below) * each;
    const uint64_t flip = (below & ~format->pattern) * each, any_sign = (sign & ~format->mask) * each;
    size_t at = 0;
    for (; size - at >= RUN_BYTES; at += RUN_BYTES) {
        words found = {0};
#pragma GCC unroll 8
        for (size_t i = 0; i < RUN_BYTES; i += sizeof found) {
            words next;
            memcpy(&next, bytes + at + i, sizeof next);
            found |= (((next ^ flip) & mask) + carry) & (next | any_sign);
        }
        if ((found[0] | found[1]) & sign * each) break;
    }
    return at;
}

/* Takes the longest strides first, which is exact unless a view's own rows interleave. */
static bool is_in_view(const tl_tensor *tensor, uint64_t element) {
    if (!tensor->strides) return true;
    for (uint64_t taken = 0; element;) {
        uint32_t longest = 0;
        uint64_t stride = 0;
        for (uint32_t i = 0; i < tensor->rank; i++)
            if (!(taken >> i & 1) && tensor->strides[i] > stride) longest = i, stride = tensor->strides[i];
        if (!stride) return false;
        taken |= UINT64_C(1) << longest;
        element -= stride * smaller(element / stride, tensor->shape[longest] - 1);
    }
    return true;
}

static uint64_t read_bits(const uint8_t *at, unsigned bytes) {
    uint64_t bits = 0;
    while (bytes--) bits = bits << 8 | at[bytes];
    return bits;
}

value_counts count_non_finite(const tl_tensor *tensor, const float_layout *layout, uint64_t first, const uint8_t *bytes,
                              size_t count) {
    const float_format *format = layout->format;
    const size_t block = tl_dtype_describe(tensor->dtype)->block_bytes;
    const uint64_t magnitude = UINT64_MAX >> (65 - 8 * format->bytes);
    const bool is_all_floats = block == (size_t)layout->count * format->bytes;
    value_counts found = {0};
    for (size_t i = 0; i < count;) {
        if (is_all_floats) i += finite_prefix(format, bytes + i * block, (count - i) * block) / block;
        for (const size_t end = is_all_floats ? smaller(i + RUN_BYTES / block, count) : count; i < end; i++)
            for (size_t k = 0; k < layout->count; k++) {
                const uint64_t bits = read_bits(bytes + i * block + layout->offset + k * format->bytes, format->bytes);
                if ((bits & format->mask) != format->pattern || !is_in_view(tensor, first + i)) continue;
                ++*(format->infinity && (bits & magnitude) == format->infinity ? &found.infinities : &found.nans);
            }
    }
    return found;
}

/* Attention masks, suppressed tokens, clipping bounds, the observers of quantisation, and a trainer's best score. */
bool may_be_infinite(const char *name) {
    static const char *const endings[] = {"mask",       "masks",       "masked_bias", "attn_bias", "attention_bias",
                                          "logit_bias", "logits_bias", "min",         "max",       "min_val",
                                          "max_val",    "kth_value"};
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (!text_ends_with_any_case(name, endings[i])) continue;
        const size_t before = strlen(name) - strlen(endings[i]);
        if (!before || strchr("._", name[before - 1])) return true;
    }
    const char *dot = strrchr(name, '.');
    return text_starts_with_any_case(dot ? dot + 1 : name, "best");
}
