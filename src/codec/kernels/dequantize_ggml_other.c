#include "codec/kernels/dequantize.h"

GGML_OTHER_TYPES(GGML_KERNEL)
