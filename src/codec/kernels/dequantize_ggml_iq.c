#include "codec/kernels/dequantize.h"

GGML_IQ_TYPES(GGML_KERNEL)
