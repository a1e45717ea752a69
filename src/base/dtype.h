/* Element types, and conversion among the floating ones. */
#ifndef TL_BASE_DTYPE_H
#define TL_BASE_DTYPE_H

#include <tensorlift/dtype.h>

/* NULL if there is none. A name must be spelled exactly. */
const tl_dtype_info *dtype_by_name(const char *name);
const tl_dtype_info *dtype_by_ggml_type(uint32_t ggml_type);

/* Whether it is F32, F16 or BF16. */
bool dtype_converts(tl_dtype dtype);

/* Converts `count` elements between two different such types, with the bits that PyTorch gives. The buffers may have
 * any alignment, and must not overlap. */
void dtype_convert(void *out, tl_dtype to, const void *in, tl_dtype from, size_t count);

#endif
