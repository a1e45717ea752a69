#include "codec/quant/cpu.h"

const quant_type quant_types_plain[] = {QUANT_ENTRIES{0}};
