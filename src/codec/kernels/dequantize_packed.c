#include "codec/kernels/dequantize.h"

PACKED_SCHEMES(SCHEME_KERNEL)
