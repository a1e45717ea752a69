/* Computes a published hash from a file's bytes, front to back. */
#pragma once

#include "os/digest.h"

typedef struct running_hash {
    os_digest *digest; /* NULL for a CRC */
    uint64_t crc;
} running_hash;

typedef struct hasher {
    published_hash expected;
    uint64_t size, position;
    running_hash part, whole;      /* the second is for a composite checksum alone */
    uint8_t found[HASH_MAX_BYTES]; /* set by hasher_matches */
} hasher;

/* Release it even on failure. */
tl_status hasher_init(hasher *self, const published_hash *expected, uint64_t size, tl_error *error);
void hasher_release(hasher *self);

/* Where the part that holds `offset` ends. No range that is added may cross that. */
uint64_t hasher_part_end(const hasher *self, uint64_t offset);

/* Adds the next bytes; for a CRC, `bytes` may be NULL and `crc` stand for them. */
void hasher_add(hasher *self, const uint8_t *bytes, uint64_t crc, uint32_t size);

/* Call it once, after the last byte. */
bool hasher_matches(hasher *self);
