/* Counts the NaNs and infinities in stored tensors. */
#pragma once

#include <tensorlift/checkpoint.h>

typedef struct value_counts {
    uint64_t nans, infinities;
} value_counts;

/* Where a dtype keeps its floats: in each element, or as the scales of each block. */
typedef struct float_layout float_layout;

/* NULL if the dtype can hold neither. */
const float_layout *float_layout_of(tl_dtype dtype);

enum { MAX_BLOCK_BYTES = 292 };

/* `bytes` holds `count` whole blocks, from block `first` of the tensor's stored bytes on. Those that a strided view
 * skips do not count. */
value_counts count_non_finite(const tl_tensor *tensor, const float_layout *layout, uint64_t first, const uint8_t *bytes,
                              size_t count);

/* Whether the name is that of a mask or a bound, for which infinity is an ordinary value. */
bool may_be_infinite(const char *name);
