/* The hashes that servers publish for their files. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Those that are cheaper to check come first: a CRC can be taken of ranges in any order. */
typedef enum hash_kind {
    HASH_NONE,
    HASH_CRC64NVME,
    HASH_CRC32C,
    HASH_CRC32,
    HASH_SHA256,
    HASH_SHA1,
    HASH_SHA512,
    HASH_MD5,
} hash_kind;

enum { HASH_MAX_BYTES = 64 };

static inline size_t hash_size(hash_kind kind) {
    static const uint8_t sizes[] = {[HASH_CRC64NVME] = 8, [HASH_CRC32C] = 4,  [HASH_CRC32] = 4, [HASH_SHA256] = 32,
                                    [HASH_SHA1] = 20,     [HASH_SHA512] = 64, [HASH_MD5] = 16};
    return sizes[kind];
}

static inline const char *hash_name(hash_kind kind) {
    static const char *const names[] = {NULL, "CRC-64", "CRC-32C", "CRC-32", "SHA-256", "SHA-1", "SHA-512", "MD5"};
    return names[kind];
}

typedef struct published_hash {
    hash_kind kind;
    uint8_t bytes[HASH_MAX_BYTES]; /* a CRC is big-endian, as S3 sends it */

    /* If not 0, `bytes` is S3's composite checksum: the hash of the hashes of parts of this size, the last of which
     * may be shorter. */
    uint64_t part_size;
} published_hash;
