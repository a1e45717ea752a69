#include "codec/kernels/dequantize.h"

GGML_BASIC_TYPES(GGML_KERNEL)
