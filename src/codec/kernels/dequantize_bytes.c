#include "codec/kernels/dequantize.h"

BYTE_SCHEMES(SCHEME_KERNEL)
