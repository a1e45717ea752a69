#include "base/checksum.h"

#include <xxhash.h>

uint64_t checksum(const void *bytes, size_t size) {
    return checksum_seeded(bytes, size, 0);
}

uint64_t checksum_seeded(const void *bytes, size_t size, uint64_t seed) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return checksum_avx512(bytes, size, seed);
    if (__builtin_cpu_supports("avx2")) return checksum_avx2(bytes, size, seed);
#endif
    return XXH3_64bits_withSeed(bytes, size, seed);
}
