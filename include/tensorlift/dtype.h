/* Element types. */
#ifndef TENSORLIFT_DTYPE_H
#define TENSORLIFT_DTYPE_H

#include <tensorlift/base.h>

typedef enum tl_dtype {
    TL_DTYPE_STORED = 0, /* in a request: whatever the file holds */

    TL_DTYPE_BOOL = 1,
    TL_DTYPE_F4 = 2,
    TL_DTYPE_F6_E2M3 = 3,
    TL_DTYPE_F6_E3M2 = 4,
    TL_DTYPE_U8 = 5,
    TL_DTYPE_I8 = 6,
    TL_DTYPE_F8_E5M2 = 7,
    TL_DTYPE_F8_E4M3 = 8,
    TL_DTYPE_F8_E8M0 = 9,
    TL_DTYPE_F8_E4M3FNUZ = 10,
    TL_DTYPE_F8_E5M2FNUZ = 11,
    TL_DTYPE_I16 = 12,
    TL_DTYPE_U16 = 13,
    TL_DTYPE_F16 = 14,
    TL_DTYPE_BF16 = 15,
    TL_DTYPE_I32 = 16,
    TL_DTYPE_U32 = 17,
    TL_DTYPE_F32 = 18,
    TL_DTYPE_C64 = 19,
    TL_DTYPE_F64 = 20,
    TL_DTYPE_I64 = 21,
    TL_DTYPE_U64 = 22,

    /* ggml's quantised types are 256 plus ggml's own number. */
    TL_DTYPE_Q4_0 = 258,
    TL_DTYPE_Q4_1 = 259,
    TL_DTYPE_Q5_0 = 262,
    TL_DTYPE_Q5_1 = 263,
    TL_DTYPE_Q8_0 = 264,
    TL_DTYPE_Q8_1 = 265,
    TL_DTYPE_Q2_K = 266,
    TL_DTYPE_Q3_K = 267,
    TL_DTYPE_Q4_K = 268,
    TL_DTYPE_Q5_K = 269,
    TL_DTYPE_Q6_K = 270,
    TL_DTYPE_Q8_K = 271,
    TL_DTYPE_IQ2_XXS = 272,
    TL_DTYPE_IQ2_XS = 273,
    TL_DTYPE_IQ3_XXS = 274,
    TL_DTYPE_IQ1_S = 275,
    TL_DTYPE_IQ4_NL = 276,
    TL_DTYPE_IQ3_S = 277,
    TL_DTYPE_IQ2_S = 278,
    TL_DTYPE_IQ4_XS = 279,
    TL_DTYPE_IQ1_M = 285,
    TL_DTYPE_TQ1_0 = 290,
    TL_DTYPE_TQ2_0 = 291,
    TL_DTYPE_MXFP4 = 295,
    TL_DTYPE_NVFP4 = 296,
    TL_DTYPE_Q1_0 = 297,
    TL_DTYPE_Q2_0 = 298,
} tl_dtype;

/* Elements are stored in blocks: one to a block for most types, 2 in a byte for F4, 256 in 144 bytes for Q4_K. */
typedef struct tl_dtype_info {
    const char *name; /* as its format spells it: "BF16", "Q4_K" */
    tl_dtype dtype;
    uint32_t block_elements;
    uint32_t block_bytes;
    int32_t ggml_type; /* ggml's number for the type, or -1 */
    bool quantized;
} tl_dtype_info;

/* Static facts about a type, or NULL for a number that is none. */
TL_API const tl_dtype_info *tl_dtype_describe(tl_dtype dtype);

/* Reads a type's name in any letter case; also "float32", "float16", "bfloat16", "fp32", "fp16" and "half". */
TL_API tl_status tl_dtype_parse(const char *text, tl_dtype *dtype, tl_error *error);

#endif
