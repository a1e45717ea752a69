/* XXH3-64, with AVX2 where the processor has it. The system's xxHash is built without, and takes three times as long.
 */
#ifndef TL_BASE_CHECKSUM_H
#define TL_BASE_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

uint64_t checksum(const void *bytes, size_t size);
uint64_t checksum_seeded(const void *bytes, size_t size, uint64_t seed);

#ifdef __x86_64__
uint64_t checksum_avx2(const void *bytes, size_t size, uint64_t seed);
#endif

#endif
