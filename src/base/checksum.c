#include "base/checksum.h"

#include <xxhash.h>

uint64_t checksum(const void *bytes, size_t size) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return checksum_avx2(bytes, size);
#endif
    return XXH3_64bits(bytes, size);
}
