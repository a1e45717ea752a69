/* Random quantised weights. Sizes are worked out here from each format's description, not by the library. */
#ifndef TESTS_CODEC_QUANTIZED_H
#define TESTS_CODEC_QUANTIZED_H

#include "codec/quant/quant.h"

/* Fills the parts' types and sizes of a weight whose scheme, shape, blocks and bits are set. Each `variant` is another
 * choice of types and optional parts. */
void quantized_describe(tl_quantized *weight, tl_dtype ggml_type, unsigned variant);

tl_quantized_part *quantized_part(tl_quantized *weight, quant_part_index index);

#endif
