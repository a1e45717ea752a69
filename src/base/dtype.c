#include "base/dtype.h"

#include <string.h>

#include "base/arithmetic.h"
#include "base/text.h"

enum { NOT_IN_GGML = -1, FIRST_QUANTIZED = 256 };

#define PLAIN(name, elements, bytes, ggml_type)                                                                        \
    { #name, TL_DTYPE_##name, elements, bytes, ggml_type, false }
#define QUANTIZED(name, elements, bytes)                                                                               \
    { #name, TL_DTYPE_##name, elements, bytes, TL_DTYPE_##name - FIRST_QUANTIZED, true }

/* The commonest come first, since lookups walk it. */
static const tl_dtype_info dtypes[] = {
    PLAIN(BF16, 1, 2, 30),
    PLAIN(F16, 1, 2, 1),
    PLAIN(F32, 1, 4, 0),
    PLAIN(F8_E4M3, 1, 1, NOT_IN_GGML),
    PLAIN(U8, 1, 1, NOT_IN_GGML),
    PLAIN(I8, 1, 1, 24),
    PLAIN(I16, 1, 2, 25),
    PLAIN(I32, 1, 4, 26),
    PLAIN(I64, 1, 8, 27),
    PLAIN(F64, 1, 8, 28),
    PLAIN(BOOL, 1, 1, NOT_IN_GGML),
    PLAIN(U16, 1, 2, NOT_IN_GGML),
    PLAIN(U32, 1, 4, NOT_IN_GGML),
    PLAIN(U64, 1, 8, NOT_IN_GGML),
    PLAIN(C64, 1, 8, NOT_IN_GGML),
    PLAIN(F4, 2, 1, NOT_IN_GGML),
    PLAIN(F6_E2M3, 4, 3, NOT_IN_GGML),
    PLAIN(F6_E3M2, 4, 3, NOT_IN_GGML),
    PLAIN(F8_E5M2, 1, 1, NOT_IN_GGML),
    PLAIN(F8_E8M0, 1, 1, NOT_IN_GGML),
    PLAIN(F8_E4M3FNUZ, 1, 1, NOT_IN_GGML),
    PLAIN(F8_E5M2FNUZ, 1, 1, NOT_IN_GGML),
    QUANTIZED(Q4_0, 32, 18),
    QUANTIZED(Q4_1, 32, 20),
    QUANTIZED(Q5_0, 32, 22),
    QUANTIZED(Q5_1, 32, 24),
    QUANTIZED(Q8_0, 32, 34),
    QUANTIZED(Q8_1, 32, 36),
    QUANTIZED(Q2_K, 256, 84),
    QUANTIZED(Q3_K, 256, 110),
    QUANTIZED(Q4_K, 256, 144),
    QUANTIZED(Q5_K, 256, 176),
    QUANTIZED(Q6_K, 256, 210),
    QUANTIZED(Q8_K, 256, 292),
    QUANTIZED(IQ2_XXS, 256, 66),
    QUANTIZED(IQ2_XS, 256, 74),
    QUANTIZED(IQ3_XXS, 256, 98),
    QUANTIZED(IQ1_S, 256, 50),
    QUANTIZED(IQ4_NL, 32, 18),
    QUANTIZED(IQ3_S, 256, 110),
    QUANTIZED(IQ2_S, 256, 82),
    QUANTIZED(IQ4_XS, 256, 136),
    QUANTIZED(IQ1_M, 256, 56),
    QUANTIZED(TQ1_0, 256, 54),
    QUANTIZED(TQ2_0, 256, 66),
    QUANTIZED(MXFP4, 32, 17),
    QUANTIZED(NVFP4, 64, 36),
    QUANTIZED(Q1_0, 128, 18),
    QUANTIZED(Q2_0, 64, 18),
};

static const struct {
    const char *name;
    tl_dtype dtype;
} aliases[] = {
    {"float32", TL_DTYPE_F32}, {"fp32", TL_DTYPE_F32}, {"float16", TL_DTYPE_F16},
    {"fp16", TL_DTYPE_F16},    {"half", TL_DTYPE_F16}, {"bfloat16", TL_DTYPE_BF16},
};

const tl_dtype_info *tl_dtype_describe(tl_dtype dtype) {
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (dtypes[i].dtype == dtype) return &dtypes[i];
    return NULL;
}

const tl_dtype_info *dtype_by_name(const char *name) {
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (strcmp(dtypes[i].name, name) == 0) return &dtypes[i];
    return NULL;
}

const tl_dtype_info *dtype_by_ggml_type(uint32_t ggml_type) {
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if ((int64_t)dtypes[i].ggml_type == ggml_type) return &dtypes[i];
    return NULL;
}

tl_status tl_dtype_parse(const char *text, tl_dtype *dtype, tl_error *error) {
    tl_dtype found = TL_DTYPE_STORED;
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (text_equal_any_case(text, dtypes[i].name)) found = dtypes[i].dtype;
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        if (text_equal_any_case(text, aliases[i].name)) found = aliases[i].dtype;
    if (found == TL_DTYPE_STORED)
        return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" is not a dtype: use a name such as F32, F16 or BF16", text);
    *dtype = found;
    return TL_OK;
}

bool dtype_converts(tl_dtype dtype) {
    return dtype == TL_DTYPE_F32 || dtype == TL_DTYPE_F16 || dtype == TL_DTYPE_BF16;
}
