#include "codec/quant/quant.h"

#ifdef __x86_64__
#define QUANT_AVX2
#include "codec/quant/cpu.h"

const quant_type quant_types_avx2[] = {QUANT_ENTRIES{0}};
#endif
