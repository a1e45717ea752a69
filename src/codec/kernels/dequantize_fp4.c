#include "codec/kernels/dequantize.h"

FP4_SCHEMES(SCHEME_KERNEL)
